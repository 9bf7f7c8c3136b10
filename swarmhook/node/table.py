"""The table of a node's cards, each with its kinds and its state. Pure.

Everything that needs to know what a GPU is, or whether it may be given out, reads this table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from swarmhook.base import ids
from swarmhook.base.shapes import CardRow, Pool, State
from swarmhook.engine.resources import count_in, group, kind_of
from swarmhook.nvidia.gpus import Gpu, Inventory

from .advertised import Advertised, advertised_gpus, meant_by, whole_cards
from .cards import Card
from .offers import WHOLE, Offer, Offers, replacements, with_cards_replaced
from .settings import TABLE, Settings
from .withdrawals import Withdrawal

NOT_LISTED = "the driver no longer lists it"


@dataclass(frozen=True)
class Table:
    cards: dict[str, Card]  # by UUID, by a device's name, or by index for a GPU that has never been read
    pools: dict[str, Pool]  # by variable
    kinds: dict[str, Advertised]
    gpu_variables: list[str]  # those that a container may use
    other_resources: list[str]  # variables of advertised resources that swarmhook does not serve
    replaced: dict[str, Gpu]  # each new card that has taken the place of a counted one, by the old one's UUID

    @cached_property
    def gpus(self) -> dict[str, Card]:
        """Only the cards that NVIDIA's driver answers for."""
        return {key: card for key, card in self.cards.items() if card.is_gpu}

    @cached_property
    def gpu_kinds(self) -> dict[str, Advertised]:
        return {kind: entry for kind, entry in self.kinds.items() if not entry.offer.is_of_devices}

    @cached_property
    def rows(self) -> dict[str, CardRow]:
        """The cards as the create path knows them."""
        return {uuid: card.as_row() for uuid, card in self.cards.items() if card.uuid}

    @property
    def has_sized_slots(self) -> bool:
        return any(pool["slot_mib"] for pool in self.pools.values())

    def named(self, name: str) -> list[Card]:
        """The cards that an index, a UUID or the start of one could mean."""
        if not name:
            return []
        uuids = ids.matching(name, [card.uuid for card in self.cards.values()])
        return [card for card in self.cards.values() if card.index == name or card.uuid in uuids]

    def with_slices(self, uuid: str) -> list[Card]:
        return [card for card in self.cards.values() if uuid and uuid in (card.uuid, card.parent)]

    def units(self, kind: str) -> list[str]:
        """Every unit that is advertised under this kind, whatever its state."""
        entry = self.kinds.get(kind)
        return entry.all_units if entry else []


def build(
    inventory: Inventory,
    settings: Settings,
    entries: list[str],
    offers: Offers,
    cordons: Mapping[str, Withdrawal] | None = None,
    failures: Mapping[str, Withdrawal] | None = None,
) -> Table:
    """`entries` are Docker's generic resources, as KIND=VALUE. A device that is not there is among the failures."""
    counts = {kind: count_in(values) for kind, values in group(entries).items()}
    device_kinds = {
        kind: Advertised(replace(offer, count=counts[kind]), offer.units)
        for kind, offer in offers.items()
        if offer.is_of_devices and counts.get(kind) is not None
    }
    # Even where the offer is lost, a device's kind must never be guessed to mean GPUs.
    of_devices = {*(kind for kind, offer in offers.items() if offer.is_of_devices), *settings.choices.devices}
    entries = [entry for entry in entries if kind_of(entry) not in of_devices]
    excluded = [gpu.uuid for gpu in inventory.with_slices(settings.choices.exclude)]
    replaced = replacements(offers, inventory, excluded)
    advertised = advertised_gpus(entries, inventory, settings, with_cards_replaced(offers, replaced))
    other_resources = [ids.variable_of(kind) for kind in group(entries) if kind not in advertised]
    gpus = _with_missing_cards(inventory, advertised)
    devices = [device for entry in device_kinds.values() for device in entry.offer.gpus]
    kinds = {**advertised, **device_kinds}
    kept_out = {
        gpu.uuid or gpu.index for name in filter(None, settings.choices.exclude) for gpu in Inventory(gpus).named(name)
    }
    cards = {
        each.uuid or each.index: _card(each, *_state_of(each, kept_out, cordons or {}, failures or {}))
        for each in (*gpus, *devices)
    }
    _drop_links_that_tell_nothing(cards)
    for kind, entry in kinds.items():
        _note_kind(cards, kind, _pool(kind, entry.all_units, entry.offer))

    pools = _pools(kinds)
    if not offers:
        guessed = _guessed_pools(inventory, settings, advertises_any=bool(advertised))
        for kind in of_devices:
            guessed.pop(ids.variable_of(kind), None)
        pools = {**guessed, **pools}
    elif ids.ANY_GPU in settings.runtime["gpu_variables"]:
        pools.setdefault(ids.ANY_GPU, _pool_of("gpu", Offer(whole_cards(inventory))))
    gpu_variables = list(settings.runtime["gpu_variables"])
    is_configured = bool(gpu_variables) or TABLE in settings.data
    if is_configured and ids.ANY_GPU not in (*pools, *other_resources):
        gpu_variables.append(ids.ANY_GPU)
        pools[ids.ANY_GPU] = _pool_of("gpu", Offer([gpu for gpu in inventory.usable if not gpu.parent]))

    return Table(cards, pools, kinds, gpu_variables, other_resources, replaced)


def _with_missing_cards(inventory: Inventory, advertised: dict[str, Advertised]) -> list[Gpu]:
    """The inventory's GPUs, and what little is known of those that are advertised or counted but not in it."""
    known = inventory.by_uuid
    described = {gpu.uuid: gpu for entry in advertised.values() for gpu in entry.offer.gpus}
    offered = ids.gpus_of(unit for entry in advertised.values() for unit in entry.all_units)
    gone = [described.get(uuid) or Gpu(uuid, "", "") for uuid in offered if uuid not in known]
    missing = [replace(gpu, unreadable=NOT_LISTED) for gpu in gone]
    indices = {gpu.index for gpu in inventory.gpus}
    nameless = [
        Gpu("", "", index, unreadable=reason) for index, reason in inventory.unreadable.items() if index not in indices
    ]
    if len(missing) == len(nameless) == 1:
        return [*inventory.gpus, replace(missing[0], index=nameless[0].index, unreadable=nameless[0].unreadable)]
    return [*inventory.gpus, *nameless, *missing]


def _state_of(
    gpu: Gpu, excluded: set[str], cordons: Mapping[str, Withdrawal], failures: Mapping[str, Withdrawal]
) -> tuple[State, str, int]:
    """With why, and since when. A slice shares its card's fate. A failure is news, so it hides a cordon."""
    if (gpu.uuid or gpu.index) in excluded or gpu.parent in excluded:
        return "excluded", "'swarmhook configure --exclude' keeps it out", 0
    if failure := failures.get(gpu.uuid) or failures.get(gpu.parent):
        return "failed", failure.reason, failure.since
    if gpu.unreadable == NOT_LISTED:
        return "failed", NOT_LISTED, 0
    if gpu.unreadable:
        return "failed", f"the driver cannot open it ({gpu.unreadable})", 0
    if cordon := cordons.get(gpu.uuid) or cordons.get(gpu.parent):
        return "cordoned", cordon.reason, cordon.since
    if gpu.mig_mode:
        return "partitioned", "it is in MIG mode, so only its slices can be used", 0
    return "ready", "", 0


def _card(gpu: Gpu, state: State, reason: str, since: int) -> Card:
    return Card(
        uuid=gpu.uuid,
        state=state,
        reason=reason,
        since=since,
        index=gpu.index,
        model=gpu.name,
        parent=gpu.parent,
        memory_mib=gpu.memory_mib,
        minor=gpu.minor,
        pci=gpu.pci,
        brand=gpu.brand,
        arch=gpu.arch,
        links=dict(gpu.links),
    )


def _drop_links_that_tell_nothing(cards: dict[str, Card]) -> None:
    """Where all pairs are alike, as behind an NVSwitch, the allocator need not compare them."""
    if len({score for card in cards.values() for score in card.links.values()}) == 1:
        for card in cards.values():
            card.links = {}


def _note_kind(cards: dict[str, Card], kind: str, pool: Pool) -> None:
    for uuid, slots in pool["slots"].items():
        card = cards[uuid]
        card.kinds.append(kind)
        card.slots = max(card.slots, len(slots), 1)
        if slots and pool["slot_mib"]:
            card.slot_mib = pool["slot_mib"]


def _pool(kind: str, units: list[str], offer: Offer) -> Pool:
    slots: dict[str, list[int]] = {}
    for unit in units:
        uuid, slot = ids.parse_unit(unit)
        slots.setdefault(uuid, [])
        if slot is not None:
            slots[uuid].append(slot)
    missing = max((offer.count or 0) - len(units), 0)
    is_of_gpus = not offer.is_of_devices
    return {"kind": kind, "is_of_gpus": is_of_gpus, "slots": slots, "slot_mib": offer.share.mib, "missing": missing}


def _pool_of(kind: str, offer: Offer) -> Pool:
    return _pool(kind, offer.units, offer)


def _pools(advertised: dict[str, Advertised]) -> dict[str, Pool]:
    """Each variable's devices. Those that are out of service are among them, so that a refusal can say why."""
    kinds_by_variable: dict[str, list[str]] = {}
    for kind in advertised:
        # Two kinds that differ only in letter case reach a task as one variable.
        kinds_by_variable.setdefault(ids.variable_of(kind), []).append(kind)
    pools = {}
    for variable, kinds in kinds_by_variable.items():
        units = dict.fromkeys(unit for kind in kinds for unit in advertised[kind].all_units)
        pools[variable] = _pool(kinds[0], list(units), advertised[kinds[0]].offer)
    return pools


def _guessed_pools(inventory: Inventory, settings: Settings, *, advertises_any: bool) -> dict[str, Pool]:
    """For the listed variables of a node that was set up by hand, whose engine need not advertise anything."""
    choices = settings.choices
    # Only a kind of this node is shared. Docker may still advertise it, though daemon.json cannot be read.
    own_kinds = [choices.kind, *choices.kinds.values(), *choices.shares]
    if choices.original and not advertises_any:
        own_kinds += choices.original.kinds
    pools = {}
    for variable in settings.runtime["gpu_variables"]:
        kind = variable.removeprefix(ids.VARIABLE_PREFIX).lower()
        if variable == ids.ANY_GPU and kind not in map(str.lower, own_kinds):
            offer = Offer(whole_cards(inventory))
        else:
            offer = Offer(meant_by(kind, inventory, choices, is_advertised=False), choices.share_of(kind) or WHOLE)
        pools[variable] = _pool_of(kind, offer)
    return pools
