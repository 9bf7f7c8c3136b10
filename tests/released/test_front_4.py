"""A runtime front of format 4. Never edit the file in front-4."""

from pathlib import Path

from swarmhook.base import paths

from ..support.machine import NVD
from .nodes import install_front


def test_it_still_gives_a_reserved_gpu_and_denies_any_other(node):
    install_front(node, Path(__file__).with_name("front-4"), paths.RUNTIME_FRONT)

    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == [node.cards[2].uuid]
    assert node.create(f"{NVD}=all").visible == ["void"]
