"""What a manager can tell: the dangers in swarm's own bookkeeping, and every node's findings."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from swarmhook.runtime.errors import Problem
from swarmhook.swarm import dangers, managers, state
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.reports import Report
from swarmhook.swarm.state import Swarm

from . import occupancy
from .facts import Facts
from .findings import Finding, Status, ok

_STATUSES: dict[str, Status] = {"fail": "fail", "warn": "warn", "skip": "skip", "ok": "ok"}  # the gravest first
# A report's cards are newer than its findings, so these checks are made again from the cards.
_FROM_CARDS = ("health", "users")


@dataclass
class SharedFinding:
    finding: Finding
    nodes: list[str] = field(default_factory=list)  # none for a finding about the swarm itself


def engine(facts: Facts) -> Iterator[Finding]:
    info = facts.info()
    if managers.is_manager(info):
        with facts.docker() as api:
            swarm = state.fetch(api)
        yield from _dangers(swarm)
    yield ok(f"Docker {info.get('ServerVersion')}")


def _dangers(swarm: Swarm) -> list[Finding]:
    return [Finding("warn", danger.problem, "engine") for danger in dangers.find(swarm)]


def of_interest(readings: list[Reading]) -> list[Reading]:
    """A node with neither GPUs nor a report is as it should be."""
    return [reading for reading in readings if reading.node.gpu_kinds or reading.report]


def findings_of_all(swarm: Swarm, readings: list[Reading]) -> list[SharedFinding]:
    """Each finding once, with the nodes that have it. The gravest come first."""
    shared = {finding: SharedFinding(finding) for finding in _dangers(swarm)}
    for reading in of_interest(readings):
        for finding in dict.fromkeys(_of_node(reading)):
            shared.setdefault(finding, SharedFinding(finding)).nodes.append(reading.node.name)
    order = list(_STATUSES)
    return sorted(shared.values(), key=lambda each: order.index(each.finding.status))


def _of_node(reading: Reading) -> Iterator[Finding]:
    """What a stale report says may no longer be so."""
    if reading.problem:
        yield Finding("warn", reading.problem, reading.condition)
    elif reading.report:
        yield from _of_report(reading.report)


def _of_report(report: Report) -> Iterator[Finding]:
    for finding in occupancy.reported_health(report.cards):
        yield replace(finding, check="health")
    for finding in occupancy.misuse(report.cards):
        yield replace(finding, check="users")
    for found in report.findings:
        if found.check not in _FROM_CARDS:
            # A later release may have statuses of its own.
            yield Finding(_STATUSES.get(found.status, "warn"), Problem(found.message, found.fix), found.check)
    for problem in report.problems:
        yield Finding("warn", Problem(problem), "monitor")
