"""config.toml as TOML: parsing it, and reading values with errors that name the key."""

import re
from collections.abc import Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from swarmhook.base import ids, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted

OUR_KEY = "swarm-resources"
NVIDIA_KEY = "swarm-resource"
# Its groups: all up to the value, the key, and the value.
SWARM_LINE = re.compile(r"^([ \t]*(swarm-resources?)[ \t]*=[ \t]*)([^#\r\n]*)", re.MULTILINE)


def variables_in(value: object) -> list[str]:
    names: list[str] = []
    for item in value if isinstance(value, list) else [value]:
        names += re.findall(r"[^\s,]+", str(item))
    # Swarm writes its variables in upper case, whatever the case of the kind.
    return [name.upper() if name.upper().startswith(ids.VARIABLE_PREFIX) else name for name in names]


def salvage_variables(source: str) -> list[str]:
    """The names on the swarm lines of text that does not parse."""
    return variables_in([re.sub(r"[^\w./-]", " ", line[3]) for line in SWARM_LINE.finditer(source)])


def needs_quotes(value: str) -> bool:
    """Bare names, names in curly quotes, or several quoted names without brackets."""
    return bool(re.match(r"""[\w\u201c\u2018]|\[\s*[A-Za-z][^\]]*\]|"[^"]*"\s*,""", value))


def parse_document(source: str, name: str) -> tomlkit.TOMLDocument:
    try:
        document = tomlkit.parse(source)
        limits.check_nesting(document.unwrap(), name)
    except RecursionError:
        raise limits.too_deep(name) from None
    except (TOMLKitError, ValueError) as error:
        raise _syntax_error(source, name, error) from None
    return document


def _syntax_error(source: str, name: str, error: Exception) -> SwarmhookError:
    if "levels deep" in str(error):
        return limits.too_deep(name)
    for line in SWARM_LINE.finditer(source):
        if needs_quotes(line[3]):
            number = source.count("\n", 0, line.start()) + 1
            fix = f'write it as {line[2]} = "{",".join(salvage_variables(line[0]))}"'
            return SwarmhookError(f"{name} line {number} is not valid TOML", fix)
    where = f" line {error.line}" if isinstance(error, ParseError) else ""
    reason = re.sub(r" at line \d+ col \d+$", "", str(error))[:200]
    return SwarmhookError(f"{name}{where} is not valid TOML ({reason})", "correct that line")


class Section:
    """One TOML table."""

    def __init__(self, data: dict[str, Any], file: str, name: str = "") -> None:
        self.data = data
        self._file = file
        self._name = name

    def wrong(self, key: str, expected: str) -> SwarmhookError:
        where = f" under [{self._name}]" if self._name else ""
        return SwarmhookError(f"{self._file} has {key} = {quoted(self.data[key])}{where}", f"make it {expected}")

    def _like(self, key: str, default: Any, expected: str) -> Any:
        value = self.data.get(key, default)
        if type(value) is not type(default):
            raise self.wrong(key, expected)
        return value

    def own_keys(self) -> list[str]:
        """Without a swarm line that was appended to the file, and so landed in its last table."""
        return [key for key in self.data if key not in (OUR_KEY, NVIDIA_KEY)]

    def section(self, key: str) -> "Section":
        name = f"{self._name}.{key}" if self._name else key
        return Section(self._like(key, {}, "a table"), self._file, name)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._like(key, default, "true or false"))

    def number(self, key: str, default: int) -> int:
        return int(self._like(key, default, "a whole number"))

    def text(self, key: str, default: str) -> str:
        value: str = self._like(key, default, "text in quotes")
        if "\0" in value:
            raise self.wrong(key, "text without a NUL character")
        return value

    def words(self, key: str, default: list[str]) -> list[str]:
        value = self.data.get(key, default)
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int) and "\0" not in str(item) for item in items):
            raise self.wrong(key, "a list of quoted names")
        return [str(item) for item in items]

    def one_of(self, key: str, options: Sequence[str]) -> str:
        value = str(self.data[key]).strip().lower()
        if value not in options:
            raise self.wrong(key, " or ".join(f'"{option}"' for option in options))
        return value
