"""Whose a process on a GPU is. The driver tells only its pid."""

import pwd
import re
from dataclasses import dataclass

from swarmhook.nvidia import readings
from swarmhook.runtime import files, limits
from swarmhook.runtime.errors import SwarmhookError

# Under either cgroup driver, and whatever the parent, the container's id is somewhere in the cgroup's path.
_CONTAINER_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_FILE_LIMIT = 64 * limits.KIB


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    memory_mib: int | None
    container: str = ""
    user: str = ""  # empty if the process has ended, or is hidden from this user
    command: str = ""  # without its arguments, which can hold secrets and block a reader while the process is stuck


def identify(root: str, process: readings.Process) -> GpuProcess:
    folder = f"{root}/proc/{process.pid}"
    status = _text(f"{folder}/status")
    uid = re.search(r"^Uid:\s+(\d+)", status, re.M)
    name = re.search(r"^Name:\t(.*)$", status, re.M)
    # The outermost is the one that this node's Docker started.
    container = _CONTAINER_ID.search(_text(f"{folder}/cgroup"))
    return GpuProcess(
        process.pid,
        process.memory_mib,
        container=container[0] if container else "",
        user=_user_name(int(uid[1])) if uid else "",
        command=name[1] if name else "",
    )


def memory_of(processes: list[GpuProcess]) -> int | None:
    """Unknown if that of any of them is."""
    known = [process.memory_mib for process in processes if process.memory_mib is not None]
    return sum(known) if len(known) == len(processes) else None


def _text(path: str) -> str:
    try:
        return files.read(path, _FILE_LIMIT).decode(errors="replace")
    except (OSError, SwarmhookError):
        return ""


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
