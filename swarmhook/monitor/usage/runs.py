"""One run of a container that holds GPUs, from its lease to the spans that it leaves in the ledger. Pure."""

import hashlib
from dataclasses import dataclass, field

from swarmhook.runtime.shapes import Lease

from .accounts import Account, Question
from .entries import Owner, Span
from .fractions import Portion
from .idle import Utilisations
from .lease_watch import key_of
from .periods import HOUR

# From a lease to its container's start, and from a container's finish to the end of its lease.
_LONGEST_START = 60
_LONGEST_CLEANUP = 30
# Docker's event and its record of the same start differ by less than this.
_SAME_START = 5
# An end that lies between two looks as close as this is known well enough without Docker.
_CLOSE_LOOKS = 2
# Docker may record a finish a little after the lease has gone.
_SETTLING = 3


@dataclass
class Tally:
    """The samples of one kind's cards since the last span."""

    seconds: float = 0
    percent_seconds: float = 0


@dataclass
class Run:
    lease: Lease
    began: float  # where the time that is in no span yet begins
    seen: float  # when its lease was last known to be live
    gone: float | None = None  # when it was first known not to be
    portions: list[Portion] | None = None  # None until the node's devices are known
    owner: Owner | None = None
    started: float | None = None  # by Docker
    finished: float | None = None
    is_introduced: bool = False  # Docker has said all that it will about the start
    is_settled: bool = False  # and about the finish
    jumps: int = 0  # of the clock, during the run
    tallies: dict[str, Tally] = field(default_factory=dict)  # by kind

    def question(self) -> Question | None:
        if self.is_settled or (self.is_introduced and self.gone is None):
            return None
        since = self.lease["since"]
        latest = since + _LONGEST_START if self.started is None else self.started + _SAME_START
        return Question(self.lease["container"], since, latest)

    def hear(self, account: Account, asked: float) -> None:
        self.owner = self.owner or account.owner
        if not self.is_introduced and account.started is not None:
            self.started = account.started
            if not self.jumps:
                self.began = account.started
        is_hopeless = account.owner is None or abs(asked - self.lease["since"]) > _LONGEST_START
        self.is_introduced = self.is_introduced or self.started is not None or is_hopeless
        if self.gone is not None:
            self.finished = account.finished
            self.is_settled = account.finished is not None or abs(asked - self.gone) > _SETTLING

    def follow_clock(self, jump: float) -> None:
        """Its times move with the clock, so that its length stays true."""
        self.began += jump
        self.seen += jump
        if self.gone is not None:
            self.gone += jump
        self.finished = None
        self.jumps += 1

    def sample(self, utilisations: Utilisations, seconds: float) -> None:
        """The sample stands for that many seconds before it."""
        for kind, portions in self._portions_by_kind().items():
            known = [(part.cards, percent) for part in portions if (percent := utilisations.get(part.gpu)) is not None]
            if known:
                mean = sum(cards * percent for cards, percent in known) / sum(cards for cards, _ in known)
                tally = self.tallies.setdefault(kind, Tally())
                tally.seconds += seconds
                tally.percent_seconds += seconds * mean

    def end(self) -> float:
        """Docker's word where it agrees with what was seen, and otherwise no later than is certain."""
        if self.gone is None:
            return self.seen
        was_watched = 0 <= self.gone - self.seen <= _CLOSE_LOOKS
        if self.finished is not None and self.finished >= self.seen - _LONGEST_CLEANUP:
            if self.finished <= self.gone and (was_watched or not self.jumps):
                return self.finished
            if was_watched:
                return self.gone
        return self.seen

    def take_spans(self, until: float) -> list[Span]:
        """Everything up to then, cut at each full hour. The samples are spread evenly over it."""
        if until <= self.began:
            return []
        whole = max(self.end(), until) - self.began
        owner = self.owner or Owner(self.lease["container"][:12])
        spans = []
        for kind, portions in self._portions_by_kind().items():
            tally = self.tallies.get(kind, Tally())
            coverage = min(tally.seconds / whole, 1)
            percent = tally.percent_seconds / tally.seconds if tally.seconds else 0
            cards = sum(portion.cards for portion in portions)
            for began, seconds in _hours_between(self.began, until):
                spans.append(Span(began, self._number(kind), seconds, cards, seconds * coverage, percent, kind, owner))
            left = 1 - (until - self.began) / whole
            self.tallies[kind] = Tally(tally.seconds * left, tally.percent_seconds * left)
        self.began = until
        return spans

    def _portions_by_kind(self) -> dict[str, list[Portion]]:
        by_kind: dict[str, list[Portion]] = {}
        for portion in self.portions or []:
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
