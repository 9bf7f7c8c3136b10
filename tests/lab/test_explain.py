"""explain, with each cause brought about on a real swarm."""

import re

import pytest

from ..support import gpus
from . import manager
from .host import wait_for

RTX, T4, L4 = gpus.rtx3080(0), gpus.t4(0), gpus.l4(1)


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return module_lab.swarm(a=[RTX], b=[T4, L4])


def explained(swarm, service, reason, on="b"):
    """The message and the advice, once swarm has got far enough for that reason to be given."""

    def look():
        report = swarm.manager.report(f"explain {service}")
        (verdict,) = (verdict for verdict in report["nodes"] if verdict["node"] == on)
        return verdict["reason"] == reason and (verdict["message"], " ".join(report["advice"]))

    return wait_for(look, f"{service} to be explained as {reason}")


def follow(swarm, advice):
    command = re.search(r"'(docker [^']+)'", advice)[1]
    swarm.manager.run(command.replace("service update", "service update --detach --no-resolve-image"))


def test_explain_a_misspelt_kind(swarm):
    swarm.service("s", "GPU_T4=1")
    message, advice = explained(swarm, "s", "not-advertised")
    assert message == "does not advertise GPU_T4 (nearest: gpu_t4)"
    assert swarm.manager.attempt("swarmhook explain s").returncode == 1
    follow(swarm, advice)
    assert explained(swarm, "s", "running") == ("runs 1 task", "")
    assert "Nothing" in swarm.manager.run("swarmhook explain s")


def test_explain_held_and_too_few(swarm):
    swarm.service("holder", "gpu_t4=1")
    swarm.nodes[1].wait_for_task("holder")
    swarm.service("s", "gpu_t4=1")
    swarm.service("wide", "gpu_l4=2")
    assert explained(swarm, "s", "held")[0] == "has 0 of 1 gpu_t4 free; held by holder.1"
    assert "reserve 1 or fewer" in explained(swarm, "wide", "too-few")[1]


def test_explain_too_little_memory(swarm):
    swarm.service("s", "gpu_t4=1", options="--reserve-memory 100TB")
    message, advice = explained(swarm, "s", "no-room")
    assert message == "has too little unreserved memory" and "Reserve less memory" in advice


def test_explain_a_limit_of_replicas_per_node(swarm):
    swarm.service("s", image="plain", options="--replicas 3 --replicas-max-per-node 1")
    message, advice = explained(swarm, "s", "max-replicas")
    assert message == "has the limit of 1 per node" and "Raise --replicas-max-per-node" in advice


def test_explain_a_constraint(swarm):
    swarm.service("s", "gpu_t4=1", options="--constraint node.role==manager")
    message, advice = explained(swarm, "s", "constraint")
    assert message == "the constraint node.role==manager excludes it (it has worker)"
    follow(swarm, advice)
    explained(swarm, "s", "running")


def test_explain_a_host_port_that_is_taken(swarm):
    port = "--publish mode=host,published=8000,target=8000"
    swarm.service("web", "gpu_l4=1", options=port)
    swarm.nodes[1].wait_for_task("web")
    swarm.service("s", "gpu_t4=1", options=port)
    swarm.error_of("s", "host-mode port")
    message, advice = explained(swarm, "s", "port")
    assert message == "has its host port 8000/tcp taken by web.1" and "host-mode port already in use" in advice


def test_explain_an_image_for_another_architecture(swarm):
    swarm.service("holder", "gpu_t4=1")
    swarm.nodes[1].wait_for_task("holder")
    swarm.service("s", "gpu_t4=1")
    # The CLI would take these from the image's registry.
    with manager.api_of(swarm.manager) as api:
        service = api.inspect_service("s")
        template = {"Placement": {"Platforms": [{"Architecture": "s390x", "OS": "linux"}]}}
        api.update_service("s", service["Version"]["Index"], template, fetch_current_spec=True)
    message, advice = explained(swarm, "s", "platform")
    assert "only for linux/s390x" in message and "holder" not in advice


def test_explain_a_queued_job_and_a_service_on_an_old_kind(swarm):
    swarm.service("queue", "gpu_t4=1", options="--mode replicated-job --replicas 2")
    swarm.error_of("queue", "insufficient resources")
    advice = explained(swarm, "queue", "held")[1]
    assert "waits its turn" in advice and "insufficient resources" in advice and "--share" not in advice
    swarm.manager.run("docker service rm queue")
    swarm.service("s", "NVIDIA-GPU=1")
    follow(swarm, explained(swarm, "s", "not-advertised")[1])
    wait_for(lambda: swarm.manager.report("explain s")["ok"], "the service to run")


def test_explain_a_container_that_never_started(swarm):
    swarm.service("s", "gpu_t4=1", command="absent")
    message, advice = explained(swarm, "s", "failed")
    assert "never started" in message and "Check its command" in advice and "logs" not in advice


def test_explain_a_crash_after_a_logged_warning(swarm):
    swarm.service("s", "gpu_rtx3080=1", options="--env CUDA_VISIBLE_DEVICES=1", command="false")
    advice = explained(swarm, "s", "failed", on="a")[1]
    assert advice.startswith("CUDA_VISIBLE_DEVICES is '1'") and "a logged this when it started" in advice


def test_explain_a_label_taken_for_a_card(swarm):
    swarm.service("s", "gpu_t4=1", options="--constraint engine.labels.swarmhook.gpu.model.l4==true")
    advice = explained(swarm, "s", "running")[1]
    assert "a label describes a node" in advice
    follow(swarm, advice)
    assert swarm.manager.report("explain s")["wants"] == {"gpu_l4": 1}


def test_explain_a_drained_or_down_node(swarm):
    a, b = swarm.nodes
    a.run("docker node update --availability drain b")
    swarm.service("s", "gpu_t4=1")
    follow(swarm, explained(swarm, "s", "drained")[1])
    explained(swarm, "s", "running")
    b.stop_docker()
    try:
        assert explained(swarm, "s", "down")[0] == "is down"
    finally:
        swarm.restart(b)


def test_explain_a_start_first_update(swarm):
    swarm.service("s", "gpu_t4=1", options="--update-order start-first")
    old = swarm.nodes[1].wait_for_task("s")
    swarm.manager.run("docker service update --detach --no-resolve-image --force s")
    message, advice = explained(swarm, "s", "start-first")
    assert "its own predecessor, s.1" in message
    follow(swarm, advice)
    wait_for(lambda: swarm.nodes[1].containers("s") not in ([], [old]), "the new task")


def test_explain_a_reservation_of_zero(lab):
    swarm = lab.swarm("--no-counts", b=[T4])
    swarm.service("greedy", "gpu_t4=0")
    advice = explained(swarm, "greedy", "running")[1]
    assert "reserves 0 of gpu_t4" in advice
    swarm.service("s", "gpu_t4=1")
    assert "which reserved 0" in explained(swarm, "s", "held")[0]
    follow(swarm, advice)
    assert swarm.manager.report("explain greedy")["wants"] == {"gpu_t4": 1}


def test_explain_a_refusal_and_a_crash(swarm):
    swarm.service("s", "gpu_t4=1", image="cuda13")
    swarm.service("crash", "gpu_l4=1", command="false")
    message = explained(swarm, "s", "refused")[0]
    assert message == "swarmhook refused it: " + swarm.nodes[1].events()[0]["message"]
    assert "non-zero exit" in explained(swarm, "crash", "failed")[0]


def test_explain_on_a_worker_and_through_a_context(swarm):
    a, b = swarm.nodes
    swarm.service("s", "gpu_t4=1")
    done = b.attempt("swarmhook explain s")
    assert done.returncode == 1 and "run this on a manager" in done.stderr
    a.run("docker context create elsewhere --docker host=unix:///run/absent.sock")
    assert "is not running" in a.attempt("docker context use elsewhere; swarmhook explain s").stderr
    assert "reserves gpu_t4=1" in a.attempt("DOCKER_HOST=unix:///run/docker.sock swarmhook explain s").stdout
    a.run("docker context use default")


def test_explain_a_request_that_fits_no_single_card(lab):
    swarm = lab.swarm("--kind gpu_1gb --share 1GB", b=[gpus.t4(0), gpus.t4(1)])
    swarm.service("holder", "gpu_1gb=10", options="--replicas 2")
    manager.wait_for_running(swarm, "holder", 2)
    swarm.service("s", "gpu_1gb=8")
    sizes = "4 GB on GPU 0 and 4 GB on GPU 1 free"
    assert sizes in explained(swarm, "s", "refused")[0]
    swarm.manager.run("swarmhook monitor --once && swarmhook sync")
    message, advice = explained(swarm, "s", "no-single-card")
    assert sizes in message and "at most 4" in advice
