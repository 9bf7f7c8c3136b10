"""What the tests build or download once, shared by parallel workers and by checkouts."""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path

CACHE = Path(tempfile.gettempdir(), f"swarmhook-tests-{os.geteuid()}")


def cached(name, build):
    """The cache's folder of that name. If there is none, `build(folder)` fills it, and nobody sees it half made."""
    CACHE.mkdir(mode=0o755, exist_ok=True)
    # Its name can be guessed, and its programs are run.
    status = CACHE.lstat()
    assert status.st_uid == os.geteuid() and not status.st_mode & 0o022, f"another user can write to {CACHE}: remove it"
    folder = CACHE / name
    if folder.exists():
        return folder
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = CACHE / f"{name}.unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
    return folder
