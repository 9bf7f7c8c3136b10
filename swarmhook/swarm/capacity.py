"""The cluster's GPUs by swarm's own account: what is booked, what waits, and what is booked twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.runtime import ids

from .state import Node, Swarm, Task


@dataclass
class KindUsage:
    kind: str
    total: int
    used: int  # by users' tasks
    free: int  # on nodes that can take a task, and not withheld


@dataclass
class NodeUsage:
    node: str
    state: str
    kind: str
    total: int
    used: int
    free: int


@dataclass
class Withheld:
    """Units that placeholders have booked."""

    node: str
    kind: str
    units: int


@dataclass
class WaitingTask:
    task: str
    service: str
    wants: dict[str, int]
    message: str


@dataclass
class DoubleBooking:
    node: str
    gpu: str
    tasks: list[str]


@dataclass
class ClusterStatus:
    kinds: list[KindUsage]
    nodes: list[NodeUsage]
    waiting: list[WaitingTask]
    double_booked: list[DoubleBooking]
    withheld: list[Withheld]


def summarize(swarm: Swarm) -> ClusterStatus:
    rows = [_node_usage(node, kind) for node in swarm.nodes for kind in node.gpu_kinds]
    waiting = [
        WaitingTask(task.name, task.service.name, task.service.wants, task.error)
        for task in swarm.tasks
        if task.is_waiting and _wants_gpus(swarm, task)
    ]
    return ClusterStatus(
        kinds=[_kind_usage(kind, [row for row in rows if row.kind == kind]) for kind in swarm.gpu_kinds],
        nodes=rows,
        waiting=sorted(waiting, key=lambda task: task.task),
        double_booked=[booking for node in swarm.nodes for booking in _double_bookings(node)],
        withheld=[withheld for node in swarm.nodes for withheld in _withheld(node)],
    )


def _node_usage(node: Node, kind: str) -> NodeUsage:
    is_closed_by_hand = node.state == "ready" and not node.is_open
    return NodeUsage(
        node=node.name,
        state=node.availability if is_closed_by_hand else node.state,
        kind=kind,
        total=node.total(kind),
        used=node.used(kind),
        free=node.free(kind) if node.is_open else 0,
    )


def _kind_usage(kind: str, rows: list[NodeUsage]) -> KindUsage:
    return KindUsage(
        kind=kind,
        total=sum(row.total for row in rows),
        used=sum(row.used for row in rows),
        free=sum(row.free for row in rows),
    )


def _withheld(node: Node) -> Iterator[Withheld]:
    for kind in node.gpu_kinds:
        if units := node.withheld(kind):
            yield Withheld(node.name, kind, units)


def _wants_gpus(swarm: Swarm, task: Task) -> bool:
    return any(kind in swarm.gpu_kinds or ids.names_gpus(kind, []) for kind in task.service.wants)


def _double_bookings(node: Node) -> Iterator[DoubleBooking]:
    tasks_by_unit: dict[str, set[Task]] = {}
    for kind in node.gpu_kinds:
        if node.is_counted(kind):
            continue
        for booking in node.bookings.get(kind, ()):
            for unit in booking.values:
                tasks_by_unit.setdefault(unit, set()).add(booking.task)
    for unit, tasks in tasks_by_unit.items():
        rivals = tasks | tasks_by_unit.get(ids.gpu_of(unit), set())  # a GPU and its slots exclude each other
        if len(rivals) > 1:
            yield DoubleBooking(node.name, unit, sorted(task.name for task in rivals))
