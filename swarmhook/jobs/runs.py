"""What has become of a job's runs. Pure.

The node says how a run ended. Swarm's tasks are believed only where they show that a command never ran, since swarm
removes them as it likes, and shows a job that was stopped and one that finished in the same way.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from swarmhook.base.words import brief, duration
from swarmhook.formats import times
from swarmhook.node.reports import Ending, Report, run_key
from swarmhook.swarm import failed_tasks
from swarmhook.swarm.state import Node, Task

from .job import Job
from .record import CANCELLED, NOT_RUN, TIMED_OUT, Record, Run

MOST_LOSSES = 3
MOST_FAILED_PULLS = 8
_FIRST_PULL_PAUSE = 30  # it doubles each time

# Swarm places a task at once if it can. A placeholder takes some seconds to make way.
_PLACING_SECONDS = 3
_PLACING_SECONDS_BEHIND_A_PLACEHOLDER = 20
_STARTING_SECONDS = times.HOUR  # an image can be very large
# From when swarm marks a node down until its jobs go elsewhere.
ABSENCE_SECONDS = 60
# The leader holds a node's last report for up to ten seconds after the node has fallen silent.
_REPORT_LAG_SECONDS = 12
# A rank often fails only because another has lost its node, and swarm takes this long to give a node up.
_SILENT_PEER_SECONDS = 120 + ABSENCE_SECONDS

_PULL_IS_FORBIDDEN = re.compile(r"unauthorized|denied|no basic auth|no match(ing manifest| for platform)")
_PULL_MAY_PASS = re.compile(
    r"toomanyrequests|timeout|connection re|temporary failure|EOF|status(?: code)?:? 5\d\d", re.I
)
_MISSING_PATH = "bind source path does not exist"
_PORT_IS_TAKEN = re.compile(r"port is already allocated|address already in use")


@dataclass(frozen=True)
class Cluster:
    """What the leader knows at one moment. The nodes and their fresh reports are by the node's id."""

    nodes: Mapping[str, Node]
    reports: Mapping[str, Report]
    now: float

    def name_of(self, node_id: str) -> str:
        return self.nodes[node_id].name if node_id in self.nodes else "a node that has left the swarm"

    def is_heard(self, node_id: str) -> bool:
        """Whether the node says what has become of its runs."""
        return node_id in self.reports and self.reports[node_id].unfinished_runs is not None


@dataclass(frozen=True)
class Rank:
    """What is known of one run on one of its nodes."""

    node_id: str
    # "exited": it ended by itself. "lost": the cluster ended it. "away": its node is down, so it may be running still.
    # "unstarted": its command never ran. "unknown": none of these can be said yet.
    fate: Literal["unknown", "running", "exited", "lost", "away", "unstarted"]
    why: str = ""
    status: int = 0
    task: Task | None = None
    output_bytes: list[int] | None = None
    is_final: bool = False  # the node will never report more of this run

    @property
    def has_begun(self) -> bool:
        return self.fate in ("running", "exited", "lost")


def ranks_of(job: Job, run: Run, cluster: Cluster) -> list[Rank]:
    tasks = job.tasks_of(run)
    return [_rank(job, run, node_id, tasks, cluster) for node_id in run.place.nodes]


def _rank(job: Job, run: Run, node_id: str, tasks: list[Task], cluster: Cluster) -> Rank:
    node, name, key = cluster.nodes.get(node_id), cluster.name_of(node_id), run_key(job.id, run.number)
    task = next((task for task in tasks if task.node_id == node_id), None)
    if node is None:
        return Rank(node_id, "lost", "its node left the swarm", is_final=True)
    report = cluster.reports[node_id] if cluster.is_heard(node_id) else None
    if report and (ending := next((each for each in report.endings or () if each.run == key), None)):
        return _by_its_ending(ending, node, task)
    if report and key in (report.unfinished_runs or ()):
        # The node lists a run from its create on, which may yet fail.
        has_begun = task and (task.state == "running" or (task.has_ended and not task.never_started))
        return Rank(node_id, "running" if has_begun else "unknown", task=task)
    is_never_placed = run.end and not task and _are_all_withdrawn(tasks, run)
    if not run.started and (is_never_placed or (task and (task.never_started or task.lacks_its_image))):
        # Swarm still tries to pull for a task that has not ended, so that one may yet begin.
        return Rank(node_id, "unstarted", task=task, is_final=not (task and task.is_holding))
    if task and task.state == "shutdown" and not report:
        # A drain stops the relay too, so this is all that such a node can say.
        return Rank(node_id, "lost", _why_stopped(node, task), task=task)
    if node.state != "ready" and cluster.now - node.changed > ABSENCE_SECONDS:
        return Rank(node_id, "away", f"{name} was lost", task=task)
    if report and _would_be_in(report, run, task, cluster.now):
        has_begun = bool(run.started or task)
        return Rank(node_id, "lost" if has_begun else "unstarted", f"{name} has no record of it", is_final=True)
    return Rank(node_id, "running" if task and task.state == "running" else "unknown", task=task)


def _are_all_withdrawn(tasks: list[Task], run: Run) -> bool:
    """Whether swarm still shows a task for each rank, and will start none of those that it had not placed."""
    return len(tasks) == len(run.place.nodes) and not any(task.is_wanted for task in tasks if not task.node_id)


def _would_be_in(report: Report, run: Run, task: Task | None, now: float) -> bool:
    """Whether the report was written after the last moment at which the run could have begun on its node."""
    written = now - report.age - _REPORT_LAG_SECONDS
    if task:
        return task.has_ended and written > task.updated
    return written > (run.end.time if run.end else run.started or now)


def _by_its_ending(ending: Ending, node: Node, task: Task | None) -> Rank:
    rank = Rank(node.id, "lost", task=task, output_bytes=ending.output_bytes)
    rank = replace(rank, is_final=ending.output_bytes is not None)
    if ending.was_evicted:
        return replace(rank, why=f"it was evicted from its card on {node.name}")
    if ending.was_stopped:
        return replace(rank, why=_why_stopped(node, task))
    if ending.fault:
        return replace(rank, why=f"on {node.name}, {brief(ending.fault, 300)}")
    status = ending.status
    # The container had gone before the monitor looked, but nobody had signalled it, and Docker has told swarm.
    if status is None and task and task.id == ending.task and (task.state == "complete" or "non-zero" in task.error):
        status = task.exit_code or 0
    if status is None:
        return replace(rank, why=f"Docker lost it on {node.name}")
    return replace(rank, fate="exited", status=status, why=f"it ended with status {status} on {node.name}")


def _why_stopped(node: Node, task: Task | None) -> str:
    if node.availability == "drain":
        return f"{node.name} was drained"
    if task and task.state in ("shutdown", "rejected"):
        return f"swarm stopped it on {node.name}"
    return f"Docker stopped it on {node.name}"


def review(job: Job, cluster: Cluster) -> Record:
    """Its record as it should be now."""
    record = job.record
    if run := record.active_run:
        record = _with_late_success(job, run, cluster) or _review_active(job, run, cluster)
    for run in record.runs:
        if run.end and not run.is_settled:
            record = _settled(record, run, ranks_of(job, run, cluster), cluster.now)
    return record


def _with_late_success(job: Job, run: Run, cluster: Cluster) -> Record | None:
    """The record as done, if the run before this one was given up and its node now says that it had finished."""
    if len(job.record.runs) < 2 or run.started or any(rank.has_begun for rank in ranks_of(job, run, cluster)):
        return None
    earlier = job.record.runs[-2]
    if earlier.is_settled or not _have_all_succeeded(ranks_of(job, earlier, cluster)):
        return None
    return _done(job.record.requeued("the run before it had finished after all", cluster.now), earlier, cluster.now)


def _have_all_succeeded(ranks: list[Rank]) -> bool:
    return all(rank.fate == "exited" and not rank.status for rank in ranks)


def _done(record: Record, run: Run, now: float) -> Record:
    if run.end:
        record = record.with_run(replace(run, end=replace(run.end, note="")))
    return record.ended("done", 0, "", now)


def _review_active(job: Job, run: Run, cluster: Cluster) -> Record:
    record, now = job.record, cluster.now
    ranks = ranks_of(job, run, cluster)
    if not run.started and all(rank.fate in ("running", "exited") for rank in ranks):
        run = replace(run, started=now)
        record = record.with_run(run)
    if _have_all_succeeded(ranks):
        return _done(record, run, now)
    if job.service and job.service.replicas != len(ranks):
        note = f"someone scaled its service to {job.service.replicas}, which ends a job"
        return record.ended("cancelled", CANCELLED, note, now)
    for rank in ranks:
        # A job that may not run again has nothing to gain by giving up on its node.
        if rank.fate == "lost" or (rank.fate == "away" and record.may_requeue):
            return _lost(record, rank.why, rank.node_id, ranks, now)
    if any(task.node_id and task.node_id not in run.place.nodes for task in job.tasks_of(run)):
        return _lost(record, "swarm put a rank on a node that had only just joined", "", ranks, now)
    for rank in ranks:
        if rank.fate == "unstarted":
            return _after_a_failed_start(job, record, rank, ranks, cluster)
    if failed := [rank for rank in ranks if rank.fate == "exited" and rank.status]:
        first = min(failed, key=lambda rank: rank.task.updated if rank.task else 0)
        if _is_its_own_failure(first, ranks, cluster):
            return record.ended("failed", first.status, first.why, now)
    elif not run.started:
        return _while_starting(job, run, ranks, cluster)
    elif record.seconds and now > run.started + record.seconds and _is_surely_running(ranks, cluster):
        return record.ended("timed-out", TIMED_OUT, f"it reached its time limit of {duration(record.seconds)}", now)
    return record


def _is_surely_running(ranks: list[Rank], cluster: Cluster) -> bool:
    return any(rank.fate == "running" and cluster.nodes[rank.node_id].state == "ready" for rank in ranks)


def _is_its_own_failure(failed: Rank, ranks: list[Rank], cluster: Cluster) -> bool:
    """Whether the other ranks have had the time to show that the cluster was the cause."""
    others = [rank for rank in ranks if rank.fate != "exited"]
    if not others or not failed.task:
        return True
    all_are_heard = all(cluster.is_heard(rank.node_id) for rank in others)
    return cluster.now - failed.task.updated > (_REPORT_LAG_SECONDS if all_are_heard else _SILENT_PEER_SECONDS)


def _while_starting(job: Job, run: Run, ranks: list[Rank], cluster: Cluster) -> Record:
    record, seconds = job.record, cluster.now - run.admitted
    nodes = [cluster.nodes[node_id] for node_id in run.place.nodes]
    has_placeholders = any(node.withheld(kind) for node in nodes for kind in node.resources)
    patience = _PLACING_SECONDS_BEHIND_A_PLACEHOLDER if has_placeholders else _PLACING_SECONDS
    unplaced = [task for task in job.tasks_of(run) if task.is_waiting and task.error]
    without_a_task = [rank.node_id for rank in ranks if not rank.task and not rank.has_begun]
    if unplaced and without_a_task and seconds > patience:
        # As a rule a service was quicker. That is no loss, since nothing was wrong with the node.
        record = replace(record, avoid=tuple(dict.fromkeys([*record.avoid, *without_a_task])))
        return record.requeued(f"swarm did not place it: {brief(unplaced[0].error, 300)}", cluster.now)
    if without_a_task and not unplaced and seconds > ABSENCE_SECONDS:
        return record.requeued("swarm has no task for it", cluster.now)
    # A rank that has a container may well have finished, and only waits for its node to say so.
    slow = [rank for rank in ranks if not rank.has_begun and not (rank.task and rank.task.container)]
    if slow and seconds > _STARTING_SECONDS:
        why = f"it did not start within {duration(_STARTING_SECONDS)}"
        return _lost(record, why, slow[0].node_id, ranks, cluster.now)
    return record


def _after_a_failed_start(job: Job, record: Record, rank: Rank, ranks: list[Rank], cluster: Cluster) -> Record:
    task, name, now = rank.task, cluster.name_of(rank.node_id), cluster.now
    if task is None or not (task.has_failed or task.lacks_its_image):
        return _lost(record, rank.why or _why_stopped(cluster.nodes[rank.node_id], task), rank.node_id, ranks, now)
    error = brief(task.error, 500)
    if refusal := failed_tasks.refusal_in(task):
        return _lost(record, f"{name} refused it: {brief(refusal, 500)}", rank.node_id, ranks, now)
    if failed_tasks.is_the_clusters_doing(task) or _PORT_IS_TAKEN.search(error):
        return _lost(record, f"Docker gave it up on {name}: {error}", rank.node_id, ranks, now)
    if _MISSING_PATH in error:
        need = replace(record.need, excluded_nodes=(*record.need.excluded_nodes, rank.node_id))
        return replace(record, need=need).requeued(f"{name} has no {error.rpartition(': ')[2]}", now)
    note = f"it could not run on {name}: {error}"
    if task.lacks_its_image:
        # Before Docker 29.7 swarm does not say why a pull failed. With a digest, the registry had the image once.
        may_pass = ("@" in job.image or _PULL_MAY_PASS.search(error)) and not _PULL_IS_FORBIDDEN.search(error)
        if may_pass and record.failed_pulls < MOST_FAILED_PULLS:
            pause = _FIRST_PULL_PAUSE * 2**record.failed_pulls
            record = replace(record, failed_pulls=record.failed_pulls + 1, not_before=now + pause)
            record = replace(record, avoid=tuple(dict.fromkeys([*record.avoid, rank.node_id])))
            return record.requeued(f"{name} could not pull its image: {error}", now)
        note += (
            "; check the image's name, and push it to a registry. If that is private, or your login has expired "
            "while the job waited, run 'docker login' and submit it again"
        )
    return record.ended("failed", NOT_RUN, note, now)


def _lost(record: Record, why: str, node_id: str, ranks: list[Rank], now: float) -> Record:
    if not record.may_requeue and any(rank.has_begun for rank in ranks):
        return record.ended("failed", NOT_RUN, f"{why}, and it has --no-requeue", now)
    if record.losses >= MOST_LOSSES:
        note = f"{why}, and it had already gone back into the queue {MOST_LOSSES} times"
        return record.ended("failed", NOT_RUN, note, now)
    return replace(record, losses=record.losses + 1, avoid=(*record.avoid, node_id)).requeued(why, now)


def _settled(record: Record, run: Run, ranks: list[Rank], now: float) -> Record:
    """The record with what the nodes have since said of an ended run.

    It may have finished before it was stopped, or have begun unseen.
    """
    assert run.end
    is_latest = run == record.last_run
    if is_latest and record.state != "done" and _have_all_succeeded(ranks):
        record = _done(record, run, now)
    elif is_latest and not record.end and len(ranks) == 1 and ranks[0].fate == "exited":
        record = record.with_run(replace(run, end=replace(run.end, note=ranks[0].why)))
        record = record.ended("failed", ranks[0].status, ranks[0].why, now)
    elif is_latest and not record.end and not record.may_requeue and any(rank.has_begun for rank in ranks):
        record = record.ended("failed", NOT_RUN, f"{run.end.note}, and it has --no-requeue", now)
    run = next(each for each in record.runs if each.number == run.number)
    if run.end and all(rank.is_final for rank in ranks):
        sizes = {rank.node_id: rank.output_bytes or [] for rank in ranks if rank.has_begun}
        record = record.with_run(replace(run, end=replace(run.end, output_bytes=sizes)))
    return record


def awaited_nodes(job: Job, cluster: Cluster) -> list[str]:
    """The ids of the nodes that must report on its last run before it starts again, or stops being a service."""
    run = job.record.last_run
    if not run or not run.end or run.is_settled:
        return []
    open_ranks = [rank for rank in ranks_of(job, run, cluster) if not rank.is_final]
    if job.record.end:
        return [rank.node_id for rank in open_ranks if rank.fate != "away"]
    return [rank.node_id for rank in open_ranks if rank.fate not in ("away", "lost") or not job.record.may_requeue]
