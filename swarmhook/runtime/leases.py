"""The node's own account of who holds which unit: one small file per container.

A lease lives as long as its container's bundle folder, so nothing has to run at delete. A dockerd that ends in the
middle of a start can leave that folder for good, so after the end of its dockerd a lease needs a running process too.
"""

from __future__ import annotations

import os
import time

from swarmhook.base import events, fastjson, files, limits, paths

from .allocator import Holdings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Lease, Snapshot

    from .container import Container

FORMAT = 1
# runc writes this into the bundle once it has created the container.
PID_FILE = "init.pid"
# The name of a container's first process until it is started.
_NAME_BEFORE_THE_START = b"runc:[2:INIT]\n"
_LOCK_SECONDS = 30
_USUAL_SIZE = 4 * limits.KIB
_LARGEST_SIZE = 256 * limits.KIB
_FIELD_TYPES = {
    "container": str,
    "bundle": str,
    "inode": int,
    "process": list,
    "units": list,
    "since": int,
    "memory_mib": int,
}
_LATEST_TIME = 253_402_300_799  # the last second that has a four-digit year


class _NoLock:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class LeaseBook:
    def __init__(self, root: str, *, read_only: bool = False) -> None:
        """A read-only book answers as the real one would, and changes nothing."""
        self._root = root
        self._folder = root + paths.LEASES
        self._read_only = read_only
        self.swept: list[Lease] = []  # those whose containers were found to have ended

    def lock(self) -> files.Lock | _NoLock:
        return _NoLock() if self._read_only else files.Lock(self._folder + ".lock", _LOCK_SECONDS)

    def live(self, *, sweep: bool = False) -> list[Lease]:
        """The leases of the containers that still exist. With `sweep`, which needs the lock, it deletes the others."""
        leases = []
        for name in files.names_in(self._folder):
            path = f"{self._folder}/{name}"
            is_finished = name.endswith(".json")
            lease = read_lease(path) if is_finished else None
            if lease and is_alive(lease):
                leases.append(lease)
            elif sweep:
                files.remove(path)
                if lease:
                    self.swept.append(lease)
                elif is_finished:
                    events.record(self._root, "warning", "", f"dropped the corrupt lease {path}")
        return leases

    def ended(self) -> list[Lease]:
        """The leases whose containers have ended. Their files stay until the next GPU container starts."""
        filed = (
            read_lease(f"{self._folder}/{name}") for name in files.names_in(self._folder) if name.endswith(".json")
        )
        return [lease for lease in filed if lease and not is_alive(lease)]

    def holdings_of_others(self, container: Container, snapshot: Snapshot) -> Holdings:
        """What all other containers hold. The caller must have the lock."""
        leases = [lease for lease in self.live(sweep=not self._read_only) if lease["bundle"] != container.bundle]
        return Holdings([*leases, *self._recovered(container, leases, snapshot)])

    def _recovered(self, container: Container, leases: list[Lease], snapshot: Snapshot) -> list[Lease]:
        """Leases for the running containers that have a GPU and none: they predate swarmhook, or theirs was lost.

        The engine keeps its bundles side by side. Those without a GPU are noted, so that each is read only once.
        """
        folder, own_name = os.path.split(container.bundle)
        leased = {lease["bundle"] for lease in leases}
        others = [name for name in files.names_in(folder) if name != own_name and f"{folder}/{name}" not in leased]
        if not others:
            return []
        rules = [snapshot["gpu_variables"], snapshot["settings"]["has_open_cards"], snapshot["settings"]["unreserved"]]
        noted = self._noted_without_gpus(rules)
        unread = [name for name in others if name not in noted and running_pid(f"{folder}/{name}")]
        if not unread:
            return []

        from . import recovery

        node = recovery.NodeFacts(snapshot["cards"], snapshot["pools"], snapshot["gpu_variables"], snapshot["settings"])
        found = recovery.leases_of([f"{folder}/{name}" for name in unread], leases, node)
        if not self._read_only:
            for lease in found:
                self._write(lease, snapshot["docker_pid"])
            holders = {os.path.basename(lease["bundle"]) for lease in found}
            without_gpus = [name for name in others if name in noted] + [name for name in unread if name not in holders]
            self._note_without_gpus(rules, without_gpus)
        return found

    def _noted_without_gpus(self, rules: object) -> set[str]:
        """The containers that were found to have no GPU.

        The note is ignored once the rules for who is a holder have changed.
        """
        try:
            with open(self._folder + ".without-gpus", "rb") as file:
                noted_rules, names = fastjson.loads(file.read(limits.STATE_FILE))
        except (OSError, ValueError):
            return set()
        return set(names) if noted_rules == rules else set()

    def _note_without_gpus(self, rules: object, names: list[str]) -> None:
        files.replace(self._folder + ".without-gpus", fastjson.dumps([rules, names]))

    def share(self, bundle: str, container: str, gpus: list[str], pid: int = 0, docker_pid: int = 0) -> None:
        """Leases open cards, which others may share. The caller must have the lock."""
        if not self._read_only:
            self._write(_ending_with(pid, new_open_lease(bundle, container, gpus)), docker_pid)

    def take(
        self, bundle: str, container: str, units: list[str], pid: int = 0, memory_mib: int = 0, docker_pid: int = 0
    ) -> None:
        """Leases the units. The caller must have the lock."""
        if not self._read_only:
            self._write(_ending_with(pid, new_lease(bundle, container, units, memory_mib)), docker_pid)

    def _write(self, lease: Lease, docker_pid: int) -> None:
        if docker_pid and not has_ended(docker_pid):
            lease["docker_pid"] = docker_pid
        files.make_folder(self._folder)
        try:
            path = self._path(lease["bundle"])
        except FileNotFoundError:
            return  # a recovered container has just ended
        files.replace(path, fastjson.dumps(lease))

    def release(self, bundle: str) -> None:
        try:
            files.remove(self._path(bundle))
        except OSError:
            pass  # the bundle is gone, and the lease with it

    def _path(self, bundle: str) -> str:
        # Named by inode, so that nobody's text becomes part of a path.
        status = os.stat(bundle)
        return f"{self._folder}/{status.st_dev}-{status.st_ino}.json"


def new_lease(bundle: str, container: str, units: list[str], memory_mib: int) -> Lease:
    return {
        "format": FORMAT,
        "container": container,
        "bundle": bundle,
        "inode": os.stat(bundle).st_ino,
        "process": [],
        "units": units,
        "since": int(time.time()),
        "memory_mib": memory_mib,
    }


def new_open_lease(bundle: str, container: str, gpus: list[str]) -> Lease:
    lease = new_lease(bundle, container, gpus, 0)
    lease["is_open"] = True
    return lease


def _ending_with(pid: int, lease: Lease) -> Lease:
    """The lease, made to end with this process too. Some engines keep a bundle after its container has ended."""
    started = _start_time(pid) if pid else None
    if started is not None:
        lease["process"] = [pid, started]
    return lease


def key_of(lease: Lease) -> str:
    """What tells this lease from any other. A container that is started again gets a new key."""
    return f"{lease['container']}:{lease['inode']}:{lease['since']}"


def read_lease(path: str) -> Lease | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # A large buffer is mapped afresh for each file, which would double the cost of a full book.
            data = os.read(descriptor, _USUAL_SIZE)
            if len(data) == _USUAL_SIZE:
                data += os.read(descriptor, _LARGEST_SIZE)
        finally:
            os.close(descriptor)
        lease: Lease = fastjson.loads(data)
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(lease, dict):
        return None
    # The format number is not checked: later formats only add fields, and their holders still count.
    lease.setdefault("memory_mib", 0)
    for field, field_type in _FIELD_TYPES.items():
        if not isinstance(lease.get(field), field_type):
            return None
    if not isinstance(lease.get("docker_pid", 0), int):
        return None
    for unit in lease["units"]:
        if not isinstance(unit, str):
            return None
    if not 0 <= lease["since"] <= _LATEST_TIME:
        lease["since"] = 0  # it still holds its GPUs
    return lease


def is_alive(lease: Lease) -> bool:
    try:
        if os.stat(lease["bundle"]).st_ino != lease["inode"]:
            return False  # the same container was started again
    except PermissionError:
        return True  # only root may look into containerd's folders
    except (OSError, ValueError):
        return False
    if has_outlived_docker(lease) and _is_left_over(lease["bundle"]):
        return False
    if not lease["process"]:
        return True
    pid = lease["process"][0]
    return [pid, _start_time(pid)] == lease["process"]


def _is_left_over(bundle: str) -> bool:
    """Other engines keep no such file in their bundles."""
    return os.access(f"{bundle}/{PID_FILE}", os.F_OK) and not running_pid(bundle)


def has_outlived_docker(lease: Lease) -> bool:
    return "docker_pid" in lease and has_ended(lease["docker_pid"])


def has_ended(pid: int) -> bool:
    """It is quick, and errs on the safe side: a pid that has been given out again keeps a card held."""
    return not os.access(f"/proc/{pid}", os.F_OK)


def running_pid(bundle: str) -> int:
    """The pid of the container's first process, or 0 if that has ended or has yet to be started."""
    try:
        with open(f"{bundle}/{PID_FILE}", "rb") as file:
            pid = int(file.readline(limits.KIB))
        with open(f"/proc/{pid}/comm", "rb") as file:
            return 0 if file.read() == _NAME_BEFORE_THE_START else pid
    except (OSError, ValueError):
        return 0


def _start_time(pid: int) -> int | None:
    """When the process started. That is the 22nd field of its stat, counted past its name, which can hold spaces."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return None
