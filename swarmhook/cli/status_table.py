"""The text of `status`: a row for each card, with a line for everyone on it."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby

from swarmhook.base.errors import Problem
from swarmhook.base.shapes import Json
from swarmhook.base.words import brief, counted, duration, gigabytes, nodes_by_message, printable
from swarmhook.doctor import occupancy
from swarmhook.doctor.cluster import problems_in
from swarmhook.jobs import queue
from swarmhook.node.cards import Card, Holder, User
from swarmhook.node.reports import Event, Report
from swarmhook.swarm import overbooking, summary
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.state import Swarm

from . import every_node, output
from .output import Row

TITLES = ["STATE", "UTIL", "MEMORY", "HELD"]
UNKNOWN = "?"
# A shorter pause is part of ordinary work.
_NOTABLY_IDLE_SECONDS = 600
_COLOURS = {"failed": "red", "cordoned": "yellow"}


def index(card: Card) -> str:
    return (card.index or card.uuid[:12]) if card.is_gpu else card.handle


def kind(card: Card) -> str:
    return ",".join(card.kinds) or "-"


def model(card: Card) -> str:
    if not card.is_gpu:
        return "-"
    if card.parent and " MIG " in card.model:
        return card.model[card.model.index("MIG ") :]
    return card.model.removeprefix("NVIDIA ").removeprefix("GeForce ") or UNKNOWN


def colour(card: Card) -> str:
    return _COLOURS.get(card.state, "")


def figures(card: Card) -> list[str]:
    """Under UTIL, MEMORY and HELD."""
    if not card.is_gpu:
        return ["-", "-", _held(card)]
    utilisation = UNKNOWN if card.utilisation is None else f"{card.utilisation}%"
    used = UNKNOWN if card.memory_used_mib is None else f"{card.memory_used_mib / 1024:.1f}"
    total = f"{card.memory_mib / 1024:.0f}" if card.memory_mib else UNKNOWN
    return [utilisation, f"{used}/{total} GiB", _held(card)]


def _held(card: Card) -> str:
    taken = card.held_slots
    if card.slot_mib:
        return f"{gigabytes(taken * card.slot_mib)}/{gigabytes(card.slots * card.slot_mib)} GB"
    return f"{taken}/{card.slots}" if taken or card.slots else "-"


def _memory(mib: int) -> str:
    return f"{mib} MiB" if mib < 1024 else f"{mib / 1024:.1f} GiB"


def notes(card: Card, report: Report) -> list[str]:
    lines = []
    if card.state not in ("ready", "excluded", "partitioned") and not card.parent:
        age = report.seconds_since(card.since)
        when = "" if age is None else f" {duration(age)} ago"
        reason = f": {card.reason}" if card.reason else ""
        lines.append(f"{card.state}{when}{reason}")
    lines += [_holder(holder, report) for holder in card.holders]
    everywhere = _on_every_card(report)
    return lines + [_user(user) for user in card.users if user.pid or user.container not in everywhere]


def notes_for_every_card(report: Report) -> list[str]:
    """Those who could use any card are named once. Each is named again on a card where it runs something."""
    return [_user(User(user.route, user.container, user.name)) for user in _on_every_card(report).values()]


def _on_every_card(report: Report) -> dict[str, User]:
    cards = [card for card in report.cards if not card.parent and card.is_gpu]
    if len(cards) < 2:
        return {}
    counts = Counter(user.container for card in cards for user in card.users if user.container)
    return {user.container: user for user in cards[0].users if counts[user.container] == len(cards)}


def _holder(holder: Holder, report: Report) -> str:
    name = holder.short_name
    facts = ["open" if holder.task else "--gpus"] if holder.is_open else []
    if holder.owner:
        facts.append(f"job of {holder.owner}")
    if holder.service and holder.service not in name:
        facts.append(f"service {holder.service}")
    if holder.stack:
        facts.append(f"stack {holder.stack}")
    if (age := report.seconds_since(holder.since)) is not None:
        facts.append(duration(age))
    if holder.memory_mib:
        used = UNKNOWN if holder.memory_used_mib is None else f"{holder.memory_used_mib / 1024:.1f}"
        facts.append(f"{used} of {gigabytes(holder.memory_mib)} GB")
    elif holder.memory_used_mib:
        facts.append(_memory(holder.memory_used_mib))
    if holder.uses_too_much:
        facts.append("over its share")
    if holder.idle_seconds and holder.idle_seconds >= _NOTABLY_IDLE_SECONDS:
        facts.append(f"idle {duration(holder.idle_seconds)}")
    return _with_facts(name, facts)


def _user(user: User) -> str:
    if not user.container:
        name = user.command or "process"
        facts = ["display" if user.route == "display" else "", user.user, f"pid {user.pid}"]
    elif user.route == "monitoring":
        name = user.short_name
        facts = ["monitoring", user.command]
    else:
        name = user.short_name
        how = occupancy.route_of(user)
        facts = [f"unreserved: {how}" if how else "unreserved", user.command]
    if user.pid:
        facts.append(f"{UNKNOWN} MiB" if user.memory_used_mib is None else _memory(user.memory_used_mib))
    return _with_facts(name, [fact for fact in facts if fact])


def _with_facts(name: str, facts: list[str]) -> str:
    return f"{name} ({', '.join(facts)})" if facts else name


# Every node's rows are as wide as the widest.
_WIDEST_CELL = 40
_NO_FIGURES = [""] * len(TITLES)


def this_node(report: Report) -> list[str]:
    problems = problems_in(report)
    lines = output.hanging("Node ", report.node)
    rows = [Row(["GPU", "KIND", "MODEL", *TITLES], ["USED BY"])]
    rows += _rows(report, lambda card: [index(card), kind(card), model(card)])
    if report.cards:
        if everywhere := notes_for_every_card(report):
            rows.append(Row(["all", "", "", *_NO_FIGURES], everywhere))
        lines += output.table_with_notes(rows)
    elif not problems:
        lines.append("  it has no GPU")
    return lines + _sections(problems) + _events(report.events)


def all_nodes(readings: list[Reading]) -> list[str]:
    rows = [Row(["NODE", "GPU", "KIND", *TITLES], ["USED BY"])]
    problems = []
    for reading in readings:
        rows += _rows_of(reading)
        of_node = (
            [reading.problem.marked("skip")]
            if reading.problem
            else problems_in(reading.report or Report(), reading.node)
        )
        problems += [(reading.node.name, problem) for problem in of_node]
    table = output.table_with_notes(rows) if len(rows) > 1 else ["No node has reported a GPU."]
    return table + _sections(once(problems))


def _rows(
    report: Report, identity: Callable[[Card], list[str]], condition: str = "fresh", closed_as: str = ""
) -> list[Row]:
    """The state in a report that is not fresh may no longer be so, and a paused node gives out no card."""
    rows = []
    for card in report.cards:
        state, paint = (card.state, colour(card)) if condition == "fresh" else (condition, "yellow")
        if state == "ready" and closed_as:
            state, paint = closed_as, "yellow"
        cells = [*identity(card), brief(state, _WIDEST_CELL), *figures(card)]
        rows.append(Row(cells, notes(card, report), paint))
    return rows


def _rows_of(reading: Reading) -> list[Row]:
    name, report = reading.node.name, reading.report
    if not report or not report.cards:
        state = "no GPU found" if reading.condition == "fresh" else reading.condition.replace("-", " ")
        if not report and reading.node.state == "ready":
            state = reading.node.closed_as or state
        totals = {kind: f"{reading.node.used(kind)}/{reading.node.total(kind)}" for kind in reading.node.gpu_kinds}
        if not totals and reading.node.closed_as:
            totals = {"-": "-"}
        return [
            Row([name, UNKNOWN, kind, state, UNKNOWN, UNKNOWN, held], [], "yellow") for kind, held in totals.items()
        ]

    def identity(card: Card) -> list[str]:
        return [name, brief(index(card), _WIDEST_CELL), brief(kind(card), _WIDEST_CELL)]

    rows = _rows(report, identity, reading.condition, reading.node.closed_as)
    if everywhere := notes_for_every_card(report):
        rows.append(Row([name, "all", "", *_NO_FIGURES], everywhere))
    return rows


def _sections(problems: list[Problem]) -> list[str]:
    failures = [problem for problem in problems if problem.level == "fail"]
    return section("Problems", failures) + section("Unknown", [each for each in problems if each not in failures])


def once(by_node: Iterable[tuple[str, Problem]]) -> list[Problem]:
    """Each problem once, after the names of the nodes that have it."""
    return [
        Problem(every_node.where(names) + problem.message, problem.fix, problem.level)
        for problem, names in nodes_by_message(by_node).items()
    ]


def section(title: str, problems: list[Problem]) -> list[str]:
    lines = ["", title] if problems else []
    for problem in problems:
        lines += output.hanging("  ", problem.message)
        if problem.fix:
            lines += output.hanging("    fix: ", problem.fix)
    return lines


def _events(events: list[Event]) -> list[str]:
    lines = ["", "Recent events"] if events else []
    # Swarm retries a refused task every few seconds.
    for message, group in groupby(events, key=lambda event: event.message):
        *earlier, event = group
        who = event.name or event.container[:12]
        repeats = f"  (and {len(earlier)} before it)" if earlier else ""
        lines.append(printable(f"{event.time}  {event.event}  {who}".rstrip() + repeats))
        lines += output.hanging("    ", message)
    return lines


def swarm(state: Swarm, denied: dict[str, Problem], *, by_node: bool) -> list[str]:
    """What swarm has booked. With a row for each card above it, a row for each node would add nothing."""
    booked = summary.summarize(state)
    lines = ["", "Cluster"]
    if booked["kinds"]:
        lines += _titled_table(booked["kinds"])
    else:
        lines.append("  no node advertises a GPU")
    if booked["nodes"] and by_node:
        lines += ["", *_titled_table(booked["nodes"])]
    if booked["withheld"]:
        lines += ["", "Withheld from swarm (out of service, or held outside swarm)"]
        lines += output.table((each["node"], f"{each['kind']}={each['units']}") for each in booked["withheld"])
    if booked["waiting"]:
        lines += ["", "Waiting ('swarmhook explain SERVICE' says why)", *_waiting(booked["waiting"])]
    jobs = queue.count_by_state(state)
    if any(jobs.values()):
        lines += ["", f"Jobs: {jobs['running']} running, {jobs['waiting']} waiting ('swarmhook job ls' says why)"]
    if booked["double_booked"]:
        lines += ["", "Booked twice by swarm (a node with swarmhook moves or refuses the later task)"]
        lines += output.table((each["node"], each["gpu"], ", ".join(each["tasks"])) for each in booked["double_booked"])
    lines += section("Denied a GPU", list(denied.values()))
    return lines + section("Dangers", [danger.problem for danger in overbooking.find(state)])


def _titled_table(rows: list[Json]) -> list[str]:
    return output.table([[key.upper() for key in rows[0]], *(list(row.values()) for row in rows)])


def _waiting(tasks: list[Json]) -> list[str]:
    groups: Counter[tuple[str, str]] = Counter()
    for task in tasks:
        wants = ", ".join(f"{kind}={count}" for kind, count in task["wants"].items())
        groups[task["service"], wants] += 1
    return output.table((service, counted(number, "task"), wants) for (service, wants), number in groups.items())
