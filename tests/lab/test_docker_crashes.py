"""A dockerd that is killed in the middle of a start, which leaves containerd with a container that Docker has lost."""

import re

import pytest

from swarmhook.base import paths

from ..support import gpus
from . import monitors
from .host import wait_for
from .test_jobs import submit, wait_until

CARD = gpus.t4(0)
RESERVING = "-e DOCKER_RESOURCE_GPU_T4=1 cuda"
_KILL_DOCKER = "kill -9 $(cat /run/docker.pid); systemctl stop docker.socket docker"
_RUNC = """#!/bin/sh
case " $* " in *" start "*) if mv /run/at-the-start /run/at-this-start 2>/dev/null; then . /run/at-this-start; fi; esac
exec /usr/local/real-runc "$@"
"""


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    swarm = monitors.watched_swarm(module_lab, [CARD])
    worker = swarm.nodes[1]
    worker.write("/usr/local/runc", _RUNC)
    worker.run("runc=$(command -v runc); cp $runc /usr/local/real-runc; chmod +x /usr/local/runc")
    worker.run("mount --bind /usr/local/runc $(command -v runc)")
    return swarm


@pytest.fixture
def swarm(module_swarm):
    yield module_swarm
    assert not module_swarm.nodes[1].attempt(f"cat {paths.TRACEBACKS}").stdout
    monitors.reset(module_swarm, [CARD])


def kill_docker_at_the_next_start(node, has_begun=False):
    first = '/usr/local/real-runc "$@"' if has_begun else ""
    node.write("/run/at-the-start", f"{first}\n{_KILL_DOCKER}\ntouch /run/killed\nexit 1\n")


def start_docker_again(swarm, node):
    wait_for(lambda: node.attempt("rm /run/killed").returncode == 0, "Docker to be killed")
    swarm.restart(node)


def test_a_container_that_was_never_started_holds_no_card(swarm):
    worker = swarm.nodes[1]
    kill_docker_at_the_next_start(worker)
    assert worker.attempt(f"docker run -d {RESERVING} sleep 3600").returncode
    start_docker_again(swarm, worker)

    assert worker.run("pgrep -f 'runc.* init$'")
    (card,) = worker.report("status")["node"]["gpus"]
    assert not card["holders"] and not card["users"]
    for _ in range(2):
        assert worker.gpus_of_run(RESERVING) == [CARD.node]


def test_a_service_gets_its_card_back(swarm):
    boss, worker = swarm.nodes
    kill_docker_at_the_next_start(worker)
    swarm.service("train", "gpu_t4=1")
    wait_for(lambda: "Down" in boss.run("docker node ls"), "swarm to give the node up")
    start_docker_again(swarm, worker)

    container = worker.wait_for_task("train")
    assert [holder["container"] for holder in worker.holders()] == [container]


def test_a_container_that_runs_unknown_to_docker_keeps_its_card_until_it_is_ended_as_advised(swarm):
    boss, worker = swarm.nodes
    kill_docker_at_the_next_start(worker, has_begun=True)
    assert worker.attempt(f"docker run -d --name lost {RESERVING} sleep 3600").returncode
    start_docker_again(swarm, worker)
    assert "held by lost" in worker.refusal_of_run(RESERVING)

    said = " ".join(worker.attempt("swarmhook doctor").stdout.split())
    assert "lost runs on GPU 0 (Tesla T4) unknown to Docker" in said
    cure = re.search(r"'sudo (kill -9 \d+)'", said)[1]
    wait_for(lambda: monitors.placeholders(boss) == ["Running"], "the card to be withheld")
    swarm.service("train", "gpu_t4=1")
    wait_for(lambda: cure in " ".join(boss.report("explain train")["advice"]), "explain to give the cure")

    worker.run(cure)
    assert worker.gpus_of(worker.wait_for_task("train")) == [CARD.node]


@pytest.mark.parametrize(("terms", "state", "run"), [("", "running", 2), ("--no-requeue", "failed", 1)])
def test_a_job_whose_start_was_cut_off_counts_as_lost(swarm, terms, state, run):
    boss, worker = swarm.nodes
    name = f"once-{state}"
    kill_docker_at_the_next_start(worker, has_begun=True)
    submit(swarm, name, terms, "exit 0" if terms else "sleep 3600")
    start_docker_again(swarm, worker)

    wait_until(swarm, name, state, run=run)
    assert f"Docker lost it on {worker.name}" in " ".join(boss.run(f"swarmhook job show {name}").split())
