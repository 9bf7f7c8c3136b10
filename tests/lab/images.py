"""The lab's images. Each is this machine's static busybox, with the variables of the image that it plays."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile

from ..support.cache import cached
from ..support.machine import CUDA_IMAGE, NVD

IMAGES = {
    "plain": (),
    "busybox": (),
    "cuda": CUDA_IMAGE,
    "cuda13": (f"{NVD}=all", "CUDA_VERSION=13.0.0", "NVIDIA_REQUIRE_CUDA=cuda>=13.0"),
    "legacy": ("CUDA_VERSION=9.0.176",),
}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def folder():
    """It holds `files.tar` for `import`, and `images.tar` for `docker load`."""
    return cached(f"images-{hashlib.sha256(repr(IMAGES).encode()).hexdigest()[:12]}", _build)


def _build(output):
    busybox = shutil.which("busybox")
    files = output / "files.tar"
    with tarfile.open(files, "w") as archive:
        archive.add(os.path.realpath(busybox), "busybox")
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "/busybox"
            archive.addfile(link)

    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files.read_bytes()).hexdigest()}"]}
    platform = {"os": "linux", "architecture": _ARCHITECTURES[os.uname().machine]}
    manifest = []
    with tarfile.open(output / "images.tar", "w") as archive:
        archive.add(files, files.name)
        for name, variables in IMAGES.items():
            config = {**platform, "comment": name, "config": {"Env": variables}, "rootfs": layers}
            _add_json(archive, f"{name}.json", config)
            manifest.append({"Config": f"{name}.json", "RepoTags": [f"{name}:latest"], "Layers": [files.name]})
        _add_json(archive, "manifest.json", manifest)


def _add_json(archive, name, value):
    content = json.dumps(value).encode()
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))
