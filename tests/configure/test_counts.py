"""--counts: swarm is told how many, and the node knows which."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmhook.base import paths
from swarmhook.node import survey
from swarmhook.nvidia import smi

from ..support import gpus
from ..support.machine import Machine
from .helpers import advertise, config, report, settle, under

CARDS = [gpus.t4(0), gpus.t4(1), gpus.l4(2)]
A, B, L4 = (card.uuid for card in CARDS)


def meanings(machine):
    """The units of each kind, as the runtime works them out from the files."""
    table = survey.survey(str(machine.root), inventory=smi.parse(gpus.smi_csv(machine.cards), "gpus")).table
    return {kind: table.units(kind) for kind in table.gpu_kinds}


def test_counts_are_the_default_and_uuids_a_choice_that_is_remembered(machine):
    settle(machine)
    assert machine.resources == ["gpu_t4=2", "gpu_l4=1"]
    assert report(machine)["warnings"] == []
    assert report(machine)["kinds"] == {"gpu_t4": [A, B], "gpu_l4": [L4]}
    settle(machine, "--no-counts")
    assert machine.resources == [*under("gpu_t4", A, B), f"gpu_l4={L4}"]
    machine.configure("--undo")
    assert machine.resources == ["gpu_t4=2", "gpu_l4=1"]


@pytest.mark.parametrize(
    ("version", "has_counts"), [("23.0.1", True), ("23.0.2", False), ("25.0.2", False), ("25.0.3", True)]
)
def test_an_engine_that_misjudges_counts_gets_uuids_until_it_is_upgraded(machine, version, has_counts):
    machine.install("dockerd", f"#!/bin/sh\necho 'Docker version {version}, build 1'\n")
    assert ("misjudges counts" in machine.configure().stderr) != has_counts
    assert ("gpu_l4=1" in machine.resources) == has_counts
    machine.install("dockerd", "#!/bin/sh\necho 'Docker version 28.5.2, build 1'\n")
    machine.configure()
    assert machine.resources == ["gpu_t4=2", "gpu_l4=1"]


@pytest.mark.parametrize(
    ("by_hand", "flags", "resources"),
    [
        ([], "--kind gpu --exclude 1", ["gpu=2"]),
        ([], "--kind 1=spare", ["gpu_t4=1", "spare=1", "gpu_l4=1"]),
        ([], "--share 2 --share gpu_l4=5 --hook", ["gpu_t4=4", "gpu_l4=5"]),
        ([f"small={A}", f"big={B}", f"big={L4}"], "", ["small=1", "big=2"]),
        ([f"gpu={A}", f"gpu={B}", f"gpu_l4={L4}"], "", ["gpu=2", "gpu_l4=1"]),
        ([*under("t4", f"{A}::0", f"{A}::1", f"{B}::0", f"{B}::1"), "ssd=4"], "", ["ssd=4", "t4=4", "gpu_l4=1"]),
        ([*under("gpu_t4", A, B), f"gpu_l4={L4}", f"any={L4}"], "", ["gpu_t4=2", "gpu_l4=1", "any=1"]),
        ([*under("gpu_t4", A, B), f"gpu_l4={L4}", *under("gpu", A, B, L4)], "", ["gpu_t4=2", "gpu_l4=1", "gpu=3"]),
    ],
)
def test_a_count_means_the_gpus_that_uuids_named(machine, by_hand, flags, resources):
    advertise(machine, *by_hand)
    machine.configure("--no-counts", *flags.split())
    by_uuid, named = machine.resources, meanings(machine)
    settle(machine, "--counts")
    assert (machine.resources, meanings(machine)) == (resources, named)
    settle(machine, "--no-counts")
    assert machine.resources == by_uuid


def test_a_label_tells_managers_which_counts_are_gpus(machine):
    def labels_after(*flags):
        settle(machine, *flags)
        return [label for label in machine.daemon["labels"] if "counted" in label]

    assert labels_after("--counts") == []
    assert labels_after("--kind", "0=small", "--kind", "2=big") == ["swarmhook.gpu.counted=big,small"]
    assert labels_after("--no-counts") == []


def test_a_task_gets_the_card_of_a_hand_made_kind(driver):
    advertise(driver, f"small={B}", f"big={A}", f"big={L4}")
    driver.configure("--counts")
    assert driver.create("DOCKER_RESOURCE_SMALL=1").visible == [B]
    assert sorted(driver.create("DOCKER_RESOURCE_BIG=2").visible) == sorted([A, L4])


def test_a_kind_with_another_vendors_cards_cannot_be_counted(machine):
    advertise(machine, *under("gpu", A, "GPU-1f3a5c7e9b2d4f60"))
    before = machine.files()
    assert "another vendor's cards" in machine.configure("--counts", status=1).stderr
    assert machine.files() == before
    assert "advertises UUIDs, because gpu also lists another vendor's cards" in machine.configure().stderr
    assert f"gpu={A}" in machine.resources


def test_slices_are_counted(driver):
    driver.plug(gpus.partitioned_a100s(2))
    settle(driver, "--counts", "--exclude", "1")
    assert driver.resources == ["gpu_a100_40gb_mig_1g_5gb=2"]
    given = driver.create("DOCKER_RESOURCE_GPU_A100_40GB_MIG_1G_5GB=2").visible
    assert sorted(given) == sorted(card.uuid for card in driver.cards if card.parent == 0)


@pytest.mark.parametrize("by_hand", [[], under("gpu", A, B, L4), [*under("small", A, B), f"big={L4}"]])
def test_a_swapped_card_of_the_same_model_changes_nothing(docker, by_hand):
    machine = docker.machine
    advertise(machine, *by_hand)
    docker.configure(counts=True)
    machine.cards = [gpus.t4(0), gpus.t4(1, "new"), gpus.l4(2, "new")]
    assert report(machine, "--dry-run", "--fail-if-pending")["docker_needs"] == "nothing"
    assert {uuid for units in meanings(machine).values() for uuid in units} == {card.uuid for card in machine.cards}


def test_a_card_of_another_model_does_not_inherit_a_count(machine):
    machine.cards = [gpus.t4(0)]
    machine.configure("--counts")
    machine.cards = [gpus.l4(0)]
    assert meanings(machine) == {"gpu_t4": [A]}
    settle(machine)
    assert machine.resources == ["gpu_l4=1"]


@pytest.mark.parametrize("others", ["--by-model", "--kind=work"])
def test_a_kind_given_to_one_card_passes_to_its_replacement(machine, others):
    machine.configure(others, "--kind", "1=spare")
    before = machine.resources
    machine.cards[1] = gpus.t4(1, "new")
    assert meanings(machine)["spare"] == [machine.cards[1].uuid]
    settle(machine)
    assert machine.resources == before
    assert config(machine)["swarmhook"]["kinds"] == {machine.cards[1].uuid: "spare"}


def test_remove_gives_an_adopted_kind_its_uuids_back(machine):
    advertise(machine, f"small={A}", f"small={B}", "ssd=1")
    machine.configure("--counts", "--share", "2", "--kind", "2=big")
    machine.configure("--remove")
    assert machine.daemon == {"node-generic-resources": ["ssd=1", *under("small", A, B)]} and config(machine) == {}


def test_remove_leaves_no_count_that_it_cannot_name(machine):
    advertise(machine, f"gpu={A}")
    machine.configure("--counts")
    machine.path(paths.OFFER).unlink()
    assert "gpu=3 is dropped" in machine.cli("configure", "--remove").stderr and machine.daemon == {}


_STEPS = [
    *["--kind gpu", "--kind 0=one", "--kind 0=", "--kind gpu_l4=big", "--by-model", "--no-by-model"],
    *["--exclude 1", "--include 1", "--share 2", "--share 1", "--share 20GB", "--exact"],
]


@settings(max_examples=25)
@given(
    by_hand=st.sampled_from([[], under("NVIDIA-GPU", A, B, L4), [f"small={A}", f"big={B}", f"big={L4}"]]),
    steps=st.lists(st.sampled_from(_STEPS), min_size=1, max_size=3),
)
def test_after_any_choices_the_runtime_agrees_with_configure_and_a_second_run_changes_nothing(by_hand, steps):
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, CARDS)
        machine.write(paths.CONFIG, "")
        advertise(machine, *by_hand)
        for step in steps:
            kinds = report(machine, "--counts", *step.split())["kinds"]
            assert meanings(machine) == kinds
            assert sorted(machine.resources) == sorted(f"{kind}={len(units)}" for kind, units in kinds.items())
        machine.configure("--check")
        machine.configure("--check", "--counts", *steps[-1].split())


def test_a_general_kind_is_counted_though_one_of_its_cards_is_too_small_for_a_slot(machine):
    advertise(machine, *under("gpu", *(card.uuid for card in machine.cards)))
    machine.configure("--share", "16GB")
    settle(machine, "--counts")
    assert machine.resources == ["gpu=1"]
