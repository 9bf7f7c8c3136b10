"""Compose's GPU syntax, turned into the generic_resources that a stack needs."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from swarmhook.engine.resources import names_gpus
from swarmhook.formats.yaml_tree import MERGE, Node
from swarmhook.runtime.errors import SwarmhookError, brief, counted, quoted
from swarmhook.runtime.routes import VISIBLE_DEVICES

from . import model
from .editing import Editor, Value
from .model import GENERIC, RESERVATIONS, SPEC, Demand, StackFile

_NEW_VERSION = "3.8"
_USUAL_CAPABILITIES = ("gpu", "nvidia", "compute", "utility")


@dataclass
class Converted:
    source: str
    notes: list[str]


def convert(stack: StackFile, choose_kind: Callable[[], str]) -> Converted:
    """`choose_kind` is called only if something needs a kind."""
    return _Conversion(stack, choose_kind).run()


class _Conversion:
    def __init__(self, stack: StackFile, choose_kind: Callable[[], str]) -> None:
        self._stack = stack
        self._editor = Editor(stack.source)
        self._notes: list[str] = []
        self._demands = {name: model.demands(service) for name, service in stack.services.items()}
        self._counts = {name: self._count(name) for name in stack.services}
        self._kind = choose_kind() if any(self._counts.values()) else ""
        for name, service in stack.services.items():
            if self._counts[name] and self._kind in model.reserved(service):
                self._note(name, self._demands[name][0].line, f"kept the {self._kind} that it already reserves")
                self._counts[name] = 0

        # Through anchors one piece of text can serve several services, so edits must suit them all.
        self._counts_by_node: dict[Node, set[int]] = {}
        self._variable_is_needed: set[Node] = set()
        for name, service in stack.services.items():
            for depth in range(1, len(GENERIC) + 1):
                for node in _with_merged(service.get(*GENERIC[:depth])):
                    self._counts_by_node.setdefault(node, set()).add(self._counts[name])
            # A service that asks for no GPU keeps its variable: without `void`, the image's `all` returns.
            if (variable := model.visible_devices(service)) and all(d.count == 0 for d in self._demands[name]):
                self._variable_is_needed.add(variable.node)

    def _note(self, name: str, line: int, message: str) -> None:
        self._notes.append(f"{self._stack.name}:{line}: {brief(name)}: {message}")

    def _count(self, name: str) -> int:
        demands = self._demands[name]
        explicit = [demand for demand in demands if demand.entry.key.text != "runtime"]
        if not explicit and any(names_gpus(kind, []) for kind in model.reserved(self._stack.services[name])):
            return 0
        for demand in explicit or demands:
            if demand.count is None:
                raise SwarmhookError(*self._needs_a_number(name, demand))
            if demand.device_ids:
                lost = f"a stack cannot name devices ({brief(', '.join(demand.device_ids))})"
                self._note(name, demand.line, f"{lost}, so it reserves any {counted(demand.count, 'GPU')}")
            for lost in _other_losses(demand):
                self._note(name, demand.line, lost)
        return sum(demand.count or 0 for demand in explicit or demands)

    def _needs_a_number(self, name: str, demand: Demand) -> tuple[str, str]:
        examples = {"gpus": "gpus: [{count: 1}]", "runtime": f"{VISIBLE_DEVICES}=0 for one GPU"}
        return (
            f"{self._stack.name} line {demand.line}: {brief(name)} asks for {quoted(demand.amount)} GPUs, "
            "and a stack can only ask for a literal number",
            f"say how many, as in {examples.get(demand.entry.key.text, 'count: 1')}, and convert again",
        )

    def run(self) -> Converted:
        stack = self._stack
        expected = {name: self._convert(name, service) for name, service in stack.services.items()}
        reserves = any(self._counts.values()) or any(service.find(*GENERIC) for service in stack.services.values())
        version = stack.old_version if reserves else None
        if version:
            quote = "'" if stack.source[version.start] == "'" else '"'
            self._editor.replace(version, quote + _NEW_VERSION + quote)
            self._notes.append(f"{stack.name}:{version.line}: raised the version from {version.text} to {_NEW_VERSION}")
        if not version and not any(self._demands.values()):
            return Converted(stack.source, self._notes)
        source = self._editor.result()
        self._verify(source, expected)
        return Converted(source, self._notes)

    def _convert(self, name: str, service: Node) -> Any:
        """Make the edits, and return what the service should mean afterwards."""
        data, demands = service.data(), self._demands[name]
        for demand in demands:
            key, items = demand.entry.key, demand.entry.value.items
            ours = [other.item for other in demands if other.entry == demand.entry]
            others = [item.data() for item in items if item not in ours]
            (_section(data, RESERVATIONS) if key.text == "devices" else data)[key.text] = others
            if others and demand.item:
                self._editor.remove(demand.entry.value, demand.item)
            else:
                self._editor.remove(demand.entry.owner, key)
        for item in (*service.get(*RESERVATIONS, "devices").items, *service.get("gpus").items):
            if item not in (demand.item for demand in demands):
                self._note(name, item.line, "left a device that is not NVIDIA's, which a stack rejects too")
        self._drop_variable(service, data)
        if count := self._counts[name]:
            self._reserve(service, GENERIC, count)
            reservations = _section(data, RESERVATIONS)
            earlier = reservations.get(GENERIC[-1])
            added = {SPEC: {"kind": self._kind, "value": count}}
            reservations[GENERIC[-1]] = [*(earlier if isinstance(earlier, list) else ()), added]
        return data

    def _drop_variable(self, service: Node, data: Any) -> None:
        variable, entry = model.visible_devices(service), service.find("environment")
        if not variable or not entry or variable.node in self._variable_is_needed:
            return
        environment = entry.value
        if len(environment.entries or environment.items) == 1 and not entry.written.anchor:
            self._editor.remove(entry.owner, entry.key)
        else:
            self._editor.remove(variable.owner, variable.node)
        others = [item.data() for item in environment.items if item is not variable.node]
        data["environment"] = others or {
            k: e.value.data() for k, e in environment.entries.items() if k != variable.name
        }

    def _reserve(self, parent: Node, path: tuple[str, ...], count: int) -> None:
        entry = parent.find(path[0])
        fits = entry and entry.value.kind == ("map" if path[1:] else "list")
        if entry and fits and self._counts_by_node[entry.value] == {count}:
            if path[1:]:
                self._reserve(entry.value, path[1:], count)
            else:
                self._editor.extend(entry.value, self._extended(None, (), count))
            return
        if entry and entry.owner is parent:
            self._editor.remove(parent, entry.key)
        self._editor.extend(parent, {path[0]: self._extended(entry.value if entry else None, path[1:], count)})

    def _extended(self, shared: Node | None, path: tuple[str, ...], count: int) -> Value:
        """The reservation under `path`, in a private copy of what was shared with other services."""
        if not path:
            is_plain = re.fullmatch(r"[A-Za-z][\w.-]*", self._kind) and self._kind.lower() not in _YAML_WORDS
            added: Value = {SPEC: {"kind": self._kind if is_plain else json.dumps(self._kind), "value": str(count)}}
            return [*(self._editor.copy(item) for item in (shared.items if shared else ())), added]
        below = self._extended(shared.get(path[0]) if shared else None, path[1:], count)
        copied = self._editor.copy(shared) if shared and shared.kind == "map" else {}
        return {**(copied if isinstance(copied, dict) else {MERGE: copied}), path[0]: below}

    def _verify(self, source: str, expected: dict[str, Any]) -> None:
        try:
            actual = StackFile(source, self._stack.name).services
        except SwarmhookError:
            actual = {}
        for name, data in expected.items():
            if name not in actual or _pruned(actual[name].data()) != _pruned(data):
                raise SwarmhookError(
                    f"{self._stack.name} line {self._stack.services[name].line}: {brief(name)} shares settings "
                    "through anchors in a way that the conversion would disturb",
                    "move the shared part to a top-level x- key, or write its generic_resources by hand",
                )


_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


def _other_losses(demand: Demand) -> Iterator[str]:
    if not demand.item:
        return
    device = demand.item.resolved
    if special := [name for name in model.texts(device.get("capabilities")) if name not in _USUAL_CAPABILITIES]:
        yield f"capabilities are not carried over ({brief(', '.join(special))}); set NVIDIA_DRIVER_CAPABILITIES"
    if device.find("options"):
        yield "driver options are not carried over"


def _with_merged(node: Node) -> Iterator[Node]:
    yield node
    for entry in node.own_entries:
        for source in (entry.value.items or [entry.value]) if entry.key.text == MERGE else ():
            yield from _with_merged(source.resolved)


def _section(data: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if not isinstance(data.get(key), dict):
            data[key] = {}
        data = data[key]
    return data


def _pruned(data: Any) -> Any:
    """Without the empty maps and lists that taking something out leaves behind."""
    if not isinstance(data, dict):
        return data
    return {key: inner for key, value in data.items() if (inner := _pruned(value)) not in ({}, [])}
