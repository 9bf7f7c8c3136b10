"""Reading what our own tasks print on other nodes, through a manager.

Each task is read apart, because one frozen node blocks the logs of a whole service. A file travels as one line,
`<UPTIME FILE>`: the seconds since its node booted, and the file through gzip and base64.
"""

import base64
import binascii
import queue
import re
import struct
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from swarmhook.engine import client
from swarmhook.runtime import limits
from swarmhook.runtime.errors import SwarmhookError

from . import services

if TYPE_CHECKING:
    import docker

Item = TypeVar("Item")
Result = TypeVar("Result")

# For the scripts of the relay and the courier. One byte past the limit shows the reader that the file is too large.
SHELL_FUNCTIONS = """\
pack() { head -c "$(($2 + 1))" "$1" | gzip | base64 | tr -d '\\n'; }
send() { read -r uptime idle </proc/uptime; echo "<${uptime%.*} $1>"; }
"""
# Docker cuts a longer line into entries of this size, and counts each of them towards a log's tail.
ENTRY_SIZE = 16 * limits.KIB

_LINE = re.compile(rb"^<([0-9]{1,11}) ([A-Za-z0-9+/=]*)>$", re.MULTILINE)
_FRAME_HEADER = struct.Struct(">4xI")
_GZIP = 16 + zlib.MAX_WBITS
_READERS = 64
_READERS_OVER_SSH = 8  # each is a login of its own, and sshd turns away more than ten at once


class NoAnswer(SwarmhookError):
    pass


@dataclass
class Line:
    uptime: int
    packed: bytes  # empty if there is no such file

    def unpack(self, limit: int) -> bytes:
        """At most one byte more than the limit, however well the file was compressed."""
        try:
            unpacker = zlib.decompressobj(_GZIP)
            data = unpacker.decompress(base64.b64decode(self.packed, validate=True), limit + 1)
        except (binascii.Error, zlib.error) as error:
            raise SwarmhookError("what it sent is damaged") from error
        if len(data) <= limit and not unpacker.eof:
            raise SwarmhookError("what it sent is cut short")
        return data


def entries_for(file_limit: int) -> int:
    """Enough entries to hold a whole line, even while the next one is being written."""
    longest_line = file_limit * 4 // 3
    return 2 * (longest_line // ENTRY_SIZE + 2)


def last_line(api: "docker.APIClient", task_id: str, entries: int, seconds: float) -> Line | None:
    """The last whole line among the last entries of the task's log."""
    found = _LINE.findall(_without_frames(_download(api, task_id, entries, seconds)))
    if not found:
        return None
    uptime, packed = found[-1]
    return Line(int(uptime), packed)


def _download(api: "docker.APIClient", task_id: str, entries: int, seconds: float) -> bytes:
    import requests

    url = services.url_of(api, f"/tasks/{task_id}/logs")
    deadline = time.monotonic() + seconds
    most = (entries + 1) * (ENTRY_SIZE + _FRAME_HEADER.size)
    data = bytearray()
    try:
        with api.get(url, params={"stdout": 1, "tail": entries}, stream=True, timeout=seconds) as response:
            if not response.ok:
                raise NoAnswer(f"Docker would not give its log: {services.complaint_in(response)}")
            for chunk in response.iter_content(ENTRY_SIZE):
                data += chunk
                if len(data) > most:
                    raise SwarmhookError("it sent far more than was asked for")
                if time.monotonic() > deadline:
                    raise too_slow(seconds)
    except requests.RequestException as error:
        raise too_slow(seconds) from error
    return bytes(data)


def too_slow(seconds: float) -> NoAnswer:
    return NoAnswer(f"it did not answer within {seconds:g} s")


def _without_frames(stream: bytes) -> bytes:
    pieces = []
    position = 0
    while position + _FRAME_HEADER.size <= len(stream):
        (size,) = _FRAME_HEADER.unpack_from(stream, position)
        position += _FRAME_HEADER.size
        pieces.append(stream[position : position + size])
        position += size
    return b"".join(pieces)


def in_parallel(
    api: "docker.APIClient", work: Callable[[Item], Result], items: Sequence[Item], seconds: float
) -> list[Result | None]:
    """Each item's result, or None for those still open when nothing has finished for that many seconds.

    The threads are daemons, which a pool's are not, so that a read that is stuck cannot hold up our exit.
    """
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    finished: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    results: list[Result | None] = [None] * len(items)

    def serve() -> None:
        while True:
            try:
                index = waiting.get_nowait()
            except queue.Empty:
                return
            try:
                results[index] = work(items[index])
                finished.put(None)
            except Exception as error:
                finished.put(error)

    for index in range(len(items)):
        waiting.put(index)
    readers = _READERS_OVER_SSH if client.is_over_ssh(api) else _READERS
    for _ in range(min(readers, len(items))):
        threading.Thread(target=serve, daemon=True).start()
    for _ in items:
        try:
            error = finished.get(timeout=seconds)
        except queue.Empty:
            break
        if error:
            raise error
    return list(results)
