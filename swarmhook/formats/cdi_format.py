"""One CDI spec file, read strictly: we must be able to carry out all of it."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from swarmhook.base import fastjson
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import listed, quoted

from . import yaml_tree

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
_FIX = "make it anew with 'nvidia-ctk cdi generate'"

# A schema is a pattern for text, `int`, `dict` for anything, a list of one schema, or fields ("!" if required).
_TEXT = r"[^\0]*"
_PATH = r"[^\0]+"
_ENV = [r"[^=\0]+=[^\0]*"]
_EDITS = {
    "env": _ENV,
    "deviceNodes": [
        {
            "path!": _PATH,
            "hostPath": _TEXT,
            "type": "[bcup]?",
            "permissions": "[rwm]*|none",
            **dict.fromkeys(("major", "minor", "fileMode", "uid", "gid"), int),
        }
    ],
    "mounts": [{"hostPath!": _PATH, "containerPath!": _PATH, "type": _TEXT, "options": [_TEXT]}],
    "hooks": [
        {
            "hookName!": "prestart|createRuntime|createContainer|startContainer|poststart|poststop",
            "path!": r"/[^\0]*",
            "args": [_TEXT],
            "env": _ENV,
            "timeout": int,
        }
    ],
    "additionalGids": [int],
}
_SPEC = {
    "cdiVersion!": _TEXT,
    "kind!": r"[\w.-]+/[\w.-]+",
    "annotations": dict,
    "devices!": [{"name!": r"[A-Za-z0-9][\w.:/-]*", "annotations": dict, "containerEdits!": _EDITS}],
    "containerEdits": _EDITS,
}


@dataclass(frozen=True)
class CdiSpec:
    file: str
    kind: str
    common: Json
    devices: dict[str, Json]


def parse(source: str, file: str) -> CdiSpec:
    """The spec, or one error that names all of its problems."""
    if file.endswith(".json"):
        data = fastjson.parse_object(source.encode(), file, "")
    else:
        data = yaml_tree.parse(source, file).data()
    version = data.get("cdiVersion") if isinstance(data, dict) else None
    if version is None:
        raise SwarmhookError(f"{file} is not a CDI spec, since it has no cdiVersion", _FIX)
    if str(version).removeprefix("v") not in VERSIONS:
        problem = f"{file} has cdiVersion {quoted(version)}, and swarmhook reads {VERSIONS[0]} to {VERSIONS[-1]}"
        raise SwarmhookError(problem, f"{_FIX}, or upgrade swarmhook")

    problems: list[str] = []
    spec = _checked(data, _SPEC, "the spec", problems)
    names = Counter(device.get("name") for device in spec.get("devices") or () if device)
    problems += [f"gives two devices one name, {quoted(name)}" for name, times in names.items() if name and times > 1]
    if problems:
        raise SwarmhookError(f"{file} {listed(list(dict.fromkeys(problems)), most=8)}", _FIX)

    common = spec.get("containerEdits", {})
    devices = {device["name"]: device["containerEdits"] for device in spec["devices"]}
    for edits in (common, *devices.values()):
        for device_node in edits.get("deviceNodes", ()):
            _normalise(device_node)
    return CdiSpec(file, spec["kind"], common, devices)


def _normalise(device_node: Json) -> None:
    # Go leaves zeros out when it writes a spec. So no major means no numbers, and a major alone means minor 0.
    if not device_node.get("major"):
        device_node.pop("major", None)
        device_node.pop("minor", None)
    if device_node.get("type") == "u":  # mknod's other letter for a character device
        device_node["type"] = "c"


def _checked(value: Any, schema: Any, field: str, problems: list[str]) -> Any:
    """The value without its empty fields. What does not fit the schema becomes None, and is added to `problems`."""
    if isinstance(schema, str) and type(value) in (str, int) and re.fullmatch(schema, str(value)):
        return str(value)
    if schema is int and type(value) is int and value >= 0:
        return value
    if schema is dict and isinstance(value, dict):
        return value
    if isinstance(schema, list) and isinstance(value, list):
        return [_checked(item, schema[0], field, problems) for item in value]
    if isinstance(schema, dict) and isinstance(value, dict):
        return _checked_fields(value, schema, field, problems)
    problems.append(f"has {quoted(value)} for {field}")
    return None


def _checked_fields(value: Json, schema: Json, field: str, problems: list[str]) -> Json:
    # Go's JSON reader takes field names in any letter case.
    unread = {key.lower(): key for key, item in value.items() if item not in (None, "", [], {})}
    checked = {}
    for label, inner_schema in schema.items():
        name = label.removesuffix("!")
        problems_before = len(problems)
        if key := unread.pop(name.lower(), None):
            checked[name] = _checked(value[key], inner_schema, name, problems)
        is_reported = len(problems) > problems_before
        if label.endswith("!") and not checked.get(name) and not is_reported:
            problems.append(f"lacks {name} in {field}")
    problems += [f"has {quoted(key)} in {field} (which swarmhook cannot apply)" for key in unread.values()]
    return checked
