"""`configure` and the client against the ways in which people start and reach a real dockerd."""

import json

import pytest

from swarmhook.base import paths

from ..support import gpus
from .conftest import require
from .sandbox import wait_for

T4, L4 = gpus.t4(0), gpus.l4(1)
DROP_INS = "/etc/systemd/system/docker.service.d"
DEFAULTS = "/etc/default/docker"
LAB_FLAGS = "--iptables=false --bridge=none"


def runs_containers(node, docker="docker"):
    return node.run(f"{docker} run --rm plain echo fine") == "fine"


def start_with(node, command):
    node.write(f"{DROP_INS}/start.conf", f"[Service]\nExecStart=\nExecStart={command}\n")
    node.run("systemctl daemon-reload")


@pytest.fixture(scope="module")
def shared_node(module_lab):
    (node,) = module_lab.nodes(None, a=[T4, L4])
    node.start_docker()
    node.run(f"cp {DEFAULTS} /run/defaults")
    return node


@pytest.fixture
def node(shared_node):
    """With Docker stopped, and as if `configure` had never run."""
    ours = f"{paths.DAEMON_JSON} {paths.CONFIG} {paths.STATE} /usr/local/libexec/swarmhook"
    units = f"{DROP_INS}/start.conf /etc/systemd/system/service.d /etc/systemd/system-generators /run/broken"
    shared_node.stop_docker()
    shared_node.run(f"rm -rf {ours} {units}; cp /run/defaults {DEFAULTS}; systemctl daemon-reload")
    return shared_node


def dockerd_of(node):
    return f"{node.run('command -v dockerd')} {LAB_FLAGS}"


def test_a_flag_is_found_wherever_systemd_finds_it(node):
    def refusal():
        node.run("systemctl daemon-reload")
        done = node.attempt("swarmhook configure")
        node.restart_docker()
        assert "a=b" in node.run("docker info -f '{{.Labels}}'")  # so systemd reads it as we do
        assert done.returncode == 1 and node.attempt(f"test -e {paths.DAEMON_JSON}").returncode
        node.stop_docker()
        return done.stderr

    node.write(DEFAULTS, f'DOCKER_OPTS="{LAB_FLAGS}\n  --label a=b\n"\n')
    assert f"{DEFAULTS} passes --label" in refusal()

    node.write(DEFAULTS, "")
    drop_in = f"[Service]\nEnvironment='DOCKER_OPTS={LAB_FLAGS} --label a=b'\n"
    node.write("/etc/systemd/system/service.d/all.conf", drop_in)
    assert "service.d/all.conf passes --label" in refusal()

    generator = "/etc/systemd/system-generators/site"
    node.write(generator, '#!/bin/sh\nmkdir "$1/docker.service.d"; cp /run/all.conf "$1/docker.service.d/"\n')
    node.run(f"mv /etc/systemd/system/service.d/all.conf /run/; chmod +x {generator}")
    assert "/run/systemd/generator/docker.service.d/all.conf passes --label" in refusal()


def test_a_flag_that_a_wrapper_adds_is_found_in_the_process(node):
    node.write("/usr/local/bin/engine", f"#!/bin/sh\nexec {dockerd_of(node)} -H fd:// --label a=b -p /run/mine.pid\n")
    node.run("chmod +x /usr/local/bin/engine")
    start_with(node, "/usr/local/bin/engine")
    node.restart_docker()
    assert "the running dockerd's command line passes --label" in node.attempt("swarmhook configure").stderr


def test_a_daemon_with_its_own_socket_and_pid_file(node):
    docker = "docker -H unix:///run/other.sock"
    node.edit_daemon_json(hosts=["unix:///run/other.sock"], pidfile="/run/engine.pid")
    start_with(node, dockerd_of(node))
    node.restart_docker()
    assert node.report("configure --restart")["docker"] == "restart"
    assert node.report("configure --restart")["docker"] == "nothing"

    assert f"{paths.RUNTIME_FRONT} stays" in node.attempt("swarmhook configure --remove").stderr
    assert runs_containers(node, docker)


def test_a_runtime_added_by_flag_outlives_configure(node):
    node.write(DEFAULTS, f'DOCKER_OPTS="{LAB_FLAGS} --add-runtime nvidia=/usr/bin/nvidia-container-runtime"\n')
    node.restart_docker()
    node.run("swarmhook configure --restart")
    node.plug([T4, L4], cuda=13000)
    assert node.report("configure --dry-run")["docker_needs"] == "restart"  # though only labels change
    node.run("swarmhook configure --restart")
    node.plug([T4, L4])
    assert {"nvidia", "swarmhook"} <= set(json.loads(node.run("docker info -f '{{json .Runtimes}}'")))
    assert node.gpus_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda") == [L4.node]


def test_a_daemon_that_fails_for_its_own_reason_costs_no_earlier_choice(node):
    node.write(f"{DROP_INS}/start.conf", "[Service]\nExecStartPre=/bin/test ! -e /run/broken\nRestart=no\n")
    node.run("systemctl daemon-reload && swarmhook configure")
    node.restart_docker()
    node.run("swarmhook configure --unreserved deny && touch /run/broken && touch -d 2001-01-01 /run/docker.pid")
    listing = f"md5sum {paths.DAEMON_JSON} {paths.CONFIG} {paths.RUNTIME_FRONT} {paths.BACKUPS}/*"
    before = node.run(listing)

    done = node.attempt("swarmhook configure --share 2 --restart")
    assert done.returncode == 1 and "this run was rolled back, and Docker does not start without it" in done.stderr
    assert node.run(listing) == before
    node.run("rm /run/broken")
    node.restart_docker()
    assert node.gpus_of_run("cuda") == []


def test_what_docker_never_took_up_is_rolled_back_and_stays_on_record(node):
    check = f"/bin/sh -c '! grep -q gpu_t4=2 {paths.DAEMON_JSON}'"
    node.write(f"{DROP_INS}/start.conf", f"[Service]\nExecStartPre={check}\nRestart=no\n")
    node.run("systemctl daemon-reload && swarmhook configure --restart")
    node.run("swarmhook configure --share 2 && swarmhook configure --unreserved deny")

    done = node.attempt("swarmhook configure --restart")
    assert done.returncode == 1 and "rolling back earlier changes to node-generic-resources" in done.stderr
    assert node.gpus_of_run("cuda") == [] and node.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda") == [T4.node]
    assert "failed to start with before" in node.attempt("swarmhook configure").stderr  # as the boot unit runs it
    node.run("swarmhook configure --undo")
    assert "gpu_t4=2" in node.read(paths.DAEMON_JSON)


def test_a_stopped_daemon_is_not_woken_through_its_socket(node):
    node.run("systemctl reset-failed docker.socket; systemctl start docker.socket && swarmhook configure")
    assert node.attempt("systemctl is-active docker.service").stdout.strip() == "inactive"


def test_a_manager_is_reached_over_ssh(lab):
    require("sshd", "ssh", "ssh-keygen")
    swarm = lab.swarm(a=[T4], b=[])
    manager, laptop = swarm.nodes
    laptop.run("mkdir -p -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f /run/key")
    manager.write("/run/keys", laptop.read("/run/key.pub"))
    options = "-f /dev/null -p 2222 -h /run/host -o AuthorizedKeysFile=/run/keys -o StrictModes=no -o UsePAM=yes"
    manager.run("mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /run/host")
    manager.run(f"systemd-run --unit test-sshd $(command -v sshd) -D -e {options}")
    wait_for(lambda: "listening" in manager.run("journalctl --unit test-sshd"), "sshd to listen")
    laptop.write("/root/.ssh/known_hosts", f"[10.77.0.1]:2222 {manager.read('/run/host.pub')}")
    laptop.write("/root/.ssh/config", "BatchMode yes\nIdentitiesOnly yes\nIdentityFile /run/key\n")
    swarm.service("infer", "gpu_t4=1")
    manager.wait_for_task("infer")

    explained = laptop.run("DOCKER_HOST=ssh://root@10.77.0.1:2222 swarmhook explain infer --json")
    assert json.loads(explained)["nodes"] == manager.report("explain infer")["nodes"]
    refused = laptop.attempt("DOCKER_HOST=ssh://nobody@10.77.0.1:2222 swarmhook explain infer")
    assert refused.returncode == 1 and "cannot reach Docker (ssh://nobody@10.77.0.1:2222)" in refused.stderr
