"""How long each reservation has done no work, from the monitor's samples of its cards' utilisation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import cattrs

from swarmhook.runtime import files, ids, limits, paths
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Lease
from swarmhook.swarm.reports import Card

from .clock import Clock, Instant
from .lease_watch import key_of

FILE = paths.RUN + "/idle.json"
FORMAT = 1
# Samples that lie further apart say nothing of the time between them.
LONGEST_BLINK = 90

Utilisations = Mapping[str, int | None]  # percent, by UUID


@dataclass(frozen=True)
class Idle:
    seconds: int  # 0 if it was working at the last sample
    at_least: bool  # nobody was watching before that, so it may have been idle for longer


@dataclass(frozen=True)
class _Streak:
    began: float  # by uptime
    at_least: bool


@dataclass(frozen=True)
class _Record:
    format: int
    sampled: float  # by uptime
    streaks: dict[str, _Streak]  # by lease


def by_container(root: str, leases: list[Lease]) -> dict[str, Idle]:
    """Never raises. A container is left out if no monitor is watching, or if the driver does not say."""
    record = _recent_record(root, Clock(root).now())
    found = {}
    for lease in leases:
        if streak := record.streaks.get(key_of(lease)):
            found[lease["container"]] = Idle(int(record.sampled - streak.began), streak.at_least)
    return found


def fill_in(root: str, leases: list[Lease], cards: list[Card]) -> None:
    idle_times = by_container(root, leases)
    for card in cards:
        for holder in card.holders:
            if idle_time := idle_times.get(holder.container):
                holder.idle_seconds = idle_time.seconds
                holder.idle_at_least = idle_time.at_least


def note_sample(root: str, leases: list[Lease], utilisations: Utilisations, now: Instant) -> None:
    """A reservation works when any of its cards does. The driver does not tell one slot's work from another's."""
    before = _recent_record(root, now).streaks
    streaks = {}
    for lease in leases:
        key = key_of(lease)
        percents = [utilisations.get(gpu) for gpu in ids.gpus_of(lease["units"])]
        if any(percents):
            streaks[key] = _Streak(now.uptime, at_least=False)
        elif None not in percents:
            is_new = 0 <= now.wall - lease["since"] <= LONGEST_BLINK
            streaks[key] = before.get(key) or _Streak(now.uptime, at_least=not is_new)
    if streaks or before:
        files.replace(root + FILE, json.dumps(cattrs.unstructure(_Record(FORMAT, now.uptime, streaks))).encode())


def _recent_record(root: str, now: Instant) -> _Record:
    nothing = _Record(FORMAT, now.uptime, {})
    try:
        record = cattrs.structure(json.loads(files.read(root + FILE, limits.STATE_FILE)), _Record)
    except (SwarmhookError, ValueError, TypeError, RecursionError, cattrs.BaseValidationError):
        return nothing
    is_recent = abs(now.uptime - record.sampled) <= LONGEST_BLINK
    return record if record.format == FORMAT and is_recent else nothing
