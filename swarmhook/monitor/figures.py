"""A node's report as Prometheus metrics.

Nothing is kept from one pass to the next, so a task that has gone leaves no series here. No label holds an id that
changes when a task restarts. `UUID` and `gpu` are spelt as in dcgm-exporter, so that the two join.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from swarmhook import __version__
from swarmhook.base import events, files, limits, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Event, State
from swarmhook.base.words import brief
from swarmhook.jobs import queue
from swarmhook.node import occupants
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Report
from swarmhook.swarm import summary
from swarmhook.swarm.state import Swarm

# The holders of one card beyond this number share one series.
MOST_HOLDERS = 64
MOST_WAITING_KINDS = 64
_OTHERS = "(others)"
_EVENT = re.compile(rb'"event": ?"(\w+)"')


@dataclass
class Waiting:
    """What only a manager knows."""

    tasks: dict[str, int]  # by kind
    jobs: dict[str, int]  # by state

    @classmethod
    def of(cls, swarm: Swarm) -> "Waiting":
        return cls(summary.waiting_by_kind(swarm), queue.count_by_state(swarm))


def of(report: Report, driver_up: bool, logged: Counter[str], waiting: Waiting | None) -> list[Metric]:
    families = [*_node(report, driver_up, logged, waiting), *_kinds(report), *_cards(report), *_holders(report)]
    return [family for family in families if family.samples]


def of_the_last_pass(moment: float, age: float | None) -> list[Metric]:
    """The age is true only at the moment of asking, so a file goes without it."""
    families = [
        _gauge("monitor_last_pass_timestamp_seconds", "When the monitor's last pass was.", [({}, moment)]),
        _gauge("monitor_last_pass_age_seconds", "Time since the monitor's last pass.", [({}, age)]),
    ]
    return [family for family in families if family.samples]


def count_events(root: str) -> Counter[str]:
    """In the present log file alone. When a new one is begun they start from zero, as Prometheus expects."""
    try:
        data = files.read_if_present(root + paths.EVENTS, 8 * events.FILE_LIMIT) or b""
    except SwarmhookError:
        data = b""
    return Counter(name.decode() for name in _EVENT.findall(data))


Labels = dict[str, str]


def _gauge(name: str, meaning: str, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    """What is not known has no series, and is never 0."""
    family = GaugeMetricFamily(f"swarmhook_{name}", meaning)
    for labels, value in samples:
        if value is not None:
            family.add_sample(family.name, {key: brief(text, 200) for key, text in labels.items()}, value)
    return family


def _node(report: Report, driver_up: bool, logged: Counter[str], waiting: Waiting | None) -> Iterator[Metric]:
    yield _gauge("info", "Versions on this node.", [({"version": __version__, "driver": report.driver}, 1)])
    # A manager with no GPU needs no driver, so it must not raise the alert.
    if driver_up or any(card.is_gpu for card in report.cards):
        yield _gauge("driver_up", "Whether the NVIDIA driver answers.", [({}, driver_up)])
    if report.findings:
        statuses = Counter(finding.level for finding in report.findings)
        yield _gauge("doctor_healthy", "Whether 'swarmhook doctor' finds no failure.", [({}, not statuses["fail"])])
        findings = [({"status": status}, statuses[status]) for status in ("warn", "fail")]
        yield _gauge("doctor_findings", "Warnings and failures of 'swarmhook doctor'.", findings)

    counter = CounterMetricFamily("swarmhook_events", "Refusals, reassignments and other events.", labels=["event"])
    for event in get_args(Event):
        counter.add_metric([event], logged[event])
    yield counter

    if waiting:
        samples = [({"kind": kind}, tasks) for kind, tasks in waiting.tasks.items()][:MOST_WAITING_KINDS]
        yield _gauge("waiting_tasks", "Tasks in the whole swarm that wait for this kind. Only on a manager.", samples)
        samples = [({"state": state}, jobs) for state, jobs in waiting.jobs.items()]
        yield _gauge("jobs", "Jobs of the queue that wait or run. Only on a manager.", samples)


def _kinds(report: Report) -> Iterator[Metric]:
    advertised: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for card in report.cards:
        for kind in card.kinds:
            advertised[kind] += card.slots
            free[kind] += card.free_slots
    samples = [({"kind": kind}, slots) for kind, slots in advertised.items()]
    yield _gauge("kind_slots", "Slots of this kind on the node. A card that is not shared is one slot.", samples)
    samples = [({"kind": kind}, slots) for kind, slots in free.items()]
    yield _gauge("kind_slots_free", "Slots of this kind that are in service and that nobody holds.", samples)


def _cards(report: Report) -> Iterator[Metric]:
    cards = [(_identity(card), card) for card in report.cards]
    yield _gauge(
        "gpu_info",
        "What a GPU is. A MIG slice has its card's UUID as parent.",
        [({**at, "model": card.model, "kinds": ",".join(card.kinds), "parent": card.parent}, 1) for at, card in cards],
    )
    yield _gauge(
        "gpu_state",
        "1 for the state that a GPU is in. Only a ready one is given out.",
        [({**at, "state": state}, card.state == state) for at, card in cards for state in get_args(State)],
    )
    yield _gauge(
        "gpu_health_known",
        "Whether the driver gives a verdict on the GPU.",
        [(at, card.health_known) for at, card in cards],
    )
    yield _gauge("gpu_slots", "Slots that the GPU is advertised with.", [(at, card.slots) for at, card in cards])
    yield _gauge("gpu_slots_held", "Slots that containers hold.", [(at, card.held_slots) for at, card in cards])
    yield _gauge(
        "gpu_utilization_ratio",
        "How busy the GPU is, from 0 to 1.",
        [(at, None if card.utilisation is None else card.utilisation / 100) for at, card in cards],
    )
    yield _gauge("gpu_memory_total_bytes", "The GPU's memory.", [(at, _bytes(card.memory_mib)) for at, card in cards])
    yield _gauge("gpu_memory_used_bytes", "Memory in use.", [(at, _bytes(card.memory_used_mib)) for at, card in cards])
    yield _gauge(
        "gpu_unreserved_users",
        "Containers and processes that have the GPU with no reservation, by how they came by it.",
        [({**at, "how": route}, users) for at, card in cards for route, users in _users_by_route(card).items()],
    )


def _holders(report: Report) -> Iterator[Metric]:
    holders = [
        ({**_identity(card), "holder": name, "service": holder.service, "stack": holder.stack}, holder)
        for card in report.cards
        for name, holder in _holders_by_name(card).items()
    ]
    yield _gauge("holder_slots", "Slots of a GPU that this holder has.", [(at, holder.slots) for at, holder in holders])
    yield _gauge(
        "holder_memory_reserved_bytes",
        "Memory that this holder reserved, on a GPU that is shared by size.",
        [(at, _bytes(holder.memory_mib or None)) for at, holder in holders],
    )
    yield _gauge(
        "holder_memory_used_bytes",
        "Memory that this holder's processes use.",
        [(at, _bytes(holder.memory_used_mib)) for at, holder in holders],
    )


def _holders_by_name(card: Card) -> dict[str, Holder]:
    """A task is named without its id, as in "web.2". In an update, two tasks can briefly have one name."""
    holders: dict[str, Holder] = {}
    for holder in card.holders:
        name = holder.short_name if holder.name else "(unknown)"
        if name not in holders and len(holders) >= MOST_HOLDERS:
            name, holder = _OTHERS, replace(holder, service="", stack="")
        holders[name] = _merged(holders[name], holder) if name in holders else holder
    return holders


def _merged(first: Holder, second: Holder) -> Holder:
    used = None
    if first.memory_used_mib is not None and second.memory_used_mib is not None:
        used = first.memory_used_mib + second.memory_used_mib
    reserved = first.memory_mib + second.memory_mib
    return replace(first, slots=first.slots + second.slots, memory_mib=reserved, memory_used_mib=used)


def _users_by_route(card: Card) -> dict[str, int]:
    users = dict.fromkeys(get_args(occupants.Way), 0)
    if card.memory_used_mib is not None:  # only the driver knows of processes
        users["process"] = 0
    return {**users, **Counter(user.route for user in card.users if user.route != "display")}


def _identity(card: Card) -> Labels:
    return {"UUID": card.uuid, "gpu": card.index}


def _bytes(mib: int | None) -> int | None:
    return None if mib is None else mib * limits.MIB
