"""The queue in the swarm: one pass of the leader's, and what a user can do to a job.

Each change names the version of the service that it was made from. So of two monitors, or a monitor and a user, that
act on one job at once, only the first succeeds, and the other looks again.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import counted, listed, quoted
from swarmhook.formats.text import nearest
from swarmhook.node.reports import Report
from swarmhook.swarm import relay, services, state
from swarmhook.swarm.state import Json, Swarm

from . import runs, service
from .decide import Decision, decide
from .record import KEPT_SECONDS, Job, Need, Record, jobs_in
from .rooms import Room, demands_of, rooms_of, wants_of, ways

if TYPE_CHECKING:
    import docker

_MOST_TRIES = 20


def decision_for(swarm: Swarm, reports: dict[str, Report], jobs: list[Job]) -> Decision:
    return decide(rooms_of(swarm, reports, jobs), demands_of(swarm, reports), jobs)


def attend(api: "docker.APIClient", swarm: Swarm, reports: dict[str, Report]) -> tuple[list[str], list[Problem]]:
    """Returns what it changed, and what went wrong. One job's trouble holds up no other."""
    jobs, problems = jobs_in(swarm)
    changes = []
    now = time.time()
    for job, record in _changes(swarm, reports, jobs, now):
        try:
            if job.record.is_active and record.state == "waiting" and _states(find(api, job.name)) != _states(job):
                break  # it may have started or finished since we looked, and must not then run again
            if not services.update(api, job.service, service.with_record(job, record, swarm.nodes)):
                break  # someone else has been at work, which wakes us again
        except SwarmhookError as error:
            problems.append(error.problem)
        else:
            if record.state != job.record.state:
                changes.append(f"the job {job.name} is {record.state}" + (f": {record.note}" if record.note else ""))
    for job in jobs:
        if job.record.has_ended and now - job.changed > KEPT_SECONDS and services.remove(api, job.service.id):
            changes.append(f"removed the job {job.name}, which ended long ago")
    return changes, problems


def _states(job: Job) -> dict[str, str]:
    return {task.id: task.state for task in job.ranks}


def _changes(swarm: Swarm, reports: dict[str, Report], jobs: list[Job], now: float) -> Iterator[tuple[Job, Record]]:
    """At most one for each job. One that has just gone back into the queue must have its place before any starts."""
    nodes = {node.id: node for node in swarm.nodes}
    reviewed = {job.name: runs.review(job, nodes, reports, now) for job in jobs}
    changed = [job for job in jobs if reviewed[job.name] != job.record or service.must_be_stopped(job, job.record)]
    yield from ((job, reviewed[job.name]) for job in changed)
    if not jobs or any(reviewed[job.name].state == "waiting" for job in changed):
        return

    decision = decision_for(swarm, reports, [replace(job, record=reviewed[job.name]) for job in jobs])
    names = {job.name for job in changed}
    unchanged = {job.name: job for job in jobs if job.name not in names}
    ports = {job.record.port for job in jobs if job.record.is_active or job.is_stopping}
    for name, place in decision.admitted.items():
        record = service.admitted(unchanged[name].record, place, ports, now)
        ports.add(record.port)
        yield unchanged[name], record
    for name, for_whom in decision.stopped.items():
        if name in unchanged:
            yield unchanged[name], runs.requeued(unchanged[name].record, f"it was stopped for {for_whom}")
    for name, passed in decision.passed.items():
        yield unchanged[name], replace(unchanged[name].record, passed=passed)


@dataclass
class View:
    """The queue as a user's command sees it."""

    swarm: Swarm
    reports: dict[str, Report]
    jobs: list[Job]
    problems: list[Problem]
    standstill: Problem | None  # why no job starts at all

    def reasons(self) -> dict[str, str]:
        """Why each waiting job waits, in the order of the queue."""
        decision = decision_for(self.swarm, self.reports, self.jobs)
        if self.standstill:
            return dict.fromkeys(decision.order, self.standstill.message)
        return {name: decision.reasons.get(name, "it is about to start") for name in decision.order}

    def absence(self, job: Job) -> str:
        """Why a job that counts as running may not be, or nothing."""
        planned = job.record.place.nodes if job.record.is_active and job.record.place else ()
        away = [node.name for node in self.swarm.nodes if node.id in planned and node.state != "ready"]
        return f"swarm has lost touch with {listed(away)}" if away else ""


def view(api: "docker.APIClient") -> View:
    swarm = state.fetch(api)
    reports = relay.fresh_reports(relay.read(api, swarm))
    return View(swarm, reports, *jobs_in(swarm), _standstill(swarm, reports))


def _standstill(swarm: Swarm, reports: dict[str, Report]) -> Problem | None:
    """A leader that is drained has no relay, so there only the relay's existence tells of a monitor."""
    leader = next((node for node in swarm.nodes if node.is_leader), None)
    if not leader or (leader.closed_as and relay.find(swarm)):
        return None
    if leader.id not in reports:
        message = f"no job starts or is stopped while no monitor reports from the leading manager, {leader.name}"
        return Problem(message, "run 'sudo swarmhook configure --monitor' on every manager")
    if reports[leader.id].endings is None:
        return Problem(f"the leading manager, {leader.name}, has a release without jobs", "upgrade swarmhook there")
    return None


def _why_never(need: Need, rooms: list[Room]) -> Problem | None:
    """Why the job could not run even on an empty cluster. A node that does not report may have any card."""
    nodes_by_way: Counter[tuple[str, int]] = Counter()
    for room in rooms:
        fitting = [way for way in ways(need, room) if room.fit(wants_of(need, way.kind, way.units), room.size)]
        nodes_by_way.update((way.kind, way.units) for way in fitting)
    most = max(nodes_by_way.values(), default=0)
    if most >= need.nodes:
        return None
    offered = sorted({kind for room in rooms for kind in room.node.offers})
    for kind in (*need.kinds, *(kind for kind, _ in need.others if kind not in state.MEASURES)):
        if kind not in offered:
            close = nearest(kind, offered)
            return Problem(f"no node has the kind {quoted(kind)}", f"did you mean {close}?" if close else _have(rooms))
    limits = ["its constraints"] if need.constraints else []
    limits += [f"the {state.MEASURES[key]} that it asks for" for key in state.MEASURES if key in dict(need.others)]
    besides = f", with {listed(limits)}" if limits else ""
    can = f"only {counted(most, 'node')} could" if most else "no node could ever"
    return Problem(f"{can} give it {replace(need, nodes=1)}{besides}", _have(rooms))


def _have(rooms: list[Room]) -> str:
    most: dict[str, int] = {}
    for room in rooms:
        for name in room.node.gpu_kinds:
            kind = room.kinds[name]
            size = f" ({kind.slot_mib or kind.card_mib:,} MiB)" if kind.slot_mib or kind.card_mib else ""
            what = f"{'slots of ' if kind.unit == 'slot' else ''}{name}{size}"
            most[what] = max(most.get(what, 0), *(room.size[name, index] for index in range(kind.bins)))
    if not most:
        return "no node advertises a GPU, so run 'sudo swarmhook configure --restart' on those that have one"
    return f"one task can have at most {listed([f'{number} {what}' for what, number in sorted(most.items())], 12)}"


def refuse_if_hopeless(need: Need, seen: View) -> None:
    if problem := _why_never(need, rooms_of(seen.swarm, seen.reports, [])):
        raise SwarmhookError(f"the job was not submitted, because {problem.message}", problem.fix)


def submit(api: "docker.APIClient", name: str, record: Record, template: Json, login: bytes | None) -> None:
    if not services.create(api, service.new(name, record, template), login):
        fix = f"choose another --name, or remove an old job with 'swarmhook job rm {name}'"
        raise SwarmhookError(f"a job or service named {quoted(name)} exists already", fix)


def find(api: "docker.APIClient", name: str) -> Job:
    """It asks only about this job, since many users may be waiting for theirs."""
    import docker

    try:
        raw = api.inspect_service(name)  # type: ignore[no-untyped-call]
        tasks = api.tasks({"service": raw["ID"]})  # type: ignore[no-untyped-call]
    except docker.errors.NotFound:
        raise NoSuchJob(f"there is no job {quoted(name)}", "'swarmhook job ls' lists them") from None
    nodes = api.nodes({"id": sorted({task.get("NodeID") or "none" for task in tasks})}) if tasks else []
    jobs, problems = jobs_in(state.build(nodes, [raw], tasks))
    if not jobs:
        problem = (
            problems[0] if problems else Problem(f"{quoted(name)} is a service, not a job", "use 'docker service'")
        )
        raise NoSuchJob(problem.message, problem.fix)
    return jobs[0]


class NoSuchJob(SwarmhookError):
    pass


def cancel(api: "docker.APIClient", name: str) -> bool:
    """False if it had ended already. It needs no monitor."""
    for _ in range(_MOST_TRIES):
        job = find(api, name)
        if job.record.has_ended:
            return False
        if services.update(api, job.service, service.with_record(job, runs.cancelled(job.record), [])):
            return True
    raise SwarmhookError(f"the job {name} kept changing, and was not cancelled", "try again")


def remove(api: "docker.APIClient", name: str) -> None:
    job = find(api, name)
    if not job.record.has_ended:
        raise SwarmhookError(f"the job {name} is {job.record.state}", f"first run 'swarmhook job cancel {name}'")
    services.remove(api, job.service.id)


def count_by_state(swarm: Swarm) -> dict[str, int]:
    """Of those that have not ended. One that is starting counts as running."""
    jobs = [job.record for job in jobs_in(swarm)[0] if not job.record.has_ended]
    running = sum(record.is_active for record in jobs)
    return {"waiting": len(jobs) - running, "running": running}
