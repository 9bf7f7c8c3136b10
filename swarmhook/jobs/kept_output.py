"""One run's stdout and stderr as plain files on its node, copied from Docker's log and bounded in size."""

import glob
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from swarmhook.base import limits
from swarmhook.runtime import job_runs

STREAMS = ("stdout", "stderr")
# A stream that outgrows HEAD and twice TAIL keeps its first HEAD bytes, and at least its last TAIL.
HEAD = 96 * limits.MIB
TAIL = 16 * limits.MIB
# Docker keeps two files of this size for a job, so that much can be printed while the monitor is down.
DOCKER_FILE_MEGABYTES = 128
_LEAST_FREE_SPACE = 256 * limits.MIB
_CHUNK = 256 * limits.KIB
_MOST_OPEN_LOGS = 3
_MISSING = "Docker deleted a part of it before it could be copied"


@dataclass
class Stream:
    """A position counts the bytes that the job printed, with those that were left out."""

    size: int = 0  # of the file
    printed: int = 0
    tail_from: int = 0  # the position at which the kept end begins, or 0 while the file is whole
    last_time: str = ""  # Docker's, of the last entry


@dataclass
class Progress:
    """How far the copy has come. A log file is known by the time of its first entry, since Docker renames it."""

    log_file: str = ""
    offset: int = 0
    streams: list[Stream] = field(default_factory=lambda: [Stream() for _ in STREAMS])
    gap: str = ""  # why something is missing, other than by the limit


@dataclass
class _Log:
    first_time: str
    file: BinaryIO
    follows_a_gap: bool


def read(folder: str, stream_name: str, stream: Stream, position: int, most: int) -> tuple[bytes, int]:
    """Some bytes from this position on, and the position after them."""
    if position >= stream.printed:
        return b"", position
    tail_start = stream.size - (stream.printed - stream.tail_from)
    if not stream.tail_from or position < HEAD:
        start, end = position, min(position + most, HEAD if stream.tail_from else stream.size)
        after = end
    elif position < stream.tail_from:
        start, end, after = HEAD, tail_start, stream.tail_from  # the line that says what was left out
    else:
        start = tail_start + position - stream.tail_from
        end = min(start + most, stream.size)
        after = position + end - start
    with open(f"{folder}/{stream_name}", "rb") as file:
        return os.pread(file.fileno(), end - start, start), after


def position_of_last_lines(folder: str, stream_name: str, stream: Stream, lines: int) -> int:
    if not lines or not stream.size:
        return stream.printed
    with open(f"{folder}/{stream_name}", "rb") as file:
        end = stream.size - 1  # the last line's own end does not count
        while end > 0:
            start = max(end - _CHUNK, 0)
            chunk = os.pread(file.fileno(), end - start, start)
            if chunk.count(b"\n") >= lines:
                offset = start + len(chunk.rsplit(b"\n", lines)[0]) + 1
                return offset if offset <= HEAD else max(stream.printed - (stream.size - offset), HEAD)
            lines -= chunk.count(b"\n")
            end = start
    return 0


class Copier:
    def __init__(self, folder: str, data_root: str, container: str, progress: Progress) -> None:
        self.progress = progress
        # The copy could not go on from the progress that is stored: a file was cut, or Docker may delete that log.
        self.must_be_stored = False
        self._folder = folder
        self._docker_log = job_runs.docker_log(data_root, container)
        self._linked_log = job_runs.linked_log(data_root, container)
        self._logs: list[_Log] = []  # they are held open, so that they outlive their container

    def copy(self, most: int) -> bool:
        """Copies about this many bytes of the log, and says whether that was all. Raises OSError on a full disk."""
        self._open_new_logs()
        while self._logs and most > 0:
            log = self._logs[0]
            if log.first_time != self.progress.log_file:
                if log.follows_a_gap:
                    self.note_gap(_MISSING)
                self.progress.log_file, self.progress.offset = log.first_time, 0
                self.must_be_stored = True
            log.file.seek(self.progress.offset)
            lines = [line for line in log.file.readlines(_CHUNK) if line.endswith(b"\n")]
            if lines:
                self._copy_entries(lines)
                length = sum(map(len, lines))
                self.progress.offset += length
                most -= length
            elif len(self._logs) > 1:
                self._logs.pop(0).file.close()
            else:
                return True
        return not self._logs

    def note_a_missing_end(self) -> None:
        """Notes a gap if the container has gone and its last log was full, since Docker may then have begun another."""
        was_never_seen = not self.progress.log_file and not os.path.exists(self._linked_log)
        if was_never_seen or self.progress.offset >= DOCKER_FILE_MEGABYTES * 10**6:
            self.note_gap(_MISSING)

    def note_gap(self, why: str) -> None:
        self.append("stderr", [f"swarmhook: output is missing here, because {why}\n".encode()])
        self.progress.gap = why

    def close(self) -> None:
        while self._logs:
            self._logs.pop().file.close()

    def _open_new_logs(self) -> None:
        """Opens the log files that have appeared.

        The current one is opened first, so that a rotation meanwhile hides none.
        """
        paths = [self._docker_log, *glob.glob(glob.escape(self._docker_log) + ".[0-9]*"), self._linked_log]
        found: dict[str, BinaryIO] = {}
        with_docker = set()
        for path in paths:
            with suppress(FileNotFoundError):
                file: BinaryIO = open(path, "rb")  # noqa: SIM115
                first_time = _entry_in(file.readline()).get("time", "")
                if path != self._linked_log:
                    with_docker.add(first_time)
                if not first_time or found.setdefault(first_time, file) is not file:
                    file.close()
        for first_time, file in sorted(found.items()):
            last = self._logs[-1].first_time if self._logs else self.progress.log_file
            if first_time < last or (self._logs and first_time == last):
                file.close()
            else:
                self._logs.append(_Log(first_time, file, follows_a_gap=bool(last) and last not in with_docker))
        while len(self._logs) > _MOST_OPEN_LOGS:  # the job prints faster than we copy
            self._logs.pop(1).file.close()
            self._logs[1].follows_a_gap = True

    def _copy_entries(self, lines: list[bytes]) -> None:
        """Copies entries of the log. If one stream cannot be written, the progress of neither moves."""
        entries = list(map(_entry_in, lines))
        written = []
        for name, stream in zip(STREAMS, self.progress.streams, strict=True):
            if own := [entry for entry in entries if entry.get("stream") == name]:
                data = "".join(entry["log"] for entry in own).encode(errors="replace")
                self._write(name, stream, data)
                written.append((name, stream, len(data), own[-1]["time"]))
        for name, stream, length, last_time in written:
            stream.last_time = last_time
            self._advance(name, stream, length)

    def append(self, stream_name: str, pieces: Iterable[bytes]) -> None:
        stream = self.progress.streams[STREAMS.index(stream_name)]
        for data in pieces:
            self._write(stream_name, stream, data)
            self._advance(stream_name, stream, len(data))

    def _write(self, stream_name: str, stream: Stream, data: bytes) -> None:
        """Writes at the size on record, over whatever was copied after the progress was last stored."""
        if shutil.disk_usage(self._folder).free < _LEAST_FREE_SPACE:
            raise OSError(0, f"less than {_LEAST_FREE_SPACE // limits.MIB} MiB are free there")
        with self._open(stream_name) as file:
            file.seek(stream.size)
            file.write(data)
            file.truncate()

    def _advance(self, stream_name: str, stream: Stream, length: int) -> None:
        stream.size += length
        stream.printed += length
        if stream.size > HEAD + 2 * TAIL:
            self._cut(stream_name, stream)

    def _cut(self, stream_name: str, stream: Stream) -> None:
        stream.tail_from = stream.printed - TAIL
        notice = f"\nswarmhook: {stream.tail_from - HEAD:,} bytes are left out here, by the limit on a job's output\n"
        with self._open(stream_name) as file:
            file.seek(HEAD)
            file.write(notice.encode())
            for start in range(stream.size - TAIL, stream.size, _CHUNK):
                file.write(os.pread(file.fileno(), min(_CHUNK, stream.size - start), start))
            stream.size = file.truncate()
        self.must_be_stored = True

    def sync(self) -> None:
        for name in STREAMS:
            with self._open(name) as file:
                os.fsync(file.fileno())

    def _open(self, stream_name: str) -> BinaryIO:
        return open(os.open(f"{self._folder}/{stream_name}", os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _entry_in(line: bytes) -> dict[str, str]:
    """The entry on this line. It is empty for a damaged line, such as a power cut can leave."""
    try:
        entry: dict[str, str] = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) and "log" in entry and "time" in entry else {}
