"""A card is reserved or open: `--gpus` and `--device` never meet a reservation on one."""

import json
import shutil

import pytest

from swarmhook.base import events, paths

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_HOOK, NVIDIA_RUNTIME

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
T4S = "DOCKER_RESOURCE_GPU_T4"
HOOK = {"prestart": [{"path": f"/usr/bin/{NVIDIA_HOOK}"}]}


def nodes_of(minors):
    devices = [{"path": f"/dev/nvidia{minor}", "type": "c", "major": 195, "minor": minor} for minor in minors]
    rules = [{"allow": True, "type": "c", "major": 195, "minor": minor, "access": "rwm"} for minor in minors]
    return {"devices": devices, "resources": {"devices": rules}}


class Docker:
    """Makes of `--gpus` what an engine before 29.2 does, or a later one."""

    def __init__(self, machine, is_new):
        self.machine, self.is_new = machine, is_new

    def bundle(self, name, count=0, ids=(), capabilities=(), env=()):
        request = {"Driver": "", "Count": count, "DeviceIDs": list(ids), "Capabilities": [["gpu", *capabilities]]}
        names = list(ids) or [str(index) for index in range(3 if count < 0 else count)]
        if self.is_new:
            minors = [[A, B, L4].index(name) if "GPU" in name else int(name) for name in ",".join(names).split(",")]
            env, fields = [*env, f"{NVD}=void"], {"linux": nodes_of(minors)}
        else:
            env, fields = [*env, f"{NVD}={'all' if count < 0 else ','.join(names)}"], {"hooks": HOOK}
        return self.machine.docker_bundle(name, *CUDA_IMAGE, *env, host_config={"DeviceRequests": [request]}, **fields)

    def run(self, name, *arguments, **more):
        return self.machine.create_from(self.bundle(name, *arguments, **more))

    def cards(self, name, *arguments, **more):
        """The indices of the cards that it gets."""
        outcome = self.run(name, *arguments, **more)
        assert outcome.status == 0, outcome.stderr
        if self.is_new:
            return sorted(int(node[-1]) for node in outcome.nodes if node[-1].isdigit())
        assert outcome.spec["hooks"] == HOOK
        names = {"all": [0, 1, 2], A: [0], B: [1], L4: [2], "0": [0], "1": [1], "2": [2]}
        return sorted(index for name in outcome.env[NVD].split(",") for index in names[name])


@pytest.fixture(params=[False, True], ids=["before 29.2", "from 29.2"])
def docker(node, request):
    return Docker(node, request.param)


def reserve(machine, name, variable):
    return machine.create_from(machine.docker_bundle(name, variable))


def test_a_count_gets_the_least_used_open_cards(docker, node):
    assert reserve(node, "train", f"{T4S}=1").visible == [A]
    assert [docker.cards(f"web-{number}", 1) for number in range(4)] == [[1], [2], [1], [2]]
    assert docker.cards("pair", 2) == [1, 2]
    assert (
        "asks for 3 GPUs, and this node has 2 that no reservation is on (GPU 0 is held by train)"
        in docker.run("big", 3).refusal
    )


def test_no_reservation_gets_a_card_until_its_last_sharer_has_gone(docker, node):
    first, second = docker.run("first", ids=["1"]), docker.run("second", ids=[B])
    assert reserve(node, "train", f"{T4S}={B}").visible == [A]
    shutil.rmtree(first.bundle)
    assert "second" in reserve(node, "later", f"{T4S}=1").refusal
    shutil.rmtree(second.bundle)
    assert reserve(node, "later", f"{T4S}=1").visible == [B]


def test_a_slot_and_a_sharer_exclude_each_other(docker, node):
    node.configure("--share", "4")
    assert reserve(node, "train", f"{T4S}=1").visible == [A]
    assert docker.cards("web", 1) == [1]
    assert "3 free" in reserve(node, "big", f"{T4S}=4").refusal
    assert 'swarmhook_kind_slots_free{kind="gpu_t4"} 3.0' in node.cli("metrics").stdout


def test_all_is_every_open_card(docker, node):
    everything = docker.run("everything", -1)
    assert "held by everything" in reserve(node, "train", f"{T4S}=1").refusal
    shutil.rmtree(everything.bundle)

    reserve(node, "train", f"{T4S}=1")
    node.cli("cordon", "2", "--reason", "fan")
    assert docker.cards("rest", -1) == [1]
    logged = events.recent(str(node.root), 1)[0]["message"]
    assert logged.endswith("gets the 1 that are open: GPU 0 is held by train and GPU 2 is cordoned: fan")


def test_all_is_refused_where_no_card_is_open(docker, node):
    reserve(node, "train", "DOCKER_RESOURCE_GPU=3")
    assert "every open GPU, and this node has 0" in docker.run("web", -1).refusal


def test_a_named_card_is_given_or_its_holder_is_named(docker, node):
    reserve(node, "train", f"{T4S}=1")
    assert docker.cards("web", ids=["1,2"]) == [1, 2]
    assert "GPU 0 is held by train" in docker.run("other", ids=[A]).refusal
    node.cli("cordon", "1")
    assert "GPU 1 is cordoned" in docker.run("other", ids=["1"]).refusal


def test_an_excluded_card_is_given_only_by_name(docker, node):
    node.configure("--exclude", "0")
    assert docker.cards("web", 1) == [1]
    assert docker.cards("desktop", ids=["0"]) == [0]


@pytest.mark.parametrize("how", [{"capabilities": ["utility"]}, {"env": ["SWARMHOOK_UNRESERVED=allow"]}])
def test_a_monitor_gets_what_it_asks_for_and_holds_nothing(docker, node, how):
    reserve(node, "train", f"{T4S}=1")
    assert docker.cards("exporter", -1, **how) == [0, 1, 2]
    assert reserve(node, "second", f"{T4S}=1").visible == [B]


def test_an_image_that_asks_only_for_utility_is_a_monitor(node):
    outcome = node.create(f"{NVD}=all", "NVIDIA_DRIVER_CAPABILITIES=utility")
    assert (outcome.went_to, outcome.visible) == (NVIDIA_RUNTIME, ["all"])
    assert node.create(f"{NVD}=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility").visible == ["void"]


@pytest.mark.parametrize(
    "host_config",
    [
        {"Devices": [{"PathOnHost": "/dev/nvidia0"}]},
        {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=0"]}]},
    ],
)
def test_the_device_flag_names_a_card(node, host_config):
    def run(name):
        return node.create_from(node.docker_bundle(name, linux=nodes_of([0]), host_config=host_config))

    first = run("first")
    assert first.nodes == ["/dev/nvidia0"]
    assert reserve(node, "train", f"{T4S}=1").visible == [B]
    shutil.rmtree(first.bundle)
    reserve(node, "other", f"{T4S}=1")
    assert "GPU 0 is held by other" in run("second").refusal


def test_a_privileged_container_has_asked_for_nothing(node):
    reserve(node, "train", f"{T4S}=1")
    linux = {**nodes_of([0, 1, 2]), "resources": {"devices": [{"allow": True, "access": "rwm"}]}}
    assert node.create_from(node.docker_bundle("agent", linux=linux)).went_to == "runc"
    assert reserve(node, "second", f"{T4S}=1").visible == [B]


def test_a_running_container_counts_though_it_predates_swarmhook_or_lost_its_lease(docker, node):
    (docker.bundle("older", 1) / "init.pid").write_text("1")
    (docker.run("newer", 1).bundle / "init.pid").write_text("1")
    shutil.rmtree(node.path(paths.LEASES))
    node.path(paths.LEASES + ".without-gpus").unlink(missing_ok=True)
    assert reserve(node, "train", "DOCKER_RESOURCE_GPU=1").visible == [L4]


def test_status_shows_the_sharers_as_one_hold_on_the_card(docker, node):
    for name in ("first", "second"):
        docker.run(name, ids=["0"])
    card = json.loads(node.cli("status", "--json").stdout)["node"]["gpus"][0]
    assert [holder["reserved"] for holder in card["holders"]] == [False, False]
    assert 'swarmhook_kind_slots_free{kind="gpu_t4"} 1.0' in node.cli("metrics").stdout
    assert " 1/1" in node.cli("status").stdout


def test_under_allow_nothing_is_leased(docker, node):
    node.configure("--unreserved", "allow")
    reserve(node, "train", f"{T4S}=1")
    assert docker.cards("web", 1) == [0]
