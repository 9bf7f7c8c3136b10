"""The cluster's GPUs by swarm's own account: what is booked, what waits, and what is booked twice.

The keys are those of `status --json`, and so are public.
"""

from collections.abc import Iterator

from swarmhook.base import ids
from swarmhook.base.shapes import Json

from .state import Node, Swarm, Task

_FIGURES = ("total", "used", "free")


def summarize(swarm: Swarm) -> dict[str, list[Json]]:
    kinds = [(node, kind) for node in swarm.nodes for kind in node.gpu_kinds]
    rows = [_of_node(node, kind) for node, kind in kinds]
    withheld = [{"node": node.name, "kind": kind, "units": node.withheld(kind)} for node, kind in kinds]
    return {
        "kinds": [_of_kind(kind, [row for row in rows if row["kind"] == kind]) for kind in swarm.gpu_kinds],
        "nodes": rows,
        "waiting": [
            {"task": task.name, "service": task.service.name, "wants": task.service.wants, "message": task.error}
            for task in sorted(_waiting(swarm), key=lambda task: task.name)
        ],
        "double_booked": [booking for node in swarm.nodes for booking in _double_bookings(node)],
        "withheld": [row for row in withheld if row["units"]],
    }


def waiting_by_kind(swarm: Swarm) -> dict[str, int]:
    """The advertised kinds come first, and are there even when nothing waits."""
    waiting = dict.fromkeys(swarm.gpu_kinds, 0)
    for task in _waiting(swarm):
        for kind in _gpu_kinds_of(task, swarm):
            waiting[kind] = waiting.get(kind, 0) + 1
    return waiting


def _waiting(swarm: Swarm) -> list[Task]:
    return [task for task in swarm.tasks if task.is_waiting and _gpu_kinds_of(task, swarm)]


def _gpu_kinds_of(task: Task, swarm: Swarm) -> list[str]:
    return [kind for kind in task.service.wants if kind in swarm.gpu_kinds or ids.names_gpus(kind, [])]


def _of_node(node: Node, kind: str) -> Json:
    is_closed_by_hand = node.state == "ready" and not node.is_open
    return {
        "node": node.name,
        "state": node.availability if is_closed_by_hand else node.state,
        "kind": kind,
        "total": node.total(kind),
        "used": node.used(kind),
        "free": node.free(kind) if node.is_open else 0,
    }


def _of_kind(kind: str, rows: list[Json]) -> Json:
    return {"kind": kind, **{figure: sum(row[figure] for row in rows) for figure in _FIGURES}}


def _double_bookings(node: Node) -> Iterator[Json]:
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
            yield {"node": node.name, "gpu": unit, "tasks": sorted(task.name for task in rivals)}
