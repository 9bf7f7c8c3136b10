"""What systemd, a late driver and Docker's own habits do to a task's GPU."""

import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVD
from .driver import CONTROL_NODES
from .host import CDI_SPEC, wait_for
from .swarm import Swarm

FIRST, SECOND, L4 = gpus.t4(0), gpus.t4(1), gpus.l4(2)
ONE_T4 = "-e DOCKER_RESOURCE_GPU_T4=1"


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return module_lab.swarm(a=[FIRST, SECOND, L4])


@pytest.fixture
def a(swarm):
    yield swarm.manager
    swarm.manager.run(f"sh -e /etc/lab/load-driver; rm -f {paths.CORDONS} {paths.INVENTORY}")


def drop_from_spec(node, *dropped):
    spec = node.cdi_spec()
    common = spec["containerEdits"]
    common["deviceNodes"] = [entry for entry in common["deviceNodes"] if entry["path"] not in dropped]
    node.write_cdi_spec(spec)


def test_a_spec_from_early_in_boot_still_gives_every_control_node(a):
    drop_from_spec(a, "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
    assert a.openable_in(a.start(f"{ONE_T4} cuda")) == {FIRST.node, *CONTROL_NODES}
    assert a.attempt("cat /run/toolkit.calls").stdout == ""


def test_nodes_that_nothing_has_made_since_boot_do_not_stop_a_task(a):
    a.run("rm /dev/nvidia-modeset /dev/nvidia-uvm*")
    assert a.gpus_of_run(f"{ONE_T4} cuda") == [FIRST.node]
    (event,) = a.events()
    assert "nvidia-modprobe" in event["message"]


@pytest.mark.parametrize("way", ["cdi", "no spec"])
def test_a_task_keeps_its_gpu_through_daemon_reload(a, way):
    a.run("rm -rf /dev/char" + (f" {CDI_SPEC}" if way == "no spec" else ""))
    container = a.start(f"{ONE_T4} cuda")
    a.run("systemctl daemon-reload")
    assert a.openable_in(container) == {FIRST.node, *CONTROL_NODES}
    assert a.gpus_of(container) == [FIRST.node]


def test_a_hardened_toolkit_in_jit_cdi_mode_delivers(a):
    a.prepend_config("accept-nvidia-visible-devices-envvar-when-unprivileged = false")
    a.run(f"rm {CDI_SPEC}; cat >>{paths.CONFIG}", '[nvidia-container-runtime]\nmode = "jit-cdi"\n')
    assert a.gpus_of_run(f"{ONE_T4} cuda") == [FIRST.node]


def test_another_cards_node_is_taken_away_under_any_name(a):
    container = a.start(f"--device {SECOND.node}:/dev/gpu {ONE_T4} cuda")
    assert a.gpus_of(container) == [FIRST.node] and a.attempt(f"docker exec {container} ls /dev/gpu").returncode


def test_an_image_committed_from_a_task_brings_no_gpu_with_it(swarm, a):
    swarm.service("origin", "gpu_l4=1")
    a.run(f"docker commit {a.wait_for_task('origin')} committed && docker service rm origin")
    swarm.service("copy", "gpu_t4=1", image="committed")
    assert a.gpus_of(a.wait_for_task("copy")) in ([FIRST.node], [SECOND.node])
    assert "comes from the image" in a.events()[-1]["message"] and a.events()[-1]["name"] == "copy.1"

    elsewhere = a.run(f"docker create -e DOCKER_RESOURCE_GPU_L4={gpus.l4(0, 'far').uuid} cuda true")
    a.run(f"docker commit {elsewhere} from-elsewhere")
    assert a.gpus_of_run(f"-e {NVD}=void from-elsewhere") == []


def test_leases_outlive_the_loss_of_their_folder(swarm, a):
    swarm.service("train", "gpu_t4=2")
    task = a.wait_for_task("train")
    a.run(f"rm -r {paths.RUN}")
    assert "held by train.1" in a.refusal_of_run(f"{ONE_T4} cuda")
    assert [holder["container"] for holder in a.holders()] == [task, task]


def test_docker_exec_sees_what_swarm_named_and_the_process_what_it_got(swarm, a):
    a.start(f"-e DOCKER_RESOURCE_GPU_T4={FIRST.uuid} cuda")
    moved = a.start(f"-e DOCKER_RESOURCE_GPU_T4={FIRST.uuid} cuda")
    assert a.env_of(moved)["DOCKER_RESOURCE_GPU_T4"] == SECOND.uuid
    assert a.run(f"docker exec {moved} sh -c 'echo $DOCKER_RESOURCE_GPU_T4 ${NVD}'") == f"{FIRST.uuid} all"


def test_one_refusal_ends_restart_always(a):
    container = a.run("docker run -d --restart always -e DOCKER_RESOURCE_GPU_L4=1 cuda sleep 3600")
    a.run("swarmhook configure --exclude 2")
    a.run(f"kill -9 $(docker inspect -f '{{{{.State.Pid}}}}' {container})")
    wait_for(lambda: a.run(f"docker inspect -f '{{{{.State.Status}}}}' {container}") == "exited", "it to give up")
    assert "is excluded" in a.run(f"docker inspect -f '{{{{.State.Error}}}}' {container}")


@pytest.mark.parametrize("mishap", ["excluded", "lost"])
def test_a_task_whose_card_is_out_gets_another_with_no_restart(swarm, a, mishap):
    daemon = a.read("/run/docker.pid")
    a.gpus_of_run(f"{ONE_T4} cuda")
    if mishap == "excluded":
        a.run("swarmhook configure --exclude 0")
    else:
        a.set_facts("0 lost")
        a.run(f"rm {paths.SNAPSHOT}")
    swarm.service("pair", "gpu_t4=1", options="--replicas 2")
    assert a.gpus_of(a.wait_for_task("pair")) == [SECOND.node]
    error = swarm.error_of("pair", "is excluded" if mishap == "excluded" else "GPU is lost")
    assert "restart" not in error and a.read("/run/docker.pid") == daemon


def test_any_free_gpu_and_deny_all(a):
    a.run("swarmhook configure --unreserved deny-all")
    taken = [a.gpus_of(a.start("-e DOCKER_RESOURCE_GPU=1 cuda")) for _ in range(3)]
    assert sorted(taken) == [[card.node] for card in a.cards]
    for flag in ("--gpus all", f"--device {L4.node}:/dev/gpu"):
        assert "DOCKER_RESOURCE_GPU=1" in a.refusal_of_run(f"{flag} plain")
    assert a.gpus_of_run("-e SWARMHOOK_UNRESERVED=allow cuda") == [card.node for card in a.cards]
    assert a.run("docker run --rm --privileged plain echo fine") == "fine"
    assert a.gpus_of_run("--name curious cuda") == []
    assert [event["name"] for event in a.events() if event["event"] == "denied"] == ["curious"]


def test_the_node_chooses_the_linked_pair(a):
    a.set_facts("0 nvlink 2", "2 nvlink 0")
    a.run(f"rm -f {paths.SNAPSHOT}")
    assert a.gpus_of_run("-e DOCKER_RESOURCE_GPU=1 cuda") == [SECOND.node]
    assert a.gpus_of_run("-e DOCKER_RESOURCE_GPU=2 cuda") == [FIRST.node, L4.node]


def test_a_hung_driver_is_refused_on_the_route_that_would_wait_for_it(a):
    a.run("swarmhook configure")
    a.set_facts("* hang")
    a.run(f"rm -f {paths.SNAPSHOT}; touch {paths.SNAPSHOT}.asked")
    assert a.gpus_of_run(f"{ONE_T4} cuda") == [FIRST.node]
    a.run(f"rm {CDI_SPEC}; touch {paths.SNAPSHOT}.asked")
    assert "the NVIDIA driver does not answer" in a.refusal_of_run(f"{ONE_T4} cuda")


def test_tasks_from_before_a_configure_that_only_reloaded_keep_their_cards(lab):
    (a,) = lab.nodes(None, a=[FIRST, SECOND])
    a.edit_daemon_json(
        default_runtime="nvidia",
        runtimes={"nvidia": {"path": "nvidia-container-runtime"}},
        node_generic_resources=[f"gpu={card.uuid}" for card in a.cards],
    )
    a.write(paths.CONFIG, 'swarm-resource = "DOCKER_RESOURCE_GPU"\n')
    Swarm([a]).service("old", "gpu=1")
    old = a.wait_for_task("old")
    assert a.report("configure --restart")["docker"] == "reload"
    assert a.gpus_of(old) == [FIRST.node]
    assert a.gpus_of_run("-e DOCKER_RESOURCE_GPU=1 cuda") == [SECOND.node]


def test_eight_slow_cards_are_known_from_the_first_start(lab):
    (a,) = lab.nodes(None, a=[gpus.t4(minor) for minor in range(8)])
    a.set_facts(*(f"{row} slow 600" for row in range(8)))
    a.run("swarmhook configure")
    a.start_docker()
    assert len(a.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=8 cuda")) == 8
    assert "needs CUDA 13.0" in a.refusal_of_run(f"{ONE_T4} cuda13")


@pytest.mark.parametrize("form", ["--no-counts", ""])
def test_shares_of_memory_fill_a_cluster_of_mixed_cards(lab, form):
    rtx = gpus.card("NVIDIA GeForce RTX 4090", 24564, 1)
    swarm = lab.swarm(f"--kind gpu_6gb --share 6GB {form}", a=[FIRST, rtx], b=[gpus.t4(0, "b")])
    a, b = swarm.nodes
    swarm.service("small", "gpu_6gb=1", options="--constraint node.hostname==a")
    small = a.wait_for_task("small")
    assert (a.gpus_of(small), a.env_of(small)["SWARMHOOK_GPU_MEMORY_MIB"]) == ([FIRST.node], "6144")
    swarm.service("huge", "gpu_6gb=4")
    assert "this node has 6 GB on GPU 0 and 18 GB on GPU 1 free" in swarm.error_of("huge", "swarmhook: ")
    a.run("docker service rm huge")

    a.run("docker service update --detach --no-resolve-image --constraint-rm node.hostname==a --replicas 8 small")
    assert sorted(map(a.gpus_of, a.wait_for_tasks("small", 5))) == [[FIRST.node]] * 2 + [[rtx.node]] * 3
    b.wait_for_tasks("small", 2)
    assert "no suitable node" in swarm.error_of("small")
