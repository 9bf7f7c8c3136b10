"""`doctor` on a manager: swarm's dangers, and with --all the findings in the nodes' reports."""

import json

import pytest

from swarmhook.base.errors import Problem
from swarmhook.node.cards import Card, Holder, User
from swarmhook.node.reports import FILE_NAME, FOLDER, Report, parse

from ..support import api

OLD_SPEC = Problem("the spec is stale", "make another", "fail", "cdi")
FINE = Problem("550.54.15", "", "ok", "driver")
TRAIN = Holder("c" * 64, "train.1.task1", task="task1")


def doctor(machine, *flags, **replies):
    with api.serve(machine.folder / "docker.sock", **replies):
        return machine.cli("doctor", *flags)


def doctor_all(machine, reports, *flags, age=0):
    nodes = [api.node("manager", {}, manager="29.7.2"), *(api.node(name, {"gpu": 1}) for name in reports)]
    return doctor(machine, "--all", *flags, **api.with_relay({"nodes": nodes}, reports, age))


def findings(result):
    checks = json.loads(result.stdout)["checks"]
    return [(each["status"], each["check"], each["message"], each["nodes"]) for each in checks]


def card(index=0, state="ready", **more):
    return Card(f"GPU-{index}", state, str(index), **{"health_known": True, **more})


@pytest.mark.parametrize("flags", [(), ("--all",)])
def test_an_old_manager_is_named_only_where_it_endangers_something(machine, flags):
    def engine(offers):
        replies = api.with_relay({"nodes": [api.node("a", offers, manager="24.0.7")]}, {"a": Report()})
        checks = json.loads(doctor(machine, "--json", *flags, **replies).stdout)["checks"]
        return [each["message"] for each in checks if (each["check"], each["status"]) == ("engine", "warn")]

    assert engine({"gpu": "GPU-1"}) == []
    (message,) = engine({"gpu": 1})
    assert "24.0.7, which is too old for GPUs that are advertised as counts" in message


def test_the_same_finding_is_said_once(machine):
    reports = {"a": Report(findings=[FINE, OLD_SPEC]), "b": Report(findings=[FINE]), "c": Report(findings=[OLD_SPEC])}
    result = doctor_all(machine, reports, "--json")
    assert result.exit_code == 1
    assert findings(result) == [
        ("fail", "cdi", "the spec is stale", ["a", "c"]),
        ("ok", "driver", "550.54.15", ["a", "b"]),
    ]
    assert doctor_all(machine, reports).stdout.splitlines() == [
        "fail cdi         a and c: the spec is stale",
        "            fix: make another",
        "",
        "3 of 3 nodes reported: 1 failure, 0 warnings",
    ]


def test_a_node_that_is_not_heard_is_shown_as_just_that(machine):
    result = doctor_all(machine, {"a": Report(findings=[OLD_SPEC]), "b": api.NO_REPORT, "c": b"{"}, "--json", age=600)
    assert [(check, nodes) for _, check, _, nodes in findings(result)] == [
        ("stale", ["a"]),
        ("no-monitor", ["b"]),
        ("broken", ["c"]),
    ]
    assert result.exit_code == 0


def test_a_reports_cards_outrank_its_older_findings(machine):
    cards = [card(0, "failed", reason="Xid 79", since=5, holders=[TRAIN]), card(1, health_known=False)]
    report = Report(
        cards, findings=[Problem("no GPU has failed", "", "ok", "health"), Problem("news", "", "grave", "new")]
    )
    result = doctor_all(machine, {"a": report}, "--json")
    assert findings(result) == [
        ("fail", "health", "GPU 0 has failed: Xid 79", ["a"]),
        ("warn", "new", "news", ["a"]),
        ("skip", "health", "health unknown for GPU 1: its node does not say why", ["a"]),
    ]
    assert "move train.1 off it with 'sudo swarmhook cordon 0 --evict'" in result.stdout


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (User("gpus", "d", "lab"), ["the container lab (--gpus) can use GPU 0, which train.1 holds"]),
        (
            User("process", pid=7, user="ann", command="python"),
            ["process 7 (python) of ann is using GPU 0, which train.1 holds"],
        ),
        (User("monitoring", "d", "dcgm"), []),
        (
            User("monitoring", "d", "dcgm", pid=7),
            ["the container dcgm (monitoring) is using GPU 0, which train.1 holds"],
        ),
    ],
)
def test_anyone_on_a_card_that_another_holds_is_named(machine, user, expected):
    report = Report([card(0, holders=[TRAIN], users=[user]), card(1, users=[user])])
    assert [message for _, _, message, _ in findings(doctor_all(machine, {"a": report}, "--json"))] == expected


@pytest.mark.parametrize(("used", "warnings"), [(None, 0), (6144, 0), (6145, 1)])
def test_a_task_that_uses_more_than_it_reserved(machine, used, warnings):
    report = Report([card(holders=[Holder("c", memory_mib=6144, memory_used_mib=used)])])
    assert len(findings(doctor_all(machine, {"a": report}, "--json"))) == warnings


def test_all_needs_a_manager_and_takes_no_probe(machine):
    on_worker = doctor(machine, "--all", info=api.info(manager=False))
    assert on_worker.exit_code == 1 and "manager" in on_worker.stderr
    assert doctor(machine, "--all", "--probe", "image").exit_code == 2


def test_the_monitor_of_a_manager_with_no_gpu_passes_on_no_failure(machine):
    with api.serve(machine.folder / "docker.sock", info=api.info(manager=False)):
        machine.cli("monitor", "--once")
    report = parse(machine.read(f"{FOLDER}/{FILE_NAME}").encode())
    assert [(each.check, each.level) for each in report.findings] == [("driver", "ok"), ("docker", "ok")]


def test_a_node_that_was_never_configured_is_named(machine):
    nodes = [api.node("a", {"gpu": 1}, manager="29.7.2"), api.node("forgotten", {})]
    result = doctor(machine, "--all", **api.with_relay({"nodes": nodes}, {"a": Report()}))
    assert "forgotten: it advertises no GPU" in result.stdout and "1 of 2 nodes reported" in result.stdout
