"""Upgrading the package under running tasks."""

import json

import pytest

from swarmhook import __version__
from swarmhook.runtime import paths

from ..support import gpus, skips
from . import packages
from .conftest import require
from .host import wait_for
from .swarm import Swarm

FIRST, SECOND, L4 = gpus.t4(0), gpus.t4(1), gpus.l4(2)
# One failed check ends the task, and each check passes through the front script.
STRICT_HEALTH = "--health-cmd true --health-interval 300ms --health-retries 1"


@pytest.fixture(scope="module")
def first_release():
    require("dpkg-deb", "git", "make")
    if not packages.history_has_the_first_release():
        pytest.skip(f"{skips.CANNOT_BE_HAD}: this checkout's history lacks commit {packages.FIRST_RELEASE}")
    return packages.of_the_first_release()


def last_health_check(node, container):
    health = json.loads(node.run(f"docker inspect -f '{{{{json .State.Health}}}}' {container}"))
    assert health["Status"] == "healthy"
    return health["Log"][-1]["End"]


def test_a_node_of_the_first_release_is_upgraded_under_its_tasks(lab, first_release, deb):
    (a,) = lab.bare(a=[FIRST, SECOND, L4])
    a.run(f"dpkg -i {first_release} && swarmhook configure --share gpu_l4=2 --unreserved deny")
    a.run("systemctl enable swarmhook-refresh")
    swarm = Swarm([a])
    swarm.service("train", "gpu_t4=1", options=STRICT_HEALTH)
    swarm.service("infer", "gpu_l4=1")
    train, infer = a.wait_for_task("train"), a.wait_for_task("infer")
    wait_for(lambda: a.run("docker ps -q --filter health=healthy"), "the first health check")
    old_front, old_daemon_json = a.read(paths.RUNTIME_FRONT), a.read(paths.DAEMON_JSON)
    docker_pid = a.read("/run/docker.pid")

    def check_the_node():
        assert (a.containers("train"), a.containers("infer")) == ([train], [infer])
        assert (a.gpus_of(train), a.gpus_of(infer)) == ([FIRST.node], [L4.node])
        checked = last_health_check(a, train)
        wait_for(lambda: last_health_check(a, train) != checked, "another health check")
        # The old leases still count, for a whole card and for a slot.
        assert sorted(holder["container"] for holder in a.holders()) == sorted([train, infer])
        assert a.gpus_of_run(f"-e DOCKER_RESOURCE_GPU_T4={FIRST.uuid} cuda") == [SECOND.node]
        a.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=2 cuda")
        assert a.gpus_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda") == [L4.node]
        a.refusal_of_run("-e DOCKER_RESOURCE_GPU_L4=2 cuda")
        assert a.gpus_of_run("cuda") == []
        assert a.report("doctor")["healthy"]

    a.run(f"dpkg -i {deb}")
    assert a.run("swarmhook --version").endswith(f" {__version__}")
    assert a.read(paths.RUNTIME_FRONT) == old_front
    check_the_node()

    assert a.report("configure --restart")["docker"] == "nothing"
    assert (a.read(paths.DAEMON_JSON), a.read("/run/docker.pid")) == (old_daemon_json, docker_pid)
    check_the_node()
    assert a.attempt("systemctl is-enabled swarmhook-refresh swarmhook-monitor").stdout == "enabled\ndisabled\n"

    a.run("docker service update --detach --force --no-resolve-image infer")
    wait_for(lambda: a.containers("infer") not in ([], [infer]), "a task that the new release starts")
    assert a.gpus_of(a.wait_for_task("infer")) == [L4.node]


def test_an_upgrade_restarts_a_running_monitor_and_starts_no_other(lab, deb):
    (a,) = lab.bare(a=[FIRST])
    a.run(f"dpkg -i {deb} && swarmhook configure")
    a.start_docker()

    def monitor_pid():
        return int(a.run("systemctl show --property MainPID --value swarmhook-monitor"))

    a.run(f"systemctl enable --no-reload swarmhook-monitor && dpkg -i {deb}")
    assert monitor_pid() == 0
    a.run("systemctl start swarmhook-monitor")
    before = monitor_pid()
    a.run(f"dpkg -i {deb}")
    assert monitor_pid() not in (0, before)
    # A daemon-reload can take the GPUs from containers that are running.
    assert "Reloading" not in a.run("journalctl --sync; journalctl --output cat _PID=1")
