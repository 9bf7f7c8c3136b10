"""Stack files and Compose, with the real clients."""

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from ..support.stacks import CONVERTIBLE, REJECTED_BY_DOCKER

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
        "problems": [],
    }
    a.run(f"{DEPLOY} -c /run/stack.yaml converted")
    assert sorted(a.gpus_of(a.wait_for_task(f"converted_{name}")) for name in ("train", "serve")) == BOTH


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
