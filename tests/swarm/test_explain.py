"""`explain` against a stand-in API."""

import json

import pytest

from swarmhook.base import events
from swarmhook.base.errors import Problem
from swarmhook.engine import client
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Event, Report, Supply

from ..support import api

FULL = "no suitable node (insufficient resources on 1 node)"
REJECTED = {"state": "rejected", "error": "assigned node no longer meets constraints"}
T4 = api.service("s", {"gpu_t4": 1})
HOLDER = api.service("holder", {"gpu_t4": 1})
ONE_T4 = [api.node("a", {"gpu_t4": "GPU-1"})]
HOLDING = api.task(HOLDER, 1, "a", {"gpu_t4": "GPU-1"})


def run(machine, arguments, **replies):
    with api.serve(machine.folder / "docker.sock", **replies) as server:
        return machine.cli(*arguments.split()), server.calls


def explain(machine, service, nodes, tasks, others=(), reports=None, age=0):
    replies = {"nodes": nodes, "services": [service, *others], "tasks": tasks}
    if reports:
        replies = api.with_relay(replies, reports, age)
    result, _ = run(machine, f"explain {service['Spec']['Name']} --json", **replies)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["ok"])
    return report, [verdict["reason"] for verdict in report["nodes"]]


def test_the_number_of_calls_does_not_grow_with_the_cluster(machine):
    (_, few), (result, many) = (run(machine, "explain s9", **api.large_cluster(size)) for size in (2, 200))
    assert few == many and len(many) <= 6
    assert "n199" in result.stdout and max(map(len, result.stdout.splitlines())) <= 80


def test_names_are_printed_as_text(machine):
    service, name = api.service("s", {"gpu_t4": 1}), "[bold]\x1b[2J\x9bx\n"
    replies = {"nodes": [api.node(name, {"gpu_\x07": "GPU-1"})], "services": [service], "tasks": [api.task(service, 1)]}
    printed = run(machine, "explain s", **replies)[0].stdout
    assert r"[bold]\x1b[2J\x9bx\n" in printed and printed.replace("\n", "").isprintable()


def test_a_silent_manager_times_out(machine, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.2)
    result, _ = run(machine, "explain s", tasks=None)
    assert result.exit_code == 1 and "did not answer within" in result.stderr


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
    assert (reasons, report["advice"]) == (["running", "not-advertised", "refused"], ["For c: no luck; try this"])


def test_an_obstacle_that_only_swarm_knows_is_passed_on(machine):
    error = "no suitable node (missing plugin on 1 node)"
    report, reasons = explain(machine, T4, ONE_T4, [api.task(T4, 1, error=error)])
    assert (reasons, report["advice"]) == (["available"], [f"Swarm gives this reason: {error}"])


@pytest.mark.parametrize(("offered", "is_advised"), [("GPU-1", True), (1, False)])
def test_a_free_uuid_that_swarm_has_lost_count_of(machine, offered, is_advised):
    report, reasons = explain(machine, T4, [api.node("a", {"gpu_t4": offered})], [api.task(T4, 1, error=FULL)])
    assert reasons == ["available"] and ("count again" in report["advice"][0]) == is_advised


def test_held(machine):
    report, reasons = explain(machine, T4, ONE_T4, [HOLDING, api.task(T4, 1, error=FULL)], [HOLDER])
    assert (reasons, report["nodes"][0]["message"]) == (["held"], "has 0 of 1 gpu_t4 free; held by holder.1")
    assert "waits its turn" in report["advice"][0] and report["advice"][1] == f"Swarm gives this reason: {FULL}"


@pytest.mark.parametrize(("availability", "message"), [("drain", "is drained"), ("pause", "is paused")])
def test_drained(machine, availability, message):
    nodes = [api.node("a", {"gpu_t4": "GPU-1"}, availability=availability)]
    report, reasons = explain(machine, T4, nodes, [api.task(T4, 1)])
    assert (reasons, report["nodes"][0]["message"]) == (["drained"], message)
    assert report["advice"] == ["Open a to tasks: 'docker node update --availability active a'"]


def test_a_busy_node_of_another_architecture(machine):
    platforms = [{"Architecture": "amd64", "OS": "linux"}, {"Architecture": "unknown", "OS": "unknown"}]
    service = api.service("s", {"gpu_t4": 1}, placement={"Platforms": platforms})
    nodes = [api.node(name, {"gpu_t4": "GPU-1"}) for name in "ab"]
    nodes[0]["Description"]["Platform"]["Architecture"] = "aarch64"
    report, reasons = explain(machine, service, nodes, [HOLDING, api.task(service, 1)], [HOLDER])
    assert reasons == ["platform", "available"] and "holder" not in " ".join(report["advice"])
    assert report["nodes"][0]["message"] == "is linux/arm64, and the image is only for linux/amd64"


@pytest.mark.parametrize(("mode", "reason"), [("host", "port"), ("ingress", "held")])
def test_a_busy_node_whose_host_port_is_taken(machine, mode, reason):
    service, holder = api.service("s", {"gpu_t4": 1}), api.service("holder", {"gpu_t4": 1})
    for each in (service, holder):
        each["Spec"]["EndpointSpec"] = {"Ports": [{"Protocol": "tcp", "PublishedPort": 80, "PublishMode": mode}]}
    assert explain(machine, service, ONE_T4, [HOLDING, api.task(service, 1)], [holder])[1] == [reason]


@pytest.mark.parametrize(
    ("service", "offered", "advice"),
    [
        (api.service("s", {"gpu_t4": 2}), ["GPU-1", "GPU-2"], "until 2 of gpu_t4 are free at once"),
        (api.service("s", {"gpu_t4": 1}, job=True), ["GPU-1"], "waits its turn"),
        (T4, ["GPU-1::0"], "waits its turn"),
    ],
)
def test_no_restart_is_advised_to_a_task_that_only_waits(machine, service, offered, advice):
    tasks = [api.task(HOLDER, 1, "a", {"gpu_t4": offered[0]}), api.task(service, 1)]
    (given,) = explain(machine, service, [api.node("a", {"gpu_t4": offered})], tasks, [HOLDER])[0]["advice"]
    assert advice in given and "--share" not in given


@pytest.mark.parametrize("old", ["NVIDIA-GPU", "accelerator"])
def test_a_service_left_on_an_old_kind(machine, old):
    service = api.service("s", {old: 1})
    (advice,) = explain(machine, service, ONE_T4, [api.task(service, 1)])[0]["advice"]
    assert advice.endswith(f"'docker service update --generic-resource-rm {old} --generic-resource-add gpu_t4=1 s'")


def test_a_container_that_never_started_gets_its_nodes_finding(machine):
    tasks = [api.task(T4, 1, "a", state="failed", error="starting container failed: error running hook #0")]
    findings = [
        Problem("is old", "", "warn", "engine"),
        Problem("the driver is not loaded", "load it", "fail", "driver"),
    ]
    with_report = explain(machine, T4, ONE_T4, tasks, reports={"a": Report(findings=findings)})[0]
    assert with_report["advice"] == ["On a, the driver is not loaded; load it"]
    assert "Run 'sudo swarmhook doctor' on a" in explain(machine, T4, ONE_T4, tasks)[0]["advice"][0]


@pytest.mark.parametrize(("container", "advice"), [("c" * 64, "needs CUDA 13"), ("d" * 64, "docker service logs")])
def test_a_crash_gets_the_warning_that_was_logged_for_it(machine, container, advice):
    tasks = [api.task(T4, 1, "a", state="failed", error="task: non-zero exit (1)")]
    report = Report(events=[Event("now", "warning", container, "the image needs CUDA 13")])
    assert advice in explain(machine, T4, ONE_T4, tasks, reports={"a": report})[0]["advice"][0]


def test_this_nodes_own_warnings_need_no_monitor(machine):
    events.record(str(machine.root), "warning", "c" * 64, "the image needs CUDA 13")
    tasks = [api.task(T4, 1, "a", state="failed", error="task: non-zero exit (1)")]
    info = api.info(Swarm={"ControlAvailable": True, "NodeID": "id-a"})
    assert "CUDA 13" in run(machine, "explain s", info=info, nodes=ONE_T4, services=[T4], tasks=tasks)[0].stdout


@pytest.mark.parametrize(
    ("models", "offers", "is_flagged"),
    [("l4,t4", {"gpu": 2}, True), ("l4", {"gpu": 2}, False), ("l4,t4", {"gpu": 1, "gpu_t4": 1}, False)],
)
def test_a_label_describes_a_node(machine, models, offers, is_flagged):
    placement = {"Constraints": ["engine.labels.swarmhook.gpu.model.l4==true"]}
    service, node = api.service("s", {"gpu": 1}, placement=placement), api.node("a", offers)
    node["Description"]["Engine"]["Labels"] = {"swarmhook.gpu.model.l4": "true", "swarmhook.gpu.models": models}
    report, _ = explain(machine, service, [node], [api.task(service, 1, "a", {"gpu": 1})])
    assert ("a label describes a node" in " ".join(report["advice"])) == is_flagged


@pytest.mark.parametrize(
    ("state", "age", "reason", "unknown"),
    [("failed", 0, "gpu-failed", []), ("cordoned", 0, "running", []), ("failed", 999, "running", ["a"])],
)
def test_a_service_whose_card_has_failed_is_not_fine(machine, state, age, reason, unknown):
    card = Card("GPU-1", state, "0", reason="Xid 79", holders=[Holder("c", task=HOLDING["ID"])])
    report, reasons = explain(machine, HOLDER, ONE_T4, [HOLDING], reports={"a": Report([card])}, age=age)
    assert (reasons, report["ok"], report["health_unknown"]) == ([reason], reason == "running", unknown)


def test_a_card_that_the_driver_no_longer_lists_is_named_by_uuid(machine):
    card = Card("GPU-1", "failed", holders=[Holder("c", task=HOLDING["ID"])])
    report, _ = explain(machine, HOLDER, ONE_T4, [HOLDING], reports={"a": Report([card])})
    assert "'sudo swarmhook cordon GPU-1 --evict'" in report["advice"][0]


@pytest.mark.parametrize(
    ("state", "holders", "advice"),
    [
        ("ready", [Holder("c", "notebook")], "'docker stop notebook'"),
        ("cordoned", [], "'sudo swarmhook uncordon 0'"),
        ("failed", [], "GPU 0 of a to recover"),
        ("ready", [], "'swarmhook sync'"),
    ],
)
def test_why_a_card_is_withheld(machine, state, holders, advice):
    placeholder = api.placeholder("a", "gpu_t4", 1)
    tasks = [api.task(placeholder, None, "a", {"gpu_t4": "GPU-1"}), api.task(T4, 1)]
    card = Card("GPU-1", state, "0", kinds=["gpu_t4"], holders=holders)
    report, reasons = explain(machine, T4, ONE_T4, tasks, [placeholder], {"a": Report([card])})
    assert reasons == ["withheld"] and advice in report["advice"][0]


@pytest.mark.parametrize(("replacement_is_on", "reason"), [(None, "withheld"), ("a", "failed")])
def test_a_task_that_was_killed_hides_a_cordon_only_while_it_has_another_card(machine, replacement_is_on, reason):
    placeholder = api.placeholder("a", "gpu_t4", 1)
    held = {"gpu_t4": 1} if replacement_is_on else {}
    tasks = [
        api.task(placeholder, None, "a", {"gpu_t4": 1}),
        api.task(T4, 1, "a", {"gpu_t4": 1}, state="failed", error="task: non-zero exit (137)"),
        api.task(T4, 1, replacement_is_on, held, state="ready" if held else "pending", created=1),
    ]
    nodes = [api.node("a", {"gpu_t4": 2 if held else 1})]
    report = Report([Card("GPU-1", "cordoned", "0", kinds=["gpu_t4"])])
    assert explain(machine, T4, nodes, tasks, [placeholder], {"a": report})[1] == [reason]


@pytest.mark.parametrize(
    ("wanted", "reason", "advice"),
    [(8, "no-single-card", "at most 6"), (16, "no-single-card", "add gpu_1gb=15"), (6, "available", "Nothing")],
)
def test_a_request_that_fits_no_single_card(machine, wanted, reason, advice):
    service = api.service("s", {"gpu_1gb": wanted})
    cards = [
        Card(index, "ready", index, kinds=["gpu_1gb"], slots=15, slot_mib=1024, free_slots=free)
        for index, free in (("0", 5), ("1", 6))
    ]
    nodes = [api.node("a", {"gpu_1gb": 30})]
    report, reasons = explain(machine, service, nodes, [api.task(service, 1)], reports={"a": Report(cards)})
    assert reasons == [reason] and advice in report["advice"][0]
    assert ("5 GB on GPU 0 and 6 GB on GPU 1 free" in report["nodes"][0]["message"]) == (reason != "available")


@pytest.mark.parametrize(("state", "advice"), [("cordoned", "uncordon 1'"), ("failed", "GPU 1 of a to recover")])
def test_a_request_that_fits_only_a_card_that_is_out_of_service(machine, state, advice):
    service, placeholder = api.service("s", {"gpu_1gb": 20}), api.placeholder("a", "gpu_1gb", 22)
    cards = [
        Card("GPU-0", "ready", "0", kinds=["gpu_1gb"], slots=15, slot_mib=1024),
        Card("GPU-1", state, "1", kinds=["gpu_1gb"], slots=22, slot_mib=1024),
    ]
    tasks = [api.task(placeholder, None, "a", {"gpu_1gb": 22}), api.task(service, 1)]
    nodes = [api.node("a", {"gpu_1gb": 37})]
    report, reasons = explain(machine, service, nodes, tasks, [placeholder], {"a": Report(cards)})
    assert reasons == ["withheld"] and advice in report["advice"][0]
    assert "asks for 20 GB, which fits on no card in service: GPU 1" in report["nodes"][0]["message"]


def rejected_task():
    return {**api.task(T4, 1, "a", {"gpu_t4": "GPU-1"}, created=1, **REJECTED), "UpdatedAt": "2026-01-01T00:00:09Z"}


def test_a_double_booking_is_recognised_even_when_the_task_runs_again(machine):
    nodes = [api.node("a", {"gpu_t4": ["GPU-1", "GPU-2"]})]
    tasks = [HOLDING, rejected_task(), api.task(T4, 1, "a", {"gpu_t4": "GPU-2"}, created=10)]
    report, reasons = explain(machine, T4, nodes, tasks, [HOLDER])
    assert (reasons, report["ok"]) == (["running"], True)
    assert [(each["reason"], "holder.1" in each["message"]) for each in report["rejections"]] == [
        ("double-booked", True)
    ]


def test_a_task_that_ended_before_the_rejection_is_not_named_after_a_manager_restart(machine):
    earlier = api.task(HOLDER, 1, "a", {"gpu_t4": "GPU-1"}, state="shutdown")
    earlier["UpdatedAt"] = "2026-01-02T00:00:00.000000000Z"
    nodes = [api.node("a", {"gpu_t4": "GPU-1"}, manager="29.6.0")]
    report, reasons = explain(machine, T4, nodes, [earlier, rejected_task()], [HOLDER])
    assert reasons == ["double-booked"] and "for another task, most likely" in report["nodes"][0]["message"]


def test_a_finished_job_is_recognised(machine):
    job = api.service("batch", {"gpu_t4": 1}, job=True)
    tasks = [api.task(job, 1, "a", {"gpu_t4": "GPU-1"}, state="complete"), rejected_task()]
    report, reasons = explain(machine, T4, [api.node("a", {"gpu_t4": "GPU-1"}, manager="26.1.5")], tasks, [job])
    assert reasons == ["finished-job"] and "'docker service rm batch'" in report["advice"][0]


def test_a_finished_task_that_was_itself_rejected(machine):
    job = api.service("batch", {"gpu_t4": 1}, job=True)
    finished = api.task(job, 1, "a", {"gpu_t4": "GPU-1"}, created=1, **REJECTED)
    finished["Status"]["ContainerStatus"]["PID"] = 0
    nodes = [api.node("a", {"gpu_t4": "GPU-1"}, manager="26.1.5")]
    report, reasons = explain(machine, job, nodes, [HOLDING, finished], [HOLDER])
    assert reasons == ["finished-job"] and "is now run again" in report["nodes"][0]["message"]


def test_a_rejection_for_a_card_that_has_gone_is_not_blamed_on_swarm(machine):
    report, reasons = explain(machine, T4, [api.node("a", {"gpu_t4": "GPU-2"})], [rejected_task()])
    assert (reasons, report["rejections"]) == (["failed"], [])


def doctor_all(machine, reports, **replies):
    result, _ = run(machine, "doctor --all --json", **api.with_relay(replies, reports))
    return [each for each in json.loads(result.stdout)["checks"] if each["check"] == "engine"]


def test_a_total_that_has_sunk_is_named_and_no_finished_job_is_blamed(machine):
    nodes, reports = (
        [api.node("a", {"gpu_t4": 0}, manager="26.1.5")],
        {"a": Report(supplies=[Supply("gpu_t4", 1, count=1)])},
    )
    tasks = [api.task(T4, 1, "a", {"gpu_t4": 1}, **REJECTED), api.task(T4, 1, error=FULL, created=1)]
    report, reasons = explain(machine, T4, nodes, tasks, reports=reports)
    assert (reasons, report["rejections"]) == (["miscounted"], [])
    (finding,) = doctor_all(machine, reports, nodes=nodes)
    assert (finding["status"], finding["nodes"]) == ("fail", ["a"])
    assert "it counts 0 of gpu_t4 where the node has 1" in finding["message"]
    assert "'sudo systemctl restart docker'" in finding["fix"]


@pytest.mark.parametrize(("changed", "reason"), [("00:00:09", "forgotten"), ("00:00:01", "available")])
def test_a_task_that_waited_when_its_service_changed_is_forgotten(machine, changed, reason):
    service = {
        **api.service("s", {"gpu_t4": 1}, replicas=2),
        "PreviousSpec": {"Name": "s"},
        "UpdatedAt": f"2026-01-01T{changed}Z",
    }
    nodes = [api.node("a", {"gpu_t4": 2})]
    tasks = [api.task(service, 1, "a", {"gpu_t4": 1}), api.task(service, 2, error=FULL, created=5)]
    report, reasons = explain(machine, service, nodes, tasks)
    assert reasons == [reason]
    command = "'docker service scale s=1 && docker service scale -d s=2'"
    findings = doctor_all(machine, {"a": Report()}, nodes=nodes, services=[service], tasks=tasks)
    assert (command in report["advice"][0], any(command in each["fix"] for each in findings)) == (
        reason == "forgotten",
    ) * 2


def test_a_placeholder_that_cannot_follow_is_blamed_on_the_stale_monitor(machine):
    placeholder = api.placeholder("a", "gpu_t4", 1)
    tasks = [api.task(placeholder, None, "a", {"gpu_t4": 1}), api.task(T4, 1, error=FULL)]
    nodes = [api.node("a", {"gpu_t4": 1})]
    report, reasons = explain(machine, T4, nodes, tasks, [placeholder], {"a": Report()}, age=600)
    assert reasons == ["withheld"]
    assert "its last report is 10m old" in report["nodes"][0]["message"]
    assert "systemctl status swarmhook-monitor" in report["advice"][0]


def run_once(name="s"):
    service = api.service(name, {"gpu_t4": 1})
    service["Spec"]["TaskTemplate"]["RestartPolicy"] = {"Condition": "none"}
    return service


@pytest.mark.parametrize("service", [run_once(), api.service("s", {"gpu_t4": 1}, job=True)])
def test_a_job_that_has_completed_needs_nothing(machine, service):
    tasks = [api.task(service, 1, "a", state="complete"), HOLDING]
    result, _ = run(machine, "explain s", nodes=ONE_T4, services=[service, HOLDER], tasks=tasks)
    assert result.exit_code == 0 and "Nothing: it has finished." in result.stdout


@pytest.mark.parametrize(
    ("availability", "ending", "words"),
    [
        ("drain", {"state": "shutdown"}, "was stopped when a was drained"),
        ("active", {"state": "failed", "error": "No such container: s.1.abc"}, "was lost when Docker stopped on a"),
    ],
)
def test_a_job_that_the_cluster_ended_is_told_what_did(machine, availability, ending, words):
    nodes = [api.node("a", {"gpu_t4": 1}, availability=availability)]
    report, _ = explain(machine, run_once(), nodes, [api.task(run_once(), 1, "a", **ending)])
    assert words in report["nodes"][0]["message"]
    (advice,) = report["advice"]
    assert advice.startswith("Swarm does not restart it")


def test_only_kinds_on_nodes_that_meet_the_constraints_are_advised(machine):
    service = api.service("s", {"gpu": 1}, placement={"Constraints": ["node.labels.large==true"]})
    nodes = [api.node("a", {"gpu_t4": 4}), api.node("b", {"gpu_a100_80gb": 1}, labels={"large": "true"})]
    advice = " ".join(explain(machine, service, nodes, [api.task(service, 1)])[0]["advice"])
    assert "gpu_a100_80gb=1" in advice and "gpu_t4" not in advice


def test_a_task_that_waits_its_turn_is_told_for_whom_and_is_advised_no_restart(machine):
    report, _ = explain(machine, T4, ONE_T4, [HOLDING, api.task(T4, 1)], [HOLDER])
    assert report["advice"] == ["It waits its turn, and starts by itself when a task of holder ends."]


def test_a_selection_that_hides_the_gpu_is_named(machine):
    service = api.service("s", {"gpu_t4": 1})
    service["Spec"]["TaskTemplate"]["ContainerSpec"]["Env"] = ["CUDA_VISIBLE_DEVICES=all"]
    report, _ = explain(machine, service, ONE_T4, [api.task(service, 1, "a", {"gpu_t4": "GPU-1"})])
    assert report["advice"][0].startswith("CUDA_VISIBLE_DEVICES is 'all', so CUDA sees no GPU")


@pytest.mark.parametrize(
    "error",
    [
        "No such image: modle:latest",
        "pull access denied for modle, repository does not exist or may require 'docker login'",
        'failed to resolve reference "docker.io/library/modle:latest": not found',
        "manifest for modle:latest not found: manifest unknown",
    ],
)
@pytest.mark.parametrize("state", ["rejected", "preparing"])
def test_a_missing_image_is_recognised_in_any_dockers_words(machine, error, state):
    report, _ = explain(machine, T4, ONE_T4, [api.task(T4, 1, "a", state=state, error=error)])
    assert report["advice"][0].startswith("Check the name of its image")
