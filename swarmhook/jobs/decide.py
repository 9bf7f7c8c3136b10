"""Which jobs start now, and where. Pure.

Waiting services are served first. Then each job, in order, starts where it fits most tightly, or else has low jobs
stopped for it, or else is blocked. Later jobs may pass a blocked one a few times, and then a node is kept for it.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from swarmhook.base.words import listed

from .record import Job, Need, Place, Priority
from .rooms import Demand, Hold, Room, Units, Wants, Way, plus, wants_of, ways

MOST_PASSES = 8

Choices = dict[Way, list[Room]]


@dataclass
class Decision:
    order: list[str] = field(default_factory=list)  # the names of all that were waiting
    # The rest is by a job's name.
    admitted: dict[str, Place] = field(default_factory=dict)
    stopped: dict[str, str] = field(default_factory=dict)  # for whom
    passed: dict[str, int] = field(default_factory=dict)  # the new count, where it has risen
    reasons: dict[str, str] = field(default_factory=dict)  # why it goes on waiting


def decide(rooms: list[Room], demands: list[Demand], jobs: list[Job]) -> Decision:
    """`jobs` has the oldest first."""
    plan = _Plan(rooms)
    for demand in demands:
        plan.serve(demand)
    held: Counter[str] = Counter()
    for job in jobs:
        if job.record.is_active:
            held[job.record.owner] += job.record.need.gpus * job.record.need.nodes
    for job in _in_order([job for job in jobs if job.record.state == "waiting"], held):
        plan.decision.order.append(job.name)
        if plan.consider(job):
            held[job.record.owner] += job.record.need.gpus * job.record.need.nodes
    return plan.decision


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


class _Plan:
    """Free units only ever fall while it is made, so what did not fit once is not tried again."""

    def __init__(self, rooms: list[Room]) -> None:
        self.decision = Decision()
        self._rooms = rooms
        self._free = {room.node.id: room.free for room in rooms}
        # What would be free if every job ended. A service's cards may never be.
        self._in_reach = {
            room.node.id: plus(room.free, (hold.units for hold in room.holds if hold.job or hold.is_leaving))
            for room in rooms
        }
        self._kept: dict[tuple[str, str], str] = {}  # for whom, by node and kind
        self._blocked: list[Job] = []  # those that may still be passed
        self._choices: dict[Need, Choices] = {}
        self._fitting: dict[Need, Choices] = {}
        self._cards: dict[Need, set[tuple[str, str]]] = {}  # the nodes and kinds among its choices
        self._without_room: set[tuple[Need, bool]] = set()
        self._without_nodes: set[Need] = set()
        self._reasons: dict[Need, str] = {}

    def serve(self, demand: Demand) -> None:
        """Swarm places the task itself. We only leave it the room."""
        rooms = [room for room in self._rooms if demand.nodes >= {room.node.id}]
        for _ in range(demand.tasks):
            rooms = [room for room in rooms if room.fit(demand.wants, self._in_reach[room.node.id])]
            ready = next((room for room in rooms if room.fit(demand.wants, self._free[room.node.id])), None)
            clearings = [] if ready else self._clearings(rooms, demand.wants, may_stop=True)
            if not ready and not clearings:
                self._keep(rooms, demand.wants, f"the service {demand.service}")
                return
            room, stopping = (ready, []) if ready else clearings[0]
            self._stop(stopping, f"the service {demand.service}")
            taken = self._take(room, demand.wants)
            self._in_reach[room.node.id] = plus(self._in_reach[room.node.id], [taken], -1)

    def consider(self, job: Job) -> bool:
        """Whether it starts."""
        if not job.is_stopping and self._admit(job):
            return True
        if not self._make_room(job):
            self.decision.reasons[job.name] = self._reason(job.record.need)
            if job.record.passed < MOST_PASSES:
                self._blocked.append(job)
            else:
                self._keep_nodes_for(job)
        if job.is_stopping:
            self.decision.reasons[job.name] = "its last run is still stopping"
        return False

    def _choices_for(self, need: Need) -> Choices:
        if need not in self._choices:
            found: Choices = {}
            for room in self._rooms:
                for way in ways(need, room):
                    if room.fit(wants_of(need, way.kind, way.units), self._in_reach[room.node.id]):
                        found.setdefault(way, []).append(room)
            self._choices[need] = {way: found[way] for way in sorted(found) if len(found[way]) >= need.nodes}
            self._fitting[need] = dict(self._choices[need])
            self._cards[need] = {(room.node.id, way.kind) for way in self._choices[need] for room in found[way]}
        return self._choices[need]

    def _open(self, rooms: list[Room], wants: Wants) -> list[Room]:
        if not self._kept:
            return rooms
        return [room for room in rooms if not any((room.node.id, kind) in self._kept for kind in wants)]

    def _admit(self, job: Job) -> bool:
        need = job.record.need
        candidates = []
        for way in self._choices_for(need):
            wants = wants_of(need, way.kind, way.units)
            rooms = [
                room
                for room in self._open(self._fitting[need][way], wants)
                if room.fit(wants, self._free[room.node.id])
            ]
            self._fitting[need][way] = rooms
            if len(rooms) < need.nodes:
                continue
            # The fullest nodes, so that whole ones stay free.
            tightness = {room.node.id: (room.node.id in job.record.avoid, self._left(room, way)) for room in rooms}
            best = heapq.nsmallest(need.nodes, rooms, key=lambda room: tightness[room.node.id])
            is_avoided, left = tightness[best[-1].node.id]
            candidates.append(((is_avoided, way.preference, left, best[0].kinds[way.kind].card_mib), way, best))
        if not candidates:
            return False
        _, way, best = min(candidates, key=lambda candidate: candidate[:2])
        for room in best:
            self._take(room, wants_of(need, way.kind, way.units))
        self.decision.admitted[job.name] = Place(way.kind, way.units, tuple(room.node.id for room in best))
        self._count_a_pass({(room.node.id, way.kind) for room in best})
        return True

    def _left(self, room: Room, way: Way) -> int:
        free = self._free[room.node.id]
        return sum(free.get((way.kind, index), 0) for index in range(room.kinds[way.kind].bins)) - way.units

    def _take(self, room: Room, wants: Wants) -> Units:
        """Units that are only about to be free leave a debt, so that nobody else is promised them."""
        free = self._free[room.node.id]
        taken = room.fit(wants, free) or room.fit(wants, self._soon(room)) or {}
        self._free[room.node.id] = plus(free, [taken], -1)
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
        """Those that are nearest to having room. Nothing starts on them, so they stay the nearest."""
        need = job.record.need
        if need in self._without_nodes:
            return
        candidates = []
        for way, rooms in self._choices_for(need).items():
            rooms = self._open(rooms, wants_of(need, way.kind, way.units))
            nearest = sorted(rooms, key=lambda room: -self._left(room, way))[: need.nodes]
            if nearest:
                missing = sum(max(-self._left(room, way), 0) for room in nearest)
                candidates.append(((-len(nearest), missing), way, nearest))
        if not candidates:
            self._without_nodes.add(need)
            return
        _, way, nearest = min(candidates, key=lambda candidate: candidate[:2])
        self._keep(nearest, wants_of(need, way.kind, way.units), f"the job {job.name}")
        names = listed([room.node.name for room in nearest])
        self.decision.reasons[job.name] = f"no other job may start on the {way.kind} of {names} until it has"

    def _keep(self, rooms: list[Room], wants: Wants, for_whom: str) -> None:
        for room in rooms:
            for kind in wants:
                self._kept.setdefault((room.node.id, kind), for_whom)
        self._reasons.clear()

    def _make_room(self, job: Job) -> bool:
        """Whether it has room once the tasks that are stopping, and any low jobs that it may stop, have ended."""
        need, may_stop = job.record.need, job.record.priority != "low"
        if (need, may_stop) in self._without_room:
            return False
        for way, rooms in self._choices_for(need).items():
            wants = wants_of(need, way.kind, way.units)
            clearings = self._clearings(self._open(rooms, wants), wants, may_stop=may_stop)[: need.nodes]
            if len(clearings) == need.nodes:
                for room, stopping in clearings:
                    self._stop(stopping, f"the job {job.name}")
                    self._take(room, wants)
                names = listed([room.node.name for room, _ in clearings])
                self.decision.reasons[job.name] = f"it starts on {names} once the tasks that are stopping have ended"
                return True
        self._without_room.add((need, may_stop))
        return False

    def _is_leaving(self, hold: Hold) -> bool:
        return hold.is_leaving or (hold.job is not None and hold.job.name in self.decision.stopped)

    def _soon(self, room: Room) -> Units:
        return plus(self._free[room.node.id], (hold.units for hold in room.holds if self._is_leaving(hold)))

    def _clearings(self, rooms: list[Room], wants: Wants, *, may_stop: bool) -> list[tuple[Room, list[Job]]]:
        """The rooms in which it would fit, each with the low jobs to stop there. The cheapest comes first."""
        found = []
        for room in rooms:
            soon = self._soon(room)
            low = [
                (hold.job, hold.units)
                for hold in room.holds
                if may_stop and hold.job and hold.job.record.priority == "low" and not self._is_leaving(hold)
            ]
            if not room.fit(wants, plus(soon, (units for _, units in low))):
                continue
            # Each is spared if the others are enough. Those that have run longest have the most to lose.
            for spared in sorted(low, key=lambda each: each[0].record.admitted):
                others = [each for each in low if each is not spared]
                if room.fit(wants, plus(soon, (units for _, units in others))):
                    low = others
            found.append((room, [job for job, _ in low]))
        return sorted(found, key=lambda each: (len(each[1]), -sum(job.record.admitted for job in each[1])))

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
            else:
                reason = "the cards that it needs are in use"
            self._reasons[need] = reason
        return self._reasons[need]
