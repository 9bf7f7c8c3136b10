"""The stand-in libcuda, and the least of this Python that can run doctor's CUDA trial in a container."""

import hashlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from swarmhook.doctor import cuda_trial

from .cache import cached

_LIST_FILES = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
import locale, os, pkgutil
modules = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
mapped = [line.split()[-1] for line in open("/proc/self/maps") if " /" in line]
print(*filter(None, [*modules, *mapped, os.__file__]), sep="\\n")
"""


def library():
    source = Path(__file__).with_name("cuda.c")

    def build(folder):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)

    return cached(f"cuda-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}", build) / "libcuda.so.1"


def uuids_of(cards):
    """The value of SIMULATED_CUDA_UUIDS, for cards in the order of their minors."""
    return "".join(card.uuid[4:].replace("-", "") for card in cards)


def add_python(archive_path, links):
    """Adds /bin/python3 to an archive of an image's files, and these symbolic links."""
    python = os.path.realpath(sys.executable)
    listing = subprocess.check_output([python, "-I", "-c", _LIST_FILES, cuda_trial.__file__], text=True)
    paths = {line for line in listing.splitlines() if line.startswith("/") and os.path.isfile(line)}
    # The loader looks for libraries by the names of their links.
    for binary in [python, *(path for path in paths if path.endswith(".so"))]:
        linked = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
        paths.update(word for word in linked.split() if word.startswith("/"))
    with tarfile.open(archive_path, "a", dereference=True) as archive:
        for path in sorted({*map(os.path.normpath, paths), python}):
            archive.add(path, path.lstrip("/"))
        for name, target in {"/bin/python3": python, **links}.items():
            link = tarfile.TarInfo(name.lstrip("/"))
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
