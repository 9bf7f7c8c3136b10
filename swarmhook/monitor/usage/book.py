"""The open book: the runs that are still being counted, and the entries that wait for the ledger. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from swarmhook.runtime.shapes import Lease

from . import fractions
from .accounts import Account, Question
from .clock import Instant
from .entries import Gap, Span
from .fractions import Devices
from .idle import LONGEST_BLINK, Utilisations
from .lease_watch import Look
from .periods import HOUR, MINUTE
from .runs import Run

SMALLEST_JUMP = 1
# How long a run that has ended waits for a Docker that does not answer.
DOCKER_PATIENCE = 10 * MINUTE
MOST_WAITING = 5000
# An hour is closed a little late, since a run may turn out to have finished just before its end.
_CLOSING_DELAY = MINUTE


@dataclass
class Book:
    looked: Instant | None = None
    runs: dict[str, Run] = field(default_factory=dict)  # by their leases' keys
    counted: list[str] = field(default_factory=list)  # keys of closed runs and of twins, while their files last
    spans: list[Span] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def live_leases(self, now: Instant) -> list[Lease]:
        if self.looked is None or self.looked.boot != now.boot:
            return []
        return [run.lease for run in self.runs.values() if run.gone is None]

    def advance(self, look: Look, *, was_watching: bool) -> bool:
        """Whether a run began or ended. `was_watching` says that nothing can have been missed since the last look."""
        now = look.now
        jump = self._note_passage(now, was_watching)
        has_changed = False
        for key, lease in (look.live | look.ended).items():
            if key not in self.runs and key not in self.counted:
                self.runs[key] = self._new_run(lease, now, jump)
                has_changed = True
        for key, run in self.runs.items():
            if run.gone is not None:
                continue
            if key in look.live:
                run.seen = now.wall
            else:
                run.gone = now.wall
                has_changed = True
        # The next monitor could not tell a twin whose container has ended from a run that nobody has counted.
        self.counted = sorted(look.twins | {key for key in self.counted if key in look.ended or key in look.live})
        self.looked = now
        return has_changed

    def _note_passage(self, now: Instant, was_watching: bool) -> float:
        """Returns how far the clock has jumped."""
        before = self.looked
        if before is None:
            return 0
        if before.boot != now.boot:
            self.gaps.append(Gap("reboot", min(before.wall, now.wall), now.wall))
            return 0
        if not was_watching:
            self.gaps.append(Gap("down", now.wall - max(now.uptime - before.uptime, 0), now.wall))
        jump = now.booted - before.booted
        if abs(jump) < SMALLEST_JUMP:
            return 0
        self.gaps.append(Gap("clock", now.wall, now.wall, jump))
        for run in self.runs.values():
            run.follow_clock(jump)
        return jump

    def _new_run(self, lease: Lease, now: Instant, jump: float) -> Run:
        """A lease's own time is believed only if it is possible. It may have been read from a clock that was wrong."""
        since = lease["since"]
        earliest = self.looked.wall + jump if jump and self.looked else now.booted
        for began in (since, since + jump):
            # A lease's time is rounded down to the second.
            if earliest - 1 <= began <= now.wall:
                return Run(lease, began, began, jumps=1 if jump else 0)
        return Run(lease, now.wall, now.wall, jumps=1)

    def measure(self, devices: Devices) -> bool:
        """Whether any run was waiting for this."""
        has_changed = False
        for run in self.runs.values():
            before = run.portions
            if before is None:
                run.portions = fractions.portions_of(run.lease, devices)
            else:
                run.portions = fractions.improved(before, run.lease, devices)
            has_changed = has_changed or run.portions != before
        return has_changed

    def sample(self, utilisations: Utilisations, now: Instant, since_the_last: float) -> None:
        for run in self.runs.values():
            seconds = min(since_the_last, LONGEST_BLINK, now.wall - run.began)
            if run.gone is None and seconds > 0:
                run.sample(utilisations, seconds)

    def questions(self) -> dict[str, Question]:
        return {key: question for key, run in self.runs.items() if (question := run.question())}

    def hear(self, accounts: Mapping[str, Account], asked: Instant) -> None:
        for key, account in accounts.items():
            self.runs[key].hear(account, asked.wall)

    def close_what_is_due(self) -> None:
        """Runs that have ended, and the full hours of those that have not."""
        now = self.looked.wall if self.looked else 0
        for key, run in list(self.runs.items()):
            if run.portions is None:
                continue
            if run.gone is None:
                if run.is_introduced:
                    self.spans += run.take_spans((run.seen - _CLOSING_DELAY) // HOUR * HOUR)
            elif run.is_settled or now - run.gone > DOCKER_PATIENCE:
                self.spans += run.take_spans(run.end())
                self.counted.append(key)
                del self.runs[key]

    def close_everything(self) -> None:
        """For a reader's own copy."""
        for run in self.runs.values():
            self.spans += run.take_spans(run.end())
        self.runs = {}

    def shed_excess(self) -> None:
        """While the ledger cannot be written, the oldest entries make way for one gap."""
        spans, self.spans = self.spans[:-MOST_WAITING], self.spans[-MOST_WAITING:]
        gaps, self.gaps = self.gaps[:-MOST_WAITING], self.gaps[-MOST_WAITING:]
        if not spans and not gaps:
            return
        gaps += [gap for gap in self.gaps if gap.cause == "unwritten"]
        began = min([span.began for span in spans] + [gap.began for gap in gaps])
        ended = max([span.began + span.seconds for span in spans] + [gap.ended for gap in gaps])
        self.gaps = [*(gap for gap in self.gaps if gap.cause != "unwritten"), Gap("unwritten", began, ended)]
