"""Apply Container Device Interface edits to a spec, all or nothing."""

from __future__ import annotations

import os
import stat

from .errors import brief
from .spec import section, set_environment, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import CdiIndex, Json

GENERATE = "sudo nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml"
_DEVICE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}


class NotCovered(Exception):
    """Why no current CDI spec can deliver these GPUs."""


class Edits:
    """Everything that the specs ask for on behalf of some GPUs, checked against the host."""

    def __init__(self, gpus: list[str], index: CdiIndex) -> None:
        self.files: list[str] = []
        self._env: list[str] = []
        self._nodes: dict[str, Json] = {}
        self._mounts: dict[str, Json] = {}
        self._hooks: list[Json] = []
        self._gids: list[int] = []
        for gpu in gpus:
            if gpu not in index["devices"]:
                broken = f" ({index['broken'][0]})" if index["broken"] else ""
                raise NotCovered(index["problems"].get(gpu) or f"no CDI spec covers {brief(gpu)}{broken}")
            device = index["devices"][gpu]
            if device["file"] not in self.files:
                self.files.append(device["file"])
                self._gather(index["common"][device["file"]], device["file"])
            self._gather(device["edits"], device["file"])

    def _gather(self, edits: Json, file: str) -> None:
        self._env += edits.get("env", ())
        self._gids += edits.get("additionalGids", ())
        for node in edits.get("deviceNodes", ()):
            self._nodes[node["path"]] = _completed(node, file)
        for mount in edits.get("mounts", ()):
            if mount["hostPath"].startswith("/"):  # others name a file system, such as tmpfs
                _host_status(mount["hostPath"], file)
            self._mounts[mount["containerPath"]] = mount
        for hook in edits.get("hooks", ()):
            if hook["hookName"] != "startContainer":  # that one runs inside the container
                _host_status(hook["path"], file)
            self._hooks.append(hook)

    def apply(self, spec: Json) -> None:
        set_environment(spec, dict(entry.split("=", 1) for entry in self._env))
        if self._nodes:
            self._apply_nodes(spec)
        if self._mounts:
            self._apply_mounts(spec)
        # `docker run --gpus` may have added the same hooks already.
        present = {stage: hooks for stage, hooks in view(spec, "hooks").items() if isinstance(hooks, list)}
        added: dict[str, list[Json]] = {}
        for hook in self._hooks:
            entry = {key: value for key, value in hook.items() if key != "hookName"}
            if entry not in present.get(hook["hookName"], ()):
                added.setdefault(hook["hookName"], []).append(entry)
        for stage, hooks in added.items():
            section(spec, "hooks")[stage] = present.get(stage, []) + hooks
        for gid in filter(None, self._gids):
            user = section(spec, "process", "user")
            if gid not in (gids := user.get("additionalGids") or []):
                user["additionalGids"] = [*gids, gid]

    def _apply_nodes(self, spec: Json) -> None:
        linux, resources = section(spec, "linux"), section(spec, "linux", "resources")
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
        linux["devices"], resources["devices"] = devices, rules

    def _apply_mounts(self, spec: Json) -> None:
        mounts = [mount for mount in spec.get("mounts") or () if str(mount.get("destination")) not in self._mounts]
        for destination, mount in self._mounts.items():
            extras = {key: mount[key] for key in ("type", "options") if key in mount}
            mounts.append({"destination": destination, "source": mount["hostPath"], **extras})
        # Parents go first, or they would hide what is mounted below them.
        spec["mounts"] = sorted(mounts, key=lambda mount: os.path.normpath(str(mount.get("destination"))).count("/"))


def _host_status(path: str, file: str) -> os.stat_result:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        raise NotCovered(f"the CDI spec {file} is stale: {path} is gone") from None


def _completed(node: Json, file: str) -> Json:
    """The node with its type, numbers and mode filled in from the host."""
    path = node.get("hostPath") or node["path"]
    status = _host_status(path, file)
    kind = _DEVICE_TYPES.get(stat.S_IFMT(status.st_mode))
    if not kind:
        raise NotCovered(f"the CDI spec {file} is stale: {path} is not a device node")
    host = {"type": kind, "major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
    for key, actual in host.items():
        # Some majors, such as nvidia-uvm's, change from one boot to the next.
        if node.get(key, actual) != actual:
            raise NotCovered(f"the CDI spec {file} is stale: {path} has {key} {actual}, not {node[key]}")
    return {"fileMode": stat.S_IMODE(status.st_mode), **node, **host}
