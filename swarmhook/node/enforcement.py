"""Whether the driver can hold a task to its share of a card's memory."""

import os
import subprocess
from collections.abc import Mapping
from typing import Any

from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import ids, programs
from swarmhook.runtime.errors import Problem
from swarmhook.runtime.shapes import MemoryLimits

from .settings import Settings

HOOK_PROGRAM = "nvidia-cdi-hook"
HOOK_COMMAND = "apply-cuda-memory-limits"
OLDEST_DRIVER = 615
_CGROUP_V2 = "/sys/fs/cgroup/cgroup.controllers"
_HELP_SECONDS = 5


def obstacles(
    root: str, inventory: Inventory, settings: Settings, docker_info: Mapping[str, Any] | None = None
) -> list[Problem]:
    """Why limits cannot be set on this node. If there is none, they can."""
    found = []
    if settings.choices.hook:
        found.append(Problem("a --hook install runs too late to add a memory limit", "use --no-hook"))
    if (ids.version_of(inventory.driver) or ()) < (OLDEST_DRIVER,):
        message = f"memory limits need driver {OLDEST_DRIVER} or later, and this is {inventory.driver or 'unknown'}"
        found.append(Problem(message, "upgrade the NVIDIA driver"))
    if not os.path.exists(root + _CGROUP_V2):
        message = "memory limits need cgroup v2, and this node runs cgroup v1"
        found.append(Problem(message, "boot it with systemd.unified_cgroup_hierarchy=1"))
    cgroup_driver = (docker_info or {}).get("CgroupDriver", "systemd")
    if cgroup_driver != "systemd":
        message = f"memory limits need the systemd cgroup driver, and Docker uses {cgroup_driver}"
        found.append(Problem(message, "take native.cgroupdriver out of Docker's exec-opts, and restart Docker"))
    if not _hook_knows_the_command():
        message = f"memory limits need '{HOOK_PROGRAM} {HOOK_COMMAND}', which this node's toolkit lacks"
        found.append(Problem(message, "upgrade the NVIDIA Container Toolkit"))
    return found


def _hook_knows_the_command() -> bool:
    """Only its help tells: given a command that it does not know, the hook succeeds and does nothing."""
    program = programs.find(HOOK_PROGRAM)
    if not program:
        return False
    try:
        shown = subprocess.run([program, "--help"], capture_output=True, timeout=_HELP_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return HOOK_COMMAND.encode() in shown.stdout + shown.stderr


def sources() -> list[str]:
    """The files whose change could change the verdict."""
    usual = [f"{folder}/{HOOK_PROGRAM}" for folder in programs.STANDARD_FOLDERS]
    found = programs.find(HOOK_PROGRAM)
    return [*usual, found] if found else usual


def for_snapshot(root: str, inventory: Inventory, settings: Settings) -> MemoryLimits:
    if found := obstacles(root, inventory, settings):
        return {"hook": [], "obstacle": str(found[0])}
    command = [programs.find(HOOK_PROGRAM) or HOOK_PROGRAM, HOOK_COMMAND, "--driver-root", settings.driver_root or "/"]
    return {"hook": command, "obstacle": ""}
