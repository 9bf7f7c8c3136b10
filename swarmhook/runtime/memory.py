"""Telling a task its share of a card's memory, and having the driver hold it to that."""

from __future__ import annotations

import os

from .spec import section, set_environment, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CardRow, MemoryLimits

    from .container import Container

SHARE_MIB = "SWARMHOOK_GPU_MEMORY_MIB"
SHARE_FRACTION = "SWARMHOOK_GPU_MEMORY_FRACTION"
_REQUEST = "NVIDIA_GPU_MEMORY_REQUEST"
_LIMIT = "NVIDIA_GPU_MEMORY_LIMIT"


def tell_share(container: Container, device: CardRow, mib: int) -> None:
    changes = {SHARE_MIB: str(mib)}
    if total := device["memory_mib"]:
        # Rounded down, so that a program that takes this fraction stays within its share.
        changes[SHARE_FRACTION] = f"{mib * 10_000 // total / 10_000:.4f}"
    set_environment(container.spec, changes)


def limit(container: Container, device: CardRow, mib: int, limits: MemoryLimits) -> str:
    """Add the toolkit's hook, if limits are wanted. Returns a warning if they are and it cannot be done."""
    if not limits["hook"] and not limits["obstacle"]:
        return ""
    if obstacle := limits["obstacle"] or _obstacle(container, device):
        return f"its {mib} MiB of GPU memory are not enforced, because {obstacle}"
    # The hook does nothing unless both are set, and prefers their plural forms. A request above 0 would stay on the
    # parent cgroups after the container has gone.
    set_environment(container.spec, {_REQUEST: "0", _LIMIT: str(mib)}, drop=(_REQUEST + "S", _LIMIT + "S"))
    program, command, *options = limits["hook"]
    hooks = section(container.spec, "hooks")
    present = hooks.get("createRuntime") or []
    if not any(command in (hook.get("args") or ()) for hook in present):  # a recent CDI spec brings its own
        arguments = [os.path.basename(program), command, *options, "--gpu-id", device["uuid"]]
        hooks["createRuntime"] = [*present, {"path": program, "args": arguments}]
    return ""


def _obstacle(container: Container, device: CardRow) -> str:
    if device["parent"]:
        return "the driver sets no limit on a MIG slice"
    if str(view(container.spec, "linux").get("cgroupsPath")).count(":") != 2:
        return "the toolkit's hook needs Docker's systemd cgroup driver"
    return ""
