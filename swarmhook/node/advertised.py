"""Which of this node's GPUs the advertised resources mean."""

from collections import Counter
from dataclasses import dataclass, field, replace

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.engine.resources import count_in, group
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import hints_at, model_kinds, sounds_like_a_model

from .choices import Choices, Share
from .offers import WHOLE, Offer, Offers, divided
from .settings import Settings


@dataclass
class Advertised:
    """One GPU kind that Docker advertises, as this node's hardware sees it."""

    offer: Offer = field(default_factory=lambda: Offer([]))
    units: list[str] = field(default_factory=list)  # on the usable cards that the driver lists
    shortened: dict[str, str] = field(default_factory=dict)  # full UUIDs, by the prefix or index written
    unknown: list[str] = field(default_factory=list)
    partitioned: list[str] = field(default_factory=list)  # units
    foreign: list[str] = field(default_factory=list)  # another vendor's cards under the same kind
    repeated: bool = False

    @property
    def count(self) -> int | None:
        return self.offer.count

    @property
    def all_units(self) -> list[str]:
        """Swarm goes on handing out a card that has gone or been partitioned."""
        gone = [unit for unit in self.unknown if ids.is_full_uuid(ids.gpu_of(unit))]
        return list(dict.fromkeys([*self.units, *self.partitioned, *gone]))


def advertised_gpus(
    entries: list[str], inventory: Inventory, settings: Settings, offers: Offers
) -> dict[str, Advertised]:
    """`offers` says what the counts mean. One that it does not explain was set up by hand, and is guessed at."""
    models = model_kinds(inventory.usable)
    found = {}
    for kind, values in group(entries).items():
        count = count_in(values)
        is_listed = kind in offers or ids.variable_of(kind) in settings.runtime["gpu_variables"]
        names_a_model = any(kind.lower() == model or (count and hints_at(kind, model)) for model in models.values())
        if not ids.names_gpus(kind, values, models, is_ours=is_listed or names_a_model):
            continue
        if count is None:
            found[kind] = entry = _named(values, inventory)
            share = offers[kind].share if kind in offers else settings.choices.share_of(kind)
            entry.offer = _offer_of_named_units(entry, share, inventory)
            if kind in offers:
                entry.offer = replace(entry.offer, too_small=offers[kind].too_small)
        else:
            offer = offers.get(kind) or _guessed_offer(kind, count, inventory, settings.choices)
            found[kind] = entry = _named(offer.units, inventory)
            entry.offer = replace(offer, count=count)
    return found


def _offer_of_named_units(entry: Advertised, share: Share | None, inventory: Inventory) -> Offer:
    """The names show the slots, but not their size."""
    slots_by_gpu = Counter(ids.gpu_of(unit) for unit in entry.all_units if ids.is_slot(unit))
    if not share or not share.mib or not slots_by_gpu:
        share = Share(slots=max(slots_by_gpu.values(), default=1))
    return Offer([inventory.by_uuid[uuid] for uuid in ids.gpus_of(entry.units)], share)


def _guessed_offer(kind: str, count: int, inventory: Inventory, choices: Choices) -> Offer:
    """An excluded card is in it only if the count is still too high without it."""
    offer = divided(meant_by(kind, inventory, choices, is_advertised=True), choices.share_of(kind) or WHOLE)
    excluded = inventory.with_slices(choices.exclude)
    without_excluded = replace(offer, gpus=[gpu for gpu in offer.gpus if gpu not in excluded])
    return offer if len(without_excluded.units) < count else without_excluded


def _named(values: list[str], inventory: Inventory) -> Advertised:
    advertised = Advertised()
    units = []
    for item in ids.split_list(",".join(values)):
        name, slot = ids.parse_unit(item)
        matches = inventory.named(name)
        if ids.is_amd(item):
            advertised.foreign.append(item)
        elif len(matches) != 1:
            advertised.unknown.append(item)
        elif matches[0].mig_mode:
            advertised.partitioned.append(ids.unit_of(matches[0].uuid, slot))
        else:
            units.append(ids.unit_of(matches[0].uuid, slot))
            if matches[0].uuid != name:
                advertised.shortened[name] = matches[0].uuid
    advertised.units = list(dict.fromkeys(units))
    advertised.repeated = len(advertised.units) < len(units)
    return advertised


def meant_by(kind: str, inventory: Inventory, choices: Choices, *, is_advertised: bool) -> list[Gpu]:
    """The GPUs that a kind means when no offer says, excluded ones too. Where its name leaves doubt, none.

    The first of these that fits any GPU decides: the operator's choice or the model's own kind; a hand-made name
    that hints at a model, such as a100; a name that is not about any model, such as gpu.
    """
    models = model_kinds(inventory.usable)
    chosen = {uuid: choices.kind_for(uuid, model) for uuid, model in models.items()}
    certain = [gpu for gpu in inventory.usable if (chosen[gpu.uuid] or models[gpu.uuid]).upper() == kind.upper()]
    if certain:
        return certain
    is_our_count = choices.counts and is_advertised
    unclaimed = [gpu for gpu in inventory.usable if not (is_our_count and chosen[gpu.uuid])]
    if of_that_model := [gpu for gpu in unclaimed if models[gpu.uuid] == kind.lower()]:
        return of_that_model

    cards = whole_cards(inventory)
    adopted = choices.original.kinds if choices.original else []
    if is_advertised or kind.upper() in map(str.upper, adopted):
        hinted = [gpu for gpu in cards if hints_at(kind, models[gpu.uuid])]
        if hinted:
            return hinted

    # `configure` knew this kind's cards, so if none is left, another must not take their place.
    if (choices.counts or kind.lower() in map(str.lower, choices.kinds.values())) and not ids.is_generic_kind(kind):
        return []
    is_one_model = len(set(models.values())) == 1 and all(gpu.name for gpu in inventory.usable)
    if is_advertised:
        matches_every_gpu = is_one_model or not sounds_like_a_model(kind)
    else:
        matches_every_gpu = ids.is_generic_kind(kind) or (is_one_model and not sounds_like_a_model(kind))
    return cards if matches_every_gpu else []


def whole_cards(inventory: Inventory) -> list[Gpu]:
    """On a node that has nothing else, the MIG slices."""
    return [gpu for gpu in inventory.usable if not gpu.parent] or inventory.usable


def possible_gpu_resources(entries: list[str], advertised: dict[str, Advertised]) -> list[Problem]:
    """The resources that sound like GPUs, but are not taken for them."""
    return [
        Problem(
            f"{kind}={values[0]} names no model in this machine, so its tasks count as reserving no GPU",
            f"if it means GPUs, add {ids.variable_of(kind)} to swarm-resources and run 'sudo swarmhook configure'",
        )
        for kind, values in group(entries).items()
        if kind not in advertised and ids.names_gpus(kind, values)
    ]
