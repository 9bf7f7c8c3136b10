"""Settings and front scripts of format 2, a lease with memory, and the inventory. Never edit the files in format-2."""

import json
from pathlib import Path

import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVD
from .nodes import install_as_stored

STORED = Path(__file__).with_name("format-2")
A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid


@pytest.fixture
def upgraded(driver):
    return install_as_stored(driver, STORED)


def test_the_settings_give_the_same_node(upgraded):
    upgraded.path(paths.DAEMON_JSON).unlink()
    upgraded.configure()
    assert sorted(upgraded.resources) == ["big=1", "gpu_t4=4"]
    choices = (STORED / "config.toml").read_text().partition(".before]")[0]
    assert upgraded.read(paths.CONFIG).startswith(choices.replace("format = 2", "format = 3"))


def test_the_front_scripts_still_reach_the_package(upgraded):
    assert upgraded.create("DOCKER_RESOURCE_GPU_T4=2").env["SWARMHOOK_GPU_MEMORY_MIB"] == "12288"
    assert upgraded.create(f"{NVD}=all").visible == ["void"]
    bundle = upgraded.bundle("DOCKER_RESOURCE_BIG=1")
    assert upgraded.hook_front(bundle, json.dumps({"bundle": str(bundle)})).visible == [L4]


def test_the_lease_still_holds_its_memory(upgraded):
    bundle = upgraded.bundle()
    lease = {**json.loads((STORED / "lease.json").read_text()), "bundle": str(bundle), "inode": bundle.stat().st_ino}
    upgraded.write(f"{paths.LEASES}/25-1234.json", json.dumps(lease))
    upgraded.configure("--share", "gpu_t4=1GB")
    assert "2 GB on GPU 0 and 14 GB on GPU 1 free" in upgraded.create("DOCKER_RESOURCE_GPU_T4=16").refusal


def test_the_inventory_still_names_a_card_that_is_lost(upgraded):
    upgraded.write(paths.INVENTORY, (STORED / "inventory.json").read_text())
    upgraded.set_facts("2 lost")
    assert "GPU 2 has failed" in upgraded.create("DOCKER_RESOURCE_BIG=1").refusal
