"""A bundle's config.json, and its environment."""

from __future__ import annotations

import os

from swarmhook.base import fastjson, files, limits
from swarmhook.base.errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from swarmhook.base.shapes import Json

_FIX = "a bundle needs an OCI runtime spec as its config.json"

# The parts that we read or edit, parents first, with the type of each and of its items.
_SHAPE: tuple[tuple[str, type, type | None], ...] = (
    ("process", dict, None),
    ("process.env", list, str),
    ("process.user", dict, None),
    ("process.user.additionalGids", list, int),
    ("annotations", dict, None),
    ("mounts", list, dict),
    ("hooks", dict, None),
    *(
        (f"hooks.{stage}", list, dict)
        for stage in ("prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop")
    ),
    ("linux", dict, None),
    ("linux.devices", list, dict),
    ("linux.resources", dict, None),
    ("linux.resources.devices", list, dict),
)


def load(path: str) -> Json:
    return parse(files.read(path, limits.SPEC), path)


def parse(data: bytes, name: str) -> Json:
    spec = fastjson.parse_object(data, name, _FIX)
    for field, kind, item_kind in _SHAPE:
        *parents, key = field.split(".")
        value = view(spec, *parents).get(key)
        if value is None:
            continue
        if not isinstance(value, kind) or (item_kind and not all(isinstance(item, item_kind) for item in value)):  # type: ignore[attr-defined]
            raise SwarmhookError(f"{name} has a value of the wrong type in {field}", _FIX)
    return spec


def save(path: str, spec: Json) -> None:
    path = os.path.realpath(path)
    status = os.stat(path)
    try:
        data = fastjson.dumps(spec)
    except ValueError:
        raise SwarmhookError(f"{path} holds a number too large to write back", _FIX) from None
    files.replace(path, data, status.st_mode & 0o7777, (status.st_uid, status.st_gid))


def view(spec: Json, *keys: str) -> Json:
    """A nested object for reading, empty if it is absent."""
    for key in keys:
        spec = spec.get(key) or {}
    return spec


def section(spec: Json, *keys: str) -> Json:
    """A nested object for editing, created if it is absent."""
    for key in keys:
        if spec.get(key) is None:
            spec[key] = {}
        spec = spec[key]
    return spec


def environment(spec: Json) -> dict[str, str]:
    return environment_of(view(spec, "process").get("env") or ())


def environment_of(entries: Iterable[str]) -> dict[str, str]:
    """From entries of the form NAME=VALUE. The last duplicate wins, as it does in runc."""
    return {name: value for name, _, value in (str(entry).partition("=") for entry in entries)}


def set_environment(spec: Json, changes: dict[str, str], drop: tuple[str, ...] = ()) -> None:
    """Leave exactly one entry for each changed name, and none for a dropped one."""
    process = section(spec, "process")
    gone = {*changes, *drop}
    kept = [entry for entry in process.get("env") or () if entry.partition("=")[0] not in gone]
    process["env"] = kept + [f"{name}={value}" for name, value in changes.items()]
