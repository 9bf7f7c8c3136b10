"""Swarm's generic resources, `KIND=VALUE`: its rules for them, and which GPUs they mean."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from swarmhook.runtime import ids, limits
from swarmhook.runtime.errors import quoted

from .gpus import Gpu, Inventory
from .kinds import model_kinds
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
        by_name = ids.variable_of(kind) in settings.runtime["listed"] or kind.lower() in models.values()
        by_value = any(ids.looks_like_gpu(value) or ids.gpu_of(value) in models for value in values)
        if not (by_value or ids.is_generic_kind(kind) or (by_name and (count or 0) <= limits.SLOTS)):
            continue
        if count is None:
            found[kind] = _named(values, inventory)
        else:
            pool = _countable(kind, inventory, settings, trust_name=len(set(models.values())) == 1)
            found[kind] = Advertised([gpu.uuid for gpu in pool], count)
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


def _countable(kind: str, inventory: Inventory, settings: Settings, trust_name: bool = False) -> list[Gpu]:
    """The GPUs that a count can mean when nothing names them. A model's kind never means another model."""
    excluded, models = inventory.with_slices(settings.choices.exclude), model_kinds(inventory.usable)
    allowed = [gpu for gpu in inventory.usable if gpu not in excluded]
    if kind.lower() in models.values() or (ids.is_model_kind(kind) and not trust_name):
        return [gpu for gpu in allowed if models[gpu.uuid] == kind.lower()]
    return [gpu for gpu in allowed if not gpu.parent] or allowed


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
            found[variable] = [gpu.uuid for gpu in _countable(kind, inventory, settings)]
    return found
