"""Writing several files so that a kill, a crash or a full disk leaves each one whole."""

import os
import shutil
from contextlib import suppress

from swarmhook.base import files
from swarmhook.base.errors import SwarmhookError

from .plan import FRONTS, Change, content_of, is_link


def write(root: str, changes: list[Change]) -> None:
    """All of them, or after an error none. Whatever needs disk space is done before the first file changes."""
    targets = [_target(root, change.path) for change in changes]
    done: list[Change] = []
    target = ""
    try:
        for change, target in zip(changes, targets, strict=True):
            if change.after is not None:
                stage(target, change.after, 0o755 if change.path in FRONTS else 0o644)
        for change, target in zip(changes, targets, strict=True):
            if content_of(target) != change.before:
                raise SwarmhookError(f"{target} was edited while swarmhook was running", "run the command again")
        for change, target in zip(changes, targets, strict=True):
            if change.after is None:
                os.unlink(target)
            else:
                os.replace(staged_name(target), target)
            done.append(change)
            files.sync_folder_of(target)
    except OSError as error:
        if done:
            with suppress(SwarmhookError):
                write(root, reversal(done))
        raise files.write_error(target, error) from error
    finally:
        for target in targets:
            files.remove(staged_name(target))


def reversal(changes: list[Change]) -> list[Change]:
    return [Change(change.path, change.after, change.before) for change in reversed(changes)]


def _target(root: str, path: str) -> str:
    """The file behind any symlinks, which therefore stay."""
    folder, name = os.path.split(root + path)
    target = f"{os.path.realpath(folder)}/{name}" if is_link(path) else os.path.realpath(root + path)
    if root and not target.startswith(os.path.realpath(root) + "/"):
        raise SwarmhookError(f"{root}{path} leads to {target}, outside --root", "make that link relative")
    return target


def staged_name(target: str) -> str:
    folder, name = os.path.split(target)
    return f"{folder}/.{name}.swarmhook-new"


def stage(target: str, data: bytes, new_file_mode: int) -> None:
    """Put the content beside the target, synced, with the target's owner, mode and extended attributes."""
    files.make_folder(os.path.dirname(target))
    staged = staged_name(target)
    files.remove(staged)
    if is_link(target):
        os.symlink(data, staged)
        return
    with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        mode = new_file_mode
        if os.path.exists(target):
            status = os.stat(target)
            os.fchown(file.fileno(), status.st_uid, status.st_gid)
            shutil.copystat(target, staged)
            mode = status.st_mode & 0o7777 | new_file_mode & 0o100  # a script must run
        os.fchmod(file.fileno(), mode)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
