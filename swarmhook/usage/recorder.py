"""The monitor's part in counting GPU hours: it keeps the tally, and adds it to the ledger each minute."""

from collections.abc import Mapping

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Lease
from swarmhook.engine import containers
from swarmhook.formats import times
from swarmhook.formats.times import Instant
from swarmhook.node.cards import Card
from swarmhook.node.idle import Utilisations
from swarmhook.runtime.leases import LeaseBook

from . import ledger, tally
from .tally import Tally

# The most that a power cut can cost a running job. Every start and end is saved at once.
SAVE_SECONDS = 60
# Looks that lie further apart mean that the process was stopped, or the machine asleep.
_LONGEST_PAUSE = 15
_RETRY_SECONDS = 10


def bring_up_to_date(root: str, counted: Tally, now: Instant, leases: list[Lease], *, was_watching: bool) -> None:
    """Docker's files are read and not its API, which is silent just when containers end by the dozen."""
    counted.advance(now, leases if was_watching else [*leases, *LeaseBook(root).ended()], was_watching=was_watching)
    if open_questions := [run for run in counted.runs.values() if run.awaits_docker]:
        data_root = containers.data_root(root)
        for run in open_questions:
            run.learn(containers.on_disk(data_root, run.lease["container"]), now.wall)


class Recorder:
    """Only the holder of the monitor's lock may count. Its deadlines are by uptime."""

    def __init__(self, root: str) -> None:
        self.is_closing = False
        self._root = root
        self._boot = times.boot_id(root)
        self._tally: Tally | None = None
        self._sample: Utilisations | None = None
        self._sampled: float | None = None
        self._saved_runs: object = None
        self._saved = 0.0
        self._write_problem: Problem | None = None

    def take_sample(self, utilisations: Utilisations) -> None:
        self._sample = utilisations

    def count(self, leases: list[Lease], cards: Mapping[str, Card]) -> None:
        """While the disk refuses, the hours wait in memory, and each call raises the same error."""
        now = times.now(self._boot)
        looked = self._tally.looked if self._tally else None
        was_watching = looked is not None and now.uptime - looked.uptime <= _LONGEST_PAUSE
        counted = self._tally = self._tally or tally.load(self._root, now)
        bring_up_to_date(self._root, counted, now, leases, was_watching=was_watching)
        counted.measure(cards)
        sample, self._sample = self._sample, None
        if sample is not None:
            # The first has no earlier one to reach back to, and stands for a second.
            counted.sample(sample, 1 if self._sampled is None else now.uptime - self._sampled)
            self._sampled = now.uptime
        counted.close_ended_runs()

        runs = [(key, run.awaits_docker, run.portions, bool(run.tallies)) for key, run in counted.runs.items()]
        has_news = counted.spans or counted.gaps or runs != self._saved_runs
        since_saved = now.uptime - self._saved
        is_due = since_saved >= _RETRY_SECONDS if self._write_problem else has_news or since_saved >= SAVE_SECONDS
        if self.is_closing or is_due:
            self._saved, self._saved_runs = now.uptime, runs
            self._write(counted)
        if self._write_problem:
            raise self._write_problem.error()

    def _write(self, counted: Tally) -> None:
        """The ledger first. After a kill in between, the very same spans are written again."""
        growing = [span for run in counted.runs.values() for span in run.spans(run.certain_until)]
        try:
            ledger.write(self._root, [*counted.spans, *growing], counted.gaps)
            counted.spans, counted.gaps = [], []
            for run in counted.runs.values():
                run.forget_full_hours()
            tally.STORED.save(self._root, counted)
            self._write_problem = None
        except SwarmhookError as error:
            self._write_problem = error.problem
