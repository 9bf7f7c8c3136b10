"""--share, by number and by size, and --limit-memory."""

from collections import Counter

import pytest

from swarmhook.base import ids

from ..support import gpus
from .helpers import advertise, config, report, settle, under

T4, RTX4090 = gpus.t4(0), gpus.card("NVIDIA GeForce RTX 4090", 24564, 1)
A, B, L4 = T4.uuid, gpus.t4(1).uuid, gpus.l4(2).uuid


def slots(machine):
    return {kind: dict(Counter(map(ids.gpu_of, units))) for kind, units in report(machine, "--check")["kinds"].items()}


def test_each_card_gets_as_many_slots_as_fit(machine):
    machine.cards = [T4, RTX4090]
    said = settle(machine, "--kind", "gpu_6gb", "--share", "6GB", "--no-counts")
    big = RTX4090.uuid
    assert machine.resources == under("gpu_6gb", f"{A}::0", f"{big}::0", f"{A}::1", f"{big}::1", f"{big}::2")
    assert "5 slots of 6GB in all" in said and "slots of 5.9GB would make it 4" in said and "make it 3" not in said
    settle(machine, "--counts")
    assert machine.resources == ["gpu_6gb=5"]
    settle(machine, "--share", "1")
    assert machine.resources == ["gpu_6gb=2"]


def test_a_size_for_one_kind_and_a_card_with_one_slot(machine):
    settle(machine, "--share", "gpu_l4=20 gb")
    assert machine.offered == [*under("gpu_t4", A, B), f"gpu_l4={L4}::0"]
    assert config(machine)["swarmhook"]["shares"] == {"gpu_l4": "20GB"}


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
def test_a_card_that_is_too_small_gets_none_and_keeps_its_kind(machine, form):
    advertise(machine, *under("work", A, L4), f"other={B}")
    assert "GPU 0 (Tesla T4) gets no slot of 20GB, since it has only 15360 MiB" in settle(
        machine, form, "--share", "work=20GB"
    )
    assert slots(machine) == {"work": {L4: 1}, "other": {B: 1}}
    settle(machine, "--share", "work=10GB")
    assert slots(machine) == {"work": {A: 1, L4: 2}, "other": {B: 1}}


def test_a_card_of_unknown_size_gets_none(machine):
    listing = f"GPU 0: NVIDIA GB10 (UUID: {A})\n"
    said = machine.cli("configure", "--share", "6GB", "--gpus-from", "-", input=listing).stderr
    assert "GPU 0 (NVIDIA GB10) gets no slot of 6GB, since its memory is unknown" in said and machine.resources == []
    assert "--share gpu_gb10=4" in said
    machine.cli("configure", "--share", "gpu_gb10=4", "--gpus-from", "-", input=listing)
    assert machine.resources == ["gpu_gb10=4"]


def test_a_machine_image_is_not_said_to_run_cgroup_v1(driver):
    said = driver.configure("--share", "6GB").stderr
    assert "memory limits need driver" in said and "cgroup" not in said


@pytest.mark.parametrize(("form", "entries"), [("--counts", 1), ("--no-counts", 8 * 137)])
def test_eight_large_cards_in_slots_of_one_gb(driver, form, entries):
    driver.plug([gpus.card("NVIDIA H200", 143771, minor) for minor in range(8)])
    driver.configure(form, "--share", "1GB")
    assert len(driver.resources) == entries and set(slots(driver)["gpu_h200"].values()) == {137}
    assert len(driver.create("DOCKER_RESOURCE_GPU_H200=100").visible) == 1


def test_more_slots_than_daemon_json_can_hold_are_refused(machine):
    machine.cards = [gpus.t4(minor) for minor in range(80)]
    assert "--counts" in machine.configure("--share", "256", "--no-counts", status=1).stderr and machine.files() == {}


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
@pytest.mark.parametrize(("share", "each"), [("4", 4), ("5GB", 3)])
def test_sharing_follows_the_cards_to_another_kind(machine, form, share, each):
    machine.configure(form, "--share", f"gpu_t4={share}")
    settle(machine, "--kind", "gpu_t4=small")
    assert slots(machine) == {"gpu_l4": {L4: 1}, "small": {A: each, B: each}}
    machine.configure("--share", "small=2")
    settle(machine, "--by-model")
    assert slots(machine) == {"gpu_l4": {L4: 1}, "gpu_t4": {A: 2, B: 2}}


@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
@pytest.mark.parametrize("earlier", ["--share pool=4", "--share pool=5GB"])
@pytest.mark.parametrize(("share", "of_t4", "of_l4"), [("6GB", 2, 3), ("2", 2, 2)])
def test_a_share_that_is_given_beats_one_that_would_follow(machine, form, earlier, share, of_t4, of_l4):
    machine.configure(form, "--kind", "pool", *earlier.split())
    assert "keeps its own share" not in settle(machine, "--kind", "part", "--share", share)
    assert slots(machine) == {"part": {A: of_t4, B: of_t4, L4: of_l4}}


def test_a_kind_that_keeps_its_own_share_says_so(machine):
    assert "keeps its own share" not in machine.configure("--share", "2", "--share", "gpu_t4=4").stderr
    warnings = settle(machine, "--share", "6GB")
    assert "gpu_t4 keeps its own share, which is 4; use --share gpu_t4=6GB to change it" in warnings
    assert slots(machine) == {"gpu_l4": {L4: 3}, "gpu_t4": {A: 4, B: 4}}


def test_slots_made_by_hand_follow_too(machine):
    advertise(machine, *under("gpu_l4", f"{L4}::0", f"{L4}::1"))
    settle(machine, "--kind", "gpu_l4=big")
    assert slots(machine)["big"] == {L4: 2}


@pytest.mark.parametrize(("flags", "kind"), [("--kind gpu", "gpu"), ("--kind 0=gpu_l4", "gpu_l4")])
def test_sharing_that_cannot_follow_is_said_to_end(machine, flags, kind):
    machine.configure("--share", "gpu_t4=4")
    assert f"shared under gpu_t4 are whole under {kind}; use --share {kind}=4" in settle(machine, *flags.split())


@pytest.fixture
def enforcing(driver):
    driver.plug(driver.cards, driver="615.10")
    driver.write("/sys/fs/cgroup/cgroup.controllers", "")
    driver.install("nvidia-cdi-hook", "#!/bin/sh\necho apply-cuda-memory-limits\n")
    return driver


def test_limits_are_chosen_and_taken_back(enforcing):
    assert "no kind has any" in enforcing.configure("--limit-memory").stderr
    assert "slots do not limit memory" not in enforcing.configure("--share", "6GB").stderr
    assert config(enforcing)["swarmhook"]["limit-memory"] is True
    assert "slots do not limit memory" in enforcing.configure("--no-limit-memory").stderr
    assert config(enforcing)["swarmhook"]["limit-memory"] is False


def test_limits_that_the_node_cannot_enforce_are_refused_with_every_reason(driver):
    driver.path("/sys/fs/cgroup/memory").mkdir(parents=True)
    before = driver.files()
    error = driver.configure("--share", "6GB", "--limit-memory", status=1).stderr
    assert all(words in error for words in ("driver 615", "cgroup v2", "nvidia-cdi-hook")) and driver.files() == before


@pytest.mark.parametrize("flags", [(), ("--limit-memory",)])
def test_an_image_is_not_judged_by_the_machine_that_builds_it(machine, flags):
    said = machine.configure("--share", "6GB", *flags).stderr
    assert "if it can, which 'swarmhook doctor' tells" in said
    assert not any(words in said for words in ("driver 615", "nvidia-cdi-hook", "do not limit memory"))


def test_an_image_with_a_hook_install_cannot_limit_memory(machine):
    error = machine.configure("--share", "6GB", "--limit-memory", "--hook", status=1).stderr
    assert "runs too late" in error and "driver 615" not in error


def test_a_node_that_can_no_longer_enforce_limits_is_still_configured(enforcing):
    enforcing.configure("--share", "6GB", "--limit-memory")
    assert "--hook" in enforcing.configure("--hook", status=1).stderr
    enforcing.plug(enforcing.cards)
    assert "memory can no longer be limited" in enforcing.configure().stderr
