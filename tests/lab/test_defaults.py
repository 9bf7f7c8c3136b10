"""The main job on three nodes that have had the package and one command, and nothing else."""

import time

import pytest

from swarmhook.runtime import waiting

from ..support import gpus
from . import manager
from .host import wait_for
from .monitors import placeholders, task_states
from .swarm import Swarm, on_each

T4S, L4S = [gpus.t4(0), gpus.t4(1)], [gpus.l4(0), gpus.l4(1)]
CRASHES_WHEN_TOLD = "sh -c 'until [ -e /crash ]; do sleep 0.2; done; exit 1'"
COMPOSE_FILE = """
services:
  infer:
    image: cuda
    command: sleep 3600
    network_mode: none
    stop_grace_period: 0s
    deploy:
      replicas: 2
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
"""


@pytest.fixture(scope="module")
def swarm(module_lab, deb):
    boss, *workers = nodes = module_lab.bare(boss=[], t4s=T4S, l4s=L4S)
    boss.remove_driver()
    on_each(workers, lambda node: node.install_toolkit())
    swarm = Swarm(nodes)
    on_each(nodes, lambda node: node.run(f"dpkg -i {deb} && swarmhook configure --restart"))
    swarm.wait_until_ready()
    return swarm


def test_a_task_keeps_its_card_and_waiting_jobs_keep_waiting(swarm):
    boss, node, _ = swarm.nodes
    swarm.service("early", "gpu_t4=1")
    node.wait_for_task("early")
    swarm.service("train", "gpu_t4=1")
    train = node.wait_for_task("train")
    boss.run("docker service rm early")
    node.wait_for_tasks("early", 0)
    other, own = T4S

    assert node.gpus_of(train) == [own.node]
    assert node.gpus_of_run("cuda") == []
    assert node.gpus_of_run("--gpus 1 cuda") == [other.node]
    assert node.gpus_of_run("--gpus all cuda") == [other.node]
    assert "train.1" in node.refusal_of_run("--gpus device=1 cuda")

    swarm.restart(boss)
    swarm.service("neighbour", "gpu_t4=1", options="--restart-condition none", command=CRASHES_WHEN_TOLD)
    neighbour = node.wait_for_task("neighbour")
    for _ in range(3):
        manager.update_node(swarm, node)

    jobs = [f"job{number}" for number in range(15)]
    for job in jobs:
        swarm.service(job, "gpu_t4=1", options="--restart-condition none")
    node.set_facts(f"{other.minor} lost")
    node.attempt(f"docker exec {neighbour} touch /crash")
    wait_for(lambda: placeholders(boss) == ["Running"], "a placeholder to stand for the lost card")

    assert task_states(boss, " ".join(jobs)).count("Pending") >= len(jobs) - 1
    assert node.containers("train") == [train]
    (reported,) = (each for each in boss.report("status --all")["nodes"] if each["node"] == node.name)
    assert [gpu["state"] for gpu in reported["gpus"]] == ["failed", "ready"]


def test_composes_replicas_get_different_cards_and_a_task_waits_for_them(swarm):
    boss, _, node = swarm.nodes
    node.write("/root/shop/compose.yaml", COMPOSE_FILE)

    node.run("cd /root/shop && docker-compose up --detach")
    assert sorted(map(node.gpus_of, ["shop-infer-1", "shop-infer-2"])) == [[card.node] for card in L4S]

    swarm.service("late", "gpu_l4=1", options="--restart-condition none")
    time.sleep(waiting.NEWS_SECONDS / 10)
    assert node.containers("late") == []
    node.run("systemctl daemon-reload")
    freed = node.gpus_of("shop-infer-1")
    assert len(freed) == 1

    node.run("docker rm -f shop-infer-1")
    assert node.gpus_of(node.wait_for_task("late")) == freed
    assert task_states(boss, "late") in (["Running"], ["Starting"])
