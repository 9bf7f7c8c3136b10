"""The running dockerd, as /proc shows it."""

import os
import time
from dataclasses import dataclass

from swarmhook.runtime import limits

_START_TIME_FIELD = 19  # of /proc/PID/stat, counted from the one after the name
_CLOCK_SLACK_SECONDS = 2


@dataclass(frozen=True)
class Process:
    pid: int
    command: list[str]  # empty where /proc does not show a dockerd
    started: float  # seconds since the epoch, or 0 where /proc does not say
    pid_file: str = ""


def with_pid(pid: int, pid_file: str = "") -> Process:
    command = _read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    is_dockerd = os.path.basename(command[0]).startswith("dockerd")
    return Process(pid, command if is_dockerd else [], _start_time(pid), pid_file)


def from_pid_file(path: str) -> Process | None:
    try:
        pid, written = int(_read(path)[:32]), os.stat(path).st_mtime
    except (OSError, ValueError):
        return None
    process = with_pid(pid, path)
    if not process.started:
        return None
    # A file that outlived a crash or a reboot can name a process that has had the number since.
    was_there_to_write_it = process.started < written + _CLOCK_SLACK_SECONDS
    return process if process.command or was_there_to_write_it else None


def _start_time(pid: int) -> float:
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) <= _START_TIME_FIELD:
        return 0
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(limits.SYSTEMD_FILE))
    except (OSError, ValueError):
        return ""
