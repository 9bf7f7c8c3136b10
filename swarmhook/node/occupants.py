"""Everyone on each card: those who hold it, and those who can or do use it with no reservation."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import ids
from swarmhook.runtime.shapes import Device, Json, Lease

from . import access, processes
from .access import Access, Way
from .processes import GpuProcess
from .survey import Survey


@dataclass(frozen=True)
class Identity:
    """A container. All but its id is empty where Docker could not be asked."""

    id: str
    name: str = ""
    service: str = ""
    stack: str = ""
    task: str = ""  # swarm's id for it

    @property
    def short_name(self) -> str:
        return short_name(self.id, self.name, self.task)


@dataclass(frozen=True)
class Holder:
    container: Identity
    units: list[str]  # on this card
    since: int  # 0 if unknown
    memory_mib: int  # what it reserved, on a card that is shared by size
    memory_used_mib: int | None
    processes: list[GpuProcess]


@dataclass(frozen=True)
class User:
    """A container with no lease on this card, or one process outside any container."""

    way: Way | None  # None if it runs on the card, and no running container's spec explains how
    container: Identity | None
    memory_used_mib: int | None
    processes: list[GpuProcess]


@dataclass(frozen=True)
class Occupants:
    holders: list[Holder] = field(default_factory=list)
    users: list[User] = field(default_factory=list)
    processes: list[GpuProcess] | None = None  # everyone's; None if the driver does not say


def short_name(container: str, name: str, task: str) -> str:
    """As an operator knows it: `train.1` for a task."""
    return name.removesuffix(f".{task}") or container[:12]


def identify(listed: Json) -> Identity:
    """From an entry in Docker's list of containers."""
    labels = listed.get("Labels") or {}
    names = listed.get("Names") or [""]
    return Identity(
        id=listed["Id"],
        name=min(names, key=lambda name: name.count("/")).lstrip("/"),  # a link adds a name with two slashes
        service=labels.get("com.docker.swarm.service.name") or labels.get("com.docker.compose.service", ""),
        stack=labels.get("com.docker.stack.namespace") or labels.get("com.docker.compose.project", ""),
        task=labels.get("com.docker.swarm.task.id", ""),
    )


def find(node: Survey, leases: list[Lease], containers: Iterable[Json], readings: Readings) -> dict[str, Occupants]:
    """For each key of the device table, and for any leased GPU that the table lacks. It only reads files."""
    known = {listed["Id"]: identify(listed) for listed in containers}
    accesses = access.of_running_containers(node, leases)
    leased = ids.gpus_of(unit for lease in leases for unit in lease["units"])
    by_uuid = readings.by_uuid
    found = {}
    for gpu in dict.fromkeys([*node.table.devices, *leased]):
        listed = by_uuid[gpu].processes if gpu in by_uuid else None
        running = None if listed is None else [processes.identify(node.root, process) for process in listed]
        card = _Card(gpu, known, running)
        holders = card.holders(leases)
        entitled = _entitled(gpu, leases, node.table.devices)
        found[gpu] = Occupants(holders, card.users(accesses, entitled), running)
    return found


def _entitled(gpu: str, leases: list[Lease], devices: dict[str, Device]) -> set[str]:
    """The containers that hold this GPU, or a slice of it, which comes with the card's own node."""
    family = {gpu, *(uuid for uuid, device in devices.items() if device["parent"] == gpu)}
    return {lease["container"] for lease in leases if family.intersection(ids.gpus_of(lease["units"]))}


class _Card:
    def __init__(self, gpu: str, known: dict[str, Identity], running: list[GpuProcess] | None) -> None:
        self._gpu = gpu
        self._known = known
        self._running = running

    def holders(self, leases: list[Lease]) -> list[Holder]:
        holders = []
        for lease in sorted(leases, key=lambda lease: lease["units"]):
            units = [unit for unit in lease["units"] if ids.gpu_of(unit) == self._gpu]
            if not units:
                continue
            container = lease["container"]
            holder = Holder(
                container=self._identity(container),
                units=units,
                since=lease["since"],
                memory_mib=lease["memory_mib"],
                memory_used_mib=self._memory_of(container),
                processes=self._processes_of(container),
            )
            holders.append(holder)
        return holders

    def users(self, accesses: list[Access], entitled: set[str]) -> list[User]:
        ways: dict[str, Way | None] = {each.container: each.way for each in accesses if self._gpu in each.gpus}
        outside = []
        for process in self._running or ():
            if process.container:
                ways.setdefault(process.container, None)
            else:
                outside.append(User(None, None, process.memory_mib, [process]))
        inside = [
            User(way, self._identity(container), self._memory_of(container), self._processes_of(container))
            for container, way in ways.items()
            if container not in entitled
        ]
        return [*sorted(inside, key=_name), *outside]

    def _identity(self, container: str) -> Identity:
        return self._known.get(container) or Identity(container)

    def _processes_of(self, container: str) -> list[GpuProcess]:
        return [process for process in self._running or () if process.container == container]

    def _memory_of(self, container: str) -> int | None:
        """A process that cannot be identified could be anyone's."""
        if self._running is None or any(not process.user for process in self._running):
            return None
        return processes.memory_of(self._processes_of(container))


def _name(user: User) -> str:
    return user.container.short_name if user.container else ""
