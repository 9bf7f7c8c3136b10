"""Questions for Slurm's own programs."""

import os
import re
import subprocess
from collections.abc import Mapping

from swarmhook.runtime import ids, programs
from swarmhook.runtime.errors import SwarmhookError

CONSTRAIN_DEVICES = "set ConstrainDevices=yes in cgroup.conf"

_SECONDS = 30
# As in gpu:2, gpu:t4:2 and gpu:t4:2(S:0-1).
_GPU_COUNT = re.compile(r"(?:^|,)gpu:(?:[^:,(]+:)*([0-9]{1,9})(?=[,(]|$)")


def short_host_name() -> str:
    """What Slurm calls a node unless it is told otherwise."""
    return os.uname().nodename.partition(".")[0]


def managed_gpus(env: Mapping[str, str]) -> int:
    """How many of this node's GPUs are in gres.conf."""
    try:
        shown = _output("scontrol", "show", "node", env.get("SLURMD_NODENAME") or short_host_name())
    except (OSError, subprocess.SubprocessError) as error:
        raise SwarmhookError(f"cannot ask Slurm which GPUs it manages ({error})", CONSTRAIN_DEVICES) from None
    offered = ",".join(re.findall(r"\bGres=(\S+)", shown))
    return sum(map(int, _GPU_COUNT.findall(offered)))


def installed_version() -> tuple[int, ...] | None:
    try:
        shown = _output(programs.find("slurmd") or "slurmd", "-V")
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"[0-9]+\.[0-9]+\.[0-9]+", shown)
    return ids.version_of(found[0]) if found else None


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True, errors="replace", timeout=_SECONDS)
