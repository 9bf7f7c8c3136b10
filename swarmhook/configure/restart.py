"""Reloading and restarting Docker through systemd."""

import subprocess
import time
from collections.abc import Callable

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief
from swarmhook.engine import client, dockerd, systemd

RELOAD_SECONDS = 10.0
START_SECONDS = 120.0
_SYSTEMCTL_SECONDS = 600
_POLL_SECONDS = 0.25


class DidNotStart(SwarmhookError):
    pass


def check_possible() -> None:
    """Run before anything is written."""
    shown = _systemctl("show", "--property=LoadState,NeedDaemonReload", "docker")
    if shown.returncode or "LoadState=loaded" not in shown.stdout:
        raise SwarmhookError(
            f"--restart needs systemd's docker.service ({brief((shown.stderr or shown.stdout).strip(), 200)})",
            "run without --restart, and restart Docker your own way",
        )
    if "NeedDaemonReload=yes" in shown.stdout:
        raise SwarmhookError(
            "docker.service has changed on disk, so a restart would use its old flags",
            "run 'sudo systemctl daemon-reload' while no GPU job is running (it can take their GPUs), then try again",
        )


def try_reload(root: str, has_taken_up: Callable[[client.Info], bool]) -> bool:
    if _systemctl("reload", "docker").returncode:
        return False
    return _wait_for_info(root, RELOAD_SECONDS, has_taken_up) is not None


def restart(root: str) -> client.Info | None:
    """What the new daemon says of itself. None if it has no address that we can use, so systemd's word must do."""
    _systemctl("reset-failed", systemd.SERVICE, systemd.SOCKET)  # or systemd's start limit would refuse a second try
    done = _systemctl("restart", "docker")
    if done.returncode:
        first_line = done.stderr.strip().partition("\n")[0]
        raise DidNotStart(f"Docker did not start ({brief(first_line, 300)})")
    if not dockerd.of_local_daemon(root):
        return None
    info = _wait_for_info(root, START_SECONDS, bool)
    if not info:
        raise DidNotStart(f"Docker did not answer within {START_SECONDS:g} s of its restart")
    return info


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return systemd.systemctl(*arguments, seconds=_SYSTEMCTL_SECONDS)


def _wait_for_info(root: str, seconds: float, is_awaited: Callable[[client.Info], bool]) -> client.Info | None:
    deadline = time.monotonic() + seconds
    while True:
        info = client.local_info(root)
        if info and is_awaited(info):
            return info
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
