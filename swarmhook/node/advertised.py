"""Which of this node's GPUs the advertised resources mean."""

from dataclasses import dataclass, field

from swarmhook.engine.resources import count_in, group
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import earlier_kinds, hints_at, model_kinds, sounds_like_a_model
from swarmhook.runtime import ids
from swarmhook.runtime.errors import Problem

from .choices import Choices, Share
from .settings import Settings


@dataclass
class Advertised:
    """One GPU kind in daemon.json, as this node's hardware sees it."""

    units: list[str] = field(default_factory=list)
    count: int | None = None
    shortened: dict[str, str] = field(default_factory=dict)  # full UUIDs, by the prefix or index written
    unknown: list[str] = field(default_factory=list)
    partitioned: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)  # another vendor's cards under the same kind
    repeated: bool = False


def advertised_gpus(entries: list[str], inventory: Inventory, settings: Settings) -> dict[str, Advertised]:
    models = model_kinds(inventory.usable)
    excluded = set(inventory.with_slices(settings.choices.exclude))
    found = {}
    for kind, values in group(entries).items():
        count = count_in(values)
        is_listed = ids.variable_of(kind) in settings.runtime["gpu_variables"]
        names_a_model = any(kind.lower() == model or (count and hints_at(kind, model)) for model in models.values())
        if not ids.names_gpus(kind, values, models, is_ours=is_listed or names_a_model):
            continue
        if count is None:
            found[kind] = _named(values, inventory)
            continue
        gpus = [gpu for gpu in meant_by(kind, inventory, settings.choices, is_advertised=True) if gpu not in excluded]
        found[kind] = Advertised(units_of(gpus, settings.choices.share_of(kind)), count)
    return found


def units_of(gpus: list[Gpu], share: Share | None) -> list[str]:
    """Swarm takes units in list order, so the slots are interleaved, which spreads tasks over the cards."""
    if not share or share.slots == 1:
        return [gpu.uuid for gpu in gpus]
    slots = {gpu.uuid: share.slots_on(gpu.memory_mib) for gpu in gpus}
    units = []
    for slot in range(max(slots.values(), default=0)):
        units += [ids.unit_of(uuid, slot) for uuid, number in slots.items() if slot < number]
    return units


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
            advertised.partitioned.append(matches[0].uuid)
        else:
            units.append(ids.unit_of(matches[0].uuid, slot))
            if matches[0].uuid != name:
                advertised.shortened[name] = matches[0].uuid
    advertised.units = list(dict.fromkeys(units))
    advertised.repeated = len(advertised.units) < len(units)
    return advertised


def meant_by(kind: str, inventory: Inventory, choices: Choices, *, is_advertised: bool) -> list[Gpu]:
    """The GPUs that a kind means when nothing names them, excluded ones too. Where its name leaves doubt, none.

    The first of these that fits any GPU decides: the operator's choice or the model's own kind; a hand-made name
    that hints at a model, such as a100; a name that is not about any model, such as gpu.
    """
    models = model_kinds(inventory.usable)
    earlier_models = earlier_kinds(inventory.usable)
    chosen = {
        uuid: choices.rename_of(uuid, model) or choices.kind_for(uuid, earlier_models[uuid])
        for uuid, model in models.items()
    }
    certain = [gpu for gpu in inventory.usable if (chosen[gpu.uuid] or models[gpu.uuid]).upper() == kind.upper()]
    if certain:
        return certain
    # Until Docker restarts, swarm goes on using a model's kind that has been renamed.
    # And a node keeps the name that an earlier release gave to a model.
    is_our_count = choices.counts and is_advertised
    unclaimed = [gpu for gpu in inventory.usable if not (is_our_count and chosen[gpu.uuid])]
    for names in (models, earlier_models):
        of_that_model = [gpu for gpu in unclaimed if names[gpu.uuid] == kind.lower()]
        if of_that_model:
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
