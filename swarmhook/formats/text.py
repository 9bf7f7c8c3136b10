"""Text as people write it: their files, and their misspellings."""

import difflib
import json
import sys
from collections.abc import Iterable

from swarmhook.base import files
from swarmhook.base.errors import SwarmhookError


def decode(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it, without the byte order mark. Line ends are kept."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SwarmhookError(f"{name} line {line} is not UTF-8 text", "save the file as UTF-8") from None


def decode_leniently(data: bytes) -> str:
    """For another program's file, of which we need only a few words."""
    return data.decode(json.detect_encoding(data), "replace")


def read(path: str, limit: int) -> str:
    return decode(files.read(path, limit), path)


def read_argument(path: str, limit: int) -> str:
    """A file that was named on the command line, where "-" is stdin."""
    if path != "-":
        return read(path, limit)
    # Not /dev/stdin, which cannot be opened when it is a socket, as under ssh.
    return decode(files.read_stream(sys.stdin.buffer, "stdin", limit), "stdin")


def line_end(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def position(text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    column = offset - text.rfind("\n", 0, offset)
    return f"line {line}, column {column}"


_LOOSELY_ALIKE = 0.4  # low enough to lead from `gpu` to `gpu_rtx3080`


def nearest(name: str, candidates: Iterable[str], *, alike: float = _LOOSELY_ALIKE) -> str:
    """The likeliest meaning of a misspelt name, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates if candidate != name}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, alike)
    return by_lower_case[close[0]] if close else ""
