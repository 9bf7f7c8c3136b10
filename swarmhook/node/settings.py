"""The toolkit's config.toml, which holds our settings too."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from swarmhook.base import files, limits, paths, programs
from swarmhook.base.errors import Problem
from swarmhook.base.shapes import RuntimeSettings
from swarmhook.formats import text
from swarmhook.formats.text import nearest
from swarmhook.runtime.snapshot import default_settings

from . import choices
from .choices import OUR_KEYS, Choices
from .toml_values import (
    NVIDIA_KEY,
    OUR_KEY,
    Section,
    parse_document,
    variables_in,
)

TABLE = "swarmhook"
RUNTIME_TABLE = "nvidia-container-runtime"
HOOK_TABLE = "nvidia-container-runtime-hook"
HARDENING_KEY = "accept-nvidia-visible-devices-envvar-when-unprivileged"
_CLOSELY_ALIKE = 0.6  # doctor advises renaming the key, so a loose guess would mislead
_HAND_WRITTEN_KEYS = ("unreserved", "inject", "counts", "monitor", "by-model", "exclude", "share", "limit-memory")
_HAND_WRITTEN_TABLES = ("devices", "kinds", "shares")
_USUAL_SPEC_DIRS = ["/etc/cdi", "/var/run/cdi"]
# Of the toolkit's [features], those that change what its runtime puts into a container.
_INJECTION_FEATURES = ("disable-cuda-compat-lib-hook", "no-additional-gids-for-device-nodes")

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    runtime: RuntimeSettings = field(default_factory=default_settings)
    choices: Choices = field(default_factory=Choices)
    faults: list[Problem] = field(default_factory=list)  # bad values that stop `configure`, and no task
    layout_fault: Problem | None = None  # one of them that leaves a count or a size in doubt, unless an offer is stored
    spec_dirs: list[str] = field(default_factory=_USUAL_SPEC_DIRS.copy)
    hook_path: str = ""
    driver_root: str = ""  # where a driver container keeps the driver's files
    data: dict[str, Any] = field(default_factory=dict)

    def exposes_gpus(self) -> bool:
        """Whether a CUDA image that reserved nothing sees every GPU."""
        is_allowed = self.choices.unreserved_policy == "allow" and not self.runtime["hardened"]
        return is_allowed and bool(programs.find(programs.NVIDIA_RUNTIME))

    def misplaced_keys(self) -> list[KeyPath]:
        """Swarm keys inside a table, where nothing reads them."""
        return [path for path in _key_paths(self.data) if len(path) > 1 and path[-1] in (OUR_KEY, NVIDIA_KEY)]

    def stray_choices(self) -> list[KeyPath]:
        """Our own keys outside [swarmhook], as happens to a line that is appended to the file."""
        ours = [path for path in _key_paths(self.data) if path[-1] in _HAND_WRITTEN_KEYS]
        strays = [path for path in ours if path[:-1] not in ((TABLE,), (TABLE, "shares"), (TABLE, "devices"))]
        return strays + [(name,) for name in _HAND_WRITTEN_TABLES if name in self.data]

    def unknown_keys(self) -> dict[str, str]:
        """Keys under [swarmhook] that mean nothing, each with the nearest that does, if any is near."""
        unknown = [key for key in self.data.get(TABLE, {}) if key not in (*OUR_KEYS, OUR_KEY, NVIDIA_KEY)]
        return {key: nearest(key, OUR_KEYS, alike=_CLOSELY_ALIKE) for key in unknown}


def describe_stray(path: KeyPath) -> Problem:
    *tables, key = path
    if key in _HAND_WRITTEN_TABLES:
        return Problem(f"{paths.CONFIG} has the table [{key}], which nothing reads", f"call it [{TABLE}.{key}]")
    where = f"under [{'.'.join(tables)}]" if tables else "above the first table"
    return Problem(f"{key} sits {where} in {paths.CONFIG}, where nothing reads it", f"move it directly under [{TABLE}]")


def _key_paths(table: dict[str, Any]) -> Iterator[KeyPath]:
    for key, value in table.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *path) for path in _key_paths(value))


def read_text(root: str) -> str:
    path = root + paths.CONFIG
    return text.decode(files.read_if_present(path, limits.CONFIG) or b"", path)


def load(root: str) -> Settings:
    return parse(read_text(root), root + paths.CONFIG)


def parse(source: str, name: str) -> Settings:
    document = parse_document(source, name)
    top = Section(document.unwrap(), name)
    chosen, faults = choices.read(top.section(TABLE))
    hook_path = top.section(HOOK_TABLE).text("path", "")

    runtime = _runtime_settings(top, chosen)
    if hook_path and not programs.is_ours(hook_path):
        runtime["nvidia_hook"] = hook_path
    elif hook_path and chosen.original and chosen.original.hook_path:
        runtime["nvidia_hook"] = chosen.original.hook_path
    if runtime["hardened"]:
        document[HARDENING_KEY] = True
        runtime["config_without_hardening"] = document.as_string()

    cdi = top.section(RUNTIME_TABLE).section("modes").section("cdi")
    return Settings(
        runtime=runtime,
        choices=chosen,
        faults=list(faults.values()),
        layout_fault=_layout_fault(top.section(TABLE), faults),
        spec_dirs=cdi.words("spec-dirs", _USUAL_SPEC_DIRS),
        hook_path=hook_path,
        driver_root=top.section("nvidia-container-cli").text("root", "").rstrip("/"),
        data=top.data,
    )


def _layout_fault(ours: Section, faults: dict[str, Problem]) -> Problem | None:
    """Format 1 had neither counts nor sizes."""
    if ours.data.get("format", 1) == 1 and "counts" not in ours.data and "limit-memory" not in ours.data:
        return None
    return next((faults[key] for key in choices.LAYOUT_KEYS if key in faults), None)


def _runtime_settings(top: Section, chosen: Choices) -> RuntimeSettings:
    defaults = default_settings()
    nvidia = top.section(RUNTIME_TABLE)
    cdi = nvidia.section("modes").section("cdi")
    nvidia_variables = variables_in(top.words(NVIDIA_KEY, []))
    return {
        **defaults,
        "gpu_variables": list(dict.fromkeys([*variables_in(top.words(OUR_KEY, [])), *nvidia_variables])),
        "nvidia_variables": nvidia_variables,
        "unreserved": chosen.unreserved_policy,
        "has_open_cards": chosen.has_open_cards,
        "inject": chosen.inject,
        "mode": nvidia.text("mode", defaults["mode"]).lower(),
        "runtimes": nvidia.words("runtimes", defaults["runtimes"]),
        "cdi_kind": cdi.text("default-kind", defaults["cdi_kind"]),
        "annotation_prefixes": cdi.words("annotation-prefixes", defaults["annotation_prefixes"]),
        "injection_keys": _injection_keys(top),
        "accepts_mounts": top.flag("accept-nvidia-visible-devices-as-volume-mounts", False),
        "disable_require": top.flag("disable-require", False),
        "hardened": not top.flag(HARDENING_KEY, True),
    }


def _injection_keys(top: Section) -> list[str]:
    """The keys by which the operator shapes what NVIDIA's runtime injects. A CDI spec on disk knows none of them."""
    on_the_fly = top.section(RUNTIME_TABLE).section("modes").section("jit-cdi")
    features = top.section("features")
    keys = [key for key in on_the_fly.own_keys() if on_the_fly.data[key]]
    return keys + [key for key in _INJECTION_FEATURES if features.data.get(key)]
