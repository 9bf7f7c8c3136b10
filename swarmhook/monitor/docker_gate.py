"""Whether Docker's socket may be opened. Under systemd, opening it starts a Docker that someone has stopped."""

import os
import subprocess

from swarmhook.runtime.errors import Problem

STOPPED = Problem("Docker is not running", "start it with 'sudo systemctl start docker'")
_SECONDS = 5
_SYSTEMD_IS_RUNNING = "/run/systemd/system"


def is_open(root: str) -> bool:
    """False from the moment that Docker begins to stop: a connection made then would wait, and start it again."""
    if not os.path.isdir(root + _SYSTEMD_IS_RUNNING):
        return True
    command = ["systemctl", "is-active", "docker.socket", "docker.service"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS)
        socket_state, service_state = done.stdout.split()
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return False
    return socket_state != "active" or service_state in ("active", "reloading")
