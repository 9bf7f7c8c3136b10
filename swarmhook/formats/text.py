"""Text files as people save them."""

import codecs
import sys

from swarmhook.runtime import files
from swarmhook.runtime.errors import SwarmhookError


def decode(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it, without the byte order mark. Line ends are kept."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SwarmhookError(f"{name} line {line} is not UTF-8 text", "save the file as UTF-8") from None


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
