"""What the lab needs from this machine, and the Docker that it runs."""

import compileall
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..support import debian
from ..support.cache import CACHE, cached
from ..support.machine import REPOSITORY
from . import cgroups

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DOCKER_VARIABLE = "SWARMHOOK_LAB_DOCKER"
# The folders that nodes can read, beside the system's own. Add to it before they boot.
VISIBLE = {
    REPOSITORY,
    CACHE,
    *(Path(top) for top in (sys.prefix, sys.base_prefix) if top not in ("/usr", "/usr/local")),
}

_PROGRAMS = ("busybox", "cc", "dbus-daemon", "ip", "iptables", "nsenter", "pgrep", "runc", "setpriv", "systemctl")
_DOCKER_PROGRAMS = ("docker", "dockerd", "containerd", "containerd-shim-runc-v2")
# Debian 12's own dockerd, 20.10, rejects running GPU tasks. Later releases' run on it, though their runc does not.
CURRENT, OLDER = "forky", "trixie"  # Docker 28 with containerd 2, and Docker 26.1 with containerd 1.7
_PACKAGES = ("docker.io", "docker-cli", "docker-compose", "containerd")


def docker(release=CURRENT):
    """The folder of Docker's programs, and the folder of their units."""
    if named := os.environ.get(DOCKER_VARIABLE):
        return Path(named).resolve(), Path(__file__).with_name("units")
    unpacked = debian.unpacked(f"{release} main", *_PACKAGES)

    def gather(folder):
        for place in ("usr/libexec/docker/cli-plugins", "usr/sbin", "usr/bin"):
            for program in (unpacked / place).glob("*"):
                if program.exists() and not (folder / program.name).exists():  # docker-init's link dangles
                    os.link(program.resolve(), folder / program.name)

    return cached(f"{release}-programs", gather), unpacked / "usr/lib/systemd/system"


def has_cgroup_v1():
    return "devices" in cgroups.hierarchies()


def missing(*programs):
    """Why the lab cannot run here, or None once it is ready."""
    if os.geteuid() != 0:
        return "the lab needs root"
    if absent := [name for name in (*_PROGRAMS, *programs) if not shutil.which(name, path=PATH)]:
        return f"the lab needs {', '.join(absent)}: .ci/run installs them"
    if cgroups.UNIFIED not in cgroups.hierarchies():
        return "the lab needs cgroup v2 to be mounted, alone or beside v1"
    try:
        folder, _ = docker()
    except subprocess.CalledProcessError as error:
        return f"the lab could not fetch Docker ({error.stderr.strip()}): set {DOCKER_VARIABLE} to a folder of it"
    if absent := [name for name in _DOCKER_PROGRAMS if not (folder / name).exists()]:
        return f"{DOCKER_VARIABLE} is {folder}, which lacks {', '.join(absent)}"
    _compile()
    return None


@functools.cache
def _compile():
    """Nodes cannot write to the checkout, so they would compile each module at every start."""
    for package in ("swarmhook", "tests/lab"):
        compileall.compile_dir(REPOSITORY / package, quiet=2)
