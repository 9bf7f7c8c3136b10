"""Why a task failed or was rejected, from swarm's record of it and its node's report. Pure."""

from swarmhook.base.words import listed
from swarmhook.engine import releases
from swarmhook.engine.client import dig
from swarmhook.node.reports import Report

from . import constraints, overbooking
from .overbooking import USE_COUNTS
from .placement import Cause, cause
from .state import Node, Swarm, Task

_OUR_MARK = "swarmhook: "
_REJECTION = "assigned node no longer meets constraints"
_CRASH_MARKS = ("non-zero exit", "unhealthy container")
_KILLED = (137, 143, 255)
_LOST_MARKS = ("No such container", "context canceled")
# With these the fault is the service's, whatever else is wrong with the node.
_FIXES_BY_MARK = {
    "executable file not found": "Check its command: the image has no such program",
    "invalid mount config": "Create the source of its mount on {node}",
}


def cause_of(swarm: Swarm, node: Node, task: Task, report: Report | None) -> Cause:
    if _OUR_MARK in task.error:
        return _refusal(node, task)
    if rejection := overbooking_cause(swarm, node, task):
        return rejection
    if task.error == _REJECTION:
        fix = f"Swarm does this when a node changes under a task: see 'docker node inspect {node.name}'"
        return cause("failed", f"swarm rejected its last task: {task.error}", fix)
    if task.state in ("shutdown", "orphaned") or any(mark in task.error for mark in _LOST_MARKS):
        return cause("failed", f"its last task {_how_it_was_stopped(node, task)}")
    if any(mark in task.error for mark in _CRASH_MARKS):
        return _crash(node, task, report)
    return _never_started(node, task, report)


def _how_it_was_stopped(node: Node, task: Task) -> str:
    if task.has_failed:
        return f"was lost when Docker stopped on {node.name} ({task.error})"
    if node.availability == "drain":
        return f"was stopped when {node.name} was drained"
    if node.state != "ready":
        return f"was given up when {node.name} went down"
    return f"was stopped by swarm, as happens when {node.name} is drained or loses touch with the managers"


def refusal_in(task: Task) -> str:
    """What swarmhook said, if it refused the task."""
    return task.error.partition(_OUR_MARK)[2].removesuffix(": unknown").strip()


def is_the_clusters_doing(task: Task) -> bool:
    return task.error == _REJECTION or any(mark in task.error for mark in _LOST_MARKS)


def _refusal(node: Node, task: Task) -> Cause:
    text = refusal_in(task)
    return cause("refused", f"swarmhook refused it: {text}", f"For {node.name}: {text}")


def _crash(node: Node, task: Task, report: Report | None) -> Cause:
    message = f"its last task failed: {task.error}"
    if task.exit_code in _KILLED:
        message += ", so it was killed: by a restart of Docker, by a person, or for want of memory"
    read_logs = f"Read its output with 'docker service logs {task.service.name}'"
    if report is None:
        if task.service.wants:
            return cause("failed", message, f"{read_logs}, and any warning in 'swarmhook status' on {node.name}")
        return cause("failed", message, read_logs)
    containers = {each.container for each in node.tasks if each.service is task.service and each.container}
    warnings = [
        event.message
        for event in report.events
        if event.event in ("warning", "denied") and event.container in containers
    ]
    if warnings:
        return cause("failed", message, f"{node.name} logged this when it started: {warnings[-1]}")
    return cause("failed", message, read_logs)


def _never_started(node: Node, task: Task, report: Report | None) -> Cause:
    message = f"its last task never started: {task.error}"
    if task.lacks_its_image:
        return cause("failed", message, f"Check the name of its image, and that {node.name} can pull it")
    for mark, fix in _FIXES_BY_MARK.items():
        if mark in task.error:
            return cause("failed", message, fix.format(node=node.name))
    findings = [finding for finding in report.findings if finding.level == "fail"] if report else []
    if findings:
        return cause("failed", message, f"On {node.name}, {findings[0].message}; {findings[0].fix}")
    return cause("failed", message, f"It never started, so it has no logs. Run 'sudo swarmhook doctor' on {node.name}")


def overbooking_cause(swarm: Swarm, node: Node, task: Task) -> Cause | None:
    """If swarm rejected the task for a fault in its own account, which fault it was."""
    kinds = [kind for kind in task.assigned if kind in node.resources]
    if task.error != _REJECTION or not kinds or _has_node_changed(node, task):
        return None
    rivals = [other for other in (*node.tasks, *node.own_tasks) if _competed(node, task, other)]
    at_the_same_time = [other for other in rivals if other.is_holding or other.state_since > task.updated]
    jobs = sorted({other.service.name for other in rivals if other.service.is_job and other.state == "complete"})
    counts_jobs = overbooking.counts_finished_jobs(swarm)
    is_named = not all(map(node.is_counted, kinds))

    if counts_jobs and _had_finished(task):
        return _finished_job(task, "that task, which had finished and is now run again,", [task.service.name])
    if counts_jobs and jobs:
        return _finished_job(task, f"the finished tasks of {listed(jobs)}", jobs)
    if is_named and at_the_same_time:
        rival = at_the_same_time[0]
        return _double_booked(node, task, "a placeholder" if rival.role else rival.name)
    # The other task's record was removed with its service, so the cause is inferred from the node and the managers.
    if is_named and not counts_jobs:
        return _double_booked(node, task, "another task, most likely")
    if counts_jobs and not overbooking.managers_before(swarm, releases.COUNTS_WORK_FROM):
        culprit = "most likely a finished job, since removed,"
        if is_named:
            culprit = "a task that is now gone, either a finished job or one that it booked on the same GPU,"
        return _finished_job(task, culprit, ["JOB"])
    return None


def _has_node_changed(node: Node, task: Task) -> bool:
    """Whether the node no longer suits the task, in which case swarm was right to reject it."""
    if not constraints.allow(task.service.constraints, node):
        return True
    for kind, values in task.assigned.items():
        was_counted = values[0].isdecimal()
        if was_counted != node.is_counted(kind):
            return True
        if not was_counted and not set(values) <= set(node.resources.get(kind, ())):
            return True
    return False


def _had_finished(task: Task) -> bool:
    """Whether a job's task had exited before swarm rejected it. Its record then has a container and no pid."""
    return task.service.is_job and bool(task.container) and not dig(task.raw, "Status", "ContainerStatus", "PID")


def _competed(node: Node, task: Task, other: Task) -> bool:
    """Whether the other was booked for the same thing, and came before the task's own replacement did."""
    if other is task or other.created >= str(task.raw.get("UpdatedAt")):
        return False
    if other.service is task.service and other.place == task.place:
        return False
    for kind, values in other.assigned.items():
        if kind in task.assigned and (node.is_counted(kind) or set(values) & set(task.assigned[kind])):
            return True
    return False


def _double_booked(node: Node, task: Task, rival: str) -> Cause:
    message = f"swarm rejected {task.name} at a node update, because it had booked the same GPU for {rival}"
    fix = f"Swarm does that after a manager restart. To prevent it, drain {node.name} and run {USE_COUNTS} there"
    return cause("double-booked", message, fix)


def _finished_job(task: Task, culprit: str, jobs: list[str]) -> Cause:
    message = f"swarm rejected {task.name} at a node update, because it counted {culprit} as still holding the GPU"
    fix = (
        f"Remove jobs when they finish, with 'docker service rm {' '.join(jobs)}', "
        f"or upgrade the managers to Docker {releases.FORGETS_FINISHED_JOBS_FROM}"
    )
    return cause("finished-job", message, fix)
