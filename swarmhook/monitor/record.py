"""The monitor's memory of each card's health, kept on disk so that a restart forgets nothing."""

import json
from dataclasses import dataclass, field

import cattrs

from swarmhook.nvidia.kernel_log import Position
from swarmhook.runtime import fastjson, files, limits, paths
from swarmhook.runtime.errors import SwarmhookError, brief

from .health import CardHealth

FORMAT = 1
PATH = paths.STATE + "/health.json"
_LOCK_SECONDS = 30
_converter = cattrs.Converter(omit_if_default=True)


@dataclass(frozen=True)
class Record:
    boot_id: str = ""
    kernel_log: Position = field(default_factory=Position)
    cards: dict[str, CardHealth] = field(default_factory=dict)  # by UUID; only those with something to remember


class Damaged(SwarmhookError):
    pass


def lock(root: str) -> files.Lock:
    """Held from reading the record to writing it, and around every change to the list of failures."""
    return files.Lock(f"{root}{paths.STATE}/.health.lock", _LOCK_SECONDS)


def load(root: str) -> Record:
    name = root + PATH
    data = files.read_if_present(name, limits.STATE_FILE)
    if data is None:
        return Record()
    try:
        document = fastjson.parse_object(data, name, "")
    except SwarmhookError:
        raise Damaged(f"{name} is not valid JSON") from None
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise SwarmhookError(
            f"{name} has format {brief(str(version))}, and this release reads format {FORMAT}",
            "upgrade swarmhook, or delete that file: failed GPUs then stay out until a reboot or 'swarmhook uncordon'",
        )
    try:
        return _converter.structure(document, Record)
    except (cattrs.BaseValidationError, AttributeError):
        raise Damaged(f"{name} is not a health record that swarmhook wrote") from None


def save(root: str, record: Record) -> None:
    document = {"format": FORMAT, **_converter.unstructure(record)}
    files.replace(root + PATH, json.dumps(document, indent=2).encode() + b"\n", durable=True)
