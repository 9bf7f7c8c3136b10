"""What Docker has yet to take up, and whether a reload will do."""

import json

import pytest

from swarmhook.engine import pending
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.engine.dockerd import Flag, Startup

from ..support import api

RUNNING = {
    "node-generic-resources": ["gpu=GPU-1"],
    "runtimes": {"swarmhook": {"path": "/front"}},
    "default-runtime": "swarmhook",
    "labels": ["swarmhook.cuda=12.4"],
}


def compare(changes, *flags, **info):
    daemon = DaemonJson(json.dumps(RUNNING), "daemon.json").edited(changes)
    startup = Startup([Flag(name, value, "unit") for name, value in flags])
    return pending.compare(daemon, api.info_after_reading(RUNNING, **info), startup)


@pytest.mark.parametrize(
    ("changes", "action", "sentence"),
    [
        (
            {"default-runtime": "nvidia"},
            "reload",
            'daemon.json makes "nvidia" the default runtime, but the running Docker uses "swarmhook"',
        ),
        (
            {"default-runtime": None},
            "restart",
            'daemon.json makes "runc" the default runtime, but the running Docker uses "swarmhook"',
        ),
        (
            {"node-generic-resources": ["gpu=1"]},
            "restart",
            "daemon.json advertises gpu=1, but the running Docker still has gpu=GPU-1",
        ),
        (
            {"runtimes": {"kata": {}}},
            "restart",
            "daemon.json no longer registers the runtime swarmhook, but the running Docker still has it",
        ),
        (
            {"labels": ["zone=a"]},
            "reload",
            "daemon.json no longer sets swarmhook.cuda=12.4, but the running Docker still does",
        ),
    ],
)
def test_each_difference_is_a_sentence(changes, action, sentence):
    found = compare(changes)
    assert (found.action, list(found.differences.values())) == (action, [sentence])
    assert found.updates_node == ("labels" in changes)


def test_what_flags_give_is_no_difference():
    flags = ("--node-generic-resource", "gpu=GPU-1"), ("--default-runtime", "swarmhook")
    assert compare({"node-generic-resources": None, "default-runtime": None}, *flags).action == "nothing"


def test_a_count_is_compared_as_a_number():
    changes = {"node-generic-resources": ["ssd = +02"]}
    assert compare(changes, GenericResources=[api.named_resource("ssd", 2)]).action == "nothing"


def test_no_reload_where_it_would_drop_a_runtime_given_by_flag():
    assert compare({"labels": ["swarmhook.cuda=13.0"]}, ("--add-runtime", "nvidia=/x")).action == "restart"
