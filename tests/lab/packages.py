"""Debian packages for lab nodes: that of the checkout, and those of earlier releases. Each is built once."""

import hashlib
import shutil
import subprocess
import sys

from ..support.cache import cached
from ..support.machine import REPOSITORY

RELEASES = {"0.1.0": "27e4745", "0.2.0": "e687c1f", "0.3.0": "c070abc"}
_SOURCES = ("swarmhook", "packaging", "config", "docs", "Makefile", "pyproject.toml", "README.md", "CHANGELOG.md")


def build(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _source_files():
    found = (path for name in _SOURCES for path in (REPOSITORY / name, *(REPOSITORY / name).rglob("*")))
    return sorted(path.relative_to(REPOSITORY) for path in found if path.is_file() and "__pycache__" not in path.parts)


def copy_source(folder):
    for path in _source_files():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / path, folder / path)


def _package(name, put_source_in):
    def make(folder):
        put_source_in(folder)
        build("make", "deb", f"PYTHON={sys.executable}", cwd=folder)

    (package,) = cached(name, make).glob("dist/swarmhook_*_all.deb")
    return package


def of_the_checkout():
    digest = hashlib.sha256()
    for path in _source_files():
        digest.update(bytes(path) + b"\0" + (REPOSITORY / path).read_bytes())
    return _package(f"deb-{digest.hexdigest()[:12]}", copy_source)


def history_has(commit):
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True).returncode == 0


def of_the_commit(commit):
    def export(folder):
        build("git", "archive", "--output", folder / "source.tar", commit, cwd=REPOSITORY)
        build("tar", "-xf", "source.tar", cwd=folder)

    return _package(f"deb-{commit}", export)
