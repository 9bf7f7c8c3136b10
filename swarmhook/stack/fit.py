"""Whether a stack's reservations fit the cluster, were it empty."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from swarmhook.base import ids
from swarmhook.base.words import brief, counted, listed, quoted
from swarmhook.formats.text import nearest
from swarmhook.node.cards import Card
from swarmhook.swarm import constraints
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.state import Node, Swarm

from .model import GENERIC_RESOURCES, SPEC, Finding, Service, StackFile, texts


@dataclass
class Cluster:
    swarm: Swarm
    # For each kind that is shared by size: its cards, by their node's id. Only the nodes' reports tell of these.
    cards_by_size: dict[str, dict[str, list[Card]]] = field(default_factory=dict)
    shared_kinds: set[str] = field(default_factory=set)  # by size or by number

    def bins(self, kind: str, node: Node) -> list[int]:
        """The units in each place that a task cannot reach beyond: the node, or with sharing by size a card."""
        return [card.slots for card in self.cards_by_size.get(kind, {}).get(node.id, ())] or [node.total(kind)]

    def room(self, kind: str, number: int, service: Service | None = None) -> int:
        """How many tasks fit that each reserve this number, and with a service where its placement allows."""
        placement = ("deploy", "placement")
        written = texts(service.definition.get(*placement, "constraints")) if service else []
        literal = [constraint for constraint in written if "$" not in constraint]
        most = ids.whole_number(service.setting(*placement, "max_replicas_per_node")) if service else None
        nodes = [node for node in self.swarm.nodes if constraints.allow(literal, node)]
        fitting = [sum(units // number for units in self.bins(kind, node)) for node in nodes]
        return sum(min(tasks, most or tasks) for tasks in fitting)


def cluster_of(swarm: Swarm, readings: list[Reading]) -> Cluster:
    cluster = Cluster(swarm)
    cluster.shared_kinds = {kind for node in swarm.nodes for kind in node.gpu_kinds if node.plainly_shares(kind)}
    for reading in readings:
        if not reading.report:
            continue
        # A card that is out of service counts too: that is no mistake in the file.
        for kind in reading.node.gpu_kinds:
            cards = [card for card in reading.report.cards if kind in card.kinds]
            if any(card.slots > 1 or card.slot_mib for card in cards):
                cluster.shared_kinds.add(kind)
            if by_size := [card for card in cards if card.slot_mib]:
                cluster.cards_by_size.setdefault(kind, {})[reading.node.id] = by_size
    return cluster


def findings(stack: StackFile, cluster: Cluster) -> Iterator[Finding]:
    for service in stack.services:
        yield from _alone(service, cluster)
    for kind in cluster.swarm.gpu_kinds:
        yield from _together(stack.services, kind, cluster)


def has_spare(service: Service, cluster: Cluster) -> bool:
    """Whether one more task fits beside those that run."""
    for kind, number in service.reserved.items():
        if kind not in cluster.swarm.kinds:
            return "$" not in kind  # an unknown kind is reported as that, and a variable could be any
        if not number or number < 0:
            continue
        if service.replicas is None:
            if any(0 < node.total(kind) < 2 * number for node in cluster.swarm.nodes):
                return False
        elif cluster.room(kind, number, service) <= service.replicas:
            return False
    return True


def _alone(service: Service, cluster: Cluster) -> Iterator[Finding]:
    for item in service.definition.get(*GENERIC_RESOURCES).items:
        spec = item.resolved.get(SPEC)
        kind, number = spec.get("kind").text, spec.get("value").integer
        if not kind or "$" in kind:
            continue
        if kind not in cluster.swarm.kinds:
            close = nearest(kind, cluster.swarm.kinds)
            fix = f"the nearest is {close}, and kinds are case-sensitive" if close else "see 'swarmhook status'"
            yield service.error(spec.get("kind").line, f"no node advertises {quoted(kind)}", fix)
        elif number and number > 0:
            yield from _too_many(service, item.line, kind, number, cluster)


def _too_many(service: Service, line: int, kind: str, number: int, cluster: Cluster) -> Iterator[Finding]:
    room = cluster.room(kind, number)
    tasks = _tasks_at_once(service)
    if not room and kind in cluster.cards_by_size:
        cards = [card for on_a_node in cluster.cards_by_size[kind].values() for card in on_a_node]
        largest = max(cards, key=lambda card: card.slots)
        sizes = sorted({(card.slots, card.slot_mib) for card in cards}, reverse=True)
        held = listed([_with_size(slots, slot_mib) for slots, slot_mib in sizes])
        needed = _with_size(number, largest.slot_mib)
        message = f"a task needs {needed} of {kind} on one card, and the cluster's cards have {held}"
        yield service.error(line, message, f"reserve at most {largest.slots}, or use a kind of whole cards")
    elif not room:
        most = max(node.total(kind) for node in cluster.swarm.nodes)
        message = f"a task needs {number} of {kind}, and no node has more than {most}"
        yield service.error(line, message, "reserve fewer: a task cannot span nodes")
    elif tasks > room:
        message = f"{tasks} replicas need {number} of {kind} each, and the cluster has room for {room}"
        yield service.error(line, message, _remedy(kind, tasks * number, cluster))
    elif tasks > (allowed := cluster.room(kind, number, service)):
        message = f"its placement leaves room for {allowed} of its {counted(tasks, 'task')} with {kind}"
        yield service.error(line, message, "loosen its constraints or max_replicas_per_node, or lower replicas")


def _together(services: list[Service], kind: str, cluster: Cluster) -> Iterator[Finding]:
    """Services that fit one by one but not together."""
    needs = {service: (service.reserved.get(kind) or 0) * _tasks_at_once(service) for service in services}
    users = [service for service in services if needs[service] > 0 and not service.is_job]
    jobs = [service for service in services if needs[service] > 0 and service.is_job]
    if jobs:
        # Jobs take turns, so there need only be room for the largest.
        users.append(max(jobs, key=lambda job: needs[job]))

    total = sum(node.total(kind) for node in cluster.swarm.nodes)
    needed = sum(needs[service] for service in users)
    if needed > total and all(needs[service] <= total for service in users):
        names = listed([brief(service.name) for service in users], most=8)
        message = f"{names} together need {needed} of {kind}, and the cluster has {total}"
        line = users[-1].definition.get(*GENERIC_RESOURCES).line
        yield users[-1].error(line, message, _remedy(kind, needed, cluster))


def _tasks_at_once(service: Service) -> int:
    """A job's further tasks queue, and a global service runs only where it fits."""
    replicas = service.replicas or 0
    return min(replicas, 1) if service.is_job else replicas


def _remedy(kind: str, needed: int, cluster: Cluster) -> str:
    if kind in cluster.shared_kinds or kind not in cluster.swarm.gpu_kinds:
        return "lower replicas, reserve less, or add GPUs"
    cards = sum(node.total(kind) for node in cluster.swarm.nodes)
    command = f"sudo swarmhook configure --share {kind}={max(math.ceil(needed / cards), 2)} --restart"
    return f"lower replicas, add GPUs, or let tasks share cards as under Compose, with '{command}' on drained nodes"


def _with_size(slots: int, slot_mib: int) -> str:
    return f"{counted(slots, 'slot')} ({slots * slot_mib / 1024:g} GB)"
