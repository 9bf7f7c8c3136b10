"""Why a service's tasks are not running, or get other GPUs than its author meant, and what to do. Pure."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import counted, listed, quoted
from swarmhook.formats.text import nearest
from swarmhook.node.reports import Report
from swarmhook.nvidia.kinds import PREFIX

from . import constraints, cuda_devices, denials, failed_tasks, overbooking
from .placement import (
    LACK_OF_ROOM,
    REASONS,
    Cause,
    Obstacles,
    Reason,
    cause,
    describe_state,
    reserve_command,
    update_command,
)
from .state import Node, Service, Swarm, Task

_MOST_FIXES = 3
_OF_ITS_OWN_TASKS = ("gpu-failed", "refused", "double-booked", "finished-job", "failed")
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
    job: str = ""  # what it is, for a job of the queue that has no task to explain

    @property
    def has_finished(self) -> bool:
        has_finished_tasks = any(verdict.cause.reason == "finished" for verdict in self.verdicts)
        return (has_finished_tasks or bool(self.job)) and not self.running and not self.waiting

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


def explain(swarm: Swarm, service: Service, reports: dict[str, Report], unheard: dict[str, Problem]) -> Explanation:
    """By the ids of the nodes, `reports` has what is known of them from within, and `unheard` why nothing is."""
    tasks = [task for task in swarm.tasks if task.service is service]
    waiting = [task for task in tasks if task.is_waiting]
    running = sum(task.is_running for task in tasks)
    desired = service.replicas
    open_failures = _open_failures(tasks)
    # A job or a global service has no number to fall short of.
    latest = {task.place: task for task in sorted(tasks, key=lambda task: task.created) if task.desired != "remove"}
    last = [task for task in latest.values() if task.is_last]
    lacks_tasks = (bool(open_failures) or not tasks) if desired is None else running + len(last) < desired
    is_short = lacks_tasks or bool(waiting)

    obstacles = Obstacles(swarm, service, waiting, reports, unheard)
    forgotten = overbooking.forgotten(swarm, service, waiting)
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
        # A failed task's replacement books its units, and that must not hide the failure. One that has no card to go
        # to is another matter: then the card's state is the cause, as after an eviction.
        awaits_a_card = failure and found.reason == "withheld" and any(task.place == failure.place for task in waiting)
        if failure and found.reason in ("available", *LACK_OF_ROOM) and not awaits_a_card:
            found = failed_tasks.cause_of(swarm, node, failure, report)
        if (
            is_short
            and service.wants.keys() & node.resources.keys()
            and (miscount := overbooking.miscount(node, report))
        ):
            found = cause("miscounted", miscount.message, f"For {node.name}: {miscount.fix}")
        elif found.reason == "available" and forgotten:
            message = "has room, but swarm forgets a waiting task when its service is labelled or scaled"
            found = cause("forgotten", message, f"To have swarm make the task anew, {forgotten.problem.fix}")
        elif found.reason == "available" and _has_lost_count(node, service, waiting):
            found.problem.fix = (
                "After a manager restart swarm can lose count of free GPUs. If the task keeps waiting, "
                "and 'swarmhook doctor' warns of no danger, "
                f"have swarm count again: 'docker node update --availability active {node.name}'"
            )
        ended_here = [task for task in last if task.node_id == node.id]
        if ended_here and not is_short:
            found = _how_they_ended(swarm, node, ended_here, report) or found
        verdicts.append(Verdict(node.name, _failed_gpu(node, here, report) or found, len(here)))

    advice = list(advice_on(swarm, service, reports))
    if is_short:
        advice += _advice_when_short(service, verdicts, waiting)
    else:
        advice += _fixes([verdict for verdict in verdicts if verdict.cause.reason in _OF_ITS_OWN_TASKS])
    if any(task.state != "complete" for task in last):
        command = update_command(service, "--force")
        advice.append(f"Swarm does not restart it, by its restart condition. To start all its tasks anew: {command}")
    return Explanation(
        service=service.name,
        wants=service.wants,
        running=running,
        desired=desired,
        waiting=len(waiting),
        verdicts=verdicts,
        rejections=_rejections(swarm, service, reports),
        advice=advice,
    )


def _how_they_ended(swarm: Swarm, node: Node, tasks: list[Task], report: Report | None) -> Cause | None:
    if unfinished := [task for task in tasks if task.state != "complete"]:
        return failed_tasks.cause_of(swarm, node, unfinished[0], report)
    return cause("finished", f"has finished {counted(len(tasks), 'task')}")


def _open_failures(tasks: list[Task]) -> dict[str, Task]:
    """By node, the latest failed task that no later attempt has made good."""
    failed: dict[object, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: task.created):
        if task.has_failed or task.lacks_its_image:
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
    """The cause for a task that runs on a failed card, which swarm shows as running like any other."""
    if report is None:
        return None
    names = {task.id: task.name for task in running}
    for card in report.cards:
        holders = [names[holder.task] for holder in card.holders if holder.task in names]
        if holders and card.state == "failed":
            fix = (
                f"To move {holders[0]} off the failed card, run 'sudo swarmhook cordon {card.handle} --evict' on "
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


def _rejections(swarm: Swarm, service: Service, reports: dict[str, Report]) -> list[Rejection]:
    rejections = []
    for node in swarm.nodes:
        if overbooking.miscount(node, reports.get(node.id)):
            continue  # that explains any rejection there
        for task in node.tasks:
            if task.service is not service or not task.has_failed:
                continue
            if found := failed_tasks.overbooking_cause(swarm, node, task):
                rejections.append(Rejection(task.name, node.name, found))
    return rejections


_MODEL_KEY = "engine.labels.swarmhook.gpu.model."
_MODELS_KEY = "engine.labels.swarmhook.gpu.models"


def advice_on(swarm: Swarm, service: Service, reports: dict[str, Report]) -> Iterator[str]:
    for kind, number in service.wants.items():
        if number == 0:
            command = reserve_command(service, kind, kind, 1)
            yield f"It reserves 0 of {kind}, so it takes every card of that kind that is open: {command}"
    if denial := denials.find(swarm, reports.values()).get(service.name):
        yield f"{denial.message[0].upper()}{denial.message[1:]}: {denial.fix}"
    cards = sum(number for kind, number in service.wants.items() if kind in swarm.nvidia_kinds)
    selection = service.variables.get(cuda_devices.NAME)
    if cards and selection is not None and (mistake := cuda_devices.mistake(selection, cards)):
        yield f"{mistake.message}. Remove it: {update_command(service, f'--env-rm {cuda_devices.NAME}')}"
    for text in service.constraints:
        constraint = constraints.parse(text)
        if not constraint or not constraint.key.startswith(_MODEL_KEY):
            continue
        if constraint.must_equal and constraint.value.lower() == "true":
            yield from _label_for_a_card(swarm, service, constraint.key.removeprefix(_MODEL_KEY), reports)


def _label_for_a_card(swarm: Swarm, service: Service, model: str, reports: dict[str, Report]) -> Iterator[str]:
    allowed = [node for node in swarm.nodes if constraints.allow(service.constraints, node)]
    own_kind = PREFIX + model
    for kind, number in service.wants.items():
        mixed = [node.name for node in allowed if _may_give_another_model(node, kind, model, reports.get(node.id))]
        if not mixed:
            continue
        command = reserve_command(service, kind, own_kind, number)
        if own_kind in swarm.kinds:
            fix = f"Reserve the model's own kind: {command}"
        else:
            configure = "'sudo swarmhook configure --by-model --restart'"
            fix = f"Drain them, give each model a kind of its own with {configure}, and then run {command}"
        yield (
            f"Its constraint asks for the model {model}, but a label describes a node, not a card: "
            f"on {listed(mixed)}, {kind} can be another model. {fix}"
        )


def _may_give_another_model(node: Node, kind: str, model: str, report: Report | None) -> bool:
    others = set((constraints.value_on(node, _MODELS_KEY) or model).split(",")) - {model}
    if not others or kind not in node.gpu_kinds:
        return False
    if kind.removeprefix(PREFIX) in others or node.gpu_kinds == [kind]:
        return True
    return report is not None and len({card.model for card in report.cards if kind in card.kinds}) > 1
