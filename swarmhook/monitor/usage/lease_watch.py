"""Looks at the node's leases, cheaply enough to do so several times a second."""

from collections.abc import Iterable
from dataclasses import dataclass

from swarmhook.runtime import files, paths, snapshot
from swarmhook.runtime.leases import is_alive, read_lease
from swarmhook.runtime.shapes import Lease

from .clock import Instant


@dataclass(frozen=True)
class Look:
    now: Instant
    live: dict[str, Lease]  # by key
    ended: dict[str, Lease]  # their files stay until the next GPU container starts
    twins: frozenset[str]  # keys of second leases, for containers that are counted by their first


def key_of(lease: Lease) -> str:
    """A container that is started again has another."""
    return f"{lease['container']}:{lease['inode']}:{lease['since']}"


class LeaseWatch:
    def __init__(self, root: str, live: Iterable[Lease] = ()) -> None:
        self._folder = root + paths.LEASES
        self._live = {key_of(lease): lease for lease in live}
        self._ended: dict[str, Lease] = {}
        self._filed: dict[str, Lease] = {}
        self._twins: set[str] = set()
        self._stamp: object = None
        self._is_settled = False

    def look(self, now: Instant, recovered: Iterable[Lease] = ()) -> Look:
        """A lease is followed until its container ends, even if its file goes. Recovered ones never had a file."""
        self._read_files()
        live = {key: lease for key, lease in self._live.items() if is_alive(lease)}
        bundles = {lease["bundle"] for lease in live.values()}
        offered = {key_of(lease): lease for lease in recovered} | self._filed
        self._twins &= offered.keys()
        for key, lease in offered.items():
            is_known = key in self._live or key in self._ended or key in self._twins
            if is_known or not is_alive(lease):
                continue
            if lease["bundle"] in bundles:
                self._twins.add(key)  # written again for a container that is already being counted
            else:
                live[key] = lease
                bundles.add(lease["bundle"])
        self._live = live
        self._ended = {key: lease for key, lease in self._filed.items() if key not in live and key not in self._twins}
        return Look(now, self._live, self._ended, frozenset(self._twins))

    def _read_files(self) -> None:
        """Once more after each change, since two changes close together can leave the same stamp."""
        stamp = snapshot.stamp(self._folder)
        if stamp == self._stamp and self._is_settled:
            return
        self._is_settled = stamp == self._stamp
        self._stamp = stamp
        names = [name for name in files.names_in(self._folder) if name.endswith(".json")]
        leases = [read_lease(f"{self._folder}/{name}") for name in names]
        self._filed = {key_of(lease): lease for lease in leases if lease}
