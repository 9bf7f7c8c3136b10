"""Cordons, failures and the health record in format 1, as a node that is upgraded still has them. Never edit these."""

import json
from pathlib import Path

import pytest

from swarmhook.monitor import record
from swarmhook.node import withdrawals
from swarmhook.runtime import paths
from tests.monitor.conftest import watched as watched

SAMPLES = Path(__file__).with_name("health-1")


@pytest.fixture
def upgraded(watched):
    """GPU 0 is cordoned, GPU 1 logged an Xid in this boot, and GPU 2 keeps failing."""
    for path in (paths.CORDONS, paths.FAILURES, record.PATH):
        watched.machine.write(path, (SAMPLES / Path(path).name).read_bytes())
    return watched


def test_they_hold_with_no_monitor(upgraded):
    assert "loud fan" in upgraded.machine.create(f"DOCKER_RESOURCE_GPU_T4={upgraded.uuids[0]}").refusal
    assert "failed 3 times" in upgraded.machine.create("DOCKER_RESOURCE_GPU_L4=1").refusal


def test_the_monitor_goes_on_from_them(upgraded):
    upgraded.once()
    assert (upgraded.states, upgraded.events) == (["cordoned", "failed", "failed"], [])
    assert [card.since for card in upgraded.report.cards] == [1790000000, 1790000100, 1790000400]
    upgraded.boot("second")
    upgraded.once()
    assert upgraded.states == ["cordoned", "ready", "failed"]


def test_this_release_writes_the_same(upgraded):
    cordons = upgraded.cordons
    upgraded.machine.path(paths.CORDONS).unlink()
    with withdrawals.editing(upgraded.root, paths.CORDONS) as entries:
        entries.update(cordons)
    record.save(upgraded.root, record.load(upgraded.root))
    for path in (paths.CORDONS, record.PATH):
        assert upgraded.stored(path) == json.loads((SAMPLES / Path(path).name).read_text())


def test_fields_of_a_later_release_are_passed_over(upgraded):
    before, document = record.load(upgraded.root), upgraded.stored(record.PATH)
    document["later"] = document["cards"][upgraded.uuids[1]]["later"] = 1
    upgraded.machine.write(record.PATH, json.dumps(document))
    assert record.load(upgraded.root) == before
