"""A service that reserves a GPU type gets that GPU and no other."""

import json
import re

import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVD
from . import supplies
from .conftest import Lab
from .host import CDI_SPEC, wait_for
from .swarm import Swarm

RTX, T4, L4 = gpus.rtx3080(0), gpus.t4(1), gpus.l4(0)
HARDENED = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"


SETUPS = {
    "counts": (supplies.CURRENT, "", False),
    "containerd store": (supplies.CURRENT, "", True),
    "older Docker with uuids": (supplies.OLDER, "--no-counts", False),
}


@pytest.fixture(scope="module", params=SETUPS)
def module_swarm(request):
    engine, choices, has_containerd_store = SETUPS[request.param]
    with Lab(engine) as lab:
        nodes = lab.nodes(choices, a=[RTX], b=[T4, L4])
        for node in nodes:
            node.edit_daemon_json(features={"containerd-snapshotter": has_containerd_store})
        yield Swarm(nodes)


def toolkit_creates(node):
    return node.attempt("grep ' create ' /run/toolkit.calls").stdout.count("\n")


@pytest.mark.parametrize("image", ["cuda", "plain", "legacy"])
def test_each_service_gets_the_gpu_of_its_kind(swarm, image):
    a, b = swarm.nodes
    swarm.service("t4", "gpu_t4=1", image=image)
    swarm.service("rtx", "gpu_rtx3080=1", image=image)
    for node, service, card in ((b, "t4", T4), (a, "rtx", RTX)):
        container = node.wait_for_task(service)
        assert node.gpus_of(container) == [card.node]
        assert node.env_of(container)[NVD] == card.uuid
        assert node.run(f"docker logs {container} 2>&1") == ""
        assert toolkit_creates(node) == 0


def test_two_kinds_give_both_gpus(swarm):
    b = swarm.nodes[1]
    swarm.service("both", "gpu_t4=1", "gpu_l4=1")
    container = b.wait_for_task("both")
    assert b.gpus_of(container) == [L4.node, T4.node]
    assert sorted(b.env_of(container)[NVD].split(",")) == sorted([T4.uuid, L4.uuid])


def test_node_inspect_shows_the_resources(swarm):
    (seen,) = json.loads(swarm.manager.run("docker node inspect b"))
    resources = seen["Description"]["Resources"]["GenericResources"]
    offered = {tuple(resource.values()) for item in resources for resource in item.values()}
    if "counts = true" in swarm.nodes[1].read(paths.CONFIG):
        assert offered == {("gpu_t4", 1), ("gpu_l4", 1)}
    else:
        assert offered == {("gpu_t4", T4.uuid), ("gpu_l4", L4.uuid)}


def test_a_label_constraint_places_a_service(swarm):
    a, b = swarm.nodes
    labels = ("gpu.memory.at-least.16gb", "cuda.at-least.12")
    constraints = " ".join(f"--constraint engine.labels.swarmhook.{label}==true" for label in labels)
    swarm.service("big", image="plain", options=f"--replicas 2 {constraints}")
    b.wait_for_tasks("big", 2)
    assert a.containers("big") == []


@pytest.mark.parametrize("hardening", ["", HARDENED])
@pytest.mark.parametrize("way", ["cdi", "no spec", "legacy mode"])
def test_every_way_of_injecting_delivers(swarm, way, hardening):
    b = swarm.nodes[1]
    b.prepend_config(hardening)
    if way == "no spec":
        b.run(f"rm {CDI_SPEC}")
    if way == "legacy mode":
        b.run(f"cat >>{paths.CONFIG}", '[nvidia-container-runtime]\nmode = "legacy"\n')
    swarm.service("t4", "gpu_t4=1")
    assert b.gpus_of(b.wait_for_task("t4")) == [T4.node]
    assert toolkit_creates(b) == (way != "cdi")


def test_a_spec_that_points_at_another_card_is_not_used(swarm):
    b = swarm.nodes[1]
    b.run(f"sed -i 's/nvidia0/nvidiaX/; s/nvidia1/nvidia0/; s/nvidiaX/nvidia1/' {CDI_SPEC}")
    assert b.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda") == [T4.node]
    assert toolkit_creates(b) == 1


def test_nvidias_own_key_cannot_change_the_outcome(swarm):
    b = swarm.nodes[1]
    b.prepend_config('swarm-resource = "DOCKER_RESOURCE_GPU_L4"')
    b.run(f"rm {CDI_SPEC}")
    assert b.gpus_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda") == [L4.node]  # NVIDIA alone reads "1" as an index


def test_the_gpus_flag_keeps_working(swarm):
    b = swarm.nodes[1]
    assert b.gpus_of_run(f"--gpus device={L4.uuid} plain") == [L4.node]
    # What newer engines make of the flag: device nodes, and `void`.
    assert b.gpus_of_run(f"--device {T4.node} -e {NVD}=void cuda") == [T4.node]


def test_a_refusal_reaches_service_ps(swarm):
    b = swarm.nodes[1]
    b.run(f"sed -i 's/DOCKER_RESOURCE_GPU_T4,//' {paths.CONFIG}")
    swarm.service("t4", "gpu_t4=1")
    error = swarm.error_of("t4", "swarmhook: ")
    assert re.search(r"DOCKER_RESOURCE_GPU_T4=\S+ asks for a GPU but is not listed in swarm-resources", error)
    assert "run 'swarmhook configure'" in error


def test_broken_settings_stop_gpu_tasks_alone(swarm):
    b = swarm.nodes[1]
    running = b.start("--health-cmd true --health-interval 300ms -e DOCKER_RESOURCE_GPU_L4=1 cuda")
    b.write(paths.CONFIG, "swarm-resources = DOCKER_RESOURCE_GPU_T4,DOCKER_RESOURCE_GPU_L4\n")
    swarm.service("t4", "gpu_t4=1")
    swarm.service("web", image="plain", options="--constraint node.hostname==b -e DOCKER_RESOURCE_VRAM=4000")
    assert f"{paths.CONFIG} line 1 is not valid TOML" in swarm.error_of("t4", "swarmhook: ")
    assert b.gpus_of(b.wait_for_task("web")) == []
    wait_for(lambda: b.run(f"docker inspect -f '{{{{.State.Health.Status}}}}' {running}") == "healthy", "health")
    b.run(f"docker stop {running} && docker rm {running}")


def test_an_image_for_a_newer_cuda_is_refused(swarm):
    swarm.service("new", "gpu_t4=1", image="cuda13")
    error = swarm.error_of("new", "swarmhook: ")
    assert "needs CUDA 13.0" in error and "CUDA 12.4" in error
    assert "--constraint engine.labels.swarmhook.cuda.at-least.13==true" in error


def test_the_main_job_on_cgroup_v1(lab):
    swarm = lab.swarm(cgroup_v1=True, a=[RTX], b=[T4, L4])
    b = swarm.nodes[1]
    assert b.run("docker info -f '{{.CgroupVersion}}'") == "1"
    swarm.service("t4", "gpu_t4=1")
    assert b.gpus_of(b.wait_for_task("t4")) == [T4.node]
    assert b.gpus_of_run(f"--gpus device={L4.uuid} plain") == [L4.node]


def test_a_node_with_a_cdi_spec_needs_no_nvidia_runtime(lab):
    (node,) = lab.bare(a=[T4, L4])
    node.install_swarmhook()
    node.run("swarmhook configure")
    node.start_docker()
    assert node.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda") == [T4.node]
    assert node.gpus_of_run("cuda") == []
    assert node.report("doctor")["healthy"]
    node.run(f"rm {CDI_SPEC}")
    assert "install the NVIDIA Container Toolkit" in node.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda")


@pytest.mark.parametrize(("hardening", "form"), [("", ""), (HARDENED, "--no-counts")])
def test_the_hook_install_does_the_main_job(lab, hardening, form):
    swarm = lab.swarm(f"--hook {form}", a=[RTX], b=[T4, L4])
    a, b = swarm.nodes
    b.prepend_config(hardening)
    swarm.service("t4", "gpu_t4=1")
    swarm.service("rtx", "gpu_rtx3080=1", image="plain")
    assert b.gpus_of(b.wait_for_task("t4")) == [T4.node]
    assert a.gpus_of(a.wait_for_task("rtx")) == [RTX.node]
    assert b.gpus_of_run("cuda") == b.gpus_of_run("plain") == []
    assert "is held by t4.1" in b.refusal_of_run(f"-e DOCKER_RESOURCE_GPU_T4={T4.uuid} cuda")
    assert b.report("doctor")["healthy"]

    for way_out in ("--no-hook", "--undo", "--remove"):
        assert "--restart" in a.attempt(f"swarmhook configure {way_out}").stderr
    b.run("swarmhook configure --no-hook --restart")
    assert b.run("docker info -f '{{.DefaultRuntime}}'") == "swarmhook"
    assert b.gpus_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda") == [L4.node]
