"""Editing config.toml while its comments and other keys stay."""

import re
from typing import Any

import tomlkit

from swarmhook.base.errors import SwarmhookError
from swarmhook.formats import text
from swarmhook.node import settings, toml_values
from swarmhook.node.choices import Choices, stored
from swarmhook.node.settings import TABLE
from swarmhook.node.toml_values import NVIDIA_KEY, OUR_KEY, variables_in


class ConfigEditor:
    """Starts by mending the usual hand-made mistakes around the swarm keys."""

    def __init__(self, source: str, name: str) -> None:
        self._name = name
        self._newline = text.line_end(source)
        self.repairs: list[str] = []
        self._source = toml_values.SWARM_LINE.sub(self._quote, source)
        self._document: Any = toml_values.parse_document(self._source, name)
        self._expected = self._document.unwrap()
        self._edited = False

        for path in settings.parse(self._source, name).misplaced_keys():
            moved = variables_in(self.get(*path))
            self.set(path, None)
            self.add_variables(moved, path[-1])
            self.repairs.append(f"moved {path[-1]} out of [{'.'.join(path[:-1])}], where nothing reads it")
        if isinstance(self.get(NVIDIA_KEY), list):
            self.set((NVIDIA_KEY,), ",".join(variables_in(self.get(NVIDIA_KEY))))
            self.repairs.append(f"made {NVIDIA_KEY} one string, since NVIDIA's runtime fails on an array")

    def _quote(self, line: re.Match[str]) -> str:
        lead, key, value = line.groups()
        if not toml_values.needs_quotes(value):
            return line[0]
        self.repairs.append(f"put quotes around the value of {key}")
        names = ",".join(toml_values.salvage_variables(line[0]))
        trailing_space = value.removeprefix(value.rstrip())
        return f'{lead}"{names}"{trailing_space}'

    def get(self, *path: str) -> Any:
        value: Any = self._expected
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def set(self, path: tuple[str, ...], value: object) -> None:
        """None removes the key."""
        if self.get(*path) == value:
            return
        self._edited = True
        # The same edit is made to plain data, against which `result` checks what tomlkit has written.
        for table in (self._document, self._expected):
            for key in path[:-1]:
                if key not in table:
                    table[key] = {}
                table = table[key]
            if value is None:
                del table[path[-1]]
            else:
                table[path[-1]] = dict(value) if isinstance(value, dict) else value

    def add_variables(self, variables: list[str], key: str = OUR_KEY) -> None:
        present = variables_in(self.get(key) or "")
        if not set(variables) <= set(present):
            names = list(dict.fromkeys([*present, *variables]))
            self.set((key,), names if isinstance(self.get(key), list) else ",".join(names))

    def remove_variables(self, variables: list[str]) -> None:
        present = variables_in(self.get(OUR_KEY) or "")
        if not set(variables).isdisjoint(present):
            self.set((OUR_KEY,), ",".join(name for name in present if name not in variables) or None)

    def remember(self, new: Choices, old: Choices | None) -> None:
        """Writes the keys that differ from `old`, so that the others stay as they were typed. With None, writes all."""
        if new == old:
            return
        previous = stored(old) if old else {}
        for key, value in stored(new).items():
            if key == "format" or key not in previous or value != previous[key]:
                self.set((TABLE, key), value)

    def result(self) -> str:
        if not self._edited:
            return self._source
        source = tomlkit.dumps(self._document)
        if self._newline != "\n":
            source = re.sub(r"(?<!\r)\n", self._newline, source)
        # A file that says something other than we meant would stop every container of NVIDIA's runtime.
        try:
            reread = toml_values.parse_document(source, self._name).unwrap()
            faithful = _comparable(reread) == _comparable(self._expected)
        except SwarmhookError:
            faithful = False
        if not faithful:
            raise SwarmhookError(
                f"{self._name} is laid out in a way that cannot be edited safely",
                "rewrite it in plain form with 'sudo nvidia-ctk config --in-place'",
            )
        return source


def _comparable(value: object) -> object:
    """Without empty tables, which dotted keys cannot express, and with NaN equal to itself."""
    if not isinstance(value, dict):
        return repr(value)
    items = {key: _comparable(item) for key, item in value.items()}
    return {key: item for key, item in items.items() if item != {}}
