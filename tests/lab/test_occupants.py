"""Who is on each card, what a reload would do to them, and CUDA's start-up, on a real swarm."""

import json
import shutil

import pytest

from ..support import cuda, gpus
from . import driver, images
from .sandbox import wait_for

CARDS = [gpus.t4(0), gpus.l4(1)]


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    swarm = module_lab.swarm("--unreserved allow", manager=[], worker=CARDS)
    swarm.manager.remove_driver()
    return swarm


def messages(node, check, options=""):
    return [each["message"] for each in node.report(f"doctor {options}")["checks"] if each["check"] == check]


def pid_of(node, container):
    return node.run(f"docker inspect --format '{{{{.State.Pid}}}}' {container}")


def test_a_manager_with_no_gpu_is_healthy(swarm):
    assert {each["status"] for each in swarm.manager.report("doctor")["checks"]} == {"ok"}
    assert swarm.manager.report("status")["node"]["problems"] == []


def test_everyone_on_a_card_is_seen_there_and_from_the_manager(swarm):
    manager, worker = swarm.nodes
    assert "set up the service swarmhook-relay" in manager.attempt("swarmhook status --all").stderr
    assert messages(manager, "no-monitor", "--all") == ["it runs no monitor"] * 2  # a warning, and the manager's skip

    swarm.service("ml_train", "gpu_t4=1", options="--container-label com.docker.stack.namespace=ml")
    task = worker.wait_for_task("ml_train")
    ways = {
        "gpus": "--gpus device=0 plain",
        "device": "--device /dev/nvidia0:/dev/gpu plain",
        "privileged": "--privileged plain",
        "image": "cuda",
        "monitoring": "-e SWARMHOOK_UNRESERVED=allow cuda",
    }
    for route, arguments in ways.items():
        worker.start(f"--name by-{route} {arguments}")
    worker.start("--name bystander plain")
    worker.set_facts("0 busy 87", f"0 process {pid_of(worker, task)} 9000", "0 process 1 300")

    def check(t4):
        (holder,) = t4["holders"]
        assert (holder["service"], holder["stack"], holder["memory_used_mib"]) == ("ml_train", "ml", 9000)
        users = {user["route"]: user["name"] or f"{user['user']} {user['command']}" for user in t4["users"]}
        assert users == {**{route: f"by-{route}" for route in ways}, "process": "root systemd"}
        assert t4["utilisation"] == 87

    def reported_gpus():
        worker.run("swarmhook monitor --once")
        return manager.report("status --all")["nodes"][0]["gpus"]

    check(worker.report("status")["node"]["gpus"][0])
    check(wait_for(reported_gpus, "the worker's report")[0])
    warnings = messages(worker, "users")
    assert len(warnings) == 5 and all("which ml_train.1 holds" in message for message in warnings)
    assert messages(manager, "users", "--all") == warnings


def test_doctor_names_just_those_that_a_reload_strips(swarm):
    worker = swarm.nodes[1]
    worker.run("rm -f /dev/char/195:*")
    worker.start("--name unlinked --runtime runc --device /dev/nvidia1 plain")
    worker.start("--name hooked --gpus device=1 plain")
    is_by_cdi = worker.attempt("test -s /run/cdi-hook.calls").returncode == 0  # as Docker 29 serves --gpus
    worker.start("--name reserved -e DOCKER_RESOURCE_GPU_T4=1 cuda")
    names = ["unlinked", "hooked", "reserved"]
    said = " ".join(messages(worker, "cgroups"))
    worker.run("systemctl daemon-reload")
    stripped = [name for name in names if not {card.node for card in CARDS} & worker.openable_in(name)]
    assert [name for name in names if name in said] == stripped
    assert ("hooked" in stripped) != is_by_cdi and "reserved" not in stripped


def test_the_probe_starts_cuda_and_sums_up_without_secrets(swarm, tmp_path):
    worker = swarm.nodes[1]
    library = f"libcuda.so.{gpus.DRIVER}"
    shutil.copy(cuda.library(), tmp_path / library)
    shutil.copy(images.folder() / "files.tar", tmp_path)
    cuda.add_python(tmp_path / "files.tar", {f"{driver.LIBRARY_FOLDER}/libcuda.so.1": library})
    worker.run(f"cp {tmp_path}/{library} {driver.LIBRARY_FOLDER}/")
    worker.run(f"docker import -c 'ENV SIMULATED_CUDA_UUIDS={cuda.uuids_of(CARDS)}' {tmp_path}/files.tar private-image")

    report = worker.report("doctor --probe private-image")
    assert [each["status"] for each in report["checks"] if each["check"] in ("probe", "cuda")] == ["ok"] * 4
    summary = json.dumps(report["summary"])
    assert "NVIDIA L4: CUDA 12.4 started" in summary
    assert not any(secret in summary for secret in ("worker", "private-image", "GPU-", "10.77.", "/etc"))

    worker.run("mv /dev/nvidia-uvm /dev/away")
    failed = {each["check"] for each in worker.report("doctor --probe plain")["checks"] if each["status"] == "fail"}
    worker.run("mv /dev/away /dev/nvidia-uvm")
    assert "uvm" in failed
