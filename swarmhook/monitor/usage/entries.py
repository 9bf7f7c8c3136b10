"""What the ledger holds. Times are in seconds since 1970, by the node's calendar."""

from dataclasses import dataclass, field
from typing import Literal

# "new": before the ledger began. "expired": past its retention. "unwritten": the disk refused it for too long.
GapCause = Literal["new", "expired", "down", "reboot", "clock", "damaged", "unwritten"]


@dataclass(frozen=True)
class Owner:
    """Whom a container's hours are counted under."""

    service: str  # the container's own name, if swarm did not start it
    stack: str = ""
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Span:
    """Cards of one kind that a container held, within one hour of the clock."""

    began: float
    run: int  # with `began` it identifies the span, so that writing one twice counts it once
    seconds: float
    cards: float
    measured: float  # for how many of those seconds the utilisation is known
    percent: float  # the mean utilisation over them
    kind: str
    owner: Owner


@dataclass(frozen=True)
class Gap:
    """A time about which the ledger may not know everything."""

    cause: GapCause
    began: float
    ended: float
    jump: float = 0  # how far the clock was set forward
