import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.formats.times import DAY, HOUR
from swarmhook.usage import ledger

from .support import MARCH, NOON, span


def march_of(bed):
    return Path(f"{bed.root}{paths.USAGE}/2026-03.db")


def change(bed, statement):
    with closing(sqlite3.connect(march_of(bed))) as database, database:
        database.execute(statement)


def test_any_period_gets_exactly_its_part(bed):
    spans = [span(MARCH + hour * HOUR + 600, 2400, cards=0.5, percent=10 + hour) for hour in range(-4, 4)]
    ledger.write(bed.root, spans)

    @settings(max_examples=30)
    @given(st.integers(-5 * HOUR, 5 * HOUR), st.integers(1, 10 * HOUR))
    def check(offset, length):
        since, until = MARCH + offset, MARCH + offset + length
        parts = [max(min(each.began + each.seconds, until) - max(each.began, since), 0) / 2 for each in spans]
        found = bed.totals(since=since, until=until).sums.values()
        assert sum(amount.reserved for amount in found) == pytest.approx(sum(parts))
        work = sum(part * each.percent for part, each in zip(parts, spans, strict=True))
        assert sum(amount.work for amount in found) == pytest.approx(work)

    check()


def test_thirteen_full_months_are_kept_and_older_ones_go(bed):
    for month in range(20):
        ledger.write(bed.root, [span(NOON + month * 30 * DAY, service=f"{month:02}")])
    assert sorted(bed.seconds()) == [f"{month:02}" for month in range(5, 20)]
    assert "2026-08-01 01:00 are no longer kept" in bed.caveats()["expired"].message
    assert bed.caveats(since=ledger.start_of("2026-08")) == {}


@pytest.mark.parametrize("harm", ["seconds = 'x'", "cards = 1e300", "percent = NULL", "service = 999"])
def test_a_damaged_row_spoils_only_itself(bed, harm):
    ledger.write(bed.root, [span(NOON + hour * HOUR, run=run) for hour in range(50) for run in (1, 2)])
    change(bed, f"UPDATE spans SET {harm} WHERE began = {NOON + 7 * HOUR} AND run = 1")
    assert bed.seconds() == {"web": 99 * HOUR}
    assert bed.caveats()["damaged"].began == MARCH


@pytest.mark.parametrize("harm", ["cause = 7", "began = 'x'", "ended = 1e300", "jump = NULL"])
def test_a_damaged_gap_is_passed_over(bed, harm):
    change(bed, f"UPDATE gaps SET {harm}")
    assert bed.caveats(since=0) == {}


def test_a_damaged_page_has_its_month_reported_as_damaged(bed):
    ledger.write(bed.root, [span(MARCH + hour * HOUR, run=run) for hour in range(300) for run in range(10)])
    with march_of(bed).open("r+b") as file:
        file.seek(-3 * 4096, os.SEEK_END)
        file.write(b"\xff" * 4096)
    assert bed.caveats(since=MARCH)["damaged"].seconds == 31 * DAY


def test_a_ruined_file_spoils_only_its_month_and_counting_goes_on(bed):
    ledger.write(bed.root, [span(MARCH - DAY, service="february"), span(NOON, service="lost")])
    march_of(bed).write_bytes(b"not a database" * 999)
    ledger.write(bed.root, [span(NOON, service="later")])
    assert bed.seconds() == {"february": HOUR, "later": HOUR}
    assert bed.caveats()["damaged"].began == MARCH
    assert march_of(bed).with_name("2026-03.1.db").read_bytes().startswith(b"not a database")


def test_a_month_stops_growing_at_its_limit_and_keeps_what_it_has(bed, monkeypatch):
    ledger.write(bed.root, [span(NOON)])
    monkeypatch.setattr(ledger, "MONTH_LIMIT", 64 * 1024)
    with pytest.raises(SwarmhookError, match=r"cannot write GPU hours to .*2026-03.db .*full"):
        ledger.write(bed.root, [*(span(NOON, run=run) for run in range(5000)), span(NOON + 30 * DAY, service="april")])
    assert (bed.seconds(), bed.caveats()) == ({"web": HOUR, "april": HOUR}, {})


def test_a_newer_format_is_neither_read_nor_replaced(bed):
    change(bed, "PRAGMA user_version = 2")
    before = march_of(bed).read_bytes()
    for action in (bed.seconds, lambda: ledger.write(bed.root, [span(NOON)])):
        with pytest.raises(SwarmhookError, match=r"has format 2.*upgrade swarmhook"):
            action()
    assert march_of(bed).read_bytes() == before


def test_only_its_owner_can_read_the_labels(bed):
    assert march_of(bed).parent.stat().st_mode & 0o777 == 0o700


def test_a_file_that_was_cut_to_nothing_is_damage_and_stays_so(bed):
    march_of(bed).write_bytes(b"")
    assert bed.caveats()["damaged"].began == MARCH

    ledger.write(bed.root, [span(NOON)])

    assert (bed.seconds(), bed.caveats()["damaged"].began) == ({"web": HOUR}, MARCH)


def test_a_span_that_grew_while_its_file_was_set_aside_counts_once(bed):
    ledger.write(bed.root, [span(NOON - HOUR), span(NOON, 600)])
    march_of(bed).rename(march_of(bed).with_name("2026-03.1.db"))
    ledger.write(bed.root, [span(NOON, 1800)])

    assert bed.seconds() == {"web": 1.5 * HOUR}
