"""Reasons not to write a plan, and warnings about the node that it is for."""

import glob
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swarmhook.base import limits, paths, programs
from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import dockerd, dockerd_check, resources
from swarmhook.engine.daemon_json import DaemonJson

from .setup import Setup

_ROOTLESS_FILES = ("/run/user/*/docker.sock", "/home/*/.config/systemd/user/docker.service")


def check_docker_flavour(setup: Setup) -> None:
    """Refuse the installs that read another daemon.json and cannot run our runtime."""
    if _is_snap(setup):
        raise SwarmhookError(
            "Docker is installed as a snap, whose confinement keeps it from running a runtime on the host",
            "install Docker from your distribution's or Docker's own packages",
        )
    if _is_rootless(setup):
        raise SwarmhookError(
            "Docker runs rootless here, so it has no device cgroups to keep a container from other GPUs",
            "start the system-wide Docker daemon and unset DOCKER_HOST",
        )


def _is_snap(setup: Setup) -> bool:
    if setup.info and str(setup.info.get("DockerRootDir")).startswith("/var/snap/"):
        return True
    if setup.startup.has_unit or setup.docker_is_running:
        return False
    return os.path.isdir(f"{setup.root}/var/snap/docker") or os.path.isdir(f"{setup.root}/snap/docker")


def _is_rootless(setup: Setup) -> bool:
    if setup.info and "name=rootless" in (setup.info.get("SecurityOptions") or ()):
        return True
    if not setup.root and os.environ.get("DOCKER_HOST", "").startswith("unix:///run/user/"):
        return True
    if setup.docker_is_running or os.path.exists(setup.root + dockerd.SYSTEM_SOCKET):
        return False
    return any(glob.glob(glob.escape(setup.root) + pattern) for pattern in _ROOTLESS_FILES)


def check_daemon_json(setup: Setup, daemon: DaemonJson) -> None:
    """Refuse a file that dockerd would not start with, or that we could not read again."""
    if clashes := setup.startup.clashes(daemon.data):
        raise dockerd.clash_problem(clashes[0], daemon.name).error()
    if rejections := resources.rejections(daemon.resources):
        problem = f"dockerd would not start with {daemon.name}: {'; '.join(rejections[:5])}"
        raise SwarmhookError(problem, "correct or remove that resource")
    if len(daemon.source.encode()) > limits.DAEMON_JSON:
        problem = f"{daemon.name} would grow past the limit of {limits.DAEMON_JSON // limits.MIB} MiB"
        raise SwarmhookError(problem, "use fewer slots, or --counts")


def check_with_dockerd(daemon: DaemonJson) -> list[str]:
    """Refuse a file that dockerd rejects. Returns warnings."""
    verdict = dockerd_check.complaint(daemon.source)
    if verdict.complaint:
        problem = f"dockerd rejects the new {daemon.name}: {verdict.complaint}"
        raise SwarmhookError(problem, "correct that setting first")
    if verdict.could_not_judge:
        return [f"dockerd could not validate the new daemon.json ({verdict.could_not_judge})"]
    return []


def is_uninstalled(setup: Setup, runtimes: dict[str, dict[str, Any]], name: str) -> bool:
    """dockerd starts with such a default runtime, and then no container does."""
    path = str({**setup.startup.runtimes, **runtimes}.get(name, {}).get("path", ""))
    return bool(path) and not setup.root and not programs.is_ours(path) and not programs.find(path)


def exposure_warnings() -> Iterator[str]:
    """Root runs these for every GPU container, so whoever can write them can become root."""
    code = {
        "the interpreter": [Path(sys.executable), Path(os.__file__)],
        "the package": [Path(paths.PACKAGE), *Path(paths.PACKAGE).rglob("*")],
    }
    for what, places in code.items():
        if exposed := writable_by_others(places):
            yield f"root will run {what} from {places[0]}, and another user can write {exposed}; install it as root"


def writable_by_others(places: list[Path]) -> Path | None:
    """The first of these paths, or of the folders above them and above what they link to, that others can write."""
    candidates: list[Path] = []
    for place in places:
        target = place.resolve()
        candidates += [place, *place.parents, target, *target.parents]
    for path in dict.fromkeys(candidates):
        if not path.exists():
            continue
        status = path.stat()
        open_to_others = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != 0)
        if status.st_uid != 0 or (open_to_others and not status.st_mode & stat.S_ISVTX):
            return path
    return None
