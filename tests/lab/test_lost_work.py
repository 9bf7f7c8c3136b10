"""Ways in which swarm, a fault or an operator could cost tasks their work, each caused on a real swarm."""

import json
import re
import shlex

import pytest

from swarmhook.base import paths

from ..support import gpus
from . import manager, monitors
from .host import wait_for
from .monitors import placeholders, task_states
from .swarm import on_each

CARDS = [gpus.t4(0), gpus.t4(1)]
ONCE = "--restart-condition none"


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return monitors.watched_swarm(module_lab, CARDS)


@pytest.fixture
def swarm(module_swarm):
    yield module_swarm
    monitors.reset(module_swarm, CARDS)


def fill(swarm, waiting):
    """Returns the containers on cards 0 and 1, and the names of the jobs that wait."""
    running = []
    for name in ("first", "second"):
        swarm.service(name, "gpu_t4=1", options=ONCE)
        running.append(swarm.nodes[1].wait_for_task(name))
    jobs = [f"job{number}" for number in range(waiting)]
    for job in jobs:
        swarm.service(job, "gpu_t4=1", options=ONCE)
    return running, " ".join(jobs)


def total(swarm):
    return swarm.manager.report("status")["cluster"]["kinds"][0]["total"]


def said(done):
    return " ".join((done.stdout + done.stderr).split())


def test_a_card_that_is_cordoned_as_its_job_ends_costs_at_most_one_waiting_job(swarm):
    boss, worker = swarm.nodes
    (first, _), jobs = fill(swarm, 15)

    worker.run(f"swarmhook cordon 0 && docker kill {first}")

    wait_for(lambda: placeholders(boss) == ["Running"], "a placeholder")
    assert task_states(boss, jobs).count("Pending") >= 14


def test_a_card_that_docker_run_takes_costs_at_most_one_waiting_job(swarm):
    boss, worker = swarm.nodes
    swarm.service("first", "gpu_t4=1")
    worker.wait_for_task("first")
    jobs = [f"job{number}" for number in range(15)]

    worker.start("--name notebook --gpus 1 cuda")
    for job in jobs:
        swarm.service(job, "gpu_t4=1", options=ONCE)

    wait_for(lambda: placeholders(boss) == ["Running"], "a placeholder")
    assert task_states(boss, " ".join(jobs)).count("Pending") >= 14


def test_no_count_is_lowered_under_tasks(swarm):
    boss, worker = swarm.nodes
    running, jobs = fill(swarm, 6)
    before = worker.read(paths.DAEMON_JSON)

    for change in ("--kind 0=gpu_prod --restart", "--kind 0=gpu_prod", "--no-counts --restart", "--remove --restart"):
        done = worker.attempt(f"swarmhook configure {change}")
        assert done.returncode == 1
        assert "docker node update --availability drain worker" in said(done)
    assert worker.read(paths.DAEMON_JSON) == before

    assert worker.report("configure --exclude 0")["docker_needs"] == "nothing"
    manager.update_node(swarm, worker)
    worker.run("swarmhook configure --include 0")
    assert total(swarm) == 2
    assert worker.containers("first") + worker.containers("second") == running
    assert task_states(boss, jobs) == ["Pending"] * 6


def test_a_kind_keeps_its_meaning_until_docker_restarts(lab):
    swarm = lab.swarm("--no-counts", a=CARDS)
    a = swarm.manager

    a.run("swarmhook configure --kind 0=gpu_prod")
    swarm.service("pair", "gpu_t4=1", options="--replicas 2")

    assert sorted(map(a.gpus_of, a.wait_for_tasks("pair", 2))) == [[card.node] for card in CARDS]


def test_a_reboot_with_a_card_gone_keeps_the_count_and_shows_the_card(swarm):
    boss, worker = swarm.nodes
    _, jobs = fill(swarm, 6)

    worker.plug(CARDS[1:])
    worker.reboot()
    swarm.wait_until_ready()
    try:
        wait_for(lambda: placeholders(boss) == ["Running"], "a placeholder")
        assert total(swarm) == 2
        assert task_states(boss, jobs).count("Failed") <= 1
        (gone,) = (gpu for gpu in worker.report("status")["node"]["gpus"] if gpu["uuid"] == CARDS[0].uuid)
        assert (gone["state"], gone["reason"]) == ("failed", "the driver no longer lists it")
        waiting = next(job for job in jobs.split() if task_states(boss, job) == ["Pending"])
        assert "no longer lists it" in said(boss.attempt(f"swarmhook explain {waiting}"))
    finally:
        worker.plug(CARDS)


def test_doctor_sees_books_that_a_count_lowered_by_hand_has_corrupted(lab):
    swarm = lab.swarm(boss=[], worker=[gpus.t4(minor) for minor in range(3)])
    boss, worker = swarm.nodes
    on_each(swarm.nodes, monitors.turn_on)
    swarm.service("work", "gpu_t4=1", options="--replicas 6")
    worker.wait_for_tasks("work", 3)

    worker.edit_daemon_json(node_generic_resources=["gpu_t4=2"])
    worker.restart_docker()

    def complaints():
        return [each for each in boss.report("doctor --all")["checks"] if "books are wrong" in each["message"]]

    def complaints_as_tasks_end():
        worker.attempt("docker ps -q -f name=work | xargs -r docker kill")
        return complaints()

    assert "systemctl restart docker" in wait_for(complaints_as_tasks_end, "doctor to see it")[0]["fix"]
    swarm.restart(worker)
    wait_for(lambda: not complaints(), "the restart to mend it")


def test_an_evicted_task_gets_all_the_time_that_it_needs(swarm):
    worker = swarm.nodes[1]
    saves_slowly = shlex.quote('trap "sleep 12; touch /out/saved; exit" TERM; sleep 3600 & wait')
    options = "--stop-grace-period 60s --mount type=bind,src=/tmp,dst=/out"
    swarm.service("train", "gpu_t4=1", options=options, command=f"sh -c {saves_slowly}")
    worker.wait_for_task("train")

    done = worker.attempt("swarmhook cordon 0 --evict")

    assert "Stopped train.1." in said(done)
    assert worker.attempt("rm /tmp/saved").returncode == 0


def test_the_operator_is_told_of_a_task_that_swarm_will_not_start_again(lab):
    swarm = lab.swarm(a=CARDS)
    a = swarm.manager
    exits_well = shlex.quote('trap "exit 0" TERM; sleep 3600 & wait')
    swarm.service("batch", "gpu_t4=1", options="--mode replicated-job", command=f"sh -c {exits_well}")
    a.wait_for_task("batch")

    output = " ".join(a.run("swarmhook cordon 0 --evict 2>&1").split())

    assert re.search("does not rerun it.*Stopped batch", output), output


def test_a_failure_and_a_cordon_hold_on_a_full_disk(lab):
    (node,) = lab.nodes(None, solo=CARDS)
    node.run("mkdir -p /var/lib/swarmhook && mount -t tmpfs -o size=256k tmpfs /var/lib/swarmhook")
    node.run("swarmhook configure")
    node.start_docker()
    monitors.turn_on(node)
    node.attempt("cat /dev/zero >/var/lib/swarmhook/filler")

    node.set_facts("0 recovery 1")
    monitors.wait_for_state(node, 0, "failed")
    assert node.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda") == [CARDS[1].node]

    node.run("swarmhook cordon 1")
    assert "cordoned" in node.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda")


def test_an_empty_record_of_failures_is_rebuilt(swarm):
    worker = swarm.nodes[1]
    worker.set_facts("0 recovery 1")
    monitors.wait_for_state(worker, 0, "failed")

    worker.run(": >/var/lib/swarmhook/health.json")

    assert worker.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda") == [CARDS[1].node]


def test_a_service_beside_a_held_cordoned_card_gets_its_own_card_back(swarm):
    boss, worker = swarm.nodes
    swarm.service("long", "gpu_t4=1")
    worker.wait_for_task("long")
    swarm.service("web", "gpu_t4=1")
    old = worker.wait_for_task("web")
    # It seems to wait for a card, and never starts.
    swarm.service("logged", "gpu_t4=1", options="--log-driver absent")
    worker.run("swarmhook cordon 0")
    wait_for(lambda: placeholders(boss) == ["Pending"], "a placeholder to wait in line")

    boss.run("docker service update --detach --force --no-resolve-image web")

    wait_for(lambda: worker.containers("web") not in ([], [old]), "the new task")
    assert worker.gpus_of(worker.wait_for_task("web")) == [CARDS[1].node]
    boss.run("docker service rm web")
    wait_for(lambda: placeholders(boss) == ["Running"], "a placeholder, though a task waits")


@pytest.mark.parametrize("change", ["update --detach --no-resolve-image --label-add a=b", "scale --detach"])
def test_a_task_that_swarm_has_forgotten_is_named_with_a_command_that_spares_the_others(swarm, change):
    boss, worker = swarm.nodes
    swarm.service("holder", "gpu_t4=1")
    worker.wait_for_task("holder")
    swarm.service("pool", "gpu_t4=1", options="--replicas 2")
    running = worker.wait_for_task("pool")
    manager.wait_for_waiting(swarm, "pool")

    boss.run(f"docker service {change} {'pool=2' if change.startswith('scale') else 'pool'}")
    # Swarm drops the task the next time that it looks at all those that wait.
    swarm.service("other", "gpu_t4=3")
    manager.wait_for_waiting(swarm, "other")
    boss.run("docker service rm holder")

    (danger,) = wait_for(lambda: boss.report("status")["cluster"]["dangers"], "status to name it", seconds=30)
    assert danger["cause"] == "forgotten-task"
    assert "forgets a waiting task" in json.dumps(boss.report("explain pool"))
    assert "forgets a waiting task" in json.dumps(boss.report("doctor"))
    boss.run(re.search(r"'(docker [^']+)'", danger["fix"])[1])
    assert running in worker.wait_for_tasks("pool", 2)
