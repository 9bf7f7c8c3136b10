"""What a stack or Compose file says about GPUs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.formats import yaml_tree
from swarmhook.formats.yaml_tree import Entry, Node
from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.requirements import version_of
from swarmhook.runtime.routes import VISIBLE_DEVICES

RESERVATIONS = ("deploy", "resources", "reservations")
GENERIC = (*RESERVATIONS, "generic_resources")
SPEC = "discrete_resource_spec"
CDI_PREFIX = "nvidia.com/gpu="
OLDEST_VERSION = (3, 5)


@dataclass(frozen=True)
class Variable:
    name: str
    value: str
    node: Node  # its key, or its item in a list
    owner: Node


@dataclass(frozen=True)
class Demand:
    """One use of Compose's GPU syntax, which a stack rejects."""

    syntax: str
    entry: Entry
    item: Node | None  # its place in the entry's list
    amount: str  # a number, "all", or whatever else was written
    device_ids: tuple[str, ...] = ()

    @property
    def line(self) -> int:
        return (self.item or self.entry.key).line

    @property
    def count(self) -> int | None:
        return ids.whole_number(self.amount)


class StackFile:
    def __init__(self, source: str, name: str) -> None:
        # To YAML a lone CR ends a line too, but edits find lines by their LF.
        self.source, self.name = re.sub(r"\r(?!\n)", "\n", source), name
        self.root = yaml_tree.parse(self.source, name)
        if self.root.get("services").kind != "map":
            raise SwarmhookError(f"{name} has no services", "give a stack or Compose file")
        self.services = {key: entry.value for key, entry in self.root.get("services").entries.items()}

    @property
    def old_version(self) -> Node | None:
        """The version, if it is from before generic_resources."""
        node = self.root.get("version")
        version = version_of(node.text)
        return node if version and version < OLDEST_VERSION else None


def variables(service: Node) -> Iterator[Variable]:
    environment = service.get("environment")
    for name, entry in environment.entries.items():
        yield Variable(name, entry.value.text, entry.key, entry.owner)
    for item in environment.items:
        name, _, value = item.resolved.text.partition("=")
        yield Variable(name.strip(), value, item, environment)


def visible_devices(service: Node) -> Variable | None:
    return {variable.name: variable for variable in variables(service)}.get(VISIBLE_DEVICES)


def reserved(service: Node) -> dict[str, int | None]:
    """Its generic resources, by kind."""
    specs = (item.resolved.get(SPEC) for item in service.get(*GENERIC).items)
    return {spec.get("kind").text: spec.get("value").integer for spec in specs if spec.get("kind").text}


def demands(service: Node) -> list[Demand]:
    found = []
    for syntax, path in (("reservations.devices", (*RESERVATIONS, "devices")), ("gpus", ("gpus",))):
        entry = service.find(*path)
        if entry and entry.value.kind == "scalar" and syntax == "gpus":
            found.append(Demand(syntax, entry, None, entry.value.text.lower()))
        elif entry:
            items = (item for item in entry.value.items if _is_nvidia(item.resolved, syntax))
            found += [_device_demand(syntax, entry, item) for item in items]
    runtime = service.find("runtime")
    if runtime and runtime.value.text.lower() == "nvidia":
        variable = visible_devices(service)
        # With no value it is passed through from the shell, or left to the image.
        named = tuple(dict.fromkeys(ids.split_list(variable.value if variable else "") or ["all"]))
        found.append(_named_demand("runtime: nvidia", runtime, None, named))
    return found


def texts(node: Node) -> list[str]:
    """A scalar, or the scalars in a list at any depth."""
    if node.resolved.kind == "list":
        return [text for item in node.resolved.items for text in texts(item)]
    return [node.resolved.text] if node.resolved.text else []


def _is_nvidia(device: Node, syntax: str) -> bool:
    driver = device.get("driver").text.lower()
    if driver == "cdi":
        return any(name.startswith(CDI_PREFIX) for name in texts(device.get("device_ids")))
    asks_for_gpu = syntax == "gpus" or "gpu" in map(str.lower, texts(device.get("capabilities")))
    return driver == "nvidia" or (not driver and asks_for_gpu)


def _device_demand(syntax: str, entry: Entry, item: Node) -> Demand:
    listed = (name for text in texts(item.resolved.get("device_ids")) for name in ids.split_list(text))
    if named := tuple(dict.fromkeys(name.removeprefix(CDI_PREFIX) for name in listed)):
        return _named_demand(syntax, entry, item, named)
    count = item.resolved.get("count").text
    return Demand(syntax, entry, item, "all" if count.lower() in ("", "all", "-1") else count)


def _named_demand(syntax: str, entry: Entry, item: Node | None, named: tuple[str, ...]) -> Demand:
    keywords = {name.lower() for name in named}
    if "all" in keywords:
        return Demand(syntax, entry, item, "all")
    if not named or keywords & {"none", "void"}:
        return Demand(syntax, entry, item, "0")
    return Demand(syntax, entry, item, str(len(named)), named)
