"""This node's GPUs as `configure` finds them, and under which kind and in how many slots each is advertised."""

from collections.abc import Iterable
from dataclasses import replace

from swarmhook.base import ids
from swarmhook.node import table
from swarmhook.node.advertised import Advertised
from swarmhook.node.choices import Choices, Share
from swarmhook.node.offers import WHOLE, Offers, divided
from swarmhook.node.settings import Settings
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import hints_at, model_kinds, sounds_like_a_model


class Hardware:
    def __init__(self, inventory: Inventory, settings: Settings, entries: list[str], offers: Offers) -> None:
        """`entries` are the generic resources in daemon.json, and `offers` says what they mean."""
        self.inventory = inventory
        self.table = table.build(inventory, settings, entries, offers)
        self.advertised = {kind: entry for kind, entry in self.table.gpu_kinds.items() if not _is_foreign(entry)}
        self._kinds: dict[str, list[str]] = {}
        offered: dict[str, Gpu] = {}
        for kind, entry in self.advertised.items():
            offered.update((gpu.uuid, gpu) for gpu in entry.offer.gpus)
            for gpu in (*entry.offer.gpus, *entry.offer.too_small):
                self._kinds.setdefault(gpu.uuid, []).append(kind)
        usable = {gpu.uuid for gpu in inventory.usable}
        # Counted cards that have gone, or have been put into MIG mode.
        self.absent = [gpu for uuid, gpu in offered.items() if uuid not in usable]
        self.models = {**model_kinds(self.absent), **model_kinds(inventory.usable)}

    def kinds_of(self, gpu: Gpu) -> list[str]:
        """Those that it is advertised under now."""
        return self._kinds.get(gpu.uuid, [])

    def is_counted(self, gpu: Gpu, kind: str) -> bool:
        return kind in self.kinds_of(gpu) and self.advertised[kind].count is not None

    def hand_made(self, kinds: Iterable[str]) -> list[str]:
        """Those of these kinds that are not the own kind of a model here."""
        models = set(self.models.values())
        return [kind for kind in kinds if kind not in models]

    @property
    def has_unknown_cards(self) -> bool:
        """Whether the driver counts a card that it cannot open, and that it has never described."""
        return not {gpu.index for gpu in self.inventory.gpus}.issuperset(self.inventory.unreadable)


def _is_foreign(entry: Advertised) -> bool:
    """Whether a kind such as gpu holds only another vendor's cards."""
    return bool(entry.foreign) and not (entry.units or entry.unknown or entry.partitioned)


Members = dict[str, list[Gpu]]  # by kind


def group(
    hardware: Hardware, old: Choices, choices: Choices, excluded: set[str], *, exact: bool, keeps_counts: bool
) -> Members:
    """The GPUs of each kind. Kinds that are advertised come first, and may be left with none.

    With `keeps_counts`, a card that is excluded or absent stays in its count, and a placeholder covers it.
    """
    naming = _Naming(hardware, old, choices, exact)
    members: Members = {kind: [] for kind in hardware.advertised}
    for gpu in (*hardware.inventory.usable, *hardware.absent):
        is_out = gpu.uuid in excluded or gpu in hardware.absent
        for kind in naming.kinds_of(gpu):
            if not is_out or (keeps_counts and hardware.is_counted(gpu, kind)):
                members.setdefault(kind, []).append(gpu)
    return members


class _Naming:
    """Services reserve kinds by name, so a GPU keeps the kind that it has unless the operator says otherwise."""

    def __init__(self, hardware: Hardware, old: Choices, choices: Choices, exact: bool) -> None:
        self._hardware = hardware
        self._old = old
        self._choices = choices
        self._exact = exact
        original = choices.original.kinds if choices.original else []
        # With --exact, a name that appeared after swarmhook came is a change to be put back.
        self._keepable = hardware.hand_made(original) if exact else [*hardware.advertised, *original]
        # A name given to particular GPUs is not for others. Release 0.2 recorded hand-made kinds that way too.
        private = {*old.kinds.values(), *choices.kinds.values()}
        if old.counts or exact:
            private -= set(original)
        self._open_kinds = [kind for kind in dict.fromkeys(self._keepable) if kind not in private]
        self._kinds_by_model: dict[str, set[tuple[str, ...]]] = {}
        for gpu in hardware.inventory.usable:
            if kept := self._kept(gpu):
                self._kinds_by_model.setdefault(hardware.models[gpu.uuid], set()).add(kept)

    def kinds_of(self, gpu: Gpu) -> tuple[str, ...]:
        model = self._hardware.models[gpu.uuid]
        if chosen := self._choices.kind_for(gpu.uuid, model):
            return (chosen,)
        if self._choices.by_model:
            return (model,)
        return self._kept(gpu) or self._kinds_of_a_new_gpu(gpu, model)

    def _kept(self, gpu: Gpu) -> tuple[str, ...]:
        """Its present kinds, but for one that it has from a rename, which may have been taken back."""
        renamed = self._old.rename_of(gpu.uuid, self._hardware.models[gpu.uuid])
        present = self._hardware.kinds_of(gpu)
        if self._exact:
            # A rename to a kind from before swarmhook is how release 0.2 recorded that kind under counts.
            return tuple(kind for kind in dict.fromkeys([*present, renamed]) if kind in self._keepable)
        return tuple(kind for kind in present if kind != renamed)

    def _kinds_of_a_new_gpu(self, gpu: Gpu, model: str) -> tuple[str, ...]:
        """Those of its twins; else a hand-made name for its model; else the node's one general kind; else its own."""
        of_twins = self._kinds_by_model.get(model, set())
        if len(of_twins) == 1:
            return next(iter(of_twins))
        if gpu.parent:
            return (model,)  # a MIG slice never takes over a card's kind
        for kind in self._open_kinds:
            if not ids.is_model_kind(kind) and hints_at(kind, model):
                return (kind,)
        if len(self._open_kinds) == 1 and not sounds_like_a_model(self._open_kinds[0]):
            return (self._open_kinds[0],)
        return (model,)


def share_of(kind: str, choices: Choices, advertised: dict[str, Advertised]) -> Share:
    """Where nothing was chosen, the slots that were advertised by hand stay."""
    if chosen := choices.share_of(kind):
        return chosen
    present = advertised[kind].offer.share if kind in advertised else WHOLE
    return WHOLE if present.mib else present


def with_shares_following(members: Members, hardware: Hardware, choices: Choices, given: set[str]) -> Choices:
    """A new kind is shared as its GPUs were, if they all were alike and its share is not among those `given`."""
    before = {kind: share_of(kind, choices, hardware.advertised) for kind in hardware.advertised}
    shares = dict(choices.shares)
    for kind, gpus in members.items():
        if kind in hardware.advertised or kind in given:
            continue
        inherited = {before[earlier] for gpu in gpus for earlier in hardware.kinds_of(gpu)}
        if len(inherited) == 1 and inherited != {choices.share_of(kind) or WHOLE}:
            shares[kind] = inherited.pop()
    return replace(choices, shares=shares)


def arrange(
    members: Members, hardware: Hardware, choices: Choices, excluded: set[str], *, exact: bool, keeps_counts: bool
) -> Offers:
    """The kinds that have anything to offer. A GPU that is too small for one slot is left out."""
    offers = {}
    for name, gpus in members.items():
        share = share_of(name, choices, {} if exact else hardware.advertised)
        present = hardware.advertised.get(name, Advertised())
        offer = divided(_in_present_order(gpus, present), share)
        if choices.counts:
            count = len(offer.units)
            # The count may include a card that went before any offer was stored, and that nobody can name.
            # Nor does it fall where a card has fewer slots because the driver keeps more of its memory.
            has_same_cards = {gpu.uuid for gpu in present.offer.gpus} <= {gpu.uuid for gpu in gpus}
            if keeps_counts and has_same_cards and present.offer.share == share:
                count = max(count, present.count or 0)
            offer = replace(offer, count=count)
        elif hardware.has_unknown_cards and present.count is None:
            # An advertised UUID that is missing may be the card that cannot be opened. Dropping it would cost a
            # restart now, and another when it is back.
            missing = [unit for unit in present.unknown if ids.is_full_uuid(ids.gpu_of(unit))]
            offer = replace(offer, unreadable_units=[unit for unit in missing if ids.gpu_of(unit) not in excluded])
        if offer.units or offer.count:
            offers[name] = offer
    return offers


def _in_present_order(gpus: list[Gpu], present: Advertised) -> list[Gpu]:
    """The same cards keep their order, so that a card that has gone for a while changes no file."""
    order = [gpu.uuid for gpu in (*present.offer.gpus, *present.offer.too_small)]
    if present.count is None or sorted(order) != sorted(gpu.uuid for gpu in gpus):
        return gpus
    return sorted(gpus, key=lambda gpu: order.index(gpu.uuid))
