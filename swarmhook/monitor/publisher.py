"""Where metrics go: to a file and a port for the monitor, or to the caller for `swarmhook metrics`."""

import time
from dataclasses import dataclass

from swarmhook.node import presence, survey
from swarmhook.runtime import files
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.swarm.reports import Report

from . import cluster, metrics, report, tenants
from .listener import Address, Listener
from .metrics import Figures


@dataclass(frozen=True)
class _Rendered:
    text: bytes
    at: float  # by the monotonic clock


class Publisher:
    def __init__(self, root: str, textfile: str | None = None, address: Address | None = None) -> None:
        self._root = root
        self._textfile = textfile
        self._latest: _Rendered | None = None
        self._listener = Listener(address, self._serve) if address else None

    @property
    def is_wanted(self) -> bool:
        return bool(self._textfile or self._listener)

    def publish(self, node_report: Report, driver_up: bool, waiting: dict[str, int] | None) -> None:
        if not self.is_wanted:
            return
        figures = Figures(node_report, driver_up, metrics.count_events(self._root), waiting, node_report.written)
        self._latest = _Rendered(metrics.render(figures), time.monotonic() - (time.time() - node_report.written))
        if self._textfile:
            self._write(self._textfile, self._latest.text)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _write(self, path: str, text: bytes) -> None:
        try:
            files.replace(path, text)
        except SwarmhookError as error:
            fix = "check that its folder exists, and that the unit swarmhook-monitor lists it in ReadWritePaths="
            if isinstance(error.__cause__, PermissionError):
                fix = "make root the owner of its folder, since swarmhook-monitor may not write to other users' folders"
            raise SwarmhookError(error.problem.message, fix) from error

    def _serve(self) -> bytes | None:
        latest = self._latest
        if latest is None:
            return None
        return latest.text + metrics.render_age(time.monotonic() - latest.at)


@dataclass(frozen=True)
class Measurement:
    text: bytes
    problems: list[Problem]


def measure(root: str) -> Measurement:
    """The metrics of this moment. It needs no monitor, and writes nothing."""
    node = survey.survey(root)
    taken = presence.readings_of(node)
    present = tenants.find(node)
    problems = report.blind_spots(node, taken, present)
    waiting = None
    if not present.problem:
        try:
            waiting = cluster.attend(root, may_sync=False, count_waiting=True).waiting
        except SwarmhookError as error:
            problems.append(error.problem)

    node_report = report.build(node, taken, present, report.doctors_findings(node, taken), problems)
    age = report.age_of_last(root)
    last_pass = None if age is None else int(time.time()) - age
    text = metrics.render(Figures(node_report, not taken.problem, metrics.count_events(root), waiting, last_pass))
    return Measurement(text if age is None else text + metrics.render_age(age), problems)
