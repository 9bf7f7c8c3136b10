"""Containers that cannot reserve: what each gets, and what it is told."""

import pytest

from ..support.machine import CUDA_IMAGE, NVD
from .test_open_cards import HOOK, L4, T4S, A, B, Docker, nodes_of, reserve

OPEN = "SWARMHOOK_UNRESERVED=open"
TASK = "t" * 25


def run(machine, name, *env, task="", **more):
    return machine.create_from(machine.docker_bundle(name, *CUDA_IMAGE, *env, task=task, **more))


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def store_task(machine, kind, value):
    """As dockerd does, after an older copy whose end has been overwritten."""
    spec = field(1, kind.encode()) + (bytes([2 << 3, value]) if value else b"")
    for number in (2, 3, 2, 2, 3):
        spec = field(number, spec)
    start = field(1, TASK.encode())
    machine.write("/var/lib/docker/swarm/worker/tasks.db", start + b"\xff" * 20 + start + field(2, b"meta") + spec)


def test_a_denied_task_is_told_on_its_stderr_and_no_other_container_is(node):
    task = run(node, "web.1", task=TASK)
    assert (task.visible, task.stdout, task.stderr.count("\n")) == (["void"], "", 1)
    assert "has no GPU" in task.stderr and "--generic-resource" in task.stderr and OPEN in task.stderr
    assert run(node, "quiet.1", f"{NVD}=void", task=TASK).stderr == ""
    assert run(node, "pipeline").stderr == ""


@pytest.mark.parametrize("by_the_node", [False, True])
def test_under_open_the_variable_counts_as_gpus_does(node, by_the_node):
    env = [] if by_the_node else [OPEN]
    if by_the_node:
        node.configure("--unreserved", "open")
    assert reserve(node, "train", f"{T4S}=1").visible == [A]

    assert "GPU 0 is held by train" in run(node, "named", *env, f"{NVD}=0").refusal
    assert run(node, "second", *env, f"{NVD}=1").nodes.count("/dev/nvidia1") == 1
    everything = run(node, "all", *env)
    assert everything.spec["annotations"]["swarmhook.open-cards"] == f"{B},{L4}"
    assert "/dev/nvidia0" not in everything.nodes and everything.stderr == ""
    assert "held by" in reserve(node, "late", "DOCKER_RESOURCE_GPU_L4=1").refusal


def test_with_no_card_open_it_starts_without_one_and_is_told(node):
    reserve(node, "train", "DOCKER_RESOURCE_GPU=3")
    outcome = run(node, "web", OPEN)
    assert (outcome.visible, outcome.nodes) == (["void"], [])
    assert "no GPU is open (GPU 0 is held by train" in outcome.stderr


def test_deny_all_gives_no_open_card(node):
    node.configure("--unreserved", "deny-all")
    assert run(node, "web", OPEN).visible == ["void"]


def test_a_reservation_of_0_gets_every_open_card_of_its_kind(node):
    reserve(node, "train", f"{T4S}=1")
    store_task(node, "gpu_t4", 0)
    assert run(node, "web.1", task=TASK).spec["annotations"]["swarmhook.open-cards"] == B
    store_task(node, "gpu_t4", 1)
    assert run(node, "web.2", task=TASK).visible == ["void"]


@pytest.mark.parametrize(("env", "given"), [((), f"{B},{L4}"), ((f"{NVD}=void",), "void")])
def test_a_request_with_no_count_and_no_id_gets_no_held_card(node, env, given):
    reserve(node, "train", f"{T4S}=1")
    request = {"Capabilities": [["gpu"]]}
    assert run(node, "sdk", *env, hooks=HOOK, host_config={"DeviceRequests": [request]}).env[NVD] == given


@pytest.mark.parametrize(
    ("device_driver", "name"),
    [("nvidia.cdi", "0"), ("cdi", "nvidia.com/gpu=gpu0"), ("cdi", "nvidia.com/gpu=left"), ("cdi", "example.com/gpu=a")],
)
def test_no_driver_or_cdi_name_goes_round_a_lease(node, device_driver, name):
    reserve(node, "train", f"{T4S}=1")
    flags = {"DeviceRequests": [{"Driver": device_driver, "DeviceIDs": [name]}]}
    assert "held by train" in run(node, "other", f"{NVD}=void", linux=nodes_of([0]), host_config=flags).refusal


def test_the_driver_of_the_hook_gets_an_open_card(node):
    reserve(node, "train", f"{T4S}=1")
    flags = {"DeviceRequests": [{"Driver": "nvidia.runtime-hook", "Count": 1}]}
    assert run(node, "other", f"{NVD}=0", hooks=HOOK, host_config=flags).env[NVD] == B


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    ("image", "holds"),
    [("registry.example/nvidia/k8s/dcgm-exporter:4.2.3-ubuntu22.04", False), ("dcgm-exporter/trainer@sha256:0", True)],
)
def test_a_well_known_exporter_sees_every_card_and_holds_none(node, is_new, image, holds):
    bundle = Docker(node, is_new).bundle("watch", -1)
    node.record(bundle.name, "watch", image=image, DeviceRequests=[{"Count": -1, "Capabilities": [["gpu"]]}])
    assert node.create_from(bundle).status == 0
    assert bool(reserve(node, "train", f"{T4S}=2").status) == holds
