"""Edits to YAML text that leave every other character, and every comment, where it was."""

import json
import re
from collections.abc import Iterator

from swarmhook.formats import text
from swarmhook.formats.yaml_tree import Node

# What gets written: scalars are already YAML text.
Value = str | list["Value"] | dict[str, "Value"]


class Editor:
    def __init__(self, source: str) -> None:
        self._newline = text.line_end(source)
        self._source = source if source.endswith("\n") else source + self._newline
        indent = re.search(r"^( +)[^\s#-]", source, re.M)
        self._step = indent[1] if indent else "  "
        self._removed: dict[Node, set[Node]] = {}
        self._added: dict[Node, Value] = {}
        self._replaced: dict[Node, str] = {}

    def remove(self, parent: Node, child: Node) -> None:
        """Take out a map's entry, named by its key, or a list's item."""
        self._removed.setdefault(parent, set()).add(child)

    def extend(self, parent: Node, more: Value) -> None:
        self._added[parent] = more

    def replace(self, scalar: Node, written: str) -> None:
        self._replaced[scalar] = written

    def copy(self, node: Node) -> Value:
        """A value that means the same as this node when written elsewhere."""
        node = node.resolved
        if node.anchor:
            return "*" + node.anchor
        if node.kind == "list":
            return [self.copy(item) for item in node.items]
        if node.kind == "map":
            return {_flow(self.copy(entry.key)): self.copy(entry.value) for entry in node.entries.values()}
        written = self._source[node.start : node.end]
        is_portable = "\n" not in written and not (node.plain and re.search(r"[,\[\]{}]", written))
        return written if is_portable else json.dumps(node.text, ensure_ascii=False)

    def result(self) -> str:
        edits = [(node.start, node.end, 0, written) for node, written in self._replaced.items()]
        for parent in dict.fromkeys([*self._removed, *self._added]):
            changes = self._flow_edits(parent) if parent.flow else self._block_edits(parent)
            # Where two collections end together, the inner one's additions come first.
            edits += [(start, end, -parent.start, written) for start, end, written in changes]
        pieces, position = [], 0
        for start, end, _, written in sorted(edits):
            if start >= position:  # otherwise it lies within something removed
                pieces += [self._source[position:start], written]
                position = end
        return "".join(pieces) + self._source[position:]

    def _members(self, parent: Node) -> list[tuple[Node, Node]]:
        """The first and last node of each entry or item."""
        return [(entry.key, entry.written) for entry in parent.own_entries] or [(item, item) for item in parent.items]

    def _flow_edits(self, parent: Node) -> Iterator[tuple[int, int, str]]:
        members, removed = self._members(parent), self._removed.get(parent, set())
        kept = [last for first, last in members if first not in removed]
        for place, (first, last) in enumerate(members):
            if first not in removed:
                continue
            comma = re.compile(r"\s*,[ \t]*").match(self._source, last.end)
            start, end = first.start, comma.end() if comma else last.end
            if not comma and kept and members[place - 1][1] is kept[-1]:
                start = kept[-1].end if "#" not in self._source[kept[-1].end : start] else start
            yield (
                start,
                end,
                "".join(f" {comment}{self._newline} " for comment in self._comments(first, last, start, end)),
            )
        if parent in self._added:
            opening = self._source.index("{" if parent.kind == "map" else "[", parent.start) + 1
            yield opening, opening, _flow(self._added[parent])[1:-1] + (", " if kept else "")

    def _block_edits(self, parent: Node) -> Iterator[tuple[int, int, str]]:
        members, removed = self._members(parent), self._removed.get(parent, set())
        first_line = self._source[self._member_start(parent, members[0][0]) : members[0][0].start + 1]
        indent = first_line[: len(first_line) - len(first_line.lstrip(" "))]
        for first, last in members:
            if first in removed:
                start, end = self._member_start(parent, first), self._line_end(last.end)
                yield start, end, self._lines(self._comments(first, last, start, end), indent)
        end = self._line_end(parent.end)
        if parent in self._added:
            yield end, end, self._lines(self._block(self._added[parent]), indent)
        elif len(removed) == len(members):
            yield (
                end,
                end,
                self._lines(["{}" if parent.kind == "map" else "[]"], indent + " " * (parent.kind == "list")),
            )

    def _member_start(self, parent: Node, first: Node) -> int:
        start = self._source.rfind("\n", 0, first.start) + 1
        while parent.kind == "list" and start and not re.compile(r" *-").match(self._source, start):
            start = self._source.rfind("\n", 0, start - 1) + 1
        return start

    def _line_end(self, offset: int) -> int:
        return self._source.find("\n", offset) + 1 or len(self._source)

    def _lines(self, lines: list[str], indent: str) -> str:
        return "".join(indent + line + self._newline for line in lines)

    def _comments(self, first: Node, last: Node, start: int, end: int) -> list[str]:
        between_scalars, position = [], start
        for scalar in sorted({*_scalars(first), *_scalars(last)}, key=lambda node: node.start):
            between_scalars.append(self._source[position : scalar.start])
            position = max(position, scalar.end)
        return re.findall(r"#[^\r\n]*", "\n".join([*between_scalars, self._source[position:end]]))

    def _block(self, value: Value) -> list[str]:
        if isinstance(value, str) or not value:
            return [_flow(value)]
        lines = []
        if isinstance(value, list):
            for first, *rest in map(self._block, value):
                lines += [f"- {first}", *(f"  {line}" for line in rest)]
            return lines
        for key, inner in value.items():
            if isinstance(inner, str) or not inner:
                lines.append(f"{key}: {_flow(inner)}".rstrip())
            else:
                lines += [f"{key}:", *(self._step + line for line in self._block(inner))]
        return lines


def _scalars(node: Node) -> Iterator[Node]:
    if node.kind == "scalar":
        yield node
    for child in node.children:
        yield from _scalars(child)


def _flow(value: Value) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(inner)}" for key, inner in value.items()) + "}"
    return value
