"""Only a ready device is given out."""

import json

import pytest

from swarmhook.base import events, paths
from swarmhook.node.survey import survey

from ..support import gpus

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
T4S = "DOCKER_RESOURCE_GPU_T4"


def cordon(node, uuid, reason):
    assert node.cli("cordon", uuid, "--reason", reason).exit_code == 0


def fail(node, uuid, reason):
    node.write(paths.HEALTH, json.dumps({"format": 1, "cards": {uuid: {"evidence": {"kernel": reason}, "since": 7}}}))


def lose(node):
    node.set_facts("0 lost")
    node.path(paths.SNAPSHOT).unlink()


MISHAPS = {
    "is excluded": lambda node: node.configure("--exclude", "0"),
    "is cordoned: a noisy fan": lambda node: cordon(node, A, "a noisy fan"),
    "has failed: Xid 79": lambda node: fail(node, A, "Xid 79"),
    "has failed: the driver cannot open it (GPU is lost)": lose,
    "has failed: the driver no longer lists it": lambda node: node.plug(node.cards[1:]),
}


@pytest.mark.parametrize("reason", MISHAPS)
def test_a_named_card_that_is_out_is_replaced_and_then_the_reason_is_told(node, reason):
    node.create("NVIDIA_VISIBLE_DEVICES=void")  # so that there is a snapshot to go out of date
    MISHAPS[reason](node)
    assert node.create(f"{T4S}={A}").visible == [B]
    (event,) = events.recent(str(node.root), 1)
    assert (event["event"], event["message"]) == ("reassigned", f"{T4S} names {A}, which {reason}; gave {B} instead")
    refusal = node.create(f"{T4S}={A}").refusal
    assert reason in refusal and "restart" not in refusal
    assert node.create("DOCKER_RESOURCE_GPU=1").visible == [L4]
    assert "0 free" in node.create("DOCKER_RESOURCE_GPU=1").refusal


@pytest.mark.parametrize("value", [B, "1"])
@pytest.mark.parametrize("reason", MISHAPS)
def test_a_task_whose_card_went_to_another_as_a_replacement_is_told_of_the_card_that_is_out(node, reason, value):
    node.create("NVIDIA_VISIBLE_DEVICES=all")
    MISHAPS[reason](node)
    assert node.create(f"{T4S}={A}").visible == [B]
    assert reason in node.create(f"{T4S}={value}").refusal


def test_an_excluded_card_of_another_model_is_not_blamed(node):
    node.configure("--exclude", "2")
    node.create(f"{T4S}=2")
    refusal = node.create(f"{T4S}=1").refusal
    assert "excluded" not in refusal and "stop a holder" in refusal


def test_a_count_is_told_why_its_cards_are_out_and_gets_one_that_returns(node):
    cordon(node, L4, "on loan")
    refusal = node.create("DOCKER_RESOURCE_GPU_L4=1").refusal
    assert "(GPU 2 is cordoned: on loan)" in refusal and "'sudo swarmhook uncordon 2'" in refusal
    node.cli("uncordon", L4)
    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == [L4]


def test_a_cordon_covers_a_cards_slots_and_slices(driver):
    first, second, *slices = gpus.partitioned_a100s(2)
    driver.plug([first, second, *slices])
    driver.configure("--share", "2")
    cordon(driver, first.uuid, "")
    taken = driver.create("DOCKER_RESOURCE_GPU_A100_40GB_MIG_1G_5GB=4").visible
    assert taken == [piece.uuid for piece in slices if piece.parent == 1]


def test_a_cordon_covers_slices_while_the_driver_cannot_say_whose_they_are(driver):
    card, *slices = gpus.partitioned_a100s(1)
    driver.plug([card, *slices])
    driver.configure()
    cordon(driver, card.uuid, "")
    driver.write(paths.DRIVER_VERSION, "another boot")
    driver.plug(driver.cards, fault=9)
    assert "is cordoned" in driver.create("DOCKER_RESOURCE_GPU_A100_40GB_MIG_1G_5GB=1").refusal


@pytest.mark.parametrize("content", ["", "[]", '{"gpus": {"a": 1}}', '{"gpus": {"a": {"reason": "", "since": 1e999}}}'])
def test_damaged_cordons_refuse_gpu_tasks_alone(node, content):
    node.write(paths.CORDONS, content)
    assert f"{paths.CORDONS} " in node.create(f"{T4S}=1").refusal
    assert node.create("NVIDIA_VISIBLE_DEVICES=all", "SWARMHOOK_UNRESERVED=allow").status == 0


@pytest.mark.parametrize("is_remembered", [True, False])
def test_an_unreadable_card_keeps_its_row(node, monkeypatch, is_remembered):
    node.create(f"{T4S}=1")
    if not is_remembered:
        node.path(paths.INVENTORY).unlink()
    node.set_facts("1 lost")
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    table = survey(str(node.root)).table
    (row,) = table.named("1")
    assert table.named(B[:12]) == [row]
    assert (row.state, row.kinds, row.model) == ("failed", ["gpu_t4"], "Tesla T4")


def test_where_gpu_is_a_kind_it_keeps_that_meaning(node):
    node.configure("--kind", "2=gpu")
    assert node.create("DOCKER_RESOURCE_GPU=1").visible == [L4]
    assert "has 1 of that kind and 0 free" in node.create("DOCKER_RESOURCE_GPU=1").refusal


def test_any_gpu_is_a_whole_card(driver):
    card, *slices = gpus.partitioned_a100s(1)
    driver.plug([card, gpus.t4(1), gpus.l4(2), *slices])
    driver.configure("--share", "2")
    driver.create(f"{T4S}=1")
    assert driver.create("DOCKER_RESOURCE_GPU=1").visible == [L4]
    assert "has 2 of that kind and 0 free" in driver.create("DOCKER_RESOURCE_GPU=1").refusal


def test_a_count_of_a_model_leaves_out_a_card_that_was_renamed(node):
    node.configure("--kind", "0=spare")
    node.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": ["gpu_t4=1", "spare=1"]}))
    assert [node.create(f"{name}=1").visible for name in (T4S, "DOCKER_RESOURCE_SPARE")] == [[B], [A]]


def test_a_placeholder_gets_no_gpu_and_no_lease(node):
    for _ in range(2):
        outcome = node.create("SWARMHOOK_PLACEHOLDER=1", f"DOCKER_RESOURCE_GPU_L4={L4}", "NVIDIA_VISIBLE_DEVICES=all")
        assert (outcome.went_to, outcome.visible, outcome.nodes) == ("runc", ["void"], [])
    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == [L4]
