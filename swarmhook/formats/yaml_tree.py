"""YAML as a tree that knows where each value is written, built within the limits on nesting and aliases."""

import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from swarmhook.runtime import limits
from swarmhook.runtime.errors import SwarmhookError, brief

MERGE = "<<"
_INTEGER = re.compile(r"[+-]?(0x[0-9a-fA-F]{1,16}|0o?[0-7]{1,22}|[0-9]{1,20})")


class Entry(NamedTuple):
    key: "Node"
    written: "Node"  # may be an alias
    owner: "Node"  # the mapping that it is written in, which a merge key can make another than the one asked

    @property
    def value(self) -> "Node":
        return self.written.resolved


@dataclass(eq=False)
class Node:
    kind: str  # "scalar", "map", "list" or "alias"
    start: int
    end: int  # of its own text, without the comments that follow
    line: int
    text: str = ""
    plain: bool = False  # a scalar without quotes
    flow: bool = False
    anchor: str = ""
    target: "Node | None" = None
    children: list["Node"] = field(default_factory=list)  # a map's keys and values alternate
    size: int = 1  # this and depth count aliases as expanded
    depth: int = 0

    @property
    def resolved(self) -> "Node":
        return self.target or self

    @property
    def is_null(self) -> bool:
        return self.plain and self.text in ("", "~", "null", "Null", "NULL")

    @property
    def integer(self) -> int | None:
        if not (self.plain and _INTEGER.fullmatch(self.text)):
            return None
        is_old_octal = re.fullmatch(r"[+-]?0[0-7]+", self.text)
        return int(self.text, 8 if is_old_octal else 0 if re.search("[xo]", self.text) else 10)

    @property
    def items(self) -> list["Node"]:
        return self.children if self.kind == "list" else []

    @property
    def own_entries(self) -> list[Entry]:
        pairs = zip(self.children[::2], self.children[1::2], strict=True) if self.kind == "map" else ()
        return [Entry(key, value, self) for key, value in pairs]

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """A map's entries once its merge keys are applied."""
        merged: dict[str, Entry] = {}
        own = {}
        for entry in self.own_entries:
            if entry.key.plain and entry.key.text == MERGE:
                for source in entry.value.items or [entry.value]:
                    merged = {**source.resolved.entries, **merged}
            else:
                own[entry.key.resolved.text] = entry
        return {**merged, **own}

    def find(self, *keys: str) -> Entry | None:
        entry = self.entries.get(keys[0])
        return entry.value.find(*keys[1:]) if entry and keys[1:] else entry

    def get(self, *keys: str) -> "Node":
        """The value at this path, or an empty one."""
        entry = self.find(*keys)
        return entry.value if entry else Node("scalar", 0, 0, self.line, plain=True)

    def data(self) -> Any:
        """As dicts, lists, integers, text and None."""
        node = self.resolved
        if node.kind == "map":
            return {key: entry.value.data() for key, entry in node.entries.items()}
        if node.kind == "list":
            return [item.data() for item in node.items]
        if node.integer is not None:
            return node.integer
        return None if node.is_null else node.text


def parse(source: str, name: str) -> Node:
    builder = _Builder(source, name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for event in YAML(typ="safe", pure=True).parse(source):
                builder.take(event)
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # the last three: bad escapes, %YAML
        mark = getattr(error, "problem_mark", None)
        where = f" line {mark.line + 1}" if mark else ""
        reason = brief(str(getattr(error, "problem", None) or error).partition("\n")[0], 200)
        raise SwarmhookError(f"{name}{where} is not valid YAML ({reason})", "correct it there or just above") from None
    documents = [document for document in builder.top.children if not document.is_null]
    if len(documents) > 1:
        raise SwarmhookError(f"{name} line {documents[1].line} starts a second YAML document", "keep one to a file")
    return documents[0] if documents else builder.top.get("")


class _Builder:
    def __init__(self, source: str, name: str) -> None:
        self._source, self._name = source, name
        self.top = Node("list", 0, 0, 1)
        self._open = [self.top]
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def take(self, event: Any) -> None:
        place = (event.start_mark.index, event.end_mark.index, event.start_mark.line + 1)
        if isinstance(event, events.CollectionStartEvent):
            kind = "map" if isinstance(event, events.MappingStartEvent) else "list"
            self._open.append(Node(kind, *place, flow=bool(event.flow_style), anchor=event.anchor or "", depth=1))
            self._count(1, 0)
        elif isinstance(event, events.CollectionEndEvent):
            node = self._open.pop()
            node.end = event.end_mark.index if node.flow else max(child.end for child in node.children)
            self._add(node)
        elif isinstance(event, events.AliasEvent):
            self._add(self._alias(event.anchor, place))
        elif isinstance(event, events.ScalarEvent):
            self._count(1, 0)
            node = Node("scalar", *place, text=event.value, plain=not event.style, anchor=event.anchor or "")
            if event.style in ("|", ">"):
                node.end = node.start + len(self._source[node.start : node.end].rstrip("\r\n"))
            elif node.start == node.end and (siblings := self._open[-1].children):
                # An empty value is reported where the next token is, perhaps lines later.
                colon = re.compile(r"[ \t]*:").match(self._source, siblings[-1].end)
                node.start = node.end = colon.end() if colon else node.start
            self._add(node)

    def _alias(self, anchor: str, place: tuple[int, int, int]) -> Node:
        target = self._anchors.get(anchor)
        if not target:
            problem = f"{self._name} line {place[2]} uses *{brief(anchor)} before that anchor is complete"
            raise SwarmhookError(problem, "define the anchor above it")
        self._count(target.size, target.depth)
        return Node("alias", *place, target=target, size=target.size, depth=target.depth)

    def _count(self, values: int, depth: int) -> None:
        self._values += values
        if len(self._open) - 1 + depth > limits.NESTING:
            raise limits.too_deep(self._name)
        if self._values > limits.YAML_VALUES:
            problem = f"{self._name} holds more than the limit of {limits.YAML_VALUES} values, with aliases expanded"
            raise SwarmhookError(problem, "use fewer aliases of aliases")

    def _add(self, node: Node) -> None:
        parent = self._open[-1]
        parent.children.append(node)
        parent.size += node.size
        parent.depth = max(parent.depth, node.depth + 1)
        if node.anchor:
            self._anchors[node.anchor] = node
