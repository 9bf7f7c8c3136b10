"""One record per change, of each file before and after, from which `--undo` works."""

import base64
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError

from . import writer
from .plan import LARGEST_FILE, Change

FORMAT = 1
KEPT = 20


@dataclass(frozen=True)
class Backup:
    file: str
    changes: list[Change]


def write_with_backup(root: str, changes: list[Change]) -> Backup:
    earlier = _records(root)
    number = int(os.path.basename(earlier[-1]).removesuffix(".json")) + 1 if earlier else 1
    backup = Backup(f"{root}{paths.BACKUPS}/{number:08}.json", changes)
    _store(backup)
    try:
        writer.write(root, changes)
    except SwarmhookError:
        # The record stays if the writer could not put back a file that it had already changed.
        if not any(files.read_if_present(root + change.path, LARGEST_FILE) == change.after for change in changes):
            files.remove(backup.file)
        raise
    for old in [*earlier, backup.file][:-KEPT]:
        files.remove(old)
    return backup


def newest_first(root: str) -> Iterator[Backup]:
    for path in reversed(_records(root)):
        yield _load(path)


def latest(root: str) -> Backup | None:
    return next(newest_first(root), None)


def _records(root: str) -> list[str]:
    folder = root + paths.BACKUPS
    if os.path.isdir(folder) and not os.access(folder, os.R_OK):
        raise SwarmhookError(f"cannot read {folder}", "run this as root")
    return [f"{folder}/{name}" for name in files.names_in(folder) if re.fullmatch(r"[0-9]{8}\.json", name)]


def _store(backup: Backup) -> None:
    entries = [
        {"path": change.path, "before": _encoded(change.before), "after": _encoded(change.after)}
        for change in backup.changes
    ]
    record = json.dumps({"format": FORMAT, "time": time.time(), "files": entries})
    try:
        # daemon.json can hold proxy passwords.
        files.make_folder(os.path.dirname(backup.file), 0o700)
        writer.stage(backup.file, record.encode(), 0o600)
        os.replace(writer.staged_name(backup.file), backup.file)
        files.sync_folder_of(backup.file)
    except OSError as error:
        files.remove(writer.staged_name(backup.file))
        files.remove(backup.file)
        raise files.write_error(backup.file, error) from error


def _load(path: str) -> Backup:
    try:
        record = json.loads(files.read(path, limits.SPEC))
        if record["format"] > FORMAT:
            raise SwarmhookError(f"{path} was written by a newer swarmhook", "undo it with that version")
        entries = record["files"]
        changes = [Change(str(entry["path"]), _decoded(entry["before"]), _decoded(entry["after"])) for entry in entries]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise SwarmhookError(f"the backup {path} is damaged", "delete it to reach the one before") from None
    return Backup(path, changes)


def _encoded(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()


def _decoded(value: str | None) -> bytes | None:
    return None if value is None else base64.b64decode(value, validate=True)
