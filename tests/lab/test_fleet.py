"""The Ansible role, run by the real ansible-playbook on one lab node, over ssh to all of them."""

import json
import re
import shlex
from dataclasses import dataclass

import pytest
from ruamel.yaml import YAML

from swarmhook.base import paths
from swarmhook.swarm import overbooking

from ..support import gpus, skips
from ..support.machine import REPOSITORY
from . import manager, monitors
from .conftest import require
from .host import CDI_SPEC, wait_for
from .swarm import Swarm, on_each

ANSIBLE = REPOSITORY / "packaging/ansible"
T4, L4 = gpus.t4(0), gpus.l4(0)
MONITOR_OPTIONS = ["--kernel-log", monitors.KERNEL_LOG, "--interval", 30]
_SSHD = "-D -e -f /dev/null -h /run/host -o AuthorizedKeysFile=/run/keys -o StrictModes=no -o UsePAM=yes"
_SETTINGS = """\
[defaults]
retry_files_enabled = false
interpreter_python = /usr/bin/python3
timeout = 60
private_key_file = /run/key
[ssh_connection]
pipelining = true
transfer_method = piped
"""


@dataclass
class Play:
    succeeded: bool
    output: str

    @property
    def changed(self):
        """The hosts that the recap shows as changed."""
        recap = re.findall(r"^(\S+) +: ok=\d+ +changed=(\d+)", self.output, re.M)
        assert recap, self.output
        return {host for host, changes in recap if int(changes)}


@dataclass
class FirstPlays:
    check: Play
    left_by_check: str
    drains: list[str]
    restarted: list[bool]


class Ansible:
    """It runs on the first node, and reaches all of them over ssh."""

    def __init__(self, nodes, deb):
        require("ansible-playbook", "sshd", "ssh", "ssh-keygen")
        self.deb, self.controller = deb, nodes[0]
        self.controller.run("mkdir -p -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f /run/key")
        self.controller.write("/run/ansible.cfg", _SETTINGS)
        for number, node in enumerate(nodes, 1):
            node.write("/run/keys", self.controller.read("/run/key.pub"))
            node.run("mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /run/host")
            node.run(f"touch {monitors.KERNEL_LOG}; systemd-run --unit test-sshd $(command -v sshd) {_SSHD}")
            self.controller.run("cat >>/etc/hosts", f"10.77.0.{number} {node.name}\n")
            self.controller.run("cat >>~/.ssh/known_hosts", f"{node.name} {node.read('/run/host.pub')}\n")
        for node in nodes:
            wait_for(lambda node=node: "listening" in node.run("journalctl --unit test-sshd"), "sshd to listen")

    def play(self, options="", playbook=ANSIBLE / "site.yml", **variables):
        variables = {"package": str(self.deb), "monitor_options": MONITOR_OPTIONS, **variables}
        extra = shlex.quote(json.dumps({f"swarmhook_{name}": value for name, value in variables.items()}))
        command = f"ansible-playbook -i {ANSIBLE}/inventory.yml {playbook} -e {extra} {options}"
        command += " -e ansible_become=false"  # it logs in as root, and nodes have no sudo
        done = self.controller.attempt(f"ANSIBLE_CONFIG=/run/ansible.cfg {command} 2>&1", seconds=900)
        print(done.stdout)
        return Play(done.returncode == 0, done.stdout)


class Fleet(Swarm):
    """The hosts of the example inventory, of which manager1 runs Ansible."""

    def __init__(self, nodes, deb):
        self.play = Ansible(nodes, deb).play
        super().__init__(nodes)
        self.manager1, self.gpu1, self.gpu2 = nodes

    def availabilities(self):
        by_name = {node.name: node.availability for node in manager.view(self).nodes}
        return [by_name[node.name] for node in self.nodes]

    def set_availability(self, node, availability):
        self.manager.run(f"docker node update --availability {availability} {node.name}")

    def daemons(self):
        return on_each(self.nodes, lambda node: node.run("systemctl show --property MainPID --value docker"))


@pytest.fixture(scope="module")
def bare_fleet(module_lab, deb):
    nodes = module_lab.bare(manager1=[], gpu1=[T4], gpu2=[L4])
    nodes[0].remove_driver()
    return Fleet(nodes, deb)


@pytest.fixture(scope="module")
def first_plays(bare_fleet):
    """A check and a run on nodes that have never had swarmhook, with what was seen between and during them."""
    fleet = bare_fleet
    check = fleet.play("--check")
    traces = on_each(fleet.nodes, lambda node: node.attempt("ls -d /usr/bin/swarmhook /var/cache/swarmhook").stdout)

    # It takes its time to stop, and says so in a file on its node.
    slow_to_stop = shlex.quote('trap "sleep 3; touch /out/left-in-peace; exit" TERM; sleep 3600 & wait')
    options = "--mode global --stop-grace-period 60s --mount type=bind,source=/tmp,target=/out"
    fleet.service("web", image="plain", options=options, command=f"sh -c {slow_to_stop}")
    for node in fleet.nodes:
        node.wait_for_task("web")
    fleet.set_availability(fleet.gpu2, "pause")
    daemons = fleet.daemons()
    since = fleet.manager.run("date +%s.%N")
    run = fleet.play()
    assert run.succeeded, run.output
    drains = drains_since(fleet, since)
    restarted = [now != before for now, before in zip(fleet.daemons(), daemons, strict=True)]
    fleet.manager.run("docker service rm web")
    fleet.set_availability(fleet.gpu2, "active")
    return FirstPlays(check, "".join(traces), drains, restarted)


@pytest.fixture
def fleet(bare_fleet, first_plays):
    """With the role applied."""
    yield bare_fleet
    for node, availability in zip(bare_fleet.nodes, bare_fleet.availabilities(), strict=True):
        if availability != "active":
            bare_fleet.set_availability(node, "active")


def drains_since(fleet, since):
    template = """'{{.Actor.Attributes.name}} {{index .Actor.Attributes "availability.new"}}'"""
    events = f"docker events --since {since} --until $(date +%s.%N) --filter type=node --format {template}"
    return [line for line in fleet.manager.run(events).splitlines() if len(line.split()) == 2]


def kinds_of(node):
    return node.report("configure --dry-run")["kinds"]


def test_a_check_of_bare_nodes_installs_nothing(first_plays):
    check = first_plays.check
    assert check.succeeded and check.changed == {"manager1", "gpu1", "gpu2"}
    assert first_plays.left_by_check == ""


def test_nodes_are_drained_one_at_a_time_and_given_back_as_they_were(fleet, first_plays):
    assert "serial" not in YAML(typ="safe").load(ANSIBLE / "site.yml")[0]
    assert first_plays.drains == ["gpu1 drain", "gpu1 active", "gpu2 drain", "gpu2 pause"]
    assert first_plays.restarted == [False, True, True]
    # Docker's own shutdown would have killed the task after a second.
    assert all(node.attempt("ls /tmp/left-in-peace").stdout for node in (fleet.gpu1, fleet.gpu2))


def test_the_fleet_runs_gpu_tasks_and_its_units_are_on(fleet):
    fleet.service("whole", "gpu_t4=1")
    fleet.service("part", "gpu_6gb=1")
    assert fleet.gpu1.gpus_of(fleet.gpu1.wait_for_task("whole")) == [T4.node]
    assert fleet.gpu2.env_of(fleet.gpu2.wait_for_task("part"))["SWARMHOOK_GPU_MEMORY_MIB"] == "6144"
    fleet.manager.run("docker service rm whole part")

    units = "systemctl is-active swarmhook-monitor; systemctl is-enabled swarmhook-{monitor,refresh}; true"
    assert [node.run(units).split() for node in fleet.nodes] == [
        ["active", "enabled", "disabled"],
        ["active", "enabled", "enabled"],
        ["active", "enabled", "enabled"],
    ]
    assert fleet.manager1.attempt(f"ls {paths.CONFIG} {paths.DAEMON_JSON}").stdout == ""
    assert not any("Reloading" in node.run("journalctl _PID=1") for node in fleet.nodes)


def test_the_example_inventory_names_the_package_that_make_builds(deb):
    assert f"/dist/{deb.name}" in (ANSIBLE / "inventory.yml").read_text()


def test_a_second_run_changes_nothing(fleet):
    again = fleet.play()
    assert again.succeeded and again.changed == set()


def test_changes_by_hand_are_found_and_put_back_with_no_drain(fleet):
    gpu1, gpu2 = fleet.gpu1, fleet.gpu2
    files = f"cat {paths.CONFIG} {paths.DAEMON_JSON}; systemctl is-enabled swarmhook-monitor; true"
    declared = [node.run(files) for node in (gpu1, gpu2)]
    gpu1.run("swarmhook configure --unreserved allow && systemctl disable --now --no-reload swarmhook-monitor")
    drop_a_label(gpu2)
    by_hand = [node.run(files) for node in (gpu1, gpu2)]
    daemons, since = fleet.daemons(), fleet.manager.run("date +%s.%N")

    check = fleet.play("--check")
    assert check.succeeded and check.changed == {"gpu1", "gpu2"}
    assert '-unreserved = \\"allow\\"' in check.output and "Docker needs a reload" in check.output
    assert [node.run(files) for node in (gpu1, gpu2)] == by_hand

    assert fleet.play("--limit gpu_workers").succeeded
    assert gpu1.run(files) == declared[0] and gpu1.run("systemctl is-active swarmhook-monitor") == "active"
    gpu2.run("swarmhook configure --check --fail-if-pending")
    assert fleet.daemons() == daemons and drains_since(fleet, since) == []


def drop_a_label(node):
    """So that Docker needs a reload that is a node update."""
    labels = json.loads(node.read(paths.DAEMON_JSON))["labels"]
    node.edit_daemon_json(labels=labels[1:])
    node.run("systemctl reload docker")
    wait_for(lambda: labels[0] not in node.run("docker info --format '{{.Labels}}'"), "Docker to reload")


def test_no_reload_is_made_while_swarm_would_stop_a_task_for_it(fleet):
    if not overbooking.counts_finished_jobs(manager.view(fleet)):
        pytest.skip(f"{skips.CANNOT_BE_HAD}: this Docker does not count finished jobs")
    gpu1 = fleet.gpu1
    drop_a_label(gpu1)
    labels = json.loads(gpu1.read(paths.DAEMON_JSON))["labels"]
    seen = "docker node inspect --format '{{len .Description.Engine.Labels}}' gpu1"
    wait_for(lambda: int(fleet.manager.run(seen)) == len(labels), "swarm to see the labels")
    fleet.service("done", "gpu_t4=1", options="--mode replicated-job --replicas 6", command="true")
    wait_for(lambda: monitors.task_states(fleet.manager, "done") == ["Complete"] * 6, "the job to end")

    # Swarm rejects whichever task comes later by its random id.
    def is_in_danger():
        fleet.manager.attempt("docker service rm long")
        fleet.service("long", "gpu_t4=1")
        manager.wait_for_running(fleet, "long")
        dangers = fleet.manager.report("status")["cluster"]["dangers"]
        return any(danger["tasks"] for danger in dangers)

    wait_for(is_in_danger, "a task that swarm would reject")
    task = gpu1.wait_for_task("long")
    refused = fleet.play("--limit gpu1")
    assert not refused.succeeded and "long.1" in refused.output and "docker service rm done" in refused.output
    assert json.loads(gpu1.read(paths.DAEMON_JSON))["labels"] == labels

    fleet.manager.run("docker service rm done")
    assert fleet.play("--limit gpu1").succeeded
    gpu1.run("swarmhook configure --check --fail-if-pending")
    assert gpu1.containers("long") == [task]
    fleet.manager.run("docker service rm long")


def test_a_node_that_fails_stays_drained_and_the_next_is_left_alone(fleet):
    gpu1, gpu2 = fleet.gpu1, fleet.gpu2
    kinds, daemons = [kinds_of(gpu1), kinds_of(gpu2)], fleet.daemons()
    fail_once = "[Service]\nExecStartPre=/bin/sh -c '! rm /run/fail-once'\n"
    gpu1.write("/etc/systemd/system/docker.service.d/fail.conf", fail_once)
    gpu1.run("systemctl daemon-reload && touch /run/fail-once")

    failed = fleet.play(choices=["--kind", "gpu_new"])
    assert not failed.succeeded
    assert "'docker node update --availability active gpu1'" in failed.output
    assert "Docker on gpu2 was left alone, because the play has failed on gpu1" in failed.output
    assert fleet.availabilities() == ["active", "drain", "active"]
    assert [kinds_of(gpu1), kinds_of(gpu2)] == kinds and fleet.daemons()[2] == daemons[2]
    fleet.wait_until_ready()


def test_docker_is_not_restarted_under_a_task_that_has_not_left(fleet):
    gpu1 = fleet.gpu1
    options = "--constraint node.hostname==gpu1 --stop-grace-period 1h"
    fleet.service("stubborn", image="plain", options=options)  # as PID 1, sleep ignores SIGTERM
    task = gpu1.wait_for_task("stubborn")
    stopped = fleet.play("--limit gpu1", choices=["--kind", "gpu_new"], drain_seconds=2)
    assert not stopped.succeeded and re.search(r"stubborn\.1\.\w+ is still running", stopped.output)
    assert gpu1.containers("stubborn") == [task] and "gpu_new" not in kinds_of(gpu1)
    assert fleet.availabilities() == ["active", "drain", "active"]
    fleet.manager.run("docker service rm stubborn")
    gpu1.run(f"docker kill {task}")


def test_a_task_that_would_lose_its_gpu_stops_the_play_before_the_drain(fleet):
    gpu1 = fleet.gpu1
    gpu1.install_toolkit()
    gpu1.run("swarmhook configure --unreserved allow")
    fleet.service("legacy", options="--constraint node.hostname==gpu1")
    task = gpu1.wait_for_task("legacy")

    stopped = fleet.play("--limit gpu1", choices=["--kind", "gpu_new"])

    assert not stopped.succeeded
    assert "legacy.1 reserved no GPU and would lose one" in stopped.output
    assert gpu1.containers("legacy") == [task]
    fleet.manager.run("docker service rm legacy")
    gpu1.wait_for_tasks("legacy", 0)


def test_a_file_that_is_no_package_fails_each_time(fleet):
    for _ in range(2):
        failed = fleet.play("--limit gpu1", package="/etc/hostname")
        assert not failed.succeeded and "dpkg did not install /etc/hostname" in failed.output
    assert fleet.gpu1.run("swarmhook --version")


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        (["--restart", "$HOME"], "Take --restart and $HOME out of swarmhook_choices"),
        ("--share 2", "as lists of words"),
        (["--kind", "a; touch /run/ran"], "a; touch /run/ran"),
    ],
)
def test_choices_that_are_none_are_refused(fleet, choices, said):
    daemons = fleet.daemons()
    refused = fleet.play("--limit gpu1", choices=choices)
    assert not refused.succeeded and said in refused.output
    assert fleet.daemons() == daemons and fleet.gpu1.attempt("ls /run/ran").returncode


def test_the_free_strategy_is_refused(fleet):
    play = [{"hosts": "gpu1", "strategy": "free", "gather_facts": False, "roles": [f"{ANSIBLE}/roles/swarmhook"]}]
    fleet.manager1.write("/run/free.yml", json.dumps(play))
    daemons = fleet.daemons()
    refused = fleet.play(playbook="/run/free.yml", choices=["--kind", "gpu_new"])
    assert not refused.succeeded and "free strategy" in refused.output
    assert fleet.daemons() == daemons


def test_the_only_manager_drains_itself_and_the_play_stops_if_a_service_does_not_return(fleet):
    boss, gpu1 = fleet.manager1, fleet.gpu1
    boss.plug([gpus.t4(0, seed="manager")])
    fleet.service("pinned", image="plain", options="--constraint node.hostname==manager1")
    first = boss.wait_for_task("pinned")
    since = boss.run("date +%s.%N")
    odd_log = '/var/log/it\'s "a" $HOME \\ log'
    boss.run(f"touch {shlex.quote(odd_log)}")

    assert fleet.play("--limit manager1", monitor_options=["--kernel-log", odd_log]).succeeded
    assert drains_since(fleet, since)[-1] == "manager1 active"
    assert boss.containers("pinned") not in ([], [first])
    arguments = boss.run("cat /proc/$(systemctl show --property MainPID --value swarmhook-monitor)/cmdline")
    assert arguments.split("\0")[-3:-1] == ["--kernel-log", odd_log]

    fleet.wait_until_ready()
    fleet.service("old-kind", "gpu_t4=1", options="--constraint node.hostname==gpu1")
    gpu1.wait_for_task("old-kind")
    manager.wait_for_running(fleet, "old-kind")
    kinds = kinds_of(fleet.gpu2)
    stopped = fleet.play("--limit gpu_workers", choices=["--kind", "gpu_new"], return_seconds=16)
    assert not stopped.succeeded and "gpu1 is active again, but old-kind still lacks replicas" in stopped.output
    assert kinds_of(fleet.gpu2) == kinds and fleet.availabilities() == ["active"] * 3
    boss.run("docker service rm pinned old-kind")


def test_a_node_that_could_not_run_a_gpu_task_is_not_given_back(fleet):
    gpu2 = fleet.gpu2
    gpu2.run(f"rm {CDI_SPEC}")  # and it has no toolkit
    failed = fleet.play("--limit gpu2", choices=["--kind", "gpu_broken"])
    assert not failed.succeeded and "gpu2 failed at 'Stop at a node that could not run GPU tasks'" in failed.output
    assert fleet.availabilities() == ["active", "active", "drain"]
    gpu2.plug([L4])


def test_the_hook_is_taken_out_of_a_drained_node(fleet):
    gpu2 = fleet.gpu2
    gpu2.install_toolkit()
    with fleet.drained(gpu2):
        gpu2.run("swarmhook configure --exact --hook --restart")
    since = fleet.manager.run("date +%s.%N")

    assert fleet.play("--limit gpu2", choices=[]).succeeded
    assert drains_since(fleet, since) == ["gpu2 drain", "gpu2 active"]
    assert gpu2.run("docker info --format '{{.DefaultRuntime}}'") == "swarmhook"
    assert paths.HOOK_FRONT not in gpu2.read(paths.CONFIG)


def test_a_node_in_no_swarm_needs_no_manager(lab, deb):
    (gpu2,) = lab.bare(gpu2=[L4])
    gpu2.start_docker()
    choices = ["--kind", "gpu_alone", "--device", "spare=/dev/full"]
    assert Ansible([gpu2], deb).play("--limit gpu2", manager="gpu2", choices=choices).succeeded
    offered = gpu2.run("docker info --format '{{json .GenericResources}}'")
    assert "gpu_alone" in offered and "spare" in offered


# This comes last, since it leaves the swarm with three managers.
def test_a_manager_restarts_only_if_it_can_return_and_the_others_are_there(fleet):
    def roles():
        return fleet.manager.attempt("docker node ls --format '{{.ManagerStatus}}'").stdout.split()

    def play(kind):
        return fleet.play("--limit gpu2", choices=["--kind", kind])

    fleet.manager.run("docker node promote gpu2")
    wait_for(lambda: "Reachable" in roles(), "a second manager")
    fleet.manager.run("docker swarm update --autolock")
    assert "would wait for its key" in play("gpu_one").output
    fleet.manager.run("docker swarm update --autolock=false")

    # With two managers, the swarm has no leader during the restart.
    assert play("gpu_one").succeeded
    assert list(kinds_of(fleet.gpu2)) == ["gpu_one"] and fleet.availabilities() == ["active"] * 3

    fleet.manager.run("docker node promote gpu1")
    wait_for(lambda: roles().count("Reachable") == 2, "a third manager")
    fleet.gpu1.stop_docker()
    wait_for(lambda: "Unreachable" in roles(), "a manager to be missed")
    assert "The manager gpu1 is unreachable" in play("gpu_two").output
    assert list(kinds_of(fleet.gpu2)) == ["gpu_one"] and fleet.availabilities() == ["active"] * 3
    fleet.gpu1.start_docker()
    wait_for(lambda: roles().count("Reachable") == 2, "the manager to return")
