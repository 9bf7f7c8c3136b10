"""Why one more task of a service would not be placed on a node, or would not start there. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, get_args

from swarmhook.base.errors import Problem
from swarmhook.base.words import listed
from swarmhook.engine.client import dig
from swarmhook.formats.text import nearest
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Report

from . import constraints, suitability
from .state import MEASURES, Node, Service, Swarm, Task, architecture_of

# In the order in which their fixes are worth trying.
Reason = Literal[
    "gpu-failed",
    "miscounted",
    "forgotten",
    "no-single-card",
    "refused",
    "double-booked",
    "finished-job",
    "failed",
    "start-first",
    "withheld",
    "held",
    "no-room",
    "max-replicas",
    "port",
    "down",
    "drained",
    "constraint",
    "platform",
    "too-few",
    "not-advertised",
    "available",
    "finished",
    "running",
]
REASONS: tuple[Reason, ...] = get_args(Reason)
# These pass when another task ends.
LACK_OF_ROOM: tuple[Reason, ...] = ("start-first", "withheld", "held", "no-room", "max-replicas", "port")


@dataclass
class Cause:
    reason: Reason
    problem: Problem  # the message follows the node's name, and the fix is a sentence of its own


def cause(reason: Reason, message: str, fix: str = "") -> Cause:
    return Cause(reason, Problem(message, fix))


def update_command(service: Service, flags: str) -> str:
    return f"'docker service update {flags} {service.name}'"


def reserve_command(service: Service, old_kind: str, new_kind: str, number: int) -> str:
    addition = f"--generic-resource-add {new_kind}={number}"
    if old_kind == new_kind:
        return update_command(service, addition)
    return update_command(service, f"--generic-resource-rm {old_kind} {addition}")


@dataclass
class Sizes:
    slot_mib: int
    capacities: list[int]  # the slots of each card in service
    free: dict[str, int]  # those that no container has leased, by the card's index

    def gigabytes(self, slots: int) -> str:
        return f"{slots * self.slot_mib / 1024:g} GB"


def sizes_on(report: Report, kind: str) -> Sizes | None:
    cards = [card for card in report.cards if kind in card.kinds and card.slot_mib]
    if not cards:
        return None
    in_service = [card for card in cards if card.state == "ready"]
    free = {card.handle: card.free_slots for card in in_service}
    return Sizes(cards[0].slot_mib, [card.slots for card in in_service], free)


class Obstacles:
    """By the ids of the nodes, `reports` has the fresh ones, and `unheard` says why a node has none."""

    def __init__(
        self,
        swarm: Swarm,
        service: Service,
        waiting: list[Task],
        reports: dict[str, Report],
        unheard: dict[str, Problem] | None = None,
    ) -> None:
        self._unheard = unheard or {}
        self._swarm = swarm
        self._service = service
        self._reports = reports
        starts_first = dig(service.raw, "Spec", "UpdateConfig", "Order") == "start-first"
        self._being_replaced = {task.place for task in waiting if starts_first}
        self._nearest = cache(nearest)
        self._fix_for_held = cache(self._find_fix_for_held)
        self._fix_for_unknown_kind = cache(self._find_fix_for_unknown_kind)

    def on(self, node: Node) -> Iterator[Cause]:
        """Every obstacle on the node.

        A lack of free units comes last, since freeing one helps only if there is no other.
        """
        yield from self.besides_free_units(node)
        for kind, number in self._service.wants.items():
            if node.free(kind) < number:
                yield self._no_free_units(node, kind)

    def besides_free_units(self, node: Node) -> Iterator[Cause]:
        yield from self._kinds(node)
        yield from self._platform(node)
        yield from self._constraints(node)
        yield from _closed(node)
        yield from self._ports(node)
        yield from self._single_card(node)
        yield from self._other_limits(node)

    @cached_property
    def _allowed(self) -> list[Node]:
        """The nodes that meet its constraints. Advice about any other would be in vain."""
        return [node for node in self._swarm.nodes if constraints.allow(self._service.constraints, node)]

    @cached_property
    def _most_on_one_node(self) -> dict[str, int]:
        nodes = self._allowed or self._swarm.nodes
        return {kind: max(node.total(kind) for node in nodes) for kind in self._service.wants}

    def _kinds(self, node: Node) -> Iterator[Cause]:
        for kind, number in self._service.wants.items():
            if kind not in node.resources:
                similar = self._nearest(kind, tuple(sorted(node.resources)))
                message = f"does not advertise {kind} (nearest: {similar})" if similar else f"does not advertise {kind}"
                yield cause("not-advertised", message, self._fix_for_unknown_kind(kind))
            elif node.total(kind) < number:
                most = self._most_on_one_node[kind]
                fix = f"No node has {number} of {kind}, and a task cannot span nodes: reserve {most} or fewer."
                message = f"has {node.total(kind)} of {kind}, and a task needs {number}"
                yield cause("too-few", message, fix if 0 < most < number else "")

    def _find_fix_for_unknown_kind(self, kind: str) -> str:
        nodes = self._allowed
        kinds = sorted({name for node in nodes for name in node.resources})
        gpu_kinds = sorted({name for node in nodes for name in node.gpu_kinds if name not in node.device_kinds})
        if kind in kinds or (kind in self._swarm.kinds and not gpu_kinds):
            return ""
        is_limited = len(nodes) < len(self._swarm.nodes)
        lack = f"No node {'that meets its constraints ' if is_limited else ''}advertises {kind}"
        most_common = max(gpu_kinds, key=lambda name: sum(node.total(name) for node in nodes), default="")
        other = nearest(kind, kinds) or most_common
        if not other and self._swarm.gpu_kinds:
            return f"{lack}, or any other GPU: change its constraints."
        if not other:
            return f"{lack}. On the nodes with GPUs, run 'sudo swarmhook configure --restart', which stops their tasks"
        command = reserve_command(self._service, kind, other, self._service.wants[kind] or 1)
        if other.lower() == kind.lower():
            return f"{lack}. Kinds are case-sensitive, and the nearest is {other}: {command}"
        known = f"{'those nodes have' if is_limited else 'the cluster has'} {listed(gpu_kinds or kinds, 8)}"
        return f"{lack}; {known}. To move the service to {other}: {command}"

    def _platform(self, node: Node) -> Iterator[Cause]:
        if suitability.has_its_platform(self._service, node):
            return
        supported = dig(self._service.template, "Placement", "Platforms")
        actual = dig(node.raw, "Description", "Platform")
        # A registry lists an image's attestations under this platform.
        names = sorted({_platform_name(platform) for platform in supported} - {"unknown/unknown"})
        message = f"is {_platform_name(actual)}, and the image is only for {listed(names)}"
        yield cause("platform", message, f"Build the image for {_platform_name(actual)} too, and update the service.")

    def _constraints(self, node: Node) -> Iterator[Cause]:
        for constraint in self._service.constraints:
            if violation := constraints.violation(constraint, node):
                drop = update_command(self._service, f'--constraint-rm "{constraint}"')
                message = f"the constraint {constraint} excludes it ({violation})"
                yield cause("constraint", message, f"Meet the constraint on a node, or drop it: {drop}")

    def _ports(self, node: Node) -> Iterator[Cause]:
        for task in suitability.holders_of_its_ports(self._service, node):
            port = f"host port {min(self._service.host_ports & task.service.host_ports)}"
            if self._is_predecessor(task):
                yield self._start_first(port, task)
            else:
                fix = f"Only one task on a node can have {port}: publish another, or publish it without mode=host."
                yield cause("port", f"has its {port} taken by {task.name}", fix)

    def _single_card(self, node: Node) -> Iterator[Cause]:
        report = self._reports.get(node.id)
        for kind, number in self._service.wants.items():
            cards = sizes_on(report, kind) if report else None
            if not cards or not cards.capacities:
                continue
            largest = max(cards.capacities)
            most_free = max(cards.free.values())
            asks = f"{kind}={number} asks for {cards.gigabytes(number)}"
            if number > largest and (withdrawn := _withdrawn_cards_that_fit(report, kind, number)):
                message = f"{asks}, which fits on no card in service: {listed(list(map(describe_state, withdrawn)))}"
                yield cause("withheld", message, _fix_for_withheld(node, withdrawn))
                continue
            if number > largest:
                command = reserve_command(self._service, kind, kind, largest)
                fix = f"A task's slots lie on one card, and the largest on {node.name} has {largest}: {command}"
            elif most_free < number <= sum(cards.free.values()):
                fix = (
                    f"Swarm counts the slots of all {node.name}'s cards together, but a task's must lie on one. "
                    f"Reserve at most {most_free} of {kind}, or stop a task there to make room."
                )
            else:
                continue  # it fits, or the node is simply full, which swarm knows too
            free = [f"{cards.gigabytes(slots)} on GPU {index}" for index, slots in cards.free.items() if slots]
            message = f"{asks}, which fits on no single card: it has {listed(free, 16) or 'nothing'} free"
            yield cause("no-single-card", message, fix)

    def _other_limits(self, node: Node) -> Iterator[Cause]:
        present = [task for task in node.tasks if task.is_holding]
        for key, what in MEASURES.items():
            wanted = dig(self._service.template, "Resources", "Reservations", key)
            if not wanted:
                continue
            left = node.size(key) - sum(task.reserved(key) for task in present)
            if wanted <= left:
                continue
            if predecessor := next(filter(self._is_predecessor, present), None):
                yield self._start_first(what, predecessor)
            else:
                yield cause("no-room", f"has too little unreserved {what}", f"Reserve less {what}.")
        replicas_left = suitability.replicas_left(self._service, node)
        if replicas_left is not None and replicas_left <= 0:
            limit = dig(self._service.template, "Placement", "MaxReplicas")
            yield cause("max-replicas", f"has the limit of {limit} per node", "Raise --replicas-max-per-node.")

    def _is_predecessor(self, task: Task) -> bool:
        return task.service is self._service and task.place in self._being_replaced

    def _start_first(self, what: str, predecessor: Task) -> Cause:
        message = f"the update is start-first, and waits for the {what} of its own predecessor, {predecessor.name}"
        command = update_command(self._service, "--update-order stop-first")
        return cause("start-first", message, f"Let the old task stop first: {command}")

    def _no_free_units(self, node: Node, kind: str) -> Cause:
        holders = [booking.task for booking in node.bookings.get(kind, ())]
        if predecessor := next(filter(self._is_predecessor, holders), None):
            return self._start_first(kind, predecessor)
        message = f"has {node.free(kind)} of {node.total(kind)} {kind} free"
        if holders:
            message += f"; held by {listed(sorted(_holder_name(task, kind) for task in holders))}"
        if not node.withheld(kind):
            return cause("held", message, self._fix_for_held(kind))
        report = self._reports.get(node.id)
        cards = _cards_of(report, kind)
        why = [reason for card in cards for reason in _why_withheld(card)]
        message += f"; {node.withheld(kind)} withheld"
        if why:
            message += f", because {listed(why)}"
        if node.total(kind) - node.used(kind) < self._service.wants[kind]:
            return cause("held", message, self._fix_for_held(kind))
        if problem := self._unheard.get(node.id):
            fix = f"What is withheld on {node.name} cannot change until its monitor reports again: {problem.fix}"
            return cause("withheld", f"{message} by a placeholder that may be out of date: {problem.message}", fix)
        faults = [each for each in report.findings if each.level == "fail"] if report else []
        if report and (shortfall := report.shortfalls().get(kind)):
            faults.insert(0, shortfall)
        if faults and not why:
            return cause("withheld", f"{message}, because {faults[0].message}", f"On {node.name}: {faults[0].fix}")
        return cause("withheld", message, _fix_for_withheld(node, cards))

    def _find_fix_for_held(self, kind: str) -> str:
        number = self._service.wants[kind]
        if number > 1:
            return (
                f"It waits until {number} of {kind} are free at once on one node. Swarm keeps none back for it, "
                "so smaller tasks can go first for ever."
            )
        holders = {booking.task.service.name for node in self._allowed for booking in node.bookings.get(kind, ())}
        whose = listed(sorted(holders)) or "another service"
        return f"It waits its turn, and starts by itself when a task of {whose} ends."


def _closed(node: Node) -> Iterator[Cause]:
    if node.state != "ready":
        fix = f"Bring {node.name} back: check its Docker, and its route to the managers."
        yield cause("down", f"is {node.state}", fix)
    if node.availability != "active":
        fix = f"Open {node.name} to tasks: 'docker node update --availability active {node.name}'"
        yield cause("drained", f"is {node.closed_as}", fix)


def _platform_name(platform: dict[str, str] | None) -> str:
    return f"{dig(platform, 'OS') or 'any'}/{architecture_of(platform) or 'any'}"


def _holder_name(task: Task, kind: str) -> str:
    if task.service.wants.get(kind) == 0:
        return f"{task.name} (which reserved 0, and so took all)"
    return task.name


def _cards_of(report: Report | None, kind: str) -> list[Card]:
    return [card for card in report.cards if kind in card.kinds] if report else []


def _withdrawn_cards_that_fit(report: Report | None, kind: str, slots: int) -> list[Card]:
    return [card for card in _cards_of(report, kind) if card.state in ("cordoned", "failed") and card.slots >= slots]


def _short(card: Card) -> str:
    return f"GPU {card.handle}" if card.is_gpu else card.handle


def describe_state(card: Card) -> str:
    state = "has failed" if card.state == "failed" else f"is {card.state}"
    return f"{_short(card)} {state} ({card.reason})" if card.reason else f"{_short(card)} {state}"


def _why_withheld(card: Card) -> list[str]:
    if card.state != "ready":
        return [describe_state(card)]
    if outsiders := _outsiders(card):
        return [f"{_short(card)} is held with no reservation, by {listed([each.short_name for each in outsiders])}"]
    return []


def _outsiders(card: Card) -> list[Holder]:
    return [holder for holder in card.holders if holder.is_open or holder.lost_pid or not holder.task]


def _fix_for_withheld(node: Node, cards: list[Card]) -> str:
    if cordoned := [card for card in cards if card.state == "cordoned"]:
        command = f"'sudo swarmhook uncordon {cordoned[0].handle}'"
        return f"When {_short(cordoned[0])} of {node.name} is fit for work again, run {command} there"
    if excluded := [card.handle for card in cards if card.state == "excluded"]:
        command = f"'sudo swarmhook configure --include {excluded[0]}'"
        return f"To let tasks have GPU {excluded[0]} of {node.name}, run {command} there"
    if failed := [_short(card) for card in cards if card.state == "failed"]:
        return f"It waits for {failed[0]} of {node.name} to recover: 'sudo swarmhook doctor' there says what to do"
    if outsiders := [holder for card in cards for holder in _outsiders(card)]:
        return f"It waits for a container to end. To end it now, run '{outsiders[0].stop_command}' on {node.name}"
    return f"A placeholder holds cards of {node.name}: 'swarmhook sync' brings it up to date, or says why it cannot."
