"""The runs that are still being counted. Each look at the leases adds the time that has passed to them."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from swarmhook.base import limits, paths
from swarmhook.base.shapes import Lease
from swarmhook.engine.containers import Container
from swarmhook.formats.store import Damaged, Stored
from swarmhook.formats.times import HOUR, Instant
from swarmhook.node.cards import Card
from swarmhook.node.idle import LONGEST_SAMPLE_GAP, Utilisations
from swarmhook.runtime.leases import is_alive, key_of

from . import fractions, ledger
from .fractions import Portion
from .ledger import Gap, Owner, Span

MOST_LABELS = 64
LONGEST_TEXT = 256
# Runs that have ended, while the disk refuses them.
MOST_WAITING = 5000
_SMALLEST_JUMP = 1
# Between a lease and its container's start, and from a container's finish until its lease and Docker both show it.
_LONGEST_START = 60
_LONGEST_CLEANUP = 30


@dataclass
class Samples:
    """Of one kind's cards, since the run's `began`."""

    seconds: float = 0
    percent_seconds: float = 0


@dataclass
class Run:
    """One run of a container that holds GPUs."""

    lease: Lease
    began: float  # where the hours that can still change begin
    seen: float  # when it was last known to run
    gone: float | None = None  # when it was first known not to
    portions: list[Portion] | None = None
    owner: Owner | None = None
    started: float | None = None  # by Docker, or by its lease once Docker is not going to say
    is_settled: bool = False  # its end is as well known as it will be
    jumps: int = 0  # of the clock, since it started
    tallies: dict[str, Samples] = field(default_factory=dict)  # by kind; the name is that of the stored field

    @property
    def awaits_docker(self) -> bool:
        return self.started is None or (self.gone is not None and not self.is_settled)

    def follow(self, lease: Lease) -> None:
        """A create that waits for the monitor may end up with other cards than it first leased."""
        if self.started is None and lease["units"] != self.lease["units"]:
            self.lease = {**self.lease, "units": lease["units"]}
            self.portions, self.tallies = None, {}

    def learn(self, container: Container | None, now: float) -> None:
        if container and container.name and not self.owner:
            self.owner = _owner_of(container)
        record = container if container and self._is_the_latest_of(container) else None
        if self.started is None and record and record.started:
            self.started = self.began = record.started
        elif self.started is None and (not container or self.gone or abs(now - self.lease["since"]) > _LONGEST_START):
            self.started = self.began
        if self.gone is None:
            return
        finished = record.finished if record else None
        if finished and self.seen - _LONGEST_CLEANUP <= finished <= now:
            self.seen = finished
        # Docker may have written the finish after `now` was read. The next look then takes it.
        awaits_finish = finished > now if finished else record and record.is_live
        self.is_settled = not awaits_finish or abs(now - self.gone) > _LONGEST_CLEANUP

    def _is_the_latest_of(self, container: Container) -> bool:
        """Docker keeps only the times of a container's latest run, by a calendar that may have been set since.

        Docker 26 dates a start after the create, and Docker 28 before it, and so before the lease.
        """
        if not container.started or self.jumps:
            return False
        if container.started == self.started:
            return True
        since = self.lease["since"]  # rounded down to the second
        if container.started < since and container.finished and container.finished < since + 1:
            return False  # the run before this one
        latest = since + _LONGEST_START if self.started is None else self.started
        return since - _LONGEST_START <= container.started <= latest

    def sample(self, utilisations: Utilisations, seconds: float) -> None:
        """The sample stands for that many seconds before it."""
        for kind, portions in self._portions_by_kind().items():
            known = [(part.cards, percent) for part in portions if (percent := utilisations.get(part.gpu)) is not None]
            if known:
                mean = sum(cards * percent for cards, percent in known) / sum(cards for cards, _ in known)
                samples = self.tallies.setdefault(kind, Samples())
                samples.seconds += seconds
                samples.percent_seconds += seconds * mean

    @property
    def certain_until(self) -> float:
        """What the ledger may have: its spans only ever grow, and their kind and start cannot change."""
        if self.is_settled:
            return self.seen
        if self.started is None:
            return self.began
        until = self.seen - _LONGEST_CLEANUP
        is_a_guess = not all(portion.kind for portion in self.portions or ())
        return until // HOUR * HOUR if is_a_guess else until

    def spans(self, until: float) -> list[Span]:
        """Cut at each full hour, with the samples spread evenly."""
        owner = self.owner or Owner(self.lease["container"][:12])
        spans = []
        for kind, portions in self._portions_by_kind().items():
            samples = self.tallies.get(kind, Samples())
            percent = samples.percent_seconds / samples.seconds if samples.seconds else 0
            cards = sum(portion.cards for portion in portions)
            for began, seconds in _hours_between(self.began, until):
                measured = seconds * min(samples.seconds / (self.seen - self.began), 1)
                spans.append(Span(began, self._number(kind), seconds, cards, measured, percent, kind, owner))
        return spans

    def forget_full_hours(self) -> None:
        """Once the ledger has them."""
        hour = self.certain_until // HOUR * HOUR
        if hour > self.began:
            left = (self.seen - hour) / (self.seen - self.began)
            self.tallies = {
                kind: Samples(each.seconds * left, each.percent_seconds * left) for kind, each in self.tallies.items()
            }
            self.began = hour

    def _portions_by_kind(self) -> dict[str, list[Portion]]:
        by_kind: dict[str, list[Portion]] = {}
        for portion in (portion for portion in self.portions or () if portion.cards):
            by_kind.setdefault(portion.kind, []).append(portion)
        return by_kind

    def _number(self, kind: str) -> int:
        """It changes at each jump, since a clock that is set back passes the same hour twice."""
        identity = ascii((key_of(self.lease), kind, self.jumps)).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=6).digest(), "big", signed=True)


def _hours_between(began: float, until: float) -> list[tuple[float, float]]:
    """The start and the length of each piece."""
    pieces = []
    while began < until:
        ended = min((began // HOUR + 1) * HOUR, until)
        pieces.append((began, ended - began))
        began = ended
    return pieces


def _owner_of(container: Container) -> Owner:
    """Swarm's own labels are left out, since they differ for each task. Of too many, the shortest names stay."""
    names = sorted((name for name in container.labels if not name.startswith("com.docker.swarm.")), key=len)
    labels = {name[:LONGEST_TEXT]: container.labels[name][:LONGEST_TEXT] for name in sorted(names[:MOST_LABELS])}
    return Owner((container.service or container.short_name)[:LONGEST_TEXT], container.stack[:LONGEST_TEXT], labels)


@dataclass
class Tally:
    looked: Instant | None = None
    runs: dict[str, Run] = field(default_factory=dict)
    # These wait for the ledger.
    spans: list[Span] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def advance(self, now: Instant, leases: Iterable[Lease], *, was_watching: bool) -> None:
        """`was_watching` says that nothing can have been missed since the last look."""
        before = self.looked
        is_same_boot = before is not None and before.boot == now.boot
        jump = self._note_passage(now, was_watching)
        for run in self.runs.values():
            if run.gone is None and is_same_boot and is_alive(run.lease):
                run.seen = now.wall
            elif run.gone is None:
                run.gone = now.wall

        # A lease that was lost is written again with another time, so a run is known by its bundle.
        counted = {_bundle_of(run.lease): run for run in self.runs.values() if is_same_boot}
        for lease in leases:
            if lease.get("is_open"):
                continue  # those who share an open card have reserved nothing
            if known := counted.get(_bundle_of(lease)):
                known.follow(lease)
                continue
            is_live = is_alive(lease)
            ran_unwatched = before and not was_watching and lease["since"] >= int(before.wall + jump)
            if is_live or ran_unwatched:
                run = self.runs[key_of(lease)] = self._new_run(lease, now, jump)
                run.seen, run.gone = (now.wall, None) if is_live else (run.began, now.wall)
                counted[_bundle_of(lease)] = run
        self.looked = now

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
        if abs(jump) < _SMALLEST_JUMP:
            return 0
        self.gaps.append(Gap("clock", now.wall, now.wall, jump))
        # Each run goes on by the new calendar, so that its length stays true.
        for key, run in self.runs.items():
            self.spans += run.spans(run.seen)
            seen = run.seen + jump
            self.runs[key] = replace(run, began=seen, seen=seen, started=seen, jumps=run.jumps + 1, tallies={})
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

    def measure(self, cards: Mapping[str, Card]) -> None:
        for run in self.runs.values():
            run.portions = fractions.improved(run.portions, run.lease, cards)

    def sample(self, utilisations: Utilisations, since_the_last: float) -> None:
        for run in self.runs.values():
            seconds = min(since_the_last, LONGEST_SAMPLE_GAP, run.seen - run.began)
            if run.gone is None and seconds > 0:
                run.sample(utilisations, seconds)

    def close_ended_runs(self) -> None:
        """While the ledger cannot be written, the oldest spans make way for one gap."""
        for key, run in list(self.runs.items()):
            if run.is_settled:
                self.spans += self.runs.pop(key).spans(run.seen)
        lost, self.spans = self.spans[:-MOST_WAITING], self.spans[-MOST_WAITING:]
        if lost:
            began = min([lost[0].began, *(gap.began for gap in self.gaps if gap.cause == "unwritten")])
            self.gaps = [gap for gap in self.gaps if gap.cause != "unwritten"]
            self.gaps.append(Gap("unwritten", began, lost[-1].began + lost[-1].seconds))


def _bundle_of(lease: Lease) -> object:
    return lease["bundle"], lease["inode"], tuple(lease["process"])


STORED = Stored(Tally, paths.USAGE + "/open.json", limit=256 * limits.MIB, is_private=True)


def load(root: str, now: Instant) -> Tally:
    """One that is lost costs little, since a run that is counted again lands on its own spans."""
    try:
        if tally := STORED.load(root):
            return tally
        if not ledger.files_by_month(root):
            return Tally(gaps=[Gap("new", 0, now.wall)])
    except Damaged:
        pass  # the gap below says so in every report
    return Tally(gaps=[Gap("damaged", now.wall - HOUR, now.wall)])
