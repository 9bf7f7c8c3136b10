"""Swarm's two faults of bookkeeping, each caused, foretold, made safe by the advised command, and then let happen."""

import re

import pytest

from swarmhook.node.reports import Report, Supply
from swarmhook.swarm import overbooking, placeholders

from ..support import gpus
from . import manager, supplies
from .conftest import Lab
from .host import wait_for
from .swarm import Swarm

KINDS = {"named": "gpu_t4", "counted": "gpu_l4"}


@pytest.fixture(scope="module")
def module_lab():
    with Lab(supplies.OLDER) as lab:
        yield lab


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    nodes = module_lab.nodes(None, boss=[], named=[gpus.t4(0), gpus.t4(1)], counted=[gpus.l4(0), gpus.l4(1)])
    nodes[1].run("swarmhook configure --no-counts")
    nodes[2].run("swarmhook configure")
    return Swarm(nodes)


@pytest.fixture
def old_swarm(swarm):
    if not overbooking.counts_finished_jobs(manager.view(swarm)):
        pytest.skip("this Docker does not count finished jobs")
    return swarm


def found(swarm):
    return overbooking.find(manager.view(swarm))


def follow(swarm, danger):
    swarm.manager.run(re.search(r"'(docker [^']+)'", danger.problem.fix)[1])


def update_and_see(swarm, node):
    """Swarm handles node updates in order: once it has rejected a decoy on the manager, this one is done."""
    boss = swarm.manager
    boss.run("docker node update --label-add decoy=yes boss")
    swarm.service("decoy", image="plain", options="--constraint node.labels.decoy==yes")
    manager.wait_for_running(swarm, "decoy")
    manager.update_node(swarm, node)
    boss.run("docker node update --label-rm decoy boss")
    swarm.error_of("decoy", "no longer meets")
    boss.run("docker service rm decoy")
    return rejected(swarm)


def rejected(swarm):
    tasks = manager.view(swarm).tasks
    return sorted(task.name for task in tasks if task.state == "rejected" and task.assigned)


def recount(swarm):
    """A node update brings back units that an earlier test made swarm lose, and puts them in their advertised order."""
    for node in swarm.nodes[1:]:
        manager.update_node(swarm, node)


def hold_the_second_gpu(swarm, *kinds):
    """Then restart the manager, which makes it believe that each task holds the first."""
    recount(swarm)
    for kind in kinds:
        swarm.service(f"first_{kind}", f"{kind}=1")
        manager.wait_for_running(swarm, f"first_{kind}")
        swarm.service(f"old_{kind}", f"{kind}=1")
        manager.wait_for_running(swarm, f"old_{kind}")
        swarm.manager.run(f"docker service rm first_{kind}")
    wait_for(lambda: sum(task.is_holding for task in manager.view(swarm).tasks) == len(kinds), "the first GPUs")
    swarm.restart(swarm.manager)


def test_a_double_booking_with_uuids_and_none_with_counts(swarm):
    boss, named, counted = swarm.nodes
    hold_the_second_gpu(swarm, *KINDS.values())
    assert found(swarm) == []
    for kind in KINDS.values():
        swarm.service(f"new_{kind}", f"{kind}=1")
        manager.wait_for_running(swarm, f"new_{kind}")
    (danger,) = found(swarm)
    assert (danger.cause, danger.node) == ("double-booking", "named")
    assert "old_gpu_t4.1" in danger.problem.message and "new_gpu_t4.1" in danger.problem.message
    assert update_and_see(swarm, counted) == []

    follow(swarm, danger)
    assert found(swarm) == []
    swarm.restart(boss)
    assert update_and_see(swarm, named) == []
    assert update_and_see(swarm, counted) == []

    boss.run("docker node update --availability active named")
    assert wait_for(lambda: rejected(swarm), "a rejection") == danger.tasks
    (rejection,) = boss.report(f"explain {danger.tasks[0].removesuffix('.1')}")["rejections"]
    assert rejection["reason"] == "double-booked" and "--counts" in rejection["fix"]


def test_no_placeholder_is_booked_on_a_node_with_uuids(swarm):
    boss, named, _ = swarm.nodes
    hold_the_second_gpu(swarm, "gpu_t4")
    boss.run("swarmhook sync")

    manager.publish(swarm, named, Report(supplies=[Supply("gpu_t4", 1)]))
    boss.run("swarmhook sync")

    assert placeholders.existing(manager.view(swarm)) == []
    assert [update_and_see(swarm, named) for _ in range(3)] == [[], [], []]


def test_explain_recovers_a_gpu_that_swarm_has_lost_count_of(swarm):
    boss = swarm.manager
    hold_the_second_gpu(swarm, "gpu_t4")
    swarm.service("new", "gpu_t4=1")
    manager.wait_for_running(swarm, "new")
    boss.run("docker service rm old_gpu_t4 new")
    wait_for(lambda: not manager.view(swarm).tasks, "their tasks to go")
    swarm.service("pair", "gpu_t4=1", options="--replicas 2")
    manager.wait_for_running(swarm, "pair")
    manager.wait_for_waiting(swarm, "pair")
    boss.run(re.search(r"'(docker [^']+)'", boss.report("explain pair")["advice"][0])[1])
    manager.wait_for_running(swarm, "pair", 2)


def behind_a_finished_job(swarm, kind):
    """A running task that swarm would reject. Its id must sort after the job's, which is a matter of chance."""
    recount(swarm)
    swarm.service("batch", f"{kind}=2", options="--mode replicated-job", command="true")
    wait_for(lambda: [task.state for task in manager.tasks_of(swarm, "batch")] == ["complete"], "the job")
    swarm.service("train", f"{kind}=1")
    manager.wait_for_running(swarm, "train")
    (danger,) = found(swarm)
    assert danger.cause == "finished-job" and "train.1" in danger.problem.message
    if danger.tasks:
        return danger
    swarm.manager.run("docker service rm batch train")
    wait_for(lambda: not manager.view(swarm).tasks, "their tasks to go")
    return behind_a_finished_job(swarm, kind)


@pytest.mark.parametrize("name", KINDS)
def test_removing_a_finished_job_makes_a_node_update_safe(old_swarm, name):
    (node,) = (node for node in old_swarm.nodes if node.name == name)
    follow(old_swarm, behind_a_finished_job(old_swarm, KINDS[name]))
    wait_for(lambda: not found(old_swarm), "the danger to pass")
    assert update_and_see(old_swarm, node) == []


@pytest.mark.parametrize("name", KINDS)
def test_a_finished_job_costs_a_running_task_and_explain_says_so(old_swarm, name):
    (node,) = (node for node in old_swarm.nodes if node.name == name)
    danger = behind_a_finished_job(old_swarm, KINDS[name])
    assert update_and_see(old_swarm, node) == danger.tasks == ["train.1"]
    (rejection,) = old_swarm.manager.report("explain train")["rejections"]
    assert rejection["reason"] == "finished-job" and "'docker service rm batch'" in rejection["fix"]
