"""The time by two clocks. The calendar's can be set, so lengths of time are checked against the one since boot."""

import time
from dataclasses import dataclass

from swarmhook.nvidia import kernel_log

_LONGEST_READING = 0.05


@dataclass(frozen=True)
class Instant:
    wall: float
    uptime: float
    boot: str

    @property
    def booted(self) -> float:
        """When the machine started, by the calendar. It changes only when that clock is set."""
        return self.wall - self.uptime


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Clock:
    def __init__(self, root: str) -> None:
        self._boot = kernel_log.boot_id(root)

    def now(self) -> Instant:
        while True:
            before = uptime()
            wall = time.time()
            # A pause between the two readings would look like a jump of the calendar.
            if uptime() - before < _LONGEST_READING:
                return Instant(wall, before, self._boot)
