"""Cordons, failures and the health record in format 1, as a node that is upgraded still has them. Never edit these."""

import json
from pathlib import Path

import pytest

from swarmhook.base import paths
from tests.monitor.conftest import watched as watched

SAMPLES = Path(__file__).with_name("health-1")
FAILURES = paths.STATE + "/failures.json"


@pytest.fixture
def upgraded(watched):
    """GPU 0 is cordoned, GPU 1 logged an Xid in this boot, and GPU 2 keeps failing."""
    for path in (paths.CORDONS, FAILURES, paths.HEALTH):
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


def test_fields_of_a_later_release_are_passed_over(upgraded):
    document = upgraded.stored(paths.HEALTH)
    document["later"] = document["cards"][upgraded.uuids[1]]["later"] = 1
    upgraded.machine.write(paths.HEALTH, json.dumps(document))

    assert "begun afresh" not in upgraded.once()
    assert upgraded.states == ["cordoned", "failed", "failed"]


def test_failures_that_the_health_record_lacks_move_into_it(upgraded):
    upgraded.machine.path(paths.HEALTH).unlink()

    upgraded.once()

    assert not upgraded.machine.path(FAILURES).exists()
    assert list(upgraded.failures) == upgraded.uuids[1:]
