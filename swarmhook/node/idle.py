"""How long each reservation has done no work, from the monitor's samples of its cards' utilisation."""

from collections.abc import Mapping
from dataclasses import dataclass

from swarmhook.base import ids, paths
from swarmhook.base.shapes import Lease
from swarmhook.formats import times
from swarmhook.formats.store import Stored
from swarmhook.runtime.leases import key_of

from .cards import Card

# Samples that lie further apart say nothing of the time between them.
LONGEST_SAMPLE_GAP = 90

Utilisations = Mapping[str, int | None]  # percent, by UUID


@dataclass(frozen=True)
class _Streak:
    began: float  # by uptime
    at_least: bool


@dataclass(frozen=True)
class _Record:
    sampled: float  # by uptime
    streaks: dict[str, _Streak]  # by lease


STORED = Stored(_Record, paths.RUN + "/idle.json")


def fill_in(root: str, leases: list[Lease], cards: list[Card]) -> None:
    """A holder's idle time stays unknown if no monitor is watching, or if the driver does not say."""
    record = _recent_record(root)
    streaks = {lease["container"]: record.streaks.get(key_of(lease)) for lease in leases}
    for holder in (holder for card in cards for holder in card.holders):
        if streak := streaks.get(holder.container):
            holder.idle_seconds = int(record.sampled - streak.began)
            holder.idle_at_least = streak.at_least


def note_sample(root: str, leases: list[Lease], utilisations: Utilisations) -> None:
    """A reservation works when any of its cards does. The driver does not tell one slot's work from another's."""
    now = times.now()
    before = _recent_record(root).streaks
    streaks = {}
    for lease in leases:
        key = key_of(lease)
        percents = [utilisations.get(gpu) for gpu in ids.gpus_of(lease["units"]) if ids.is_gpu(gpu)]
        if any(percents):
            streaks[key] = _Streak(now.uptime, at_least=False)
        elif percents and None not in percents:
            is_new = 0 <= now.wall - lease["since"] <= LONGEST_SAMPLE_GAP
            streaks[key] = before.get(key) or _Streak(now.uptime, at_least=not is_new)
    if streaks or before:
        STORED.save(root, _Record(now.uptime, streaks))


def _recent_record(root: str) -> _Record:
    record = STORED.load_if_sound(root)
    is_recent = record and abs(times.now().uptime - record.sampled) <= LONGEST_SAMPLE_GAP
    return record if record and is_recent else _Record(0, {})
