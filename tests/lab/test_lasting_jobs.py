"""A job's output and status outlive its container, and whatever else befalls its node."""

import shlex
import time

import pytest

from swarmhook.base import paths
from swarmhook.jobs import heartbeat

from ..support import gpus
from . import monitors
from .host import wait_for
from .swarm import Swarm, on_each
from .test_jobs import end, job, submit, wait_until

TALKS = "echo out; echo err >&2; trap 'echo last; exit 0' TERM; until [ -e /go ]; do sleep 0.1; done; exit $(cat /go)"


@pytest.fixture(scope="module")
def swarm(module_lab):
    """It is locked, and has Docker's own heartbeat and the shortest task history."""
    nodes = module_lab.nodes(boss=[], second=[], third=[], worker=[gpus.t4(minor) for minor in range(3)])
    swarm = Swarm(nodes, managers=3)
    swarm.manager.run("docker swarm update --dispatcher-heartbeat 5s --task-history-limit 1 --autolock")
    on_each(nodes, monitors.turn_on)
    return swarm


def logs(swarm, name, flags=""):
    done = swarm.manager.attempt(f"swarmhook job logs {flags} {name}")
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), [line for line in done.stderr.splitlines() if not line.startswith("--- run")]


def settings_of(swarm):
    spec = swarm.manager.run("docker info --format '{{json .Swarm.Cluster.Spec}}'")
    return spec, swarm.manager.run("docker swarm unlock-key -q; docker swarm join-token -q worker")


def test_every_line_and_status_outlives_a_prune_a_restart_a_reboot_a_cut_and_a_change_of_leader(swarm):
    boss, _, _, worker = swarm.nodes
    spec, keys = settings_of(swarm)
    submit(swarm, "long", "-e TOKEN=hunter2", TALKS)
    submit(swarm, "failing", "", "seq 3; echo oops >&2; exit 3")
    assert boss.attempt("swarmhook job wait failing").returncode == 3
    wait_until(swarm, "long", "running")
    worker.run("docker container prune --force")
    lengthened = spec.replace("5000000000}", "30000000000}").replace("{}", '{"swarmhook.heartbeat":"lengthened"}', 1)
    assert settings_of(swarm) == (lengthened, keys)
    assert f"heartbeat is {heartbeat.SECONDS} s" in " ".join(boss.run("swarmhook status").split())

    swarm.restart(worker)
    wait_until(swarm, "long", "running", run=2)
    worker.reboot()
    wait_until(swarm, "long", "running", run=3)

    submit(swarm, "during", "--no-requeue", TALKS)
    container, _ = worker.wait_for_task("long"), worker.wait_for_task("during")
    worker.run("ip link set eth0 down")
    end(worker, "during")
    time.sleep(45)
    worker.run("ip link set eth0 up")
    assert boss.run("swarmhook job wait during") == "0"

    boss.restart_docker()
    boss.run("docker swarm unlock", keys.split()[0])
    swarm.wait_until_ready()
    assert worker.containers("long") == [container]
    end(worker, "long")
    assert boss.run("swarmhook job wait long") == "0"

    assert logs(swarm, "long") == (["out", "last", "out", "out"], ["err"] * 3)
    assert logs(swarm, "failing") == (["1", "2", "3"], ["oops"])
    assert logs(swarm, "failing", "--tail 2") == (["2", "3"], ["oops"])
    assert {each["name"]: each["exit_status"] for each in boss.report("job ls")["jobs"]} == {
        "long": 0,
        "failing": 3,
        "during": 0,
    }
    wait_for(lambda: boss.run("docker service ls --format '{{.Name}}'") == "swarmhook-relay", "the services to go")
    assert "hunter2" not in boss.run("docker config inspect --pretty $(docker config ls -q)")
    assert worker.run(f"cat {paths.JOBS}/failing.*/1/stderr") == "oops"


def test_nothing_is_lost_while_the_monitor_is_down_and_a_killed_docker_is_no_success(swarm):
    boss, _, _, worker = swarm.nodes
    submit(swarm, "finishes", "", TALKS)
    submit(swarm, "is-stopped", "", TALKS)
    for name in ("finishes", "is-stopped"):
        wait_until(swarm, name, "running")
    worker.run(f"systemctl stop {monitors.UNIT}")
    worker.run(f"docker exec {worker.wait_for_task('finishes')} sh -c 'echo late >/proc/1/fd/1'")
    end(worker, "finishes")
    wait_for(lambda: "Complete" in boss.run("docker service ps finishes"), "swarm to see the end")
    worker.run("kill -9 $(cat /run/docker.pid)")
    swarm.restart(worker)
    worker.run(f"docker container prune --force; systemctl start {monitors.UNIT}")

    assert boss.run("swarmhook job wait finishes") == "0"
    assert logs(swarm, "finishes") == (["out", "late"], ["err"])
    wait_until(swarm, "is-stopped", "running", run=2)
    boss.run("swarmhook job cancel is-stopped")


def test_an_images_health_check_stops_no_job_and_a_second_container_never_starts(swarm):
    boss, _, _, worker = swarm.nodes
    worker.run("docker commit -c 'HEALTHCHECK --interval=100ms --retries=1 CMD false' $(docker create cuda sh) jupyter")
    boss.run(f"swarmhook job run -d --name checked jupyter sh -c {shlex.quote(TALKS)}")
    wait_until(swarm, "checked", "running")
    time.sleep(2)
    assert job(swarm, "checked") == {"state": "running", "run": 1}

    boss.run("docker service scale -d checked=2")
    assert boss.attempt("swarmhook job wait checked").returncode == 130
    assert logs(swarm, "checked") == (["out", "last"], ["err"])


def test_a_long_output_comes_whole_and_one_that_cannot_be_had_is_an_error(swarm):
    boss, _, _, worker = swarm.nodes
    submit(swarm, "chatty", "", "seq 700000")
    boss.run("swarmhook job wait chatty")
    assert boss.run("swarmhook job logs chatty | md5sum") == boss.run("seq 700000 | md5sum")

    with swarm.drained(worker):
        done = boss.attempt("swarmhook job logs chatty")
    assert done.returncode == 1 and f"{paths.JOBS}/chatty." in done.stderr and "on worker" in done.stderr

    wait_for(lambda: worker.containers("swarmhook-relay"), "the relay")
    boss.run("swarmhook job rm chatty")
    assert "chatty" not in worker.run(f"ls {paths.JOBS}")


def test_removing_swarmhook_names_the_live_jobs_and_puts_the_heartbeat_back(swarm):
    boss = swarm.manager
    submit(swarm, "live", "", TALKS)
    on_each(swarm.managers, lambda node: node.run(f"systemctl stop {monitors.UNIT}"))
    said = " ".join(boss.run("swarmhook sync --remove").split())
    assert "The jobs live have not ended" in said and "heartbeat is now 5 s" in said
    assert boss.run("docker config ls -q; docker service ls --format '{{.Name}}'") == "live"
