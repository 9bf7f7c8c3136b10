"""The log of what the runtime and the monitor did or noticed: JSON lines, in at most two small files."""

from __future__ import annotations

import time

from . import fastjson, files, limits, paths
from .errors import SwarmhookError
from .words import brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Event

FORMAT = 1
FILE_LIMIT = 512 * limits.KIB
_FIELDS = ("time", "event", "container", "message")


def timestamp(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def record(root: str, event: Event, container: str, message: str, name: str = "") -> None:
    """Never fails: a full disk under the log must not stop a container."""
    entry = {
        "format": FORMAT,
        "time": timestamp(),
        "event": event,
        "container": brief(container),
        "message": brief(message, 2000),
    }
    if name:
        entry["name"] = brief(name)
    files.append_to_log(root + paths.EVENTS, fastjson.dumps(entry) + b"\n", 0o644, FILE_LIMIT)


def recent(root: str, count: int, only: Event | None = None) -> list[dict[str, str]]:
    """Oldest first. An entry has a `name` only if its container's was known."""
    lines: list[bytes] = []
    for suffix in (".1", ""):
        try:
            lines += (files.read_if_present(root + paths.EVENTS + suffix, 8 * FILE_LIMIT) or b"").splitlines()
        except SwarmhookError:
            continue
    if only:
        mark = f'"event":"{only}"'.encode()
        lines = [line for line in lines if mark in line]
    found = []
    for line in lines[-count:]:
        try:
            entry = fastjson.loads(line)
            fields = (*_FIELDS, "name") if "name" in entry else _FIELDS
            found.append({field: str(entry[field]) for field in fields})
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
    return found
