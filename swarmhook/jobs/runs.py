"""What becomes of a job that has been admitted, going by its tasks and its nodes' reports. Pure."""

from collections.abc import Mapping
from dataclasses import replace

from swarmhook.base.words import brief, duration
from swarmhook.formats import times
from swarmhook.node.reports import Ending, Report
from swarmhook.swarm import failed_tasks, relay
from swarmhook.swarm.state import Node, Task

from .record import Job, Record

MOST_LOSSES = 3
# The first is docker run's, the second that of timeout, and the third a shell's for Ctrl-C.
NOT_RUN, TIMED_OUT, CANCELLED = 125, 124, 130

# Swarm places a task at once if it can. A placeholder takes some seconds to make way.
_PLACING_SECONDS = 3
_PLACING_SECONDS_BEHIND_A_PLACEHOLDER = 20
_STARTING_SECONDS = times.HOUR  # an image can be very large
# How long a node has to say whether an end was the cluster's doing, if it reports and if it does not.
_VERDICT_SECONDS = 10
_VERDICT_SECONDS_IF_SILENT = 60
_ABSENCE_SECONDS = 60
_AT_ONCE_SECONDS = 2


def cancelled(record: Record) -> Record:
    return replace(record, state="cancelled", status=CANCELLED, note="it was cancelled")


def requeued(record: Record, note: str) -> Record:
    return replace(record, state="waiting", started=0, note=note)


def review(job: Job, nodes: Mapping[str, Node], reports: Mapping[str, Report], now: float) -> Record:
    """Its record as it should be now. `nodes` and the fresh `reports` are by the node's id."""
    record, ranks = job.record, job.ranks
    if not record.is_active or not record.place:
        return record
    planned = record.place.nodes
    if any(_may_return(task, nodes.get(task.node_id), now) for task in ranks):
        return record
    for task in ranks:
        if loss := _loss_of(task, nodes.get(task.node_id), reports.get(task.node_id)):
            return _lost(job, loss, task.node_id)
        if task.node_id and task.node_id not in planned:
            return requeued(record, "swarm put a rank on a node that had only just joined")
    if gone := [node for node in planned if node not in nodes]:
        return _lost(job, "its node left the swarm", gone[0])

    ended = sorted((task for task in ranks if task.has_ended), key=lambda task: task.updated)
    failed = [task for task in ended if task.state != "complete"]
    if failed or len(ended) >= len(planned):
        if not _is_judged(ended, planned, reports, now):
            return record
        return _failed(record, failed[0], nodes) if failed else replace(record, state="done", status=0)

    if record.state == "running":
        if record.seconds and now > record.started + record.seconds:
            note = f"it reached its time limit of {duration(record.seconds)}"
            return replace(record, state="timed-out", status=TIMED_OUT, note=note)
        return record
    if sum(task.state in ("running", "complete") for task in ranks) >= len(planned):
        return replace(record, state="running", started=now)
    return _while_starting(job, [nodes[node] for node in planned], now - record.admitted)


def _while_starting(job: Job, nodes: list[Node], seconds: float) -> Record:
    has_placeholders = any(node.withheld(kind) for node in nodes for kind in node.offers)
    patience = _PLACING_SECONDS_BEHIND_A_PLACEHOLDER if has_placeholders else _PLACING_SECONDS
    unplaced = [task for task in job.ranks if task.is_waiting and task.error]
    if unplaced and seconds > patience:
        # As a rule a service was quicker. That is no loss, since nothing was wrong with the node.
        placed = {task.node_id for task in job.ranks}
        avoid = (*job.record.avoid, *(node.id for node in nodes if node.id not in placed))
        record = replace(job.record, avoid=tuple(dict.fromkeys(avoid)))
        return requeued(record, f"swarm did not place it: {brief(unplaced[0].error, 300)}")
    if seconds > _STARTING_SECONDS:
        slow = next((task.node_id for task in job.ranks if task.state != "running"), "")
        return _lost(job, f"it did not start within {duration(_STARTING_SECONDS)}", slow)
    return job.record


def _may_return(task: Task, node: Node | None, now: float) -> bool:
    """A node that is out of touch only briefly then says whether the task had finished, and stops it otherwise."""
    is_given_up = not task.is_wanted and not task.has_ended
    return is_given_up and node is not None and node.availability != "drain" and now - task.updated < _ABSENCE_SECONDS


def _ending_of(task: Task, report: Report | None) -> Ending | None:
    return next((ending for ending in report.endings or () if ending.task == task.id), None) if report else None


def _loss_of(task: Task, node: Node | None, report: Report | None) -> str:
    """What the cluster did to it, or nothing if it runs or ended by itself."""
    if node is None:
        return ""
    if task.state in ("shutdown", "orphaned") or not (task.is_wanted or task.has_ended):
        return f"{node.name} was {'drained' if node.availability == 'drain' else 'lost'}"
    if not task.has_ended:
        return ""
    if refusal := failed_tasks.refusal_in(task):
        return f"{node.name} refused it: {brief(refusal, 500)}"
    if failed_tasks.is_the_clusters_doing(task):
        return f"Docker gave it up on {node.name}: {brief(task.error, 300)}"
    if _ended_with_docker(task, node):
        return f"Docker stopped on {node.name}"
    ending = _ending_of(task, report)
    if ending and ending.was_evicted:
        return f"it was evicted from its card on {node.name}"
    if ending and ending.fault and task.state != "complete":
        return f"on {node.name}, {brief(ending.fault, 300)}"
    return ""


def _ended_with_docker(task: Task, node: Node) -> bool:
    """The relay never fails by itself, and a Docker that comes back notes the end of all its tasks at once."""
    failures = [each.state_since for each in relay.tasks_on(node) if each.has_failed]
    return any(abs(failure - task.state_since) < _AT_ONCE_SECONDS for failure in failures)


def _is_judged(ended: list[Task], planned: tuple[str, ...], reports: Mapping[str, Report], now: float) -> bool:
    """A rank often fails only because another has lost its node, and swarm takes a while to notice that."""
    has_run = [task for task in ended if task.container]
    if not has_run:
        return True
    if len(ended) >= len(planned) and all(_ending_of(task, reports.get(task.node_id)) for task in has_run):
        return True
    all_report = all(node in reports for node in planned)
    return now - has_run[0].updated > (_VERDICT_SECONDS if all_report else _VERDICT_SECONDS_IF_SILENT)


def _lost(job: Job, loss: str, node: str) -> Record:
    record = job.record
    has_started = record.started or any(task.container and not failed_tasks.refusal_in(task) for task in job.ranks)
    if has_started and not record.may_requeue:
        return replace(record, state="failed", status=NOT_RUN, note=f"{loss}, and it has --no-requeue")
    if record.losses >= MOST_LOSSES:
        note = f"{loss}, and it had already gone back into the queue {MOST_LOSSES} times"
        return replace(record, state="failed", status=NOT_RUN, note=note)
    return requeued(replace(record, losses=record.losses + 1, avoid=(*record.avoid, node)), loss)


def _failed(record: Record, task: Task, nodes: Mapping[str, Node]) -> Record:
    where = f" on {nodes[task.node_id].name}" if task.node_id in nodes else ""
    if "non-zero exit" in task.error and task.exit_code:
        return replace(
            record, state="failed", status=task.exit_code, note=f"it ended with status {task.exit_code}{where}"
        )
    note = f"it could not run{where}: {brief(task.error, 500)}"
    if task.lacks_its_image:
        note += "; check the image's name, push it to a registry, and run 'docker login' first if that is private"
    return replace(record, state="failed", status=NOT_RUN, note=note)
