import pytest

from swarmhook.swarm import state

from ..support import api


@pytest.mark.parametrize(
    ("offers", "labels", "kinds"),
    [
        ({"gpu_t4": 2, "small": "GPU-1", "ssd": 4}, {}, ["gpu_t4", "small"]),
        ({"small": 2}, {}, []),
        ({"small": 2}, {"swarmhook.gpu.count": "2"}, ["small"]),
        ({"small": 2, "ssd": 4}, {"swarmhook.gpu.count": "2"}, []),
        ({"gpu_t4": 1, "small": 2, "ssd": 4}, {"swarmhook.gpu.counted": "small"}, ["gpu_t4", "small"]),
    ],
)
def test_which_of_a_nodes_resources_are_gpus(offers, labels, kinds):
    raw = api.node("a", offers)
    raw["Description"]["Engine"]["Labels"] = labels
    assert state.build([raw], [], []).nodes[0].gpu_kinds == kinds
