"""The cluster's GPUs by swarm's own account: what is booked, what waits, and what is booked twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.engine.resources import count_in, names_gpus
from swarmhook.runtime import ids

from .state import Node, Swarm


@dataclass
class KindUsage:
    kind: str
    total: int
    used: int
    free: int  # on nodes that can take a task


@dataclass
class NodeUsage:
    node: str
    state: str
    kind: str
    total: int
    used: int
    free: int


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


def summarize(swarm: Swarm) -> ClusterStatus:
    kinds = {kind: KindUsage(kind, 0, 0, 0) for kind in swarm.gpu_kinds}
    rows = []
    for node in swarm.nodes:
        state = node.availability if node.state == "ready" and not node.is_open else node.state
        for kind in node.gpu_kinds:
            total, used = node.total(kind), node.used(kind)
            rows.append(NodeUsage(node.name, state, kind, total, used, total - used if node.is_open else 0))
            kinds[kind].total += total
            kinds[kind].used += used
            kinds[kind].free += rows[-1].free
    waiting = [
        WaitingTask(task.name, task.service.name, task.service.wants, task.error)
        for task in swarm.tasks
        if task.is_waiting and any(kind in kinds or names_gpus(kind, []) for kind in task.service.wants)
    ]
    doubles = [booking for node in swarm.nodes for booking in _double_bookings(node)]
    return ClusterStatus(list(kinds.values()), rows, sorted(waiting, key=lambda task: task.task), doubles)


def _double_bookings(node: Node) -> Iterator[DoubleBooking]:
    tasks_by_unit: dict[str, dict[str, str]] = {}
    for kind in node.gpu_kinds:
        for task, values in node.bookings.get(kind, ()):
            for unit in values if count_in(values) is None else ():
                tasks_by_unit.setdefault(unit, {})[task.id] = task.name
    for unit, tasks in tasks_by_unit.items():
        rivals = {**tasks_by_unit.get(ids.gpu_of(unit), {}), **tasks}  # a GPU and its slots exclude each other
        if len(rivals) > 1:
            yield DoubleBooking(node.name, unit, sorted(rivals.values()))
