"""The cluster as the queue sees it: what each node has free, who holds the rest, and which services wait. Pure."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from swarmhook.engine.client import dig
from swarmhook.node.cards import Card
from swarmhook.node.reports import Report
from swarmhook.nvidia.kinds import size_sold_gb
from swarmhook.swarm import constraints, suitability
from swarmhook.swarm.state import MEASURES, Node, Service, Swarm, Task, amount

from .job import Job
from .record import ALL_GPUS, Need

# A task's units of one kind all come from one bin: its node, or with sharing by size one card.
Bin = tuple[str, int]  # a kind, and a number from 0
Units = dict[Bin, int]
Wants = Mapping[str, int]  # by kind

# A task for which swarm gives one of these reasons would not start on a free card either.
_LASTING_OBSTACLES = ("missing plugin", "CSI volume")


@dataclass(frozen=True)
class Kind:
    """What one unit of a kind is, on one node."""

    unit: Literal["card", "slice", "slot", "other", "unknown"]
    card_mib: int = 0  # of its smallest card, as that is sold
    largest_card_mib: int = 0
    slot_mib: int = 0
    bins: int = 1
    cards_in_service: int = 0


@dataclass
class Allocation:
    units: Units
    job: Job | None = None  # None for a service's task
    is_leaving: bool = False


@dataclass
class NodeCapacity:
    node: Node
    kinds: dict[str, Kind] = field(default_factory=dict)
    network_mounts: list[str] | None = None  # None while it does not report
    size: Units = field(default_factory=dict)  # in service or not
    # A node that is closed, or does not report, has neither of these.
    free: Units = field(default_factory=dict)
    allocations: list[Allocation] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.node.id

    def bins_of(self, kind: str) -> list[Bin]:
        return [(kind, index) for index in range(self.kinds[kind].bins)]

    def fit(self, wants: Wants, available: Units) -> Units | None:
        """The units that a task would get, from the fullest bin that has enough, as the node itself chooses."""
        taken = {}
        for kind, number in wants.items():
            if kind not in self.kinds:
                return None
            bins = [each for each in self.bins_of(kind) if available.get(each, 0) >= number]
            if not bins:
                return None
            taken[min(bins, key=available.__getitem__)] = number
        return taken


@dataclass(frozen=True, order=True)
class Option:
    """One way to meet a job's need for GPUs. The lowest is preferred."""

    preference: tuple[int, int]
    kind: str
    units: int


@dataclass
class Demand:
    """Tasks of one service that wait."""

    service: str
    wants: Wants
    nodes: dict[str, int]  # how many of them each node could take if it had the cards, by its id
    tasks: int


def plus(units: Units, others: Iterable[Units], sign: int = 1) -> Units:
    total = dict(units)
    for other in others:
        for place, number in other.items():
            total[place] = total.get(place, 0) + sign * number
    return total


def options(need: Need, capacity: NodeCapacity) -> list[Option]:
    """The ways in which the node could give the job its GPUs, whatever is free there now."""
    if not _may_run_on(need, capacity):
        return []
    found = []
    for name, kind in capacity.kinds.items():
        if (need.kinds and name not in need.kinds) or name in dict(need.others):
            continue
        choice = need.kinds.index(name) if need.kinds else 0
        cards = kind.cards_in_service if need.gpus == ALL_GPUS else need.gpus
        if kind.unit == "unknown":
            found.append(Option((choice, 0), name, need.gpus or capacity.node.total(name)))
        elif not cards or (kind.unit == "slot" and need.gpus != 1):
            continue  # several slots could all lie on one card
        elif not need.gpu_mib:
            if need.kinds or kind.unit == "card":
                found.append(Option((choice, 0), name, cards))
        elif kind.slot_mib:
            slots = -(-need.gpu_mib // kind.slot_mib)
            found.append(Option((choice, slots * kind.slot_mib), name, slots))
        elif kind.card_mib >= need.gpu_mib and (kind.unit == "card" or (kind.unit == "slice" and need.gpus == 1)):
            found.append(Option((choice, kind.card_mib), name, cards))
    return found


def _may_run_on(need: Need, capacity: NodeCapacity) -> bool:
    node, mounts = capacity.node, capacity.network_mounts
    if node.id in need.excluded_nodes or (need.architectures and node.architecture not in need.architectures):
        return False
    if (need.home_node or need.network_mounts) and node.id != need.home_node:
        has_its_folders = need.network_mounts and (mounts is None or set(need.network_mounts) <= set(mounts))
        if not has_its_folders:
            return False
    return constraints.allow(list(need.constraints), node)


def wants_of(need: Need, kind: str, units: int) -> Wants:
    return {kind: units, **dict(need.others), **dict.fromkeys(need.ports, 1)}


def capacities_of(swarm: Swarm, reports: Mapping[str, Report], jobs: list[Job]) -> list[NodeCapacity]:
    """`reports` has the fresh ones, by the id of their node."""
    by_service = {job.id: job for job in jobs}
    ports = {port for job in jobs for port in job.record.need.ports}
    nodes = [node for node in swarm.nodes if node.resources]
    capacities = {node.id: _capacity_of(node, reports.get(node.id), by_service, ports) for node in nodes}
    for job in jobs:
        run = job.record.active_run
        if not run or run.started:
            continue
        # A rank that swarm has not booked yet has been promised its units all the same.
        place, booked = run.place, {task.node_id for task in job.tasks_of(run) if task.is_holding or task.has_ended}
        for capacity in (capacities[node] for node in place.nodes if node in capacities and node not in booked):
            units = _take(capacity, wants_of(job.record.need, place.kind, place.units))
            capacity.allocations.append(Allocation(units, job))
    return list(capacities.values())


def _capacity_of(node: Node, report: Report | None, jobs: Mapping[str, Job], ports: set[str]) -> NodeCapacity:
    capacity = NodeCapacity(node, network_mounts=report.network_mounts if report else None)
    cards_by_kind = {
        kind: [card for card in report.cards if kind in card.kinds] if report else [] for kind in node.resources
    }
    for name, cards in cards_by_kind.items():
        is_unknown = not report and name in node.gpu_kinds and name not in node.device_kinds
        capacity.kinds[name] = Kind("unknown") if is_unknown else _kind_of(cards)
        for place, card in _bins(name, cards):
            capacity.size[place] = capacity.size.get(place, 0) + card.slots
            capacity.free[place] = capacity.free.get(place, 0) + card.free_slots
        if not cards:
            capacity.size[name, 0] = node.total(name)
            capacity.free[name, 0] = 0 if name in node.gpu_kinds else node.total(name) - node.withheld(name)
    # A port counts as a kind of which the node has one.
    sizes = dict.fromkeys(ports, 1)
    sizes.update((measure, node.size(measure)) for measure in MEASURES)
    for name, size in sizes.items():
        capacity.kinds[name] = Kind("other")
        capacity.size[name, 0] = capacity.free[name, 0] = size
    if not report or not node.is_open:
        capacity.free = {}
        return capacity

    for task in node.tasks:
        if task.is_holding:
            job = jobs.get(task.service.id)
            its_ports = ports.intersection(job.record.need.ports if job else task.service.host_ports)
            units = plus(_held_by(task, capacity, cards_by_kind), [_take(capacity, dict.fromkeys(its_ports, 1))])
            capacity.allocations.append(Allocation(units, job, not task.is_wanted))
    for name in node.resources:
        if capacity.kinds[name].bins == 1:  # the node's own word is ahead of swarm's when a task has just ended
            capacity.free[name, 0] = min(capacity.free[name, 0], node.total(name) - node.used(name))
    return capacity


def _kind_of(cards: list[Card]) -> Kind:
    if not cards or not cards[0].is_gpu:  # even another vendor's card is given only to a job that names its kind
        return Kind("other", cards_in_service=sum(card.state == "ready" for card in cards))
    if slot_mib := cards[0].slot_mib:
        return Kind("slot", slot_mib=slot_mib, bins=len(cards))
    if any(card.slots > 1 for card in cards):
        return Kind("slot")
    in_service = sum(card.state == "ready" for card in cards)
    sizes = [max(card.memory_mib or 0, 1024 * size_sold_gb(card.model, card.memory_mib)) for card in cards]
    has_slices = any(card.parent for card in cards)
    return Kind("slice" if has_slices else "card", min(sizes), max(sizes), cards_in_service=in_service)


def _bins(kind: str, cards: list[Card]) -> list[tuple[Bin, Card]]:
    return [((kind, index if card.slot_mib else 0), card) for index, card in enumerate(cards)]


def _held_by(task: Task, capacity: NodeCapacity, cards_by_kind: Mapping[str, list[Card]]) -> Units:
    """What its end would free. What the report does not show yet is taken off the node's free units."""
    reported: Units = {}
    unreported: dict[str, int] = {measure: task.reserved(measure) for measure in MEASURES if task.reserved(measure)}
    for kind, values in task.assigned.items():
        held = [
            (place, holder.slots if card.state == "ready" else 0)
            for place, card in _bins(kind, cards_by_kind.get(kind, []))
            for holder in card.holders
            if holder.task == task.id
        ]
        reported = plus(reported, ({place: slots} for place, slots in held))
        if not held:
            unreported[kind] = amount(values)
    return plus(reported, [_take(capacity, unreported)])


def _take(capacity: NodeCapacity, wants: Wants) -> Units:
    taken: Units = {}
    for kind, number in wants.items():
        taken.update(capacity.fit({kind: number}, capacity.free) or {(kind, 0): number})
    capacity.free = plus(capacity.free, [taken], -1)
    return taken


def demands_of(swarm: Swarm) -> list[Demand]:
    waiting = Counter(
        (task.service.id, task.node_id if task.is_waiting else "") for task in swarm.tasks if _needs_a_place(task)
    )
    services = {service.id: service for service in swarm.services}
    demands = []
    for (service_id, own_node), tasks in waiting.items():
        service = services[service_id]
        allowed = [node for node in swarm.nodes if own_node in ("", node.id) and suitability.suits(service, node)]
        nodes = {node.id: _most_new_tasks(service, node, tasks) for node in allowed}
        reserved = {key: dig(service.template, "Resources", "Reservations", key) for key in MEASURES}
        wants = {kind: number for kind, number in (*service.wants.items(), *reserved.items()) if number}
        demands.append(Demand(service.name, wants, nodes, tasks))
    return demands


def _most_new_tasks(service: Service, node: Node, waiting: int) -> int:
    if service.host_ports:
        return 1
    left = suitability.replicas_left(service, node)
    return waiting if left is None else left


def _needs_a_place(task: Task) -> bool:
    is_hopeless = any(words in task.error for words in _LASTING_OBSTACLES)
    if not task.service.wants or task.service.is_queued or is_hopeless:
        return False
    # For a moment after a crash, swarm has yet to make the next task.
    return task.is_waiting or (task.has_ended and task.is_wanted and not task.is_last)
