"""Bounded reads, atomic writes and locks."""

from __future__ import annotations

import fcntl
import os
import time

from . import limits
from .errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO


def read_stream(stream: BinaryIO, name: str, limit: int) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise limits.too_large(name, limit)
    return data


def read_if_present(path: str, limit: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return read_stream(file, path, limit)
    except FileNotFoundError:
        return None
    except OSError as error:
        fix = "run this as root" if isinstance(error, PermissionError) else "check the path"
        raise SwarmhookError(f"cannot read {path} ({error.strerror})", fix) from error


def read(path: str, limit: int) -> bytes:
    data = read_if_present(path, limit)
    if data is None:
        raise SwarmhookError(f"{path} does not exist", "check the path")
    return data


def make_folder(path: str, mode: int = 0o755) -> None:
    """Like `mkdir -p`, with modes that do not depend on the caller's umask."""
    if os.path.isdir(path):
        return
    make_folder(os.path.dirname(os.path.abspath(path)))
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        return
    os.chmod(path, mode)


def replace(
    path: str, data: bytes, mode: int = 0o644, owner: tuple[int, int] | None = None, durable: bool = False
) -> None:
    """Swap in new content. Only what is `durable` is synced, and so sure to survive a power cut."""
    temporary = f"{path}.{os.getpid()}.new"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            if owner and os.geteuid() == 0:
                os.fchown(file.fileno(), *owner)
            os.fchmod(file.fileno(), mode)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
        if durable:
            sync_folder_of(path)
    except OSError as error:
        remove(temporary)
        raise write_error(path, error) from error


def sync_folder_of(path: str) -> None:
    descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append_to_log(path: str, entry: bytes, mode: int, limit: int) -> bool:
    """Whether it was written. A log that passes the limit becomes PATH.1, in place of the one before."""
    try:
        make_folder(os.path.dirname(path))
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "wb", buffering=0) as file:
            file.write(entry)
            written = os.fstat(file.fileno())
            if written.st_size > limit and os.path.samestat(written, os.stat(path)):
                os.replace(path, path + ".1")
    except OSError:
        return False
    return True


def write_error(path: str, error: OSError) -> SwarmhookError:
    fix = "run this as root" if isinstance(error, PermissionError) else "check that its disk is writable and has room"
    return SwarmhookError(f"cannot write {path} ({error.strerror})", fix)


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


class LockBusy(SwarmhookError):
    """Another process has the lock."""


class Lock:
    """An flock, which the kernel releases if the holder dies. Waiting for it is bounded."""

    def __init__(self, path: str, seconds: float) -> None:
        self._path = path
        self._seconds = seconds

    def __enter__(self) -> None:
        try:
            make_folder(os.path.dirname(self._path))
            # Unreadable to others, since anyone who can open a file can hold its lock.
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise write_error(self._path, error) from error
        deadline = time.monotonic() + self._seconds
        pause = 0.001
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    os.close(self._descriptor)
                    raise LockBusy(
                        f"another swarmhook process has held {self._path} for over {self._seconds:g} s",
                        "let it finish, or find it with lslocks",
                    ) from None
                time.sleep(pause)
                pause = min(pause * 2, 0.05)

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)
