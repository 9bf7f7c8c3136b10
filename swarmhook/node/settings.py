"""The toolkit's config.toml, which holds our settings too."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from swarmhook.formats import text
from swarmhook.runtime import files, ids, limits, paths, programs
from swarmhook.runtime.errors import SwarmhookError, quoted
from swarmhook.runtime.shapes import RuntimeSettings
from swarmhook.runtime.snapshot import default_settings

FORMAT = 1
TABLE = "swarmhook"
OUR_KEY = "swarm-resources"
NVIDIA_KEY = "swarm-resource"
RUNTIME_TABLE = "nvidia-container-runtime"
HOOK_TABLE = "nvidia-container-runtime-hook"
HARDENING_KEY = "accept-nvidia-visible-devices-envvar-when-unprivileged"
KIND_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")

SWARM_LINE = re.compile(r"^([ \t]*(swarm-resources?)[ \t]*=[ \t]*)([^#\r\n]*)", re.M)
_TYPE_NAMES = {str: "text in quotes", bool: "true or false", int: "a whole number", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class Choices:
    """The [swarmhook] table. Each field is a key, with dashes for underscores."""

    unreserved: str = "allow"
    inject: str = "auto"
    hook: bool = False
    by_model: bool = False
    kind: str = ""
    kinds: dict[str, str] = field(default_factory=dict)  # by UUID or model kind
    exclude: list[str] = field(default_factory=list)
    share: int = 0  # 0 keeps whatever slots are advertised
    shares: dict[str, int] = field(default_factory=dict)
    before: dict[str, Any] = field(default_factory=dict)  # what `--remove` gives back

    def rename_of(self, uuid: str, model: str) -> str:
        return self.kinds.get(uuid) or self.kinds.get(model, "")

    def kind_for(self, uuid: str, model: str) -> str:
        """The kind that was chosen for this GPU, if any was."""
        return self.rename_of(uuid, model) or self.kind


OUR_KEYS = ("format", *(choice.name.replace("_", "-") for choice in fields(Choices)))
_HAND_WRITTEN_KEYS = ("unreserved", "inject", "by-model", "exclude", "share")


@dataclass(frozen=True)
class Settings:
    runtime: RuntimeSettings = field(default_factory=default_settings)
    choices: Choices = field(default_factory=Choices)
    spec_dirs: list[str] = field(default_factory=lambda: ["/etc/cdi", "/var/run/cdi"])
    cdi_kind: str = "nvidia.com/gpu"
    hook_path: str = ""
    data: dict[str, Any] = field(default_factory=dict)

    def exposes_gpus(self) -> bool:
        """Whether a CUDA image that reserved nothing sees every GPU."""
        is_allowed = self.runtime["unreserved"] == "allow" and not self.runtime["trusting_config"]
        return is_allowed and bool(programs.find(programs.NVIDIA_RUNTIME))

    def misplaced_keys(self) -> list[tuple[str, ...]]:
        """Swarm keys inside a table, where nothing reads them."""
        return [path for path in _key_paths(self.data) if len(path) > 1 and path[-1] in (OUR_KEY, NVIDIA_KEY)]

    def stray_choices(self) -> list[tuple[str, ...]]:
        """Our own keys outside [swarmhook], as happens to a line that is appended to the file."""
        ours = (path for path in _key_paths(self.data) if path[-1] in _HAND_WRITTEN_KEYS)
        return [path for path in ours if path[:-1] not in ((TABLE,), (TABLE, "shares"))]

    def unknown_keys(self) -> dict[str, str]:
        """Keys under [swarmhook] that mean nothing, each with the nearest that does."""
        return {
            key: "".join(difflib.get_close_matches(key.lower(), OUR_KEYS, 1))
            for key in self.data.get(TABLE, {})
            if key not in (*OUR_KEYS, OUR_KEY, NVIDIA_KEY)
        }


def describe_stray(path: tuple[str, ...]) -> tuple[str, str]:
    """A problem and its fix."""
    where = f"under [{'.'.join(path[:-1])}]" if path[1:] else "above the first table"
    return f"{path[-1]} sits {where} in {paths.CONFIG}, where nothing reads it", f"move it directly under [{TABLE}]"


def _key_paths(table: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in table.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *path) for path in _key_paths(value))


def read_text(root: str) -> str:
    path = root + paths.CONFIG
    return text.decode(files.read_if_present(path, limits.CONFIG) or b"", path)


def load(root: str) -> Settings:
    return parse(read_text(root), root + paths.CONFIG)


def variables_in(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    names = (name for item in items for name in re.findall(r"[^\s,]+", str(item)))
    # Swarm writes its variables in upper case, whatever the case of the kind.
    return [name.upper() if name.upper().startswith(ids.VARIABLE_PREFIX) else name for name in names]


def salvage_variables(source: str) -> list[str]:
    """The names on the swarm lines of text that does not parse."""
    return variables_in([re.sub(r"[^\w./-]", " ", line[3]) for line in SWARM_LINE.finditer(source)])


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


def needs_quotes(value: str) -> bool:
    """Bare names, names in curly quotes, or several quoted names without brackets."""
    return bool(re.match(r"""[\w\u201c\u2018]|\[\s*[A-Za-z][^\]]*\]|"[^"]*"\s*,""", value))


class _Table:
    """Typed access to one table, with errors that name the key."""

    def __init__(self, data: dict[str, Any], file: str, name: str = "") -> None:
        self._data, self._file, self._name = data, file, name

    def wrong(self, key: str, expected: str) -> SwarmhookError:
        where = f" under [{self._name}]" if self._name else ""
        return SwarmhookError(f"{self._file} has {key} = {quoted(self._data[key])}{where}", f"make it {expected}")

    def get(self, key: str, default: Any) -> Any:
        value = self._data.get(key, default)
        if type(value) is not type(default):
            raise self.wrong(key, _TYPE_NAMES[type(default)])
        return value

    def table(self, key: str) -> "_Table":
        return _Table(self.get(key, {}), self._file, f"{self._name}.{key}".lstrip("."))

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def words(self, key: str, default: list[str]) -> list[str]:
        value = self._data.get(key, default)
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int) and "\0" not in str(item) for item in items):
            raise self.wrong(key, "a list of quoted names")
        return [str(item) for item in items]

    def one_of(self, key: str, *options: str) -> str:
        value = str(self._data.get(key, options[0])).strip().lower()
        if value not in options:
            raise self.wrong(key, " or ".join(f'"{option}"' for option in options))
        return value

    def kind(self, key: str) -> str:
        value: str = self.get(key, "")
        if key in self._data and not KIND_NAME.fullmatch(value):
            raise self.wrong(key, "a name of letters, digits, dots, dashes and underscores")
        return value

    def slots(self, key: str) -> int:
        value: int = self.get(key, 0)
        if key in self._data and not 1 <= value <= limits.SLOTS:
            raise self.wrong(key, f"a number from 1 to {limits.SLOTS}")
        return value


def _choices(ours: _Table) -> Choices:
    if ours.get("format", FORMAT) > FORMAT:
        raise ours.wrong("format", f"{FORMAT} after checking the table, or upgrade swarmhook")
    kinds, shares, before = ours.table("kinds"), ours.table("shares"), ours.table("before")
    return Choices(
        unreserved=ours.one_of("unreserved", "allow", "deny"),
        inject=ours.one_of("inject", "auto", "cdi", "nvidia"),
        hook=ours.get("hook", False),
        by_model=ours.get("by-model", False),
        kind=ours.kind("kind"),
        kinds={key: kinds.kind(key) for key in kinds if key not in (OUR_KEY, NVIDIA_KEY)},
        exclude=ours.words("exclude", []),
        share=ours.slots("share"),
        shares={key: shares.slots(key) for key in shares if key not in (OUR_KEY, NVIDIA_KEY)},
        before={
            key: before.words(key, []) if key == "kinds" else before.get(key, "")
            for key in before
            if key not in (OUR_KEY, NVIDIA_KEY)
        },
    )


def parse(source: str, name: str) -> Settings:
    document = parse_document(source, name)
    data = document.unwrap()
    top, defaults = _Table(data, name), Settings()
    choices, nvidia = _choices(top.table(TABLE)), top.table(RUNTIME_TABLE)
    cdi = nvidia.table("modes").table("cdi")
    hook_path = top.table(HOOK_TABLE).get("path", "")
    nvidia_hook = choices.before.get("hook-path") if programs.is_ours(hook_path.replace("\0", "")) else hook_path

    trusting_config = ""
    if not top.get(HARDENING_KEY, True):
        document[HARDENING_KEY] = True
        trusting_config = document.as_string()

    runtime: RuntimeSettings = {
        "listed": list(dict.fromkeys(variables_in([*top.words(OUR_KEY, []), *top.words(NVIDIA_KEY, [])]))),
        "unreserved": choices.unreserved,
        "inject": choices.inject,
        "mode": nvidia.get("mode", "auto").lower(),
        "runtimes": nvidia.words("runtimes", defaults.runtime["runtimes"]),
        "nvidia_hook": nvidia_hook or defaults.runtime["nvidia_hook"],
        "annotation_prefixes": cdi.words("annotation-prefixes", defaults.runtime["annotation_prefixes"]),
        "accepts_mounts": top.get("accept-nvidia-visible-devices-as-volume-mounts", False),
        "disable_require": top.get("disable-require", False),
        "trusting_config": trusting_config,
    }
    spec_dirs, cdi_kind = cdi.words("spec-dirs", defaults.spec_dirs), cdi.get("default-kind", defaults.cdi_kind)
    return Settings(runtime, choices, spec_dirs, cdi_kind, hook_path, data)
