"""A stack or Compose file, and what its services say."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from swarmhook.base import ids
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.formats import yaml_tree
from swarmhook.formats.yaml_tree import Element
from swarmhook.runtime.toolkit import OPT_OUT, is_exporter

from . import interpolation

RESERVATIONS = ("deploy", "resources", "reservations")
GENERIC_RESOURCES = (*RESERVATIONS, "generic_resources")
SPEC = "discrete_resource_spec"
VERSION_WITH_GENERIC_RESOURCES = (3, 5)

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    line: int
    level: Level
    service: str  # empty where it concerns the whole file
    problem: Problem


@dataclass(frozen=True)
class Variable:
    """One of a service's environment variables."""

    name: str
    value: str | None  # as written; None where it is passed through from the shell
    element: Element  # its key, or its item in a list
    owner: Element


@dataclass(frozen=True, eq=False)
class Service:
    name: str
    definition: Element

    def error(self, line: int, message: str, fix: str) -> Finding:
        return Finding(line, "error", self.name, Problem(message, fix))

    def warning(self, line: int, message: str, fix: str) -> Finding:
        return Finding(line, "warning", self.name, Problem(message, fix))

    def setting(self, *keys: str) -> str:
        """The text at this path, with the defaults of its variables filled in."""
        return interpolation.with_defaults(self.definition.get(*keys).text)

    @cached_property
    def variables(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self._variables()}

    def _variables(self) -> Iterator[Variable]:
        environment = self.definition.get("environment")
        for name, entry in environment.entries.items():
            yield Variable(name, None if entry.value.is_null else entry.value.text, entry.key, entry.owner)
        for item in environment.items:
            name, equals, value = item.resolved.text.partition("=")
            yield Variable(name.strip(), value if equals else None, item, environment)

    def value_of(self, variable_name: str) -> str:
        """With defaults filled in. Empty where the file gives none."""
        variable = self.variables.get(variable_name)
        written = variable.value if variable else None
        return interpolation.with_defaults(written or "").strip()

    @property
    def opts_out(self) -> bool:
        """Whether it is meant to see GPUs without reserving them, as a monitoring service is."""
        return self.value_of(OPT_OUT).lower() == "allow" or is_exporter(self.setting("image"))

    @property
    def takes_open_cards(self) -> bool:
        return self.value_of(OPT_OUT).lower() == "open"

    @cached_property
    def reserved(self) -> dict[str, int | None]:
        """Its generic resources, by kind."""
        specs = [item.resolved.get(SPEC) for item in self.definition.get(*GENERIC_RESOURCES).items]
        return {spec.get("kind").text: spec.get("value").integer for spec in specs if spec.get("kind").text}

    @property
    def is_job(self) -> bool:
        return self.setting("deploy", "mode").endswith("-job")

    @property
    def replicas(self) -> int | None:
        """None for one on each node, or for a number that is not known yet."""
        if self.setting("deploy", "mode").startswith("global"):
            return None
        if not self.definition.find("deploy", "replicas"):
            return 1
        return ids.whole_number(self.setting("deploy", "replicas"))


class StackFile:
    def __init__(self, source: str, name: str) -> None:
        self.name = name
        # To YAML a lone CR ends a line too, but edits find lines by their LF.
        self.source = re.sub(r"\r(?!\n)", "\n", source)
        self.root = yaml_tree.parse(self.source, name)
        if self.root.get("services").form != "map":
            raise SwarmhookError(f"{name} has no services", "give a stack or Compose file")
        self.services = [Service(key, entry.value) for key, entry in self.root.get("services").entries.items()]

    def version_before(self, needed: tuple[int, int]) -> Element | None:
        """The file's version, if it gives one that is too old."""
        element = self.root.get("version")
        version = ids.version_of(element.text)
        return element if version and version < needed else None


def texts(element: Element) -> list[str]:
    """A scalar, or the scalars in a list at any depth, with the defaults of their variables filled in."""
    element = element.resolved
    if element.form == "list":
        return [text for item in element.items for text in texts(item)]
    return [interpolation.with_defaults(element.text)] if element.text else []
