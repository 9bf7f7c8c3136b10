"""One pass of the leader's over the queue: review the runs, start what fits, and put ended jobs away."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import duration, listed
from swarmhook.formats import times
from swarmhook.node.reports import Report
from swarmhook.swarm import services
from swarmhook.swarm.state import Swarm

from . import feasibility, runs, service, storage
from .capacity import capacities_of, demands_of
from .job import Job, jobs_in
from .record import CANCELLED, KEPT_SECONDS, NOT_RUN, Record
from .runs import Cluster
from .schedule import Decision, decide

if TYPE_CHECKING:
    import docker

# The queue counts as in use for this long after its last job, so that the swarm's settings do not change with each.
_IN_USE_SECONDS = 10 * times.MINUTE
# How often a terminal shows that it is still there, and how long its job outlasts it.
RENEWAL_SECONDS = times.MINUTE
_LOST_TERMINAL_SECONDS = 5 * RENEWAL_SECONDS


@dataclass
class Memory:
    """What the leader keeps from one pass to the next."""

    last_in_use: float | None = None
    next_expiry: float = 0
    last_pass: float = 0
    attending_since: float = 0  # without a break, in which no terminal could have reached a manager

    def is_in_use(self, now: float) -> bool:
        return self.last_in_use is not None and now - self.last_in_use < _IN_USE_SECONDS


def cluster_of(swarm: Swarm, reports: Mapping[str, Report], now: float) -> Cluster:
    return Cluster({node.id: node for node in swarm.nodes}, reports, now)


def decision_for(swarm: Swarm, cluster: Cluster, jobs: list[Job]) -> Decision:
    heard = {node_id: report for node_id, report in cluster.reports.items() if cluster.is_heard(node_id)}
    delays = {job.name: delay for job in jobs if job.record.runs and (delay := _delay_of(job, cluster))}
    return decide(capacities_of(swarm, heard, jobs), demands_of(swarm), jobs, delays)


def _delay_of(job: Job, cluster: Cluster) -> str:
    """Why a job that has gone back into the queue may not start yet, whatever is free."""
    if job.record.state != "waiting":
        return ""
    if job.is_stopping:
        return "its last run is still stopping"
    if nodes := runs.awaited_nodes(job, cluster):
        return f"it waits for {listed(list(map(cluster.name_of, nodes)))} to say how its last run ended"
    if cluster.now < job.record.not_before:
        return f"its image is tried again in {duration(job.record.not_before - cluster.now)}"
    return ""


def attend(
    api: "docker.APIClient", swarm: Swarm, reports: Mapping[str, Report], memory: Memory, now: float
) -> tuple[list[str], list[Problem]]:
    """Returns what it changed, and what went wrong. One job's trouble holds up no other."""
    jobs, problems = jobs_in(swarm)
    cluster = cluster_of(swarm, reports, now)
    if any(not job.record.end for job in jobs):
        memory.last_in_use = now
    if now - memory.last_pass > RENEWAL_SECONDS:
        memory.attending_since = now
    memory.last_pass = now
    changes: list[str] = []
    changed = set()
    for job, record in _changes(swarm, cluster, jobs, memory):
        assert job.service
        changed.add(job.name)
        try:
            if not services.update(api, job.service, service.with_record(job, record, cluster)):
                return changes, problems  # someone else has been at work, which wakes us again
        except SwarmhookError as error:
            problems.append(error.problem)
        else:
            if record.state != job.record.state:
                changes.append(f"the job {job.name} is {record.state}" + (f": {record.note}" if record.note else ""))
    for job in (job for job in jobs if job.record.end and job.name not in changed):
        try:
            if now - job.ended > KEPT_SECONDS or not (job.is_stopping or runs.awaited_nodes(job, cluster)):
                storage.archive(api, job)
        except SwarmhookError as error:
            problems.append(error.problem)
    if now >= memory.next_expiry:
        memory.next_expiry = now + times.HOUR
        changes += _remove_expired(api, now)
    return changes, problems


def _remove_expired(api: "docker.APIClient", now: float) -> Iterator[str]:
    for job in storage.archived(api, [])[0]:
        if now - job.ended > KEPT_SECONDS:
            storage.remove(api, job)
            yield f"removed the job {job.name}, which ended long ago"


def _changes(swarm: Swarm, cluster: Cluster, jobs: list[Job], memory: Memory) -> Iterator[tuple[Job, Record]]:
    """At most one for each job. One that has just gone back into the queue must have its place before any starts."""
    reviewed = {job.name: _reviewed(job, swarm, cluster, memory) for job in jobs}
    changed = [
        job
        for job in jobs
        if reviewed[job.name] is not job.record or (job.service and service.must_be_stopped(job.service, job.record))
    ]
    yield from ((job, reviewed[job.name]) for job in changed)
    if not jobs or any(reviewed[job.name].state == "waiting" for job in changed):
        return
    names = {job.name for job in changed}
    as_reviewed = [replace(job, record=reviewed[job.name]) if job.name in names else job for job in jobs]
    decision = decision_for(swarm, cluster, as_reviewed)
    unchanged = {job.name: job for job in jobs if job.name not in names}
    ports = {run.port for job in jobs if (run := job.record.last_run) and not run.is_settled}
    for name, place in decision.admitted.items():
        record = service.admitted(unchanged[name].record, place, ports, cluster.now)
        ports.add(record.runs[-1].port)
        yield unchanged[name], record
    for name, for_whom in decision.stopped.items():
        if name in unchanged:
            yield unchanged[name], unchanged[name].record.requeued(f"it was stopped for {for_whom}", cluster.now)
    for name, passed in decision.passed.items():
        yield unchanged[name], replace(unchanged[name].record, passed=passed)


def _reviewed(job: Job, swarm: Swarm, cluster: Cluster, memory: Memory) -> Record:
    """The same object if nothing is to change."""
    record = runs.review(job, cluster) if job.record.runs else job.record
    if record.state == "waiting" and record.need.excluded_nodes:
        capacities = capacities_of(swarm, cluster.reports, [job])
        if feasibility.why_never(record.need, capacities):
            note = "no node that could run it has every path that it mounts; create the folder first"
            record = record.ended("failed", NOT_RUN, f"{record.note}, and {note}", cluster.now)
    if record.has_terminal and record.state in ("waiting", "running") and record.state == job.record.state:
        renewed = times.parse_date(str(job.service and job.service.raw.get("UpdatedAt"))) or 0
        if cluster.now - max(renewed, memory.attending_since) > _LOST_TERMINAL_SECONDS:
            record = record.ended("cancelled", CANCELLED, "its terminal was lost", cluster.now)
    return job.record if record == job.record else record


def count_by_state(swarm: Swarm) -> dict[str, int]:
    """Of those that have not ended. One that is starting counts as running."""
    records = [job.record for job in jobs_in(swarm)[0] if not job.record.end]
    running = sum(bool(record.active_run) for record in records)
    return {"waiting": len(records) - running, "running": running}
