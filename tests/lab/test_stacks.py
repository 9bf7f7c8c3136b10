"""Stack files and Compose, with the real clients."""

import re

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from ..support.stacks import CONVERTIBLE, REJECTED_BY_DOCKER
from .host import wait_for

pytestmark = pytest.mark.overlay

T4S = [gpus.t4(0), gpus.t4(1)]
BOTH = [[card.node] for card in T4S]
STACKS = REPOSITORY / "config/stacks"
DEPLOY = "IMAGE=cuda docker stack deploy --resolve-image never"


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return module_lab.swarm(a=T4S)


def test_a_converted_file_deploys_and_its_services_get_different_gpus(swarm):
    a = swarm.manager
    assert a.attempt(f"docker stack config -c {STACKS}/from-compose.yaml").returncode
    assert a.attempt(f"swarmhook stack check {STACKS}/from-compose.yaml").returncode == 1
    a.run(f"swarmhook stack convert {STACKS}/from-compose.yaml >/run/stack.yaml")  # the cluster has one kind
    assert a.report("stack check /run/stack.yaml") == {
        "file": "/run/stack.yaml",
        "cluster_checked": True,
        "docker_checked": True,
        "problems": [],
    }
    a.run(f"{DEPLOY} -c /run/stack.yaml converted")
    assert sorted(a.gpus_of(a.wait_for_task(f"converted_{name}")) for name in ("train", "serve")) == BOTH


SHARED_MEMORY = """\
x-base: &base
  image: cuda
  command: [sleep, infinity]
services:
  train:
    <<: *base
    shm_size: 1gb
    gpus: [{count: all, capabilities: [gpu, video]}]
  host-ipc:
    <<: *base
    ipc: host
    tmpfs: ["/dev/shm:size=1g"]
    devices: [nvidia.com/gpu=0]
"""


def test_a_converted_shm_size_holds_and_the_other_ways_do_not(swarm):
    a = swarm.manager
    converted = a.attempt("swarmhook stack convert --all 1 - >/run/stack.yaml", SHARED_MEMORY)
    assert "host-ipc: a stack ignores ipc: host, so the task gets 64 MB" in converted.stderr
    a.run(f"{DEPLOY} -c /run/stack.yaml shm")
    train, other = (a.wait_for_task(f"shm_{name}") for name in ("train", "host-ipc"))
    assert sorted(map(a.gpus_of, (train, other))) == BOTH
    assert a.env_of(train)["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility,video"

    fill = "dd if=/dev/zero of=/dev/shm/batch bs=1M count=100"
    a.run(f"docker exec --user 1000 {train} {fill}")
    assert a.run(f"docker exec {train} df -k /dev/shm").splitlines()[1].split()[1] == str(1024 * 1024)
    assert "No space left" in a.attempt(f"docker exec {other} {fill}").stderr


def test_services_that_shared_a_card_run_after_the_suggested_command(lab):
    swarm = lab.swarm(a=[T4S[0]])
    a = swarm.manager
    body = "{image: cuda, command: [sleep, infinity], gpus: [{device_ids: ['0']}]}"
    source = "services:\n" + "".join(f"  {name}: {body}\n" for name in "abc")
    notes = a.attempt("swarmhook stack convert - >/run/stack.yaml", source).stderr
    command = re.search(r"'sudo (swarmhook configure [^']+)'", notes)[1]
    assert command in a.attempt("swarmhook stack check /run/stack.yaml").stdout

    a.run(command)
    wait_for(lambda: a.attempt("swarmhook stack check /run/stack.yaml").returncode == 0, "swarm to learn of the slots")
    swarm.wait_until_ready()
    a.run(f"{DEPLOY} -c /run/stack.yaml shared")
    assert [a.gpus_of(a.wait_for_task(f"shared_{name}")) for name in "abc"] == [[T4S[0].node]] * 3


def test_the_example_stack_deploys(swarm):
    a = swarm.manager
    a.run(f"swarmhook stack check {STACKS}/stack.yaml && {DEPLOY} -c {STACKS}/stack.yaml example")
    assert sorted(map(a.gpus_of, a.wait_for_tasks("example_inference", 2))) == BOTH


def test_check_knows_the_clusters_kinds_and_capacity(swarm):
    def problems(edit):
        swarm.manager.run(f"sed '{edit}' {STACKS}/stack.yaml >/run/stack.yaml")
        return swarm.manager.attempt("swarmhook stack check /run/stack.yaml").stdout

    assert "the nearest is gpu_t4" in problems("s/gpu_t4/GPU_T4/")
    assert "the cluster has room for 2" in problems("s/replicas: 2/replicas: 3/")
    assert "no GPU to spare" in problems("s/order: stop-first/order: start-first/")


def test_docker_accepts_every_conversion_and_rejects_what_check_says_it_does(swarm):
    a = swarm.manager
    for name, source in CONVERTIBLE.items():
        converted = a.run("swarmhook stack convert -", source)
        assert "kind: gpu_t4" in a.run("docker stack config -c -", converted), name
    for source in REJECTED_BY_DOCKER:
        assert a.attempt("N=1 docker stack config -c -", source).returncode, source


def test_compose_replicas_each_get_their_own_gpu(swarm):
    a = swarm.manager
    a.run(f"IMAGE=cuda docker compose -f {REPOSITORY}/config/compose/compose.yaml up --detach")
    assert sorted(map(a.gpus_of, a.run("docker ps -q").split())) == BOTH
