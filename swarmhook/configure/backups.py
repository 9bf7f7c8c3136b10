"""One record per change, of each file before and after, from which `--undo` works."""

import base64
import json
import os
import re
import time
from dataclasses import dataclass

from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError

from . import writer
from .plan import LARGEST_FILE, Change, Node, Plan

FORMAT = 1
KEPT = 20


@dataclass(frozen=True)
class Backup:
    file: str
    made: float
    changes: list[Change]


def _records(root: str) -> list[str]:
    folder = root + paths.BACKUPS
    if os.path.isdir(folder) and not os.access(folder, os.R_OK):
        raise SwarmhookError(f"cannot read {folder}", "run this as root")
    return [f"{folder}/{name}" for name in files.names_in(folder) if re.fullmatch(r"[0-9]{8}\.json", name)]


def write_with_backup(root: str, changes: list[Change]) -> None:
    def encoded(data: bytes | None) -> str | None:
        return None if data is None else base64.b64encode(data).decode()

    earlier = _records(root)
    number = int(os.path.basename(earlier[-1])[:8]) + 1 if earlier else 1
    path = f"{root}{paths.BACKUPS}/{number:08}.json"
    entries = [{"path": c.path, "before": encoded(c.before), "after": encoded(c.after)} for c in changes]
    try:
        # daemon.json can hold proxy passwords.
        files.make_folder(root + paths.BACKUPS, 0o700)
        writer.stage(path, json.dumps({"format": FORMAT, "time": time.time(), "files": entries}).encode(), 0o600)
        os.replace(writer.staged_name(path), path)
        writer.sync_folder(path)
    except OSError as error:
        files.remove(writer.staged_name(path))
        files.remove(path)
        raise files.write_error(path, error) from error
    try:
        writer.write(root, changes)
    except SwarmhookError:
        if not any(files.read_if_present(root + c.path, LARGEST_FILE) == c.after for c in changes):
            files.remove(path)
        raise
    for old in earlier[: 1 - KEPT]:
        files.remove(old)


def latest(root: str) -> Backup | None:
    def decoded(value: str | None) -> bytes | None:
        return None if value is None else base64.b64decode(value, validate=True)

    for path in _records(root)[-1:]:
        try:
            record = json.loads(files.read(path, limits.SPEC))
            if record["format"] > FORMAT:
                raise SwarmhookError(f"{path} was written by a newer swarmhook", "undo it with that version")
            changes = [Change(str(f["path"]), decoded(f["before"]), decoded(f["after"])) for f in record["files"]]
            return Backup(path, float(record["time"]), changes)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SwarmhookError(f"the backup {path} is damaged", "delete it to reach the one before") from None
    return None


def undo_plan(node: Node, backup: Backup) -> Plan:
    plan = Plan()
    for change in writer.reversal(backup.changes):
        present = node.content(change.path)
        if present == change.after:
            continue  # the run was cut short before this file
        if present != change.before:
            raise SwarmhookError(
                f"{node.root}{change.path} has been edited since the last configure, and --undo would lose that",
                "revert that edit first, or use --remove",
            )
        if change.path == paths.RUNTIME_FRONT and change.after is None and node.needs_runtime_front():
            plan.notes.append(
                f"{change.path} stays, because containers call it until they are removed; "
                "those created under it must be re-created after Docker restarts"
            )
        else:
            plan.changes.append(change)
    return plan
