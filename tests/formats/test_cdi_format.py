import json

import pytest

from swarmhook.base.errors import SwarmhookError
from swarmhook.formats import cdi_format


def parse(*devices, **fields):
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, **fields}
    return cdi_format.parse(json.dumps(spec), "nvidia.json")


def device(name, **node):
    return {"name": name, "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0", **node}]}}


def test_one_error_names_every_problem_once():
    with pytest.raises(SwarmhookError) as refusal:
        parse(device("0", major=-1), device("0", major=-1), device("1", path=""), containerEdits={"intelRdt": {"a": 1}})
    assert refusal.value.problem.message == (
        "nvidia.json has '-1' for major, lacks path in deviceNodes, "
        "has 'intelRdt' in containerEdits (which swarmhook cannot apply) and gives two devices one name, '0'"
    )


def test_a_bad_value_is_not_also_called_missing():
    with pytest.raises(SwarmhookError) as refusal:
        parse(device("-"), "text")
    assert refusal.value.problem.message == "nvidia.json has '-' for name and has 'text' for devices"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"major": 195}, {"major": 195}),
        ({"type": "u", "Major": 195, "minor": 254}, {"type": "c", "major": 195, "minor": 254}),
        ({"major": 0, "minor": 0}, {}),
    ],
)
def test_a_device_node_keeps_its_type_and_numbers(given, kept):
    assert parse(device("0", **given)).devices["0"]["deviceNodes"] == [{"path": "/dev/nvidia0", **kept}]


@pytest.mark.parametrize("source", ["", "kind: nvidia.com/gpu\n", "level=error msg=failed\n"])
def test_what_a_failed_generation_leaves_is_said_to_be_no_spec(source):
    with pytest.raises(SwarmhookError, match=r"nvidia\.yaml is not a CDI spec, since it has no cdiVersion; make it"):
        cdi_format.parse(source, "nvidia.yaml")
