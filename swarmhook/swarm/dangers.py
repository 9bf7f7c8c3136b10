"""Running GPU tasks that swarm's own bookkeeping would stop at a node update or a manager restart. Pure."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from swarmhook.runtime.errors import Problem, listed

from . import enforcer
from .enforcer import Clash
from .state import Node, Swarm, Task

USE_COUNTS = "'sudo swarmhook configure --counts --restart'"


@dataclass
class Danger:
    cause: Literal["double-booking", "finished-job", "old-manager"]
    node: str
    tasks: list[str]  # the running tasks that would be stopped
    problem: Problem


def find(swarm: Swarm) -> list[Danger]:
    dangers = list(_old_managers(swarm))
    with_finished = enforcer.counts_finished_jobs(swarm)
    unfinished = {task.service.name for task in swarm.tasks if task.is_wanted and not task.has_ended}
    for node in swarm.nodes:
        if not node.gpu_kinds:
            continue
        clashes = enforcer.clashes(node, [*node.tasks, *node.own_tasks], with_finished=with_finished)
        dangers += [_double_booking(node, clash) for clash in clashes if _is_double_booking(node, clash)]
        if by_jobs := [clash for clash in clashes if _is_of_a_finished_job(node, clash)]:
            dangers.append(_finished_jobs(node, by_jobs, unfinished))
    return dangers


def _runs_on_gpu(node: Node, task: Task) -> bool:
    return task.is_running and not task.role and any(kind in node.gpu_kinds for kind in task.assigned)


def _is_double_booking(node: Node, clash: Clash) -> bool:
    is_over_a_unit = any(clash.over in units for units in clash.task.assigned.values())
    return is_over_a_unit and _runs_on_gpu(node, clash.task) and not any(task.has_ended for task in clash.rivals)


def _is_of_a_finished_job(node: Node, clash: Clash) -> bool:
    """A finished task and a running one, whichever of the two swarm would reject."""
    if clash.task.has_ended:
        return any(_runs_on_gpu(node, task) for task in clash.rivals)
    return _runs_on_gpu(node, clash.task) and any(task.has_ended for task in clash.rivals)


def _double_booking(node: Node, clash: Clash) -> Danger:
    rival = clash.rivals[0]
    if rival.role:
        rival_name = "a placeholder"
        fix = "run 'swarmhook sync', which replaces the placeholder"
    else:
        rival_name = rival.name
        fix = f"{_pause(node)} until one of the two has ended. {USE_COUNTS} on {node.name} prevents it for good"
    message = (
        f"{_threat(node, [clash])} stop {clash.task.name}, "
        f"because swarm has booked {clash.over} both for it and for {rival_name}"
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
        f"{harm}, because managers before Docker {enforcer.FORGETS_FINISHED_JOBS_FROM} "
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
    too_old_for_uuids = enforcer.managers_before(swarm, enforcer.UUIDS_WORK_FROM)
    for manager in enforcer.managers_before(swarm, enforcer.COUNTS_WORK_FROM):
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
        fix = f"upgrade Docker on {manager.name} to {enforcer.COUNTS_WORK_FROM} or later"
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
