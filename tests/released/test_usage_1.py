"""The ledger, its open book and the query between nodes, in format 1. Never edit the samples."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from swarmhook.base import paths
from swarmhook.node import reports
from swarmhook.swarm import courier
from swarmhook.usage import exchange, ledger
from swarmhook.usage.totals import Query
from tests.usage.conftest import bed as bed
from tests.usage.support import NOON, span

SAMPLES = Path(__file__).with_name("usage-1")


@pytest.fixture
def upgraded(bed):
    """A notebook had a slot for half an hour. Training was still running after 90 minutes, when the power failed."""
    bed.lose_power(3 * 3600)
    for name in ("2026-03.db", "open.json"):
        shutil.copy(SAMPLES / name, bed.root + paths.USAGE)
    return bed


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def test_they_are_read(upgraded):
    assert upgraded.seconds() == {"ml_train": 5400, "notebook": 450}
    assert upgraded.seconds("stack") == {"ml": 5400, "": 450}
    assert upgraded.seconds("kind") == {"gpu_t4": 5400, "gpu_l4": 450}
    assert upgraded.totals("label:team").sums["vision"].utilisation == pytest.approx(80)
    assert list(upgraded.caveats(since=0)) == ["new", "down", "reboot"]


def test_the_monitor_goes_on_from_them(upgraded):
    upgraded.turn_on()
    upgraded.start("notebook")
    upgraded.wait(20)
    upgraded.finish("notebook")
    upgraded.wait(10)
    assert upgraded.open_runs == {}
    assert upgraded.seconds() == {"ml_train": 5400, "notebook": 470}


def test_the_months_keep_their_tables(upgraded, tmp_path):
    def schema(root):
        with closing(sqlite3.connect(f"{root}{paths.USAGE}/2026-03.db")) as database:
            return database.execute("SELECT sql FROM sqlite_master").fetchall()

    ledger.write(str(tmp_path / "new"), [span(NOON)])
    assert schema(tmp_path / "new") == schema(upgraded.root)


def test_a_manager_of_that_release_is_answered(upgraded):
    exchange.answer(upgraded.root, [courier.Request("usage-1.json", json.dumps(sample("query.json")))])
    answer = Path(upgraded.root + reports.FOLDER, "usage-1.json").read_bytes()
    assert exchange.parse_answer(answer) == exchange.parse_answer((SAMPLES / "answer.json").read_bytes())


def test_a_node_of_that_release_is_asked_and_understood(monkeypatch):
    asked = []
    monkeypatch.setattr(courier, "fetch", lambda _api, _name, question: asked.append(json.loads(question)) or [])
    exchange.gather(None, Query(NOON, NOON + 3600, ("label:team",)))
    assert asked == [{**sample("query.json"), "by": ["label:team"]}]
    found = exchange.parse_answer(json.dumps({**sample("answer.json"), "later": 1}).encode())
    assert {name: amount.reserved for (name,), amount in found.sums.items()} == {"vision": 3600, "": 450}
    assert "The monitor was not running for 1m" in found.caveats[0].message
