"""Having Docker take up daemon.json, as gently as the change allows."""

import subprocess
import time
from collections.abc import Callable

from swarmhook.engine import client
from swarmhook.engine.daemon_json import RESOURCES, RUNTIME_NAME, DaemonJson
from swarmhook.runtime.errors import SwarmhookError, brief

RELOAD_SECONDS = 10.0
START_SECONDS = 120.0
_SYSTEMCTL_SECONDS = 600


class DidNotStart(SwarmhookError):
    pass


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["systemctl", *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SYSTEMCTL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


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


def _wait(root: str, seconds: float, ready: Callable[[client.Info], bool]) -> client.Info | None:
    deadline = time.monotonic() + seconds
    while not ((info := client.local_info(root)) and ready(info)):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.25)
    return info


def reload_is_enough(daemon: DaemonJson, info: client.Info) -> bool:
    """SIGHUP takes up labels and runtimes, but no resources, and it cannot unset a key."""
    pending = client.differences(daemon, info)
    unsets = any(key not in daemon.data for key in pending) or (
        "runtimes" in pending and RUNTIME_NAME not in daemon.runtimes
    )
    return RESOURCES not in pending and not unsets


def try_reload(root: str, daemon: DaemonJson) -> bool:
    if _systemctl("reload", "docker").returncode:
        return False
    return bool(_wait(root, RELOAD_SECONDS, lambda info: not client.differences(daemon, info)))


def restart(root: str) -> client.Info:
    _systemctl("reset-failed", "docker")  # or systemd's start limit would refuse a second try
    done = _systemctl("restart", "docker")
    if done.returncode:
        raise DidNotStart(f"Docker did not start ({brief(done.stderr.strip().partition(chr(10))[0], 300)})")
    info = _wait(root, START_SECONDS, bool)
    if not info:
        raise DidNotStart(f"Docker did not answer within {START_SECONDS:g} s of its restart")
    return info
