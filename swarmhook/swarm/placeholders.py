"""Which placeholders the swarm should have. Pure.

A placeholder is a global service, pinned to one node, that books units which the node cannot really give. Swarm offers
a freed unit to such a service before any waiting task.
They are for counts only. With UUIDs, swarm can book one on a running task's card, and then reject that task.
"""

import math
import re
import zlib
from collections.abc import Container
from dataclasses import dataclass, field

from swarmhook.base.errors import Problem
from swarmhook.base.shapes import Json
from swarmhook.base.words import counted, listed
from swarmhook.node.reports import Report, Supply

from . import overbooking, services
from .placement import Obstacles
from .state import Node, Service, Swarm, Task, amount

# For one kind on one node. Past it, each waits for more units at once than the next task to end may free.
MOST_WAITING = 64
_NODE_LABEL = "swarmhook.node"
_FOR_EVER = str(2**31 - 1)


@dataclass(frozen=True)
class Placeholder:
    name: str
    node_id: str
    kind: str
    size: int


@dataclass
class Plan:
    """The placeholders to create and to remove. Create first, so that no waiting task takes a unit in between."""

    create: list[Placeholder] = field(default_factory=list)
    remove: list[Placeholder] = field(default_factory=list)
    let_in: dict[Task, str] = field(default_factory=dict)  # waiting tasks for which it makes way, and on which node
    problems: list[Problem] = field(default_factory=list)


@dataclass
class _Need:
    withheld: int  # units that swarm advertises and the node cannot give
    spare: int  # units in service that nothing holds


def specification(placeholder: Placeholder, image: str) -> Json:
    labels = {_NODE_LABEL: placeholder.node_id}
    pin = [f"node.id=={placeholder.node_id}"]
    spec = services.specification(placeholder.name, "placeholder", image, ["sleep", _FOR_EVER], labels, pin)
    template = spec["TaskTemplate"]
    template["ContainerSpec"]["Env"].append("SWARMHOOK_PLACEHOLDER=1")
    reservation = {"DiscreteResourceSpec": {"Kind": placeholder.kind, "Value": placeholder.size}}
    template["Resources"] = {"Reservations": {"GenericResources": [reservation]}}
    return spec


def existing(swarm: Swarm) -> list[Placeholder]:
    return [
        Placeholder(service.name, service.label(_NODE_LABEL), kind, size)
        for service in services.with_role(swarm, "placeholder")
        for kind, size in service.wants.items()
    ]


def plan(swarm: Swarm, reports: dict[str, Report], image: str, *, passed_over: Container[str] = ()) -> Plan:
    """`reports` has the fresh ones, by the id of their node. Any other node keeps the placeholders that it has.

    No way is made for the tasks whose ids are `passed_over`.
    """
    planner = _Planner(swarm, reports, image, passed_over)
    by_node: dict[str, list[Placeholder]] = {}
    for placeholder in existing(swarm):
        by_node.setdefault(placeholder.node_id, []).append(placeholder)
    for node in swarm.nodes:
        planner.plan_node(node, by_node.pop(node.id, []))
    for of_a_departed_node in by_node.values():
        planner.plan.remove += of_a_departed_node
    return planner.plan


def _endangering(node: Node, *, with_finished: bool) -> set[str]:
    """The names of the placeholders that would make swarm reject a user's task at the next node update."""
    holding = [task for task in node.own_tasks if task.role == "placeholder" and task.is_holding]
    if not holding:
        return set()
    clashes = _added_clashes(node, holding, with_finished)
    return {rival.service.name for clash in clashes for rival in clash.rivals if rival.role}


def _added_clashes(node: Node, placeholders: list[Task], with_finished: bool) -> list[overbooking.Clash]:
    lost_anyway = {clash.task for clash in overbooking.clashes(node, node.tasks, with_finished=with_finished)}
    clashes = overbooking.clashes(node, [*node.tasks, *placeholders], with_finished=with_finished)
    of_users = [clash for clash in clashes if clash.task.is_holding and not clash.task.role]
    return [clash for clash in of_users if clash.task not in lost_anyway]


class _Planner:
    def __init__(self, swarm: Swarm, reports: dict[str, Report], image: str, passed_over: Container[str]) -> None:
        self.plan = Plan()
        self._swarm = swarm
        self._reports = reports
        self._with_finished = overbooking.counts_finished_jobs(swarm)
        # Swarm gives a task an error once it has tried every node.
        self._waiting = [task for task in swarm.tasks if task.is_waiting and task.error and task.id not in passed_over]
        self._with_other_image = {service.name for service in swarm.own_services if service.image != image}

    def plan_node(self, node: Node, present: list[Placeholder]) -> None:
        report = self._reports.get(node.id)
        unsafe = _endangering(node, with_finished=self._with_finished)
        # One for a kind that has gone would wait for ever on a node where swarmhook has been removed.
        self.plan.remove += [each for each in present if not node.is_counted(each.kind)]
        present = [each for each in present if node.is_counted(each.kind)]
        if report is None or report.supplies is None:
            self.plan.remove += [each for each in present if each.name in unsafe]
            return
        supplies = {supply.kind: supply for supply in report.supplies}
        for kind in sorted(filter(node.is_counted, node.resources)):
            of_kind = [placeholder for placeholder in present if placeholder.kind == kind]
            need = _need(node, supplies[kind]) if kind in supplies else _Need(withheld=0, spare=0)
            if need.withheld or of_kind:
                self._plan_kind(node, kind, self._wanted(node, kind, need), of_kind, unsafe)

    def _wanted(self, node: Node, kind: str, need: _Need) -> int:
        """A task on a card that is out of service has booked a unit already, but frees it when it ends.

        So its unit is withheld as well, which may take the unit of a good card. That one is given up only for a task
        that waits for it, and the placeholder then waits in turn for the next unit to be freed.
        """
        unbooked = node.total(kind) - node.used(kind)
        if need.spare <= max(unbooked - need.withheld, 0):
            return need.withheld
        demand = 0
        for task in list(self._waiting):
            number = task.service.wants.get(kind, 0)
            # One that waits beside enough free units has a reason that swarm alone knows, such as a missing plugin.
            if node.free(kind) < number <= need.spare - demand and self._waits_only_for(task, node, kind):
                demand += number
                self._waiting.remove(task)
                self.plan.let_in[task] = node.id
        return min(need.withheld, unbooked - demand) if demand else need.withheld

    def _waits_only_for(self, task: Task, node: Node, kind: str) -> bool:
        if task.node_id not in ("", node.id):
            return False
        if any(node.free(other) < number for other, number in task.service.wants.items() if other != kind):
            return False
        return not any(Obstacles(self._swarm, task.service, [], self._reports).besides_free_units(node))

    def _plan_kind(self, node: Node, kind: str, wanted: int, present: list[Placeholder], unsafe: set[str]) -> None:
        holding = {task.service.name for task in node.own_tasks if task.is_holding}
        running = {task.service.name for task in node.own_tasks if task.is_running}
        unfit = unsafe | (self._with_other_image - running)
        # Every manager ranks them alike, so two that act at once keep the same ones.
        fit = sorted((each for each in present if each.name not in unfit), key=lambda each: (-each.size, each.name))

        kept = []
        missing = wanted
        for placeholder in fit:
            if placeholder.name in holding and placeholder.size <= missing:
                kept.append(placeholder)
                missing -= placeholder.size
        room = max(node.total(kind) - node.used(kind) - (wanted - missing), 0)
        if missing and self._could_endanger(node, kind, kept, min(missing, room)):
            missing = 0

        waiting = [placeholder for placeholder in fit if placeholder.name not in holding]
        names = {placeholder.name for placeholder in present}
        for size in _sizes(node, kind, missing, room):
            match = next((placeholder for placeholder in waiting if placeholder.size == size), None)
            if match:
                waiting.remove(match)
                kept.append(match)
            else:
                name = _unused_name(node, kind, size, names)
                names.add(name)
                self.plan.create.append(Placeholder(name, node.id, kind, size))
        self.plan.remove += [placeholder for placeholder in present if placeholder not in kept]

    def _could_endanger(self, node: Node, kind: str, kept: list[Placeholder], size: int) -> bool:
        """Whether one more placeholder could make swarm reject a running task.

        Managers that count finished jobs as holders would then find the node overbooked.
        """
        if not (size and self._with_finished):
            return False
        booking = [{"DiscreteResourceSpec": {"Kind": kind, "Value": size}}]
        record = {
            "GenericResources": booking,
            "Spec": specification(Placeholder("", "", kind, size), "")["TaskTemplate"],
        }
        first_in_order = Task("", Service("", "", {}), node.id, "running", "running", record)
        kept_names = {placeholder.name for placeholder in kept}
        staying = [task for task in node.own_tasks if task.service.name in kept_names]
        clashes = _added_clashes(node, [first_in_order, *staying], with_finished=True)
        if not clashes:
            return False
        finished = [task for task in node.tasks if task.has_ended and task.is_wanted and kind in task.assigned]
        jobs = sorted({task.service.name for task in finished})
        message = (
            f"{node.name}: {counted(size, 'unit')} of {kind} cannot be withheld, because swarm counts the finished "
            f"tasks of {listed(jobs)} too, and could then reject {listed([clash.task.name for clash in clashes])}"
        )
        self.plan.problems.append(Problem(message, f"when they are done, run 'docker service rm {' '.join(jobs)}'"))
        return True


def _need(node: Node, supply: Supply) -> _Need:
    """How many units to withhold.

    A report is some seconds old, so a holder in it counts only while swarm still has its task on the node.
    """
    booked = {task.id: amount(task.assigned.get(supply.kind, [])) for task in node.tasks if task.is_holding}
    leased_without_booking = 0
    booked_out_of_service = 0
    for claim in supply.claims:
        if not claim.task:
            leased_without_booking += claim.in_service
        elif claim.task in booked:
            out_of_service = min(claim.out_of_service, booked[claim.task])
            booked_out_of_service += out_of_service
            leased_without_booking += max(claim.in_service - (booked[claim.task] - out_of_service), 0)
    total = node.total(supply.kind)
    for_swarm = min(max(supply.in_service - leased_without_booking, 0), total)
    spare = min(for_swarm + booked_out_of_service, total) - node.used(supply.kind)
    return _Need(withheld=total - for_swarm, spare=spare)


def _sizes(node: Node, kind: str, missing: int, room: int) -> list[int]:
    """The sizes of the placeholders to have.

    One takes all that is free now, and the others are small enough to take whatever a task frees.
    """
    at_once = min(missing, room)
    sizes = [at_once] if at_once else []
    later = missing - at_once
    if later:
        grain = math.gcd(later, *(booking.amount for booking in node.bookings.get(kind, ())))
        grain = max(grain, math.ceil(later / MOST_WAITING))
        whole, remainder = divmod(later, grain)
        sizes += [grain] * whole
        if remainder:
            sizes.append(remainder)
    return sizes


def _unused_name(node: Node, kind: str, size: int, taken: set[str]) -> str:
    """Two managers choose the same name, so that only one of them creates it. The checksum keeps cut names apart."""
    words = [re.sub("[^A-Za-z0-9_]+", "-", word)[:12] for word in (node.name, kind)]
    checksum = zlib.crc32(f"{node.id} {kind}".encode(errors="replace"))
    stem = f"{services.NAME_PREFIX}hold-{'-'.join(words)}-{checksum:08x}-x{size}"
    number = 1
    while f"{stem}-{number}" in taken:
        number += 1
    return f"{stem}-{number}"
