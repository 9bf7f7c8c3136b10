"""The operator's choices: the [swarmhook] table of config.toml. To add a setting, add a field to `Choices`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from swarmhook.base import ids, limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Inject, Unreserved
from swarmhook.nvidia.gpus import Gpu

from .toml_values import Section

# In format 3, a key that is left out takes the safe default. In the earlier ones it keeps the meaning that it had.
FORMAT = 3
KIND_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
MIB_PER_GB = 1024
_SIZE = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,3})?) *g(?:i?b)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Share:
    """How a card is divided: into a number of slots, or into slots of a size."""

    slots: int = 0
    mib: int = 0

    def slots_on(self, gpu: Gpu) -> int:
        return gpu.usable_mib // self.mib if self.mib else self.slots

    def __str__(self) -> str:
        if not self.mib:
            return str(self.slots)
        return f"{round(self.mib / MIB_PER_GB, 3):g}GB"


SHARE_FORMS = f"a number from 1 to {limits.SLOTS}, or a size of 1GB or more such as 6GB"


def parse_share(text: str) -> Share | None:
    if size := _SIZE.fullmatch(text.strip()):
        mib = round(float(size[1]) * MIB_PER_GB)
        return Share(mib=mib) if mib >= MIB_PER_GB else None
    slots = ids.whole_number(text.strip())
    return Share(slots=slots) if slots and slots <= limits.SLOTS else None


@dataclass(frozen=True)
class Original:
    """The node as it was before swarmhook, which `--remove` gives back."""

    default_runtime: str = ""
    kinds: list[str] = field(default_factory=list)
    variables: str = ""
    mode: str | None = None  # this and the hook's path are recorded only while --hook has replaced them
    hook_path: str | None = None
    added_runtime: str = ""


def _format(section: Section, key: str) -> int:
    number = section.number(key, 1)
    if number > FORMAT:
        raise section.wrong(key, f"{FORMAT} after checking the table, or upgrade swarmhook")
    return number


def _flag(section: Section, key: str) -> bool:
    return section.flag(key, False)


def _kind(section: Section, key: str) -> str:
    name = section.text(key, "")
    if not KIND_NAME.fullmatch(name):
        raise section.wrong(key, "a name of letters, digits, dots, dashes and underscores")
    return name


def _share(section: Section, key: str) -> Share:
    share = parse_share(str(section.data[key]))
    if not share:
        raise section.wrong(key, SHARE_FORMS)
    return share


def _kinds(section: Section, key: str) -> dict[str, str]:
    inner = section.section(key)
    return {name: _kind(inner, name) for name in inner.own_keys()}


def _shares(section: Section, key: str) -> dict[str, Share]:
    inner = section.section(key)
    return {name: _share(inner, name) for name in inner.own_keys()}


def _devices(section: Section, key: str) -> dict[str, list[str]]:
    inner = section.section(key)
    if wrong := [kind for kind in inner.own_keys() if not KIND_NAME.fullmatch(kind)]:
        raise inner.wrong(wrong[0], "a kind whose name has only letters, digits, dots, dashes and underscores")
    return {kind: inner.words(kind, []) for kind in inner.own_keys()}


def _original(section: Section, key: str) -> Original | None:
    inner = section.section(key)
    if not inner.own_keys():
        return None
    return Original(
        default_runtime=inner.text("default-runtime", ""),
        kinds=inner.words("kinds", []),
        variables=inner.text("variables", ""),
        mode=inner.text("mode", "") if "mode" in inner.data else None,
        hook_path=inner.text("hook-path", "") if "hook-path" in inner.data else None,
        added_runtime=inner.text("added-runtime", ""),
    )


def _setting(read: Callable[[Section, str], object], *, guards_tasks: bool = False, key: str = "") -> dict[str, Any]:
    """A bad value in a key that `guards_tasks` refuses GPU tasks. In any other key it only stops `configure`."""
    return {"read": read, "guards_tasks": guards_tasks, "key": key}


@dataclass(frozen=True)
class Choices:
    """Each field is a key, with dashes for underscores. None stands for a choice that the owner has not made."""

    format: int = field(default=1, metadata=_setting(_format, guards_tasks=True))
    unreserved: Unreserved | None = field(
        default=None,
        metadata=_setting(lambda section, key: section.one_of(key, get_args(Unreserved)), guards_tasks=True),
    )
    inject: Inject = field(
        default="auto",
        metadata=_setting(lambda section, key: section.one_of(key, get_args(Inject)), guards_tasks=True),
    )
    hook: bool = field(default=False, metadata=_setting(_flag))
    counts: bool | None = field(default=None, metadata=_setting(_flag))
    monitor: bool | None = field(default=None, metadata=_setting(_flag))
    by_model: bool = field(default=False, metadata=_setting(_flag))
    kind: str = field(default="", metadata=_setting(_kind))
    kinds: dict[str, str] = field(default_factory=dict, metadata=_setting(_kinds))  # by UUID or model kind
    exclude: list[str] = field(
        default_factory=list,
        metadata=_setting(lambda section, key: section.words(key, []), guards_tasks=True),
    )
    share: Share | None = field(default=None, metadata=_setting(_share))  # None keeps the slots that are advertised
    shares: dict[str, Share] = field(default_factory=dict, metadata=_setting(_shares))
    devices: dict[str, list[str]] = field(default_factory=dict, metadata=_setting(_devices))  # by kind
    limit_memory: bool | None = field(default=None, metadata=_setting(_flag, guards_tasks=True))
    original: Original | None = field(default=None, metadata=_setting(_original, key="before"))

    @property
    def has_safe_defaults(self) -> bool:
        """False until a person runs `configure` of this release, so that an upgrade alone changes no policy."""
        return self.format >= FORMAT

    @property
    def unreserved_policy(self) -> Unreserved:
        return self.unreserved or ("deny" if self.has_safe_defaults else "allow")

    @property
    def has_open_cards(self) -> bool:
        """Whether --gpus and --device are kept to the cards that no reservation is on."""
        return self.has_safe_defaults and self.unreserved_policy in ("open", "deny")

    @property
    def wants_memory_limits(self) -> bool:
        return self.has_safe_defaults if self.limit_memory is None else self.limit_memory

    def expects_memory_limits(self, has_sized_slots: bool) -> bool:
        """Whether the operator should hear of it when the node cannot set them."""
        return bool(self.limit_memory) or (self.wants_memory_limits and has_sized_slots)

    def rename_of(self, uuid: str, model: str) -> str:
        return self.kinds.get(uuid) or self.kinds.get(model, "")

    def kind_for(self, uuid: str, model: str) -> str:
        """The kind that was chosen for this GPU, if any was."""
        return self.rename_of(uuid, model) or self.kind

    def share_of(self, kind: str) -> Share | None:
        """In any letter case, since a task's variable does not keep the case of its kind."""
        by_variable = {ids.variable_of(name): share for name, share in self.shares.items()}
        return self.shares.get(kind) or by_variable.get(ids.variable_of(kind)) or self.share


_FIELDS = {choice.metadata["key"] or choice.name.replace("_", "-"): choice for choice in fields(Choices)}
OUR_KEYS = tuple(_FIELDS)
# On a node that has no stored offer, these keys are all that says what a count or a slot of a size means.
LAYOUT_KEYS = ("counts", "kind", "kinds", "share", "shares")


def read(section: Section) -> tuple[Choices, dict[str, Problem]]:
    """The choices, and by their keys the bad values that were passed over because no task need depend on them."""
    values: dict[str, Any] = {}
    faults = {}
    for key, choice in _FIELDS.items():
        if key not in section.data:
            continue
        try:
            values[choice.name] = choice.metadata["read"](section, key)
        except SwarmhookError as error:
            if choice.metadata["guards_tasks"]:
                raise
            faults[key] = error.problem
    return Choices(**values), faults


def stored(choices: Choices) -> dict[str, object]:
    """Each key's value for config.toml, or None where the default needs no line."""
    defaults = Choices()
    values: dict[str, object] = {}
    for key, choice in _FIELDS.items():
        value = getattr(choices, choice.name)
        values[key] = None if value == getattr(defaults, choice.name) else _as_toml(value)
    return {**values, "format": choices.format}


def _as_toml(value: object) -> object:
    if isinstance(value, Share):
        return str(value) if value.mib else value.slots
    if isinstance(value, Original):
        entries = {
            "default-runtime": value.default_runtime,
            "kinds": value.kinds,
            "variables": value.variables,
            "mode": value.mode,
            "hook-path": value.hook_path,
            "added-runtime": value.added_runtime or None,
        }
        return {key: entry for key, entry in entries.items() if entry is not None}
    if isinstance(value, dict):
        return {key: _as_toml(entry) for key, entry in value.items()}
    return value
