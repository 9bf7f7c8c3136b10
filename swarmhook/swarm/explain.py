"""Why a service's tasks are not running, node by node, and what to do. Pure."""

import re
from dataclasses import dataclass

from swarmhook.formats.spelling import nearest
from swarmhook.runtime.errors import SwarmhookError, counted, quoted

from . import failures, pitfalls
from .causes import LACK_OF_ROOM, REASONS, Cause, Reason, cause
from .obstacles import Obstacles, describe_state
from .reports import Report
from .state import Node, Service, Swarm, Task, dig

_MOST_FIXES = 3
_NO_ROOM = re.compile(r"no suitable node \(insufficient resources on [0-9]+ nodes?\)")


@dataclass
class Verdict:
    node: str
    cause: Cause
    running: int


@dataclass
class Rejection:
    """A task that swarm stopped for a fault in its own account. Its replacement may well be running."""

    task: str
    node: str
    cause: Cause


@dataclass
class Explanation:
    service: str
    wants: dict[str, int]
    running: int
    desired: int | None  # None unless the service is replicated
    waiting: int
    verdicts: list[Verdict]
    rejections: list[Rejection]
    advice: list[str]

    @property
    def ok(self) -> bool:
        return not self.advice


def find_service(swarm: Swarm, name: str) -> Service:
    everything = [*swarm.services, *swarm.own_services]
    found = [service for service in everything if name in (service.name, service.id)]
    if name and not found:
        found = [service for service in everything if service.id.startswith(name)]
    if len(found) != 1:
        close = nearest(name, (service.name for service in swarm.services))
        fix = f"did you mean {quoted(close)}?" if close else "'docker service ls' lists them"
        raise SwarmhookError(f"there is no service {quoted(name)}", fix)
    if found[0].role:
        message = f"{quoted(found[0].name)} is swarmhook's own {found[0].role}"
        raise SwarmhookError(message, "'swarmhook sync' says whether anything is wrong with it")
    return found[0]


def explain(swarm: Swarm, service: Service, reports: dict[str, Report]) -> Explanation:
    """`reports` has what is known of the nodes from within, by their ids."""
    tasks = [task for task in swarm.tasks if task.service is service]
    waiting = [task for task in tasks if task.is_waiting]
    running = sum(task.is_running for task in tasks)
    desired = dig(service.raw, "Spec", "Mode", "Replicated", "Replicas")
    open_failures = _open_failures(tasks)
    # A job or a global service has no number to fall short of.
    lacks_tasks = (bool(open_failures) or not tasks) if desired is None else running < desired
    is_short = lacks_tasks or bool(waiting)

    obstacles = Obstacles(swarm, service, waiting, reports)
    awaited_on = {task.node_id for task in waiting}  # "" stands for any node
    verdicts = []
    for node in swarm.nodes:
        report = reports.get(node.id)
        here = [task for task in node.tasks if task.service is service and task.is_running]
        failure = open_failures.get(node.id) if is_short else None
        is_awaited = "" in awaited_on or node.id in awaited_on
        if here and node.state == "ready" and not failure and not is_awaited:
            found = cause("running", f"runs {counted(len(here), 'task')}")
        else:
            found = next(obstacles.on(node), cause("available", "could take a task"))
        # A failed task's replacement takes up its room, which must not hide the failure.
        if failure and found.reason in ("available", *LACK_OF_ROOM):
            found = failures.cause_of(swarm, node, failure, report)
        if found.reason == "available" and _has_lost_count(node, service, waiting):
            found.problem.fix = (
                "After a manager restart swarm can lose count of free GPUs. If the task keeps waiting, "
                "and 'swarmhook doctor' warns of no danger, "
                f"have swarm count again: 'docker node update --availability active {node.name}'"
            )
        verdicts.append(Verdict(node.name, _failed_gpu(node, here, report) or found, len(here)))

    advice = list(pitfalls.advice_on(swarm, service, reports))
    if is_short:
        advice += _advice_when_short(service, verdicts, waiting)
    else:
        advice += _fixes([verdict for verdict in verdicts if verdict.cause.reason == "gpu-failed"])
    return Explanation(
        service=service.name,
        wants=service.wants,
        running=running,
        desired=desired,
        waiting=len(waiting),
        verdicts=verdicts,
        rejections=_rejections(swarm, service),
        advice=advice,
    )


def _open_failures(tasks: list[Task]) -> dict[str, Task]:
    """By node, the latest failed task that no later attempt has made good."""
    failed: dict[object, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: task.created):
        if task.has_failed:
            failed.setdefault(task.place, []).append(task)
        elif task.state in ("running", "complete", "shutdown"):
            failed.pop(task.place, None)
    return {task.node_id: task for attempts in failed.values() for task in attempts}


def _has_lost_count(node: Node, service: Service, waiting: list[Task]) -> bool:
    """Whether swarm finds no room, and nothing else wrong, on a node where its own records show free UUIDs."""
    if all(map(node.is_counted, service.wants)):
        return False
    return any(_NO_ROOM.fullmatch(task.error) for task in waiting if task.node_id in ("", node.id))


def _failed_gpu(node: Node, running: list[Task], report: Report | None) -> Cause | None:
    """To swarm, a task on a failed card is running like any other."""
    if report is None:
        return None
    names = {task.id: task.name for task in running}
    for card in report.cards:
        holders = [names[holder.task] for holder in card.holders if holder.task in names]
        if holders and card.state == "failed":
            fix = (
                f"To move {holders[0]} off the failed GPU, run 'sudo swarmhook cordon {card.handle} --evict' on "
                f"{node.name}, and 'sudo swarmhook uncordon {card.handle}' once it is repaired"
            )
            return cause("gpu-failed", f"runs {holders[0]}, but its {describe_state(card)}", fix)
    return None


def _fixes(verdicts: list[Verdict]) -> list[str]:
    """One for each reason, the most promising first."""
    by_reason: dict[Reason, str] = {}
    for verdict in verdicts:
        if verdict.cause.problem.fix:
            by_reason.setdefault(verdict.cause.reason, verdict.cause.problem.fix)
    return [by_reason[reason] for reason in REASONS if reason in by_reason][:_MOST_FIXES]


def _advice_when_short(service: Service, verdicts: list[Verdict], waiting: list[Task]) -> list[str]:
    advice = _fixes(verdicts)
    # Swarm has filters that we do not model, such as plugins and cluster volumes.
    if own_words := next((task.error for task in waiting if task.error), ""):
        advice.append(f"Swarm gives this reason: {own_words}")
    return advice or [f"Nothing stands in its way. Follow its tasks with 'docker service ps --no-trunc {service.name}'"]


def _rejections(swarm: Swarm, service: Service) -> list[Rejection]:
    rejections = []
    for node in swarm.nodes:
        for task in node.tasks:
            if task.service is not service or not task.has_failed:
                continue
            if found := failures.bookkeeping_cause(swarm, node, task):
                rejections.append(Rejection(task.name, node.name, found))
    return rejections
