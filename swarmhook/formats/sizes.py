"""Amounts of memory, as Docker's users write them. A GB is 1,024 MiB."""

import re

from swarmhook.base import limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *(?:([kmgt])i?)?b?", re.I | re.A)


def bytes_in(text: str) -> int | None:
    """None if it is no size, or is zero."""
    if not (found := _SIZE.fullmatch(text.strip())):
        return None
    number, unit = found.groups("b")
    return int(float(number) * 1024 ** "bkmgt".index(unit.lower())) or None


def parse(text: str) -> int:
    size = bytes_in(text)
    if size is None or not limits.MIB <= size < 2**62:
        raise SwarmhookError(f"{quoted(text)} is not a size of 1MB or more", "write a number and its unit, as in 24GB")
    return size


def parse_gpu_memory(text: str) -> int:
    """In MiB."""
    return parse(text) // limits.MIB
