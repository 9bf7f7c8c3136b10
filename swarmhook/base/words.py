"""Wording that messages share, and safe ways to show other people's text."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import TypeVar

    T = TypeVar("T")


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and other control characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(text: str, limit: int = 100) -> str:
    return printable(text if len(text) <= limit else text[:limit] + "...")


def quoted(value: object) -> str:
    return f"'{brief(str(value))}'"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], most: int = 4) -> str:
    """As in "a, b and c", or "a, b, c, d and 3 more"."""
    shown = names[:most]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def duration(seconds: float) -> str:
    """As in "45s", "12m", "3h" or "2d"."""
    for unit, length, most in (("s", 1, 60), ("m", 60, 120), ("h", 3600, 48)):
        if seconds < most * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds // 86400:.0f}d"


def gigabytes(mib: int) -> str:
    """The number alone."""
    return f"{round(mib / 1024, 2):g}"


def gpu_name(index: str, uuid: str, model: str = "") -> str:
    """A GPU has no index while the driver does not list it."""
    name = f"GPU {index}" if index else uuid
    return f"{name} ({model})" if model else name


def nodes_by_message(messages: Iterable[tuple[str, T]]) -> dict[T, list[str]]:
    """From pairs of a node and what it says, so that what several say alike is said once."""
    nodes: dict[T, list[str]] = {}
    for node, message in dict.fromkeys(messages):
        nodes.setdefault(message, []).append(node)
    return nodes
