"""From the flags of one run and the remembered choices to the choices that hold from now on."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from swarmhook.base import ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Inject, Unreserved
from swarmhook.base.words import quoted
from swarmhook.node.choices import FORMAT, Choices, Share
from swarmhook.nvidia.gpus import Gpu

from .layout import Hardware

T = TypeVar("T")

_GPUS_IN_A_MESSAGE = 8


@dataclass(frozen=True)
class Flags:
    """None, or empty, where a flag was not given."""

    exact: bool = False  # what is not given returns to its default
    hook: bool | None = None
    counts: bool | None = None
    monitor: bool | None = None
    limit_memory: bool | None = None
    unreserved: Unreserved | None = None
    inject: Inject | None = None
    by_model: bool | None = None
    kind: str = ""
    renames: tuple[tuple[str, str], ...] = ()  # which GPUs, and their name; an empty name takes a rename back
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    share: Share | None = None
    shares: dict[str, Share] = field(default_factory=dict)
    devices: tuple[tuple[str, str], ...] = ()  # a kind, and a device to add to it; with none, the kind is taken back

    @property
    def replaces_kinds(self) -> bool:
        return bool(self.kind or self.by_model)


def apply(flags: Flags, remembered: Choices, hardware: Hardware, *, is_at_boot: bool) -> Choices:
    """Each flag replaces or adds to what is remembered. With --exact, no choice is remembered."""
    base = Choices(original=remembered.original) if flags.exact else remembered
    # A name that was given to one card passes to the card that has taken its place.
    new_uuids = {uuid: gpu.uuid for uuid, gpu in hardware.table.replaced.items()}
    base = replace(base, kinds={new_uuids.get(key, key): name for key, name in base.kinds.items()})
    if flags.exact or not remembered.original:
        base = replace(base, exclude=[*base.exclude, *_display_cards(hardware, flags)])
    if flags.replaces_kinds:
        base = replace(base, kind=flags.kind, kinds={}, by_model=False)
    if flags.share == Share(slots=1):
        base = replace(base, shares={})

    devices = dict(base.devices)
    for kind, device in flags.devices:
        devices[kind] = list(dict.fromkeys([*devices.get(kind, ()), device])) if device else []
    shares = {kind: share for kind, share in base.shares.items() if devices.get(kind) != []}
    selector = _Selector(hardware, models_first=flags.exact)
    return replace(
        base,
        format=remembered.format if is_at_boot and remembered.original else FORMAT,
        monitor=_given_or(flags.monitor, base.monitor),
        hook=_given_or(flags.hook, base.hook),
        counts=_given_or(flags.counts, base.counts),
        limit_memory=_given_or(flags.limit_memory, base.limit_memory),
        unreserved=flags.unreserved or base.unreserved,
        inject=flags.inject or base.inject,
        by_model=_given_or(flags.by_model, base.by_model),
        kinds=_renamed(flags, base.kinds, selector),
        exclude=_excluded(flags, base.exclude, remembered.exclude, selector),
        share=flags.share or base.share,
        shares={**shares, **flags.shares},
        devices={kind: given for kind, given in devices.items() if given},
    )


def _given_or(given: T | None, otherwise: T) -> T:
    return otherwise if given is None else given


def is_display_card(model: str) -> bool:
    """The small card that drives a DGX Station's screen, and is not meant for work."""
    return "dgx display" in model.lower()


def _display_cards(hardware: Hardware, flags: Flags) -> list[str]:
    """Those to leave out. One that the operator has advertised by hand stays, as does a node's only card."""
    usable = hardware.inventory.usable
    if all(is_display_card(gpu.name) for gpu in usable):
        return []
    wanted: set[str] = set()
    for entry in hardware.advertised.values():
        if not flags.exact and (entry.count is None or entry.count >= len(entry.units)):
            wanted.update(ids.gpus_of(entry.units))
    return [gpu.uuid for gpu in usable if is_display_card(gpu.name) and gpu.uuid not in wanted]


def _renamed(flags: Flags, remembered: dict[str, str], selector: "_Selector") -> dict[str, str]:
    """Names by UUID or by model kind."""
    models = selector.hardware.models
    kinds = dict(remembered)
    given: dict[frozenset[str], str] = {}
    for chosen, name in flags.renames:
        is_done = name in selector.hardware.advertised and not selector.find(chosen) and not _names_a_card(chosen)
        if is_done and name in kinds.values():
            continue  # the same command again, after it has renamed that kind
        gpus = selector.require(name if is_done else chosen, "--kind")
        if given.setdefault(frozenset(gpu.uuid for gpu in gpus), name) != name:
            raise SwarmhookError(f"--kind gives {quoted(chosen)} two different kinds", "give each GPU one")
        for gpu in gpus:
            kinds.pop(gpu.uuid, None)
        of_that_model = {uuid for uuid, model in models.items() if model == chosen}
        if {gpu.uuid for gpu in gpus} == of_that_model:
            kinds[chosen] = name  # so that the name passes on to a replacement card
        else:
            kinds.update((gpu.uuid, name) for gpu in gpus)
        if not name:
            _release_from_model_names(kinds, gpus, models)
    return {key: name for key, name in kinds.items() if name}


def _names_a_card(chosen: str) -> bool:
    return ids.looks_like_gpu(chosen) or chosen.replace(":", "").isdigit()


def _release_from_model_names(kinds: dict[str, str], gpus: list[Gpu], models: dict[str, str]) -> None:
    """A name that was given to a whole model stays with that model's other cards."""
    released = {gpu.uuid for gpu in gpus}
    names = {model: kinds.pop(model, "") for model in {models[uuid] for uuid in released}}
    for uuid, model in models.items():
        if model in names and uuid not in released:
            kinds.setdefault(uuid, names[model])


def _excluded(flags: Flags, base: list[str], remembered: list[str], selector: "_Selector") -> list[str]:
    excluded = list(base)
    for chosen in flags.include:
        excluded = _without(chosen, excluded, selector)
    for chosen in flags.exclude:
        devices = selector.hardware.table.named(chosen)
        if len(devices) == 1:
            # A card is remembered as itself, so that it stays out whatever its MIG layout becomes.
            excluded.append(devices[0].uuid or devices[0].index)
        elif not devices and (gone := ids.matching(chosen, remembered)):
            excluded += gone
        else:
            uuids = [gpu.uuid for gpu in selector.require(chosen, "--exclude")]
            if flags.exact and chosen.lower() not in selector.hardware.models.values():
                raise SwarmhookError(
                    f"with --exact, --exclude {quoted(chosen)} would work only once, since it takes that kind away",
                    "use " + " ".join(f"--exclude {uuid}" for uuid in uuids),
                )
            excluded += uuids
    return list(dict.fromkeys(excluded))


def _without(chosen: str, excluded: list[str], selector: "_Selector") -> list[str]:
    """The exclusions that are left after --include. It works for a card that has left the machine, too."""
    names = {chosen, *ids.matching(chosen, excluded)}
    devices = selector.hardware.table.named(chosen)
    if len(devices) == 1:
        names |= {devices[0].uuid, devices[0].index}
    is_known = len(devices) == 1 or not names.isdisjoint(excluded)
    wanted = selector.find(chosen) if is_known else selector.require(chosen, "--include")

    remaining = []
    for entry in excluded:
        if entry in names:
            continue
        covered = selector.hardware.inventory.with_slices([entry])
        others = [gpu.uuid for gpu in covered if gpu not in wanted]
        remaining += [entry] if len(others) == len(covered) else others
    return remaining


class _Selector:
    """Finds GPUs by UUID, index, present kind or model kind."""

    def __init__(self, hardware: Hardware, *, models_first: bool) -> None:
        """With `models_first`, a model's kind means all of that model, whichever of them it advertises now."""
        self.hardware = hardware
        self._models_first = models_first

    def find(self, chosen: str) -> list[Gpu]:
        usable = self.hardware.inventory.usable
        of_that_model = [gpu for gpu in usable if self.hardware.models[gpu.uuid] == chosen.lower()]
        if chosen in self.hardware.advertised and not (self._models_first and of_that_model):
            return [gpu for gpu in usable if chosen in self.hardware.kinds_of(gpu)]
        devices = self.hardware.table.named(chosen)
        if len(devices) == 1:
            return self.hardware.inventory.with_slices([devices[0].uuid])
        return of_that_model

    def require(self, chosen: str, flag: str) -> list[Gpu]:
        if found := self.find(chosen):
            return found
        devices = self.hardware.table.named(chosen)
        if len(devices) == 1:
            raise SwarmhookError(f"{flag} {quoted(chosen)} names a GPU that cannot be used: {devices[0].reason}")
        how_many = "more than one GPU" if devices else "no GPU on this node"
        gpus = self.hardware.inventory.usable[:_GPUS_IN_A_MESSAGE]
        known = "; ".join(f"{gpu.index} is {gpu.uuid} ({self.hardware.models[gpu.uuid]})" for gpu in gpus)
        raise SwarmhookError(f"{flag} {quoted(chosen)} names {how_many}", f"give an index, a UUID or a kind: {known}")
