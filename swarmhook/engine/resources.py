"""Swarm's generic resources, `KIND=VALUE`, and its rules for them."""

import re
from collections.abc import Iterable
from typing import Any

from swarmhook.base.words import quoted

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
