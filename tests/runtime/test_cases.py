"""What a container's environment gets it, through the wrapper and through the prestart hook alike."""

import json

import pytest

from swarmhook.base import events, paths

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_HOOK, NVIDIA_RUNTIME

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
T4S = "DOCKER_RESOURCE_GPU_T4"
ABSENT = gpus.t4(7).uuid


@pytest.fixture(params=["create", "prestart"])
def start(request, node):
    return getattr(node, request.param)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ([f"{T4S}={A}"], [A]),
        ([f"{T4S}={A}", *CUDA_IMAGE, f"{NVD}=1"], [A]),
        ([f"{T4S}={A}", f"DOCKER_RESOURCE_GPU_L4={B},{A}"], [A, B, L4]),
        ([f"{T4S}={ABSENT}"], [A]),
        ([f"{T4S}={ABSENT[:12]}"], [A]),
        ([f"{T4S}={A}", "CUDA_VERSION=121"], [A]),
        ([f"{T4S}=1", "DOCKER_RESOURCE_GPU=2"], [A, B, L4]),
        ([f"{T4S}={A}", f"{T4S}={B}"], [B]),
        ([f"{T4S}= {A} ,,{A.upper()},{A.lower()}"], [A]),
        ([f"{T4S}={B[:12]}"], [B]),
        ([f"{T4S}={A}::1"], [A]),
        ([f"{T4S}={A}::0,{A[:12]}::1"], [A]),
        ([f"{T4S}=2"], [A, B]),
        ([f"{T4S}=1", "DOCKER_RESOURCE_GPU_L4=1", "DOCKER_RESOURCE_VRAM=4000"], [A, L4]),
        ([f"{T4S}={A}", "NVIDIA_REQUIRE_CUDA=cuda>=12.6"], [A]),
    ],
)
def test_gets(start, env, expected):
    outcome = start(*env)
    assert outcome.visible == expected
    assert (outcome.stdout, outcome.stderr) == ("", "")
    assert set(outcome.env[T4S].split(",")) <= set(expected)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ([f"DOCKER_RESOURCE_OTHER={A}"], ["DOCKER_RESOURCE_OTHER", "swarm-resources"]),
        ([f"{T4S}={A}", f"DOCKER_RESOURCE_OTHER={B[:12]}::0"], ["DOCKER_RESOURCE_OTHER"]),
        (["DOCKER_RESOURCE_GPU_H100=1"], ["DOCKER_RESOURCE_GPU_H100", T4S]),
        (["DOCKER_RESOURCE_GPU=4"], ["asks for 4 GPUs", "has 3"]),
        (["DOCKER_RESOURCE_GPU_L4=1", f"{T4S}={A},{B},{L4}"], ["draw on the same GPUs"]),
        ([f"{T4S}=all"], ["'all'", "not a GPU UUID"]),
        ([f"{T4S}={A},ALL"], ["'ALL'"]),
        ([f"{T4S}=void"], ["'void'"]),
        ([f"{T4S}="], ["is empty"]),
        ([f"{T4S}=0"], ["count, not an index"]),
        ([f"{T4S}=0,1"], ["'0'"]),
        ([f"{T4S}=1,1"], ["'1'"]),
        ([f"{T4S}=-1"], ["'-1'"]),
        ([f"{T4S}={A}::x"], ["slot"]),
        ([f"{T4S}=GPU-"], ["not a GPU on this node"]),
        ([f"{T4S}={A},{B},{ABSENT}"], [ABSENT, "not a GPU on this node", "no other GPU of that kind is free"]),
        ([f"{T4S}=3"], ["asks for 3 GPUs", "has 2"]),
        ([f"{T4S}={A}", "NVIDIA_REQUIRE_CUDA=cuda>=13.0"], ["CUDA 13.0", "CUDA 12.4"]),
        ([f"{T4S}=$(whoami)\n\x1b[2J"], [r"$(whoami)\n\x1b[2J"]),
    ],
)
def test_is_refused(node, start, env, words):
    outcome = start(*CUDA_IMAGE, *env)
    assert all(word in outcome.refusal for word in words), outcome.stderr
    assert outcome.env[NVD] == "all"  # the spec was not written
    (event,) = events.recent(str(node.root), 5)
    assert (event["event"], f"swarmhook: {event['message']}\n") == ("refused", outcome.stderr)


def test_a_prefix_of_two_gpus_is_refused(node, start):
    node.plug([gpus.Card("Tesla T4", 15360, n, f"GPU-7c1f0a52-000{n}-0000-0000-000000000000") for n in (0, 1)])
    assert "the start of 2 GPUs" in start(f"{T4S}=GPU-7c1f0a52").refusal


def test_a_card_in_mig_mode_is_refused(node, start):
    node.plug(gpus.partitioned_a100s(1))
    assert "MIG mode" in start(f"{T4S}={node.cards[0].uuid}").refusal


@pytest.mark.parametrize(
    "env",
    [
        [],
        ["DOCKER_RESOURCE_VRAM=4000"],
        ["DOCKER_RESOURCE_GPU_MEMORY=4000"],
        ["DOCKER_RESOURCE_AMD=GPU-8d3a1b2c4d5e6f70"],
        ["DOCKER_RESOURCE_GPU=GPU-8d3a1b2c4d5e6f70"],
        [f"CUDA_VISIBLE_DEVICES={A}"],
        CUDA_IMAGE,
    ],
)
def test_is_left_alone(node, start, env):
    node.configure("--unreserved", "allow")
    node.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [*node.resources, "gpu_memory=16000"]}))
    outcome = start(*env)
    assert (outcome.status, outcome.stderr) == (0, "")
    assert (outcome.bundle / "config.json").read_bytes() == (node.bundle(*env) / "config.json").read_bytes()


@pytest.mark.parametrize(
    "setting",
    [
        b'swarm-resources = " A_VAR , DOCKER_RESOURCE_NVIDIA-GPU,"',
        b'swarm-resources = ["A_VAR", "DOCKER_RESOURCE_NVIDIA-GPU"]',
        b'swarm-resource = "A_VAR"\nswarm-resources = "docker_resource_nvidia-gpu"',
        b'\xef\xbb\xbf# saved on Windows\r\n\tswarm-resources="A_VAR,DOCKER_RESOURCE_NVIDIA-GPU"\r\n',
        'swarm-resources = "A_VAR DOCKER_RESOURCE_NVIDIA-GPU"'.encode("utf-16"),
    ],
)
def test_spellings_of_the_setting(node, start, setting):
    node.write(paths.CONFIG, setting)
    assert start(f"A_VAR={B}").visible == [B]
    assert start(f"DOCKER_RESOURCE_NVIDIA-GPU={A}").visible == [A]


def test_broken_settings_refuse_gpu_containers_alone(node, start):
    node.configure("--unreserved", "allow")
    node.write(paths.CONFIG, "\nswarm-resources = DOCKER_RESOURCE_A,DOCKER_RESOURCE_B  # ours\n")
    for env in ([f"{T4S}={A}"], ["DOCKER_RESOURCE_A=1"], CUDA_IMAGE):
        refusal = start(*env).refusal
        assert f"{paths.CONFIG} line 2" in refusal
        assert 'swarm-resources = "DOCKER_RESOURCE_A,DOCKER_RESOURCE_B"' in refusal
    for env in ([], ["DOCKER_RESOURCE_VRAM=4000"], [f"{NVD}=void", "CUDA_VERSION=12"], [f"{NVD}=none"]):
        assert start(*env).status == 0


def test_a_broken_daemon_json_stops_no_task(node, start):
    node.write(paths.DAEMON_JSON, "{,")
    assert start(f"{T4S}={B}").visible == [B]
    assert start(f"{T4S}=1").visible == [A]


@pytest.mark.parametrize("env", [CUDA_IMAGE, ["CUDA_VERSION=9.0"], [f"{NVD}=none"], [f"{NVD}=nvidia.com/gpu=0"]])
def test_deny_writes_void_unless_the_container_opts_out(node, start, env):
    node.configure("--unreserved", "deny")
    assert start(*env).visible == ["void"]
    opted_out = start(*env, "SWARMHOOK_UNRESERVED=allow")
    assert opted_out.went_to in (NVIDIA_RUNTIME, NVIDIA_HOOK) and opted_out.env.get(NVD) != "void"


def test_a_reservation_closes_the_other_routes(node, start):
    mounts = [{"source": "//dev/./null", "destination": f"/var//run/nvidia-container-devices/{B}"}]
    extras = ["NVIDIA_MIG_CONFIG_DEVICES=all", "NVIDIA_MOFED=enabled"]
    outcome = start(f"{T4S}={A}", *extras, mounts=mounts, annotations={"cdi.k8s.io/x": "nvidia.com/gpu=all", "k": "v"})
    assert (outcome.spec["mounts"], outcome.spec["annotations"]) == ([], {"k": "v", "swarmhook.units": A})
    assert set(outcome.env) == {"PATH", T4S, NVD}
    assert "ignored NVIDIA_MOFED" in events.recent(str(node.root), 1)[0]["message"]

    outcome = start(f"{T4S}={B}", *extras, "SWARMHOOK_UNRESERVED=allow")
    assert outcome.env["NVIDIA_MOFED"] == "enabled" and outcome.went_to in (NVIDIA_RUNTIME, NVIDIA_HOOK)


def test_a_held_gpu_is_swapped_and_then_refused(node, start):
    holder = start(f"{T4S}={B}")
    swapped = start(f"{T4S}={B}")
    assert (swapped.visible, swapped.env[T4S]) == ([A], A)
    assert f"held by container {holder.bundle.name}" in start(f"{T4S}={B}").refusal
    assert [event["event"] for event in events.recent(str(node.root), 5)] == ["reassigned", "refused"]


def test_a_count_never_takes_another_model_or_an_excluded_gpu(node, start):
    node.configure("--exclude", "0")
    node.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": ["gpu=2", "gpu_h100=1"]}))
    node.write(paths.CONFIG, node.read(paths.CONFIG).replace(T4S, "DOCKER_RESOURCE_GPU,DOCKER_RESOURCE_GPU_H100"))
    assert "has 0 of that kind" in start("DOCKER_RESOURCE_GPU_H100=1").refusal
    assert start("DOCKER_RESOURCE_GPU=2").visible == [B, L4]


def test_a_kind_that_daemon_json_lacks_never_means_any_gpu(node, start):
    node.configure("--kind", "2=big")
    node.write(paths.DAEMON_JSON, "{,")
    node.write(paths.CONFIG, node.read(paths.CONFIG).replace(T4S, "DOCKER_RESOURCE_SMALL"))
    assert start("DOCKER_RESOURCE_BIG=1").visible == [L4]
    assert "and 0 free" in start("DOCKER_RESOURCE_BIG=1").refusal
    assert "has 0 of that kind" in start("DOCKER_RESOURCE_SMALL=1").refusal


def test_two_slots_of_one_card_are_logged(node, start):
    assert start(f"{T4S}={A}::0,{A}::1").visible == [A]
    assert [event["message"] for event in events.recent(str(node.root), 5)] == [
        "it reserved 2 slots and they are all on one GPU, so it sees 1 GPU"
    ]
