"""A spec's device nodes: which are GPUs, and how to keep systemd from taking them away."""

from __future__ import annotations

import os
import stat

from swarmhook.base import files

from .spec import section, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CardRow, CdiIndex, Json

NVIDIA_MAJOR = 195
_FIRST_CONTROL_MINOR = 254  # nvidia-modeset, and then nvidiactl

Numbers = tuple[object, object]  # major and minor


def card_minors_in(spec: Json) -> list[int]:
    nodes = view(spec, "linux").get("devices") or ()
    return [node["minor"] for node in nodes if _is_card(node)]


def _is_card(node: Json) -> bool:
    return node.get("major") == NVIDIA_MAJOR and node.get("minor") in range(_FIRST_CONTROL_MINOR)


def gpu_nodes_in(spec: Json, cdi: CdiIndex) -> list[Json]:
    """The nodes that belong to one GPU or slice. They are judged by number, since `--device` can rename them."""
    nodes = view(spec, "linux").get("devices")
    if not nodes:
        return []
    per_gpu = []
    for device in cdi["devices"].values():
        for node in device["edits"].get("deviceNodes", ()):
            per_gpu.append(_host_numbers(node.get("hostPath") or node["path"]))
    characters = [node for node in nodes if node.get("type") == "c"]
    return [node for node in characters if _is_card(node) or _numbers(node) in per_gpu]


def remove_gpu_nodes(spec: Json, cdi: CdiIndex) -> None:
    """Take back the nodes that dockerd added for `--gpus` or `--device`, and the right to open them."""
    removed = gpu_nodes_in(spec, cdi)
    if not removed:
        return
    spec["linux"]["devices"] = [node for node in spec["linux"]["devices"] if node not in removed]
    numbers = [_numbers(node) for node in removed]
    rules = view(spec, "linux", "resources").get("devices") or []
    rules[:] = [rule for rule in rules if not (rule.get("allow") and _numbers(rule) in numbers)]


def may_open_any_device(spec: Json) -> bool:
    rules = view(spec, "linux", "resources").get("devices") or ()
    return any(rule.get("allow") and rule.get("major") is None and "r" in str(rule.get("access")) for rule in rules)


def declare_for_hook(spec: Json, devices: list[CardRow], cdi: CdiIndex) -> None:
    """NVIDIA's hook grants devices behind runc's back, so that systemd revokes them at its next reload.

    With a rule in the spec, runc tells systemd of them.
    """
    numbers: list[Numbers | None] = [_host_numbers(path) for path in cdi["control_nodes"].values()]
    numbers += [(NVIDIA_MAJOR, device["minor"]) for device in devices if device["minor"] is not None]
    resources = section(spec, "linux", "resources")
    rules = resources.get("devices") or []
    for major, minor in filter(None, numbers):
        rules.append({"allow": True, "type": "c", "major": major, "minor": minor, "access": "rwm"})
    resources["devices"] = rules


def link_for_systemd(root: str) -> None:
    """Give each of the driver's nodes a link in /dev/char, as udev does for other drivers' nodes.

    runc 1.1.3 to 1.1.6 tell systemd only of devices that have one, and `systemctl daemon-reload` revokes the rest.
    """
    nodes = [name for name in files.names_in(f"{root}/dev") if name.startswith("nvidia")]
    for folder in ("nvidia-caps", "nvidia-caps-imex-channels"):
        if folder in nodes:
            nodes += [f"{folder}/{name}" for name in files.names_in(f"{root}/dev/{folder}")]
    for node in nodes:
        link(root, f"{root}/dev/{node}")


def link(root: str, node: str) -> None:
    numbers = _host_numbers(node)
    if not numbers or os.path.exists(path := f"{root}/dev/char/{numbers[0]}:{numbers[1]}"):
        return
    try:
        files.make_folder(f"{root}/dev/char")
        files.remove(path)  # it may dangle
        os.symlink(os.path.relpath(node, f"{root}/dev/char"), path)
    except OSError:
        pass  # another start was quicker, or /dev is read-only; doctor reports a missing link


def _numbers(node: Json) -> Numbers:
    return node.get("major"), node.get("minor")


def _host_numbers(path: str) -> Numbers | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISCHR(status.st_mode):
        return None
    return os.major(status.st_rdev), os.minor(status.st_rdev)
