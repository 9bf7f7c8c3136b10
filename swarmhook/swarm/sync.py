"""Making the relay and the placeholders match the nodes' reports, in one pass that can be repeated."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from swarmhook.base.errors import Problem

from . import courier, placeholders, relay, services, state
from .placeholders import Placeholder, Plan
from .relay import Reading
from .state import Swarm

if TYPE_CHECKING:
    import docker

SETTLE_SECONDS = 5.0
_HAND_ON_SECONDS = 0.25  # until swarm has given a freed unit to the next task
_PASS_OVER_SECONDS = 600


@dataclass
class Outcome:
    changes: list[str]
    problems: list[Problem]
    swarm: Swarm
    readings: list[Reading]


@dataclass
class Memory:
    """What the leader's monitor keeps from one pass to the next."""

    read: Callable[["docker.APIClient", Swarm], list[Reading]] = field(default_factory=lambda: relay.read)
    passed_over: dict[str, float] = field(default_factory=dict)  # when way was made for a task in vain, by its id


def run(
    api: "docker.APIClient", image: str | None = None, patience: float = 0, memory: Memory | None = None
) -> Outcome:
    """`patience` is how many seconds to wait for a relay that is still starting."""
    done, swarm = relay.ensure(api, state.fetch(api), image, patience)
    changes = []
    if done:
        changes.append(f"{done} the service {relay.NAME}, with the image {image or relay.image_of(swarm).name}")
    for service in courier.abandoned(swarm):
        if services.remove(api, service.id):
            changes.append(f"removed the abandoned service {service.name}")

    memory = memory or Memory()
    outcome = Outcome(changes, [], swarm, memory.read(api, swarm))
    _place(api, outcome, relay.image_of(swarm).reference, memory)
    outcome.problems += _failing_placeholders(outcome.swarm)
    return outcome


def remove_all(api: "docker.APIClient") -> list[str]:
    """The names of the services that it removed."""
    ours = [service for service in state.fetch(api).own_services if service.name.startswith(services.NAME_PREFIX)]
    return sorted(service.name for service in ours if services.remove(api, service.id))


def _place(api: "docker.APIClient", outcome: Outcome, image: str, memory: Memory) -> None:
    """Creates and removes placeholders.

    One that was removed for a waiting task is made again at once, to take the next free unit.
    """
    reports = relay.fresh_reports(outcome.readings)
    now = time.monotonic()
    memory.passed_over = {task: at for task, at in memory.passed_over.items() if now - at < _PASS_OVER_SECONDS}
    plan = placeholders.plan(outcome.swarm, reports, image, passed_over=memory.passed_over)
    if plan.create or plan.remove:
        outcome.swarm = state.fetch(api)  # reading the reports can take seconds
        plan = placeholders.plan(outcome.swarm, reports, image, passed_over=memory.passed_over)
    if plan.create or plan.remove:
        _carry_out(api, outcome, plan, image)
        memory.passed_over.update(dict.fromkeys(_let_in_in_vain(outcome.swarm, plan), now))
        everyone = {task.id for task in outcome.swarm.tasks}
        plan = placeholders.plan(outcome.swarm, reports, image, passed_over=everyone)
    if plan.create or plan.remove:
        _carry_out(api, outcome, plan, image)
    outcome.problems += plan.problems


def _let_in_in_vain(swarm: Swarm, plan: Plan) -> list[str]:
    """The ids of the tasks that still wait, though the units that were freed for them are still free."""
    nodes = {node.id: node for node in swarm.nodes}
    waiting = {task.id for task in swarm.tasks if task.is_waiting}
    return [
        task.id
        for task, node_id in plan.let_in.items()
        if task.id in waiting and node_id in nodes and nodes[node_id].has_free(task.service.wants)
    ]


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
    time.sleep(_HAND_ON_SECONDS)
    outcome.swarm = state.fetch(api)


def _has_settled(swarm: Swarm, plan: Plan, service_ids: dict[str, str]) -> bool:
    open_nodes = {node.id for node in swarm.nodes if node.is_open}
    created = {placeholder.name for placeholder in plan.create if placeholder.node_id in open_nodes}
    scheduled = {task.service.name for task in swarm.own_tasks if task.is_holding or task.error}
    removed = {service_ids[placeholder.name] for placeholder in plan.remove if placeholder.node_id in open_nodes}
    still_holding = {task.service.id for task in swarm.own_tasks if task.is_holding}
    return created <= scheduled and not removed & still_holding and not _let_in_in_vain(swarm, plan)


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
