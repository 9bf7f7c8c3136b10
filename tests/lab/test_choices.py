"""Counts, sizes and exclusions, chosen by `configure` on a node of a real swarm."""

import pytest

from ..support import gpus
from .host import wait_for

A, B, RTX4090 = gpus.t4(0), gpus.t4(1), gpus.card("NVIDIA GeForce RTX 4090", 24564, 2)


@pytest.fixture(scope="module")
def cluster(module_lab):
    return module_lab.swarm(a=[A, B, RTX4090])


def declare(swarm, choices):
    swarm.clear()
    swarm.manager.plug([A, B, RTX4090])
    swarm.manager.run(f"swarmhook configure --exact {choices} --restart")
    swarm.wait_until_ready()
    return swarm.manager


def started_at(node):
    return node.run("systemctl show --property InvocationID docker")


def test_with_counts_a_swapped_card_and_an_exclusion_need_no_restart(cluster):
    node = declare(cluster, "--counts --kind gpu_t4=small")
    before = started_at(node)
    replacement = gpus.t4(3, "new")
    node.plug([A, replacement, RTX4090])
    assert node.report("configure --restart")["docker"] == "nothing"

    said = node.attempt("swarmhook configure --exclude 0").stderr
    assert "with no restart" in said and "--restart" not in said
    cluster.service("infer", "small=1")
    assert node.gpus_of(node.wait_for_task("infer")) == [replacement.node]
    assert started_at(node) == before


def test_a_count_reaches_a_task_through_the_hook(cluster):
    node = declare(cluster, "--counts --hook --kind 1=spare")
    cluster.service("infer", "spare=1")
    assert node.gpus_of(node.wait_for_task("infer")) == [B.node]


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
def test_slots_of_a_size_fill_mixed_cards(cluster, form):
    node = declare(cluster, f"{form} --kind gpu_6gb --share 6GB --exclude 1")
    cluster.service("small", "gpu_6gb=1", options="--replicas 6")
    given = [card for container in node.wait_for_tasks("small", 5) for card in node.gpus_of(container)]
    assert sorted(given) == [A.node] * 2 + [RTX4090.node] * 3
    assert "insufficient resources" in cluster.error_of("small")

    node.run("swarmhook configure --share 3GB")  # the slots keep their size until Docker restarts
    node.run("docker service scale --detach small=1")
    wait_for(lambda: len(node.containers("small")) == 1, "the other tasks to end")
    assert "SWARMHOOK_GPU_MEMORY_MIB=6144" in node.run("docker run --rm -e DOCKER_RESOURCE_GPU_6GB=1 cuda env")


def test_a_declared_node_is_put_back_and_says_what_that_takes(cluster):
    node = declare(cluster, "--counts")
    check = "swarmhook configure --exact --counts --check --fail-if-pending"
    node.run(check)
    node.run("swarmhook configure --unreserved allow")
    assert node.attempt(check).returncode == 1
    assert node.report("configure --exact --counts")["docker_needs"] == "nothing"

    node.plug([A, B, RTX4090], cuda=13000)
    written = node.report("configure --exact --counts")
    assert (written["docker_needs"], written["node_update"]) == ("reload", True)
    assert node.attempt(check).returncode == 1
    done = node.attempt("swarmhook configure --exact --counts --restart")
    assert done.stderr.index("node update") < done.stderr.index("without a restart")
    node.run(check)
