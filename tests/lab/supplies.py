"""What the lab needs from this machine, and the Docker that it runs."""

import compileall
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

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
# Debian 12's own dockerd, 20.10, rejects running GPU tasks. Debian 13's runs on Debian 12, though its runc does not.
_DOWNLOAD = """
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
test -n "$mirror" || { echo "apt has no Debian mirror" >&2; exit 1; }
mkdir -p programs units apt/lists/partial
cd apt
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >trixie.list
private="-qq -oDir::Etc::sourcelist=$PWD/trixie.list -oDir::Etc::sourceparts=/dev/null -oDir::State::Lists=$PWD/lists"
private="$private -oDir::Cache=$PWD -oAPT::Sandbox::User=root"
apt-get $private update
apt-get $private download docker.io docker-cli docker-compose containerd
for package in *.deb; do dpkg -x "$package" .; done
cp -L usr/libexec/docker/cli-plugins/* usr/sbin/* ../programs
cp -Ln usr/bin/* ../programs || true
mv usr/lib/systemd/system/* ../units
cd .. && rm -rf apt
"""


def _download(folder):
    subprocess.run(["sh", "-ec", _DOWNLOAD], cwd=folder, capture_output=True, text=True, check=True)


def docker():
    """The folder of Docker's programs, and the folder of their units."""
    if named := os.environ.get(DOCKER_VARIABLE):
        return Path(named).resolve(), Path(__file__).with_name("units")
    packages = cached("docker-from-debian-13", _download)
    return packages / "programs", packages / "units"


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
