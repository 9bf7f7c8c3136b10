"""YAML as a tree that knows where each value is written, built within the limits on nesting and aliases."""

import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from swarmhook.base import limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief

Form = Literal["scalar", "map", "list", "alias"]

MERGE = "<<"
_INTEGER = re.compile(r"[+-]?(0x[0-9a-fA-F]{1,16}|0o?[0-7]{1,22}|[0-9]{1,20})")
_COLON = re.compile(r"[ \t]*:")


class Entry(NamedTuple):
    key: "Element"
    written: "Element"  # may be an alias
    owner: "Element"  # the map that it is written in, which a merge key can make another than the one asked

    @property
    def value(self) -> "Element":
        return self.written.resolved

    @property
    def merged_maps(self) -> list["Element"]:
        """The maps that this entry merges in, the strongest first. None unless its key is `<<`."""
        if not (self.key.plain and self.key.text == MERGE):
            return []
        return [source.resolved for source in self.value.items or [self.value]]


@dataclass(eq=False)
class Element:
    form: Form
    start: int
    end: int  # of its own text, without the comments that follow
    line: int
    text: str = ""
    plain: bool = False  # a scalar without quotes
    flow: bool = False  # a map or list in brackets
    anchor: str = ""
    target: "Element | None" = None
    children: list["Element"] = field(default_factory=list)  # a map's keys and values alternate
    size: int = 1  # this and depth count aliases as expanded
    depth: int = 0

    @property
    def resolved(self) -> "Element":
        return self.target or self

    @property
    def is_null(self) -> bool:
        return self.plain and self.text in ("", "~", "null", "Null", "NULL")

    @property
    def integer(self) -> int | None:
        if not (self.plain and _INTEGER.fullmatch(self.text)):
            return None
        if "x" in self.text:
            return int(self.text, 16)
        if re.fullmatch(r"[+-]?0o?[0-7]+", self.text):
            return int(self.text, 8)
        return int(self.text)

    @property
    def items(self) -> list["Element"]:
        return self.children if self.form == "list" else []

    @property
    def own_entries(self) -> list[Entry]:
        if self.form != "map":
            return []
        keys, values = self.children[::2], self.children[1::2]
        return [Entry(key, value, self) for key, value in zip(keys, values, strict=True)]

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """A map's entries once its merge keys are applied."""
        merged: dict[str, Entry] = {}
        own = {}
        for entry in self.own_entries:
            for source in entry.merged_maps:
                merged = {**source.entries, **merged}
            if not entry.merged_maps:
                own[entry.key.resolved.text] = entry
        return {**merged, **own}

    def find(self, key: str, *deeper: str) -> Entry | None:
        entry = self.entries.get(key)
        if entry and deeper:
            return entry.value.find(*deeper)
        return entry

    def get(self, *keys: str) -> "Element":
        """The value at this path, or an empty one."""
        entry = self.find(*keys)
        return entry.value if entry else _nothing(self.line)

    def data(self) -> Any:
        """As dicts, lists, integers, text and None."""
        element = self.resolved
        if element.form == "map":
            return {key: entry.value.data() for key, entry in element.entries.items()}
        if element.form == "list":
            return [item.data() for item in element.items]
        if element.integer is not None:
            return element.integer
        return None if element.is_null else element.text


def parse(source: str, name: str) -> Element:
    builder = _Builder(source, name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for event in YAML(typ="safe", pure=True).parse(source):
                builder.take(event)
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # the last three: bad escapes, %YAML
        mark = getattr(error, "problem_mark", None)
        where = f" line {mark.line + 1}" if mark else ""
        reason = str(getattr(error, "problem", None) or error).partition("\n")[0]
        problem = f"{name}{where} is not valid YAML ({brief(reason, 200)})"
        raise SwarmhookError(problem, "correct it there or just above") from None
    documents = [document for document in builder.documents.children if not document.is_null]
    if len(documents) > 1:
        raise SwarmhookError(f"{name} line {documents[1].line} starts a second YAML document", "keep one to a file")
    return documents[0] if documents else _nothing(line=1)


def _nothing(line: int) -> Element:
    return Element("scalar", 0, 0, line, plain=True)


def _placed(form: Form, event: Any) -> Element:
    return Element(form, event.start_mark.index, event.end_mark.index, event.start_mark.line + 1)


class _Builder:
    def __init__(self, source: str, name: str) -> None:
        self._source = source
        self._name = name
        self.documents = Element("list", 0, 0, 1)
        self._open = [self.documents]
        self._anchors: dict[str, Element] = {}
        self._values = 0

    def take(self, event: Any) -> None:
        if isinstance(event, events.CollectionStartEvent):
            self._open_collection(event)
        elif isinstance(event, events.CollectionEndEvent):
            self._close_collection(event)
        elif isinstance(event, events.AliasEvent):
            self._add(self._alias(event))
        elif isinstance(event, events.ScalarEvent):
            self._add(self._scalar(event))

    def _open_collection(self, event: Any) -> None:
        collection = _placed("map" if isinstance(event, events.MappingStartEvent) else "list", event)
        collection.flow = bool(event.flow_style)
        collection.anchor = event.anchor or ""
        collection.depth = 1
        self._open.append(collection)
        self._count(values=1, depth=0)

    def _close_collection(self, event: Any) -> None:
        collection = self._open.pop()
        if collection.flow:
            collection.end = event.end_mark.index
        else:
            collection.end = max(child.end for child in collection.children)
        self._add(collection)

    def _scalar(self, event: Any) -> Element:
        self._count(values=1, depth=0)
        scalar = _placed("scalar", event)
        scalar.text = event.value
        scalar.plain = not event.style
        scalar.anchor = event.anchor or ""
        siblings = self._open[-1].children
        if event.style in ("|", ">"):
            scalar.end = scalar.start + len(self._source[scalar.start : scalar.end].rstrip("\r\n"))
        elif scalar.start == scalar.end and siblings and (colon := _COLON.match(self._source, siblings[-1].end)):
            # An empty value is reported where the next token is, perhaps lines later.
            scalar.start = scalar.end = colon.end()
        return scalar

    def _alias(self, event: Any) -> Element:
        alias = _placed("alias", event)
        alias.target = self._anchors.get(event.anchor)
        if not alias.target:
            problem = f"{self._name} line {alias.line} uses *{brief(event.anchor)} before that anchor is complete"
            raise SwarmhookError(problem, "define the anchor above it")
        alias.size = alias.target.size
        alias.depth = alias.target.depth
        self._count(alias.size, alias.depth)
        return alias

    def _count(self, values: int, depth: int) -> None:
        self._values += values
        if len(self._open) - 1 + depth > limits.NESTING:
            raise limits.too_deep(self._name)
        if self._values > limits.YAML_VALUES:
            problem = f"{self._name} holds more than the limit of {limits.YAML_VALUES} values, with aliases expanded"
            raise SwarmhookError(problem, "use fewer aliases of aliases")

    def _add(self, element: Element) -> None:
        parent = self._open[-1]
        parent.children.append(element)
        parent.size += element.size
        parent.depth = max(parent.depth, element.depth + 1)
        if element.anchor:
            self._anchors[element.anchor] = element
