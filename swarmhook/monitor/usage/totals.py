"""Adding up one node's GPU hours over a period."""

import json
import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import get_args

from swarmhook.runtime.errors import SwarmhookError, quoted

from . import book_file, caveats, ledger
from .book import Book
from .caveats import Caveat
from .clock import Clock
from .entries import Gap, GapCause, Span
from .lease_watch import LeaseWatch
from .periods import DAY, END_OF_TIME, HOUR

LABEL_PREFIX = "label:"
GROUPINGS = ("service", "stack", "kind", "node")
# A running monitor saves its book more often than this.
STALE_SECONDS = 150

_LONGEST_MONTH = 31 * DAY
# The rows of spans that make no sense fall into one group with no name.
_SUMS = """
SELECT texts.text, sum(reserved), sum(measured), sum(work) FROM (
    SELECT
        CASE WHEN seconds BETWEEN 0 AND 3600 AND cards BETWEEN 0 AND 1024
            AND measured BETWEEN 0 AND 3600 AND percent BETWEEN 0 AND 100 THEN {column} END AS name,
        total({cards} * seconds) AS reserved,
        total({cards} * measured) AS measured,
        total({cards} * measured * percent) AS work
    FROM spans WHERE began >= :start AND began < :end GROUP BY 1
) LEFT JOIN texts ON texts.id = name GROUP BY name
"""
_CARDS_IN_PERIOD = "cards * max(min(began + seconds, :until) - max(began, :since), 0) / seconds"
_SOUND_GAPS = f"""
SELECT cause, began, ended, jump FROM gaps
WHERE began BETWEEN 0 AND ended AND ended <= {END_OF_TIME} AND jump BETWEEN -{END_OF_TIME} AND {END_OF_TIME}
"""


@dataclass(frozen=True)
class Query:
    since: float
    until: float
    by: str  # one of GROUPINGS, or label:KEY

    @property
    def label(self) -> str:
        return self.by.removeprefix(LABEL_PREFIX) if self.by.startswith(LABEL_PREFIX) else ""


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


@dataclass
class Totals:
    sums: dict[str, Sum] = field(default_factory=dict)  # the empty name is for those with no stack, or no such label
    caveats: list[Caveat] = field(default_factory=list)

    def add(self, name: str, amount: Sum) -> None:
        if amount.reserved > 0:
            self.sums.setdefault(name, Sum()).add(amount)


def parse_grouping(text: str) -> str:
    word, colon, key = (part.strip() for part in text.partition(":"))
    if word.lower() in GROUPINGS and not colon:
        return word.lower()
    if word.lower() + colon == LABEL_PREFIX and key:
        return LABEL_PREFIX + key
    fix = "use service, stack, kind, node or label:KEY, as in label:team"
    raise SwarmhookError(f"GPU hours cannot be grouped by {quoted(text)}", fix)


def add_up(root: str, query: Query) -> Totals:
    """Grouped by node, everything is under the empty name."""
    folder = root + ledger.FOLDER
    if not os.path.isdir(folder):
        fix = "turn the monitor on with 'sudo systemctl enable --now swarmhook-monitor', or add --all on a manager"
        raise SwarmhookError("no GPU hours have been recorded on this node", fix)
    if not os.access(folder, os.R_OK | os.X_OK):
        raise SwarmhookError(f"this user may not read the GPU hours in {folder}", "run this with sudo")

    # The book first: what moves from it to the ledger meanwhile is then found twice, and not missed.
    reader = _Reader(query, _book_as_of_now(root))
    for month, paths in ledger.files_by_month(root).items():
        for path in paths:
            reader.read_file(path, month)
    return reader.finish()


def _book_as_of_now(root: str) -> Book:
    now = Clock(root).now()
    try:
        book = book_file.load(root)
    except book_file.Damaged:
        book = None
    if book is None or book.looked is None:
        return Book(gaps=[Gap("damaged", now.wall - HOUR, now.wall)])
    is_fresh = now.uptime - book.looked.uptime < STALE_SECONDS
    look = LeaseWatch(root, book.live_leases(now)).look(now)
    book.advance(look, was_watching=is_fresh and book_file.is_being_kept(root))
    book.close_everything()
    return book


class _Reader:
    def __init__(self, query: Query, book: Book) -> None:
        self._query = query
        self._totals = Totals()
        self._unfiled = {(span.began, span.run): span for span in book.spans}
        self._gaps = set(book.gaps)

    def read_file(self, path: str, month: str) -> None:
        """Any month's file may tell of a gap that reaches into the period."""
        start = ledger.start_of(month)
        end = ledger.start_of(ledger.month_of(start + _LONGEST_MONTH))
        try:
            with closing(ledger.connect(path)) as database:
                database.execute("BEGIN")  # so that every question sees the same entries
                if ledger.has_tables(database, path):
                    self._read_spans(database, start, end)
                    self._read_gaps(database)
        except sqlite3.Error as error:
            if not ledger.is_damage(error):
                raise SwarmhookError(f"cannot read {path} ({error})", "try again, with sudo") from error
            self._gaps.add(Gap("damaged", start, end))

    def finish(self) -> Totals:
        for span in self._unfiled.values():
            self._totals.add(self._name_of(span), self._part_in_period(span))
        self._totals.caveats = caveats.of(self._gaps, self._query.since, self._query.until)
        return self._totals

    def _read_gaps(self, database: sqlite3.Connection) -> None:
        for cause, *numbers in database.execute(_SOUND_GAPS):
            if cause in get_args(GapCause):
                self._gaps.add(Gap(cause, *numbers))

    def _read_spans(self, database: sqlite3.Connection, month_start: float, month_end: float) -> None:
        """No span crosses a full hour, so only those of the period's first and last hours need cutting."""
        start = max(month_start, self._query.since // HOUR * HOUR)
        end = min(month_end, self._query.until)
        if start >= end:
            return
        inner_start = min(start + HOUR, end)
        inner_end = max(end // HOUR * HOUR, inner_start)
        self._read_range(database, start, inner_start, _CARDS_IN_PERIOD)
        self._read_range(database, inner_start, inner_end, "cards")
        self._read_range(database, inner_end, end, _CARDS_IN_PERIOD)

    def _read_range(self, database: sqlite3.Connection, start: float, end: float, cards: str) -> None:
        """A range with damage in it is halved, until only the hours that cannot be read are left out."""
        try:
            is_whole = self._add_range(database, start, end, cards, even_if_damaged=end - start <= HOUR)
        except sqlite3.Error as error:
            if not ledger.is_damage(error):
                raise
            is_whole = False
        if is_whole:
            return
        if end - start <= HOUR:
            self._gaps.add(Gap("damaged", start, end))
            return
        middle = start + max((end - start) // HOUR // 2, 1) * HOUR
        self._read_range(database, start, middle, cards)
        self._read_range(database, middle, end, cards)

    def _add_range(
        self, database: sqlite3.Connection, start: float, end: float, cards: str, *, even_if_damaged: bool
    ) -> bool:
        """Whether every span made sense."""
        query = self._query
        column = "labels" if query.label else {"node": "kind"}.get(query.by, query.by)
        values = {"start": start, "end": end, "since": query.since, "until": query.until}
        rows = database.execute(_SUMS.format(column=column, cards=cards), values).fetchall()
        named = [(name, Sum(*numbers)) for text, *numbers in rows if (name := self._name_in(text)) is not None]
        is_whole = len(named) == len(rows)
        if is_whole or even_if_damaged:
            self._forget_filed(database, [key for key in self._unfiled if start <= key[0] < end])
            for name, amount in named:
                self._totals.add(name, amount)
        return is_whole

    def _forget_filed(self, database: sqlite3.Connection, keys: Iterable[tuple[float, int]]) -> None:
        for key in keys:
            if database.execute("SELECT 1 FROM spans WHERE began = ? AND run = ?", key).fetchone():
                del self._unfiled[key]

    def _name_in(self, text: object) -> str | None:
        """None if it is damaged."""
        if not isinstance(text, str):
            return None
        if not self._query.label:
            return "" if self._query.by == "node" else text
        try:
            return str(json.loads(text).get(self._query.label, ""))
        except (ValueError, AttributeError):
            return None

    def _name_of(self, span: Span) -> str:
        if self._query.label:
            return span.owner.labels.get(self._query.label, "")
        return {"service": span.owner.service, "stack": span.owner.stack, "kind": span.kind, "node": ""}[self._query.by]

    def _part_in_period(self, span: Span) -> Sum:
        seconds = min(span.began + span.seconds, self._query.until) - max(span.began, self._query.since)
        if seconds <= 0:
            return Sum()
        measured = span.cards * span.measured * seconds / span.seconds
        return Sum(span.cards * seconds, measured, measured * span.percent)
