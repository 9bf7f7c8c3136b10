"""One record per change, of each file before and after, from which `--undo` works."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.base import files, limits, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.formats import store

from . import writer
from .plan import Change, content_of

KEPT = 20


@dataclass(frozen=True)
class Backup:
    file: str
    changes: list[Change]


@dataclass(frozen=True)
class _Record:
    files: list[Change]
    time: float = 0


_FORMAT = store.Format(_Record, fix="delete it to reach the one before")


def write_with_backup(root: str, changes: list[Change]) -> Backup:
    earlier = _records(root)
    number = int(os.path.basename(earlier[-1]).removesuffix(".json")) + 1 if earlier else 1
    backup = Backup(f"{root}{paths.BACKUPS}/{number:08}.json", changes)
    _store(backup)
    try:
        writer.write(root, changes)
    except SwarmhookError:
        # The record stays if the writer could not put back a file that it had already changed.
        if not any(content_of(root + change.path) == change.after for change in changes):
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
    record = _FORMAT.encode(_Record(backup.changes, time.time()))
    try:
        # daemon.json can hold proxy passwords.
        files.make_folder(os.path.dirname(backup.file), 0o700)
        writer.stage(backup.file, record, 0o600)
        os.replace(writer.staged_name(backup.file), backup.file)
        files.sync_folder_of(backup.file)
    except OSError as error:
        files.remove(writer.staged_name(backup.file))
        files.remove(backup.file)
        raise files.write_error(backup.file, error) from error


def _load(path: str) -> Backup:
    return Backup(path, _FORMAT.decode(files.read(path, limits.SPEC), f"the backup {path}").files)
