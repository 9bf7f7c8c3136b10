"""Faults in swarm's own bookkeeping, which would stop a running GPU task or keep a waiting one from starting. Pure.

Swarm goes through the node's tasks in the order of their ids, takes what each has booked off what the node offers, and
rejects a task for which too little is left.
"""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from swarmhook.base.errors import Problem
from swarmhook.base.words import listed
from swarmhook.engine import releases
from swarmhook.engine.releases import FORGETS_FINISHED_JOBS_FROM, is_before
from swarmhook.node.reports import Report

from .placement import Obstacles
from .state import MEASURES, Node, Service, Swarm, Task, amount


@dataclass
class Clash:
    task: Task  # the one that is rejected
    over: str  # a unit, a counted kind, "memory" or "CPU"
    rivals: list[Task]  # those that came first
    at_once: bool  # a pass ends at the first clash over a generic resource, so later ones take further passes


def managers_before(swarm: Swarm, release: str) -> list[Node]:
    """The managers whose Docker is older than this. Each counts, since any may be the next to lead."""
    return [node for node in swarm.nodes if node.is_manager and is_before(node.engine_version, release)]


def counts_finished_jobs(swarm: Swarm) -> bool:
    return bool(managers_before(swarm, FORGETS_FINISHED_JOBS_FROM))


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
        self._left_by_kind = {kind: node.total(kind) for kind in node.resources if node.is_counted(kind)}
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


USE_COUNTS = "'sudo swarmhook configure --counts --restart'"


@dataclass
class Danger:
    cause: Literal["double-booking", "finished-job", "old-manager", "forgotten-task"]
    node: str
    tasks: list[str]  # the running tasks that would be stopped
    problem: Problem


def find(swarm: Swarm) -> list[Danger]:
    dangers = list(_old_managers(swarm))
    with_finished = counts_finished_jobs(swarm)
    unfinished = {task.service.name for task in swarm.tasks if task.is_wanted and not task.has_ended}
    for node in swarm.nodes:
        if not node.gpu_kinds:
            continue
        found = clashes(node, [*node.tasks, *node.own_tasks], with_finished=with_finished)
        dangers += [_double_booking(node, clash) for clash in found if _is_double_booking(node, clash)]
        if by_jobs := [clash for clash in found if _is_of_a_finished_job(node, clash)]:
            dangers.append(_finished_jobs(node, by_jobs, unfinished))

    waiting: dict[str, list[Task]] = {}
    for task in swarm.tasks:
        if task.is_waiting:
            waiting.setdefault(task.service.id, []).append(task)
    return dangers + list(filter(None, (forgotten(swarm, tasks[0].service, tasks) for tasks in waiting.values())))


def forgotten(swarm: Swarm, service: Service, waiting: list[Task]) -> Danger | None:
    """The danger that waiting tasks never start.

    Swarm stops trying to place them once their service is labelled or scaled.
    """
    lost = [task for task in waiting if task.error and task.created < service.changed]
    if not lost or service.replicas is None or not service.wants:
        return None
    obstacles = Obstacles(swarm, service, waiting, {})
    node = next((node for node in swarm.nodes if node.has_free(service.wants) and not any(obstacles.on(node))), None)
    if not node:
        return None
    placed = len({task.place for task in swarm.tasks if task.service is service and task.is_holding and task.is_wanted})
    message = (
        f"{node.name} has room for {listed(_names(lost))}, but swarm forgets a waiting task "
        "when its service is labelled or scaled"
    )
    # Swarm scales down by removing the tasks that do not run, and the first command waits until it has.
    scale = "docker service scale"
    command = f"{scale} {service.name}={placed} && {scale} -d {service.name}={service.replicas}"
    return Danger("forgotten-task", node.name, [], Problem(message, f"run '{command}', which stops no running task"))


def miscount(node: Node, report: Report | None) -> Problem | None:
    """Says so if swarm has fewer units than the node advertises. That follows when a count is lowered under tasks."""
    supplies = (report.supplies or []) if report else []
    wrong = [each for each in supplies if node.is_counted(each.kind) and node.total(each.kind) < (each.count or 0)]
    if not wrong:
        return None
    totals = listed([f"{node.total(each.kind)} of {each.kind} where the node has {each.count}" for each in wrong])
    name = shlex.quote(node.name)
    return Problem(
        f"swarm's books are wrong: it counts {totals}, so tasks wait in vain and a node update rejects running ones",
        f"run 'docker node update --availability pause {name}', which keeps swarm from rejecting any. When its tasks "
        "can be stopped, run 'sudo systemctl restart docker' there, and make the node active again",
    )


def _runs_on_gpu(node: Node, task: Task) -> bool:
    return task.is_running and not task.role and any(kind in node.gpu_kinds for kind in task.assigned)


def _is_double_booking(node: Node, clash: Clash) -> bool:
    is_over_a_unit = any(clash.over in units for units in clash.task.assigned.values())
    return is_over_a_unit and _runs_on_gpu(node, clash.task) and not any(task.has_ended for task in clash.rivals)


def _is_of_a_finished_job(node: Node, clash: Clash) -> bool:
    """Whether the clash is between a finished task and a running one, whichever of the two would be rejected."""
    if clash.task.has_ended:
        return any(_runs_on_gpu(node, task) for task in clash.rivals)
    return _runs_on_gpu(node, clash.task) and any(task.has_ended for task in clash.rivals)


def _double_booking(node: Node, clash: Clash) -> Danger:
    fix = f"{_pause(node)} until one of the two has ended. To prevent it for good, drain it and run {USE_COUNTS} there"
    message = (
        f"{_threat(node, [clash])} stop {clash.task.name}, "
        f"because swarm has booked {clash.over} both for it and for {clash.rivals[0].name}"
    )
    return Danger("double-booking", node.name, [clash.task.name], Problem(message, fix))


def _finished_jobs(node: Node, clashes: list[Clash], unfinished: set[str]) -> Danger:
    """`unfinished` names the services that have a task running or waiting."""
    involved = [task for clash in clashes for task in (clash.task, *clash.rivals)]
    jobs = sorted({task.service.name for task in involved if task.has_ended})
    stopping = [clash for clash in clashes if not clash.task.has_ended]
    stopped = _names(clash.task for clash in stopping)
    if stopped:
        harm = f"{_threat(node, stopping)} stop {listed(stopped)}"
    else:
        running = _names(task for task in involved if _runs_on_gpu(node, task))
        harm = f"{_threat(node, clashes)} reject and rerun a finished task, though {listed(running)} would run on"
    message = (
        f"{harm}, because managers before Docker {releases.FORGETS_FINISHED_JOBS_FROM} "
        f"count the finished tasks of {listed(jobs)} as still holding what they reserved"
    )
    # Other finished jobs would take these ones' place in the clash, so the command names them all.
    finished = sorted({task.service.name for task in node.tasks if _is_still_counted(task)})
    removal = f"'docker service rm {' '.join(finished)}'"
    if busy := [job for job in finished if job in unfinished]:
        fix = f"{_pause(node)} while {listed(busy)} still has work to do, and then run {removal}"
    else:
        fix = f"run {removal}, after saving any logs that you need"
    return Danger("finished-job", node.name, stopped, Problem(message, fix))


def _is_still_counted(task: Task) -> bool:
    has_reserved = bool(task.assigned or task.reserved("MemoryBytes") or task.reserved("NanoCPUs"))
    return task.has_ended and task.is_wanted and task.service.is_job and has_reserved


def _old_managers(swarm: Swarm) -> Iterator[Danger]:
    too_old_for_uuids = managers_before(swarm, releases.UUIDS_WORK_FROM)
    for manager in managers_before(swarm, releases.COUNTS_WORK_FROM):
        if manager in too_old_for_uuids:
            affected = [(node, kind) for node in swarm.nodes for kind in node.gpu_kinds]
            what = "GPUs"
        else:
            affected = [(node, kind) for node in swarm.nodes for kind in node.gpu_kinds if node.is_counted(kind)]
            what = "GPUs that are advertised as counts"
        if not affected:
            continue
        nodes = sorted({node.name for node, _ in affected})
        bookings = [booking for node, kind in affected for booking in node.bookings.get(kind, ())]
        tasks = _names(booking.task for booking in bookings if booking.task.is_running)
        message = (
            f"the manager {manager.name} runs Docker {manager.engine_version}, which is too old for {what} "
            f"(on {listed(nodes)}): a node update or a manager restart can stop {listed(tasks) or 'their tasks'}"
        )
        fix = f"upgrade Docker on {manager.name} to {releases.COUNTS_WORK_FROM} or later"
        yield Danger("old-manager", manager.name, tasks, Problem(message, fix))


def _threat(node: Node, clashes: list[Clash]) -> str:
    if any(clash.at_once for clash in clashes):
        return f"the next update of node {node.name}, or a manager restart, would"
    return f"a few updates of node {node.name}, or manager restarts, would"


def _pause(node: Node) -> str:
    command = f"docker node update --availability pause {shlex.quote(node.name)}"
    return f"run '{command}', which stops no task and keeps swarm from rejecting any, and leave it paused"


def _names(tasks: Iterable[Task]) -> list[str]:
    return sorted({task.name for task in tasks})
