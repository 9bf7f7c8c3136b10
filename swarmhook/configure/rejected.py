"""The values in daemon.json that Docker failed to start with, and did start without.

The choices or cards behind them outlive a rollback, so a later run would write them again. Only --restart may, since it
rolls back. The boot unit does not, and would leave Docker down.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

from swarmhook.base import files, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import listed
from swarmhook.engine.daemon_json import DEFAULT_RUNTIME, LABELS, RESOURCES, RUNTIMES, DaemonJson
from swarmhook.formats.store import Stored

PATH = paths.STATE + "/rejected.json"
_KEYS = (RESOURCES, DEFAULT_RUNTIME, RUNTIMES, LABELS)


@dataclass(frozen=True)
class _Digests:
    keys: dict[str, str]


_STORED = Stored(_Digests, PATH, opens_later_versions=True)


def remember(root: str, failed: DaemonJson, working: DaemonJson) -> None:
    """Nothing tells which of the keys that differ was to blame, so all of them are kept."""
    digests = {key: _digest(failed, key) for key in _KEYS if _digest(failed, key) != _digest(working, key)}
    if digests:
        _store(root, {**_load(root), **digests})


def forget_what_works(root: str, started_with: DaemonJson | None) -> None:
    """Clears the values that Docker has now started with. The others stay, as a bare run may still want them."""
    if not started_with:
        return
    cleared = _rejected_keys(root, started_with)
    if cleared:
        with suppress(OSError, SwarmhookError):  # at worst, a later run asks for --restart
            _store(root, {key: digest for key, digest in _load(root).items() if key not in cleared})


def check(root: str, present: DaemonJson, planned: DaemonJson) -> None:
    """Refuse to bring such a value back."""
    keys = [key for key in _rejected_keys(root, planned) if _digest(planned, key) != _digest(present, key)]
    if keys:
        raise SwarmhookError(
            f"this would give {listed(keys)} in {planned.name} the values that Docker failed to start with before",
            f"add --restart, which rolls back if Docker fails again, or delete {root}{PATH} to write them untried",
        )


def _rejected_keys(root: str, daemon: DaemonJson) -> list[str]:
    digests = _load(root)
    return [key for key in _KEYS if _digest(daemon, key) == digests.get(key)]


def _digest(daemon: DaemonJson, key: str) -> str:
    """Not the value itself, since a runtime's arguments may be for root's eyes only."""
    value = daemon.data.get(key) or None
    if isinstance(value, list):
        value = sorted(value)
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _store(root: str, digests: dict[str, str]) -> None:
    if digests:
        _STORED.save(root, _Digests(digests))
    else:
        files.remove(root + PATH)


def _load(root: str) -> dict[str, str]:
    """A record that is missing or damaged holds nothing back."""
    record = _STORED.load_if_sound(root)
    return record.keys if record else {}
