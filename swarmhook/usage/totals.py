"""Adding up one node's GPU hours over a period, with what cannot be known of it."""

import json
import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import get_args

from swarmhook.base import files, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.labels import OWNER_LABEL
from swarmhook.base.words import counted, duration, quoted
from swarmhook.formats import times
from swarmhook.formats.times import DAY, END_OF_TIME, HOUR, local_time
from swarmhook.runtime.leases import LeaseBook

from . import ledger, recorder, tally
from .ledger import Gap, GapCause, Span

LABEL_PREFIX = "label:"
BY_OWNER = LABEL_PREFIX + OWNER_LABEL
GROUPINGS = ("service", "stack", "kind", "node")
MOST_GROUPINGS = 8
_LONGEST_MONTH = 31 * DAY
_WHILE_AWAY = "Jobs that ran only then may be missing, and one that ended then may be cut short."

# Spans that are still growing are read from the tally.
_SUMS = f"""
SELECT is_sane, reserved, measured, work, {{texts}} FROM (
    SELECT is_sane, {{columns}}, total(part * seconds) AS reserved, total(part * measured) AS measured,
        total(part * measured * percent) AS work
    FROM (
        SELECT seconds, measured, percent, {{columns}},
            seconds BETWEEN 0 AND {HOUR} AND cards BETWEEN 0 AND 1024
                AND measured BETWEEN 0 AND {HOUR} AND percent BETWEEN 0 AND 100 AS is_sane,
            CASE WHEN began BETWEEN :since AND :until - {HOUR} THEN cards
                ELSE cards * max(min(began + seconds, :until) - max(began, :since), 0) / seconds END AS part
        FROM spans
        WHERE began > :since - {HOUR} AND began < :until
            AND (began < :first_growing OR (began, run) NOT IN (SELECT * FROM growing))
    ) GROUP BY {{columns}}, is_sane
)
"""
# Those that were growing when a file was set aside are written again, in full, at the start of the next.
_FIRST_SPANS = f"SELECT began, run FROM spans WHERE began < (SELECT min(began) FROM spans) + {2 * HOUR}"
_SOUND_GAPS = f"""
SELECT cause, began, ended, jump FROM gaps
WHERE began BETWEEN 0 AND ended AND ended <= {END_OF_TIME} AND jump BETWEEN -{END_OF_TIME} AND {END_OF_TIME}
"""

Name = tuple[str, ...]  # one text for each grouping of the query
SpanKey = tuple[float, int]  # when it began, and its run


@dataclass(frozen=True)
class Query:
    since: float
    until: float
    by: tuple[str, ...]  # each one of GROUPINGS, or label:KEY


@dataclass
class Sum:
    """In seconds of a whole card."""

    reserved: float = 0
    measured: float = 0  # those of them whose utilisation is known
    work: float = 0  # the measured ones, each times its utilisation in percent

    @property
    def utilisation(self) -> float | None:
        return self.work / self.measured if self.measured else None

    def add(self, other: "Sum") -> None:
        self.reserved += other.reserved
        self.measured += other.measured
        self.work += other.work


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
        length = duration(self.seconds)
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


@dataclass
class Totals:
    sums: dict[Name, Sum] = field(default_factory=dict)  # the empty text is for those with no stack, or no such label
    caveats: list[Caveat] = field(default_factory=list)

    def add(self, name: Name, amount: Sum) -> None:
        if amount.reserved > 0:
            self.sums.setdefault(name, Sum()).add(amount)


def parse_grouping(text: str) -> str:
    word, colon, key = (part.strip() for part in text.partition(":"))
    if word.lower() == "owner" and not colon:
        return BY_OWNER
    if word.lower() in GROUPINGS and not colon:
        return word.lower()
    if word.lower() + colon == LABEL_PREFIX and key:
        return LABEL_PREFIX + key
    fix = "use service, stack, kind, node, owner or label:KEY, as in label:team"
    raise SwarmhookError(f"GPU hours cannot be grouped by {quoted(text)}", fix)


def add_up(root: str, query: Query) -> Totals:
    """A node does not know its name in the swarm, so the text for the grouping by node is empty."""
    folder = root + paths.USAGE
    if not os.path.isdir(folder):
        fix = "turn the monitor on with 'sudo swarmhook configure --monitor', or add --all on a manager"
        raise SwarmhookError("no GPU hours have been recorded on this node", fix)
    if not os.access(folder, os.R_OK | os.X_OK):
        raise SwarmhookError(f"this user may not read the GPU hours in {folder}", "run this with sudo")

    growing, gaps = _as_of_now(root)
    totals = Totals()
    with closing(ledger.in_memory(growing)) as database:
        _add_spans(database, query, [], totals)
    for month, month_files in ledger.files_by_month(root).items():
        start = ledger.start_of(month)
        counted_already = [(span.began, span.run) for span in growing]
        is_sound = [_add_file(path, query, counted_already, totals, gaps) for path in reversed(month_files)]
        if is_sound != [True]:  # a second file means that the first was set aside
            gaps.add(Gap("damaged", start, ledger.start_of(ledger.month_of(start + _LONGEST_MONTH))))
    totals.caveats = _caveats(gaps, query.since, query.until)
    return totals


def _as_of_now(root: str) -> tuple[list[Span], set[Gap]]:
    """What the monitor has yet to add to the ledger."""
    now = times.now(times.boot_id(root))
    open_runs = tally.load(root, now)
    is_fresh = open_runs.looked is not None and now.uptime - open_runs.looked.uptime < 2.5 * recorder.SAVE_SECONDS
    recorder.bring_up_to_date(
        root, open_runs, now, LeaseBook(root).live(), was_watching=is_fresh and _has_monitor(root)
    )
    open_runs.measure({})
    spans = [span for run in open_runs.runs.values() for span in run.spans(run.seen)]
    return [*open_runs.spans, *spans], set(open_runs.gaps)


def _has_monitor(root: str) -> bool:
    try:
        with files.Lock(root + paths.MONITOR_LOCK, seconds=0):
            return False
    except SwarmhookError as error:
        return isinstance(error, files.LockBusy)


def _add_file(path: str, query: Query, counted_already: list[SpanKey], totals: Totals, gaps: set[Gap]) -> bool:
    """Whether it is sound. Any month's file may tell of a gap that reaches into the period."""
    try:
        with closing(ledger.connect(path)) as database:
            ledger.check_format(database, path)
            gaps.update(Gap(*row) for row in database.execute(_SOUND_GAPS) if row[0] in get_args(GapCause))
            is_sound = _add_spans(database, query, counted_already, totals)
            counted_already += database.execute(_FIRST_SPANS)
            return is_sound
    except sqlite3.Error as error:
        if not ledger.is_damage(error):
            raise SwarmhookError(f"cannot read {path} ({error})", "try again, with sudo") from error
        return False


def _add_spans(database: sqlite3.Connection, query: Query, growing: list[SpanKey], totals: Totals) -> bool:
    """Whether every span made sense."""
    database.executescript("PRAGMA temp_store = MEMORY; CREATE TEMP TABLE growing (began, run)")
    database.executemany("INSERT INTO growing VALUES (?, ?)", growing)
    wanted = ["labels" if each.startswith(LABEL_PREFIX) else {"node": "kind"}.get(each, each) for each in query.by]
    texts = ", ".join(f"(SELECT text FROM texts WHERE id = {column})" for column in wanted)
    statement = _SUMS.format(columns=", ".join(dict.fromkeys(wanted)), texts=texts)
    first_growing = min((began for began, _ in growing), default=END_OF_TIME)
    values = {"since": query.since, "until": query.until, "first_growing": first_growing}
    is_sound = True
    for is_sane, reserved, measured, work, *stored in database.execute(statement, values).fetchall():
        name = tuple(text for text in map(_name_in, stored, query.by) if text is not None)
        if is_sane and len(name) == len(query.by):
            totals.add(name, Sum(reserved, measured, work))
        else:
            is_sound = False
    return is_sound


def _name_in(text: object, grouping: str) -> str | None:
    """None if it is damaged."""
    if not isinstance(text, str):
        return None
    if not grouping.startswith(LABEL_PREFIX):
        return "" if grouping == "node" else text
    try:
        return str(json.loads(text).get(grouping.removeprefix(LABEL_PREFIX), ""))
    except (ValueError, AttributeError):
        return None


def _caveats(gaps: Iterable[Gap], since: float, until: float) -> list[Caveat]:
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
