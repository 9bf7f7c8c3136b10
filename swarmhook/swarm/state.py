"""The swarm as three list calls describe it."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from swarmhook.engine import client, resources
from swarmhook.engine.resources import Resources
from swarmhook.runtime.errors import SwarmhookError

if TYPE_CHECKING:
    import docker

Json = dict[str, Any]

# Swarm takes a task's resources back once it is past these states.
HOLDING = frozenset(("assigned", "accepted", "preparing", "ready", "starting", "running"))
_ALIKE = 0.4  # low enough to lead from `gpu` to `gpu_rtx3080`


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if value else None
    return value


def amount(values: list[str]) -> int:
    count = resources.count_in(values)
    return len(set(values)) if count is None else count


@dataclass
class Service:
    id: str
    name: str
    raw: Json

    @cached_property
    def wants(self) -> dict[str, int]:
        listed = dig(self.raw, "Spec", "TaskTemplate", "Resources", "Reservations", "GenericResources")
        return {kind: int(values[0]) for kind, values in resources.from_api(listed).items() if values[0].isdigit()}


@dataclass(slots=True)
class Task:
    id: str
    service: Service
    node_id: str
    state: str
    desired: str
    raw: Json

    @property
    def name(self) -> str:
        return f"{self.service.name}.{self.raw.get('Slot') or self.id[:12]}"

    @property
    def error(self) -> str:
        return str(dig(self.raw, "Status", "Err") or "")

    @property
    def place(self) -> object:
        """What a task has in common with its predecessors: a slot, or in a global service a node."""
        return self.raw.get("Slot") or self.node_id

    @property
    def is_running(self) -> bool:
        return self.state == "running" and self.desired != "shutdown"

    @property
    def is_waiting(self) -> bool:
        return self.state in ("new", "pending") and self.desired in ("ready", "running", "complete")


@dataclass
class Node:
    id: str
    name: str
    state: str
    availability: str
    offers: Resources
    raw: Json
    tasks: list[Task] = field(default_factory=list)
    bookings: dict[str, list[tuple[Task, list[str]]]] = field(default_factory=dict)  # by kind

    @property
    def is_open(self) -> bool:
        return self.state == "ready" and self.availability == "active"

    @cached_property
    def gpu_kinds(self) -> list[str]:
        return sorted(kind for kind, values in self.offers.items() if resources.names_gpus(kind, values))

    def total(self, kind: str) -> int:
        return amount(self.offers.get(kind, []))

    def used(self, kind: str) -> int:
        booked = [values for _, values in self.bookings.get(kind, ())]
        return min(sum(map(amount, booked)), self.total(kind))


@dataclass
class Swarm:
    nodes: list[Node]
    services: list[Service]
    tasks: list[Task]

    @cached_property
    def gpu_kinds(self) -> list[str]:
        return sorted({kind for node in self.nodes for kind in node.gpu_kinds})

    @cached_property
    def kinds(self) -> list[str]:
        return sorted({kind for node in self.nodes for kind in node.offers})


def nearest(name: str, candidates: Iterable[str]) -> str:
    """The likeliest meaning of a misspelt name, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates if candidate != name}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, _ALIKE)
    return by_lower_case[close[0]] if close else ""


def is_manager(info: client.Info) -> bool:
    return bool(dig(info, "Swarm", "ControlAvailable"))


def fetch(api: "docker.APIClient") -> Swarm:
    return build(api.nodes(), api.services(), api.tasks())  # type: ignore[no-untyped-call]


def fetch_from_manager() -> Swarm:
    with client.connect() as api:
        info = api.info()
        if not is_manager(info):
            where = "a worker" if dig(info, "Swarm", "LocalNodeState") == "active" else "not in a swarm"
            raise SwarmhookError(f"{info.get('Name')} is {where}", "run this on a manager, or point DOCKER_HOST at one")
        return fetch(api)


def build(raw_nodes: list[Json], raw_services: list[Json], raw_tasks: list[Json]) -> Swarm:
    nodes = {
        raw["ID"]: Node(
            raw["ID"],
            dig(raw, "Description", "Hostname") or raw["ID"],
            dig(raw, "Status", "State") or "unknown",
            dig(raw, "Spec", "Availability") or "active",
            resources.from_api(dig(raw, "Description", "Resources", "GenericResources")),
            raw,
        )
        for raw in raw_nodes
    }
    services = {raw["ID"]: Service(raw["ID"], dig(raw, "Spec", "Name") or raw["ID"], raw) for raw in raw_services}
    tasks = []
    for raw in raw_tasks:
        service_id = raw.get("ServiceID", "")
        service = services.get(service_id) or Service(service_id, f"(removed service {service_id[:12]})", {})
        task = Task(raw["ID"], service, raw.get("NodeID", ""), raw["Status"]["State"], raw["DesiredState"], raw)
        tasks.append(task)
        if node := nodes.get(task.node_id):
            node.tasks.append(task)
            for kind, values in resources.from_api(
                raw.get("GenericResources") if task.state in HOLDING else []
            ).items():
                node.bookings.setdefault(kind, []).append((task, values))
    return Swarm(sorted(nodes.values(), key=lambda node: node.name), list(services.values()), tasks)
