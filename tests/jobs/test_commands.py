"""The job commands, and one pass of the leader, against a stand-in API."""

import json
import time

import pytest

from swarmhook.jobs import queue
from swarmhook.node.reports import Ending
from swarmhook.swarm import relay, services, state
from swarmhook.swarm.images import Image

from ..support import api
from .cluster import Cluster, cards


@pytest.fixture
def cluster():
    return Cluster(a=cards("t4", 2), b=cards("l4", 1))


@pytest.fixture
def run(machine, cluster, monkeypatch):
    def create(_api, spec, _login=None):
        cluster.services[spec["Name"]] = {"ID": spec["Name"], "Spec": spec}
        return True

    def run(*arguments, has_monitor=True, last_node="ready", **more_replies):
        nodes = cluster.raw_nodes
        nodes[0]["ManagerStatus"] = {"Leader": True}
        nodes[-1]["Status"]["State"] = last_node
        replies = {"nodes": nodes, "services": list(cluster.services.values()), "tasks": cluster.tasks}
        replies |= {f"services/{name}": raw for name, raw in cluster.services.items()}
        replies |= {"distribution/cuda/json": {"Descriptor": {"digest": "sha256:abc"}}, **more_replies}
        reports = {name.removeprefix("id-"): report for name, report in cluster.reports.items()}
        with api.serve(machine.folder / "docker.sock", **api.with_relay(replies, reports if has_monitor else {})):
            return machine.cli(*arguments)

    monkeypatch.setattr(services, "create", create)
    machine.env.update(LOGNAME="ann", FROM_THE_SHELL="x", DOCKER_CONFIG=str(machine.folder), COLUMNS="120")
    return run


def test_the_options_of_docker_run_reach_the_container_as_text(run, cluster, machine):
    (machine.folder / "env").write_bytes(b"\xef\xbb\xbf# a comment\r\nA=1\r\n\r\n  B=two words\r\nUNSET\r\n")
    flags = "job run -d --name j -e A={{.Node.ID}} -e FROM_THE_SHELL -v /data:/data:ro -v cache:/c -w /data -m 2g"

    result = run(*flags.split(), "--env-file", machine.folder / "env", "cuda", "python", "-e", "--gpus", "9")

    assert (result.stdout, result.stderr) == ("j\n", "")
    container = cluster.services["j"]["Spec"]["TaskTemplate"]["ContainerSpec"]
    assert container["Env"] == ['A={{"{{"}}.Node.ID}}', "B=two words", "FROM_THE_SHELL=x"]
    assert (container["Image"], container["Args"]) == ("cuda@sha256:abc", ("python", "-e", "--gpus", "9"))
    assert [mount["Type"] for mount in container["Mounts"]] == ["bind", "volume", "tmpfs"]
    assert container["Labels"]["swarmhook.owner"] == "ann"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpus 3", "no node could ever give it 3 GPUs; one task can have at most 1 gpu_l4 (24,576 MiB) and 2 gpu_t4"),
        ("--gpu-memory 40GB", "no node could ever give it 1 GPU of 40 GB"),
        ("--kind gpu_t44", "no node has the kind 'gpu_t44'; did you mean gpu_t4?"),
        ("--nodes 2", "only 1 node could give it 1 GPU"),
        ("--memory 1t", "with the memory that it asks for"),
        ("--constraint node.role==manager", "with its constraints"),
        ("--gpu-memory 24", "'24' is not a size"),
        ("--time soon", "'soon' is not a duration"),
        ("-v ./data:/data", "a full path on the node"),
        ("-e DOCKER_RESOURCE_GPU=1", "ask for GPUs with --gpus"),
        ("--name swarmhook-relay", "use up to 63 letters"),
        ("--priority low --no-requeue", "cannot have --no-requeue"),
    ],
)
def test_a_job_that_cannot_work_is_refused_at_once(run, cluster, flags, words):
    result = run("job", "run", "-d", *flags.split(), "cuda")
    assert result.exit_code and words in result.stderr and not cluster.services


def test_with_no_monitor_it_says_so(run):
    result = run("job", "run", "-d", "cuda", has_monitor=False)
    assert result.exit_code == 0 and "no monitor reports from the leading manager, a" in result.stderr


def test_ls_status_explain_and_the_metrics_know_who_waits(run, cluster):
    cluster.submit("first", 2)
    cluster.start()
    cluster.submit("second", 2, owner="\x1b[2J")

    first, second = json.loads(run("job", "ls", "--json").stdout)["jobs"]
    assert (first["state"], first["kind"], first["nodes"]) == ("starting", "gpu_t4", ["a"])
    assert (second["place"], second["reason"]) == (1, "the cards that it needs are in use")
    assert "\x1b" not in run("job", "ls").stdout
    assert "Jobs: 1 running, 1 waiting" in run("status").stdout
    assert "It is number 1 in the queue: the cards that it needs are in use" in run("explain", "second").stdout
    assert 'swarmhook_jobs{state="waiting"} 1' in run("metrics").stdout
    assert "first run 'swarmhook job cancel first'" in run("job", "rm", "first").stderr


def test_ls_and_logs_say_that_a_job_s_node_is_away(run, cluster):
    cluster.submit("j", kinds=("gpu_l4",))
    cluster.start()
    complaint = b"Error grabbing logs: rpc error: warning: incomplete log stream: node id-b is not available\n"
    log = {f"tasks/{cluster.tasks[0]['ID']}/logs": api.Log(b"", complaint=complaint)}

    assert "on b; swarm has lost touch with b" in run("job", "ls", last_node="down").stdout
    assert "lost touch" not in run("job", "ls").stdout
    result = run("job", "logs", "j", **log)
    assert result.exit_code == 1 and "the node that keeps it is away; try again" in result.stderr


def test_a_job_that_cannot_be_read_stops_no_other(run, cluster):
    for name in ("newer", "sound"):
        cluster.submit(name)
    cluster.services["newer"]["Spec"]["Labels"]["swarmhook.job"] = '{"format": 2}'
    assert list(cluster.start()) == ["sound"]
    assert "the job newer has format 2" in run("job", "ls").stderr


@pytest.fixture
def attend(cluster, monkeypatch):
    """One pass of the leader. Returns the job's record."""

    def update(_api, service, spec):
        cluster.services[service.name]["Spec"] = spec
        return True

    def attend(*endings):
        reports = cluster.reports
        reports["id-a"].endings = list(endings)
        cluster.services["j"].setdefault("UpdatedAt", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        queue.attend(None, state.build(cluster.raw_nodes, list(cluster.services.values()), cluster.tasks), reports)
        return cluster.jobs["j"].record if "j" in cluster.services else None

    monkeypatch.setattr(services, "update", update)
    monkeypatch.setattr(queue, "find", lambda _api, name: cluster.jobs[name])
    monkeypatch.setattr(services, "remove", lambda _api, name: cluster.services.pop(name))
    cluster.submit("j", kinds=("gpu_t4",))
    cluster.start()
    return attend


def finish(cluster, state, error="", status=0):
    task = cluster.tasks[-1]
    task["Status"].update(State=state, Err=error, ContainerStatus={"ContainerID": "c", "ExitCode": status})
    task.update(DesiredState="shutdown", UpdatedAt=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
    return task["ID"]


@pytest.mark.parametrize(
    ("ending", "verdict", "expected"),
    [
        (("complete",), {}, ("done", 0)),
        (("complete",), {"fault": "GPU 0 failed"}, ("done", 0)),
        (("complete",), {"was_evicted": True}, ("waiting", None)),
        (("failed", "task: non-zero exit (3)", 3), {}, ("failed", 3)),
        (("failed", "task: non-zero exit (3)", 3), {"fault": "GPU 0 failed"}, ("waiting", None)),
        (("failed", "task: non-zero exit (3)", 3), None, ("starting", None)),
        (("failed", "create failed: swarmhook: no card is free; wait"), None, ("waiting", None)),
        (("rejected", "assigned node no longer meets constraints"), None, ("waiting", None)),
        (("shutdown",), None, ("waiting", None)),
        (("failed", "exec: executable file not found"), {}, ("failed", 125)),
    ],
)
def test_only_what_the_cluster_ended_goes_back(cluster, attend, ending, verdict, expected):
    task = finish(cluster, *ending)
    record = attend() if verdict is None else attend(Ending(task, **verdict))
    assert (record.state, record.status) == expected


@pytest.mark.parametrize(("seconds_after_the_relay", "expected"), [(0, "waiting"), (5, "done"), (50, "done")])
def test_only_a_job_that_ended_with_docker_is_run_again(cluster, attend, seconds_after_the_relay, expected):
    task = finish(cluster, "complete")
    ended = cluster.tasks[-1]
    ended["Status"]["Timestamp"] = f"2026-01-01T00:00:{seconds_after_the_relay:02}Z"
    cluster.services[relay.NAME] = api.own_service(relay.specification(Image("busybox", "busybox"), []))
    failed = api.task(cluster.services[relay.NAME], None, "a", state="failed", error="task: non-zero exit (143)")
    failed["UpdatedAt"] = ended["UpdatedAt"]  # as a restart of the manager leaves every task
    cluster.tasks.append(failed)

    assert attend(Ending(task)).state == expected


def test_a_job_whose_image_is_missing_says_what_to_do(cluster, attend):
    record = attend(Ending(finish(cluster, "rejected", "No such image: cuda")))
    assert record.status == 125 and "run 'docker login' first" in record.note


def test_a_node_that_is_briefly_away_may_still_report_that_the_job_finished(cluster, attend):
    task = finish(cluster, "running")
    assert attend().state == "starting"

    finish(cluster, "complete")
    assert attend(Ending(task)).state == "done"


def test_a_job_on_a_node_that_stays_away_goes_back(cluster, attend):
    finish(cluster, "running")
    cluster.tasks[-1]["UpdatedAt"] = "2020-01-01T00:00:00Z"
    assert attend().note == "a was lost"


def test_a_job_that_swarm_did_not_place_goes_back_unless_it_has_just_started(cluster, attend, monkeypatch):
    started = cluster.jobs["j"]
    cluster.tasks = [{**cluster.tasks[0], "NodeID": "", "Status": {"State": "pending", "Err": "no suitable node"}}]

    with monkeypatch.context() as patch:
        patch.setattr(queue, "find", lambda _api, _name: started)
        assert attend().state == "starting"

    record = attend()
    assert (record.note, record.losses) == ("swarm did not place it: no suitable node", 0)


def test_a_job_goes_back_three_times(cluster, attend):
    states = []
    for _ in range(4):
        finish(cluster, "shutdown")
        states.append(attend().state)
        if states[-1] == "waiting":
            cluster.end("j")
            cluster.start()
    assert states == ["waiting", "waiting", "waiting", "failed"]


def test_a_job_is_removed_two_weeks_after_its_end(cluster, attend):
    assert attend(Ending(finish(cluster, "complete"))).state == "done"
    assert attend().state == "done"
    cluster.services["j"]["UpdatedAt"] = "2020-01-01T00:00:00Z"
    assert attend() is None
