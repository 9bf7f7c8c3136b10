"""Edits to YAML text that leave every other character, and every comment, where it was."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from swarmhook.formats import text
from swarmhook.formats.yaml_tree import MERGE, Element

# What gets written. Its scalars are YAML text already, with any quotes that they need.
Written = str | list["Written"] | dict[str, "Written"]

_COMMA = re.compile(r"\s*,[ \t]*")
_DASH = re.compile(r" *-")
_SAFE_WORD = re.compile(r"[A-Za-z/][\w./=-]*", re.A)
_WORDS_THAT_ARE_NOT_TEXT = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class _Member(NamedTuple):
    """A map's entry or a list's item, by its first and last element."""

    first: Element
    last: Element


class _Splice(NamedTuple):
    start: int
    end: int
    text: str


def written(data: object) -> Written:
    if isinstance(data, dict):
        return {key: written(value) for key, value in data.items()}
    if isinstance(data, list):
        return [written(item) for item in data]
    if isinstance(data, str) and _SAFE_WORD.fullmatch(data) and data.lower() not in _WORDS_THAT_ARE_NOT_TEXT:
        return data
    return json.dumps(data)


def in_brackets(value: Written) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(in_brackets, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {in_brackets(inner)}" for key, inner in value.items()) + "}"
    return value


class Editor:
    def __init__(self, source: str) -> None:
        self._newline = text.line_end(source)
        self._source = source if source.endswith("\n") else source + self._newline
        first_indent = re.search(r"^( +)[^\s#-]", source, re.M)
        self._step = first_indent[1] if first_indent else "  "
        self._removed: dict[Element, set[Element]] = {}
        self._added: dict[Element, Written] = {}
        self._replaced: dict[Element, str] = {}

    def remove(self, parent: Element, child: Element) -> None:
        """Take out a map's entry, named by its key, or a list's item."""
        self._removed.setdefault(parent, set()).add(child)

    def is_removed(self, parent: Element, child: Element) -> bool:
        return child in self._removed.get(parent, ())

    def extend(self, parent: Element, more: Written) -> None:
        """Add entries to a map, or items to a list. Doing the same again changes nothing."""
        earlier = self._added.get(parent)
        if isinstance(earlier, dict) and isinstance(more, dict):
            more = {**earlier, **more}
        elif isinstance(earlier, list) and isinstance(more, list):
            more = earlier + [item for item in more if item not in earlier]
        self._added[parent] = more

    def replace(self, scalar: Element, new_text: str) -> None:
        self._replaced[scalar] = new_text

    def copy(self, element: Element) -> Written:
        """What means the same as this element when it is written elsewhere, less what was removed so far."""
        element = element.resolved
        if element.anchor:
            return "*" + element.anchor
        if element.form == "list":
            return self.copy_items(element)
        if element.form == "map":
            return self.copy_entries(element)
        original = self._source[element.start : element.end]
        would_break_brackets = element.plain and re.search(r"[,\[\]{}]", original)
        if "\n" in original or would_break_brackets:
            return json.dumps(element.text, ensure_ascii=False)
        return original

    def copy_items(self, parent: Element) -> list[Written]:
        return [self.copy(item) for item in parent.items if not self.is_removed(parent, item)]

    def copy_entries(self, parent: Element) -> dict[str, Written]:
        if parent.anchor:
            return {MERGE: "*" + parent.anchor}
        kept = [entry for entry in parent.entries.values() if not self.is_removed(entry.owner, entry.key)]
        return {in_brackets(self.copy(entry.key)): self.copy(entry.value) for entry in kept}

    def result(self) -> str:
        splices = [_Splice(scalar.start, scalar.end, new_text) for scalar, new_text in self._replaced.items()]
        # Where two collections end together, the inner one's additions must come first. It starts later.
        for parent in sorted({*self._removed, *self._added}, key=lambda parent: parent.start, reverse=True):
            splices += self._flow_splices(parent) if parent.flow else self._block_splices(parent)

        pieces = []
        position = 0
        for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
            if splice.start < position:
                continue  # it lies within something that was removed
            pieces += [self._source[position : splice.start], splice.text]
            position = splice.end
        return "".join(pieces) + self._source[position:]

    def _flow_splices(self, parent: Element) -> Iterator[_Splice]:
        members = _members(parent)
        kept = [member for member in members if not self.is_removed(parent, member.first)]
        for place, member in enumerate(members):
            if not self.is_removed(parent, member.first):
                continue
            start, end = member.first.start, member.last.end
            if comma := _COMMA.match(self._source, end):
                end = comma.end()
            elif kept and members[place - 1] == kept[-1] and "#" not in self._source[kept[-1].last.end : start]:
                start = kept[-1].last.end  # the last member takes the comma before it along
            comments = self._comments(member, start, end)
            yield _Splice(start, end, "".join(f" {comment}{self._newline} " for comment in comments))
        if parent not in self._added:
            return
        additions = in_brackets(self._added[parent])[1:-1]
        if kept and parent.form == "list":
            yield _Splice(kept[-1].last.end, kept[-1].last.end, f", {additions}")
        else:
            after_bracket = self._source.index("{" if parent.form == "map" else "[", parent.start) + 1
            yield _Splice(after_bracket, after_bracket, f"{additions}, " if kept else additions)

    def _block_splices(self, parent: Element) -> Iterator[_Splice]:
        members = _members(parent)
        first_line = self._source[self._line_start(parent, members[0]) : members[0].first.start + 1]
        indent = first_line.removesuffix(first_line.lstrip(" "))
        removed = [member for member in members if self.is_removed(parent, member.first)]
        for member in removed:
            start, end = self._line_start(parent, member), self._line_end(member.last.end)
            yield _Splice(start, end, self._lines(self._comments(member, start, end), indent))

        end = self._line_end(parent.end)
        if parent in self._added:
            yield _Splice(end, end, self._lines(self._block(self._added[parent]), indent))
        elif removed == members and parent.form == "map":
            yield _Splice(end, end, self._lines(["{}"], indent))
        elif removed == members:
            # A list's dashes may stand level with its key, but brackets may not.
            yield _Splice(end, end, self._lines(["[]"], indent + " "))

    def _line_start(self, parent: Element, member: _Member) -> int:
        start = self._source.rfind("\n", 0, member.first.start) + 1
        # An item's dash may stand on a line above it.
        while parent.form == "list" and start and not _DASH.match(self._source, start):
            start = self._source.rfind("\n", 0, start - 1) + 1
        return start

    def _line_end(self, offset: int) -> int:
        newline = self._source.find("\n", offset)
        return len(self._source) if newline < 0 else newline + 1

    def _lines(self, lines: list[str], indent: str) -> str:
        return "".join(indent + line + self._newline for line in lines)

    def _comments(self, member: _Member, start: int, end: int) -> list[str]:
        """Those between `start` and `end`. A # within a scalar starts none."""
        between_scalars = []
        position = start
        for scalar in sorted({*scalars(member.first), *scalars(member.last)}, key=lambda scalar: scalar.start):
            between_scalars.append(self._source[position : scalar.start])
            position = max(position, scalar.end)
        between_scalars.append(self._source[position:end])
        return re.findall(r"#[^\r\n]*", "\n".join(between_scalars))

    def _block(self, value: Written) -> list[str]:
        if isinstance(value, str) or not value:
            return [in_brackets(value)]
        lines = []
        if isinstance(value, list):
            for item in value:
                first, *rest = self._block(item)
                lines += [f"- {first}", *(f"  {line}" for line in rest)]
            return lines
        for key, inner in value.items():
            if isinstance(inner, str) or not inner:
                lines.append(f"{key}: {in_brackets(inner)}".rstrip())
            else:
                lines += [f"{key}:", *(self._step + line for line in self._block(inner))]
        return lines


def scalars(element: Element) -> Iterator[Element]:
    """Those written within it. Aliases are not followed."""
    if element.form == "scalar":
        yield element
    for child in element.children:
        yield from scalars(child)


def _members(parent: Element) -> list[_Member]:
    if parent.form == "map":
        return [_Member(entry.key, entry.written) for entry in parent.own_entries]
    return [_Member(item, item) for item in parent.items]
