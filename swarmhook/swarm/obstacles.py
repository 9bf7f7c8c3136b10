"""Why one more task of a service would not be placed on a node, or would not start there. Pure."""

from collections.abc import Iterator
from functools import cache, cached_property

from swarmhook.formats.spelling import nearest
from swarmhook.runtime import ids
from swarmhook.runtime.errors import listed

from . import constraints, sizes
from .causes import Cause, cause, reserve_command, update_command
from .reports import Card, Report
from .state import MEASURES, Node, Service, Swarm, Task, dig

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Obstacles:
    """`reports` has the fresh ones, by the id of their node."""

    def __init__(self, swarm: Swarm, service: Service, waiting: list[Task], reports: dict[str, Report]) -> None:
        self._swarm = swarm
        self._service = service
        self._reports = reports
        starts_first = dig(service.raw, "Spec", "UpdateConfig", "Order") == "start-first"
        self._being_replaced = {task.place for task in waiting if starts_first}
        self._nearest = cache(nearest)
        self._fix_for_unknown_kind = cache(self._find_fix_for_unknown_kind)

    def on(self, node: Node) -> Iterator[Cause]:
        """First come those that would remain if a GPU were free, since freeing one would then be in vain."""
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
    def _most_on_one_node(self) -> dict[str, int]:
        return {kind: max(node.total(kind) for node in self._swarm.nodes) for kind in self._service.wants}

    def _kinds(self, node: Node) -> Iterator[Cause]:
        for kind, number in self._service.wants.items():
            if kind not in node.offers:
                similar = self._nearest(kind, tuple(sorted(node.offers)))
                message = f"does not advertise {kind} (nearest: {similar})" if similar else f"does not advertise {kind}"
                yield cause("not-advertised", message, self._fix_for_unknown_kind(kind))
            elif node.total(kind) < number:
                most = self._most_on_one_node[kind]
                fix = f"No node has {number} of {kind}, and a task cannot span nodes: reserve {most} or fewer."
                message = f"has {node.total(kind)} of {kind}, and a task needs {number}"
                yield cause("too-few", message, fix if most < number else "")

    def _find_fix_for_unknown_kind(self, kind: str) -> str:
        swarm = self._swarm
        if kind in swarm.kinds:
            return ""
        other = nearest(kind, swarm.kinds) or max(swarm.gpu_kinds, key=self._total_in_cluster, default="")
        if not other:
            return f"No node advertises {kind}. On the nodes that have GPUs, run 'sudo swarmhook configure --restart'"
        command = reserve_command(self._service, kind, other, self._service.wants[kind] or 1)
        if other.lower() == kind.lower():
            return f"No node advertises {kind}. Kinds are case-sensitive, and the nearest is {other}: {command}"
        known = listed(swarm.gpu_kinds or swarm.kinds, 8)
        return f"No node advertises {kind}; the cluster has {known}. To move the service to {other}: {command}"

    def _total_in_cluster(self, kind: str) -> int:
        return sum(node.total(kind) for node in self._swarm.nodes)

    def _platform(self, node: Node) -> Iterator[Cause]:
        supported = dig(self._service.template, "Placement", "Platforms")
        actual = dig(node.raw, "Description", "Platform")
        if not supported or any(_runs_on(platform, actual) for platform in supported):
            return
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
        wanted = _host_ports(self._service)
        if not wanted:
            return
        for task in node.tasks:
            taken = wanted & _host_ports(task.service)
            if not taken or not task.is_holding:
                continue
            port = f"host port {min(taken)}"
            if self._is_predecessor(task):
                yield self._start_first(port, task)
            else:
                fix = f"Only one task on a node can have {port}: publish another, or publish it without mode=host."
                yield cause("port", f"has its {port} taken by {task.name}", fix)

    def _single_card(self, node: Node) -> Iterator[Cause]:
        report = self._reports.get(node.id)
        for kind, number in self._service.wants.items():
            cards = sizes.on(report, kind) if report else None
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
        limit = dig(self._service.template, "Placement", "MaxReplicas")
        if limit and sum(task.service is self._service for task in present) >= limit:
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
            return cause("held", message, self._fix_for_held(node, kind))
        cards = _cards_of(self._reports.get(node.id), kind)
        why = [reason for card in cards for reason in _why_withheld(card)]
        message += f"; {node.withheld(kind)} withheld"
        if why:
            message += f", because {listed(why)}"
        if node.total(kind) - node.used(kind) < self._service.wants[kind]:
            return cause("held", message, self._fix_for_held(node, kind))
        return cause("withheld", message, _fix_for_withheld(node, cards))

    def _fix_for_held(self, node: Node, kind: str) -> str:
        number = self._service.wants[kind]
        if number > 1:
            return (
                f"It waits until {number} of {kind} are free at once on one node. Swarm keeps none back for it, "
                "so smaller tasks can go first for ever: scale down a holder."
            )
        if self._service.is_job:
            return f"It waits its turn: its next task starts by itself when a holder of {kind} ends."
        is_shared = any(map(ids.is_slot, node.offers[kind])) or any(
            card.slots > 1 for card in _cards_of(self._reports.get(node.id), kind)
        )
        if is_shared or kind not in node.gpu_kinds:
            return f"It waits for one of {kind}: scale down a holder."
        return (
            f"Scale down a holder, or share the GPUs of a node: 'sudo swarmhook configure --share {kind}=N --restart'"
        )


def _closed(node: Node) -> Iterator[Cause]:
    if node.state != "ready":
        fix = f"Bring {node.name} back: check its Docker, and its route to the managers."
        yield cause("down", f"is {node.state}", fix)
    if node.availability != "active":
        fix = f"Open {node.name} to tasks: 'docker node update --availability active {node.name}'"
        yield cause("drained", "is drained" if node.availability == "drain" else "is paused", fix)


def _architecture(platform: dict[str, str] | None) -> str:
    name = dig(platform, "Architecture") or ""
    return _ARCHITECTURES.get(name, name)


def _platform_name(platform: dict[str, str] | None) -> str:
    return f"{dig(platform, 'OS') or 'any'}/{_architecture(platform) or 'any'}"


def _runs_on(image: dict[str, str], node: dict[str, str] | None) -> bool:
    """An image that names no system or no architecture runs on any."""
    return _architecture(image) in ("", _architecture(node)) and image.get("OS", "") in ("", dig(node, "OS"))


def _host_ports(service: Service) -> set[str]:
    ports = dig(service.raw, "Spec", "EndpointSpec", "Ports") or ()
    fixed = [port for port in ports if port.get("PublishMode") == "host" and port.get("PublishedPort")]
    return {f"{port['PublishedPort']}/{port.get('Protocol', 'tcp')}" for port in fixed}


def _holder_name(task: Task, kind: str) -> str:
    if task.service.wants.get(kind) == 0:
        return f"{task.name} (which reserved 0, and so took all)"
    return task.name


def _cards_of(report: Report | None, kind: str) -> list[Card]:
    return [card for card in report.cards if kind in card.kinds] if report else []


def _withdrawn_cards_that_fit(report: Report | None, kind: str, slots: int) -> list[Card]:
    return [card for card in _cards_of(report, kind) if card.state in ("cordoned", "failed") and card.slots >= slots]


def describe_state(card: Card) -> str:
    state = "has failed" if card.state == "failed" else f"is {card.state}"
    return f"GPU {card.handle} {state} ({card.reason})" if card.reason else f"GPU {card.handle} {state}"


def _why_withheld(card: Card) -> list[str]:
    if card.state != "ready":
        return [describe_state(card)]
    if outsiders := _outsiders(card):
        return [f"GPU {card.handle} is leased outside swarm, by {listed(outsiders)}"]
    return []


def _outsiders(card: Card) -> list[str]:
    return [holder.name or holder.container[:12] for holder in card.holders if not holder.task]


def _fix_for_withheld(node: Node, cards: list[Card]) -> str:
    if cordoned := [card.handle for card in cards if card.state == "cordoned"]:
        command = f"'sudo swarmhook uncordon {cordoned[0]}'"
        return f"When GPU {cordoned[0]} of {node.name} is fit for work again, run {command} there"
    if failed := [card.handle for card in cards if card.state == "failed"]:
        return f"It waits for GPU {failed[0]} of {node.name} to recover: 'sudo swarmhook doctor' there says what to do"
    if outsiders := [name for card in cards for name in _outsiders(card)]:
        return f"It waits for a container to end. To end it now, run 'docker stop {outsiders[0]}' on {node.name}"
    return f"A placeholder holds GPUs of {node.name}: 'swarmhook sync' brings it up to date, or says why it cannot."
