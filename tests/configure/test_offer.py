"""The offer holds until Docker restarts, and no count is lowered under tasks."""

import json

import pytest

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError

from ..support import gpus
from .helpers import advertise, config, report, under

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
T4S = "DOCKER_RESOURCE_GPU_T4"
COUNTS = ["gpu_t4=2", "gpu_l4=1"]


def add_task(machine, name="train.1", variable=T4S, **more):
    machine.record(name.replace(".", ""), name, task="t", env=[f"{variable}=1"], **more)


def at_boot(docker):
    docker.stop()
    docker.machine.write("/proc/self/cgroup", "0::/system.slice/swarmhook-refresh.service\n")
    return docker.machine.configure()


@pytest.mark.parametrize(
    ("running", "change", "words"),
    [
        ("", "--kind 0=gpu_prod", "lowers gpu_t4 from 2 to 1"),
        ("", "--kind gpu", "lowers gpu_t4 from 2 to 0 and lowers gpu_l4 from 1 to 0"),
        ("--share 4", "--share 2", "lowers gpu_t4 from 8 to 4"),
        ("--share 1GB", "--share 6GB", "lowers gpu_t4 from 30 to 4"),
        ("", "--no-counts", "turns gpu_t4 from a count into UUIDs"),
        ("--no-counts", "--counts", "turns gpu_t4 from UUIDs into a count"),
        ("--no-counts", "--exact", "turns gpu_t4 from UUIDs into a count"),
        ("", "--remove", "lowers gpu_t4 from 2 to 0"),
        ("--share 2", "--undo", "lowers gpu_t4 from 4 to 2"),
    ],
)
def test_a_count_is_lowered_only_together_with_a_restart(docker, running, change, words):
    machine = docker.machine
    machine.configure()
    machine.configure(*running.split())
    docker.start()
    before = machine.files()
    error = machine.configure(*change.split(), status=1).stderr
    assert words in error
    assert "add --restart" in error
    assert words in machine.configure("--dry-run", *change.split()).stderr
    assert machine.files() == before
    docker.stop()
    machine.configure(*change.split())


@pytest.mark.parametrize(
    "task",
    [
        {},
        {"labels": {"swarmhook.role": "placeholder"}},
        {"state": {"StartedAt": "0001-01-01T00:00:00Z"}},
    ],
    ids=["running", "placeholder", "about to start"],
)
def test_a_count_is_not_lowered_under_a_task_of_its_kind(docker, task):
    docker.configure()
    add_task(docker.machine, **task)
    before = docker.machine.files()
    with pytest.raises(SwarmhookError, match=r"it has train\.1;.*docker node update --availability drain"):
        docker.configure(renames=(("0", "gpu_prod"),))
    assert docker.machine.files() == before


@pytest.mark.parametrize(
    "task",
    [
        {"variable": "DOCKER_RESOURCE_GPU_L4"},
        {"state": {"StartedAt": "2026-01-01T00:00:00Z"}},
        {"state": {"StartedAt": "0001-01-01T00:00:00Z", "ExitCode": 128}},
    ],
    ids=["another kind", "ended", "refused"],
)
def test_other_tasks_do_not_keep_a_count_from_being_lowered(docker, task):
    docker.configure()
    add_task(docker.machine, **task)
    assert docker.configure(renames=(("0", "gpu_prod"),)).docker_did == "restart"
    assert sorted(docker.machine.resources) == ["gpu_l4=1", "gpu_prod=1", "gpu_t4=1"]


def test_a_stopped_docker_may_have_had_tasks_that_swarm_still_counts(docker):
    docker.configure()
    docker.stop()
    docker.machine.write("/var/lib/docker/swarm/docker-state.json", "{}")
    add_task(docker.machine, state={"StartedAt": "2026-01-01T00:00:00Z"})
    assert "start Docker" in docker.machine.configure("--kind", "0=gpu_prod", status=1).stderr


@pytest.mark.parametrize("gpu", ["1", "2"])
def test_an_exclusion_changes_nothing_for_docker(docker, gpu):
    docker.configure()
    add_task(docker.machine)
    before = docker.machine.daemon
    assert docker.configure(exclude=(gpu,)).docker_did == "nothing"
    assert docker.machine.daemon == before
    assert docker.machine.create("DOCKER_RESOURCE_GPU=2").visible == [
        uuid for uuid in (A, B, L4) if uuid != (A, B, L4)[int(gpu)]
    ]
    assert report(docker.machine, "--include", gpu)["docker_needs"] == "nothing"


def test_a_drained_node_drops_its_excluded_and_missing_cards(docker):
    docker.configure()
    del docker.machine.cards[2]
    docker.machine.configure("--exclude", "1")
    assert docker.machine.resources == COUNTS
    add_task(docker.machine, "relay.1", "OTHER", labels={"swarmhook.role": "relay"})
    assert docker.configure().docker_did == "nothing"
    add_task(docker.machine, "relay.1", "OTHER", state={"StartedAt": "2026-01-01T00:00:00Z"})
    assert docker.configure().docker_did == "restart"
    assert docker.machine.offered == [f"gpu_t4={A}"]


def test_the_boot_unit_swaps_and_adds_cards_and_lowers_no_count(docker):
    machine = docker.machine
    docker.configure()
    before = machine.files()
    machine.cards = [gpus.t4(1)]
    assert "stays advertised" in at_boot(docker).stderr
    assert machine.files() == before

    machine.cards = [gpus.t4(0, "new"), gpus.t4(1), gpus.t4(3)]
    at_boot(docker)
    assert machine.resources == ["gpu_t4=3", "gpu_l4=1"]
    assert machine.offered == [*under("gpu_t4", *(card.uuid for card in machine.cards)), f"gpu_l4={L4}"]


def test_the_boot_unit_keeps_a_count_whose_card_went_before_any_offer_was_stored(docker):
    docker.configure()
    docker.machine.path(paths.OFFER).unlink()
    docker.machine.cards = [gpus.t4(0)]
    at_boot(docker)
    assert docker.machine.resources == COUNTS


def test_the_boot_unit_keeps_the_count_of_a_card_that_entered_mig_mode(driver, docker):
    driver.plug(gpus.partitioned_a100s(1, places=())[:1])
    driver.configure()
    driver.plug(gpus.partitioned_a100s(1))
    at_boot(docker)
    assert driver.resources == ["gpu_a100_40gb=1", "gpu_a100_40gb_mig_1g_5gb=2"]
    assert "is a card in MIG mode" in driver.create("DOCKER_RESOURCE_GPU_A100_40GB=1").refusal


@pytest.mark.parametrize(
    ("running", "change"),
    [
        ("", "--share 4"),
        ("", "--share 6GB"),
        ("--no-counts", "--kind 0=gpu_prod"),
        ("--no-counts", "--kind gpu --share 1GB"),
    ],
)
def test_the_old_offer_holds_until_docker_restarts(docker, running, change):
    machine = docker.machine
    machine.configure(*running.split())
    docker.start()
    assert "Docker must be restarted" in machine.configure(*change.split()).stderr
    machine.configure("--inject", "nvidia")

    first, second = machine.create(f"{T4S}=1"), machine.create(f"{T4S}=1")
    assert (first.visible, second.visible) == ([A], [B])
    assert "SWARMHOOK_GPU_MEMORY_MIB" not in first.env
    assert "0 free" in machine.create(f"{T4S}=1").refusal


def test_the_new_offer_holds_once_docker_has_restarted(docker):
    machine = docker.machine
    docker.configure()
    machine.configure("--share", "2")
    assert machine.create(f"{T4S}=3").status == 1
    docker.start()
    assert machine.create(f"{T4S}=3").visible == [A, B]


def test_a_utf16_config_is_held_to_the_same_rule(docker):
    docker.configure()
    docker.machine.write(paths.CONFIG, docker.machine.read(paths.CONFIG).encode("utf-16"))
    docker.machine.configure("--share", "4")
    assert "this node has 2 of that kind" in docker.machine.create(f"{T4S}=3").refusal


def test_uuids_under_tasks_are_left_and_all_the_rest_is_done(docker):
    machine = docker.machine
    by_hand = [*under("gpu_t4", A, B), f"gpu_l4={L4}"]
    advertise(machine, *by_hand)
    docker.start()
    add_task(machine)
    outcome = docker.configure()
    assert (outcome.docker_did, machine.resources) == ("reload", by_hand)
    assert any("docker node update --availability drain" in note for note in outcome.plan.notes)
    assert "counts" not in config(machine)["swarmhook"]
    assert machine.create("NVIDIA_VISIBLE_DEVICES=all").visible == ["void"]

    add_task(machine, state={"StartedAt": "2026-01-01T00:00:00Z"})
    assert docker.configure().docker_did == "restart"
    assert machine.resources == COUNTS


def test_a_broken_daemon_json_or_a_bad_choice_costs_no_task_its_offer(node):
    node.write(paths.DAEMON_JSON, "{[")
    node.set_choice("share = 0")
    assert node.create(f"{T4S}=2").visible == [A, B]


@pytest.mark.parametrize("damage", ["", "[]", '{"kinds": {"gpu_t4": {"slots": 0}}}'])
def test_a_damaged_offer_is_named_and_written_anew(node, damage):
    before = node.read(paths.OFFER)
    node.write(paths.OFFER, damage)
    assert node.create(f"{T4S}=2").visible == [A, B]
    (finding,) = (
        each for each in json.loads(node.cli("doctor", "--json").stdout)["checks"] if each["check"] == "settings"
    )
    assert paths.OFFER in finding["message"]
    node.configure()
    assert node.read(paths.OFFER) == before


def test_a_counted_card_that_the_driver_stops_listing_keeps_a_failed_row(node):
    node.plug([gpus.t4(0), gpus.l4(2)])
    (row,) = (gpu for gpu in json.loads(node.cli("status", "--json").stdout)["node"]["gpus"] if gpu["uuid"] == B)
    assert (row["state"], row["reason"]) == ("failed", "the driver no longer lists it")
    assert (row["model"], row["kinds"]) == ("Tesla T4", ["gpu_t4"])
    assert f'swarmhook_gpu_state{{UUID="{B}",gpu="",state="failed"}} 1.0' in node.cli("metrics").stdout
