"""A swarm task's create waits before it refuses, so that swarm does not send every waiting task after it."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from swarmhook.base import events, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.runtime import waiting
from swarmhook.runtime.create import Creation

from ..support import gpus

A, B = gpus.t4(0).uuid, gpus.t4(1).uuid
T4S = "DOCKER_RESOURCE_GPU_T4"


def task(node, name, number=1):
    return node.docker_bundle(name, f"{T4S}={number}", task="t")


def logged(node):
    return [event["message"] for event in events.recent(str(node.root), 10)]


def until(condition, job):
    while not condition():
        assert not job.done(), job.result().stderr
        time.sleep(0.02)


def cordon(node):
    node.cli("cordon", "1")
    return lambda: node.cli("uncordon", "1")


def docker_run(node):
    outcome = node.create_from(node.docker_bundle("notebook", f"{T4S}=1"))
    return lambda: shutil.rmtree(outcome.bundle)


def break_the_settings(node):
    before = node.read(paths.CONFIG)
    node.write(paths.CONFIG, "[")
    return lambda: node.write(paths.CONFIG, before)


@pytest.mark.parametrize("mishap", [cordon, docker_run, break_the_settings])
def test_it_starts_once_its_card_is_back_and_holds_up_nobody(node, mishap):
    node.create_from(task(node, "first"))
    mend = mishap(node)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(node.create_from, task(node, "second"))
        until(lambda: any("it waits up to 15 s for what it reserved" in message for message in logged(node)), second)
        if mishap is not break_the_settings:
            assert node.create("DOCKER_RESOURCE_GPU_L4=1").status == 0
        mend()
        assert second.result().visible == [B]


def test_it_takes_the_card_that_another_task_frees(node):
    first = node.create_from(task(node, "first"))
    node.plug([gpus.t4(0), gpus.l4(2)])
    with ThreadPoolExecutor() as pool:
        second = pool.submit(node.create_from, task(node, "second"))
        until(lambda: any("no longer lists it" in message for message in logged(node)), second)
        shutil.rmtree(first.bundle)
        assert second.result().visible == [A]


def test_it_is_refused_with_the_reason_when_the_time_is_up(node, monkeypatch):
    node.cli("cordon", "1", "--reason", "fan")
    node.create_from(task(node, "first"))
    monkeypatch.setattr(waiting, "CARD_SECONDS", 0.3)
    bundle = task(node, "second")
    with pytest.raises(SwarmhookError, match="GPU 1 is cordoned: fan"):
        Creation(str(node.root), str(bundle), bundle.name).prepare()


def test_what_no_placeholder_would_mend_is_refused_at_once(node):
    node.cli("cordon", "2")
    assert "cordoned" in node.create_from(node.docker_bundle("notebook", "DOCKER_RESOURCE_GPU_L4=1")).refusal
    node.create_from(task(node, "first", 2))
    assert "held by first" in node.create_from(task(node, "second")).refusal
    assert not any("it waits" in message for message in logged(node))


def end(node, outcome, status):
    node.record(outcome.bundle.name, "first", "t", state={"ExitCode": status})
    shutil.rmtree(outcome.bundle)


def test_after_a_crash_the_monitor_looks_before_the_card_is_given_again(node):
    node.cli("monitor", "--once")
    end(node, node.create_from(task(node, "first")), 1)
    node.set_facts("0 recovery 1")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(node.create_from, task(node, "second"))
        until(node.path(paths.HEALTH_REQUEST).exists, second)
        node.cli("monitor", "--once")
        assert second.result().visible == [B]


@pytest.mark.parametrize(("status", "has_monitor"), [(0, True), (143, True), (1, False)])
def test_an_ordinary_end_or_a_node_without_the_monitor_asks_for_no_look(node, status, has_monitor):
    if has_monitor:
        node.cli("monitor", "--once")
    end(node, node.create_from(task(node, "first")), status)
    assert node.create_from(task(node, "second")).visible == [A]
    assert not node.path(paths.HEALTH_REQUEST).exists()


def test_a_start_that_docker_gives_up_during_the_wait_is_no_fault_of_swarmhooks(node):
    node.create_from(task(node, "first"))
    mend = cordon(node)
    bundle = task(node, "second")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(node.create_from, bundle)
        until(lambda: any("it waits up to" in message for message in logged(node)), second)
        shutil.rmtree(bundle)
        mend()
    assert "its start was given up" in logged(node)[-1]
    assert not node.path(paths.TRACEBACKS).exists()
