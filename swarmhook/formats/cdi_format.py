"""One CDI spec file, read strictly: we must be able to carry out all of it."""

import re
from dataclasses import dataclass
from typing import Any

from swarmhook.runtime import fastjson
from swarmhook.runtime.errors import SwarmhookError, quoted
from swarmhook.runtime.shapes import Json

from . import yaml_tree

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")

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
    if file.endswith(".json"):
        data = fastjson.parse_object(source.encode(), file, "")
    else:
        data = yaml_tree.parse(source, file).data()
    version = data.get("cdiVersion") if isinstance(data, dict) else None
    if str(version).removeprefix("v") not in VERSIONS:
        raise SwarmhookError(f"{file} has cdiVersion {quoted(version)}, and we know {VERSIONS[0]} to {VERSIONS[-1]}")
    spec = _checked(data, _SPEC, "the spec", file)
    devices = {device["name"]: device["containerEdits"] for device in spec["devices"]}
    if len(devices) < len(spec["devices"]):
        raise SwarmhookError(f"{file} gives two devices one name")
    common = spec.get("containerEdits", {})
    for node in (node for edits in (common, *devices.values()) for node in edits.get("deviceNodes", ())):
        if not node.get("major"):  # Go's way to say that the numbers are absent
            node.pop("major", None)
            node.pop("minor", None)
        if node.get("type") == "u":
            node["type"] = "c"
    return CdiSpec(file, spec["kind"], common, devices)


def _checked(value: Any, schema: Any, field: str, file: str) -> Any:
    """The value without its empty fields, if it fits the schema."""
    if isinstance(schema, str) and type(value) in (str, int) and re.fullmatch(schema, str(value)):
        return str(value)
    if (schema is int and type(value) is int and value >= 0) or (schema is dict and isinstance(value, dict)):
        return value
    if isinstance(schema, list) and isinstance(value, list):
        return [_checked(item, schema[0], field, file) for item in value]
    if not (isinstance(schema, dict) and isinstance(value, dict)):
        raise SwarmhookError(f"{file} has {quoted(value)} for {field}")

    # Go's JSON reader takes field names in any letter case.
    given = {key.lower(): (key, item) for key, item in value.items() if item not in (None, "", [], {})}
    checked = {}
    for label, inner in schema.items():
        name = label.rstrip("!")
        if name.lower() in given:
            checked[name] = _checked(given.pop(name.lower())[1], inner, name, file)
        if label.endswith("!") and not checked.get(name):
            raise SwarmhookError(f"{file} lacks {name} in {field}")
    for key, _ in given.values():
        raise SwarmhookError(f"{file} has {quoted(key)} in {field}, which swarmhook cannot apply")
    return checked
