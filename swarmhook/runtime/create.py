"""One container's creation: decide, write the spec, log. Shared by the wrapper and the hook."""

from __future__ import annotations

import os
import time

from . import decide, device_nodes, events, snapshot, spec
from .container import Container
from .errors import SwarmhookError, UnknownGpuError, printable
from .leases import LeaseBook
from .requests import is_of_another_node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .decision import Decision
    from .shapes import Event, Snapshot

_FRESH_SECONDS = 5


class Creation:
    def __init__(
        self, root: str, bundle: str, container_id: str, verb: str = "create", hook_pid: int | None = None
    ) -> None:
        self._root = root
        self._bundle = os.path.realpath(bundle)
        self._id = container_id
        self._verb = verb
        self._hook_pid = hook_pid
        self._book = LeaseBook(root)
        self._container: Container | None = None
        self._is_leased = False

    def prepare(self) -> tuple[Decision, Snapshot]:
        path = self._bundle + "/config.json"
        container = Container(self._root, self._id, self._bundle, spec.load(path), self._verb, self._hook_pid)
        self._container = container
        facts = snapshot.load(self._root)
        reserved = [variable for variable in facts["gpu_variables"] if variable in container.env]
        # A GPU that is not in the table would be replaced, so it is first looked for.
        if any(is_of_another_node(variable, container.env[variable], facts) for variable in reserved):
            facts = self._newer_snapshot()
        if reserved:
            snapshot.refresh_if_old(self._root, facts)
        try:
            decision = decide.decide(container, facts, self._book)
        except UnknownGpuError:
            if facts["driver_state"] == "silent":
                facts = snapshot.after_waiting_for_the_driver(self._root, facts)
            else:
                facts = self._newer_snapshot()
            decision = decide.decide(container, facts, self._book)
        self._is_leased = bool(decision.units)

        if decision.units and decision.route == "nvidia":
            from . import handover

            handover.write_trusting_config(self._root, facts["settings"])
        if decision.edited:
            spec.save(path, container.spec)
        if decision.route != "runc" or spec.view(container.spec, "linux").get("devices"):
            device_nodes.link_for_systemd(self._root)
        for event, message in decision.events:
            self._log(event, message)
        return decision, facts

    def _newer_snapshot(self) -> Snapshot:
        """A new MIG layout, a swapped card or one that has recovered need not change any file that is watched."""
        return snapshot.load(self._root, newer_than=time.time() - _FRESH_SECONDS)

    def _log(self, event: Event, message: str) -> None:
        name = self._container.name_of(self._id) if self._container else ""
        events.record(self._root, event, self._id, message, name)

    def refuse(self, error: Exception) -> str:
        """Give back the lease, log the refusal, and return it as one line."""
        if self._is_leased:
            self._book.release(self._bundle)
        message = describe(self._root, error)
        self._log("refused", message)
        return message


def describe(root: str, error: Exception) -> str:
    if isinstance(error, SwarmhookError):
        return printable(str(error))

    from . import tracebacks

    return printable(str(tracebacks.report(root, error)))
