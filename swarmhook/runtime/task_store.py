"""The kinds of which a swarm task reserves 0. With counts, swarm tells the container nothing of them.

Only the node's own store of its tasks has them. That is a Bolt file which dockerd keeps locked, so the task's record,
a protocol buffer, is found by its first bytes. The file is private to Docker. One that cannot be read names no kind.
"""

from __future__ import annotations

from swarmhook.base import files, limits
from swarmhook.base.errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_FILE = "/swarm/worker/tasks.db"
_LARGEST_FILE = 64 * limits.MIB
# The numbers of swarmkit's fields.
_ID = _KIND = 1
_RESOURCES = _RESERVATIONS = _DISCRETE = _VALUE = 2
_SPEC = _GENERIC = 3
_NUMBER, _BYTES = 0, 2


def kinds_reserved_with_zero(data_root: str, task_id: str) -> list[str]:
    try:
        store = files.read(data_root + _FILE, _LARGEST_FILE)
    except SwarmhookError:
        return []
    first_bytes = bytes([_ID << 3 | _BYTES, len(task_id) & 0x7F]) + task_id.encode()
    start = -1
    # Bolt leaves older copies of a record behind, and may have overwritten a part of one.
    while (start := store.find(first_bytes, start + 1)) >= 0:
        try:
            return _zero_kinds_in(memoryview(store)[start:])
        except (IndexError, ValueError, StopIteration):
            continue
    return []


def _zero_kinds_in(task: memoryview) -> list[str]:
    specs = [next(_values(task, _SPEC))]
    for field in (_RESOURCES, _RESERVATIONS, _GENERIC, _DISCRETE):
        specs = [value for spec in specs for value in _values(spec, field)]
    # A value of 0 is not written.
    zeros = [spec for spec in specs if not list(_values(spec, _VALUE))]
    return [bytes(kind).decode() for spec in zeros for kind in _values(spec, _KIND)]


def _values(message: memoryview, wanted_field: int) -> Iterator[memoryview]:
    place = 0
    while place < len(message):
        key, start = _varint(message, place)
        number, place = _varint(message, start)
        if key & 7 == _BYTES:
            start, place = place, place + number
        elif key & 7 != _NUMBER:
            raise ValueError(key)
        if key >> 3 == wanted_field:
            yield message[start:place]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number that begins there, and where it ends."""
    number = 0
    for length in range(10):
        byte = data[start + length]
        number |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return number, start + length + 1
    raise ValueError(start)
