"""Upgrading the package under running tasks."""

import json

import pytest

from swarmhook import __version__
from swarmhook.base import paths

from ..support import gpus, skips
from . import packages, supplies
from .conftest import Lab, require
from .host import wait_for
from .swarm import Swarm, on_each
from .test_jobs import end, submit

FIRST, SECOND, L4 = gpus.t4(0), gpus.t4(1), gpus.l4(2)
# One failed check ends the task, and each check passes through the front script.
STRICT_HEALTH = "--health-cmd true --health-interval 300ms --health-retries 1"


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0"])
def earlier_release(request):
    """One that advertised UUIDs."""
    return package_of(request.param)


def package_of(release):
    require("dpkg-deb", "git", "make")
    commit = packages.RELEASES[release]
    if not packages.history_has(commit):
        pytest.skip(f"{skips.CANNOT_BE_HAD}: this checkout's history lacks commit {commit}")
    return packages.of_the_commit(commit)


@pytest.fixture
def lab():
    """With the Docker that the earlier releases were made on."""
    with Lab(supplies.OLDER) as lab:
        yield lab


def last_health_check(node, container):
    health = json.loads(node.run(f"docker inspect -f '{{{{json .State.Health}}}}' {container}"))
    assert health["Status"] == "healthy"
    return health["Log"][-1]["End"]


def test_a_node_of_an_earlier_release_is_upgraded_under_its_tasks(lab, earlier_release, deb):
    (a,) = lab.bare(a=[FIRST, SECOND, L4])
    a.run(f"dpkg -i {earlier_release} && swarmhook configure --share gpu_l4=2 --unreserved deny")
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

    done = a.report("configure --restart")
    assert done["docker"] == "nothing"
    assert any("still advertises UUIDs" in warning and "drain" in warning for warning in done["warnings"])
    assert (a.read(paths.DAEMON_JSON), a.read("/run/docker.pid")) == (old_daemon_json, docker_pid)
    check_the_node()
    assert a.run("systemctl is-enabled swarmhook-refresh; systemctl is-active swarmhook-monitor") == "enabled\nactive"

    a.run("docker service update --detach --force --no-resolve-image infer")
    wait_for(lambda: a.containers("infer") not in ([], [infer]), "a task that the new release starts")
    assert a.gpus_of(a.wait_for_task("infer")) == [L4.node]

    with swarm.drained(a):
        a.run("swarmhook configure --restart")
    assert sorted(json.loads(a.read(paths.DAEMON_JSON))["node-generic-resources"]) == ["gpu_l4=2", "gpu_t4=2"]
    assert len(a.gpus_of(a.wait_for_task("train"))) == 1


def test_an_upgrade_from_the_last_release_stops_no_task_and_loses_no_job(lab, deb):
    boss, worker = nodes = lab.bare(boss=[FIRST], worker=[gpus.l4(minor, "worker") for minor in range(2)])
    on_each(nodes, lambda node: node.run(f"dpkg -i {package_of('0.3.0')} && swarmhook configure"))
    swarm = Swarm(nodes)
    on_each(nodes, lambda node: node.run("systemctl start swarmhook-monitor"))
    worker.wait_for_task("swarmhook-relay")
    swarm.service("infer", "gpu_t4=1", options=STRICT_HEALTH)
    submit(swarm, "ended", "--kind gpu_l4", "echo old; echo oops >&2; exit 3")
    assert boss.attempt("swarmhook job wait ended").returncode == 3
    submit(swarm, "running", "--kind gpu_l4 --gpus 2 --no-requeue")
    submit(swarm, "waiting", "--kind gpu_l4 -e TEXT=kept", "echo $TEXT")
    infer, running = boss.wait_for_task("infer"), worker.wait_for_task("running")

    def states():
        return {job["name"]: (job["state"], job["exit_status"]) for job in boss.report("job ls")["jobs"]}

    before = {"ended": ("failed", 3), "running": ("running", None), "waiting": ("waiting", None)}
    wait_for(lambda: states() == before, "the earlier release to show its jobs")
    for node in nodes:
        node.run(f"dpkg -i {deb}")
        assert node.run("swarmhook --version").endswith(f" {__version__}")
        assert node.report("configure --restart")["docker"] == "nothing"
        assert states() == before

    wait_for(lambda: "ended" not in boss.run("docker service ls"), "the ended job to be put away")
    assert (boss.containers("infer"), worker.containers("running")) == ([infer], [running])
    assert len(worker.gpus_of(running)) == 2 and boss.report("doctor")["healthy"]
    end(worker, "running")
    assert boss.run("swarmhook job wait running waiting") == "0\n0"
    worker.run("docker container prune --force")
    logs = [boss.run(f"swarmhook job logs {name} 2>&1") for name in before]
    assert logs == ["old\noops", "begun", "kept"]


def test_an_upgrade_takes_no_gpu_from_a_container_until_its_owner_has_chosen(lab, earlier_release, deb):
    (a,) = lab.bare(a=[FIRST])
    a.install_toolkit()
    a.run(f"dpkg -i {earlier_release} && swarmhook configure && systemctl enable swarmhook-refresh")
    a.start_docker()
    a.start("--name legacy --restart always cuda")
    a.run(f"dpkg -i {deb}")

    a.reboot()
    wait_for(lambda: a.run("docker ps -q"), "the container to come back")
    assert a.gpus_of("legacy") == [FIRST.node]
    assert "legacy reserved no GPU and would lose one" in " ".join(a.attempt("swarmhook configure").stderr.split())
    a.run("swarmhook configure --unreserved allow && docker restart legacy")
    assert a.gpus_of("legacy") == [FIRST.node]


def test_an_upgrade_restarts_a_running_monitor_and_starts_no_other(lab, deb):
    (a,) = lab.bare(a=[FIRST])
    a.run(f"dpkg -i {deb} && swarmhook configure --no-monitor")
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
