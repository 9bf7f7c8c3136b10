"""The two clocks, and durations and dates as people and Docker write them."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
END_OF_TIME = 253_402_128_000  # late in the year 9999, in every time zone

_LONGEST_READING = 0.05
_UNIT_SECONDS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([wdhms])")
_DURATION = re.compile(f"(?:{_PART.pattern}){{1,5}}")
_MONTH = re.compile(r"[0-9]{4}-[0-9]{2}")
_FRACTION = re.compile(r"\.[0-9]+")


@dataclass(frozen=True)
class Instant:
    """The calendar can be set, so lengths of time are checked against the clock that counts from the boot."""

    wall: float
    uptime: float
    boot: str

    @property
    def booted(self) -> float:
        """When the machine started, by the calendar. It changes only when that clock is set."""
        return self.wall - self.uptime


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id(root: str) -> str:
    for path in (root + paths.BOOT_ID, paths.BOOT_ID):
        with suppress(OSError):
            return Path(path).read_text(errors="replace").strip()
    return ""


def now(boot: str = "") -> Instant:
    while True:
        before = uptime()
        wall = time.time()
        # A pause between the two readings would look like a jump of the calendar.
        if uptime() - before < _LONGEST_READING:
            return Instant(wall, before, boot)


def parse_duration(text: str) -> float:
    """In seconds."""
    seconds = _seconds_in(text)
    if seconds is None:
        fix = "write a number and s, m (minutes), h, d or w, as in 90m, 2h or 30d"
        raise SwarmhookError(f"{quoted(text)} is not a duration", fix)
    return seconds


def _seconds_in(text: str) -> float | None:
    if re.fullmatch(r"[0-9. ]+M", text.strip()):
        raise SwarmhookError(f"{quoted(text)} could mean months or minutes", "write days, as in 90d, or a small m")
    packed = "".join(text.lower().split())
    if not _DURATION.fullmatch(packed):
        return None
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _PART.findall(packed))


def parse_moment(text: str, now: float) -> float:
    """A duration stands for that long ago. A date or time with no zone is local."""
    ago = 0 if text.strip().lower() == "now" else _seconds_in(text)
    moment = parse_date(text) if ago is None else now - ago
    if moment is None:
        fix = "write how long ago, as in 12h or 30d, or a date, as in 2026-03, 2026-03-15 or '2026-03-15 08:00'"
        raise SwarmhookError(f"{quoted(text)} is neither a duration nor a date", fix)
    return min(max(moment, 0), END_OF_TIME)


def parse_date(text: str) -> float | None:
    """ISO 8601, as people and Docker write it."""
    text = text.strip().upper()
    if _MONTH.fullmatch(text):
        text += "-01"
    # Python 3.10 reads neither a Z nor nanoseconds.
    fraction = _FRACTION.search(text)
    whole = _FRACTION.sub("", text, count=1).replace("Z", "+00:00")
    try:
        return datetime.fromisoformat(whole).timestamp() + (float(fraction[0]) if fraction else 0)
    except (ValueError, OverflowError, OSError):
        return None


def local_time(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")
