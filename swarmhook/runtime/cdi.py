"""Apply Container Device Interface edits to a spec, all or nothing."""

from __future__ import annotations

import os
import stat

from swarmhook.base.words import brief

from .spec import section, set_environment, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CdiIndex, Json

GENERATE = "sudo nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml"
CONTROL = "/dev/nvidiactl"
UVM = "/dev/nvidia-uvm"
_MODESET = "/dev/nvidia-modeset"
_UVM_NODES = (UVM, "/dev/nvidia-uvm-tools")
# All but the first are made on first use, so a spec from early in boot can lack them, and an older one name them.
CONTROL_NODES = (CONTROL, *_UVM_NODES, _MODESET)
_NODE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}


class NotCovered(Exception):
    """Why no current CDI spec can deliver these GPUs."""


def covers(gpu: str, index: CdiIndex) -> bool:
    try:
        Edits([gpu], index)
    except NotCovered:
        return False
    return True


class Edits:
    """Everything that the specs ask for on behalf of some GPUs, checked against the host.

    With no GPU, it is the driver's files alone.
    """

    def __init__(self, gpus: list[str], index: CdiIndex) -> None:
        self.files: list[str] = []
        self._env: list[str] = []
        self._nodes: dict[str, Json] = {}
        self._mounts: dict[str, Json] = {}
        self._hooks: list[Json] = []
        self._gids: list[int] = []
        for gpu in gpus:
            if gpu not in index["devices"]:
                raise NotCovered(index["problems"].get(gpu) or _uncovered(brief(gpu), index))
            device = index["devices"][gpu]
            self._gather_common(device["file"], index)
            self._gather(device["edits"], device["file"])
        if not gpus:
            if not index["common"]:
                raise NotCovered(_uncovered("this node's driver", index))
            self._gather_common(next(iter(index["common"])), index)
        for path, host_path in index["control_nodes"].items():
            if path not in self._nodes:
                self._add_node({"path": path, "hostPath": host_path}, self.files[0])

    @property
    def nodes(self) -> list[Json]:
        return list(self._nodes.values())

    def _gather_common(self, file: str, index: CdiIndex) -> None:
        if file not in self.files:
            self.files.append(file)
            self._gather(index["common"][file], file)

    def _gather(self, edits: Json, file: str) -> None:
        self._env += edits.get("env", ())
        self._gids += edits.get("additionalGids", ())
        for node in edits.get("deviceNodes", ()):
            self._add_node(node, file)
        for mount in edits.get("mounts", ()):
            if mount["hostPath"].startswith("/"):  # others name a file system, such as tmpfs
                _require(mount["hostPath"], file)
            self._mounts[mount["containerPath"]] = mount
        for hook in edits.get("hooks", ()):
            if hook["hookName"] != "startContainer":  # that one runs inside the container
                _require(hook["path"], file)
            self._hooks.append(hook)

    def _add_node(self, node: Json, file: str) -> None:
        path = node["path"]
        host_path = node.get("hostPath") or path
        try:
            status = os.stat(host_path)
        except (OSError, ValueError):
            self._add_absent_node(node, host_path, file)
        else:
            self._nodes[path] = _completed(node, host_path, status, file)

    def _add_absent_node(self, node: Json, host_path: str, file: str) -> None:
        path = node["path"]
        if path in _UVM_NODES:
            return  # their major is handed out afresh at each boot, and may now be another driver's
        if "major" in node and ("type" in node or path == _MODESET):
            self._nodes[path] = {"type": "c", "minor": 0, "fileMode": 0o666, **node}
        elif path != _MODESET:
            raise NotCovered(f"the CDI spec {file} is stale: {host_path} is gone")

    def apply(self, spec: Json) -> None:
        set_environment(spec, dict(entry.split("=", 1) for entry in self._env))
        if self._nodes:
            self._apply_nodes(spec)
        if self._mounts:
            self._apply_mounts(spec)
        self._apply_hooks(spec)
        self._apply_gids(spec)

    def _apply_nodes(self, spec: Json) -> None:
        linux = section(spec, "linux")
        resources = section(spec, "linux", "resources")
        user = view(spec, "process", "user")
        owner = {key: user[key] for key in ("uid", "gid") if user.get(key)}
        devices = [device for device in linux.get("devices") or () if str(device.get("path")) not in self._nodes]
        rules = resources.get("devices") or []
        for node in self._nodes.values():
            numbers = {key: node[key] for key in ("type", "major", "minor")}
            extras = {key: node[key] for key in ("fileMode", "uid", "gid") if key in node}
            devices.append({"path": node["path"], **numbers, **owner, **extras})
            access = node.get("permissions", "rwm")
            if node["type"] != "p" and access != "none":
                rules.append({"allow": True, **numbers, "access": access})
        linux["devices"] = devices
        resources["devices"] = rules

    def _apply_mounts(self, spec: Json) -> None:
        mounts = [mount for mount in spec.get("mounts") or () if str(mount.get("destination")) not in self._mounts]
        for destination, mount in self._mounts.items():
            extras = {key: mount[key] for key in ("type", "options") if key in mount}
            mounts.append({"destination": destination, "source": mount["hostPath"], **extras})
        # Parents go first, or they would hide what is mounted below them.
        spec["mounts"] = sorted(mounts, key=_depth)

    def _apply_hooks(self, spec: Json) -> None:
        """Adds the hooks, except those that `docker run --gpus` has added already."""
        before = {stage: list(hooks) for stage, hooks in view(spec, "hooks").items() if isinstance(hooks, list)}
        for hook in self._hooks:
            stage = hook["hookName"]
            entry = {key: value for key, value in hook.items() if key != "hookName"}
            if entry not in before.get(stage, ()):
                hooks = section(spec, "hooks")
                hooks[stage] = [*(hooks.get(stage) or ()), entry]

    def _apply_gids(self, spec: Json) -> None:
        for gid in self._gids:
            if gid == 0:
                continue  # CDI never adds root's group
            user = section(spec, "process", "user")
            present = user.get("additionalGids") or []
            if gid not in present:
                user["additionalGids"] = [*present, gid]


def _uncovered(what: str, index: CdiIndex) -> str:
    broken = f" ({index['broken'][0]})" if index["broken"] else ""
    return f"no CDI spec covers {what}{broken}"


def _depth(mount: Json) -> int:
    return os.path.normpath(str(mount.get("destination"))).count("/")


def _require(path: str, file: str) -> None:
    if not os.access(path, os.F_OK):
        raise NotCovered(f"the CDI spec {file} is stale: {path} is gone")


def _completed(node: Json, host_path: str, status: os.stat_result, file: str) -> Json:
    """The node with its type, numbers, mode and group filled in from the host."""
    node_type = _NODE_TYPES.get(stat.S_IFMT(status.st_mode))
    if not node_type:
        raise NotCovered(f"the CDI spec {file} is stale: {host_path} is not a device node")
    host = {"type": node_type, "major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
    for key, actual in host.items():
        # Some majors, such as nvidia-uvm's, change from one boot to the next.
        if node.get(key, actual) != actual:
            raise NotCovered(f"the CDI spec {file} is stale: {host_path} has {key} {actual}, not {node[key]}")
    group = {"gid": status.st_gid} if status.st_gid else {}
    return {"fileMode": stat.S_IMODE(status.st_mode), **group, **node, **host}
