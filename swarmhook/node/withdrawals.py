"""GPUs that are out of service: cordons, which people make, and failures, which the monitor finds.

Each of the two files maps a UUID to a reason. Neither is a setting, so `configure` and its backups never touch them.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from swarmhook.runtime import fastjson, files, limits
from swarmhook.runtime.errors import SwarmhookError

FORMAT = 1
_LOCK_SECONDS = 30
_FIX = "correct it, or delete it to put its GPUs back in service"


@dataclass(frozen=True)
class Withdrawal:
    reason: str
    since: int


def load(root: str, path: str) -> dict[str, Withdrawal]:
    """By UUID. The format number is not checked: later formats only add fields, and their GPUs must stay out."""
    name = root + path
    data = files.read_if_present(name, limits.STATE_FILE)
    if data is None:
        return {}
    record = fastjson.parse_object(data, name, _FIX)
    try:
        return {uuid: Withdrawal(str(entry["reason"]), int(entry["since"])) for uuid, entry in record["gpus"].items()}
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise SwarmhookError(f"{name} is not a list of GPUs that swarmhook wrote", _FIX) from None


@contextmanager
def editing(root: str, path: str) -> Iterator[dict[str, Withdrawal]]:
    """The entries, under a lock. They are written back if the caller changed them."""
    folder, name = os.path.split(root + path)
    with files.Lock(f"{folder}/.{name}.lock", _LOCK_SECONDS):
        before = load(root, path)
        entries = dict(before)
        yield entries
        if entries != before:
            gpus = {uuid: {"reason": entry.reason, "since": entry.since} for uuid, entry in entries.items()}
            data = json.dumps({"format": FORMAT, "gpus": gpus}, indent=2).encode() + b"\n"
            if len(data) > limits.STATE_FILE:
                raise SwarmhookError(f"{root}{path} would grow past its limit", "give a shorter reason")
            files.replace(root + path, data, durable=True)
