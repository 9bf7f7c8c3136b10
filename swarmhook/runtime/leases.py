"""The node's own account of who holds which unit: one small file per container.

A lease lives as long as its container's bundle folder, so nothing has to run at delete.
"""

from __future__ import annotations

import os
import time

from . import events, fastjson, files, limits, paths
from .assign import Holdings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Lease

FORMAT = 1
_LOCK_SECONDS = 30
_USUAL_SIZE = 4 * limits.KIB
_FIELDS = (("container", str), ("bundle", str), ("inode", int), ("process", list), ("units", list), ("since", int))


class LeaseBook:
    def __init__(self, root: str) -> None:
        self._root = root
        self._folder = root + paths.LEASES

    def lock(self) -> files.Lock:
        return files.Lock(self._folder + ".lock", _LOCK_SECONDS)

    def live(self, sweep: bool = False) -> list[Lease]:
        """Sweeping deletes every other file, and needs the lock."""
        leases = []
        for name in files.names_in(self._folder):
            path = f"{self._folder}/{name}"
            finished = name.endswith(".json")
            lease = _read(path) if finished else None
            if lease and _is_alive(lease):
                leases.append(lease)
            elif sweep:
                files.remove(path)
                if finished and not lease:
                    events.record(self._root, "warning", "", f"dropped the corrupt lease {path}")
        return leases

    def held_by_others(self, bundle: str, sweep: bool = False) -> Holdings:
        others = (lease for lease in self.live(sweep) if lease["bundle"] != bundle)
        return Holdings({unit: lease["container"] for lease in others for unit in lease["units"]})

    def take(self, bundle: str, container: str, units: list[str], pid: int = 0) -> None:
        """Needs the lock. With a pid the lease ends with that process too, for engines that keep bundles."""
        started = _start_time(pid) if pid else None
        lease: Lease = {
            "format": FORMAT,
            "container": container,
            "bundle": bundle,
            "inode": os.stat(bundle).st_ino,
            "process": [] if started is None else [pid, started],
            "units": units,
            "since": int(time.time()),
        }
        files.make_folder(self._folder)
        files.replace(self._path(bundle), fastjson.dumps(lease))

    def release(self, bundle: str) -> None:
        try:
            files.remove(self._path(bundle))
        except OSError:
            pass  # the bundle is gone, and the lease with it

    def _path(self, bundle: str) -> str:
        # Named by inode, so that nobody's text becomes part of a path.
        status = os.stat(bundle)
        return f"{self._folder}/{status.st_dev}-{status.st_ino}.json"


def _read(path: str) -> Lease | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # A large buffer is mapped afresh for each file, which would double the cost of a full book.
            data = os.read(descriptor, _USUAL_SIZE)
            data += os.read(descriptor, 128 * limits.KIB) if len(data) == _USUAL_SIZE else b""
            lease: Lease = fastjson.loads(data)
        finally:
            os.close(descriptor)
    except (OSError, ValueError, RecursionError):
        return None
    # The format number is not checked: later formats only add fields, and their holders still count.
    if not isinstance(lease, dict) or not all(isinstance(lease.get(field), kind) for field, kind in _FIELDS):
        return None
    return lease if all(isinstance(unit, str) for unit in lease["units"]) else None


def _is_alive(lease: Lease) -> bool:
    try:
        if os.stat(lease["bundle"]).st_ino != lease["inode"]:
            return False  # the same container was started again
    except PermissionError:
        return True  # only root may look into containerd's folders
    except (OSError, ValueError):
        return False
    process = lease["process"]
    return not process or [process[0], _start_time(process[0])] == process


def _start_time(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return None
