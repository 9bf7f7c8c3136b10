"""The swarm as three list calls describe it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from swarmhook.base import ids
from swarmhook.base.labels import JOB_LABEL, ROLE_LABEL
from swarmhook.base.shapes import Json
from swarmhook.engine import resources
from swarmhook.engine.client import dig
from swarmhook.engine.resources import Resources
from swarmhook.formats import times
from swarmhook.runtime import job_runs
from swarmhook.runtime.spec import environment_of

if TYPE_CHECKING:
    import docker

Role = Literal["relay", "placeholder", "courier"]
_ROLES: dict[str, Role] = {"relay": "relay", "placeholder": "placeholder", "courier": "courier"}

Measure = Literal["MemoryBytes", "NanoCPUs"]
MEASURES: dict[Measure, str] = {"MemoryBytes": "memory", "NanoCPUs": "CPU"}

_COUNTED_KINDS_LABEL = "swarmhook.gpu.counted"
_DEVICE_KINDS_LABEL = "swarmhook.devices"
_GPU_COUNT_LABEL = "swarmhook.gpu.count"
# From Docker 29.7 the error is that of the pull itself.
_NO_IMAGE = re.compile(
    r"No such image|pull access denied|manifest (unknown|for .* not found)|no match(ing manifest| for platform)"
    r'|failed to (resolve reference|pull)|toomanyrequests|unauthorized: |no basic auth|(Get|Head) "https?://[^"]*/v2/'
)
# A Docker that ended during a start tries it again, though the first try may have begun the command.
_SECOND_START_MARKS = ("stale containerd", job_runs.SECOND_START)
_WAITING_STATES = frozenset(("new", "pending"))
# Swarm takes a task's resources back once it is past these states.
_HOLDING_STATES = frozenset(("assigned", "accepted", "preparing", "ready", "starting", "running"))


def amount(values: list[str]) -> int:
    count = resources.count_in(values)
    return len(set(values)) if count is None else count


def architecture_of(platform: Json | None) -> str:
    """The platform's processor under one spelling. A node uses the kernel's name for it, and an image uses Go's."""
    name = dig(platform, "Architecture") or ""
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(name, name)


def _role_in(task_spec: Json | None) -> Role | None:
    return _ROLES.get(dig(task_spec, "ContainerSpec", "Labels", ROLE_LABEL))


@dataclass
class Service:
    id: str
    name: str
    raw: Json

    @cached_property
    def template(self) -> Json:
        return dig(self.raw, "Spec", "TaskTemplate") or {}

    @cached_property
    def wants(self) -> dict[str, int]:
        listed = dig(self.template, "Resources", "Reservations", "GenericResources")
        return {kind: int(values[0]) for kind, values in resources.from_api(listed).items() if values[0].isdigit()}

    @property
    def constraints(self) -> list[str]:
        return dig(self.template, "Placement", "Constraints") or []

    @property
    def host_ports(self) -> set[str]:
        """The ports of its node that each task takes, such as "8888/tcp" for a notebook."""
        ports = dig(self.raw, "Spec", "EndpointSpec", "Ports") or ()
        fixed = [port for port in ports if port.get("PublishMode") == "host" and port.get("PublishedPort")]
        return {f"{port['PublishedPort']}/{port.get('Protocol', 'tcp')}" for port in fixed}

    @property
    def image(self) -> str:
        return dig(self.template, "ContainerSpec", "Image") or ""

    @property
    def role(self) -> Role | None:
        """None for a user's service."""
        return _role_in(self.template)

    @property
    def is_queued(self) -> bool:
        """Whether it is a job of swarmhook's queue."""
        return bool(self.label(JOB_LABEL))

    @property
    def is_job(self) -> bool:
        """Whether it has one of swarm's own job modes."""
        mode = dig(self.raw, "Spec", "Mode") or {}
        return "ReplicatedJob" in mode or "GlobalJob" in mode

    @property
    def replicas(self) -> int | None:
        """None unless it is a replicated service."""
        number: int | None = dig(self.raw, "Spec", "Mode", "Replicated", "Replicas")
        return number

    @property
    def changed(self) -> str:
        """When its specification last changed, by the managers' clock. Empty if it never has."""
        if not self.raw.get("PreviousSpec"):
            return ""
        return str(dig(self.raw, "UpdateStatus", "StartedAt") or self.raw.get("UpdatedAt"))

    @property
    def variables(self) -> dict[str, str]:
        return environment_of(dig(self.template, "ContainerSpec", "Env") or ())

    def label(self, key: str) -> str:
        return dig(self.raw, "Spec", "Labels", key) or ""


@dataclass(slots=True, eq=False)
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
    def image(self) -> str:
        return dig(self.raw, "Spec", "ContainerSpec", "Image") or ""

    @property
    def lacks_its_image(self) -> bool:
        """From Docker 29.7, a task whose registry is out of reach can stay "preparing" with its error for good."""
        return (self.has_failed or self.state == "preparing") and bool(_NO_IMAGE.search(self.error))

    @property
    def role(self) -> Role | None:
        """Read from the task itself, which outlives its service for a moment."""
        return _role_in(self.raw.get("Spec"))

    @property
    def container(self) -> str:
        return dig(self.raw, "Status", "ContainerStatus", "ContainerID") or ""

    @property
    def exit_code(self) -> int | None:
        code: int | None = dig(self.raw, "Status", "ContainerStatus", "ExitCode")
        return code

    @property
    def is_last(self) -> bool:
        """Whether swarm has finished with this task, and its service's policy starts no other in its place."""
        condition = dig(self.service.template, "RestartPolicy", "Condition")
        if self.state == "complete":
            return self.service.is_job or condition in ("none", "on-failure")
        return condition == "none" and (self.has_ended or not self.is_wanted)

    @property
    def created(self) -> str:
        """When it was created, by the managers' clock, as text that sorts by time."""
        return str(self.raw.get("CreatedAt"))

    @property
    def updated(self) -> float:
        """When its record last changed, by the managers' clock.

        That happens even after its end, whenever its node reconnects.
        """
        return times.parse_date(str(self.raw.get("UpdatedAt"))) or 0

    @property
    def state_since(self) -> float:
        """When it entered its state, by the clock of whoever set that, which as a rule is its node."""
        return times.parse_date(str(dig(self.raw, "Status", "Timestamp"))) or 0

    @property
    def place(self) -> object:
        """What a task has in common with its predecessors: a slot, or in a global service a node."""
        return self.raw.get("Slot") or self.node_id

    @property
    def assigned(self) -> Resources:
        """What swarm booked for it. The record stays when the task has ended."""
        return resources.from_api(self.raw.get("GenericResources"))

    def label(self, key: str) -> str:
        """One of its container's labels."""
        return dig(self.raw, "Spec", "ContainerSpec", "Labels", key) or ""

    def reserved(self, key: Measure) -> int:
        return dig(self.raw, "Spec", "Resources", "Reservations", key) or 0

    @property
    def never_started(self) -> bool:
        """Whether it has ended, and its command is known not to have run."""
        if any(mark in self.error for mark in _SECOND_START_MARKS):
            return False
        return self.has_ended and (not self.container or self.error.startswith("starting container failed"))

    @property
    def is_running(self) -> bool:
        return self.state == "running" and self.desired != "shutdown"

    @property
    def is_wanted(self) -> bool:
        """Whether swarm still wants it.

        In a job mode, a finished task stays wanted for as long as its service exists.
        """
        return self.desired in ("ready", "running", "complete")

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING_STATES and self.is_wanted

    @property
    def is_holding(self) -> bool:
        return self.state in _HOLDING_STATES

    @property
    def has_ended(self) -> bool:
        return not self.is_holding and self.state not in _WAITING_STATES

    @property
    def has_failed(self) -> bool:
        return self.state in ("failed", "rejected")


class Booking(NamedTuple):
    task: Task
    values: list[str]

    @property
    def amount(self) -> int:
        return amount(self.values)


@dataclass
class Node:
    id: str
    name: str
    state: str
    availability: str
    resources: Resources  # its generic resources, as swarm has them
    raw: Json
    tasks: list[Task] = field(default_factory=list)  # users'
    own_tasks: list[Task] = field(default_factory=list)  # swarmhook's
    bookings: dict[str, list[Booking]] = field(default_factory=dict)  # users' tasks, by kind

    @property
    def is_open(self) -> bool:
        return self.state == "ready" and self.availability == "active"

    @property
    def closed_as(self) -> str:
        """As in "drained", for a node that a person has closed to tasks."""
        return {"active": "", "drain": "drained"}.get(self.availability, "paused")

    @property
    def is_manager(self) -> bool:
        return bool(dig(self.raw, "Spec", "Role") == "manager")

    @property
    def is_leader(self) -> bool:
        return bool(dig(self.raw, "ManagerStatus", "Leader"))

    @property
    def address(self) -> str:
        """Where other nodes reach it. Swarm can have 0.0.0.0 as a manager's address, except for its own traffic."""
        as_manager = str(dig(self.raw, "ManagerStatus", "Addr") or "").rpartition(":")[0].strip("[]")
        return as_manager or dig(self.raw, "Status", "Addr") or self.name

    @property
    def changed(self) -> float:
        """When its record last changed, by the managers' clock.

        For a node that is down, it is no earlier than when it was marked so.
        """
        return times.parse_date(str(self.raw.get("UpdatedAt"))) or 0

    @property
    def architecture(self) -> str:
        return architecture_of(dig(self.raw, "Description", "Platform"))

    @property
    def engine_version(self) -> str:
        return dig(self.raw, "Description", "Engine", "EngineVersion") or ""

    @property
    def engine_labels(self) -> dict[str, str]:
        return dig(self.raw, "Description", "Engine", "Labels") or {}

    @cached_property
    def device_kinds(self) -> list[str]:
        """Those of its `gpu_kinds` that are no NVIDIA GPUs."""
        return ids.split_list(self.engine_labels.get(_DEVICE_KINDS_LABEL, ""))

    @cached_property
    def gpu_kinds(self) -> list[str]:
        """The kinds that swarmhook serves here.

        A count such as `small=2` does not show that, so the node's labels tell.
        """
        declared = [*ids.split_list(self.engine_labels.get(_COUNTED_KINDS_LABEL, "")), *self.device_kinds]
        found = [kind for kind, values in self.resources.items() if kind in declared or ids.names_gpus(kind, values)]
        if not found and _GPU_COUNT_LABEL in self.engine_labels and len(self.resources) == 1:
            return list(self.resources)
        return sorted(found)

    def size(self, key: Measure) -> int:
        return dig(self.raw, "Description", "Resources", key) or 0

    def is_counted(self, kind: str) -> bool:
        """Whether it advertises a number of the kind, in place of each unit's name."""
        return resources.count_in(self.resources.get(kind, [])) is not None

    def plainly_shares(self, kind: str) -> bool:
        """Whether it has more units of the kind than cards. Otherwise only its report tells."""
        if not self.is_counted(kind):
            return any(map(ids.is_slot, self.resources.get(kind, [])))
        cards = ids.whole_number(self.engine_labels.get(_GPU_COUNT_LABEL, ""))
        return cards is not None and self.total(kind) > cards

    def total(self, kind: str) -> int:
        return amount(self.resources.get(kind, []))

    def used(self, kind: str) -> int:
        """How many units of the kind users' tasks have booked."""
        booked = sum(booking.amount for booking in self.bookings.get(kind, ()))
        return min(booked, self.total(kind))

    def withheld(self, kind: str) -> int:
        """How many units of the kind placeholders have booked."""
        booked = sum(amount(task.assigned.get(kind, [])) for task in self.own_tasks if task.is_holding)
        return min(booked, self.total(kind) - self.used(kind)) if booked else 0

    def free(self, kind: str) -> int:
        return self.total(kind) - self.used(kind) - self.withheld(kind)

    def has_free(self, wants: dict[str, int]) -> bool:
        return all(self.free(kind) >= number for kind, number in wants.items())


@dataclass
class Swarm:
    nodes: list[Node]
    services: list[Service]  # users'
    tasks: list[Task]
    own_services: list[Service] = field(default_factory=list)  # swarmhook's
    own_tasks: list[Task] = field(default_factory=list)

    @cached_property
    def gpu_kinds(self) -> list[str]:
        return sorted({kind for node in self.nodes for kind in node.gpu_kinds})

    @cached_property
    def nvidia_kinds(self) -> list[str]:
        return sorted({kind for node in self.nodes for kind in node.gpu_kinds if kind not in node.device_kinds})

    @cached_property
    def kinds(self) -> list[str]:
        return sorted({kind for node in self.nodes for kind in node.resources})


def fetch(api: "docker.APIClient") -> Swarm:
    return build(api.nodes(), api.services(), api.tasks())  # type: ignore[no-untyped-call]


def fetch_own(api: "docker.APIClient") -> Swarm:
    """The nodes, with swarmhook's own services and no others. That is quick however long the queue is."""
    ours = {"label": ROLE_LABEL}
    return build(api.nodes(), api.services(ours), api.tasks(ours))  # type: ignore[no-untyped-call]


def build(raw_nodes: list[Json], raw_services: list[Json], raw_tasks: list[Json]) -> Swarm:
    nodes = {raw["ID"]: _node(raw) for raw in raw_nodes}
    services = {raw["ID"]: Service(raw["ID"], dig(raw, "Spec", "Name") or raw["ID"], raw) for raw in raw_services}
    swarm = Swarm(
        nodes=sorted(nodes.values(), key=lambda node: node.name),
        services=[service for service in services.values() if not service.role],
        tasks=[],
        own_services=[service for service in services.values() if service.role],
    )
    for raw in raw_tasks:
        service_id = raw.get("ServiceID", "")
        service = services.get(service_id) or Service(service_id, f"(removed service {service_id[:12]})", {})
        task = Task(raw["ID"], service, raw.get("NodeID", ""), raw["Status"]["State"], raw["DesiredState"], raw)
        _add_task(swarm, nodes.get(task.node_id), task)
    return swarm


def _node(raw: Json) -> Node:
    return Node(
        id=raw["ID"],
        name=dig(raw, "Description", "Hostname") or raw["ID"],
        state=dig(raw, "Status", "State") or "unknown",
        availability=dig(raw, "Spec", "Availability") or "active",
        resources=resources.from_api(dig(raw, "Description", "Resources", "GenericResources")),
        raw=raw,
    )


def _add_task(swarm: Swarm, node: Node | None, task: Task) -> None:
    if task.role:
        swarm.own_tasks.append(task)
        if node:
            node.own_tasks.append(task)
        return
    swarm.tasks.append(task)
    if not node:
        return
    node.tasks.append(task)
    if task.is_holding:
        for kind, values in task.assigned.items():
            node.bookings.setdefault(kind, []).append(Booking(task, values))
