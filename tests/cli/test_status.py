"""`status` against a stand-in API and the stand-in NVML."""

import json
import time

import pytest

from swarmhook.base import paths
from swarmhook.engine import client
from swarmhook.node import idle
from swarmhook.node.cards import Card, Holder, User
from swarmhook.node.reports import Report
from swarmhook.runtime.leases import LeaseBook

from ..support import api
from ..support.machine import Machine

HOUR = 3600


def status(machine, arguments="", **replies):
    with api.serve(machine.folder / "docker.sock", **replies):
        return machine.cli("status", *arguments.split())


def status_all(machine, reports, arguments="", age=0):
    machine.env["COLUMNS"] = "100"
    nodes = [api.node("manager", {}, manager="29.7.2"), *(api.node(name, {"gpu_t4": 2}) for name in reports)]
    return status(machine, f"--all {arguments}", **api.with_relay({"nodes": nodes}, reports, age)).stdout


def card(index, state="ready", **more):
    usual = {"kinds": ["gpu_t4"], "memory_mib": 15360, "slots": 1, "health_known": True}
    return Card(f"GPU-{index}", state, str(index), **{**usual, **more})


def ago(seconds):
    return int(time.time()) - seconds


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_number_of_calls_does_not_grow_with_the_cluster(machine):
    calls = []
    for size in (2, 300):
        with api.serve(machine.folder / "docker.sock", **api.large_cluster(size)) as server:
            printed = machine.cli("status").stdout
        calls.append(server.calls)
    assert calls[0] == calls[1]
    assert "n299" in printed and max(map(len, printed.splitlines())) <= 80


def test_the_cluster_counts_names_numbers_and_closed_nodes(machine):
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
    cluster = json.loads(status(machine, "--json", nodes=nodes, services=[one, two], tasks=tasks).stdout)["cluster"]
    assert cluster["kinds"] == [
        {"kind": "gpu", "total": 3, "used": 2, "free": 1},
        {"kind": "gpu_t4", "total": 2, "used": 1, "free": 0},
        {"kind": "whole", "total": 1, "used": 1, "free": 0},
    ]
    assert cluster["double_booked"] == [{"node": "b", "gpu": "GPU-1::0", "tasks": ["two.1", "two.2"]}]


def test_a_danger_is_named_only_while_it_exists(machine):
    service = api.service("train", {"gpu_t4": 1}, replicas=2)

    def booked(second_gpu, arguments=""):
        tasks = [api.task(service, slot, "a", {"gpu_t4": gpu}) for slot, gpu in ((1, "GPU-1"), (2, second_gpu))]
        nodes = [api.node("a", {"gpu_t4": ["GPU-1", "GPU-2"]}, manager="26.1.5")]
        return status(machine, arguments, nodes=nodes, services=[service], tasks=tasks).stdout

    assert "Dangers" not in booked("GPU-2")
    assert "'docker node update --availability pause a'" in booked("GPU-1").partition("Dangers")[2]
    assert [danger["cause"] for danger in json.loads(booked("GPU-1", "--json"))["cluster"]["dangers"]] == [
        "double-booking"
    ]


def test_names_are_printed_as_text(machine):
    name = "[bold]\x1b[2J\x9bx\n"
    report = Report([card(0, "cordoned", reason=name, holders=[Holder("c", name)], users=[User(name, command=name)])])
    for printed in (status_all(machine, {name: report}), status(machine, nodes=[api.node(name, {"gpu": 1})]).stdout):
        assert r"[bold]\x1b[2J\x9bx\n" in printed and printed.replace("\n", "").isprintable()


def test_a_silent_manager_times_out(machine, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.2)
    result = status(machine, tasks=None)
    assert result.exit_code == 1 and "did not answer within" in result.stderr


def test_a_manager_with_no_gpu_has_no_problem(machine):
    assert json.loads(status(machine, "--json").stdout)["node"] == {"gpus": [], "events": [], "problems": []}
    assert "driver" not in status(machine).stdout


def test_this_node_is_shown_without_docker(node):
    holder = node.create("DOCKER_RESOURCE_GPU_L4=1")
    node.configure("--exclude", "0")
    node.set_facts("1 unsupported utilisation", "1 unsupported recovery", "2 busy 87")
    result = node.cli("status")
    assert result.exit_code == 1 and "Docker is not running" in result.stderr
    lines = words(result.stdout)
    assert lines[2:4] == ["0 - Tesla T4 excluded 0% 0.0/15 GiB -", "1 gpu_t4 Tesla T4 ready ? 0.0/15 GiB 0/1"]
    assert lines[4].startswith(f"2 gpu_l4 L4 ready 87% 0.0/22 GiB 1/1 {holder.bundle.name} (")


def test_an_unreadable_card_keeps_its_row_and_is_a_problem(node):
    node.set_facts("1 lost")
    report = json.loads(status(node, "--json").stdout)["node"]
    lost = report["gpus"][1]
    assert (lost["index"], lost["uuid"], lost["state"]) == ("1", node.cards[1].uuid, "failed")
    assert "lost" in lost["reason"] and (lost["utilisation"], lost["memory_used_mib"], lost["processes"]) == (None,) * 3
    (problem,) = report["problems"]
    assert "GPU 1" in problem and "--gpu-reset" in problem and "restart" not in problem


def test_a_share_by_size_and_a_task_that_exceeds_it(node):
    node.configure("--share", "6GB")
    container = "a" * 64
    bundle = node.bundle("DOCKER_RESOURCE_GPU_L4=2").rename(node.folder / container)
    assert node.create_from(bundle).status == 0
    node.write("/proc/7/status", "Name:\tvllm\nUid:\t0\n")
    node.write("/proc/7/cgroup", f"0::/docker/{container}\n")
    node.set_facts("2 process 7 13000")
    node.env["COLUMNS"] = "120"
    row = words(status(node).stdout)[4]
    assert " 12/18 GB aaaaaaaaaaaa (" in row and row.endswith("12.7 of 12 GB, over its share)")
    gpu = json.loads(status(node, "--json").stdout)["node"]["gpus"][2]
    assert [(holder["memory_mib"], holder["memory_used_mib"]) for holder in gpu["holders"]] == [(12288, 13000)] * 2
    assert [(each["pid"], each["container"], each["command"]) for each in gpu["processes"]] == [(7, container, "vllm")]


def test_every_card_of_the_cluster_has_a_row(machine):
    train = Holder("c", "ml_train.1.t", "ml_train", "ml", "t", since=ago(3 * HOUR), memory_used_mib=9216)
    watcher = User("monitoring", "d", "dcgm")
    cards = [
        card(0, utilisation=87, memory_used_mib=9500, holders=[train], users=[watcher]),
        card(
            1,
            "failed",
            reason="Xid 79",
            since=ago(150),
            users=[watcher, User("process", pid=7, user="ann", command="x")],
        ),
    ]
    lines = words(status_all(machine, {"a": Report(cards), "b": api.NO_REPORT, "c": api.NO_REPORT}))
    assert lines[:7] == [
        "NODE GPU KIND STATE UTIL MEMORY HELD USED BY",
        "a 0 gpu_t4 ready 87% 9.3/15 GiB 1/1 ml_train.1 (stack ml, 3h, 9.0 GiB)",
        "a 1 gpu_t4 failed ? ?/15 GiB 0/1 failed 2m ago: Xid 79",
        "x (ann, pid 7, ? MiB)",
        "a all dcgm (monitoring)",
        "b ? gpu_t4 no monitor ? ? 0/2",
        "c ? gpu_t4 no monitor ? ? 0/2",
    ]
    assert "a: GPU 1 has failed: Xid 79" in lines and "b and c: it runs no monitor" in lines


def test_a_stale_card_is_not_called_ready(machine):
    reports = {"a": Report([card(0)]), "b": b"not JSON"}
    assert words(status_all(machine, reports, age=600))[1:3] == [
        "a 0 gpu_t4 stale ? ?/15 GiB 0/1",
        "b ? gpu_t4 broken ? ? 0/2",
    ]
    nodes = json.loads(status_all(machine, reports, "--json", age=600))["nodes"]
    assert [(node["node"], node["condition"], len(node["gpus"])) for node in nodes] == [
        ("a", "stale", 1),
        ("b", "broken", 0),
    ]


def test_long_names_fit_100_columns(machine):
    holder = Holder("c", "research_language-model-inference.12", stack="research", since=ago(HOUR), memory_mib=6144)
    cards = [card(0, "cordoned", kinds=["gpu_a100_80gb_3g_40gb"], reason="long " * 50, holders=[holder] * 3)]
    printed = status_all(machine, {"gpu-worker-017.example.org": Report(cards)})
    assert max(map(len, printed.splitlines())) <= 100 and printed.count(holder.name) == 3


def test_idle_reservations_across_the_cluster(machine):
    def holder(name, held, idle_seconds):
        return Holder(name, name, since=ago(held), idle_seconds=idle_seconds)

    pair = holder("pair", 9 * HOUR, 3 * HOUR)
    others = [holder("busy", 9 * HOUR, 0), holder("young", 60, None), holder("unwatched", 9 * HOUR, None)]
    reports = {"a": Report([card(0, holders=[pair]), card(1, holders=[pair, *others])]), "b": api.NO_REPORT}
    found = json.loads(status_all(machine, reports, "--idle 2h --json"))
    assert [[each["name"] for each in found[key]] for key in ("idle", "unknown")] == [["pair"], ["unwatched"]]
    assert [each["node"] for each in found["unheard"]] == ["b"]
    assert words(status_all(machine, reports, "--idle 2h"))[1] == "a 0,1 gpu_t4 3h 9h pair"


@pytest.mark.parametrize(("wanted", "verdict"), [("1h", "idle"), ("3h", "unknown")])
def test_idleness_from_before_the_monitor_watched_is_unknown(node, wanted, verdict):
    node.create("DOCKER_RESOURCE_GPU_L4=1")
    (path,) = node.path(paths.LEASES).iterdir()
    path.write_text(json.dumps({**json.loads(path.read_text()), "since": ago(9 * HOUR)}))
    root = str(node.root)
    idle.note_sample(root, LeaseBook(root).live(), {node.cards[2].uuid: 0})
    record = json.loads(node.read(idle.STORED.path))
    for streak in record["streaks"].values():
        streak["began"] -= 2 * HOUR
    node.write(idle.STORED.path, json.dumps(record))
    found = json.loads(status(node, f"--idle {wanted} --json").stdout)
    assert [key for key in found if found[key]] == [verdict]


def test_a_bad_duration_is_refused(machine):
    result = machine.cli("status", "--idle", "soon")
    assert result.exit_code == 2 and "'soon' is not a duration" in result.stderr


def test_idleness_from_before_another_nodes_monitor_watched_is_unknown(machine):
    holder = Holder("c", "notebook", since=ago(9 * HOUR), idle_seconds=2 * HOUR, idle_at_least=True)
    reports = {"a": Report([card(0, holders=[holder])])}
    found = json.loads(status_all(machine, reports, "--idle 3h --json"))
    assert [each["name"] for each in found["unknown"]] == ["notebook"]
    assert words(status_all(machine, reports, "--idle 1h"))[1] == "a 0 gpu_t4 2h or more 9h notebook"


def test_cards_with_no_index_are_named_by_uuid(machine):
    cards = [Card("GPU-a", "ready"), Card("GPU-b", "ready")]
    assert "health unknown for GPUs GPU-a and GPU-b" in status_all(machine, {"a": Report(cards)})


def test_an_absurd_report_does_not_stretch_the_rows_of_other_nodes(machine):
    absurd = Card("GPU-a", "s" * 2000, "i" * 2000, kinds=["k" * 2000] * 50)
    printed = status_all(machine, {"a": Report([absurd]), "b": Report([card(0)])})
    assert max(len(line) for line in printed.splitlines() if line.startswith("b ")) < 200


def test_idle_on_a_manager_with_no_gpu_is_about_the_cluster(tmp_path):
    holder = Holder("c" * 64, "train", since=ago(3 * HOUR), idle_seconds=2 * HOUR)
    replies = api.with_relay({"nodes": [api.node("b", {"gpu_t4": 1})]}, {"b": Report([card(0, holders=[holder])])})
    assert "b 0 gpu_t4 2h 3h train" in words(status(Machine(tmp_path), "--idle 1m", **replies).stdout)


def test_idle_without_a_monitor_says_that_it_cannot_know(node):
    node.create("DOCKER_RESOURCE_GPU_T4=1")
    assert status(node, "--idle 1m").stdout.startswith("No monitor runs on this node, so idle times are unknown")


def test_a_drained_node_keeps_its_row(machine):
    nodes = [api.node("b", {"gpu_t4": 2}, availability="drain")]
    assert "b ? gpu_t4 drained ? ? 0/2" in words(
        status(machine, "--all", **api.with_relay({"nodes": nodes}, {})).stdout
    )
