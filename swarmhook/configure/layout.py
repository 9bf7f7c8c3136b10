"""Which GPU is advertised under which kind, and in how many slots. Pure."""

from collections import Counter
from dataclasses import dataclass, field, replace

from swarmhook.node.advertised import Advertised, units_of
from swarmhook.node.choices import Choices, Share
from swarmhook.nvidia.gpus import Gpu
from swarmhook.nvidia.kinds import earlier_kinds, hints_at, model_kinds, sounds_like_a_model
from swarmhook.runtime import ids

from .hardware import Hardware

WHOLE = Share(slots=1)

Members = dict[str, list[Gpu]]  # by kind


@dataclass(frozen=True)
class Kind:
    gpus: list[Gpu]
    share: Share
    unreadable_units: list[str] = field(default_factory=list)  # advertised, of cards that the driver cannot describe

    @property
    def units(self) -> list[str]:
        return [*units_of(self.gpus, self.share), *self.unreadable_units]

    @property
    def number_of_gpus(self) -> int:
        return len(self.gpus) + len(ids.gpus_of(self.unreadable_units))


Layout = dict[str, Kind]


def group(hardware: Hardware, old: Choices, choices: Choices, excluded: set[str], *, exact: bool) -> Members:
    """The GPUs of each kind. Kinds that are advertised come first, and may be left with none."""
    naming = _Naming(hardware, old, choices, exact)
    members: Members = {kind: [] for kind in hardware.advertised}
    for gpu in hardware.inventory.usable:
        if gpu.uuid in excluded:
            continue
        for kind in naming.kinds_of(gpu):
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
        # A name given to particular GPUs is not for others. With counts, hand-made kinds are recorded that way too.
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
            # A rename to a kind from before swarmhook is how that kind is recorded under counts and sizes.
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
    units = advertised[kind].units if kind in advertised else []
    slots_by_gpu = Counter(ids.gpu_of(unit) for unit in units if ids.is_slot(unit))
    return Share(slots=max(slots_by_gpu.values(), default=1))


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


def arrange(members: Members, hardware: Hardware, choices: Choices, excluded: set[str], *, exact: bool) -> Layout:
    """The kinds that have anything to offer. A GPU that is too small for one slot is left out."""
    layout = {}
    for name, gpus in members.items():
        share = share_of(name, choices, {} if exact else hardware.advertised)
        with_slots = [gpu for gpu in gpus if share.slots_on(gpu.memory_mib)]
        # An advertised UUID that is missing may be the card that cannot be opened. Dropping it would cost a restart
        # now, and another when it is back.
        unreadable = []
        if hardware.has_unknown_cards and name in hardware.advertised and not choices.counts:
            missing = [unit for unit in hardware.advertised[name].unknown if ids.is_full_uuid(ids.gpu_of(unit))]
            unreadable = [unit for unit in missing if ids.gpu_of(unit) not in excluded]
        if with_slots or unreadable:
            layout[name] = Kind(with_slots, share, unreadable)
    return layout


def with_members_recorded(members: Members, layout: Layout, hardware: Hardware, choices: Choices) -> Choices:
    """Remembers what daemon.json will not say: with counts, every GPU's kind and slots, and else a left-out GPU's kind.

    A GPU is recorded by its model where all of that model agree, so that a replacement card takes its place.
    """
    # As the runtime has them, which does not know what the node has advertised before.
    models = model_kinds(hardware.inventory.usable)
    earlier_models = earlier_kinds(hardware.inventory.usable)
    kinds_by_gpu: dict[str, list[str]] = {}
    kinds_by_model: dict[str, set[str]] = {}
    for name, gpus in members.items():
        for gpu in gpus:
            kinds_by_gpu.setdefault(gpu.uuid, []).append(name)
            if gpu.uuid not in choices.kinds:
                kinds_by_model.setdefault(models[gpu.uuid], set()).add(name)
    advertised = {gpu.uuid for kind in layout.values() for gpu in kind.gpus}
    whole_cards = {gpu.uuid for gpus in members.values() for gpu in gpus if not gpu.parent}

    kinds = dict(choices.kinds)
    for name, gpus in members.items():
        # Once one GPU is recorded under a kind, its count means only those that are.
        is_unrecorded_and_general = ids.is_generic_kind(name) and name not in choices.kinds.values()
        if choices.counts and is_unrecorded_and_general and {gpu.uuid for gpu in gpus} == whole_cards:
            continue  # such a count means every card, and will mean a new one too
        for gpu in gpus:
            model = models[gpu.uuid]
            chosen = choices.rename_of(gpu.uuid, model) or choices.kind_for(gpu.uuid, earlier_models[gpu.uuid])
            is_evident = name == (chosen or model)
            is_in_daemon_json = gpu.uuid in advertised and not choices.counts
            if is_evident or is_in_daemon_json or len(kinds_by_gpu[gpu.uuid]) > 1:
                continue
            stands_for_its_model = kinds_by_model[model] == {name} and hardware.models[gpu.uuid] == model
            kinds[model if stands_for_its_model else gpu.uuid] = name

    shares = dict(choices.shares)
    for name, kind in layout.items():
        if choices.counts and kind.share != (choices.share_of(name) or WHOLE):
            shares[name] = kind.share
    return replace(choices, kinds=kinds, shares=shares)
