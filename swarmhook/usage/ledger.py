"""The ledger: one SQLite file for each month, by UTC. Damage stays in its file, and an old month goes as a whole.

Times are in seconds since 1970, by the node's calendar.
"""

import itertools
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal
from urllib.parse import quote

from swarmhook.base import files, limits, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.formats.store import too_new

FORMAT = 1
# This month, thirteen full ones, and one to spare. Files are counted, not dated, so a wrong clock wipes nothing out.
MONTHS_KEPT = 15
MONTH_LIMIT = 512 * limits.MIB

_PAGE_SIZE = 4096
_BUSY_SECONDS = 10
# A number after the month marks a file that was found damaged. What is left of it is still read.
_FILE_NAME = re.compile(r"([0-9]{4}-(?:0[1-9]|1[0-2]))(?:\.[0-9]+)?\.db")
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_SIZE};
BEGIN;
CREATE TABLE texts (id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE);
CREATE TABLE spans (
    began REAL, run INTEGER, seconds REAL, cards REAL, measured REAL, percent REAL,
    kind INTEGER REFERENCES texts, service INTEGER REFERENCES texts,
    stack INTEGER REFERENCES texts, labels INTEGER REFERENCES texts,
    PRIMARY KEY (began, run)
) WITHOUT ROWID;
CREATE TABLE gaps (cause TEXT, began REAL, ended REAL, jump REAL, PRIMARY KEY (ended, cause)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_ADD_SPAN = """
INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (began, run) DO UPDATE
SET seconds = excluded.seconds, measured = excluded.measured, percent = excluded.percent
WHERE excluded.seconds > seconds
"""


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


def month_of(moment: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(moment))


def start_of(month: str) -> float:
    return datetime.strptime(month, "%Y-%m").replace(tzinfo=timezone.utc).timestamp()


def files_by_month(root: str) -> dict[str, list[str]]:
    """Oldest first."""
    found: dict[str, list[str]] = {}
    for name in files.names_in(root + paths.USAGE):
        if match := _FILE_NAME.fullmatch(name):
            found.setdefault(match[1], []).append(f"{root}{paths.USAGE}/{name}")
    return found


def make_folder(root: str) -> None:
    """Only root may read it, since labels can hold what only Docker's users may see."""
    try:
        files.make_folder(root + paths.USAGE, 0o700)
    except OSError as error:
        raise files.write_error(root + paths.USAGE, error) from error


def connect(path: str, *, create: bool = False) -> sqlite3.Connection:
    """Readers too open it for writing where they may, so as to undo what a killed writer left half done."""
    address = f"file:{quote(os.fsencode(path))}?mode={'rwc' if create else 'rw'}"
    return sqlite3.connect(address, uri=True, timeout=_BUSY_SECONDS)


def check_format(database: sqlite3.Connection, path: str) -> None:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise too_new(path, version, FORMAT)
    if version < FORMAT:
        raise sqlite3.DatabaseError("it has no tables")


def is_damage(error: sqlite3.Error) -> bool:
    """As against a full disk or a lock, which pass."""
    return not isinstance(error, sqlite3.OperationalError) or str(error).startswith(("no such", "Could not decode"))


def write(root: str, spans: Iterable[Span], gaps: Iterable[Gap] = ()) -> None:
    """A span takes the place of a shorter one of the same run and hour. So a write can be repeated, and hours grow."""
    make_folder(root)
    by_month: dict[str, list[Span | Gap]] = {}
    for span in spans:
        by_month.setdefault(month_of(span.began), []).append(span)
    for gap in gaps:
        by_month.setdefault(month_of(gap.ended), []).append(gap)
    errors = []
    for month, entries in by_month.items():
        try:
            _write_month(f"{root}{paths.USAGE}/{month}.db", entries)
        except SwarmhookError as error:
            errors.append(error)  # a month that is full must not hold up the next
    if errors:
        raise errors[0]
    _expire(root)


def _write_month(path: str, entries: list[Span | Gap]) -> None:
    try:
        try:
            _insert(path, entries)
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            _set_aside(path)
            _insert(path, entries)
    except (sqlite3.Error, OSError) as error:
        fix = (
            f"check that its disk is writable and has room, and that the file is under {MONTH_LIMIT // limits.MIB} MiB"
        )
        raise SwarmhookError(f"cannot write GPU hours to {path} ({error})", fix) from error


def _set_aside(path: str) -> None:
    names = (f"{path.removesuffix('.db')}.{number}.db" for number in itertools.count(1))
    os.rename(path, next(name for name in names if not os.path.exists(name)))


def _create(path: str) -> None:
    """Under another name, so that a month's file without tables is always a damaged one."""
    unfinished = path + ".new"
    files.remove(unfinished)
    with closing(connect(unfinished, create=True)) as database:
        database.executescript(_SCHEMA)
    os.rename(unfinished, path)


def _insert(path: str, entries: list[Span | Gap]) -> None:
    if not os.path.exists(path):
        _create(path)
    with closing(connect(path)) as database:
        check_format(database, path)
        database.execute(f"PRAGMA max_page_count = {MONTH_LIMIT // _PAGE_SIZE}")
        with database:
            for entry in entries:
                if isinstance(entry, Span):
                    _insert_span(database, entry)
                else:
                    row = (entry.cause, entry.began, entry.ended, entry.jump)
                    database.execute("INSERT OR IGNORE INTO gaps VALUES (?, ?, ?, ?)", row)


def in_memory(spans: Iterable[Span]) -> sqlite3.Connection:
    """A ledger of these alone, which answers the same questions as a month's file."""
    database = sqlite3.connect(":memory:")
    database.executescript(_SCHEMA)
    for span in spans:
        _insert_span(database, span)
    return database


def _insert_span(database: sqlite3.Connection, span: Span) -> None:
    texts = [span.kind, span.owner.service, span.owner.stack, json.dumps(span.owner.labels, sort_keys=True)]
    numbers = [span.began, span.run, span.seconds, span.cards, span.measured, span.percent]
    row = [*numbers, *(_id_of(database, text) for text in texts)]
    database.execute(_ADD_SPAN, row)


def _id_of(database: sqlite3.Connection, text: str) -> int | None:
    text = text.encode(errors="replace").decode()
    found = database.execute("SELECT id FROM texts WHERE text = ?", [text]).fetchone()
    return found[0] if found else database.execute("INSERT INTO texts (text) VALUES (?)", [text]).lastrowid


def _expire(root: str) -> None:
    by_month = files_by_month(root)
    months = list(by_month)
    if len(months) <= MONTHS_KEPT:
        return
    oldest_kept = months[-MONTHS_KEPT]
    _write_month(f"{root}{paths.USAGE}/{oldest_kept}.db", [Gap("expired", 0, start_of(oldest_kept))])
    for month in months[:-MONTHS_KEPT]:
        for path in by_month[month]:
            files.remove(path)
            files.remove(path + "-journal")
