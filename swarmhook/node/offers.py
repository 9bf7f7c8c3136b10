"""What each kind means: its cards, and how they are divided. A count in daemon.json cannot say that.

`configure` stores the offers that Docker's next start will advertise. If the running dockerd advertises others, it also
pins those, so that nothing changes under swarm's feet before the restart.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from swarmhook.base import files, ids, limits, paths
from swarmhook.engine.dockerd import Process
from swarmhook.formats import store
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import model_kind
from swarmhook.runtime import snapshot

from .choices import Share

PINNED = paths.RUN + "/offer.json"
WHOLE = Share(slots=1)


@dataclass(frozen=True)
class Offer:
    gpus: list[Gpu]
    share: Share = WHOLE
    count: int | None = None  # None where Docker names the units. It may include units of cards that nobody knows.
    unreadable_units: list[str] = field(default_factory=list)  # named by Docker, on cards that nobody can describe

    too_small: list[Gpu] = field(default_factory=list)  # they have no slot of this size, and keep their kind

    @property
    def is_of_devices(self) -> bool:
        """Then each of its `gpus` has only a name."""
        return not all(ids.is_gpu(gpu.uuid) for gpu in self.gpus)

    @property
    def units(self) -> list[str]:
        """Swarm takes units in list order, so the slots are interleaved, which spreads tasks over the cards."""
        if self.share == WHOLE:
            return [*(gpu.uuid for gpu in self.gpus), *self.unreadable_units]
        slots = {gpu.uuid: self.share.slots_on(gpu) for gpu in self.gpus}
        units = []
        for slot in range(max(slots.values(), default=0)):
            units += [ids.unit_of(uuid, slot) for uuid, number in slots.items() if slot < number]
        return [*units, *self.unreadable_units]


Offers = dict[str, Offer]  # by kind


@dataclass(frozen=True)
class Pin:
    resources: list[str]  # as KIND=VALUE
    offers: Offers


def divided(gpus: list[Gpu], share: Share) -> Offer:
    with_slots = [gpu for gpu in gpus if share.slots_on(gpu)]
    return Offer(with_slots, share, too_small=[gpu for gpu in gpus if gpu not in with_slots])


def entries_of(offers: Offers) -> list[str]:
    """For daemon.json."""
    entries = []
    for kind, offer in offers.items():
        entries += [f"{kind}={value}" for value in (offer.units if offer.count is None else [offer.count])]
    return entries


def replacements(offers: Offers, inventory: Inventory, excluded: Collection[str]) -> dict[str, Gpu]:
    """By the UUID of a counted card that has gone, a card of its model that has come and is in no offer."""
    offered = {gpu.uuid for offer in offers.values() for gpu in (*offer.gpus, *offer.too_small)}
    new = [gpu for gpu in inventory.usable if gpu.name and gpu.uuid not in offered and gpu.uuid not in excluded]
    counted = [gpu for offer in offers.values() if offer.count is not None for gpu in offer.gpus]
    found = {}
    for gone in (gpu for gpu in counted if gpu.uuid not in inventory.by_uuid):
        model = model_kind(gone.name, gone.memory_mib)
        twin = next((gpu for gpu in new if model_kind(gpu.name, gpu.memory_mib) == model), None)
        if twin and gone.uuid not in found:
            found[gone.uuid] = twin
            new.remove(twin)
    return found


def with_cards_replaced(offers: Offers, replaced: dict[str, Gpu]) -> Offers:
    return {
        kind: replace(offer, gpus=[replaced.get(gpu.uuid, gpu) for gpu in offer.gpus]) for kind, offer in offers.items()
    }


@dataclass(frozen=True)
class _StoredGpu:
    """Without what can change at any boot, such as its index."""

    uuid: str
    model: str
    memory_mib: int | None
    parent: str
    reserved_mib: int = 0


@dataclass(frozen=True)
class _StoredOffer:
    count: int | None
    slots: int
    slot_mib: int
    gpus: list[_StoredGpu]

    def __post_init__(self) -> None:
        if not (self.slot_mib >= limits.KIB or (not self.slot_mib and 0 < self.slots <= limits.SLOTS)):
            raise ValueError("no such share")


@dataclass(frozen=True)
class _File:
    kinds: dict[str, _StoredOffer]
    # Only a pin has these.
    resources: list[str] = field(default_factory=list)
    dockerd: Any = None


_FORMAT = store.Format(
    _File,
    fix="run 'sudo swarmhook configure', which writes it anew",
    opens_later_versions=True,
    indent=2,
    converter=store.strict_converter(numbers=range(limits.SLOTS * limits.MIB)),
)


def _file_of(offers: Offers) -> _File:
    kinds = {}
    for kind, offer in offers.items():
        gpus = [
            # It can change with the driver, so it is stored only where the slots depend on it.
            _StoredGpu(gpu.uuid, gpu.name, gpu.memory_mib, gpu.parent, gpu.reserved_mib if offer.share.mib else 0)
            for gpu in (*offer.gpus, *offer.too_small)
        ]
        kinds[kind] = _StoredOffer(offer.count, offer.share.slots, offer.share.mib, gpus)
    return _File(kinds)


def _offers_in(file: _File) -> Offers:
    offers = {}
    for kind, entry in file.kinds.items():
        gpus = [
            Gpu(gpu.uuid, gpu.model, "", gpu.memory_mib, parent=gpu.parent, reserved_mib=gpu.reserved_mib)
            for gpu in entry.gpus
        ]
        offers[kind] = replace(divided(gpus, Share(entry.slots, entry.slot_mib)), count=entry.count)
    return offers


def encode(offers: Offers) -> bytes:
    return _FORMAT.encode(_file_of(offers))


def decode(data: bytes | None, name: str) -> Offers:
    return {} if data is None else _offers_in(_FORMAT.decode(data, name))


def load(root: str) -> Offers:
    return decode(files.read_if_present(root + paths.OFFER, limits.STATE_FILE), root + paths.OFFER)


def pin(root: str, dockerd: Process, pinned: Pin) -> None:
    file = replace(_file_of(pinned.offers), resources=pinned.resources, dockerd=_identity(dockerd))
    files.replace(root + PINNED, _FORMAT.encode(file))


def pinned(root: str, dockerd: Process | None) -> Pin | None:
    """A pin holds only for the dockerd that it was made for."""
    data = files.read_if_present(root + PINNED, 2 * limits.STATE_FILE)
    if data is None or dockerd is None:
        return None
    file = _FORMAT.decode(data, root + PINNED)
    return Pin(file.resources, _offers_in(file)) if file.dockerd == _identity(dockerd) else None


def _identity(dockerd: Process) -> object:
    """Each start writes the pid file anew, and a reload leaves it alone."""
    return [dockerd.pid, snapshot.stamp(dockerd.pid_file) if dockerd.pid_file else None]
