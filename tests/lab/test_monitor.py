"""A GPU leaves service and returns under real swarm, with the shipped unit under real systemd."""

import time

import pytest

from ..support import gpus
from . import monitors
from .host import wait_for
from .monitors import UNIT, placeholders, task_states

CARDS = [gpus.t4(minor) for minor in range(3)]


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return monitors.watched_swarm(module_lab, CARDS)


@pytest.fixture
def swarm(module_swarm):
    yield module_swarm
    monitors.reset(module_swarm, CARDS)


def timed(what, condition):
    start = time.monotonic()
    wait_for(condition, what)
    print(f"\n{time.monotonic() - start:.0f} s for {what}")


def start_waiting(swarm, name):
    swarm.service(name, "gpu_t4=1")
    swarm.error_of(name, "insufficient resources")


def refusals(node):
    return [event for event in node.events() if event["event"] == "refused"]


def test_a_card_is_cordoned_fails_and_recovers_and_no_task_suffers(swarm):
    boss, worker = swarm.nodes
    swarm.service("long", "gpu_t4=1")
    long_task = worker.wait_for_task("long")
    bad = next(card for card in worker.cards if [card.node] != worker.gpus_of(long_task))

    worker.run(f"swarmhook cordon {bad.minor} --reason 'loud fan'")
    timed("a placeholder after a cordon", lambda: placeholders(boss) == ["Running"])
    swarm.service("second", "gpu_t4=1")
    assert worker.gpus_of(worker.wait_for_task("second")) != [bad.node]
    start_waiting(swarm, "waiting")

    worker.set_facts(f"{bad.minor} lost")
    monitors.log_xid(worker, bad.minor, 79, "pid='<unknown>', name=<unknown>, GPU has fallen off the bus.")
    monitors.wait_for_state(worker, bad.minor, "failed")
    worker.set_facts()
    monitors.wait_for_state(worker, bad.minor, "cordoned")
    assert task_states(boss, "waiting") == ["Pending"]
    worker.run(f"swarmhook uncordon {bad.minor}")
    timed("the waiting task after an uncordon", lambda: worker.containers("waiting"))
    assert worker.gpus_of(worker.wait_for_task("waiting")) == [bad.node]
    assert len(task_states(boss, "waiting")) == 1

    # Once more, with no command at all.
    boss.run("docker service rm waiting")
    worker.wait_for_tasks("waiting", 0)
    worker.set_facts(f"{bad.minor} recovery 1")
    timed("a placeholder after a fault", lambda: placeholders(boss) == ["Running"])
    start_waiting(swarm, "later")
    worker.set_facts()
    timed("the waiting task after a recovery", lambda: task_states(boss, "later") == ["Running"])
    assert worker.gpus_of(worker.wait_for_task("later")) == [bad.node]

    assert worker.containers("long") == [long_task]
    assert task_states(boss, "long second later") == ["Running"] * 3
    assert refusals(worker) == []


def test_an_evicted_task_waits_for_a_card_that_docker_run_holds(swarm):
    boss, worker = swarm.nodes
    worker.start("--name notebook -e DOCKER_RESOURCE_GPU_T4=2 cuda")
    timed("a placeholder after 'docker run'", lambda: placeholders(boss) == ["Running"])
    swarm.service("train", "gpu_t4=1")
    (held,) = worker.gpus_of(worker.wait_for_task("train"))

    said = " ".join(worker.run(f"swarmhook cordon {held[-1]} --evict --timeout 1").split())
    assert "Stopped train.1." in said
    swarm.error_of("train", "insufficient resources")
    worker.run("docker rm -f notebook")
    timed("the waiting task after 'docker rm'", lambda: worker.containers("train"))
    assert worker.gpus_of(worker.wait_for_task("train")) != [held]
    assert refusals(worker) == []


def test_the_unit_forgets_nothing_and_leaves_docker_alone(lab):
    (node,) = lab.nodes(solo=[gpus.t4(0), gpus.t4(1), gpus.t4(2)])
    node.start_docker()
    monitors.turn_on(node)
    node.start("--name notebook -e DOCKER_RESOURCE_GPU_T4=1 cuda")
    node.run("swarmhook cordon 2 --reason fan")
    monitors.log_xid(node, 1, 62)
    monitors.wait_for_state(node, 1, "failed")

    # Hardening must hide nothing: the monitor finds what doctor finds outside the unit.
    def troubles(findings):
        return [(check, message) for check, status, message in findings if status != "ok"]

    outside = troubles((each["check"], each["status"], each["message"]) for each in node.report("doctor")["checks"])
    node.run(f"systemctl kill --signal KILL {UNIT}; rm /run/swarmhook/report/*")
    report = monitors.wait_for_report(node, lambda report: report.findings, "systemd to start the monitor again")
    assert [card.state for card in report.cards] == ["ready", "failed", "cordoned"]
    assert [holder.name for holder in report.cards[0].holders] == ["notebook"]
    assert report.problems == []
    assert troubles((each.check, each.level, each.message) for each in report.findings) == outside
    assert node.run("swarmhook monitor --once --kernel-log /var/log/lab-kernel.log").startswith("3 GPUs: 1 ready")
    inside = f"nsenter --mount --target $(systemctl show --property MainPID --value {UNIT})"
    writable = node.run(f"{inside} find /etc /usr /run /sys/fs/cgroup /var/lib/swarmhook -maxdepth 0 -writable")
    assert writable == "/var/lib/swarmhook"
    assert "swarmhook" not in node.run("ss --listening --tcp --udp --processes")

    node.run(f"systemctl stop {UNIT}")
    assert node.run(f"systemctl show --property Result --value {UNIT}") == "success"
    assert len(node.holders()) == 1
    node.run(f"systemctl start {UNIT}; systemctl stop docker.service")
    monitors.wait_for_passes(node, 2)
    assert node.attempt("systemctl is-active docker.socket docker.service").stdout.split() == ["active", "inactive"]

    node.reboot()
    monitors.wait_for_state(node, 1, "ready")
    assert [card.state for card in monitors.report_of(node).cards] == ["ready", "ready", "cordoned"]
