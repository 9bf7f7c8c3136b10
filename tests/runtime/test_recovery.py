"""Leases that are worked out from running containers, and what Docker's own records add."""

import json
import shutil
import subprocess

import pytest

from swarmhook.base import events, paths
from swarmhook.runtime.leases import LeaseBook

from ..support import api, gpus
from ..support.dockerd import running_dockerd
from ..support.machine import NVD

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
T4S, L4S = "DOCKER_RESOURCE_GPU_T4", "DOCKER_RESOURCE_GPU_L4"


def running(bundle):
    (bundle / "init.pid").write_text("1")
    return bundle


def leases(node):
    return {lease["container"]: (lease["units"], lease["memory_mib"]) for lease in LeaseBook(str(node.root)).live()}


@pytest.mark.parametrize("choices", [[], ["--share", "2"], ["--share", "6GB"]])
def test_leases_come_back_after_the_run_folder_is_deleted(node, choices):
    node.configure(*choices)
    running(node.create(f"{T4S}=2").bundle)
    before = leases(node)
    shutil.rmtree(node.path(paths.RUN))
    node.create(f"{L4S}=1")
    assert before and leases(node).items() > before.items()


@pytest.mark.parametrize(("first_process", "is_held"), [("cat", True), ("runc:[2:INIT]", False)])
def test_once_docker_has_ended_only_a_container_that_runs_holds_a_card(node, first_process, is_held):
    program = shutil.copy(shutil.which("cat"), node.folder / first_process)
    with subprocess.Popen([program], stdin=subprocess.PIPE) as process:
        with running_dockerd(node):
            bundle = node.create(f"{L4S}=1").bundle
            (bundle / "init.pid").write_text(str(process.pid))
            assert bundle.name in node.create(f"{L4S}=1").refusal
        assert (bundle.name in leases(node)) == is_held
    assert node.create(f"{L4S}=1").visible == [L4]


def test_the_end_of_docker_frees_no_card_of_another_engines_container(node):
    with running_dockerd(node):
        bundle = node.create(f"{L4S}=1").bundle
    assert bundle.name in node.create(f"{L4S}=1").refusal


def card_nodes(*minors):
    return {"linux": {"devices": [{"type": "c", "major": 195, "minor": minor} for minor in minors]}}


@pytest.mark.parametrize(
    ("value", "fields", "left"),
    [(A, {}, B), (B[:12], {}, A), ("1", {}, A), ("1", card_nodes(0), B), ("1", card_nodes(0, 1, 2), B)],
)
def test_a_task_from_before_swarmhook_keeps_its_card(node, value, fields, left):
    earlier = running(node.bundle(f"{T4S}={value}", **fields))
    assert node.create(f"{T4S}=1").visible == [left]
    assert earlier.name in node.create(f"{T4S}=1").refusal


def test_only_running_containers_with_gpus_are_recovered(node):
    node.bundle(f"{T4S}={A}")  # its own create is yet to come
    running(node.bundle(f"{T4S}={A}", "SWARMHOOK_PLACEHOLDER=1"))
    plain = running(node.bundle("DOCKER_RESOURCE_SSD=1"))
    assert node.create(f"{T4S}={A}").visible == [A]

    # It is read once, and again only when more variables count as reservations.
    (plain / "config.json").write_text(json.dumps({"process": {"env": [f"{T4S}={B}"]}}))
    node.create(f"{L4S}=1")
    assert plain.name not in leases(node)
    node.configure("--kind", "2=big")
    assert plain.name in node.create(f"{T4S}=1").refusal


def test_resolve_counts_a_container_without_a_lease_and_writes_none(node):
    running(node.bundle(f"{T4S}={A}"))
    assert json.loads(node.cli("resolve", node.bundle(f"{T4S}=1"), "--json").stdout)["gpus"] == [B]
    assert leases(node) == {}


@pytest.mark.parametrize("since", [-(10**30), 10**30])
def test_a_lease_with_an_absurd_time_still_holds(node, since):
    node.create(f"{L4S}=1")
    (path,) = node.path(paths.LEASES).iterdir()
    path.write_text(json.dumps({**json.loads(path.read_text()), "since": since}))
    assert "held by" in node.create(f"{L4S}=1").refusal
    (holder,) = json.loads(node.cli("status", "--json").stdout)["node"]["gpus"][2]["holders"]
    assert holder["since"] == ""


def create_in_docker(node, name, *env):
    """With a record where Docker keeps one."""
    bundle = node.bundle()
    folder = f"/var/lib/docker/containers/{bundle.name}"
    labels = {"com.docker.swarm.task.id": "t1"}
    node.write(
        f"{folder}/config.v2.json",
        json.dumps({"Name": f"/{name}.t1", "Image": "sha256:ab", "Config": {"Labels": labels}}),
    )
    mounts = [{"source": str(node.path(f"{folder}/hosts")), "destination": "/etc/hosts"}]
    shutil.copy(node.bundle(*env, mounts=mounts) / "config.json", bundle)
    return node.create_from(bundle)


def test_messages_name_tasks(node):
    create_in_docker(node, "train.1", f"{L4S}=1")
    assert "(held by train.1)" in create_in_docker(node, "infer.2", f"{L4S}=1").refusal
    assert events.recent(str(node.root), 1)[0]["name"] == "infer.2"


ELSEWHERE = gpus.l4(5).uuid


@pytest.mark.parametrize(
    ("own", "image", "visible", "asks"),
    [
        ([f"{T4S}={A}"], [f"{L4S}={L4}", f"{NVD}=all"], [A], True),
        ([f"{T4S}=1"], [f"{L4S}=1", f"{NVD}=all"], [A], True),
        ([f"{L4S}=1", f"{T4S}=1"], [f"{L4S}=1", f"{NVD}=all"], [A, L4], True),
        ([f"{NVD}=void"], [f"{L4S}={ELSEWHERE}"], ["void"], True),
        ([f"{NVD}=void"], ["DOCKER_RESOURCE_GPU_H100=1"], ["void"], True),
        ([f"{L4S}={ELSEWHERE}"], [], [L4], True),
        ([f"{L4S}=1", f"{T4S}=1"], [f"{L4S}=1", f"{T4S}=1"], [A, L4], True),
        ([f"{L4S}=1"], [f"{L4S}=1"], [L4], False),
    ],
)
def test_a_variable_left_in_a_committed_image_is_no_reservation(node, own, image, visible, asks):
    own_names = [entry.partition("=")[0] for entry in own]
    env = [*own, *(entry for entry in image if entry.partition("=")[0] not in own_names)]
    node.path("/var/run").mkdir(parents=True, exist_ok=True)
    node.path("/var/run/docker.sock").symlink_to(node.folder / "docker.sock")
    replies = {"images/sha256:ab/json": {"Config": {"Env": ["PATH=/usr/bin:/bin", *image]}}}
    with api.serve(node.folder / "docker.sock", **replies) as server:
        assert create_in_docker(node, "task", *env).visible == visible
    assert bool(server.calls) == asks
