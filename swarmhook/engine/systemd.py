"""Asking systemd about Docker's units. It never starts Docker, so it is safe at boot and during a container's start."""

import os
import subprocess

from swarmhook.runtime import programs

SERVICE = "docker.service"
SOCKET = "docker.socket"
# systemd does not answer while it reloads, and a container's start may be waiting for us.
QUERY_SECONDS = 2.0


def systemctl(*arguments: str, seconds: float) -> subprocess.CompletedProcess[str]:
    """A systemctl that is missing or too slow counts as one that failed."""
    command = [programs.find("systemctl") or "systemctl", *arguments]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def properties(root: str, unit: str, *names: str) -> dict[str, str]:
    """Empty without an answer, and under a root, whose files this machine's systemd does not read."""
    if root or not os.path.isdir("/run/systemd/system"):
        return {}
    shown = systemctl("show", f"--property={','.join(names)}", unit, seconds=QUERY_SECONDS)
    lines = [line.partition("=") for line in shown.stdout.splitlines()]
    return {name: value for name, _, value in lines}
