"""What happens to a failure that nobody foresaw: a log for root, and one line for everyone else."""

from __future__ import annotations

import traceback

from . import events, files, limits, paths
from .errors import Problem
from .words import brief

_FILE_LIMIT = 256 * limits.KIB


def report(root: str, error: BaseException) -> Problem:
    summary = f"unexpected {type(error).__name__} ({brief(str(error), 300)})"
    return Problem(summary, keep(root, "".join(traceback.format_exception(error))))


def keep(root: str, text: str) -> str:
    """Log a traceback, and say where it went. Only root may read it, since it can quote settings and secrets."""
    path = root + paths.TRACEBACKS
    entry = f"--- {events.timestamp()}\n{text[-_FILE_LIMIT:]}"
    if files.append_to_log(path, entry.encode(errors="backslashreplace"), 0o600, _FILE_LIMIT):
        return f"this is a fault in swarmhook or its installation, and the traceback is in {path}"
    return "this is a fault in swarmhook or its installation, and 'swarmhook --debug' shows a command's traceback"
