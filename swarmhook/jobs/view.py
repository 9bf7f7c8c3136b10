"""The queue as a user's command sees it, with the reason why each job waits."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from swarmhook.base.errors import Problem
from swarmhook.base.words import duration, listed
from swarmhook.swarm import relay, state
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.state import Node, Swarm

from . import feasibility, queue, runs
from .capacity import NodeCapacity, capacities_of
from .job import Job, jobs_in
from .record import Need
from .runs import Cluster
from .schedule import IN_USE

if TYPE_CHECKING:
    import docker

_TOO_OLD = Problem("it has a release that does not keep jobs' output", "upgrade swarmhook there")


@dataclass(frozen=True)
class Occupant:
    name: str
    owner: str  # of a job
    node: str
    since: int
    until: float | None  # when its time limit ends, if it has one


@dataclass
class View:
    swarm: Swarm
    readings: list[Reading]
    jobs: list[Job]  # those that are services
    problems: list[Problem]

    @cached_property
    def cluster(self) -> Cluster:
        return queue.cluster_of(self.swarm, relay.fresh_reports(self.readings), time.time())

    @cached_property
    def capacities(self) -> list[NodeCapacity]:
        return capacities_of(self.swarm, self.cluster.reports, self.jobs)

    @cached_property
    def standstill(self) -> Problem | None:
        """Why no job starts at all. A leader that is drained has no relay, so there only its existence tells."""
        leader = next((node for node in self.swarm.nodes if node.is_leader), None)
        if not leader or (leader.closed_as and relay.find(self.swarm)):
            return None
        if leader.id not in self.cluster.reports:
            message = f"no job starts or is stopped while no monitor reports from the leading manager, {leader.name}"
            return Problem(message, "run 'sudo swarmhook configure --monitor' on every manager")
        if not self.cluster.is_heard(leader.id):
            return Problem(f"the leading manager, {leader.name}, has an earlier release", "upgrade swarmhook there")
        return None

    @cached_property
    def reasons(self) -> dict[str, str]:
        """Why each waiting job waits, in the order of the queue."""
        decision = queue.decision_for(self.swarm, self.cluster, self.jobs)
        if self.standstill:
            return dict.fromkeys(decision.order, self.standstill.message)
        needs = {job.name: job.record.need for job in self.jobs}
        lasting = {need: self._lasting_obstacle(need) for need in {needs[name] for name in decision.without_options}}
        reasons = {name: decision.reasons.get(name, "it is about to start") for name in decision.order}
        in_use = {need: self._why_in_use(need) for need in {needs[name] for name in reasons if reasons[name] == IN_USE}}
        reasons.update({name: in_use[needs[name]] for name in reasons if reasons[name] == IN_USE})
        return {**reasons, **{name: why for name in decision.without_options if (why := lasting[needs[name]])}}

    @cached_property
    def places(self) -> dict[str, int]:
        """In the queue, from 1."""
        return {name: place for place, name in enumerate(self.reasons, 1)}

    def occupants(self, need: Need) -> list[Occupant]:
        """Who is on the cards that could meet this need. Those whose time limits end soonest come first."""
        jobs = {task.id: job for job in self.jobs for task in job.tasks}
        found = {}
        for capacity in self.capacities:
            kinds = {option.kind for option in feasibility.fitting_options(need, capacity)}
            report = self.cluster.reports.get(capacity.node.id)
            for card in (card for card in report.cards if kinds.intersection(card.kinds)) if report else ():
                for holder in card.holders:
                    job = jobs.get(holder.task)
                    name, until = (job.name, job.record.deadline) if job else (holder.short_name, None)
                    found[holder.container] = Occupant(name, holder.owner, capacity.node.name, holder.since, until)
        return sorted(found.values(), key=lambda each: (each.until is None, each.until, each.name))

    def _why_in_use(self, need: Need) -> str:
        occupants = self.occupants(need)
        if not occupants:
            return IN_USE
        why = f"{IN_USE} by {listed(list(dict.fromkeys(each.name for each in occupants)), 3)}"
        if until := occupants[0].until:
            why += f", and the time limit of {occupants[0].name} ends in {duration(max(until - self.cluster.now, 0))}"
        return why

    def _lasting_obstacle(self, need: Need) -> str:
        """Why a job waits that no other job's end would help, or nothing."""
        if never := feasibility.why_never(need, self.capacities):
            return f"it can never start as the cluster is now, because {never}"
        suitable = [each.node.id for each in self.capacities if feasibility.fitting_options(need, each)]
        return next(filter(None, map(self._silence_of, suitable)), "")

    def _silence_of(self, node_id: str) -> str:
        if self.cluster.is_heard(node_id):
            return ""
        problem = next((each.problem for each in self.readings if each.node.id == node_id), None) or _TOO_OLD
        return f"{self.cluster.name_of(node_id)} is not heard, because {problem}"

    def doubt_about(self, job: Job) -> str:
        """Why a job that counts as running may not be, or nothing."""
        if not (run := job.record.active_run):
            return ""
        for rank in runs.ranks_of(job, run, self.cluster):
            node = self.cluster.nodes.get(rank.node_id)
            if node and node.state != "ready":
                return f"swarm has lost touch with {node.name}"
            if rank.task and rank.task.has_ended and (silence := self._silence_of(rank.node_id)):
                return f"only its node can say how it ended, and {silence}"
        return ""


def addresses_of(job: Job, nodes: list[Node]) -> list[str]:
    hosts = {node.id: f"[{node.address}]" if ":" in node.address else node.address for node in nodes}
    return [f"http://{hosts[node_id]}:{port}" for node_id, port in job.open_ports if node_id in hosts]


def of_the_queue(api: "docker.APIClient") -> View:
    swarm = state.fetch(api)
    return View(swarm, relay.read(api, swarm), *jobs_in(swarm))


def of_the_nodes(api: "docker.APIClient") -> View:
    """A view without the jobs, so that a submission takes no longer behind a long queue."""
    swarm = state.fetch_own(api)
    return View(swarm, relay.read(api, swarm), [], [])
