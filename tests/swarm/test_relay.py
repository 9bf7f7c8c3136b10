"""Reading every node's report from a stand-in API."""

import base64
import gzip
import secrets
import time

import pytest

from swarmhook.engine import client
from swarmhook.node import reports
from swarmhook.node.cards import Card
from swarmhook.node.reports import Event, Report
from swarmhook.swarm import relay, state
from swarmhook.swarm.images import Image

from ..support import api

GOOD = Report([Card("GPU-1", "ready")])


@pytest.fixture
def read(tmp_path, monkeypatch):

    def read(replies):
        with api.serve(tmp_path / "docker.sock", **replies), client.connect() as docker:
            return {reading.node.name: reading for reading in relay.read(docker, state.fetch(docker))}

    return read


def cluster(reports_by_node, **more):
    nodes = [api.node(name, {"gpu": 1}) for name in reports_by_node]
    return api.with_relay({"nodes": nodes}, reports_by_node, **more)


def line(packed):
    return api.Log(b"<5 %s>\n" % base64.b64encode(packed))


def test_a_bad_node_spoils_only_its_own_reading(read):
    bad = {
        "empty": api.NO_REPORT,
        "garbage": b"\xff\x00",
        "bomb": line(gzip.compress(bytes(10**7))),
        "damaged": line(b"not gzip"),
        "cut": line(gzip.compress(reports.encode(GOOD))[:-4]),
        "newer": b'{"format": 2}',
        "mute": api.Log(b"sh: gzip: not found\n"),
    }
    readings = read(cluster({"good": GOOD, **bad}))
    assert readings.pop("good").report.cards == GOOD.cards
    assert {name: (each.condition, each.problem.message) for name, each in readings.items()} == {
        "empty": ("no-monitor", "it runs no monitor"),
        "garbage": ("broken", "its report is not valid JSON"),
        "bomb": ("broken", "its report is larger than 256 KiB"),
        "damaged": ("broken", "what it sent is damaged"),
        "cut": ("broken", "what it sent is cut short"),
        "newer": ("broken", "its report has format 2, and this release reads format 1"),
        "mute": ("silent", "its relay has printed no report"),
    }


def test_a_log_without_end_is_cut_off(read):
    replies = cluster({"a": GOOD})
    (path,) = (path for path in replies if path.endswith("/logs"))
    assert read({**replies, path: bytes(10**7)})["a"].problem.message == "it sent far more than was asked for"


def test_a_frozen_node_is_silent_and_the_others_are_read(read, monkeypatch):
    monkeypatch.setattr(relay, "READ_SECONDS", 2)
    readings = read(cluster({"a": None, "b": GOOD, "c": None}))
    assert [each.condition for each in readings.values()] == ["silent", "fresh", "silent"]
    assert "did not answer within 2 s" in readings["a"].problem.message


def test_a_long_report_is_put_together_though_the_next_is_half_written(read):
    long = reports.stamped(Report(events=[Event("now", "xid", message=secrets.token_hex(900)) for _ in range(130)]))
    whole = api.relay_line(reports.encode(long), long.uptime)
    assert read(cluster({"a": api.Log(whole * 2 + whole[:-2], later=whole[-2:] + whole)}))["a"].report == long


@pytest.mark.parametrize(("age", "condition"), [(reports.STALE_SECONDS, "fresh"), (reports.STALE_SECONDS + 1, "stale")])
def test_age_is_by_the_nodes_own_uptime(read, age, condition):
    reading = read(cluster({"a": GOOD}, age=age))["a"]
    assert (reading.condition, reading.report.age, reading.report.cards) == (condition, age, GOOD.cards)


@pytest.mark.parametrize(("goes_on", "condition"), [(True, "fresh"), (False, "silent")])
@pytest.mark.parametrize("clock_error", [-86400, 86400])
def test_a_wrong_clock_is_told_from_a_log_that_has_stopped(read, clock_error, goes_on, condition):
    data = reports.encode(Report(written=int(time.time()) + clock_error, uptime=100))
    log = api.Log(api.relay_line(data, 100), later=api.relay_line(data, 102) if goes_on else b"")

    assert read(cluster({"a": log}))["a"].condition == condition


def test_nodes_where_the_relay_does_not_run(read):
    service = api.own_service(relay.specification(Image("busybox", "busybox"), []))
    errors = {"bare": f"bind source path does not exist: {reports.FOLDER}", "offline": "No such image: busybox"}
    nodes = [
        *(api.node(name, {"gpu": 1}) for name in (*errors, "new")),
        api.node("plain", {}),
        api.node("drained", {"gpu": 1}, availability="drain"),
        api.node("down", {}, state="down"),
    ]
    tasks = [api.task(service, None, name, state="rejected", error=error) for name, error in errors.items()]
    readings = read({"nodes": nodes, "services": [service], "tasks": [*tasks, api.task(service, None, "down")]})
    assert {name: (each.condition, each.problem.message) for name, each in readings.items()} == {
        "bare": ("no-monitor", "it runs no monitor"),
        "offline": ("silent", "it lacks the image of the relay, busybox"),
        "new": ("silent", "the relay has not started there yet"),
        "drained": ("silent", "it is drained, so swarm does not start the relay there"),
        "plain": ("no-monitor", "it advertises no GPU, so it is not asked"),
        "down": ("silent", "it is down"),
    }


@pytest.mark.parametrize(
    ("revision", "image", "constraints", "expected"),
    [
        ("2", None, ["node.id!=id-plain"], None),
        ("3", "busybox", ["node.id!=id-plain"], None),
        ("1", None, ["node.id!=id-plain"], ("busybox", "ours")),
        ("2", None, [], ("busybox", "ours")),
        ("3", "alpine", [], ("alpine", "theirs")),
    ],
)
def test_an_older_relay_is_replaced_and_a_newer_one_keeps_its_script(
    monkeypatch, revision, image, constraints, expected
):
    spec = relay.specification(Image("busybox", "busybox"), constraints)
    spec["Labels"]["swarmhook.revision"] = revision
    spec["TaskTemplate"]["ContainerSpec"]["Command"] = ["theirs"]
    nodes = [api.node("a", {"gpu": 1}), api.node("boss", {}, manager="29.7.2"), api.node("plain", {})]
    written = []
    monkeypatch.setattr(relay.services, "update", lambda _api, _service, spec: written.append(spec) or True)
    monkeypatch.setattr("swarmhook.swarm.images.best", lambda _api, present, _tasks: present)
    swarm = state.build(nodes, [api.own_service(spec)], [])
    monkeypatch.setattr(state, "fetch", lambda _api: swarm)
    relay.ensure(None, swarm, image)
    assert len(written) == bool(expected)
    for template in (each["TaskTemplate"] for each in written):
        whose = "theirs" if template["ContainerSpec"]["Command"] == ["theirs"] else "ours"
        assert (template["ContainerSpec"]["Image"], whose) == expected
        assert template["Placement"] == {"Constraints": ["node.id!=id-plain"]}
