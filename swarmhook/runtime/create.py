"""One container's creation: decide, take the lease, write the spec. Shared by the wrapper and the hook."""

from __future__ import annotations

import os
import time

from . import decide, events, handover, snapshot, spec
from .errors import SwarmhookError, UnknownGpuError, printable
from .leases import LeaseBook
from .resolver import read_requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Snapshot

_FRESH_SECONDS = 5


class Creation:
    def __init__(self, root: str, bundle: str, container: str, verb: str, pid: int = 0) -> None:
        self._root = root
        self._bundle = os.path.realpath(bundle)
        self._container = container
        self._verb = verb
        self._pid = pid
        self._book = LeaseBook(root)
        self._leased = False

    def prepare(self) -> tuple[decide.Decision, Snapshot]:
        path = self._bundle + "/config.json"
        document = spec.load(path)
        known = snapshot.load(self._root)
        try:
            decision = self._decide(document, known)
        except UnknownGpuError:
            # A new MIG layout or a swapped card need not change any file that the snapshot watches.
            known = snapshot.load(self._root, newer_than=time.time() - _FRESH_SECONDS)
            decision = self._decide(document, known)

        if decision.units and decision.route == "nvidia":
            handover.write_trusting_config(self._root, known["settings"])
        if decision.edited:
            spec.save(path, document)
        for event, message in decision.events:
            events.record(self._root, event, self._container, message)
        return decision, known

    def _decide(self, document: dict[str, object], known: Snapshot) -> decide.Decision:
        requests = read_requests(spec.environment(document), known)
        if not requests:
            return decide.without_reservation(document, known, self._verb)
        with self._book.lock():
            holdings = self._book.held_by_others(self._bundle, sweep=True)
            decision = decide.with_reservation(document, requests, holdings, known, self._root, self._verb)
            self._book.take(self._bundle, self._container, decision.units, self._pid)
            self._leased = True
        return decision

    def refuse(self, error: Exception) -> str:
        """Give back the lease, log the refusal, and return it as one line."""
        if self._leased:
            self._book.release(self._bundle)
        message = describe(error)
        events.record(self._root, "refused", self._container, message)
        return message


def describe(error: Exception) -> str:
    if isinstance(error, SwarmhookError):
        return printable(str(error))
    return printable(f"unexpected {type(error).__name__} ({error}); run 'swarmhook doctor' on this node")
