"""The report's writer and reader, and the supplies that a node works out for it."""

import json
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmhook import __version__
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.node import reports
from swarmhook.node.cards import Card, Holder, User
from swarmhook.node.reports import Claim, Event, Report, Supply

from ..support.strategies import JSON

FULL = Report(
    cards=[Card("GPU-1", "failed", "0", kinds=["gpu"], utilisation=0, holders=[Holder("c")], users=[User("process")])],
    supplies=[Supply("gpu", 0, [Claim("t", out_of_service=1)])],
    findings=[Problem("it is gone", "install it", "fail", "driver")],
    events=[Event("2026-01-01T00:00:00Z", "xid", message="\x1b[2J \ud800")],
    problems=[Problem("no answer")],
)


def test_what_is_written_is_read_back_by_anyone(tmp_path):
    earlier = os.umask(0o077)
    try:
        reports.write(str(tmp_path), FULL)
    finally:
        os.umask(earlier)
    path = tmp_path / reports.FOLDER.lstrip("/") / reports.FILE_NAME
    found = reports.parse(path.read_bytes())
    assert (found.cards, found.supplies, found.events) == (FULL.cards, FULL.supplies, FULL.events)
    assert found.release == __version__ and found.written > 0
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o755, 0o644]


def test_unknown_and_zero_stay_apart():
    found = reports.parse(reports.encode(Report([Card("a", "ready", utilisation=0), Card("b", "ready")], [])))
    assert [card.utilisation for card in found.cards] == [0, None]
    assert (found.supplies, reports.parse(reports.encode(Report())).supplies) == ([], None)


def test_a_later_release_may_add_fields_and_words():
    document = {"format": 1, "weather": {}, "cards": [{"uuid": "GPU-1", "state": "overheated", "fans": [1]}]}
    assert reports.parse(json.dumps(document).encode()).cards == [Card("GPU-1", "overheated")]


def test_a_report_that_is_too_large_loses_detail_and_says_so():
    holders = [Holder("c" * 64, "n" * 200, task=str(number)) for number in range(141)]
    crowded = Report([Card(f"GPU-{number}", "ready", holders=holders) for number in range(8)], FULL.supplies)
    found = reports.parse(reports.encode(crowded))
    assert [len(card.holders) for card in found.cards] == [64] * 8
    assert found.supplies == FULL.supplies and "too large" in found.problems[0].message


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "no format number"),
        ('{"format": true}', "no format number"),
        ('{"format": 2}', "upgrade swarmhook"),
        ('{"format": 1, "problems": "abc"}', "problems"),
        ('{"format": 1, "written": NaN}', "not valid JSON"),
        ('{"format": 1, "written": 1e300}', "written"),
        ('{"format": 1, "supplies": [{"kind": "gpu", "in_service": -1}]}', "in_service"),
        ('{"format": 1, "supplies": [{"kind": "gpu"}]}', "in_service"),
        ('{"format": 1, "cards": [{"uuid": 7, "state": "ready"}]}', "uuid"),
        ('{"format": 1, "cards": [{"uuid": "a", "state": "ready", "health_known": "no"}]}', "health_known"),
        ('{"format": 1}' + " " * reports.SIZE_LIMIT, "larger than 256 KiB"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_report_is_refused(text, complaint):
    with pytest.raises(SwarmhookError, match=complaint):
        reports.parse(text.encode())


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], (list, dict)):
            yield from places_in(value[key])


@given(st.data(), JSON)
def test_any_value_anywhere_gives_a_sound_report_or_an_error(data, value):
    document = json.loads(reports.encode(FULL))
    container, key = data.draw(st.sampled_from(list(places_in(document))))
    container[key] = value
    try:
        found = reports.parse(json.dumps(document).encode())
    except SwarmhookError as error:
        assert "report" in error.problem.message and error.problem.fix
    else:
        # A finding that names no check is written as one sentence, so only the written forms can be compared.
        written = reports.encode(found)
        assert reports.encode(reports.parse(written)) == written


def test_an_attachment_is_bounded(tmp_path):
    with pytest.raises(SwarmhookError, match="hours"):
        reports.write_attachment(str(tmp_path), "hours", bytes(reports.ATTACHMENT_LIMIT + 1))
