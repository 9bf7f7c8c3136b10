"""Swarm's generic resources, `KIND=VALUE`: its rules for them, and which GPUs they mean."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from swarmhook.runtime import ids, limits
from swarmhook.runtime.errors import quoted

from .gpus import Inventory
from .kinds import hints_at, model_kinds, sounds_like_a_model
from .settings import Settings

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")

Resources = dict[str, list[str]]


def kind_of(entry: str) -> str:
    return entry.partition("=")[0].strip()


def group(entries: Iterable[str]) -> Resources:
    grouped: Resources = {}
    for entry in entries:
        grouped.setdefault(kind_of(entry), []).append(entry.partition("=")[2].strip())
    return grouped


def from_api(items: list[dict[str, Any]] | None) -> Resources:
    """The same, from the form in which Docker's API gives them. It leaves out a count of 0."""
    grouped: Resources = {}
    for item in items or ():
        spec = item.get("NamedResourceSpec") or item.get("DiscreteResourceSpec") or {}
        grouped.setdefault(spec.get("Kind", ""), []).append(str(spec.get("Value", 0)))
    return grouped


def count_in(values: list[str]) -> int | None:
    """Swarm reads a kind's only value as a count if it is an integer."""
    return int(values[0]) if len(values) == 1 and _INTEGER.fullmatch(values[0]) else None


def rejections(entries: list[str]) -> list[str]:
    """Why dockerd would refuse to start with these."""
    problems = [f"{quoted(entry)} must have exactly one '='" for entry in entries if entry.count("=") != 1]
    for kind, values in group(entry for entry in entries if entry.count("=") == 1).items():
        numbers = [value for value in values if _INTEGER.fullmatch(value)]
        if numbers and len(values) > 1:
            problems.append(f"{quoted(kind)} has several values, so none may be a number, as {numbers[0]} is")
        elif numbers and int(numbers[0]) < 0:
            problems.append(f"{quoted(kind)} has the negative count {numbers[0]}")
    return problems


def names_gpus(kind: str, values: list[str]) -> bool:
    """Judged by its looks alone, for nodes other than this one."""
    if ids.is_generic_kind(kind) or any(map(ids.looks_like_gpu, values)):
        return True
    return ids.is_model_kind(kind) and (count_in(values) or 0) <= limits.SLOTS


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
        by_name = ids.variable_of(kind) in settings.runtime["listed"] or any(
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
    is_hand_made = is_advertised or kind.upper() in map(str.upper, choices.before.get("kinds", ()))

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
    for variable in settings.runtime["listed"]:
        if variable not in found:
            kind = variable.removeprefix(ids.VARIABLE_PREFIX)
            found[variable] = _countable(kind, inventory, settings, is_advertised=False)
    return found
