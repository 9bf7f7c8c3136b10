"""When the settings cannot be read: enough to tell which containers want a GPU, and which are to get none."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from swarmhook.base import files, ids, limits, paths
from swarmhook.base.errors import SwarmhookError

if TYPE_CHECKING:
    from swarmhook.base.shapes import Snapshot, Unreserved

# As config.toml and the front scripts write it.
_UNRESERVED_LINE = re.compile(r"""^[ \t]*unreserved[ \t]*=[ \t]*["']?(allow|open|deny-all|deny)\b""", re.M | re.I)
_VARIABLE = re.compile(rf"({ids.VARIABLE_PREFIX}[\w.-]+)=")


def from_the_files(root: str, snapshot: Snapshot) -> None:
    """What can still be learnt.

    `configure` copied the variables and the policy into the front script, and a line that can still be read in
    config.toml is newer than that.
    """
    fronts = _text(root + paths.RUNTIME_FRONT) + _text(root + paths.HOOK_FRONT)
    snapshot["gpu_variables"] = list(dict.fromkeys([*snapshot["gpu_variables"], *_VARIABLE.findall(fronts)]))
    if line := _UNRESERVED_LINE.search(_text(root + paths.CONFIG)) or _UNRESERVED_LINE.search(fronts):
        snapshot["settings"]["unreserved"] = cast("Unreserved", line[1].lower())
        snapshot["settings"]["has_open_cards"] = line[1].lower() in ("open", "deny")


def _text(path: str) -> str:
    with suppress(SwarmhookError):
        return files.read(path, limits.CONFIG).decode(errors="replace")
    return ""
