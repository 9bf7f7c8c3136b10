"""Carrying out a conversion's plans in the file's own text.

Through anchors one piece of text can serve several services, so an edit must suit them all. Where it would not, the
service gets a private copy. The result is read again, and is used only if every service means what was planned.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swarmhook.base.errors import SwarmhookError
from swarmhook.formats.yaml_tree import Element, Entry
from swarmhook.runtime.toolkit import VISIBLE_DEVICES

from . import editing, shared_memory
from .demands import PATHS
from .editing import Editor, Written
from .model import GENERIC_RESOURCES, SPEC, Service, StackFile
from .service_plan import Plan

NEW_VERSION = "3.8"

Path = tuple[str, ...]
# New items for a list, or new entries for a map.
Addition = list[Any] | dict[str, Any]

_VOLUMES = ("volumes",)
_ENVIRONMENT = ("environment",)


@dataclass
class Rewritten:
    stack: StackFile
    disturbed: list[Service]  # those that do not mean what was planned


def rewrite(stack: StackFile, plans: list[Plan], kind: str, old_version: Element | None) -> Rewritten:
    editor = Editor(stack.source)
    if old_version:
        quote = "'" if stack.source[old_version.start] == "'" else '"'
        editor.replace(old_version, quote + NEW_VERSION + quote)

    expected = {plan.service.name: plan.service.definition.data() for plan in plans}
    still_needed = {
        variable.element
        for plan in plans
        if not plan.drops_visible_devices and (variable := plan.service.variables.get(VISIBLE_DEVICES))
    }
    # Removals come first, so that private copies leave out what was removed.
    for plan in plans:
        data = expected[plan.service.name]
        _remove_demands(editor, plan, data)
        _remove_visible_devices(editor, plan, data, still_needed)
        if plan.shm_bytes and (entry := plan.service.definition.find("shm_size")):
            editor.remove(entry.owner, entry.key)
            del data["shm_size"]

    for path in (_ENVIRONMENT, _VOLUMES, GENERIC_RESOURCES):
        additions = {plan.service: _addition(plan, path, kind) for plan in plans}
        adder = _Adder(editor, path, additions)
        for service, addition in additions.items():
            if addition:
                adder.add(service.definition, path, addition)
                _add_to_data(expected[service.name], path, addition)

    try:
        result = StackFile(editor.result(), stack.name)
    except SwarmhookError:  # as when an anchor went with the text that was removed
        return Rewritten(stack, [plan.service for plan in plans if plan.demands or plan.shm_bytes] or stack.services)
    actual = {service.name: _pruned(service.definition.data()) for service in result.services}
    disturbed = [service for service in stack.services if actual.get(service.name) != _pruned(expected[service.name])]
    return Rewritten(result, disturbed)


def _remove_demands(editor: Editor, plan: Plan, data: Any) -> None:
    ours = {demand.item for demand in plan.demands if demand.item}
    for syntax, entry in {demand.syntax: demand.entry for demand in plan.demands}.items():
        others = [item.data() for item in entry.value.items if item not in ours]
        if others:
            for item in ours.intersection(entry.value.items):
                editor.remove(entry.value, item)
        else:
            editor.remove(entry.owner, entry.key)
        *sections, key = PATHS[syntax]
        _section(data, sections)[key] = others


def _remove_visible_devices(editor: Editor, plan: Plan, data: Any, still_needed: set[Element]) -> None:
    variable = plan.service.variables.get(VISIBLE_DEVICES)
    entry = plan.service.definition.find("environment")
    if not variable or not entry or variable.element in still_needed:
        return
    environment = entry.value
    is_alone = len(environment.entries or environment.items) == 1
    if is_alone and not entry.written.anchor and not plan.variables:
        editor.remove(entry.owner, entry.key)
    else:
        editor.remove(variable.owner, variable.element)
    if environment.form == "list":
        data["environment"] = [item.data() for item in environment.items if item is not variable.element]
    else:
        del data["environment"][VISIBLE_DEVICES]


def _addition(plan: Plan, path: Path, kind: str) -> Addition:
    if path == GENERIC_RESOURCES:
        return [{SPEC: {"kind": kind, "value": plan.gpus}}] if plan.gpus else []
    if path == _VOLUMES:
        return [shared_memory.volume(plan.shm_bytes)] if plan.shm_bytes else []
    if plan.service.definition.get("environment").form == "list":
        return [f"{name}={value}" for name, value in plan.variables.items()]
    return dict(plan.variables)


class _Adder:
    """Makes every service's addition at one path."""

    def __init__(self, editor: Editor, path: Path, additions: dict[Service, Addition]) -> None:
        self._editor = editor
        # For each map or list on the way: the different additions wanted by the services that it serves.
        self._wishes: dict[Element, set[str]] = {}
        for service, addition in additions.items():
            wish = json.dumps(addition or None)
            for depth in range(1, len(path) + 1):
                for element in _with_merged(service.definition.get(*path[:depth])):
                    self._wishes.setdefault(element, set()).add(wish)

    def add(self, parent: Element, path: Path, addition: Addition) -> None:
        """Go down the path while all who share the text want the same, and write a private copy of the rest."""
        key, deeper = path[0], path[1:]
        entry = parent.find(key)
        if entry and self._can_edit(entry, "list" if isinstance(addition, list) and not deeper else "map"):
            if deeper:
                self.add(entry.value, deeper, addition)
            else:
                self._editor.extend(entry.value, editing.written(addition))
            return
        private_copy = self._copy_with(parent.get(key), deeper, addition)
        if entry and entry.owner is parent:
            self._editor.remove(parent, entry.key)
        self._editor.extend(parent, {key: private_copy})

    def _can_edit(self, entry: Entry, needed_form: str) -> bool:
        return entry.value.form == needed_form and len(self._wishes[entry.value]) == 1

    def _copy_with(self, shared: Element, path: Path, addition: Addition) -> Written:
        if not path and isinstance(addition, list):
            return [*self._editor.copy_items(shared), *map(editing.written, addition)]
        copied = self._editor.copy_entries(shared) if shared.form == "map" else {}
        if path:
            copied[path[0]] = self._copy_with(shared.get(path[0]), path[1:], addition)
        elif isinstance(addition, dict):
            copied.update({name: editing.written(value) for name, value in addition.items()})
        return copied


def _with_merged(element: Element) -> Iterator[Element]:
    yield element
    for entry in element.own_entries:
        for source in entry.merged_maps:
            yield from _with_merged(source)


def _add_to_data(data: Any, path: Path, addition: Addition) -> None:
    *sections, key = path
    if isinstance(addition, dict):
        _section(data, list(path)).update(addition)
        return
    parent = _section(data, sections)
    earlier = parent.get(key)
    parent[key] = earlier + addition if isinstance(earlier, list) else addition


def _section(data: Any, keys: list[str]) -> Any:
    for key in keys:
        if not isinstance(data.get(key), dict):
            data[key] = {}
        data = data[key]
    return data


def _pruned(data: Any) -> Any:
    """Without the empty maps and lists that taking something out leaves behind."""
    if not isinstance(data, dict):
        return data
    pruned = {key: _pruned(value) for key, value in data.items()}
    return {key: value for key, value in pruned.items() if value not in ({}, [])}
