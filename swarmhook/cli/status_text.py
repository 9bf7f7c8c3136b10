"""The text of `status`."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from swarmhook.doctor import occupancy
from swarmhook.runtime.errors import Problem, brief, counted, listed, printable
from swarmhook.swarm import capacity, dangers
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.state import Swarm

from . import output, status_rows, status_views
from .output import Row
from .status_views import ThisNode

_MOST_NODES = 12
# Every node's rows are as wide as the widest.
_WIDEST_CELL = 40
_NO_FIGURES = [""] * len(status_rows.TITLES)


def this_node(node: ThisNode) -> list[str]:
    view = node.view
    lines = output.hanging("Node ", view.name)
    rows = [Row(["GPU", "KIND", "MODEL", *status_rows.TITLES], ["USED BY"])]
    for card in view.cards:
        identity = [status_rows.index(card), status_rows.kind(card), status_rows.model(card)]
        cells = [*identity, card.state, *status_rows.figures(card)]
        rows.append(Row(cells, status_rows.notes(card, view), status_rows.colour(card)))
    if everywhere := status_rows.notes_for_every_card(view):
        rows.append(Row(["all", "", "", *_NO_FIGURES], everywhere))
    if view.cards:
        lines += output.table_with_notes(rows)
    elif not node.problems:
        lines.append("  it has no GPU")
    lines += section("Problems", node.problems)
    lines += section("Unknown", node.blind_spots)
    return lines + _events(node.events)


def all_nodes(readings: list[Reading]) -> list[str]:
    rows = [Row(["NODE", "GPU", "KIND", *status_rows.TITLES], ["USED BY"])]
    for reading in readings:
        rows += _rows_of(reading)
    problems = [(reading.node.name, problem) for reading in readings for problem in _problems_of(reading)]
    unknown = [(reading.node.name, problem) for reading in readings for problem in _blind_spots_of(reading)]
    table = output.table_with_notes(rows) if len(rows) > 1 else ["No node has reported a GPU."]
    return [*table, *section("Problems", once(problems)), *section("Unknown", once(unknown))]


def _rows_of(reading: Reading) -> list[Row]:
    node = status_views.of_reading(reading)
    is_fresh = reading.condition == "fresh"
    if not node.cards:
        state = "no GPU found" if is_fresh else reading.condition.replace("-", " ")
        unknown = status_rows.UNKNOWN
        rows = [[node.name, unknown, kind, state, unknown, unknown, unknown] for kind in reading.node.gpu_kinds]
        return [Row(cells, [], "yellow") for cells in rows]
    found = []
    for card in node.cards:
        reported = [status_rows.index(card), status_rows.kind(card), card.state if is_fresh else reading.condition]
        cells = [node.name, *(brief(text, _WIDEST_CELL) for text in reported), *status_rows.figures(card)]
        found.append(Row(cells, status_rows.notes(card, node), status_rows.colour(card) if is_fresh else "yellow"))
    if everywhere := status_rows.notes_for_every_card(node):
        found.append(Row([node.name, "all", "", *_NO_FIGURES], everywhere))
    return found


def _problems_of(reading: Reading) -> list[Problem]:
    if reading.problem or not reading.report:
        return []
    failures = [finding.problem for finding in occupancy.withdrawn(reading.report.cards) if finding.status == "fail"]
    return [*failures, *map(Problem, reading.report.problems)]


def _blind_spots_of(reading: Reading) -> list[Problem]:
    if reading.problem:
        return [reading.problem]
    cards = reading.report.cards if reading.report else []
    return [finding.problem for finding in occupancy.reported_health(cards) if finding.status == "skip"]


def once(by_node: Iterable[tuple[str, Problem]]) -> list[Problem]:
    """Each problem once, after the names of the nodes that have it."""
    nodes: dict[Problem, list[str]] = {}
    for name, problem in by_node:
        nodes.setdefault(problem, []).append(name)
    return [Problem(f"{listed(names, _MOST_NODES)}: {each.message}", each.fix) for each, names in nodes.items()]


def section(title: str, problems: list[Problem]) -> list[str]:
    lines = ["", title] if problems else []
    for problem in problems:
        lines += output.hanging("  ", problem.message)
        if problem.fix:
            lines += output.hanging("    fix: ", problem.fix)
    return lines


def _events(events: list[dict[str, str]]) -> list[str]:
    lines = ["", "Recent events"] if events else []
    # Swarm retries a refused task every few seconds.
    for message, group in groupby(events, key=lambda event: event["message"]):
        *earlier, event = group
        who = event.get("name") or event["container"][:12]
        repeats = f"  (and {len(earlier)} before it)" if earlier else ""
        lines.append(printable(f"{event['time']}  {event['event']}  {who}".rstrip() + repeats))
        lines += output.hanging("    ", message)
    return lines


def swarm(state: Swarm, *, by_node: bool) -> list[str]:
    """What swarm has booked. With a row for each card above it, a row for each node would add nothing."""
    booked = capacity.summarize(state)
    lines = ["", "Cluster"]
    if booked.kinds:
        totals = [(row.kind, row.total, row.used, row.free) for row in booked.kinds]
        lines += output.table([("KIND", "TOTAL", "USED", "FREE"), *totals])
    else:
        lines.append("  no node advertises a GPU")
    if booked.nodes and by_node:
        rows = [(row.node, row.state, row.kind, row.total, row.used, row.free) for row in booked.nodes]
        lines += ["", *output.table([("NODE", "STATE", "KIND", "TOTAL", "USED", "FREE"), *rows])]
    if booked.withheld:
        lines += ["", "Withheld from swarm (out of service, or held outside swarm)"]
        lines += output.table((each.node, f"{each.kind}={each.units}") for each in booked.withheld)
    if booked.waiting:
        lines += ["", "Waiting ('swarmhook explain SERVICE' says why)", *_waiting(booked.waiting)]
    if booked.double_booked:
        lines += ["", "Booked twice by swarm (a node with swarmhook moves or refuses the later task)"]
        lines += output.table((each.node, each.gpu, ", ".join(each.tasks)) for each in booked.double_booked)
    return lines + section("Dangers", [danger.problem for danger in dangers.find(state)])


def _waiting(tasks: list[capacity.WaitingTask]) -> list[str]:
    groups: Counter[tuple[str, str]] = Counter()
    for task in tasks:
        wants = ", ".join(f"{kind}={count}" for kind, count in task.wants.items())
        groups[task.service, wants] += 1
    return output.table((service, counted(number, "task"), wants) for (service, wants), number in groups.items())
