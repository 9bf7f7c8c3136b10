"""What one run of `configure` is going to change."""

import difflib
import os
from dataclasses import dataclass, field

from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.formats import text
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import limits, paths

from .layout import Layout

LARGEST_FILE = max(limits.CONFIG, limits.DAEMON_JSON)
FRONTS = (paths.RUNTIME_FRONT, paths.HOOK_FRONT)


@dataclass(frozen=True)
class Change:
    path: str  # without the root
    before: bytes | None  # None where there is no file
    after: bytes | None

    def diff(self) -> str:
        old_name = "/dev/null" if self.before is None else self.path
        new_name = "/dev/null" if self.after is None else self.path
        lines = difflib.unified_diff(self._lines(self.before), self._lines(self.after), old_name, new_name, lineterm="")
        return "".join(f"{line}\n" for line in lines)

    def _lines(self, content: bytes | None) -> list[str]:
        if self.path in FRONTS:
            return os.fsdecode(content or b"").splitlines()  # the paths in a script need not be UTF-8
        return text.decode(content or b"", self.path).splitlines()


@dataclass
class Plan:
    """Changes are in an order that leaves a working node after any one of them."""

    changes: list[Change] = field(default_factory=list)
    daemon: DaemonJson | None = None  # as it will be, or None where --undo restores a file that does not parse
    notes: list[str] = field(default_factory=list)
    undoes: str = ""  # the backup that this plan uses up
    # The rest is for an installation.
    layout: Layout = field(default_factory=dict)
    inventory: Inventory | None = None
    is_from_driver: bool = False  # and not from a file, which says less and may be old
    newly_excluded: list[Gpu] = field(default_factory=list)
    only_withdraws: bool = False  # Docker differs only in still offering GPUs that no container is given

    @property
    def leaves_hook_mode(self) -> bool:
        hook = paths.HOOK_FRONT.encode()
        edits = [change for change in self.changes if change.path == paths.CONFIG]
        return any(hook in (edit.before or b"") and hook not in (edit.after or b"") for edit in edits)
