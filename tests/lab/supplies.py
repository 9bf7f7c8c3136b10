"""What the lab needs from this machine, and the engine that it unpacks for itself."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from ..support.cache import CACHE

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ENGINE = CACHE / "engine"
IMAGE = CACHE / "image.tar"
_PROGRAMS = ("apt-get", "busybox", "cc", "ip", "iptables", "nsenter", "pgrep", "runc", "unshare")

# Debian 12's own dockerd, 20.10, rejects running GPU tasks. Debian 13's runs on Debian 12, though its runc does not.
_DOWNLOAD = """
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
test -n "$mirror"
mkdir -p lists/partial
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >trixie.list
private="-qq -oDir::Etc::sourcelist=$PWD/trixie.list -oDir::Etc::sourceparts=/dev/null -oDir::State::Lists=$PWD/lists"
private="$private -oDir::Cache=$PWD -oAPT::Sandbox::User=root"
apt-get $private update
apt-get $private download docker.io docker-cli docker-compose containerd
for package in *.deb; do dpkg -x "$package" unpacked; done
"""


def missing(*programs):
    """Why the lab cannot run here, or None once it is ready."""
    if os.geteuid() != 0:
        return "the lab needs root"
    if absent := [name for name in (*_PROGRAMS, *programs) if not shutil.which(name, path=PATH)]:
        return f"the lab needs {', '.join(absent)}: .ci/run installs them"
    if ":devices:" not in Path("/proc/self/cgroup").read_text():
        return "the lab needs cgroup v1"
    if not ENGINE.exists():
        downloads = CACHE / "downloads"
        downloads.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(["sh", "-ec", _DOWNLOAD], cwd=downloads, capture_output=True, text=True)
        if done.returncode:
            return f"the lab could not fetch dockerd from Debian: {done.stderr.strip()}"
        (downloads / "unpacked").rename(ENGINE)
    if not IMAGE.exists():
        _build_image()
    return None


def _build_image():
    busybox = shutil.which("busybox", path=PATH)
    unfinished = IMAGE.with_suffix(".new")
    with tarfile.open(unfinished, "w") as archive:
        archive.add(os.path.realpath(busybox), "busybox")
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "/busybox"
            archive.addfile(link)
    unfinished.rename(IMAGE)
