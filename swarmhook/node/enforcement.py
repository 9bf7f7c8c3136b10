"""Whether the driver can hold a task to its share of a card's memory."""

import os
from collections.abc import Mapping
from typing import Any

from swarmhook.base import ids, processes, programs
from swarmhook.base.errors import Problem
from swarmhook.base.shapes import MemoryLimits
from swarmhook.nvidia.gpus import Inventory

from .settings import Settings

HOOK_PROGRAM = "nvidia-cdi-hook"
HOOK_COMMAND = "apply-cuda-memory-limits"
OLDEST_DRIVER = 615
_CGROUPS = "/sys/fs/cgroup"
_HELP_SECONDS = 5


def obstacles_in(settings: Settings) -> list[Problem]:
    """Why limits cannot be set on any node that has these settings."""
    if settings.choices.hook:
        return [Problem("a --hook install runs too late to add a memory limit", "use --no-hook")]
    return []


def obstacles(
    root: str, inventory: Inventory, settings: Settings, docker_info: Mapping[str, Any] | None = None
) -> list[Problem]:
    """Why limits cannot be set on this node. If there is none, they can."""
    found = obstacles_in(settings)
    if (ids.version_of(inventory.driver) or ()) < (OLDEST_DRIVER,):
        message = f"memory limits need driver {OLDEST_DRIVER} or later, and this is {inventory.driver or 'unknown'}"
        found.append(Problem(message, "upgrade the NVIDIA driver"))
    cgroups = root + _CGROUPS  # a machine image has none
    if os.path.exists(cgroups) and not os.path.exists(f"{cgroups}/cgroup.controllers"):
        message = "memory limits need cgroup v2, and this node runs cgroup v1"
        found.append(Problem(message, "boot it with systemd.unified_cgroup_hierarchy=1"))
    cgroup_driver = (docker_info or {}).get("CgroupDriver", "systemd")
    if cgroup_driver != "systemd":
        message = f"memory limits need the systemd cgroup driver, and Docker uses {cgroup_driver}"
        found.append(Problem(message, "take native.cgroupdriver out of Docker's exec-opts, and restart Docker"))
    if not _hook_knows_the_command():
        message = f"memory limits need '{HOOK_PROGRAM} {HOOK_COMMAND}', which this node lacks"
        found.append(Problem(message, "install a newer NVIDIA Container Toolkit"))
    return found


def _hook_knows_the_command() -> bool:
    """Only its help tells: given a command that it does not know, the hook succeeds and does nothing."""
    shown = processes.run(HOOK_PROGRAM, "--help", seconds=_HELP_SECONDS)
    return HOOK_COMMAND in shown.stdout + shown.stderr


def sources() -> list[str]:
    """The files whose change could change the verdict."""
    usual = [f"{folder}/{HOOK_PROGRAM}" for folder in programs.STANDARD_FOLDERS]
    found = programs.find(HOOK_PROGRAM)
    return [*usual, found] if found else usual


def for_snapshot(root: str, inventory: Inventory, settings: Settings) -> MemoryLimits:
    if found := obstacles(root, inventory, settings):
        # By default limits are set wherever they can be, so only one that was asked for is missed.
        return {"hook": [], "obstacle": str(found[0]) if settings.choices.limit_memory else ""}
    command = [programs.find(HOOK_PROGRAM) or HOOK_PROGRAM, HOOK_COMMAND, "--driver-root", settings.driver_root or "/"]
    return {"hook": command, "obstacle": ""}
