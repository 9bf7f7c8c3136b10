"""What a report cannot know, summed up from the gaps that touch its period."""

from collections.abc import Iterable
from dataclasses import dataclass

from swarmhook.runtime.errors import counted

from .entries import Gap
from .periods import in_words, local_time

_WHILE_AWAY = "Jobs that ran only then may be missing, and one that ended then may be cut short."


@dataclass(frozen=True)
class Caveat:
    """All the gaps with one cause."""

    cause: str  # a GapCause, or a newer release's
    times: int
    seconds: float  # within the period, or for the clock how far it jumped in all
    began: float  # of the last one
    ended: float

    @property
    def message(self) -> str:
        last = f"from {local_time(self.began)} to {local_time(self.ended)}"
        length = in_words(self.seconds)
        extent = f"for {length}, {last}" if self.times == 1 else f"{self.times} times, for {length} in all, last {last}"
        match self.cause:
            case "new":
                return f"The monitor began counting at {local_time(self.ended)}. Jobs that ended before are missing."
            case "expired":
                return f"Hours before {local_time(self.ended)} are no longer kept."
            case "down":
                return f"The monitor was not running {extent}. {_WHILE_AWAY}"
            case "reboot":
                return f"A reboot kept the monitor away {extent}. {_WHILE_AWAY}"
            case "clock":
                return (
                    f"The clock jumped {counted(self.times, 'time')}, by {length} in all, last at"
                    f" {local_time(self.ended)}. Jobs kept their true length, but may be dated wrongly by that much."
                )
            case "damaged":
                return f"The ledger is damaged {extent}. Hours of that time may be missing."
            case "unwritten":
                return f"The ledger could not be written {extent}. Hours of that time are missing."
        return f"Hours may be missing {extent} ({self.cause})."


def of(gaps: Iterable[Gap], since: float, until: float) -> list[Caveat]:
    by_cause: dict[str, list[Gap]] = {}
    for gap in sorted(gaps, key=lambda gap: gap.ended):
        # A jump touches the time that the clock left, as well as the time that it was set to.
        moments = (gap.began, gap.ended, gap.ended - gap.jump)
        if min(moments) < until and max(moments) > since:
            by_cause.setdefault(gap.cause, []).append(gap)
    caveats = []
    for cause, alike in by_cause.items():
        seconds = sum(abs(gap.jump) or min(gap.ended, until) - max(gap.began, since) for gap in alike)
        caveats.append(Caveat(cause, len(alike), seconds, alike[-1].began, alike[-1].ended))
    return caveats
