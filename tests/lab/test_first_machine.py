"""What a real machine has and the other tests' nodes lack."""

import json

import pytest

from ..support import gpus
from . import monitors
from .host import wait_for
from .swarm import Swarm, on_each


def test_the_monitors_unit_lets_nvml_make_its_device_nodes(lab):
    (node,) = lab.nodes(a=[gpus.t4(0)])
    node.set_facts("* makes_nodes")
    node.run("rm /dev/nvidiactl")

    monitors.turn_on(node)

    assert monitors.report_of(node).cards[0].health_known
    node.run("test -c /dev/nvidiactl")


def test_a_device_node_keeps_the_hosts_group(lab):
    (node,) = lab.nodes(a=[gpus.t4(0)])
    node.run("chown 0:1002 /dev/nvidia0 /dev/nvidiactl && chmod 660 /dev/nvidia0 /dev/nvidiactl")
    node.write_cdi_spec(gpus.cdi_spec(node.cards))
    node.start_docker()

    def owners(user):
        return node.run(f"docker run --rm -u {user} -e DOCKER_RESOURCE_GPU=1 plain stat -c '%a %u:%g' /dev/nvidia0")

    assert (owners("0"), owners("1000:1000")) == ("660 0:1002", "660 1000:1002")


def own_tasks(manager):
    listing = "docker service ls -q -f label=swarmhook.role | xargs -r docker service ps -q | xargs -r docker inspect"
    return json.loads(manager.attempt(listing).stdout or "[]")


@pytest.mark.parametrize("has_containerd_store", [False, True])
def test_the_relay_and_a_placeholder_ask_no_registry(lab, has_containerd_store):
    boss, worker = nodes = lab.nodes(boss=[], worker=[gpus.t4(0)])
    on_each(
        nodes, lambda node: node.edit_daemon_json(debug=True, features={"containerd-snapshotter": has_containerd_store})
    )
    Swarm(nodes)
    on_each(nodes, monitors.turn_on)
    worker.run("swarmhook cordon 0")

    wait_for(lambda: monitors.placeholders(boss) == ["Running"], "a placeholder")

    assert all("sha256:" in task["Spec"]["ContainerSpec"]["Image"] for task in own_tasks(boss))
    assert "pulling image failed" not in worker.run("journalctl --unit docker --output cat")


def test_a_node_with_another_build_of_the_image_still_gets_its_relay(lab):
    boss, worker = lab.swarm(boss=[], worker=[gpus.t4(0)]).nodes
    worker.run("docker rmi busybox && docker tag plain busybox")
    for node in (boss, worker):
        node.run("mkdir -p /run/swarmhook/report")

    boss.run("swarmhook sync")

    assert worker.containers("swarmhook-relay")
    assert "Nothing needed changing" in boss.run("swarmhook sync")


def test_explain_tells_what_ended_a_job(lab):
    swarm = lab.swarm(boss=[], worker=[gpus.t4(0)])
    boss, worker = swarm.nodes

    def explanation(service):
        report = boss.report(f"explain {service}")
        return "" if report["running"] or report["waiting"] else json.dumps(report)

    swarm.service("restarted", "gpu_t4=1", options="--restart-condition none")
    worker.wait_for_task("restarted")
    swarm.restart(worker)
    said = wait_for(lambda: explanation("restarted"), "the task to end")
    assert "Docker" in said and "Swarm does not restart it" in said and "never started" not in said

    swarm.service("drained", "gpu_t4=1", options="--restart-condition none")
    worker.wait_for_task("drained")
    with swarm.drained(worker):
        wait_for(lambda: "was stopped when worker was drained" in explanation("drained"), "the drain to be named")
