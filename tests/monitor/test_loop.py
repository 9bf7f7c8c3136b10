import shutil
import subprocess
import threading
import time

import pytest

from swarmhook.engine import resources
from swarmhook.monitor import cluster, driver, loop
from swarmhook.runtime import child, paths
from swarmhook.swarm import placeholders, state
from swarmhook.swarm.reports import Claim, Supply
from tests.support import api
from tests.support.machine import SCRIPTS


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def supply(watched, kind="gpu_t4"):
    return next(supply for supply in watched.report.supplies if supply.kind == kind)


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


def test_a_cordon_and_a_lease_are_reported_before_the_next_pass(watched, running):
    running.make_pass()
    watched.run("cordon", 0)
    running.glance()
    assert supply(watched) == Supply("gpu_t4", 1)
    outcome = watched.start("notebook", "DOCKER_RESOURCE_GPU_T4=1")
    running.glance()
    assert supply(watched) == Supply("gpu_t4", 1, [Claim("", in_service=1)])
    shutil.rmtree(outcome.bundle)
    running.make_pass()
    assert supply(watched) == Supply("gpu_t4", 1)


def test_the_lease_of_another_engine_is_not_swarms_to_give(watched, running):
    watched.machine.create("DOCKER_RESOURCE_GPU_T4=1")
    running.make_pass()
    assert supply(watched).claims == [Claim("", in_service=1)]


def test_a_quiet_pass_starts_one_child_and_a_glance_does_nothing(watched, running, monkeypatch):
    running.make_pass()
    running.run_once()
    started, real_call = [], child.call
    monkeypatch.setattr(child, "call", lambda module, *rest: started.append(module) or real_call(module, *rest))
    watched.docker.calls.clear()
    running.glance()
    assert (started, watched.docker.calls) == ([], [])
    running.make_pass()
    assert started == ["swarmhook.nvidia.sampler"]


def test_while_the_driver_hangs_reports_go_on_and_the_kernel_is_heard(watched, running, monkeypatch):
    running.make_pass()
    release, looks = threading.Event(), []
    monkeypatch.setattr(driver, "look", lambda *arguments: looks.append(1) or (release.wait() and None))
    monkeypatch.setattr(loop, "_DRIVER_PATIENCE", 0.05)
    watched.log_xid(1, 119)
    for _ in range(3):
        running.make_pass()
    release.set()
    assert (watched.states, len(looks)) == (["ready", "failed", "ready"], 1)


def test_a_hung_driver_is_health_unknown(watched, running, monkeypatch):
    running.make_pass()
    monkeypatch.setattr(driver.readings, "SECONDS", 0.1)
    watched.machine.set_facts("* hang")
    running.make_pass()
    assert [(card.state, card.health_known) for card in watched.report.cards] == [("ready", False)] * 3
    assert "health unknown: the NVIDIA driver did not answer" in watched.report.problems[0]
    assert supply(watched) == Supply("gpu_t4", 2)


def test_a_step_that_breaks_stops_no_other_and_is_said_once(watched, running, monkeypatch):
    monkeypatch.setattr(running._health, "update", lambda *_: 1 / 0)
    running.make_pass()
    running.make_pass()
    assert watched.states == ["ready"] * 3
    assert len(running.words) == 1
    assert watched.report.problems == running.words
    assert "ZeroDivisionError" in watched.machine.read(paths.TRACEBACKS)


def test_without_the_kernels_log_the_driver_is_still_heard(watched):
    watched.machine.set_facts("1 recovery 1")
    assert "cannot read the kernel's log" in watched.once("--kernel-log", watched.machine.folder / "absent")
    assert watched.states == ["ready", "failed", "ready"]


@pytest.mark.parametrize("path", [paths.DAEMON_JSON, paths.CORDONS, paths.CONFIG])
def test_a_node_that_cannot_tell_its_supply_keeps_its_placeholders(watched, running, path):
    watched.machine.write(path, "{[")
    running.make_pass()
    assert watched.report.supplies is None
    assert path in " ".join(watched.report.problems)


def test_a_stopped_docker_is_not_touched(watched):
    watched.start("train.1", f"DOCKER_RESOURCE_GPU_T4={watched.uuids[0]}", task="t1")
    watched.machine.path("/run/systemd/system").mkdir(parents=True)
    watched.machine.install("systemctl", "#!/bin/sh\necho active; echo inactive\n")
    watched.docker.calls.clear()
    assert "Docker is not running" in watched.once()
    watched.run("metrics")
    watched.run("cordon", 0)
    assert (watched.docker.calls, watched.report.supplies) == ([], None)


@pytest.mark.parametrize(("manager", "leader", "syncs"), [(False, False, 0), (True, False, 0), (True, True, 1)])
def test_only_the_leader_syncs(watched, running, monkeypatch, manager, leader, syncs):
    runs = []

    def sync(api):
        runs.append(watched.report)
        return cluster.sync.Outcome(["created a placeholder"], [], cluster.state.fetch(api), [])

    watched.docker.replies["/info"]["Swarm"]["ControlAvailable"] = manager
    monkeypatch.setattr(cluster.managers, "is_leader", lambda *_: leader)
    monkeypatch.setattr(cluster.sync, "run", sync)
    running.run_once()
    assert (len(runs), running.words) == (syncs, ["created a placeholder"] * syncs)


def test_the_real_process_runs_alone_and_ends_cleanly(watched):
    command = [SCRIPTS / "swarmhook", "monitor", "--interval", "1"]
    with subprocess.Popen(command, env=watched.machine.env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "watching" in process.stderr.readline()
            watched.machine.set_facts("2 recovery 1")
            assert "a monitor is already running" in watched.run("monitor", status=1)
            until(lambda: watched.failures)
        finally:
            process.terminate()
    assert process.returncode == 0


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


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
def test_the_last_card_of_a_kind_is_withheld_once_it_is_excluded(watched, form):
    watched.run("configure", form)
    running = resources.group(watched.machine.daemon["node-generic-resources"])
    swarm = state.build([api.node("a", {"gpu_l4": 1 if form == "--counts" else running["gpu_l4"]})], [], [])

    def withheld():
        watched.once()
        return [(each.kind, each.size) for each in placeholders.plan(swarm, {"id-a": watched.report}, "x").create]

    assert withheld() == []
    watched.run("configure", "--exclude", 2)
    assert withheld() == [("gpu_l4", 1)]


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
def test_a_task_on_an_excluded_card_does_not_cost_a_good_one(watched, form):
    watched.run("configure", form)
    watched.start("train.1", f"DOCKER_RESOURCE_GPU_T4={watched.uuids[0]}", task="t1")
    watched.run("configure", "--exclude", 0)
    watched.once()
    assert supply(watched) == Supply("gpu_t4", 1, [Claim("t1", out_of_service=1)])
