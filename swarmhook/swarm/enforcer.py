"""Which tasks swarm rejects when it looks a node over: at each node update, and when a manager takes the lead.

Swarm goes through the node's tasks in the order of their ids, takes what each has booked off what the node offers, and
rejects a task for which too little is left. Pure.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .state import MEASURES, Node, Swarm, Task, amount

# The releases of Docker that put each fault of that pass right.
UUIDS_WORK_FROM = "23.0.2"
COUNTS_WORK_FROM = "25.0.3"
FORGETS_FINISHED_JOBS_FROM = "29.6"


@dataclass
class Clash:
    task: Task  # the one that is rejected
    over: str  # a unit, a counted kind, "memory" or "CPU"
    rivals: list[Task]  # those that came first
    at_once: bool  # a pass ends at the first clash over a generic resource, so later ones take further passes


def managers_before(swarm: Swarm, release: str) -> list[Node]:
    """Any manager may be the next to lead. One whose version cannot be read is taken to be recent."""
    managers = [node for node in swarm.nodes if node.is_manager and _numbers(node.engine_version)]
    return [node for node in managers if _numbers(node.engine_version) < _numbers(release)]


def counts_finished_jobs(swarm: Swarm) -> bool:
    return bool(managers_before(swarm, FORGETS_FINISHED_JOBS_FROM))


def _numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?", version)
    return tuple(map(int, match.groups("0"))) if match else ()


def clashes(node: Node, tasks: Iterable[Task], *, with_finished: bool) -> list[Clash]:
    if node.availability != "active":
        return []
    account = _Account(node)
    found = []
    at_once = True
    for task in sorted(tasks, key=lambda task: task.id):
        if not task.is_wanted or (task.has_ended and not with_finished):
            continue
        if over := account.lacking_measure(task):
            found.append(Clash(task, over, account.takers(over), at_once))
        elif over := account.lacking_resource(task):
            found.append(Clash(task, over, account.takers(over), at_once))
            at_once = False
        else:
            account.take(task)
    return found


class _Account:
    """What is left of a node, and who took the rest."""

    def __init__(self, node: Node) -> None:
        self._left = {key: node.size(key) for key in MEASURES}
        self._left_by_kind = {kind: node.total(kind) for kind in node.offers if node.is_counted(kind)}
        self._units_taken: set[tuple[str, str]] = set()
        self._takers: dict[str, list[Task]] = {}

    def takers(self, what: str) -> list[Task]:
        return list(self._takers.get(what, ()))

    def lacking_measure(self, task: Task) -> str:
        return next((name for key, name in MEASURES.items() if task.reserved(key) > self._left[key]), "")

    def lacking_resource(self, task: Task) -> str:
        for kind, values in task.assigned.items():
            if kind in self._left_by_kind:
                if amount(values) > self._left_by_kind[kind]:
                    return kind
            elif taken := [unit for unit in values if (kind, unit) in self._units_taken]:
                return taken[0]
        return ""

    def take(self, task: Task) -> None:
        taken = []
        for key, name in MEASURES.items():
            if task.reserved(key):
                self._left[key] -= task.reserved(key)
                taken.append(name)
        for kind, values in task.assigned.items():
            if kind in self._left_by_kind:
                self._left_by_kind[kind] -= amount(values)
                taken.append(kind)
            else:
                self._units_taken.update((kind, unit) for unit in values)
                taken += values
        for what in taken:
            self._takers.setdefault(what, []).append(task)
