"""Docker's daemon.json: reading it, and changing some keys while every other byte stays."""

import json
import re
from dataclasses import dataclass
from typing import Any

from swarmhook.base import fastjson, files, limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.formats import text

RESOURCES = "node-generic-resources"
RESOURCES_MISSPELT = "node-generic-resource"  # the flag's name, which dockerd accepts here and ignores
LABELS = "labels"
RUNTIMES = "runtimes"
DEFAULT_RUNTIME = "default-runtime"
RUNTIME_NAME = "swarmhook"


@dataclass(frozen=True)
class _Shape:
    container: type
    item: type | None
    description: str

    def fits(self, value: Any) -> bool:
        if not isinstance(value, self.container):
            return False
        if isinstance(value, dict):
            return all(type(item) is self.item for item in value.values())
        if isinstance(value, list):
            return all(type(item) is self.item for item in value)
        return True


_SHAPES = {
    RESOURCES: _Shape(list, str, 'a list such as ["gpu_t4=GPU-..."]'),
    RESOURCES_MISSPELT: _Shape(list, str, 'a list such as ["gpu_t4=GPU-..."]'),
    LABELS: _Shape(list, str, 'a list such as ["name=value"]'),
    RUNTIMES: _Shape(dict, dict, 'an object such as {"nvidia": {"path": "nvidia-container-runtime"}}'),
    DEFAULT_RUNTIME: _Shape(str, None, "a runtime's name in quotes"),
}
_BETWEEN_TOKENS = re.compile(r"[ \t\r\n]*[,:]?[ \t\r\n]*")


@dataclass(frozen=True)
class _Member:
    key: str
    start: int
    value_start: int
    end: int


class DaemonJson:
    def __init__(self, source: str, name: str) -> None:
        self.name = name
        self.source = source
        self._text = source if source.strip() else "{}\n"
        self.data = self._parse()
        seen = set()
        for member in _members(self._text):
            if member.key in seen and member.key in _SHAPES:
                where = text.position(self._text, member.start)
                raise SwarmhookError(f"{name} {where}: {member.key} appears twice", "merge the two into one")
            seen.add(member.key)

    def _parse(self) -> dict[str, Any]:
        try:
            data = json.loads(self._text, parse_constant=fastjson.reject_constant)
        except json.JSONDecodeError as error:
            offset, problem = _diagnose(self._text, error)
            where = text.position(self._text, offset)
            raise SwarmhookError(f"{self.name} {where}: {problem.message}", problem.fix) from None
        except RecursionError:
            raise limits.too_deep(self.name) from None
        except ValueError as error:
            raise SwarmhookError(f"{self.name} is not valid JSON ({error})", "correct that value") from None
        if not isinstance(data, dict):
            raise SwarmhookError(f"{self.name} is not a JSON object", "put its settings between { and }")
        limits.check_nesting(data, self.name)
        for key, shape in _SHAPES.items():
            value = data.get(key)
            if value is not None and not shape.fits(value):
                message = f"{self.name} has {key}: {quoted(json.dumps(value))}"
                raise SwarmhookError(message, f"make it {shape.description}")
        return data

    @property
    def resources(self) -> list[str]:
        return self.data.get(RESOURCES) or []

    @property
    def labels(self) -> list[str]:
        return self.data.get(LABELS) or []

    @property
    def runtimes(self) -> dict[str, dict[str, Any]]:
        return self.data.get(RUNTIMES) or {}

    @property
    def default_runtime(self) -> str:
        return self.data.get(DEFAULT_RUNTIME) or ""

    def edited(self, changes: dict[str, object]) -> "DaemonJson":
        """With these keys set. An empty value removes its key."""
        source = self._text
        for key, value in changes.items():
            if (self.data.get(key) or None) != (value or None):
                source = _with_member(source, key, value)
        return self if source == self._text else DaemonJson(source, self.name)


def load(path: str) -> DaemonJson:
    return DaemonJson(text.decode(files.read_if_present(path, limits.DAEMON_JSON) or b"", path), path)


def _diagnose(source: str, error: json.JSONDecodeError) -> tuple[int, Problem]:
    """Where the mistake is, and what it is in the words of someone who edits the file by hand."""
    before, after = source[: error.pos].rstrip(), source[error.pos :]
    # Python versions differ on whether they point at such a comma or at the bracket.
    last_comma = Problem("a comma comes before a closing bracket", "remove the comma")
    if before.endswith(",") and after.startswith(("}", "]")):
        return len(before) - 1, last_comma
    if re.match(r",\s*[]}]", after):
        return error.pos, last_comma
    if after.startswith(("\u201c", "\u201d", "\u2018", "\u2019", "'")):
        return error.pos, Problem(f"{after[0]} is not a JSON quote", 'replace each with a straight "')
    if after.startswith(("//", "/*", "#")):
        return error.pos, Problem("JSON has no comments", "remove the comment")
    if error.msg == "Extra data":
        return error.pos, Problem("more follows the first object", "merge everything into one pair of braces")
    message = f"not valid JSON at {quoted(after[:20])} ({error.msg})"
    return error.pos, Problem(message, "correct it there or on the line before")


def _members(source: str) -> list[_Member]:
    """Where each top-level key and value is, in text known to be a valid object."""

    def next_token(offset: int) -> int:
        gap = _BETWEEN_TOKENS.match(source, offset)
        return gap.end() if gap else offset

    decoder, members = json.JSONDecoder(), []
    start = next_token(source.index("{") + 1)
    while source[start] != "}":
        key, key_end = decoder.raw_decode(source, start)
        value_start = next_token(key_end)
        _, end = decoder.raw_decode(source, value_start)
        members.append(_Member(key, start, value_start, end))
        start = next_token(end)
    return members


def _with_member(source: str, key: str, value: object) -> str:
    """The text with one key set, removed or added, laid out like the first key that is there."""
    members, newline = _members(source), text.line_end(source)
    opening, closing = source.index("{") + 1, source.rindex("}")
    lead = source[opening : members[0].start] if members else newline + "    "
    indent = lead.rpartition("\n")[2] if "\n" in lead else None
    rendered = json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", newline + (indent or ""))
    rendered = rendered.encode(errors="backslashreplace").decode()

    for place, member in enumerate(members):
        if member.key != key:
            continue
        if value:
            return source[: member.value_start] + rendered + source[member.end :]
        if place:
            return source[: members[place - 1].end] + source[member.end :]
        if len(members) > 1:
            return source[: member.start] + source[members[1].start :]
        return source[:opening] + source[closing:]

    if not members:
        return f'{source[:opening]}{lead}"{key}": {rendered}{newline}{source[closing:]}'
    gap = " " if indent is None else newline + indent
    return f'{source[: members[-1].end]},{gap}"{key}": {rendered}{source[members[-1].end :]}'
