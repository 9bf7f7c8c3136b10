"""GPUs as plain values."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from swarmhook.runtime import ids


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
    unreadable: str = ""  # why NVML cannot open it now; the rest is then from the last time that it could
    links: dict[str, int] = field(default_factory=dict, compare=False)  # a score for each other card, by UUID


@dataclass(frozen=True)
class Inventory:
    gpus: list[Gpu]
    driver: str = ""
    cuda: str = ""
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by index
    wake_seconds: float = field(default=0, compare=False)  # how long the driver took to answer

    @property
    def usable(self) -> list[Gpu]:
        """What a container can be given: a card in MIG mode works only through its slices."""
        return [gpu for gpu in self.gpus if not gpu.mig_mode]

    @cached_property
    def by_uuid(self) -> dict[str, Gpu]:
        return {gpu.uuid: gpu for gpu in self.gpus}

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
