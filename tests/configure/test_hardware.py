"""Cards that are odd, unreadable, or known by an earlier name."""

import json
import shutil

import pytest

from swarmhook.base import paths
from swarmhook.node import inventory
from swarmhook.nvidia.kinds import size_sold_gb

from ..support import gpus
from .helpers import advertise, config, report, settle, under

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
A100, DISPLAY = gpus.card("NVIDIA A100-SXM4-80GB", 81920, 0), gpus.card("NVIDIA DGX Display", 4096, 1)


def test_the_last_good_inventory_is_seeded_by_a_write_and_from_the_driver_alone(driver):
    driver.configure("--dry-run")
    saved = f"index, name, uuid, driver_version\n0, Tesla T4, {A}, 550.54.15\n"
    assert driver.cli("configure", "--gpus-from", "-", input=saved).exit_code == 0
    assert inventory.last_good(str(driver.root)) is None
    driver.configure()
    assert [gpu.uuid for gpu in inventory.last_good(str(driver.root)).gpus] == [A, B, L4]


def test_the_driver_is_found_under_the_toolkits_root(driver):
    shutil.copytree(gpus.nvml_folder(), driver.path("/run/nvidia/driver/usr/lib64"))
    driver.env["LD_LIBRARY_PATH"] = ""
    driver.write(paths.CONFIG, '[nvidia-container-cli]\nroot = "/run/nvidia/driver"\n')
    assert report(driver)["kinds"] == {"gpu_t4": [A, B], "gpu_l4": [L4]}


@pytest.mark.parametrize("was_seen", [True, False])
@pytest.mark.parametrize("name", ["1", B[:12]])
@pytest.mark.parametrize("form", ["--counts", "--no-counts"])
def test_an_unreadable_card_stays_advertised_and_can_be_named(node, was_seen, name, form):
    node.configure(form)
    if not was_seen:
        node.path(paths.INVENTORY).unlink()
    before = node.resources
    node.set_facts("1 lost")
    said = node.configure().stderr
    assert "GPU 1 has failed" in said and "stays advertised" in said and node.resources == before
    assert "from the next container on, with no restart" in node.configure("--exclude", name).stderr
    assert config(node)["swarmhook"]["exclude"] == [B]
    node.set_facts()
    node.configure("--include", name)
    assert sorted(node.resources) == sorted(before)


def test_a_card_that_was_never_readable_is_named_by_its_index(driver):
    driver.set_facts("1 lost")
    assert "it is left out" in driver.configure().stderr
    driver.configure("--exclude", "1")
    driver.set_facts()
    driver.configure("--check")


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_a_display_card_is_left_out_of_a_new_node(machine, flags):
    machine.cards = [A100, DISPLAY]
    assert "drives the screen, so it is left out; --include 1" in settle(machine, *flags)
    assert machine.offered == [f"gpu_a100_80gb={A100.uuid}"]
    assert "swarmhook.gpu.memory.at-least.80gb=true" in machine.daemon["labels"]
    settle(machine, *flags, "--include", "1")
    assert f"gpu_dgx_display={DISPLAY.uuid}" in machine.offered


@pytest.mark.parametrize(("by_hand", "after"), [(f"gpu={DISPLAY.uuid}", 2), ("gpu=2", 2), ("gpu=1", 1)])
def test_a_display_card_stays_where_it_is_advertised(machine, by_hand, after):
    machine.cards = [A100, DISPLAY]
    advertise(machine, by_hand)
    settle(machine)
    assert len(machine.offered) == after


def test_a_card_that_reports_no_memory_earns_a_note(machine):
    listing = f"index, name, uuid, memory.total [MiB]\n0, NVIDIA Thor, {A}, [N/A]\n"
    said = machine.cli("configure", "--gpus-from", "-", input=listing).stderr
    assert "no memory labels, since the memory of GPU 0 (NVIDIA Thor) is not reported" in said
    assert not [label for label in machine.daemon["labels"] if "memory" in label]


def test_a_kind_that_assumes_a_size_says_so_once(machine):
    listing = f"GPU 0: NVIDIA GeForce RTX 4060 Ti (UUID: {A})\n"
    first, second = (machine.cli("configure", "--gpus-from", "-", input=listing).stderr for _ in range(2))
    assert "assumes the 8 GB card" in first and "assumes" not in second


def test_a_kind_of_several_models_warns_that_a_label_describes_the_node(machine):
    machine.configure()
    assert "gpu pools Tesla T4 and NVIDIA L4" in machine.configure("--kind", "gpu").stderr
    assert "a label describes the node" not in machine.configure().stderr


@pytest.mark.parametrize(("earlier", "step"), [("", ""), ("--by-model", "--kind gpu_rtx4090_48gb=gpu_rtx4090")])
@pytest.mark.parametrize("form", ["--no-counts", "--counts"])
def test_a_rebuilt_card_keeps_the_kind_that_the_first_release_gave_it(machine, earlier, step, form):
    machine.cards = [gpus.card("NVIDIA GeForce RTX 4090", 24564, 0)]  # it has the same UUID, and earns that kind
    kinds = report(machine, form, *earlier.split())["kinds"]
    machine.cards = [gpus.card("NVIDIA GeForce RTX 4090", 49140, 0)]
    assert report(machine, *step.split())["kinds"] == report(machine)["kinds"] == kinds


def test_a_new_node_gets_the_present_name(machine):
    machine.cards = [gpus.card("NVIDIA GeForce RTX 4090", 49140, 0)]
    assert list(report(machine)["kinds"]) == ["gpu_rtx4090_48gb"]


def test_deny_all_is_remembered(machine):
    settle(machine, "--unreserved", "DENY-ALL")
    assert config(machine)["swarmhook"]["unreserved"] == "deny-all"


def test_remove_gives_back_a_default_runtime_that_a_flag_defines(machine):
    machine.write("/lib/systemd/system/docker.service", "[Service]\nExecStart=dockerd --add-runtime=nvidia=/usr/bin/n")
    original = {"default-runtime": "nvidia", "node-generic-resources": under("gpu", "GPU-1f3a5c7e9b2d4f60")}
    machine.write(paths.DAEMON_JSON, json.dumps(original))
    machine.configure()
    machine.configure("--remove")
    assert machine.daemon == original


@pytest.mark.parametrize(
    ("name", "mib", "sold"),
    [
        ("NVIDIA H100 NVL", 95830, 94),
        ("NVIDIA H200", 143771, 141),
        ("NVIDIA GH200 144G HBM3e", 146831, 144),
        ("NVIDIA B300 SXM6 AC", 275040, 288),
        ("NVIDIA GeForce RTX 2080 Ti", 11264, 11),
        ("NVIDIA GB10", None, 128),
    ],
)
def test_a_card_counts_with_the_size_on_its_box(name, mib, sold):
    assert size_sold_gb(name, mib) == sold


def test_a_lost_card_that_still_has_a_uuid_gets_no_kind_until_it_can_be_read(driver):
    driver.set_facts("2 lost_but_listed")
    driver.configure()
    assert driver.resources == ["gpu_t4=2"]
    driver.set_facts()
    driver.configure()
    assert driver.resources == ["gpu_t4=2", "gpu_l4=1"]


def test_a_lost_card_that_still_has_a_uuid_takes_no_label_away(node):
    before = node.daemon
    node.set_facts("1 lost_but_listed")
    node.configure()
    assert node.daemon == before and "swarmhook.gpu.memory.at-least.16gb=true" in before["labels"]
