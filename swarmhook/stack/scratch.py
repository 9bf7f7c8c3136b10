"""A copy of a stack file, with its aliases expanded, from which parts can be left out."""

import json
import re
from collections.abc import Iterable

from swarmhook.base import ids
from swarmhook.formats.yaml_tree import Element

from .editing import Written, in_brackets, scalars

Path = tuple[str, ...]  # a list's items go by their place in the original, as text

_NEEDS_NO_QUOTES = re.compile(r"[\w.+~][\w.+-]*|-[0-9.]+", re.A)


class Scratch:
    def __init__(self, root: Element, left_out: Iterable[Path] = ()) -> None:
        self._root = root
        self._left_out = set(left_out)

    def without(self, paths: Iterable[Path]) -> "Scratch":
        return Scratch(self._root, self._left_out.union(paths))

    def with_back(self, path: Path) -> "Scratch":
        return Scratch(self._root, self._left_out - {path})

    def at(self, path: Path) -> Element | None:
        element = self._root
        for depth, key in enumerate(path, 1):
            child = _child(element, key)
            if not child or path[:depth] in self._left_out:
                return None
            element = child
        return element

    def children(self, path: Path) -> dict[str, Element]:
        element = self.at(path)
        return self._kept_children(element, path) if element else {}

    def text(self, path: Path = ()) -> str:
        element = self.at(path)
        return in_brackets(self._expanded(element, path)) if element else ""

    def lines(self, path: Path) -> range:
        """Where this part is written in the original."""
        parent = self.at(path[:-1]) or self._root
        element = self.at(path) or parent
        entry = parent.find(path[-1])
        first = entry.key.line if entry else element.line
        return range(first, max([first, *(scalar.line for scalar in scalars(element))]) + 1)

    def path_of(self, dotted: str) -> Path:
        """As far as it can be followed. Keys may hold dots themselves, and only the items that are left count."""
        path: Path = ()
        while element := self.at(path):
            keys = list(self._kept_children(element, path))
            spellings = [str(place) for place in range(len(keys))] if element.form == "list" else keys
            matching = [spelling for spelling in spellings if f"{dotted}.".startswith(f"{spelling}.")]
            if not matching:
                break
            longest = max(matching, key=len)
            path = (*path, keys[spellings.index(longest)])
            dotted = dotted[len(longest) + 1 :]
        return path

    def _kept_children(self, element: Element, path: Path) -> dict[str, Element]:
        return {key: child for key, child in _all_children(element).items() if (*path, key) not in self._left_out}

    def _expanded(self, element: Element, path: Path) -> Written:
        if element.is_null:
            return "null"
        if element.form == "scalar":
            # Without quotes, numbers and truth values keep their types.
            is_bare = element.plain and _NEEDS_NO_QUOTES.fullmatch(element.text)
            return element.text if is_bare else _in_quotes(element.text)
        kept = {key: self._expanded(child, (*path, key)) for key, child in self._kept_children(element, path).items()}
        if element.form == "list":
            return list(kept.values())
        return {_in_quotes(key): value for key, value in kept.items()}


def _child(element: Element, key: str) -> Element | None:
    if entry := element.find(key):
        return entry.value
    place = ids.whole_number(key)
    return element.items[place].resolved if place is not None and place < len(element.items) else None


def _all_children(element: Element) -> dict[str, Element]:
    if element.form == "list":
        return {str(place): item.resolved for place, item in enumerate(element.items)}
    return {key: entry.value for key, entry in element.entries.items()}


def _in_quotes(text: str) -> str:
    return json.dumps("".join(char if char.isprintable() else " " for char in text), ensure_ascii=False)
