"""What a manager can tell: the dangers in swarm's own bookkeeping, and every node's findings."""

from collections.abc import Iterator

from swarmhook.base.errors import Problem
from swarmhook.base.words import nodes_by_message
from swarmhook.engine import client
from swarmhook.node.look import denied_containers
from swarmhook.node.reports import Report
from swarmhook.swarm import denials, overbooking, relay, state
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.state import Node, Swarm

from . import occupancy
from .facts import Facts, ok, warn

_LEVELS = ["fail", "warn", "skip", "ok"]  # the gravest first
# A report's cards are newer than its findings, so these checks are made again from the cards.
_FROM_CARDS = ("health", "users")


def engine(facts: Facts) -> Iterator[Problem]:
    info = facts.info()
    if client.is_manager(info):
        with facts.docker() as api:
            swarm = state.fetch(api)
            readings = relay.read(api, swarm) if relay.find(swarm) else []
        reports = relay.fresh_reports(readings).values()
        yield from _dangers(swarm)
        yield from _silent_nodes(readings)
        yield from _denials(swarm, [*reports, Report(denied=denied_containers(facts.root))])
    yield ok(f"Docker {info.get('ServerVersion')}")


def _dangers(swarm: Swarm) -> list[Problem]:
    return [danger.problem.marked("warn", check="engine") for danger in overbooking.find(swarm)]


def _silent_nodes(readings: list[Reading]) -> Iterator[Problem]:
    """A node that a person has closed, or whose monitor is off, is as its owner wants it."""
    for each in readings:
        if each.problem and each.condition != "no-monitor" and each.node.gpu_kinds and not each.node.closed_as:
            yield warn(f"{each.node.name} is not heard, and so gets no job: {each.problem.message}", each.problem.fix)


def _denials(swarm: Swarm, reports: list[Report]) -> list[Problem]:
    return [problem.marked(check="unreserved") for problem in denials.find(swarm, reports).values()]


def of_interest(readings: list[Reading]) -> list[Reading]:
    """A node with neither GPUs nor a report is as it should be."""
    return [reading for reading in readings if reading.node.gpu_kinds or reading.report or reading.node.closed_as]


def problems_in(report: Report, node: Node | None = None) -> list[Problem]:
    """What `status` shows: those of the level fail, and with the level skip what cannot be told."""
    miscount = overbooking.miscount(node, report) if node else None
    problems = [*filter(None, [miscount]), *report.shortfalls().values(), *report.problems]
    problems += occupancy.health_of(report.cards)
    return [problem for problem in problems if problem.level in ("fail", "skip")]


def findings_of_all(swarm: Swarm, readings: list[Reading]) -> dict[Problem, list[str]]:
    """Each finding once, with the nodes that have it. One about the swarm itself has none. The gravest come first."""
    said = [(reading.node.name, finding) for reading in readings for finding in _of_node(reading)]
    of_the_swarm = [*_dangers(swarm), *_denials(swarm, list(relay.fresh_reports(readings).values()))]
    findings = {**{finding: [] for finding in of_the_swarm}, **nodes_by_message(said)}
    return dict(sorted(findings.items(), key=lambda item: _LEVELS.index(item[0].level)))


def _of_node(reading: Reading) -> Iterator[Problem]:
    """What a stale report says may no longer be so."""
    if reading.problem:
        level = "warn" if reading.node.gpu_kinds or reading.report else "skip"
        yield reading.problem.marked(level, check=reading.condition)
    elif reading.report:
        if miscount := overbooking.miscount(reading.node, reading.report):
            yield miscount.marked(check="engine")
        yield from _of_report(reading.report)


def _of_report(report: Report) -> Iterator[Problem]:
    yield from (finding.marked(check="health") for finding in occupancy.health_of(report.cards))
    yield from (finding.marked(check="users") for finding in occupancy.misuse(report.cards))
    for finding in report.findings:
        if finding.check not in _FROM_CARDS:
            yield finding if finding.level in _LEVELS else finding.marked("warn")  # a later release may have others
    yield from (problem.marked("warn", check="monitor") for problem in report.problems)
