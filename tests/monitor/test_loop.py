import os
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest

from swarmhook.base import paths
from swarmhook.node.reports import Claim, Supply
from swarmhook.swarm import placeholders, relay, state
from tests.support import api
from tests.support.dockerd import running_dockerd

from .conftest import until


def supply(watched, kind="gpu_t4"):
    (found,) = (supply for supply in watched.report.supplies if supply.kind == kind)
    assert found.count == 2
    return replace(found, count=None)


def test_the_report_has_cards_holders_supplies_and_findings(watched):
    watched.start("train.1", f"DOCKER_RESOURCE_GPU_T4={watched.uuids[0]}", task="t1")
    watched.machine.set_facts("0 busy 80", "1 unsupported utilisation")
    watched.once()
    first, second, _ = watched.report.cards
    assert (first.uuid, first.kinds, first.utilisation, second.utilisation) == (watched.uuids[0], ["gpu_t4"], 80, None)
    assert [(holder.service, holder.task, holder.slots) for holder in first.holders] == [("train", "t1", 1)]
    assert supply(watched) == Supply("gpu_t4", 2, [Claim("t1", in_service=1)])
    assert "driver" in [finding.check for finding in watched.report.findings]
    assert watched.report.problems == []


def test_a_cordon_a_lease_and_its_end_are_reported_before_the_next_pass(watched, start_monitor):
    start_monitor()
    asked = watched.machine.path(paths.SNAPSHOT + ".asked").stat().st_mtime_ns

    watched.run("cordon", 0)
    until(lambda: supply(watched) == Supply("gpu_t4", 1))
    outcome = watched.start("notebook", "DOCKER_RESOURCE_GPU_T4=1")
    until(lambda: supply(watched) == Supply("gpu_t4", 1, [Claim("", in_service=1)]))
    shutil.rmtree(outcome.bundle)
    until(lambda: supply(watched) == Supply("gpu_t4", 1))

    assert watched.machine.path(paths.SNAPSHOT + ".asked").stat().st_mtime_ns == asked


def test_the_lease_of_another_engine_is_not_swarms_to_give(watched):
    watched.machine.create("DOCKER_RESOURCE_GPU_T4=1")
    watched.once()
    assert supply(watched).claims == [Claim("", in_service=1)]


def test_the_monitor_makes_the_snapshot_so_that_no_start_asks_the_driver(watched):
    watched.once()
    built = watched.machine.path(paths.SNAPSHOT).stat().st_mtime_ns
    watched.machine.set_facts("* hang")

    assert watched.machine.create("DOCKER_RESOURCE_GPU_L4=1").visible == [watched.uuids[2]]
    assert watched.machine.path(paths.SNAPSHOT).stat().st_mtime_ns == built


def test_while_the_driver_hangs_reports_go_on_and_the_kernel_is_heard(watched, start_monitor):
    monitor = start_monitor(interval=1)
    children = ["pgrep", "--parent", str(monitor.pid), "--full", "nvidia"]
    watched.machine.set_facts("* hang")
    watched.wait_for_passes(2)

    watched.log_xid(1, 119)

    until(lambda: watched.states == ["ready", "failed", "ready"])
    watched.wait_for_passes(1)
    (stuck,) = subprocess.check_output(children).split()
    os.kill(int(stuck), signal.SIGKILL)
    watched.machine.set_facts()


def test_a_hung_driver_is_health_unknown(watched, monkeypatch):
    monkeypatch.setattr("swarmhook.node.survey.NVML_SECONDS", 0.3)
    watched.machine.set_facts("* hang")

    watched.once()

    assert [(card.state, card.health_known) for card in watched.report.cards] == [("ready", False)] * 3
    assert "health unknown: the NVIDIA driver did not answer" in str(watched.report.problems[0])
    assert supply(watched) == Supply("gpu_t4", 2)


def test_a_step_that_breaks_stops_no_other_and_is_said_once(watched, monkeypatch):
    monkeypatch.setattr("swarmhook.nvidia.health.judge", lambda *_: 1 / 0)

    said = watched.once(status=1)

    assert watched.states == ["ready"] * 3
    (problem,) = watched.report.problems
    assert said.count(str(problem)) == 1
    assert "ZeroDivisionError" in watched.machine.read(paths.TRACEBACKS)


def test_without_the_kernels_log_the_driver_is_still_heard(watched):
    watched.machine.set_facts("1 recovery 1")
    assert "cannot read the kernel's log" in watched.once("--kernel-log", watched.machine.folder / "absent")
    assert watched.states == ["ready", "failed", "ready"]


@pytest.mark.parametrize(("path", "in_service"), [(paths.DAEMON_JSON, 2), (paths.CORDONS, 0), (paths.CONFIG, 0)])
def test_a_node_that_would_refuse_every_task_supplies_nothing(watched, path, in_service):
    watched.machine.write(path, "{[")
    watched.once()
    assert supply(watched) == Supply("gpu_t4", in_service)
    assert path in str(watched.report.problems)


def test_a_node_that_cannot_tell_its_kinds_keeps_its_placeholders(watched):
    watched.machine.write(paths.DAEMON_JSON, "{[")
    watched.machine.path(paths.OFFER).unlink()
    watched.once()
    assert watched.report.supplies is None


def test_a_look_that_a_create_asks_for_is_taken_before_the_next_pass(watched, start_monitor):
    start_monitor()
    watched.machine.set_facts("0 recovery 1")

    watched.machine.write(paths.HEALTH_REQUEST, "")

    until(lambda: not watched.machine.path(paths.HEALTH_REQUEST).exists())
    assert list(watched.failures) == watched.uuids[:1]


def test_a_request_that_comes_while_the_driver_is_asked_gets_a_later_answer(watched, start_monitor):
    monitor = start_monitor()
    watched.machine.set_facts("0 slow 1500")
    watched.machine.write(paths.HEALTH_REQUEST, "")
    until(lambda: subprocess.run(["pgrep", "--parent", str(monitor.pid), "--full", "nvidia"]).returncode == 0)

    watched.machine.write(paths.HEALTH_REQUEST, "again")
    asked = watched.machine.path(paths.SNAPSHOT + ".asked")
    before = asked.stat().st_mtime_ns
    until(lambda: asked.stat().st_mtime_ns != before)
    first_answer = asked.stat().st_mtime_ns

    until(lambda: not watched.machine.path(paths.HEALTH_REQUEST).exists())
    assert asked.stat().st_mtime_ns != first_answer


def test_hours_are_counted_while_docker_hangs(watched, start_monitor):
    start_monitor()
    until(watched.machine.path(paths.USAGE + "/open.json").exists)
    watched.docker.replies["/containers/json"] = None

    for variable in ("DOCKER_RESOURCE_GPU_T4=1", "DOCKER_RESOURCE_GPU_L4=1"):
        container = watched.machine.create(variable).bundle.name
        until(lambda name=container: name in watched.machine.read(paths.USAGE + "/open.json"))

    assert not any(card.holders for card in watched.report.cards)


@pytest.mark.parametrize("state", ["inactive", "deactivating", "activating", "failed", ""])
def test_a_stopped_docker_is_not_touched(watched, state):
    watched.start("train.1", f"DOCKER_RESOURCE_GPU_T4={watched.uuids[0]}", task="t1")
    watched.machine.path("/run/systemd/system").mkdir(parents=True)
    watched.machine.install("systemctl", f"#!/bin/sh\necho active; echo {state}\n")
    watched.docker.calls.clear()
    assert "Docker is not running" in watched.once()
    watched.run("metrics")
    watched.run("cordon", 0)
    assert (watched.docker.calls, watched.report.supplies) == ([], None)


@pytest.mark.parametrize("states", ["active active", "active reloading", "inactive inactive"])
def test_docker_is_asked_where_that_cannot_start_it(watched, states):
    watched.machine.path("/run/systemd/system").mkdir(parents=True)
    watched.machine.install("systemctl", f"#!/bin/sh\nprintf '%s\\n' {states}\n")

    assert "Docker is not running" not in watched.once()


@pytest.mark.parametrize(("manager", "leader", "syncs"), [(False, False, 0), (True, False, 0), (True, True, 1)])
def test_only_the_leader_syncs(watched, manager, leader, syncs):
    posts = []
    watched.docker.on_post = lambda path, _query: posts.append(path)
    watched.docker.replies["/info"]["Swarm"].update(ControlAvailable=manager, NodeID="me")
    watched.docker.replies["/nodes/me"] = {"ManagerStatus": {"Leader": leader}}

    said = watched.once()

    assert posts == ["/services/create"] * syncs
    assert said.count(f"created the service {relay.NAME}") == syncs


def test_a_docker_that_breaks_off_under_the_leader_is_no_fault_of_swarmhooks(watched):
    watched.docker.replies["/info"]["Swarm"].update(ControlAvailable=True, NodeID="me")
    watched.docker.replies["/nodes/me"] = {"ManagerStatus": {"Leader": True}}
    watched.docker.replies["/tasks"] = b'[{"ID": '

    said = watched.once(status=1)

    assert "cannot reach Docker" in said and "a fault in swarmhook" not in said
    assert not watched.machine.path(paths.TRACEBACKS).exists()


def test_the_monitor_runs_alone(watched, start_monitor):
    start_monitor()

    assert "a monitor is already running" in watched.run("monitor", status=1)


@pytest.mark.parametrize(
    "arguments", [["--once", "--listen", "127.0.0.1:9477"], ["--listen", "x"], ["--interval", "31"]]
)
def test_options_that_cannot_work_are_refused(machine, arguments):
    assert machine.cli("monitor", *arguments).exit_code == 2


def test_a_node_that_never_had_a_gpu_does_not_miss_the_driver(machine):
    machine.write("/dev/kmsg", "")
    with api.serve(machine.folder / "docker.sock", info=api.info(manager=False)):
        assert machine.cli("monitor", "--once").output == "no GPUs\n"
        assert "swarmhook_driver_up" not in machine.cli("metrics").output


def test_the_last_card_of_a_kind_is_withheld_once_it_is_excluded(watched):
    swarm = state.build([api.node("a", {"gpu_l4": 1})], [], [])

    def withheld():
        watched.once()
        return [(each.kind, each.size) for each in placeholders.plan(swarm, {"id-a": watched.report}, "x").create]

    assert withheld() == []
    with running_dockerd(watched.machine):
        watched.run("configure", "--exclude", 2)
    assert withheld() == [("gpu_l4", 1)]


def test_a_task_on_an_excluded_card_does_not_cost_a_good_one(watched):
    watched.start("train.1", f"DOCKER_RESOURCE_GPU_T4={watched.uuids[0]}", task="t1")
    with running_dockerd(watched.machine):
        watched.run("configure", "--exclude", 0)
    watched.once()
    assert supply(watched) == Supply("gpu_t4", 1, [Claim("t1", out_of_service=1)])
