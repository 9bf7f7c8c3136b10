"""Which of this node's GPUs the advertised resources mean."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from swarmhook.engine.resources import count_in, group, names_gpus
from swarmhook.nvidia.gpus import Inventory
from swarmhook.nvidia.kinds import hints_at, model_kinds, sounds_like_a_model
from swarmhook.runtime import ids, limits

from .settings import Settings


@dataclass
class Advertised:
    """One GPU kind in daemon.json, as this node's hardware sees it."""

    units: list[str] = field(default_factory=list)
    count: int | None = None
    shortened: dict[str, str] = field(default_factory=dict)  # full UUIDs, by the prefix or index written
    unknown: list[str] = field(default_factory=list)
    partitioned: list[str] = field(default_factory=list)
    repeated: bool = False


def advertised_gpus(entries: list[str], inventory: Inventory, settings: Settings) -> dict[str, Advertised]:
    models = model_kinds(inventory.usable)
    found = {}
    for kind, values in group(entries).items():
        count = count_in(values)
        by_name = ids.variable_of(kind) in settings.runtime["gpu_variables"] or any(
            kind.lower() == model or (count and hints_at(kind, model)) for model in models.values()
        )
        by_value = any(ids.looks_like_gpu(value) or ids.gpu_of(value) in models for value in values)
        if not (by_value or ids.is_generic_kind(kind) or (by_name and (count or 0) <= limits.SLOTS)):
            continue
        if count is None:
            found[kind] = _named(values, inventory)
        else:
            found[kind] = Advertised(_countable(kind, inventory, settings, is_advertised=True), count)
    return found


def _named(values: list[str], inventory: Inventory) -> Advertised:
    advertised, by_uuid, units = Advertised(), inventory.by_uuid, []
    for item in (item for value in values for item in ids.split_list(value)):
        name, _, slot_text = item.partition("::")
        matches = [by_uuid[name]] if name in by_uuid else inventory.named(name)
        if len(matches) != 1:
            advertised.unknown.append(item)
        elif matches[0].mig_mode:
            advertised.partitioned.append(matches[0].uuid)
        else:
            uuid, slot = matches[0].uuid, ids.whole_number(slot_text)
            units.append(uuid if slot is None else f"{uuid}::{slot}")
            if uuid != name:
                advertised.shortened[name] = uuid
    advertised.units = list(dict.fromkeys(units))
    advertised.repeated = len(advertised.units) < len(units)
    return advertised


def _countable(kind: str, inventory: Inventory, settings: Settings, *, is_advertised: bool) -> list[str]:
    """The GPUs that a count can mean when nothing names them. Where the name leaves doubt, none."""
    choices, models, usable = settings.choices, model_kinds(inventory.usable), inventory.usable
    whole_cards = [gpu for gpu in usable if not gpu.parent] or usable
    is_one_model = len(set(models.values())) == 1 and all(gpu.name for gpu in usable)
    if is_advertised:
        means_any = is_one_model or not sounds_like_a_model(kind)
    else:
        means_any = ids.is_generic_kind(kind) or (is_one_model and not sounds_like_a_model(kind))
    is_hand_made = is_advertised or kind.upper() in map(str.upper, choices.original.kinds if choices.original else ())

    meanings = (
        [gpu for gpu in usable if choices.kind_for(gpu.uuid, models[gpu.uuid]).upper() == kind.upper()],
        [gpu for gpu in usable if models[gpu.uuid] == kind.lower()],
        [gpu for gpu in whole_cards if is_hand_made and hints_at(kind, models[gpu.uuid])],
        whole_cards if means_any else [],
    )
    excluded = inventory.with_slices(choices.exclude)
    return [gpu.uuid for gpu in next(filter(None, meanings), []) if gpu not in excluded]


def doubts(entries: list[str], advertised: dict[str, Advertised]) -> Iterator[tuple[str, str]]:
    """A problem and its fix for each resource that sounds like GPUs but is not taken for them."""
    for kind, values in group(entries).items():
        if kind not in advertised and names_gpus(kind, values):
            yield (
                f"{kind}={values[0]} names no model in this machine, so its tasks count as reserving no GPU",
                f"if it means GPUs, add {ids.variable_of(kind)} to swarm-resources and run 'sudo swarmhook configure'",
            )


def pools(advertised: dict[str, Advertised], inventory: Inventory, settings: Settings) -> dict[str, list[str]]:
    """The units from which each variable's counts and replacements are drawn."""
    excluded = {gpu.uuid for gpu in inventory.with_slices(settings.choices.exclude)}
    found: dict[str, list[str]] = {}
    for kind, entry in advertised.items():
        pool = found.setdefault(ids.variable_of(kind), [])
        pool[:] = dict.fromkeys([*pool, *(unit for unit in entry.units if ids.gpu_of(unit) not in excluded)])
    for variable in settings.runtime["gpu_variables"]:
        if variable not in found:
            kind = variable.removeprefix(ids.VARIABLE_PREFIX)
            found[variable] = _countable(kind, inventory, settings, is_advertised=False)
    return found
