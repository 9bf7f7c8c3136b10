"""Settings and a runtime front of format 3, with an offer of format 1. Never edit the files in format-3."""

from pathlib import Path

import pytest

from swarmhook.base import paths

from ..support.machine import NVD
from .nodes import install_as_stored

STORED = Path(__file__).with_name("format-3")


@pytest.fixture
def upgraded(node):
    node.write(paths.OFFER, (STORED / "offer.json").read_bytes())
    return install_as_stored(node, STORED, fronts=[paths.RUNTIME_FRONT])


def test_each_count_means_the_same_cards(upgraded):
    first, second, _ = upgraded.cards

    assert upgraded.create("DOCKER_RESOURCE_GPU_T4=1").visible == [second.uuid]
    assert upgraded.create("DOCKER_RESOURCE_GPU_PROD=1").visible == [first.uuid]
    assert upgraded.create("DOCKER_RESOURCE_GPU_L4=2").env["SWARMHOOK_GPU_MEMORY_MIB"] == "12288"
    assert upgraded.create(f"{NVD}=all").visible == ["void"]


def test_configure_keeps_the_choices(upgraded):
    upgraded.set_facts("2 reserved 0")
    upgraded.configure()

    assert upgraded.read(paths.CONFIG) == (STORED / "config.toml").read_text()
    assert upgraded.read(paths.OFFER) == (STORED / "offer.json").read_text()
