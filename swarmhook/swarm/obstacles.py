"""Why swarm's scheduler would not put one more task of a service on a node. Pure."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from . import constraints
from .state import HOLDING, Node, Service, Swarm, Task, dig, nearest


class Cause(NamedTuple):
    reason: str
    message: str
    remedy: str = ""


def update_command(service: Service, flags: str) -> str:
    return f"'docker service update {flags} {service.name}'"


def swap_command(service: Service, old_kind: str, new_kind: str) -> str:
    number = service.wants[old_kind] or 1
    removal = f"--generic-resource-rm {old_kind} " * (old_kind != new_kind)
    return update_command(service, f"{removal}--generic-resource-add {new_kind}={number}")


class Obstacles:
    def __init__(self, swarm: Swarm, service: Service, waiting: list[Task]) -> None:
        self._swarm, self._service = swarm, service
        self._template = dig(service.raw, "Spec", "TaskTemplate")
        self._largest = {kind: max((node.total(kind) for node in swarm.nodes), default=0) for kind in service.wants}
        starts_first = dig(service.raw, "Spec", "UpdateConfig", "Order") == "start-first"
        self._being_replaced = {task.place for task in waiting if starts_first}
        self._nearest = cache(nearest)

    def on(self, node: Node) -> Iterator[Cause]:
        """First come those that would remain if the node were up and idle."""
        for kind, number in self._service.wants.items():
            if kind not in node.offers:
                yield self._not_advertised(node, kind)
            elif node.total(kind) < number:
                most = self._largest[kind]
                remedy = f"No node has {number} of {kind}, and a task cannot span nodes: reserve {most} or fewer."
                message = f"has {node.total(kind)} of {kind}, and a task needs {number}"
                yield Cause("too-few", message, remedy if most < number else "")
        for constraint in dig(self._template, "Placement", "Constraints") or ():
            if violation := constraints.violation(constraint, node):
                drop = update_command(self._service, f'--constraint-rm "{constraint}"')
                message = f"the constraint {constraint} excludes it ({violation})"
                yield Cause("constraint", message, f"Meet the constraint on a node, or drop it: {drop}")
        if node.state != "ready":
            remedy = f"Bring {node.name} back: check its Docker, and its route to the managers."
            yield Cause("down", f"is {node.state}", remedy)
        if node.availability != "active":
            remedy = f"Open {node.name} to tasks: 'docker node update --availability active {node.name}'"
            yield Cause("drained", "is drained" if node.availability == "drain" else "is paused", remedy)
        for kind, number in self._service.wants.items():
            if node.total(kind) - node.used(kind) < number:
                yield self._held(node, kind)
        yield from self._other_limits(node)

    def _not_advertised(self, node: Node, kind: str) -> Cause:
        here = self._nearest(kind, tuple(sorted(node.offers)))
        message = f"does not advertise {kind}" + (f" (nearest: {here})" if here else "")
        if kind in self._swarm.kinds:
            return Cause("not-advertised", message)
        if close := self._nearest(kind, tuple(self._swarm.kinds)):
            hint = f"Kinds are case-sensitive, and the nearest is {close}: {swap_command(self._service, kind, close)}"
        else:
            hint = "On the nodes that have such GPUs, run 'sudo swarmhook configure --restart'"
        return Cause("not-advertised", message, f"No node advertises {kind}. {hint}")

    def _held(self, node: Node, kind: str) -> Cause:
        holders = [task for task, _ in node.bookings.get(kind, ())]
        for task in holders:
            if task.service is self._service and task.place in self._being_replaced:
                message = f"the update is start-first, and waits for the {kind} of its own predecessor, {task.name}"
                command = update_command(self._service, "--update-order stop-first")
                return Cause("start-first", message, f"Let the old task stop first: {command}")
        greedy = " (which reserved 0, and so took all)"
        names = sorted(task.name + greedy * (task.service.wants.get(kind) == 0) for task in holders)
        by_whom = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        free = node.total(kind) - node.used(kind)
        return Cause(
            "held",
            f"has {free} of {node.total(kind)} {kind} free; held by {by_whom or 'no task'}",
            f"Scale down a holder, or share the GPUs of a node: 'sudo swarmhook configure --share {kind}=N --restart'",
        )

    def _other_limits(self, node: Node) -> Iterator[Cause]:
        present = [task for task in node.tasks if task.state in HOLDING]
        for key, what in (("NanoCPUs", "CPU"), ("MemoryBytes", "memory")):
            if wanted := dig(self._template, "Resources", "Reservations", key):
                taken = sum(dig(task.raw, "Spec", "Resources", "Reservations", key) or 0 for task in present)
                if wanted + taken > (dig(node.raw, "Description", "Resources", key) or 0):
                    yield Cause("no-room", f"has too little unreserved {what}", f"Reserve less {what}.")
        limit = dig(self._template, "Placement", "MaxReplicas")
        if limit and sum(task.service is self._service for task in present) >= limit:
            yield Cause("max-replicas", f"has the limit of {limit} per node", "Raise --replicas-max-per-node.")
