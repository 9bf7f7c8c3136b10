"""--exact: the command line is the node's whole set of choices."""

import pytest

from swarmhook.base import paths

from ..support import gpus
from .helpers import advertise, config, report, settle, under

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid


def meaning(machine):
    ours = config(machine)["swarmhook"]
    return sorted(machine.resources), sorted(machine.daemon["labels"]), machine.daemon["default-runtime"], ours


@pytest.mark.parametrize("declared", ["", "--counts --kind gpu_l4=big --exclude 1 --share big=6GB --unreserved deny"])
@pytest.mark.parametrize(
    "by_hand",
    [
        "--kind gpu --share 3 --hook --inject cdi",
        "--kind 0=gpu_l4 --exclude 2 --unreserved deny-all",
        "--by-model --no-counts --include 1 --share gpu_t4=2",
    ],
)
def test_a_choice_made_by_hand_is_found_and_put_back(machine, declared, by_hand):
    flags = ["--exact", *declared.split()]
    settle(machine, *flags)
    before = meaning(machine)
    machine.configure(*by_hand.split())
    drifted = machine.files()
    assert report(machine, "--check", *flags, status=1)["docker_needs"] == "restart" and machine.files() == drifted
    settle(machine, *flags)
    after = meaning(machine)
    after[3]["before"].pop("added-runtime", None)
    assert after == before


@pytest.mark.parametrize(
    "entries", [under("mine", A, B, L4), under("gpu_t4", A, B, L4), under("gpu_t4", f"{A}::0", f"{A}::1"), ["gpu_t4=2"]]
)
def test_an_edit_of_daemon_json_is_put_back(machine, entries):
    advertise(machine, *under("gpu_t4", A, B))
    machine.configure("--exact")
    before = machine.resources
    advertise(machine, *entries)
    settle(machine, "--exact")
    assert machine.resources == before


def test_a_bad_value_is_put_back(machine):
    machine.configure("--exact")
    before = machine.files()
    machine.set_choice("share = 0")
    machine.configure("--exact")
    assert machine.files() == before


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
@pytest.mark.parametrize("entries", [under("NVIDIA-GPU", A, B, L4), [f"small={A}", f"big={B}", f"big={L4}"]])
def test_kinds_from_before_swarmhook_are_its_default(machine, form, entries):
    advertise(machine, *entries)
    settle(machine, "--exact", form)
    settle(machine, "--exact")
    assert machine.offered == entries and "kinds" not in config(machine)["swarmhook"]


def test_a_declaration_holds_after_it_has_renamed_a_kind_or_lost_a_card(machine):
    advertise(machine, *under("NVIDIA-GPU", A, B, L4))
    flags = ["--exact", "--exclude", B, "--kind", "NVIDIA-GPU=gpu"]
    machine.configure(*flags)
    del machine.cards[1]
    machine.configure(*flags)
    assert machine.offered == under("gpu", A, L4) and B in machine.read(paths.CONFIG)


def test_an_exclusion_that_could_not_be_declared_twice_is_refused_the_first_time(machine):
    advertise(machine, *under("small", A, B), *under("gpu_l4", L4))
    before = machine.files()
    error = machine.configure("--exact", "--exclude", "small", status=1).stderr
    assert f"use --exclude {A} --exclude {B}" in error and machine.files() == before
    settle(machine, "--exact", "--exclude", "gpu_l4")
    assert machine.offered == under("small", A, B)
