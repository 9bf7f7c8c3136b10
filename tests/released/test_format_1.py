"""What the first release stored must open in every later one. Never edit the files in format-1."""

import json
from pathlib import Path

import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVIDIA_HOOK, NVIDIA_RUNTIME
from .nodes import install_as_stored

STORED = Path(__file__).with_name("format-1")
A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid


def stored(name):
    return (STORED / name).read_text()


@pytest.fixture
def upgraded(driver):
    return install_as_stored(driver, STORED)


def test_the_settings_give_the_same_node_and_can_be_removed(upgraded):
    advertised = sorted(upgraded.resources)
    upgraded.write(paths.DAEMON_JSON, json.dumps({**upgraded.daemon, "node-generic-resources": []}))
    upgraded.configure()
    assert sorted(upgraded.offered) == advertised
    assert upgraded.create("NVIDIA_VISIBLE_DEVICES=all").visible == ["void"]
    upgraded.configure("--remove")
    assert upgraded.daemon == {"default-runtime": "kata", "runtimes": {"kata": {"path": "/usr/bin/kata"}}}


def test_the_front_scripts_still_reach_the_package(upgraded):
    created = upgraded.create("DOCKER_RESOURCE_BIG=1")
    assert (created.visible, created.went_to) == ([L4], NVIDIA_RUNTIME)
    bundle = upgraded.bundle("DOCKER_RESOURCE_GPU_T4=1")
    state = json.dumps({"bundle": str(bundle)})
    hooked = upgraded.hook_front(bundle, state)
    assert (hooked.visible, hooked.went_to) == ([A], NVIDIA_HOOK)


def test_the_backup_can_be_undone(upgraded):
    upgraded.write(f"{paths.BACKUPS}/00000003.json", stored("backup.json"))
    upgraded.configure("--undo")
    assert f"gpu_t4={B}::0" in upgraded.resources and "exclude" not in upgraded.read(paths.CONFIG)


def test_the_lease_still_holds_its_gpu(upgraded):
    bundle = upgraded.bundle()
    lease = {**json.loads(stored("lease.json")), "bundle": str(bundle), "inode": bundle.stat().st_ino}
    upgraded.write(f"{paths.LEASES}/25-1234.json", json.dumps(lease))
    assert "held by container c0ffee" in upgraded.create(f"DOCKER_RESOURCE_GPU_T4={A}").refusal


def test_the_events_are_still_shown(upgraded):
    upgraded.write(paths.EVENTS, stored("events.log"))
    (event,) = json.loads(upgraded.cli("status", "--json").stdout)["node"]["events"]
    assert {"format": 1, **event} == json.loads(stored("events.log"))
