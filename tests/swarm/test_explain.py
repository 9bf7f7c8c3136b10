"""`status` and `explain` against a stand-in API."""

import json

import pytest

from swarmhook.engine import client
from swarmhook.swarm import constraints, state

from ..support import api


def run(machine, arguments, **replies):
    with api.serve(machine.folder / "docker.sock", **replies) as server:
        return machine.cli(*arguments.split()), server.calls


def explain(machine, service, nodes, tasks):
    result, _ = run(machine, f"explain {service['Spec']['Name']} --json", nodes=nodes, services=[service], tasks=tasks)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["ok"])
    return report, [verdict["reason"] for verdict in report["nodes"]]


@pytest.mark.parametrize("command", ["status", "explain s9"])
def test_the_number_of_calls_does_not_grow_with_the_cluster(machine, command):
    (_, few), (result, many) = (run(machine, command, **api.large_cluster(size)) for size in (2, 1000))
    assert few == many and len(many) <= 6
    assert "n999" in result.stdout and max(map(len, result.stdout.splitlines())) <= 80


def test_status_counts_names_numbers_and_closed_nodes(machine):
    one, two = api.service("one", {"gpu": 2}), api.service("two", {"gpu_t4": 1})
    nodes = [
        api.node("a", {"gpu": 3, "ssd": 4}),
        api.node("b", {"gpu_t4": ["GPU-1::0", "GPU-1::1"], "whole": "GPU-1"}, availability="drain"),
    ]
    tasks = [
        api.task(one, 1, "a", {"gpu": 2}),
        api.task(one, 2, "a", {"gpu": 2}, state="failed"),
        api.task(two, 1, "b", {"gpu_t4": "GPU-1::0"}),
        api.task(two, 2, "b", {"whole": "GPU-1"}),
    ]
    cluster = json.loads(run(machine, "status --json", nodes=nodes, services=[one, two], tasks=tasks)[0].stdout)[
        "cluster"
    ]
    assert [list(row.values()) for row in cluster["kinds"]] == [
        ["gpu", 3, 2, 1],
        ["gpu_t4", 2, 1, 0],
        ["whole", 1, 1, 0],
    ]
    assert cluster["double_booked"] == [{"node": "b", "gpu": "GPU-1::0", "tasks": ["two.1", "two.2"]}]


@pytest.mark.parametrize("command", ["status", "explain s"])
def test_names_are_printed_as_text(machine, command):
    service, name = api.service("s", {"gpu_t4": 1}), "[bold]\x1b[2J\x9bx\n"
    replies = {"nodes": [api.node(name, {"gpu_\x07": "GPU-1"})], "services": [service], "tasks": [api.task(service, 1)]}
    printed = run(machine, command, **replies)[0].stdout
    assert r"[bold]\x1b[2J\x9bx\n" in printed and printed.replace("\n", "").isprintable()


def test_no_color_is_honoured(node):
    assert "\x1b[" in node.cli("doctor", color=True).stdout
    node.env["NO_COLOR"] = "1"
    assert "\x1b[" not in node.cli("doctor", color=True).stdout


@pytest.mark.parametrize("command", ["status", "explain s"])
def test_a_silent_manager_times_out(machine, monkeypatch, command):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.2)
    result, _ = run(machine, command, tasks=None)
    assert result.exit_code == 1 and "did not answer within" in result.stderr


def test_status_shows_this_node_without_docker(node):
    holder = node.create("DOCKER_RESOURCE_GPU_L4=1")
    node.configure("--exclude", "0")
    result = node.cli("status")
    assert result.exit_code == 1 and "Docker is not running" in result.stderr
    assert "(excluded)" in result.stdout and result.stdout.splitlines()[-1].endswith(f"1/1    {holder.bundle.name}")


def test_an_unknown_service_gets_the_nearest_name(machine):
    assert "'shop_infer'" in run(machine, "explain infer", services=[api.service("shop_infer", {})])[0].stderr


def test_limits_other_than_gpus(machine):
    service = api.service("s", {"gpu_t4": 1}, 3, {"MaxReplicas": 1}, NanoCPUs=5 * 10**9)
    nodes = [api.node(name, {"gpu_t4": ["GPU-1", "GPU-2"]}) for name in "ab"]
    nodes[1]["Description"]["Resources"]["NanoCPUs"] *= 9
    tasks = [
        *(api.task(service, slot, name, {"gpu_t4": "GPU-1"}) for slot, name in enumerate("ab", 1)),
        api.task(service, 3),
    ]
    assert explain(machine, service, nodes, tasks)[1] == ["no-room", "max-replicas"]


def test_a_global_service_is_judged_on_each_node(machine):
    service = api.service("s", {"gpu_t4": 1}, replicas=None)
    nodes = [api.node("a", {"gpu_t4": "GPU-1"}), api.node("b", {}), api.node("c", {"gpu_t4": "GPU-2"})]
    refusal = "OCI runtime create failed: swarmhook: no luck; try this: unknown"
    tasks = [
        api.task(service, None, "a", state="failed", error="an old failure"),
        api.task(service, None, "a", {"gpu_t4": "GPU-1"}, created=1),
        api.task(service, None, "b", state="pending"),
        api.task(service, None, "c", state="failed", error=refusal),
    ]
    report, reasons = explain(machine, service, nodes, tasks)
    assert (reasons, report["advice"]) == (["running", "not-advertised", "refused"], ["For c: try this"])


@pytest.mark.parametrize(
    ("constraint", "is_met"),
    [
        ("node.labels.zone == EU", True),
        ("node.labels.zone!=eu", False),
        ("node.labels.absent!=x", True),
        ("client.labels.absent==true", False),
        ("Node.Hostname==a", True),
        ("node.ip==192.0.2.0/24", True),
        ("node.ip!=192.0.2.7", False),
        ("node.platform.arch==aarch64", False),
        ("node.colour!=red", False),
    ],
)
def test_constraints(constraint, is_met):
    (node,) = state.build([api.node("a", {}, labels={"zone": "eu"})], [], []).nodes
    assert (not constraints.violation(constraint, node)) == is_met


def test_an_obstacle_that_only_swarm_knows_is_passed_on(machine):
    service, error = api.service("s", {"gpu_t4": 1}), "no suitable node (host-mode port already in use on 1 node)"
    report, reasons = explain(
        machine, service, [api.node("a", {"gpu_t4": "GPU-1"})], [api.task(service, 1, error=error)]
    )
    assert (reasons, report["advice"]) == (["available"], [f"Swarm gives this reason: {error}"])
