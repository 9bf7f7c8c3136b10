"""From the flags of one run and the remembered choices to the choices that hold from now on."""

from dataclasses import dataclass, replace

from swarmhook.node.advertised import Advertised
from swarmhook.node.settings import Choices, Share
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import model_kinds
from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError, quoted
from swarmhook.runtime.shapes import Unreserved


@dataclass(frozen=True)
class Options:
    """None, or empty, where a flag was not given."""

    hook: bool | None = None
    unreserved: Unreserved | None = None
    by_model: bool | None = None
    kind: str = ""
    renames: tuple[tuple[str, str], ...] = ()  # an empty name takes a rename back
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    share: int = 0
    shares: tuple[tuple[str, int], ...] = ()


def apply(options: Options, old: Choices, inventory: Inventory, advertised: dict[str, Advertised]) -> Choices:
    selector = _Selector(inventory, advertised)
    starts_afresh = bool(options.kind or options.by_model)
    kinds = {} if starts_afresh else dict(old.kinds)
    for chosen, name in options.renames:
        if name in advertised and not selector.find(chosen) and not _names_a_card(chosen):
            continue  # the same command again, after it has renamed that kind
        gpus = selector.require(chosen, "--kind")
        whole_model = {gpu.uuid for gpu in gpus} == {uuid for uuid, model in selector.models.items() if model == chosen}
        for gpu in gpus:
            kinds.pop(gpu.uuid, None)
        # Remembering a model lets the name pass on to a replacement card.
        kinds.update(dict.fromkeys([chosen] if whole_model else [gpu.uuid for gpu in gpus], name))
        if not name:
            _release_from_model_names(kinds, gpus, selector.models)

    shares = {} if options.share == 1 else dict(old.shares)
    return replace(
        old,
        hook=old.hook if options.hook is None else options.hook,
        unreserved=options.unreserved or old.unreserved,
        by_model=(old.by_model and not options.kind) if options.by_model is None else options.by_model,
        kind=options.kind if starts_afresh else old.kind,
        kinds={key: name for key, name in kinds.items() if name},
        exclude=_excluded(options, old.exclude, selector),
        share=Share(options.share) if options.share else old.share,
        shares={**shares, **{kind: Share(slots) for kind, slots in options.shares}},
    )


def _names_a_card(chosen: str) -> bool:
    return ids.looks_like_gpu(chosen) or chosen.replace(":", "").isdigit()


def _release_from_model_names(kinds: dict[str, str], gpus: list[Gpu], models: dict[str, str]) -> None:
    released = {gpu.uuid for gpu in gpus}
    for model in {models[uuid] for uuid in released}:
        name = kinds.pop(model, "")
        for uuid in (uuid for uuid, other in models.items() if other == model and uuid not in released):
            kinds.setdefault(uuid, name)


def _excluded(options: Options, old: list[str], selector: "_Selector") -> list[str]:
    excluded = list(old)
    for chosen in options.include:
        gone = ids.matching(chosen, excluded)  # works for a card that has left the machine, too
        wanted = [] if gone else selector.require(chosen, "--include")
        remaining = []
        for entry in (entry for entry in excluded if entry not in gone):
            covered = selector.inventory.with_slices([entry])
            others = [gpu.uuid for gpu in covered if gpu not in wanted]
            remaining += [entry] if len(others) == len(covered) else others
        excluded = remaining
    for chosen in options.exclude:
        # A card is remembered as itself, so that it stays out whatever its MIG layout becomes.
        cards = selector.inventory.named(chosen)
        excluded += [gpu.uuid for gpu in (cards if len(cards) == 1 else selector.require(chosen, "--exclude"))]
    return list(dict.fromkeys(excluded))


class _Selector:
    """Finds GPUs by UUID, index, present kind or model kind."""

    def __init__(self, inventory: Inventory, advertised: dict[str, Advertised]) -> None:
        self.inventory = inventory
        self.models = model_kinds(inventory.usable)
        self._advertised = advertised

    def find(self, chosen: str) -> list[Gpu]:
        if chosen in self._advertised:
            return self.inventory.with_slices(ids.gpus_of(self._advertised[chosen].units))
        if len(self.inventory.named(chosen)) == 1:
            return self.inventory.with_slices([chosen])
        return [gpu for gpu in self.inventory.usable if self.models[gpu.uuid] == chosen.lower()]

    def require(self, chosen: str, flag: str) -> list[Gpu]:
        if found := self.find(chosen):
            return found
        how_many = "more than one GPU" if len(self.inventory.named(chosen)) > 1 else "no GPU on this node"
        known = "; ".join(f"{gpu.index} is {gpu.uuid} ({self.models[gpu.uuid]})" for gpu in self.inventory.usable[:8])
        raise SwarmhookError(f"{flag} {quoted(chosen)} names {how_many}", f"give an index, a UUID or a kind: {known}")
