"""One container's creation: decide, write the spec, log. Shared by the wrapper and the hook."""

from __future__ import annotations

import os
import time

from swarmhook.base import events, paths
from swarmhook.base.errors import SwarmhookError, UnknownGpuError
from swarmhook.base.words import printable

from . import decide, device_nodes, snapshot, spec, toolkit
from .container import Container
from .leases import LeaseBook
from .requests import is_of_another_node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Event, Snapshot

    from .container import Decision

_FRESH_SECONDS = 5
# Only a container that has it can be a job, so no other start pays for reading its labels.
_VARIABLE_OF_EVERY_JOB = "NODE_RANK"


class Creation:
    def __init__(
        self, root: str, bundle: str, container_id: str, verb: str = "create", hook_pid: int | None = None
    ) -> None:
        self._root = root
        self._bundle = os.path.realpath(bundle)
        self._spec_path = self._bundle + "/config.json"
        self._id = container_id
        self._verb = verb
        self._hook_pid = hook_pid
        self._book = LeaseBook(root)
        self._container: Container | None = None
        self._is_leased = False

    def prepare(self) -> tuple[Decision, Snapshot]:
        container, decision, facts = self._decide_or_wait()
        if decision.units and (self._book.swept or os.access(self._root + paths.HEALTH_REQUEST, os.F_OK)):
            from . import waiting

            if waiting.for_the_monitor(container, self._book.swept):
                container, decision, facts = self._decide_or_wait()

        if decision.units and _VARIABLE_OF_EVERY_JOB in container.env:
            from . import docker_records, job_runs

            labels = spec.view(container.docker_record(self._id), "Config", "Labels")
            data_root = docker_records.data_root_of(container.spec)
            is_job = job_runs.begin(self._root, data_root, self._id, labels, decision.units, facts["docker_pid"])
            if is_job and not self._hook_pid:
                job_runs.allow_locked_memory()
        if decision.units and decision.route == "nvidia":
            toolkit.write_trusting_config(self._root, facts["settings"])
        if decision.edited:
            spec.save(self._spec_path, container.spec)
        if decision.units or decision.route != "runc" or spec.view(container.spec, "linux").get("devices"):
            device_nodes.link_for_systemd(self._root)
        for event, message in decision.events:
            self._log(event, message)
        return decision, facts

    def _decide_or_wait(self) -> tuple[Container, Decision, Snapshot]:
        container = Container(
            self._root, self._id, self._bundle, spec.load(self._spec_path), self._verb, self._hook_pid
        )
        self._container = container
        try:
            decision, facts = self._decide(container)
        except SwarmhookError as refusal:
            if not refusal.is_worth_a_wait or not container.is_task(self._id):
                raise
            from . import waiting

            self._log(
                "warning",
                f"it waits up to {waiting.CARD_SECONDS} s for what it reserved, because {refusal.problem.message}",
            )
            decision, facts = waiting.for_a_card(lambda: self._decide_by(container, snapshot.load(self._root)))
        return container, decision, facts

    def _decide(self, container: Container) -> tuple[Decision, Snapshot]:
        facts = snapshot.load(self._root)
        reserved = [variable for variable in facts["gpu_variables"] if variable in container.env]
        # A GPU that is not in the table would be replaced, so it is first looked for.
        if any(is_of_another_node(variable, container.env[variable], facts) for variable in reserved):
            facts = self._newer_snapshot()
        if reserved:
            snapshot.refresh_if_old(self._root, facts)
        try:
            return self._decide_by(container, facts)
        except UnknownGpuError:
            if facts["driver_state"] == "silent":
                return self._decide_by(container, snapshot.after_waiting_for_the_driver(self._root, facts))
            return self._decide_by(container, self._newer_snapshot())

    def _decide_by(self, container: Container, facts: Snapshot) -> tuple[Decision, Snapshot]:
        decision = decide.decide(container, facts, self._book)
        self._is_leased = bool(decision.units)
        return decision, facts

    def _newer_snapshot(self) -> Snapshot:
        """A snapshot that was made just now.

        A new MIG layout, a swapped card or one that has recovered changes no file that is watched.
        """
        return snapshot.load(self._root, newer_than=time.time() - _FRESH_SECONDS)

    def _log(self, event: Event, message: str) -> None:
        name = self._container.name_of(self._id) if self._container else ""
        events.record(self._root, event, self._id, message, name)

    def refuse(self, error: Exception) -> str:
        """Give back the lease, log the refusal, and return it as one line."""
        if self._is_leased:
            self._book.release(self._bundle)
        if isinstance(error, FileNotFoundError) and not os.path.exists(self._bundle):
            error = SwarmhookError("its start was given up before it had its GPUs, as happens when Docker stops")
        message = describe(self._root, error)
        self._log("refused", message)
        return message


def describe(root: str, error: Exception) -> str:
    if isinstance(error, SwarmhookError):
        return printable(str(error))

    from swarmhook.base import tracebacks

    return printable(str(tracebacks.report(root, error)))
