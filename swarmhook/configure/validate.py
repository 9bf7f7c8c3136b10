"""Reasons not to write a plan, and warnings about the node that it is for."""

import glob
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swarmhook.engine import address, dockerd_flags, resources
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.runtime import paths, programs
from swarmhook.runtime.errors import SwarmhookError, brief

from .plan import Node

_VALIDATE_SECONDS = 30


def check_docker_flavour(node: Node) -> None:
    """Refuse the installs that read another daemon.json and cannot run our runtime."""
    root, info = node.root, node.info or {}
    has_system_docker = node.startup.has_unit or node.is_running
    snap_files = os.path.isdir(f"{root}/var/snap/docker") or os.path.isdir(f"{root}/snap/docker")
    if str(info.get("DockerRootDir")).startswith("/var/snap/") or (snap_files and not has_system_docker):
        raise SwarmhookError(
            "Docker is installed as a snap, whose confinement keeps it from running a runtime on the host",
            "install Docker from your distribution's or Docker's own packages",
        )
    user_files = ("/run/user/*/docker.sock", "/home/*/.config/systemd/user/docker.service")
    only_user_docker = any(glob.glob(glob.escape(root) + pattern) for pattern in user_files) and not (
        node.is_running or os.path.exists(root + address.SYSTEM_SOCKET)
    )
    uses_user_socket = not root and os.environ.get("DOCKER_HOST", "").startswith("unix:///run/user/")
    if "name=rootless" in (info.get("SecurityOptions") or ()) or only_user_docker or uses_user_socket:
        raise SwarmhookError(
            "Docker runs rootless here, so it has no device cgroups to keep a container from other GPUs",
            "start the system-wide Docker daemon and unset DOCKER_HOST",
        )


def check_daemon_json(node: Node, daemon: DaemonJson, *, ask_dockerd: bool) -> list[str]:
    """Refuse a file that dockerd would not start with. Returns warnings."""
    for flag in node.startup.clashes(daemon.data):
        raise dockerd_flags.clash_error(flag, daemon.name)
    for problem in resources.rejections(daemon.resources):
        raise SwarmhookError(
            f"dockerd would not start with {daemon.name}: {problem}", "correct or remove that resource"
        )

    complaint, excuse = dockerd_complaint(daemon.source) if ask_dockerd else ("", "")
    if complaint:
        raise SwarmhookError(f"dockerd rejects the new {daemon.name}: {complaint}", "correct that setting first")
    return [f"dockerd could not validate the new daemon.json ({excuse})"] if excuse else []


def is_uninstalled(node: Node, runtime: dict[str, Any]) -> bool:
    """dockerd starts with such a default runtime, and then no container does."""
    path = str(runtime.get("path", ""))
    return bool(path) and not node.root and not programs.is_ours(path) and not programs.find(path)


def dockerd_complaint(source: str) -> tuple[str, str]:
    """What `dockerd --validate` holds against this text, or else why it could not judge."""
    dockerd = programs.find("dockerd")
    if not dockerd or not (complaint := _complaint(dockerd, source)):
        return "", ""
    # Old engines have no --validate, and new ones also check the host.
    excuse = _complaint(dockerd, "{}")
    return ("", excuse) if excuse else (complaint, "")


def _complaint(dockerd: str, source: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(source.encode())
        file.flush()
        command = [dockerd, "--validate", "--config-file", file.name]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_VALIDATE_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
    if done.returncode == 0:
        return ""
    reason = (done.stderr or done.stdout).strip().rpartition(f"{file.name}: ")[2]
    return brief(reason.partition("\n")[0], 400) or f"exit status {done.returncode}"


def exposure_warnings() -> Iterator[str]:
    """Root runs these for every GPU container, so whoever can write them can become root."""
    for what, places in (
        ("the interpreter", [Path(sys.executable), Path(os.__file__)]),
        ("the package", [Path(paths.PACKAGE), *Path(paths.PACKAGE).rglob("*")]),
    ):
        if exposed := writable_by_others(places):
            yield f"root will run {what} from {places[0]}, and another user can write {exposed}; install it as root"


def writable_by_others(places: list[Path]) -> Path | None:
    candidates = (part for place in places for form in (place, place.resolve()) for part in (form, *form.parents))
    for path in dict.fromkeys(candidates):
        if not path.exists():
            continue
        status = path.stat()
        open_to_others = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != 0)
        if status.st_uid != 0 or (open_to_others and not status.st_mode & stat.S_ISVTX):
            return path
    return None
