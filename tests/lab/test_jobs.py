"""The job queue on a real swarm, with default settings."""

import shlex

import pytest

from swarmhook.jobs import storage

from ..support import gpus
from . import manager, monitors
from .host import wait_for
from .swarm import Swarm, on_each

T4S = [gpus.t4(0), gpus.t4(1)]
UNTIL_TOLD = "echo begun; trap 'echo signalled; exit 0' TERM; until [ -e /go ]; do sleep 0.1; done; exit $(cat /go)"


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    nodes = module_lab.nodes(boss=[], a=T4S, b=[gpus.t4(0, "b"), gpus.l4(1)])
    swarm = Swarm(nodes)
    on_each(nodes, monitors.turn_on)
    return swarm


@pytest.fixture
def swarm(module_swarm):
    boss = module_swarm.manager

    def all_report():
        return [node["condition"] for node in boss.report("status --all")["nodes"]] == ["fresh"] * 3

    wait_for(all_report, "every node's report")
    yield module_swarm
    module_swarm.remove_users_services()
    wait_for(lambda: not any(node.holders() for node in module_swarm.nodes[1:]), "the cards to be free")
    # This comes last, because the leader may still have been storing the record of a job that just ended.
    boss.run("docker config ls -q | xargs -r docker config rm")


def submit(swarm, name, flags="", script=UNTIL_TOLD):
    assert swarm.manager.run(f"swarmhook job run -d --name {name} {flags} cuda sh -c {shlex.quote(script)}") == name


def job(swarm, name):
    with manager.api_of(swarm.manager) as api:
        record = storage.find(api, name).record
    return {"state": record.state, "run": record.last_run.number if record.runs else 0}


def wait_until(swarm, name, state, run=None):
    wait_for(lambda: (now := job(swarm, name))["state"] == state and run in (None, now["run"]), f"{name} to be {state}")


def end(node, name, status=0):
    node.run(f"docker exec {node.wait_for_task(name)} sh -c 'echo {status} >/g && mv /g /go'")


def test_it_feels_like_docker_run(swarm):
    boss = swarm.manager
    script = "echo \"$TEXT\"; ls /dev/nvidia?; df /dev/shm | awk 'NR>1 {print ($2 > 1000000)}'; echo oops >&2; exit 3"

    done = boss.attempt(
        f"swarmhook job run --name quick --gpu-memory 24GB -e TEXT={{{{x}}}} cuda sh -c {shlex.quote(script)}"
    )

    assert (done.returncode, done.stdout) == (3, "{{x}}\n/dev/nvidia1\n1\n"), done.stderr
    assert "oops\n" in done.stderr and "it ended with status 3 on b" in done.stderr
    assert boss.run("swarmhook job logs quick") == done.stdout.strip()
    assert boss.attempt("swarmhook job wait quick").returncode == 3
    assert boss.report("job ls")["jobs"][0]["exit_status"] == 3
    assert boss.run("swarmhook job rm quick && swarmhook job ls") == "quick\nThere is no job."


def test_ctrl_c_and_a_time_limit_stop_a_job_and_its_log_stays(swarm):
    boss = swarm.manager
    submit(swarm, "limited", "--time 2s")
    command = f"env --default-signal=INT swarmhook job run --name stopped cuda sh -c {shlex.quote(UNTIL_TOLD)}"

    done = boss.attempt(
        f"{command} >/run/out & until grep -qs begun /run/out; do sleep 0.2; done; kill -INT $!; wait $!"
    )

    assert done.returncode == 130, done.stderr
    assert boss.attempt("swarmhook job wait limited").returncode == 124
    assert [boss.read("/run/out"), *(boss.run(f"swarmhook job logs {name}") for name in ("stopped", "limited"))] == [
        "begun\nsignalled"
    ] * 3
    assert boss.report("status")["cluster"]["waiting"] == []


def test_jobs_take_turns_and_a_service_gets_its_card_back(swarm):
    boss, a, b = swarm.nodes
    swarm.service("web", "gpu_t4=1", options="--constraint node.hostname==b")
    first = b.wait_for_task("web")
    submit(swarm, "pair", "--gpus 2 --owner ann")
    wait_until(swarm, "pair", "running")
    for name, owner in {"anns": "ann", "bos": "bo"}.items():
        submit(swarm, name, f"--kind gpu_t4 --owner {owner}")
    assert [(each["name"], each["place"]) for each in boss.report("job ls")["jobs"]] == [
        ("pair", None),
        ("bos", 1),
        ("anns", 2),
    ]

    boss.run("docker service update -d --force --no-resolve-image web")
    second = wait_for(lambda: set(b.containers("web")) - {first}, "the update").pop()
    b.run(f"docker kill {second}")
    wait_for(lambda: set(b.containers("web")) - {first, second}, "the restart")
    assert job(swarm, "bos")["run"] == 0

    end(a, "pair")
    assert sorted(a.gpus_of(a.wait_for_task(name)) for name in ("anns", "bos")) == [[card.node] for card in T4S]
    rows = boss.report("usage --all --by owner --by kind")["rows"]
    assert ["ann", "gpu_t4"] in [row["names"] for row in rows]


def test_a_low_job_makes_way_and_comes_back(swarm):
    boss, _, b = swarm.nodes
    submit(swarm, "idle", "--kind gpu_l4 --priority low")
    wait_until(swarm, "idle", "running")

    swarm.service("web", "gpu_l4=1")
    b.wait_for_task("web")
    boss.run("docker service rm web")

    wait_until(swarm, "idle", "running", run=2)
    assert boss.run("swarmhook job logs idle").split() == ["begun", "signalled", "begun"]


def test_no_job_is_lost_to_an_eviction_a_failed_card_or_a_drain(swarm):
    boss, _, b = swarm.nodes
    submit(swarm, "train", "--kind gpu_l4")
    wait_until(swarm, "train", "running")

    assert "goes back into the queue" in b.run("swarmhook cordon 1 --evict && swarmhook uncordon 1")
    wait_until(swarm, "train", "running", run=2)

    b.set_facts("1 needs_reset")
    end(b, "train", 1)
    wait_until(swarm, "train", "waiting")
    b.set_facts()
    wait_until(swarm, "train", "running", run=3)

    submit(swarm, "once", "--kind gpu_t4 --constraint node.hostname==b --no-requeue")
    wait_until(swarm, "once", "running")
    with swarm.drained(b):
        wait_until(swarm, "once", "failed")
    wait_until(swarm, "train", "running", run=4)
    end(b, "train")
    assert boss.run("swarmhook job wait train") == "0"


def test_a_restart_of_docker_on_its_node_is_no_success(swarm):
    b = swarm.nodes[2]
    submit(swarm, "train", "--kind gpu_l4")
    wait_until(swarm, "train", "running")

    swarm.restart(b)

    wait_until(swarm, "train", "running", run=2)


def test_ranks_meet_and_if_one_fails_all_stop(swarm):
    boss, a, b = swarm.nodes
    meet = """
    if [ $NODE_RANK = 0 ]; then nc -ll -p $MASTER_PORT -e echo rank 0 of $NNODES & fi
    until nc -w 2 $MASTER_ADDR $MASTER_PORT </dev/null 2>/dev/null | grep rank; do sleep 0.3; done
    """
    submit(swarm, "wide", "--nodes 2", meet + UNTIL_TOLD)
    wait_for(lambda: boss.run("swarmhook job logs wide").count("begun") == 2, "the ranks to meet")

    end(a, "wide", 7)

    assert boss.attempt("swarmhook job wait wide").returncode == 7
    lines = boss.run("swarmhook job logs wide").splitlines()
    assert {"[0] rank 0 of 2", "[1] rank 0 of 2"} < set(lines) and not b.containers("wide")


def test_killed_and_rival_monitors_and_a_restarted_manager_run_each_job_once(swarm):
    boss, *workers = swarm.nodes
    on_each(workers, lambda node: node.run("mkdir -p /run/ran"))
    names = [f"job{number}" for number in range(8)]
    boss.run(f"systemctl stop {monitors.UNIT}")
    for name in names:
        submit(swarm, name, "-v /run/ran:/ran", f"echo {name} >>/ran/jobs; sleep 1")

    rival = f"for pass in 1 2 3; do swarmhook monitor --once --kernel-log {monitors.KERNEL_LOG}; done"
    boss.run(f"systemctl start {monitors.UNIT}; {rival} & {rival}; wait; systemctl kill --signal KILL {monitors.UNIT}")
    swarm.restart(boss)

    assert boss.run(f"swarmhook job wait {' '.join(names)}").split() == ["0"] * len(names)
    ran = [name for node in workers for name in node.attempt("cat /run/ran/jobs").stdout.split()]
    assert sorted(ran) == names, boss.run(
        f"journalctl --unit {monitors.UNIT} --lines 60; docker service ps --no-trunc job7"
    )
