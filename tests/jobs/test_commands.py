"""The job commands, and one pass of the leader, against a stand-in API."""

import json

import pytest

from .cluster import cards


def test_the_options_of_docker_run_reach_the_container_as_text(run, cluster, machine):
    (machine.folder / "env").write_bytes(b"\xef\xbb\xbf# a comment\r\nA=1\r\n\r\n  B=two words\r\nUNSET\r\n")
    flags = "job run -d --name j -e A={{.Node.ID}} -e FROM_THE_SHELL -v /data:/data:ro -v cache:/c -w /data -m 2g"

    result = run(*flags.split(), "--env-file", machine.folder / "env", "cuda", "python", "-e", "--gpus", "9")

    assert (result.stdout, result.stderr) == ("j\n", "")
    container = cluster.services["j"]["Spec"]["TaskTemplate"]["ContainerSpec"]
    assert container["Env"] == ["PYTHONUNBUFFERED=1", 'A={{"{{"}}.Node.ID}}', "B=two words", "FROM_THE_SHELL=x"]
    assert (container["Image"], container["Args"]) == ("cuda@sha256:abc", ("python", "-e", "--gpus", "9"))
    assert [mount["Type"] for mount in container["Mounts"]] == ["bind", "volume", "tmpfs"]
    assert container["Labels"]["swarmhook.owner"] == "ann"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpus 3", "no node could ever give it 3 GPUs; one task can have at most 1 gpu_l4 (24,576 MiB) and 2 gpu_t4"),
        ("--gpu-memory 40GB", "no node could ever give it 1 GPU of 40 GB"),
        ("--kind gpu_t44", "no node has the kind 'gpu_t44'; did you mean gpu_t4?"),
        ("--nodes 2", "ranks need as many cards of one kind, and the nodes have gpu_l4 and gpu_t4; to pool"),
        ("--memory 1t", "with the memory that it asks for"),
        ("--constraint node.role==manager", "with its constraints"),
        ("--gpu-memory 24", "'24' is not a size"),
        ("--time soon", "'soon' is not a duration"),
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
    assert (second["place"], second["reason"]) == (1, "the cards that it needs are in use by first")
    assert "\x1b" not in run("job", "ls").stdout
    assert "Jobs: 1 running, 1 waiting" in run("status").stdout
    assert "It is number 1 in the queue: the cards that it needs are in use" in run("explain", "second").stdout
    assert 'swarmhook_jobs{state="waiting"} 1' in run("metrics").stdout
    assert "first run 'swarmhook job cancel first'" in run("job", "rm", "first").stderr


def test_ls_says_that_a_job_s_node_is_away(run, cluster):
    cluster.submit("j", kinds=("gpu_l4",))
    cluster.start()
    assert "on b; swarm has lost touch with b" in run("job", "ls", last_node="down").stdout
    assert "lost touch" not in run("job", "ls").stdout


def test_a_job_that_cannot_be_read_stops_no_other(run, cluster):
    for name in ("newer", "sound"):
        cluster.submit(name)
    cluster.services["newer"]["Spec"]["Labels"]["swarmhook.job"] = '{"format": 3}'
    assert list(cluster.start()) == ["sound"]
    assert "the job newer: its record has format 3" in run("job", "ls").stderr


def test_only_a_name_names_a_job(run, cluster):
    cluster.submit("theirs")
    result = run("job", "cancel", "3", **{"services/3": cluster.services["theirs"]})
    assert result.exit_code == 1 and "there is no job '3'" in result.stderr


def test_a_job_for_another_processor_is_refused(run):
    answer = {"Descriptor": {"digest": "sha256:abc"}, "Platforms": [{"architecture": "arm64", "os": "linux"}]}
    result = run("job", "run", "-d", "cuda", **{"distribution/cuda/json": answer})
    assert "a processor that its image is for (arm64)" in result.stderr


def test_a_sweep_asks_the_registry_once_unless_the_image_is_built_anew(run, cluster):
    def image_of(name, digest, **more):
        run("job", "run", "-d", "--name", name, "cuda", **{"distribution/cuda/json": digest}, **more)
        return cluster.jobs[name].image

    old, new = ({"Descriptor": {"digest": f"sha256:{text}"}} for text in ("old", "new"))
    assert [image_of("first", old), image_of("second", new)] == ["cuda@sha256:old"] * 2
    assert image_of("third", new, **{"images/cuda/json": {"Id": "built"}}) == "cuda@sha256:new"


@pytest.mark.parametrize(
    ("own", "flags", "words"),
    [
        (cards("t4", 2, slots=4), "--gpus 2 --kind gpu_t4", "several of its slots could all lie on one card"),
        (cards("t4", 1, "gpu") + cards("l4", 1, "gpu"), "--gpu-memory 24GB", "configure --by-model"),
    ],
)
def test_a_refusal_names_the_cure(run, cluster, own, flags, words):
    cluster.cards = {"a": own}
    assert words in run("job", "run", "-d", *flags.split(), "cuda").stderr


def test_a_waiting_job_is_told_of_a_silent_node_and_then_that_it_can_never_fit(run, cluster):
    cluster.submit("big", gpu_mib=81920)

    def reason(**more):
        return json.loads(run("job", "ls", "--json", **more).stdout)["jobs"][0]["reason"]

    assert "b is not heard, because it is down; check Docker" in reason(last_node="down")
    assert "it can never start as the cluster is now" in reason()
    assert "b is not heard, and so gets no job" in run("doctor", last_node="down").stdout
