"""Which jobs start now, and where. Pure.

Waiting services are served first. Then each job, in order, starts where it fits most tightly, or else has low jobs
stopped for it, or else is blocked. Later jobs may pass a blocked one a few times, and then a node is kept for it.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args

from swarmhook.base.words import listed

from .capacity import Allocation, Demand, NodeCapacity, Option, Units, Wants, options, plus, wants_of
from .job import Job
from .record import Need, Place, Priority

MOST_PASSES = 8
IN_USE = "the cards that it needs are in use"

NodesByOption = dict[Option, list[NodeCapacity]]


@dataclass
class Decision:
    order: list[str] = field(default_factory=list)  # the names of all that were waiting
    # The rest is by a job's name.
    admitted: dict[str, Place] = field(default_factory=dict)
    stopped: dict[str, str] = field(default_factory=dict)  # for whom
    passed: dict[str, int] = field(default_factory=dict)  # the new count, where it has risen
    reasons: dict[str, str] = field(default_factory=dict)  # why it goes on waiting
    without_options: list[str] = field(default_factory=list)  # those that would not fit if every other job ended


def decide(
    capacities: list[NodeCapacity], demands: list[Demand], jobs: list[Job], delays: Mapping[str, str]
) -> Decision:
    """`jobs` has the oldest first. By a job's name, `delays` says why it may not start yet, whatever is free."""
    plan = _Plan(capacities)
    for demand in demands:
        plan.serve(demand)
    held: Counter[str] = Counter()
    for job in jobs:
        if run := job.record.active_run:
            held[job.record.owner] += _cards_in(run.place, job.record.need)
    for job in _in_order([job for job in jobs if job.record.state == "waiting"], held):
        plan.decision.order.append(job.name)
        if job.name in delays and not job.is_stopping:
            plan.decision.reasons[job.name] = delays[job.name]  # that can last, so it keeps no card from others
        elif plan.consider(job):
            held[job.record.owner] += _cards_in(plan.decision.admitted[job.name], job.record.need)
    return plan.decision


def _cards_in(place: Place, need: Need) -> int:
    """A share of one card's memory counts as one card, however many slots it has."""
    return (1 if need.gpu_mib and need.gpus == 1 else place.units) * len(place.nodes)


def _in_order(waiting: list[Job], held: Counter[str]) -> Iterator[Job]:
    """By priority, then by the GPUs that the owner holds at that moment, and then by age."""
    for priority in get_args(Priority):
        queues: dict[str, deque[tuple[int, Job]]] = {}
        for age, job in enumerate(waiting):
            if job.record.priority == priority:
                queues.setdefault(job.record.owner, deque()).append((age, job))
        heads = sorted((held[owner], queue[0][0], owner) for owner, queue in queues.items())
        while heads:
            owner = heapq.heappop(heads)[2]
            yield queues[owner].popleft()[1]
            if queues[owner]:
                heapq.heappush(heads, (held[owner], queues[owner][0][0], owner))


def _can_be_stopped(job: Job) -> bool:
    return job.record.priority == "low" and job.record.active_run is not None


def _free_without_jobs(capacity: NodeCapacity) -> Units:
    """What would be free if every job ended. A service may keep its cards for ever."""
    return plus(capacity.free, (each.units for each in capacity.allocations if each.job or each.is_leaving))


class _Plan:
    """One decision in the making. Free units only fall meanwhile, so what did not fit once is not tried again."""

    def __init__(self, capacities: list[NodeCapacity]) -> None:
        self.decision = Decision()
        self._capacities = capacities
        self._free = {capacity.id: capacity.free for capacity in capacities}
        self._free_without_jobs = {capacity.id: _free_without_jobs(capacity) for capacity in capacities}
        self._kept: dict[tuple[str, str], str] = {}  # for whom, by node and kind
        self._blocked: list[Job] = []  # those that may still be passed
        self._options: dict[Need, NodesByOption] = {}
        self._fitting: dict[Need, NodesByOption] = {}
        self._cards: dict[Need, set[tuple[str, str]]] = {}  # the nodes and kinds among its choices
        self._without_room: set[tuple[Need, bool]] = set()  # each with whether it may stop low jobs
        self._without_nodes: set[Need] = set()
        self._reasons: dict[Need, str] = {}

    def serve(self, demand: Demand) -> None:
        """Sets units aside for a service's waiting tasks, which swarm then places itself."""
        capacities, more_tasks = self._capacities, Counter(demand.nodes)
        for _ in range(demand.tasks):
            capacities = [each for each in capacities if more_tasks[each.id] > 0]
            capacities = [each for each in capacities if each.fit(demand.wants, self._free_without_jobs[each.id])]
            ready = next((each for each in capacities if each.fit(demand.wants, self._free[each.id])), None)
            to_stop = [] if ready else self._jobs_to_stop(capacities, demand.wants, may_stop=True)
            if not ready and not to_stop:
                self._keep(capacities, demand.wants, f"the service {demand.service}")
                return
            capacity, stopping = (ready, []) if ready else to_stop[0]
            self._stop(stopping, f"the service {demand.service}")
            taken = self._take(capacity, demand.wants)
            more_tasks[capacity.id] -= 1
            self._free_without_jobs[capacity.id] = plus(self._free_without_jobs[capacity.id], [taken], -1)

    def consider(self, job: Job) -> bool:
        """Whether it starts."""
        if not job.is_stopping and self._admit(job):
            return True
        if not self._free_units_for(job):
            self.decision.reasons[job.name] = self._reason(job.record.need)
            if not self._cards[job.record.need]:
                self.decision.without_options.append(job.name)
            if job.record.passed < MOST_PASSES:
                self._blocked.append(job)
            else:
                self._keep_nodes_for(job)
        if job.is_stopping:
            self.decision.reasons[job.name] = "its last run is still stopping"
        return False

    def _options_for(self, need: Need) -> NodesByOption:
        if need not in self._options:
            found: NodesByOption = {}
            for capacity in self._capacities:
                for option in options(need, capacity):
                    if capacity.fit(wants_of(need, option.kind, option.units), self._free_without_jobs[capacity.id]):
                        found.setdefault(option, []).append(capacity)
            self._options[need] = {
                option: found[option] for option in sorted(found) if len(found[option]) >= need.nodes
            }
            self._fitting[need] = dict(self._options[need])
            self._cards[need] = {
                (capacity.id, option.kind) for option in self._options[need] for capacity in found[option]
            }
        return self._options[need]

    def _not_kept(self, capacities: list[NodeCapacity], wants: Wants) -> list[NodeCapacity]:
        if not self._kept:
            return capacities
        return [each for each in capacities if not any((each.id, kind) in self._kept for kind in wants)]

    def _admit(self, job: Job) -> bool:
        need = job.record.need
        candidates = []
        for option in self._options_for(need):
            wants = wants_of(need, option.kind, option.units)
            capacities = self._not_kept(self._fitting[need][option], wants)
            capacities = [each for each in capacities if each.fit(wants, self._free[each.id])]
            self._fitting[need][option] = capacities
            if len(capacities) < need.nodes:
                continue
            # The fullest nodes are preferred, so that whole ones stay free.
            tightness = {
                capacity.id: (capacity.id in job.record.avoid, self._units_left(capacity, option))
                for capacity in capacities
            }
            best = heapq.nsmallest(need.nodes, capacities, key=lambda capacity: tightness[capacity.id])
            is_avoided, left = tightness[best[-1].id]
            card_mib = best[0].kinds[option.kind].card_mib  # the smallest that serves leaves the large ones free
            candidates.append(((is_avoided, option.preference, card_mib, left), option, best))
        if not candidates:
            return False
        _, option, best = min(candidates, key=lambda candidate: candidate[:2])
        for capacity in best:
            self._take(capacity, wants_of(need, option.kind, option.units))
        self.decision.admitted[job.name] = Place(option.kind, option.units, tuple(capacity.id for capacity in best))
        self._count_a_pass({(capacity.id, option.kind) for capacity in best})
        return True

    def _units_left(self, capacity: NodeCapacity, option: Option) -> int:
        free = self._free[capacity.id]
        return sum(free.get(each, 0) for each in capacity.bins_of(option.kind)) - option.units

    def _take(self, capacity: NodeCapacity, wants: Wants) -> Units:
        """Taking units that are not free yet makes the count negative, so that nobody else is promised them."""
        free = self._free[capacity.id]
        taken = capacity.fit(wants, free) or capacity.fit(wants, self._free_once_stopped(capacity)) or {}
        self._free[capacity.id] = plus(free, [taken], -1)
        return taken

    def _count_a_pass(self, cards: set[tuple[str, str]]) -> None:
        still_blocked = []
        for job in self._blocked:
            passed = self.decision.passed.get(job.name, job.record.passed)
            if not cards.isdisjoint(self._cards[job.record.need]):
                passed = self.decision.passed[job.name] = passed + 1
            if passed < MOST_PASSES:
                still_blocked.append(job)
            else:
                self._keep_nodes_for(job)
        self._blocked = still_blocked

    def _keep_nodes_for(self, job: Job) -> None:
        """Keeps the nodes that lack the fewest units. Nothing starts on them, so each pass chooses the same ones."""
        need = job.record.need
        if need in self._without_nodes:
            return
        candidates = []
        for option, capacities in self._options_for(need).items():
            capacities = self._not_kept(capacities, wants_of(need, option.kind, option.units))
            nearest = sorted(capacities, key=lambda capacity: -self._units_left(capacity, option))[: need.nodes]
            if nearest:
                missing = sum(max(-self._units_left(capacity, option), 0) for capacity in nearest)
                candidates.append(((-len(nearest), missing), option, nearest))
        if not candidates:
            self._without_nodes.add(need)
            return
        _, option, nearest = min(candidates, key=lambda candidate: candidate[:2])
        self._keep(nearest, wants_of(need, option.kind, option.units), f"the job {job.name}")
        names = listed([capacity.node.name for capacity in nearest])
        self.decision.reasons[job.name] = f"no other job may start on the {option.kind} of {names} until it has"

    def _keep(self, capacities: list[NodeCapacity], wants: Wants, for_whom: str) -> None:
        for capacity in capacities:
            for kind in wants:
                self._kept.setdefault((capacity.id, kind), for_whom)
        self._reasons.clear()

    def _free_units_for(self, job: Job) -> bool:
        """Whether it has room once the tasks that are stopping, and any low jobs that it may stop, have ended."""
        need, may_stop = job.record.need, job.record.priority != "low"
        if (need, may_stop) in self._without_room:
            return False
        for option, capacities in self._options_for(need).items():
            wants = wants_of(need, option.kind, option.units)
            to_stop = self._jobs_to_stop(self._not_kept(capacities, wants), wants, may_stop=may_stop)[: need.nodes]
            if len(to_stop) == need.nodes:
                for capacity, stopping in to_stop:
                    self._stop(stopping, f"the job {job.name}")
                    self._take(capacity, wants)
                names = listed([capacity.node.name for capacity, _ in to_stop])
                self.decision.reasons[job.name] = f"it starts on {names} once the tasks that are stopping have ended"
                return True
        self._without_room.add((need, may_stop))
        return False

    def _is_leaving(self, allocation: Allocation) -> bool:
        return allocation.is_leaving or (allocation.job is not None and allocation.job.name in self.decision.stopped)

    def _free_once_stopped(self, capacity: NodeCapacity) -> Units:
        return plus(self._free[capacity.id], (each.units for each in capacity.allocations if self._is_leaving(each)))

    def _jobs_to_stop(
        self, capacities: list[NodeCapacity], wants: Wants, *, may_stop: bool
    ) -> list[tuple[NodeCapacity, list[Job]]]:
        """The nodes on which it would fit, each with the low jobs to stop. The one that loses least work is first."""
        found = []
        for capacity in capacities:
            soon = self._free_once_stopped(capacity)
            low = [
                (allocation.job, allocation.units)
                for allocation in capacity.allocations
                if may_stop and allocation.job and _can_be_stopped(allocation.job) and not self._is_leaving(allocation)
            ]
            if not capacity.fit(wants, plus(soon, (units for _, units in low))):
                continue
            # Each is spared if the others are enough. Those that have run longest have the most to lose.
            for spared in sorted(low, key=lambda each: each[0].record.runs[-1].admitted):
                others = [each for each in low if each is not spared]
                if capacity.fit(wants, plus(soon, (units for _, units in others))):
                    low = others
            found.append((capacity, [job for job, _ in low]))
        return sorted(found, key=lambda each: (len(each[1]), -sum(job.record.runs[-1].admitted for job in each[1])))

    def _stop(self, jobs: list[Job], for_whom: str) -> None:
        for job in jobs:
            self.decision.stopped.setdefault(job.name, for_whom)

    def _reason(self, need: Need) -> str:
        if need not in self._reasons:
            keepers = [self._kept.get(cards) for cards in sorted(self._cards[need])]
            if not keepers:
                reason = "the cards that could run it are held by services, out of service, or on a node that is away"
            elif all(keepers):
                reason = f"{keepers[0]} comes first on the cards that it needs"
            elif need.ports:
                reason = f"the cards that it needs, or the port {listed(list(need.ports))} beside them, are in use"
            else:
                reason = IN_USE
            self._reasons[need] = reason
        return self._reasons[need]
