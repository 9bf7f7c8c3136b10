"""Shares of a card's memory."""

import json

import pytest

from swarmhook.base import events, paths
from swarmhook.node.choices import Share, parse_share

from ..support import gpus

T4, RTX = gpus.t4(0), gpus.card("NVIDIA GeForce RTX 4090", 24564, 1)
SHARE = "DOCKER_RESOURCE_GPU_6GB"
UNDER_SYSTEMD = {"linux": {"cgroupsPath": "system.slice:docker:abc"}}


@pytest.fixture(params=["uuids", "counts"])
def shared(request, driver):
    driver.plug([RTX, T4], driver="615.10")
    driver.add_cdi_spec()
    driver.configure("--kind", "gpu_6gb", "--share", "6GB", *["--counts"] * (request.param == "counts"))
    return driver


@pytest.mark.parametrize(
    ("text", "share"),
    [
        ("2", Share(slots=2)),
        (" 6 gb ", Share(mib=6144)),
        ("6GiB", Share(mib=6144)),
        ("1.5G", Share(mib=1536)),
        *((text, None) for text in ("0", "257", "0.5GB", "6MB", "GB", "-1", "True", "1e3GB")),
    ],
)
def test_the_forms_of_a_share(text, share):
    assert parse_share(text) == share
    assert not share or parse_share(str(share)) == share


def test_a_task_gets_the_tightest_card_and_is_told_its_share(shared):
    outcome = shared.create(f"{SHARE}={RTX.uuid}::0,{T4.uuid}::0")
    assert (outcome.visible, outcome.env[SHARE]) == ([T4.uuid], T4.uuid)
    assert (outcome.env["SWARMHOOK_GPU_MEMORY_MIB"], outcome.env["SWARMHOOK_GPU_MEMORY_FRACTION"]) == (
        "12288",
        "0.8000",
    )
    assert shared.create(f"{SHARE}=1").env["SWARMHOOK_GPU_MEMORY_FRACTION"] == "0.2501"
    assert "NVIDIA_GPU_MEMORY_LIMIT" not in outcome.env and events.recent(str(shared.root), 5) == []


def test_a_request_that_fits_no_single_card_is_told_the_sizes(shared):
    shared.create(f"{SHARE}=1")
    refusal = shared.create(f"{SHARE}=4").refusal
    assert (
        "asks for 24 GB, which fits on no single card: this node has 18 GB on GPU 0 and 6 GB on GPU 1 free" in refusal
    )


def test_a_share_is_reserved_alone_and_a_whole_card_has_none(shared):
    assert "reserve that kind alone" in shared.create(f"{SHARE}=1", "DOCKER_RESOURCE_GPU=1").refusal
    assert "SWARMHOOK_GPU_MEMORY_MIB" not in shared.create("DOCKER_RESOURCE_GPU=1", "SWARMHOOK_GPU_MEMORY_MIB=1").env


@pytest.fixture
def limited(shared):
    shared.install("nvidia-cdi-hook", "#!/bin/sh\necho '   apply-cuda-memory-limits  Set limits'\n")
    shared.write("/sys/fs/cgroup/cgroup.controllers", "")
    shared.set_choice("limit-memory = true")
    return shared


def test_a_limit_is_set_by_the_toolkits_hook_with_a_request_of_nothing(limited):
    outcome = limited.create(f"{SHARE}=1", "NVIDIA_GPU_MEMORY_LIMITS=99999", **UNDER_SYSTEMD)
    asked = {name: value for name, value in outcome.env.items() if name.startswith("NVIDIA_GPU_MEMORY")}
    assert asked == {"NVIDIA_GPU_MEMORY_REQUEST": "0", "NVIDIA_GPU_MEMORY_LIMIT": "6144"}
    arguments = ["nvidia-cdi-hook", "apply-cuda-memory-limits", "--driver-root", "/", "--gpu-id", T4.uuid]
    assert outcome.spec["hooks"] == {"createRuntime": [{"path": f"{limited.bin}/nvidia-cdi-hook", "args": arguments}]}


def test_a_spec_that_brings_the_hook_gets_no_second_one(limited):
    spec = limited.cdi_spec()
    hook = {"path": "/bin/sh", "args": ["nvidia-cdi-hook", "apply-cuda-memory-limits"]}
    spec["devices"][1]["containerEdits"]["hooks"] = [{"hookName": "createRuntime", **hook}]
    limited.write("/etc/cdi/nvidia.json", json.dumps(spec))
    assert limited.create(f"{SHARE}=1", **UNDER_SYSTEMD).spec["hooks"] == {"createRuntime": [hook]}


OBSTACLES = {
    "driver 615 or later": lambda node: node.plug(node.cards),
    "cgroup v2": lambda node: node.path("/sys/fs/cgroup/cgroup.controllers").unlink(),
    "this node lacks": lambda node: node.install("nvidia-cdi-hook", "#!/bin/sh\n"),
    "systemd cgroup driver": lambda node: None,
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_a_limit_that_can_no_longer_be_set_is_logged_and_the_task_starts(limited, words):
    OBSTACLES[words](limited)
    outcome = limited.create(f"{SHARE}=1", **({} if "systemd" in words else UNDER_SYSTEMD))
    assert outcome.visible == [T4.uuid] and "NVIDIA_GPU_MEMORY_LIMIT" not in outcome.env
    assert words in limited.read(paths.EVENTS)


def test_a_share_under_the_kind_gpu_stays_a_share_while_daemon_json_is_broken(driver):
    driver.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"gpu={T4.uuid}"]}))
    driver.configure("--counts", "--share", "1GB")
    driver.write(paths.DAEMON_JSON, "{,")
    assert driver.create("DOCKER_RESOURCE_GPU=2").env["SWARMHOOK_GPU_MEMORY_MIB"] == "2048"


def test_a_size_that_is_misspelt_refuses_the_tasks_that_depend_on_it(shared):
    shared.write(paths.CONFIG, shared.read(paths.CONFIG).replace('"6GB"', '"6G B"'))
    assert shared.create(f"{SHARE}=1").env["SWARMHOOK_GPU_MEMORY_MIB"] == "6144"
    shared.path(paths.OFFER).unlink()
    assert "share = '6G B'" in shared.create(f"{SHARE}=1").refusal
