"""A card: one GPU, MIG slice or other device of a node, with its state and everyone on it.

These records travel in a node's report. A figure that the driver does not give is None, never 0.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.base.shapes import CardRow, Delivery
from swarmhook.base.words import counted, gpu_name
from swarmhook.formats.store import NOT_STORED
from swarmhook.runtime import docker_records

LOOK_FOR_IT = "look for it in 'lspci', and for Xid or RmInitAdapter in 'sudo dmesg'"


@dataclass
class Holder:
    """A container that has a lease on a card."""

    container: str
    name: str = ""
    service: str = ""
    stack: str = ""
    task: str = ""  # swarm's id for it
    slots: int = 1
    since: int = 0
    memory_mib: int = 0  # what it reserved, on a card that is shared by size
    memory_used_mib: int | None = None
    idle_seconds: int | None = None
    idle_at_least: bool = False  # nobody was watching before that, so it may have been idle for longer
    is_open: bool = False  # it came by --gpus or --device, and shares the card with others that did
    owner: str = ""  # of a job
    has_a_dead_node: bool = False  # its device has come back under another number
    lost_pid: int = 0  # its first process, if Docker does not know that it runs
    units: list[str] = field(default_factory=list, metadata=NOT_STORED)  # on this card

    @property
    def short_name(self) -> str:
        return docker_records.short_name(self.name, self.task) or self.container[:12]

    @property
    def stop_command(self) -> str:
        return f"sudo kill -9 {self.lost_pid}" if self.lost_pid else f"docker stop {self.short_name}"

    @property
    def uses_too_much(self) -> bool:
        return 0 < self.memory_mib < (self.memory_used_mib or 0)


@dataclass
class User:
    """A container or a process that can or does use a card without a lease."""

    route: str  # how it came by the card
    container: str = ""
    name: str = ""
    service: str = ""
    pid: int = 0
    user: str = ""
    command: str = ""
    memory_used_mib: int | None = None

    @property
    def short_name(self) -> str:
        return self.name or self.container[:12]


@dataclass(frozen=True)
class Process:
    pid: int  # in the host's PID namespace
    memory_used_mib: int | None
    container: str = ""
    user: str = ""  # empty if the process has ended, or is hidden from this user
    command: str = ""  # without its arguments, which can hold secrets and block a reader while the process is stuck


@dataclass
class Card:
    uuid: str  # empty for a card that the driver has never been able to name
    state: str
    index: str = ""  # "1", "1:0" for a slice, or empty if the driver does not list it
    model: str = ""
    parent: str = ""  # the card of a MIG slice
    memory_mib: int | None = None
    kinds: list[str] = field(default_factory=list)
    slots: int = 0  # 0 if it is not advertised, and 1 if it is not shared
    slot_mib: int = 0  # 0 unless it is shared by size
    reason: str = ""  # why it is not ready
    since: int = 0  # when it was cordoned or failed, or 0
    # `look` fills in these.
    health_known: bool = False
    why_health_unknown: str = ""
    unheeded_fault: str = ""  # what the driver holds against it while it is still in service
    utilisation: int | None = None  # percent
    memory_used_mib: int | None = None
    free_slots: int = 0  # what the allocator could give out
    paths: list[str] = field(default_factory=list)  # of a device
    holders: list[Holder] = field(default_factory=list)
    users: list[User] = field(default_factory=list)
    processes: list[Process] | None = field(default=None, metadata=NOT_STORED)
    # Only a container's start needs these.
    minor: int | None = field(default=None, metadata=NOT_STORED)
    pci: str = field(default="", metadata=NOT_STORED)
    brand: str = field(default="", metadata=NOT_STORED)
    arch: str = field(default="", metadata=NOT_STORED)
    links: dict[str, int] = field(default_factory=dict, metadata=NOT_STORED)  # empty if all pairs are alike

    @property
    def name(self) -> str:
        return gpu_name(self.index, self.uuid, self.model)

    @property
    def handle(self) -> str:
        """What to call it in a command."""
        return self.index or self.uuid.replace(" ", ",")

    @property
    def delivery(self) -> Delivery:
        return ids.delivery_of(self.uuid)

    @property
    def is_gpu(self) -> bool:
        """Whether it is an NVIDIA GPU or a slice of one."""
        return ids.is_gpu(self.uuid)

    @property
    def held_slots(self) -> int:
        """Those who share an open card hold all of it between them."""
        if any(holder.is_open for holder in self.holders):
            return max(self.slots, 1)
        return sum(holder.slots for holder in self.holders)

    def as_row(self) -> CardRow:
        """For the create path, which cannot afford to import dataclasses."""
        return cast(CardRow, {key: getattr(self, key) for key in CardRow.__annotations__})


def shortfall(kind: str, count: int | None, cards: Iterable[Card]) -> Problem | None:
    """Where Docker advertises more of a kind than its cards, in any state, account for."""
    of_kind = [card for card in cards if kind in card.kinds]
    units = sum(card.slots for card in of_kind)
    if count is None or count <= units:
        return None
    advertises = f"Docker is set to advertise {kind}={count}"
    lower = "drain this node and run 'sudo swarmhook configure --restart'"
    if any(card.slot_mib for card in of_kind):
        message = f"{advertises}, but only {units} fit beside the memory that the driver keeps for itself"
        return Problem(message, f"the rest are withheld; to drop them, {lower}", "warn")
    gpus = counted(len(of_kind), "GPU") + (f", {counted(units, 'slot')}" if units > len(of_kind) else "")
    fix = f"if a card is missing, {LOOK_FOR_IT}. Otherwise {lower}"
    return Problem(f"{advertises}, but the driver lists only {gpus} of that kind", fix)
