"""Reading what our own tasks print on other nodes, through a manager.

Each task is read apart, because one frozen node blocks the logs of a whole service. A file travels as one line,
`<UPTIME FILE>`: the seconds since its node booted, and the file through gzip and base64.

A log is always followed, and we hang up when we have enough. Docker keeps about a kilobyte for good for each read that
ends by itself.
"""

import base64
import binascii
import queue
import re
import struct
import threading
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from swarmhook.base import limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief
from swarmhook.engine import client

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

_LINE = re.compile(rb"<([0-9]{1,11}) ([A-Za-z0-9+/=]*)>\n")
_FRAME_HEADER = struct.Struct(">B3xI")
STDERR = 2
_DOCKERS_OWN_STREAM = 3
_LARGEST_ENTRY = 4 * limits.MIB
_TOO_MUCH = "it sent far more than was asked for"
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


def entries(
    api: "docker.APIClient", task_id: str, query: dict[str, str], seconds: float | None, *, has_terminal: bool = False
) -> Generator[tuple[int, bytes], None, None]:
    """Each entry of a task's log, with the number of its stream. Raises NoAnswer if none comes for that long."""
    import requests
    import urllib3

    try:
        with api.get(
            client.url_of(api, f"/tasks/{task_id}/logs"), params=query, stream=True, timeout=seconds
        ) as response:
            if not response.ok:
                raise NoAnswer(f"Docker would not give its log: {client.complaint_in(response)}")
            if has_terminal:  # Docker then sends one stream, with no frames
                yield from ((1, line) for line in iter(response.raw.readline, b""))
            while len(header := response.raw.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
                stream, size = _FRAME_HEADER.unpack(header)
                if not size or size > _LARGEST_ENTRY:
                    raise SwarmhookError(_TOO_MUCH)
                if stream == _DOCKERS_OWN_STREAM:
                    raise _incomplete(response.raw.read(size).decode(errors="replace").strip())
                yield stream, response.raw.read(size)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise too_slow(seconds or 0) from error


def _incomplete(complaint: str) -> NoAnswer:
    if complaint.endswith("is not available"):
        return NoAnswer("the node that keeps it is away", "try again when 'docker node ls' shows that node as ready")
    return NoAnswer(f"Docker would not give all its log: {brief(complaint, 300)}")


def lines(
    api: "docker.APIClient", task_id: str, limit: int, seconds: float, tail: str = "1"
) -> Generator[Line, None, None]:
    """Each whole line as it comes, from the log's last entries on. Raises NoAnswer if none comes for that long."""
    longest_line = limit * 4 // 3 + ENTRY_SIZE
    deadline = time.monotonic() + seconds
    text = bytearray()
    with closing(entries(api, task_id, {"stdout": "1", "follow": "1", "tail": tail}, seconds)) as log:
        for _, entry in log:
            if time.monotonic() > deadline:
                return
            text += entry
            if len(text) > longest_line:
                raise SwarmhookError(_TOO_MUCH)
            if not text.endswith(b"\n"):
                continue
            if found := _LINE.fullmatch(text):
                yield Line(int(found[1]), bytes(found[2]))
                deadline = time.monotonic() + seconds
            text.clear()


def too_slow(seconds: float) -> NoAnswer:
    return NoAnswer(f"it did not answer within {seconds:g} s")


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
