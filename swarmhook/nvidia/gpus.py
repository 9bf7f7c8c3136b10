"""GPUs as plain values."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from swarmhook.base import ids
from swarmhook.formats.store import NOT_STORED

Fault = Literal["lost", "needs_reset"]
Hindrance = Literal["prohibited", "no_fabric"]  # why no CUDA program can start on a sound card


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    uuid: str
    name: str
    index: str  # "1", or "1:0" for a slice
    memory_mib: int | None = None
    minor: int | None = None
    parent: str = ""
    mig_mode: bool = False
    brand: str = ""
    arch: str = ""
    instance: str = ""  # a slice's place in the driver, such as "gi3/ci0"
    pci: str = ""  # as the kernel writes it: 0000:3b:00.0
    persistence: bool | None = None
    reserved_mib: int = 0  # the part of its memory that the driver keeps for itself
    unreadable: str = ""  # why NVML cannot open it now; the rest is then from the last time that it could
    links: dict[str, int] = field(default_factory=dict, compare=False)  # a score for each other card, by UUID
    # The rest is true only of the moment, and None where the driver does not say. A slice has no health of its own.
    # The fault is what a call on this card failed with, and a recovery action of 0 means "nothing to do".
    fault: Fault | None = field(default=None, compare=False, metadata=NOT_STORED)
    recovery_action: int | None = field(default=None, compare=False, metadata=NOT_STORED)
    remap_failed: bool | None = field(default=None, compare=False, metadata=NOT_STORED)
    has_worn_sram: bool | None = field(default=None, compare=False, metadata=NOT_STORED)
    hindrance: Hindrance | None = field(default=None, compare=False, metadata=NOT_STORED)
    utilisation: int | None = field(default=None, compare=False, metadata=NOT_STORED)  # percent
    memory_used_mib: int | None = field(default=None, compare=False, metadata=NOT_STORED)
    # Each pid with its memory. A process on a slice is listed there only.
    processes: list[tuple[int, int | None]] | None = field(default=None, compare=False, metadata=NOT_STORED)
    only_drawing: list[int] = field(default_factory=list, compare=False, metadata=NOT_STORED)  # pids that use no CUDA

    @property
    def usable_mib(self) -> int:
        return max((self.memory_mib or 0) - self.reserved_mib, 0)


@dataclass(frozen=True)
class Inventory:
    gpus: list[Gpu]
    driver: str = ""
    cuda: str = ""
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by index
    wake_seconds: float = field(default=0, compare=False)  # how long the driver took to answer
    faults: dict[str, Fault] = field(default_factory=dict, compare=False, metadata=NOT_STORED)  # of the unreadable

    @property
    def usable(self) -> list[Gpu]:
        """What a container can be given: a card in MIG mode works only through its slices."""
        return [gpu for gpu in self.gpus if not gpu.mig_mode]

    @cached_property
    def by_uuid(self) -> dict[str, Gpu]:
        return {gpu.uuid: gpu for gpu in self.gpus}

    @property
    def sleeping(self) -> list[Gpu]:
        """The cards that each question to the driver starts and stops again."""
        return [gpu for gpu in self.gpus if gpu.persistence is False and not gpu.processes]

    def card_of(self, uuid: str, index: str) -> Gpu | None:
        """What the driver said of a card. One that it cannot open tells no UUID, so it is known by its index."""
        gpu = self.by_uuid.get(uuid)
        if gpu and not gpu.unreadable:
            return gpu
        index = index.partition(":")[0]
        if index in self.unreadable:
            return Gpu("", "", index, unreadable=self.unreadable[index], fault=self.faults.get(index))
        return None

    def named(self, name: str) -> list[Gpu]:
        """The GPUs that an index, a UUID or the start of one could mean."""
        if name in self.by_uuid:
            return [self.by_uuid[name]]
        uuids = ids.matching(name, self.by_uuid)
        return [gpu for gpu in self.gpus if gpu.index == name or gpu.uuid in uuids]

    def with_slices(self, names: Iterable[str]) -> list[Gpu]:
        """The usable GPUs behind these names, where a card stands for its slices."""
        uuids = {gpu.uuid for name in names for gpu in self.named(name)}
        return [gpu for gpu in self.usable if gpu.uuid in uuids or gpu.parent in uuids]
