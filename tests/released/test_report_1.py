"""What a node or a manager of an earlier release left must be understood. Never edit the files in report-1."""

import json
from pathlib import Path

from swarmhook.base.errors import Problem
from swarmhook.engine import client
from swarmhook.node import reports
from swarmhook.node.cards import Holder, User
from swarmhook.node.reports import Claim, Event, Supply
from swarmhook.swarm import placeholders, relay, state

from ..support import api

STORED = Path(__file__).with_name("report-1")
REPORT = (STORED / "report.json").read_bytes()


def test_a_report():
    report = reports.parse(REPORT)
    card, its_slice = report.cards
    assert (card.state, card.reason, card.kinds, card.slot_mib) == ("failed", "Xid 79", ["gpu_6gb"], 6144)
    assert (card.health_known, card.utilisation, its_slice.health_known, its_slice.utilisation) == (
        True,
        0,
        False,
        None,
    )
    assert card.holders == [
        Holder("c" * 64, "shop_infer.1.t1", "shop_infer", "shop", "t1", 1, 1798180000, 6144, 800, 7200)
    ]
    assert card.users == [User("process", "d" * 64, "notebook", "lab", 4242, "ada", "python3", 12)]
    assert report.supplies == [Supply("gpu_6gb", 0, [Claim("t1", 0, 1), Claim("", 2, 0)])]
    assert report.findings == [Problem("GPU 0 has failed", "reset it", "fail", "health")]
    assert report.events == [Event("2026-12-25T09:13:20Z", "refused", "e" * 64, "no GPU is free", "shop_infer.2")]


def test_an_earlier_manager_can_read_what_is_written_now():
    assert json.loads(reports.encode(reports.parse(REPORT))) == json.loads(REPORT)


def test_a_relays_log(tmp_path, monkeypatch):
    monkeypatch.setattr(relay.time, "time", lambda: 1798196003)
    replies = api.with_relay({"nodes": [api.node("a", {})]}, {"a": api.Log((STORED / "relay.log").read_bytes())})
    with api.serve(tmp_path / "docker.sock", **replies), client.connect() as docker:
        (reading,) = relay.read(docker, state.fetch(docker))
    assert (reading.condition, reading.report.age, reading.report) == ("fresh", 7, reports.parse(REPORT))


def test_a_placeholder():
    swarm = state.build([], [json.loads((STORED / "placeholder.json").read_text())], [])
    assert [(each.node_id, each.kind, each.size) for each in placeholders.existing(swarm)] == [("id-a", "gpu_6gb", 2)]
