"""What one run of `configure` is going to change."""

import difflib
import os
from dataclasses import dataclass, field

from swarmhook.base import files, limits, paths
from swarmhook.base.errors import Problem
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.formats import text
from swarmhook.node.cards import Card
from swarmhook.node.choices import Choices
from swarmhook.node.offers import Offers
from swarmhook.nvidia.gpus import Inventory

LARGEST_FILE = max(limits.CONFIG, limits.DAEMON_JSON)
FRONTS = (paths.RUNTIME_FRONT, paths.HOOK_FRONT)


def is_link(path: str) -> bool:
    """One that enables a unit. Its content is its target."""
    return os.path.dirname(path).endswith(".wants")


def content_of(path: str, limit: int = LARGEST_FILE) -> bytes | None:
    if is_link(path) and os.path.islink(path):
        return os.fsencode(os.readlink(path))
    return files.read_if_present(path, limit)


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
        if self.path in FRONTS or self.path.endswith(".service"):
            return os.fsdecode(content or b"").splitlines()  # the paths in them need not be UTF-8
        return text.decode(content or b"", self.path).splitlines()


@dataclass
class Plan:
    """Changes are in an order that leaves a working node after any one of them."""

    changes: list[Change] = field(default_factory=list)
    daemon: DaemonJson | None = None  # as it will be, or None where --undo restores a file that does not parse
    notes: list[str] = field(default_factory=list)
    refusals: list[Problem] = field(default_factory=list)  # why it must not be written
    undoes: str = ""  # the backup that this plan uses up
    # The rest is for an installation.
    choices: Choices | None = None
    offers: Offers = field(default_factory=dict)  # none on a machine without GPUs
    inventory: Inventory | None = None
    is_from_driver: bool = False  # and not from a file, which says less and may be old
    newly_excluded: list[Card] = field(default_factory=list)
    limits_memory: bool = False
    concerns_docker: bool = True

    @property
    def leaves_hook_mode(self) -> bool:
        def names_the_hook(content: bytes | None) -> bool:
            return paths.HOOK_FRONT in text.decode_leniently(content or b"")

        edits = [change for change in self.changes if change.path == paths.CONFIG]
        return any(names_the_hook(edit.before) and not names_the_hook(edit.after) for edit in edits)
