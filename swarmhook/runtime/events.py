"""The log of reassignments, refusals and warnings: JSON lines, in at most two small files."""

from __future__ import annotations

import time

from . import fastjson, files, limits, paths
from .errors import SwarmhookError, brief

FORMAT = 1
FILE_LIMIT = 512 * limits.KIB
_FIELDS = ("time", "event", "container", "message")


def timestamp(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def record(root: str, event: str, container: str, message: str) -> None:
    """Never fails: a full disk under the log must not stop a container."""
    path = root + paths.EVENTS
    values = (timestamp(), event, brief(container), brief(message, 2000))
    line = fastjson.dumps({"format": FORMAT, **dict(zip(_FIELDS, values, strict=True))}) + b"\n"
    files.append_to_log(path, line, 0o644, FILE_LIMIT)


def recent(root: str, count: int) -> list[dict[str, str]]:
    lines: list[bytes] = []
    for suffix in (".1", ""):
        try:
            lines += (files.read_if_present(root + paths.EVENTS + suffix, 8 * FILE_LIMIT) or b"").splitlines()
        except SwarmhookError:
            continue
    found = []
    for line in lines[-count:]:
        try:
            entry = fastjson.loads(line)
            found.append({field: str(entry[field]) for field in _FIELDS})
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
    return found
