"""Exactly the reserved GPUs, even when swarm gets it wrong."""

import json

import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVD
from .conftest import Lab
from .host import CDI_SPEC, wait_for

T4S = [gpus.t4(minor) for minor in range(4)]
FIRST, SECOND = T4S[:2]
ALL = [card.node for card in T4S]


@pytest.fixture(scope="module", params=["--no-counts", ""], ids=["uuids", "counts"])
def module_swarm(request):
    with Lab() as lab:
        yield lab.swarm(request.param, a=T4S)


def advertise(lab, resources, listed, cards=T4S):
    """A one-node swarm whose resources were written by hand after `configure`."""
    swarm = lab.swarm(a=cards)
    swarm.manager.run(f"rm {paths.OFFER}")
    swarm.manager.edit_daemon_json(node_generic_resources=resources)
    swarm.manager.write(paths.CONFIG, f'swarm-resources = "{listed}"\n')
    swarm.restart(swarm.manager)
    return swarm, swarm.manager


def test_after_a_manager_restart_a_held_gpu_is_not_given_again(lab):
    swarm = lab.swarm("--no-counts", a=[], b=[FIRST, SECOND])
    a, b = swarm.nodes
    for name in ("early", "holder"):
        swarm.service(name, "gpu_t4=1")
        container = b.wait_for_task(name)
    assert b.gpus_of(container) == [SECOND.node]
    a.run("docker service rm early")
    b.wait_for_tasks("early", 0)
    swarm.restart(a)

    swarm.service("late", "gpu_t4=1")
    late = b.wait_for_task("late")
    assert b.gpus_of(late) == [FIRST.node]
    assert b.env_of(late)["DOCKER_RESOURCE_GPU_T4"] == FIRST.uuid
    assert b.containers("holder") == [container]
    assert [event["event"] for event in b.report("status")["node"]["events"]] == ["reassigned"]
    booked_twice = {"node": "b", "gpu": SECOND.uuid, "tasks": ["holder.1", "late.1"]}
    assert a.report("status")["cluster"]["double_booked"] == [booked_twice]


def test_an_advertised_count_gives_gpus_that_no_one_holds(lab):
    swarm, a = advertise(lab, ["gpu=3"], "DOCKER_RESOURCE_GPU", T4S[:3])
    swarm.service("one", "gpu=1")
    one = a.gpus_of(a.wait_for_task("one"))
    swarm.service("two", "gpu=2")
    two = a.gpus_of(a.wait_for_task("two"))
    assert (one, two) == (ALL[:1], ALL[1:3])


def test_one_gpu_under_two_kinds_has_one_holder(lab):
    resources = [f"x={FIRST.uuid}", f"y={FIRST.uuid}", f"y={SECOND.uuid}", f"z={FIRST.uuid}"]
    swarm, a = advertise(lab, resources, "DOCKER_RESOURCE_X,DOCKER_RESOURCE_Y,DOCKER_RESOURCE_Z")
    swarm.service("x", "x=1")
    holder = a.wait_for_task("x")
    swarm.service("y", "y=1")
    swarm.service("z", "z=1")
    assert a.gpus_of(a.wait_for_task("y")) == [SECOND.node]
    assert "held by x.1" in swarm.error_of("z", "swarmhook: ")
    assert a.gpus_of(holder) == [FIRST.node]


def test_shortened_uuids_are_completed(lab):
    swarm, a = advertise(lab, [f"NVIDIA-GPU={SECOND.uuid[:12]}"], "DOCKER_RESOURCE_NVIDIA-GPU")
    swarm.service("old", "NVIDIA-GPU=1")
    assert a.gpus_of(a.wait_for_task("old")) == [SECOND.node]


@pytest.mark.parametrize("form", ["--no-counts", ""])
def test_slots_spread_tasks_over_the_cards(lab, form):
    swarm = lab.swarm(f"--share 2 {form}", a=[FIRST, SECOND])
    a = swarm.manager
    swarm.service("shared", "gpu_t4=1", options="--replicas 2")
    assert sorted(map(a.gpus_of, a.wait_for_tasks("shared", 2))) == [[FIRST.node], [SECOND.node]]
    a.run("docker service scale -d shared=5")
    assert sorted(map(a.gpus_of, a.wait_for_tasks("shared", 4))) == [[FIRST.node]] * 2 + [[SECOND.node]] * 2
    assert "no suitable node" in swarm.error_of("shared")
    assert "is held by shared." in a.refusal_of_run(f"-e DOCKER_RESOURCE_GPU_T4={FIRST.uuid} cuda")


def test_a_variable_set_by_hand_does_not_get_a_held_gpu(swarm):
    a = swarm.manager
    swarm.service("holder", "gpu_t4=1")
    holder = a.wait_for_task("holder")
    swarm.service("forged", options=f"-e DOCKER_RESOURCE_GPU_T4={a.env_of(holder)[NVD]}")
    (got,) = a.gpus_of(a.wait_for_task("forged"))
    assert [got] != a.gpus_of(holder)


def test_counts_work_without_swarm(swarm):
    a = swarm.manager
    first, second = (a.start(f"-e DOCKER_RESOURCE_GPU_T4={count} cuda") for count in (1, 2))
    assert (a.gpus_of(first), a.gpus_of(second)) == (ALL[:1], ALL[1:3])
    assert "asks for 2 GPUs but this node has 4 of that kind and 1 free" in a.refusal_of_run(
        "-e DOCKER_RESOURCE_GPU_T4=2 cuda"
    )
    assert "asks for 5 GPUs but this node has 4" in a.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=5 cuda")
    a.run("swarmhook configure --exclude 3")
    assert "has 3 of that kind and 0 free" in a.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda")


MAGIC_MOUNT = f"--mount type=bind,src=/dev/null,dst=/var/run/nvidia-container-devices/{SECOND.uuid}"


def test_deny_closes_the_routes_of_an_image_or_a_service(swarm):
    a = swarm.manager
    a.prepend_config("accept-nvidia-visible-devices-as-volume-mounts = true")
    a.run("swarmhook configure --unreserved allow")
    routes = {"cuda": ALL, "legacy": ALL, f"-e {NVD}=1 plain": [SECOND.node], f"{MAGIC_MOUNT} plain": [SECOND.node]}
    assert {route: a.gpus_of_run(route) for route in routes} == routes
    a.run("swarmhook configure --unreserved deny")
    assert {route: a.gpus_of_run(route) for route in routes} == dict.fromkeys(routes, [])  # noqa: RUF024
    assert a.gpus_of_run("--gpus device=1 cuda") == [SECOND.node]

    swarm.service("idle")
    swarm.service("monitor", options="--mode global -e SWARMHOOK_UNRESERVED=allow")
    assert a.gpus_of(a.wait_for_task("idle")) == []
    assert a.gpus_of(a.wait_for_task("monitor")) == ALL


@pytest.mark.parametrize("has_spec", [True, False])
def test_a_reservation_gets_nothing_beyond_it(swarm, has_spec):
    a = swarm.manager
    a.prepend_config("accept-nvidia-visible-devices-as-volume-mounts = true")
    if not has_spec:
        a.run(f"rm {CDI_SPEC}")
    greedy = f"{MAGIC_MOUNT} --gpus all --device {ALL[2]} --annotation cdi.k8s.io/x=nvidia.com/gpu=3"
    assert a.gpus_of_run(f"{greedy} -e SWARMHOOK_UNRESERVED=allow -e DOCKER_RESOURCE_GPU_T4=1 cuda") == [FIRST.node]


def test_no_lease_outlives_its_container(swarm):
    a = swarm.manager
    everything = "-e DOCKER_RESOURCE_GPU_T4=4 cuda"
    assert "not found" in a.attempt(f"docker run --rm {everything} no-such-program").stderr
    assert a.holders() == []

    container = a.start(everything)
    a.run(f"docker restart {container}")
    assert a.gpus_of(container) == ALL
    assert len(a.holders()) == 4
    a.run(f"docker stop {container}")
    assert a.holders() == []

    # We are killed at the last moment, with the lease already taken.
    a.write("/run/killer/nvidia-container-runtime", "#!/bin/sh\nkill -9 $$\n")
    a.run(f"chmod +x /run/killer/*; cp /run/killer/* /usr/local/sbin/; mv {CDI_SPEC} /run/spec")
    killed = a.attempt(f"docker run --rm {everything} true")
    a.run(f"rm /usr/local/sbin/nvidia-container-runtime; mv /run/spec {CDI_SPEC}")
    assert killed.returncode and a.holders() == []

    a.start(everything)
    a.run("kill -9 $(cat /run/docker.pid); systemctl stop docker.socket docker")  # or systemd starts it again
    assert len(a.holders()) == 4  # the container is still running
    swarm.restart(a)
    assert a.gpus_of_run(everything) == ALL


def test_short_jobs_on_a_full_node_are_never_refused_and_never_overlap(swarm):
    a = swarm.manager
    a.run("mkdir -p /run/jobs")
    # mkdir is atomic, so it fails if another job is inside with the same GPU.
    hold = "gpu=$(basename /dev/nvidia[0-9]*); mkdir $gpu || echo >>overlap; sleep .1; rmdir $gpu"
    job = f"sh -c 'cd /jobs; {hold}; echo >>done'"
    options = "--mode replicated-job --replicas 100 --max-concurrent 8 --mount type=bind,src=/run/jobs,dst=/jobs"
    swarm.service("jobs", "gpu_t4=1", options=options, command=job)
    wait_for(lambda: int(a.attempt("wc -l </run/jobs/done").stdout or 0) >= 100, "100 jobs", seconds=900)
    assert a.run("ls /run/jobs") == "done"
    assert a.events() == []


def test_rolling_updates_on_a_full_node_are_never_refused(swarm):
    a = swarm.manager
    swarm.service("full", "gpu_t4=1", options="--replicas 4 --update-parallelism 2 --update-monitor 1ms")
    seen = set(a.wait_for_tasks("full", 4))
    for _ in range(3):
        a.run("docker service update --detach --force --no-resolve-image full")
        wait_for(lambda: len(set(a.containers("full")) - seen) == 4, "the update")
        current = a.containers("full")
        assert sorted(node for container in current for node in a.gpus_of(container)) == ALL
        seen.update(current)
    assert a.events() == []


@pytest.mark.parametrize("form", ["--no-counts", ""])
def test_mig_slices_are_reserved_by_profile(lab, form):
    cards = gpus.partitioned_a100s(1)
    swarm = lab.swarm(form, a=cards)
    a = swarm.manager
    swarm.service("slices", "gpu_a100_40gb_mig_1g_5gb=1", options="--replicas 2")
    given = {a.env_of(container)[NVD] for container in a.wait_for_tasks("slices", 2)}
    assert given == {card.uuid for card in cards[1:]}
    assert cards[0].uuid not in json.dumps(json.loads(a.read(paths.DAEMON_JSON)))
