"""Why a service's tasks are not running, node by node, and what to do. Pure."""

from dataclasses import dataclass

from swarmhook.runtime.errors import SwarmhookError, counted, quoted

from .obstacles import Cause, Obstacles, swap_command
from .state import Node, Service, Swarm, Task, dig, nearest

_OUR_MARK = "swarmhook: "
_LACK_OF_ROOM = ("start-first", "held", "no-room", "max-replicas")
# In the order in which their remedies are worth trying.
REASONS = (
    *("refused", "failed", *_LACK_OF_ROOM, "down", "drained", "constraint", "too-few", "not-advertised"),
    *("available", "running"),
)


@dataclass
class Verdict:
    node: str
    reason: str
    message: str
    running: int


@dataclass
class Explanation:
    service: str
    wants: dict[str, int]
    running: int
    desired: int | None  # None unless the service is replicated
    waiting: int
    ok: bool
    nodes: list[Verdict]
    advice: list[str]


def find_service(swarm: Swarm, name: str) -> Service:
    found = [service for service in swarm.services if name in (service.name, service.id)] or [
        service for service in swarm.services if name and service.id.startswith(name)
    ]
    if len(found) != 1:
        close = nearest(name, (service.name for service in swarm.services))
        fix = f"did you mean {quoted(close)}?" if close else "'docker service ls' lists them"
        raise SwarmhookError(f"there is no service {quoted(name)}", fix)
    return found[0]


def explain(swarm: Swarm, service: Service) -> Explanation:
    tasks = [task for task in swarm.tasks if task.service is service]
    waiting = [task for task in tasks if task.is_waiting]
    running = sum(task.is_running for task in tasks)
    desired = dig(service.raw, "Spec", "Mode", "Replicated", "Replicas")
    failures = _open_failures(tasks)
    is_short = bool(waiting) or (running < desired if desired is not None else bool(failures) or not tasks)

    obstacles = Obstacles(swarm, service, waiting)
    awaited_on = {task.node_id for task in waiting}  # "" stands for any node
    verdicts = []
    remedies: dict[str, str] = {}
    for node in swarm.nodes:
        here = sum(task.service is service and task.is_running for task in node.tasks)
        failure = failures.get(node.id) if is_short else None
        if here and node.state == "ready" and not failure and not awaited_on & {"", node.id}:
            cause = Cause("running", f"runs {counted(here, 'task')}")
        else:
            cause = next(obstacles.on(node), Cause("available", "could take a task"))
        # A failed task's replacement takes up its room, which must not hide the failure.
        if failure and cause.reason in ("available", *_LACK_OF_ROOM):
            cause = _failure_cause(failure, node)
        verdicts.append(Verdict(node.name, cause.reason, cause.message, here))
        if cause.remedy:
            remedies.setdefault(cause.reason, cause.remedy)

    advice = [
        f"It reserves 0 of {kind}, which swarm takes to mean every free one: {swap_command(service, kind, kind)}"
        for kind, number in service.wants.items()
        if number == 0
    ]
    if is_short:
        # Swarm has filters that we do not model, such as host ports and plugins.
        if any(verdict.reason == "available" for verdict in verdicts):
            advice += [f"Swarm gives this reason: {task.error}" for task in waiting if task.error][:1]
        advice += [remedies[reason] for reason in REASONS if reason in remedies][:3]
    if is_short and not advice:
        advice = [f"Nothing stands in its way. Follow its tasks with 'docker service ps --no-trunc {service.name}'"]
    return Explanation(service.name, service.wants, running, desired, len(waiting), not advice, verdicts, advice)


def _open_failures(tasks: list[Task]) -> dict[str, Task]:
    """By node, the latest failed task that no later attempt has made good."""
    failed: dict[object, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: str(task.raw.get("CreatedAt"))):
        if task.state in ("failed", "rejected"):
            failed.setdefault(task.place, []).append(task)
        elif task.state in ("running", "complete", "shutdown"):
            failed.pop(task.place, None)
    return {task.node_id: task for attempts in failed.values() for task in attempts}


def _failure_cause(task: Task, node: Node) -> Cause:
    if _OUR_MARK not in task.error:
        remedy = f"Read its output with 'docker service logs {task.service.name}'"
        return Cause("failed", f"its last task failed: {task.error}", remedy)
    message = task.error.partition(_OUR_MARK)[2].removesuffix(": unknown").strip()
    return Cause("refused", f"swarmhook refused it: {message}", f"For {node.name}: {message.rpartition('; ')[2]}")
