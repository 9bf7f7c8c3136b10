"""Making the relay and the placeholders match the nodes' reports, in one pass that can be repeated."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmhook.runtime.errors import Problem

from . import courier, dangers, enforcer, placeholders, relay, services, state
from .placeholders import Placeholder, Plan
from .relay import Reading
from .state import Swarm

if TYPE_CHECKING:
    import docker

SETTLE_SECONDS = 5.0
_PLANNING_SECONDS = 15.0
_MOST_ROUNDS = 8


@dataclass
class Outcome:
    changes: list[str]
    problems: list[Problem]
    swarm: Swarm
    readings: list[Reading]


def run(api: "docker.APIClient", image: str | None = None, patience: float = 0) -> Outcome:
    """`patience` is how many seconds to wait for a relay that is still starting."""
    swarm = state.fetch(api)
    changes = []
    if done := relay.ensure(api, swarm, image):
        changes.append(f"{done} the service {relay.NAME}, with the image {image or relay.image_of(swarm)}")
    image = image or relay.image_of(swarm)
    if patience and (done or not relay.has_started(swarm)):
        swarm = services.wait_until(api, relay.has_started, patience)
    for service in courier.abandoned(swarm):
        if services.remove(api, service.id):
            changes.append(f"removed the abandoned service {service.name}")

    outcome = Outcome(changes, [], swarm, relay.read(api, swarm))
    _place(api, outcome, image)
    outcome.problems += _failing_placeholders(outcome.swarm)
    return outcome


def remove_all(api: "docker.APIClient") -> list[str]:
    """The names of the services that it removed."""
    ours = [service for service in state.fetch(api).own_services if service.name.startswith(services.NAME_PREFIX)]
    return sorted(service.name for service in ours if services.remove(api, service.id))


def _place(api: "docker.APIClient", outcome: Outcome, image: str) -> None:
    """Each round looks at what swarm made of the one before.

    A placeholder that gave way to a waiting task is put back. One that swarm booked on a running task's unit, as it can
    after a manager restart, is replaced until swarm would reject the placeholder, and not that task.
    """
    reports = relay.fresh_reports(outcome.readings)
    plan = placeholders.plan(outcome.swarm, reports, image)
    if plan.create or plan.remove:
        outcome.swarm = state.fetch(api)  # reading the reports can take seconds
        plan = placeholders.plan(outcome.swarm, reports, image)
    deadline = time.monotonic() + _PLANNING_SECONDS
    for _ in range(_MOST_ROUNDS):
        if not (plan.create or plan.remove):
            break
        _carry_out(api, outcome, plan, image)
        plan = placeholders.plan(outcome.swarm, reports, image, make_way=False)
        if time.monotonic() > deadline:
            break
    outcome.problems += plan.problems
    _remove_endangering(api, outcome, image)


def _carry_out(api: "docker.APIClient", outcome: Outcome, plan: Plan, image: str) -> None:
    node_names = {node.id: node.name for node in outcome.swarm.nodes}
    service_ids = {service.name: service.id for service in outcome.swarm.own_services}

    def describe(placeholder: Placeholder) -> str:
        node = node_names.get(placeholder.node_id, "a node that has left")
        return f"a placeholder for {placeholder.kind}={placeholder.size} on {node}"

    for placeholder in plan.create:
        if services.create(api, placeholders.specification(placeholder, image)):
            outcome.changes.append(f"created {describe(placeholder)}")
    for placeholder in plan.remove:
        # By id, since another manager may have made a new one of the same name.
        if services.remove(api, service_ids[placeholder.name]):
            outcome.changes.append(f"removed {describe(placeholder)}")
    services.wait_until(api, lambda swarm: _has_settled(swarm, plan, service_ids), SETTLE_SECONDS)
    outcome.swarm = services.wait_until(api, lambda _: True, 0)  # swarm hands a freed unit on a moment later


def _has_settled(swarm: Swarm, plan: Plan, service_ids: dict[str, str]) -> bool:
    open_nodes = {node.id for node in swarm.nodes if node.is_open}
    created = {placeholder.name for placeholder in plan.create if placeholder.node_id in open_nodes}
    scheduled = {task.service.name for task in swarm.own_tasks if task.is_holding or task.error}
    removed = {service_ids[placeholder.name] for placeholder in plan.remove if placeholder.node_id in open_nodes}
    still_holding = {task.service.id for task in swarm.own_tasks if task.is_holding}
    let_in = {task.id for task in plan.let_in}
    still_waiting = {task.id for task in swarm.tasks if task.is_waiting}
    return created <= scheduled and not removed & still_holding and not let_in & still_waiting


def _remove_endangering(api: "docker.APIClient", outcome: Outcome, image: str) -> None:
    """A task that is refused is started again. One that swarm rejects loses its work, which is worse."""
    with_finished = enforcer.counts_finished_jobs(outcome.swarm)
    present = placeholders.existing(outcome.swarm)
    for node in outcome.swarm.nodes:
        names = placeholders.endangering(node, with_finished=with_finished)
        if unsafe := [placeholder for placeholder in present if placeholder.name in names]:
            _carry_out(api, outcome, Plan(remove=unsafe), image)
            message = f"{node.name}: swarm keeps booking a running task's GPU for a placeholder, so there is none"
            fix = f"run 'swarmhook sync' again. {dangers.USE_COUNTS} on {node.name} prevents it for good"
            outcome.problems.append(Problem(message, fix))


def _failing_placeholders(swarm: Swarm) -> list[Problem]:
    problems = []
    nodes = {node.id: node for node in swarm.nodes if node.is_open}
    for placeholder in placeholders.existing(swarm):
        node = nodes.get(placeholder.node_id)
        if node is None:
            continue
        tasks = [task for task in node.own_tasks if task.service.name == placeholder.name]
        tasks.sort(key=lambda task: task.created, reverse=True)
        if any(task.has_failed for task in tasks) and not any(task.is_running or task.is_waiting for task in tasks):
            why = relay.why_not_running(node, tasks, "a placeholder")
            problems.append(Problem(f"{node.name}: {why.message}", why.fix))
    return problems
