"""The log of reassignments, refusals and warnings: JSON lines, in at most two small files."""

from __future__ import annotations

import os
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
    try:
        files.make_folder(os.path.dirname(path))
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "wb", buffering=0) as file:
            file.write(line)
            written = os.fstat(file.fileno())
            if written.st_size > FILE_LIMIT and os.path.samestat(written, os.stat(path)):
                os.replace(path, path + ".1")
    except OSError:
        pass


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
