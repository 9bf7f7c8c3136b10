"""From leases and Docker's records to hours, whatever befalls the monitor, Docker, the disk or the clock."""

import os
import random
import shutil
from unittest import mock

import pytest

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.runtime.leases import LeaseBook
from swarmhook.usage import ledger, tally
from swarmhook.usage.recorder import SAVE_SECONDS

from .support import NOON, card

TASK = {"com.docker.swarm.service.name": "ml_train", "com.docker.stack.namespace": "ml", "team": "vision"}


def test_a_task_counts_under_its_service_stack_kinds_and_labels(bed):
    bed.wait(0.4)
    bed.start("ml_train.1.x", "GPU-a", "GPU-b", "GPU-c::0", labels=TASK)
    bed.wait(95)
    bed.finish("ml_train.1.x")
    bed.wait(10)
    assert bed.seconds() == {"ml_train": 2.25 * 95}
    assert bed.seconds("stack") == {"ml": 2.25 * 95}
    assert bed.seconds("label:team") == {"vision": 2.25 * 95}
    assert bed.seconds("kind") == {"gpu_t4": 190, "gpu_l4": 95 / 4}
    assert bed.caveats() == {}


def test_a_job_that_is_removed_as_it_ends_keeps_its_name(bed):
    bed.start("quick", labels={"team": "speech"})
    bed.wait(2, step=0.5)
    bed.finish("quick", remove=True)
    bed.start("next")
    bed.wait(1)

    assert bed.seconds() == {"quick": 2, "next": 1}
    assert bed.seconds("label:team") == {"speech": 2, "": 1}


def test_a_compose_container_counts_under_the_service_that_status_shows(bed):
    bed.start("shop-web-1", labels={"com.docker.compose.service": "web", "com.docker.compose.project": "shop"})
    bed.wait(5)

    assert (bed.seconds(), bed.seconds("stack")) == ({"web": 5}, {"shop": 5})


def test_a_container_that_docker_does_not_know_counts_by_its_lease(bed):
    bed.start("podman-made-it")
    bed.record_of("podman-made-it").unlink()
    bed.wait(20, step=1)
    shutil.rmtree(bed.folder / "bundle1")
    bed.wait(20)
    assert bed.seconds() == {"id-of-podman": 20}
    assert bed.open_runs == {}


def test_each_run_of_a_restarting_container_counts_once(bed):
    for _ in range(3):
        bed.start("again")
        bed.wait(7.5)
        bed.finish("again")
    bed.wait(30)
    assert bed.seconds() == {"again": 22.5}


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize("stamped", [0.25, -0.25, -5])
def test_docker_dates_a_start_before_or_after_the_lease(bed, stamped, is_watched):
    bed.wait(10)
    if not is_watched:
        bed.kill()
    bed.start("job", stamped=stamped)
    bed.wait(20)
    bed.wall, bed.uptime = bed.wall + 0.25, bed.uptime + 0.25
    bed.finish("job")
    bed.wait(1)
    if not is_watched:
        bed.turn_on()

    assert bed.seconds() == {"job": 20.25 - stamped}


def test_a_run_that_ends_in_the_second_of_its_lease_keeps_its_finish(bed):
    bed.start("short", stamped=-0.25)
    bed.wait(0.25)
    bed.kill()
    bed.wait(0.5)
    bed.finish("short")
    bed.wait(2)
    bed.turn_on()

    assert bed.seconds() == {"short": 1}


def test_the_record_of_the_run_before_is_not_taken_for_the_next(bed):
    bed.start("again")
    bed.wait(7.25)
    bed.finish("again")
    earlier = bed.record_of("again").read_text()
    bed.wait(0.25)

    bed.start("again")
    later = bed.record_of("again").read_text()
    bed.record_of("again").write_text(earlier)  # Docker writes the new one once the create has ended
    bed.wait(0.5)
    bed.record_of("again").write_text(later)
    bed.wait(4.5)
    bed.finish("again")
    bed.wait(1)

    assert bed.seconds() == {"again": 12.25}


def test_a_lease_that_is_lost_and_written_again_counts_once(bed):
    bed.start("long")
    bed.wait(30)
    shutil.rmtree(bed.root + paths.LEASES)
    bed.wait(30)
    with mock.patch("time.time", lambda: NOON + 1):  # a recovered lease is dated by its container's start
        LeaseBook(bed.root).take(str(bed.folder / "bundle1"), "id-of-long", ["GPU-a"])
    bed.wait(30)
    bed.finish("long")
    bed.wait(30)
    assert bed.seconds() == {"long": 90}
    bed.kill()
    bed.turn_on()
    assert bed.seconds() == {"long": 90}


def test_a_long_task_is_cut_to_the_period_with_that_period_s_utilisation(bed):
    bed.start("long")
    for percent in (80, 20):
        bed.utilisations = {"GPU-a": percent}
        bed.wait(3600, step=60)
    assert bed.seconds(since=NOON + 600, until=NOON + 4000) == {"long": 3400}
    assert bed.totals(until=NOON + 3600).sums["long"].utilisation == pytest.approx(80, abs=2)
    assert bed.totals(since=NOON + 3600).sums["long"].utilisation == pytest.approx(20, abs=2)
    assert bed.totals().sums["long"].utilisation == pytest.approx(50)


def test_utilisation_that_the_driver_does_not_give_is_not_zero(bed):
    bed.start("job")
    bed.utilisations = {"GPU-a": None}
    bed.wait(100)
    assert bed.totals().sums["job"].utilisation is None
    bed.utilisations = {"GPU-a": 60}
    bed.wait(70)
    amount = bed.totals().sums["job"]
    assert (amount.reserved, amount.measured, amount.utilisation) == pytest.approx((170, 70, 60))


def test_a_running_task_reaches_the_ledger_as_time_passes(bed):
    bed.start("long")
    bed.wait(600)
    bed.lose_power(100)
    os.unlink(bed.root + tally.STORED.path)

    assert 600 - 2 * SAVE_SECONDS <= bed.seconds()["long"] <= 600


def test_a_monitor_that_was_down_finds_what_can_still_be_known(bed):
    for name, unit in {"survivor": "GPU-a", "exited": "GPU-b", "removed": "GPU-c"}.items():
        bed.start(name, unit)
    bed.wait(10)
    bed.kill()
    bed.wait(500)
    bed.finish("exited")
    bed.finish("removed", remove=True)
    bed.start("meanwhile", "GPU-b")
    bed.wait(40)
    bed.finish("meanwhile")
    bed.wait(60)
    assert bed.seconds()["survivor"] == 610
    assert bed.caveats()["down"].seconds == 600

    for _ in range(2):
        bed.turn_on()
        bed.wait(10)
        bed.kill()
    bed.turn_on()
    assert bed.seconds() == {"survivor": 630, "exited": 510, "removed": 10, "meanwhile": 40}
    assert bed.caveats()["down"].seconds == pytest.approx(600, abs=20)
    assert bed.caveats(since=NOON + 700) == {}


@pytest.mark.parametrize("late", [0.25, 8])
def test_a_finish_that_docker_records_late_is_waited_for(bed, late):
    bed.start("job")
    bed.wait(25)
    bed.wall, bed.uptime = bed.wall + 0.25, bed.uptime + 0.25
    shutil.rmtree(bed.folder / "bundle1")
    bed.wait(late, step=1)
    bed.finish("job", ago=late)
    bed.wait(1)

    assert bed.seconds() == {"job": 25.25}


def test_a_finish_that_docker_records_in_the_middle_of_a_look_is_counted(bed):
    bed.start("job")
    bed.wait(5)
    bed.kill()
    bed.wait(100)
    bed.finish("job", ago=-0.25)  # just after the look has read the clock
    bed.turn_on()
    bed.wait(1, step=0.5)

    assert bed.seconds() == {"job": 105.25}


def test_a_docker_that_never_records_the_finish_holds_nothing_open(bed):
    bed.start("job")
    bed.wait(20)
    shutil.rmtree(bed.folder / "bundle1")
    bed.wait(32, step=1)

    assert (bed.seconds(), bed.open_runs) == ({"job": 20}, {})


def test_a_power_cut_is_not_counted_as_use(bed):
    bed.start("job")
    bed.wait(300)
    bed.lose_power(5000)
    bed.finish("job", code=255)  # as Docker does when it comes up
    bed.turn_on()
    bed.wait(10)
    assert 300 - SAVE_SECONDS <= bed.seconds()["job"] <= 300
    assert list(bed.caveats()) == ["reboot"]


def test_a_clean_reboot_loses_nothing(bed):
    bed.start("job")
    bed.wait(30)
    bed.kill()
    bed.wait(8)
    bed.finish("job")
    bed.lose_power(100)
    bed.turn_on()
    assert bed.seconds() == {"job": 38}


@pytest.mark.parametrize("jump", [-3600, -40, 40, 86400 * 3000, -86400 * 3000])
@pytest.mark.parametrize("is_watching", [True, False])
def test_a_jump_of_the_clock_changes_no_length(bed, jump, is_watching):
    bed.start("job")
    bed.wait(3700, step=900)
    if not is_watching:
        bed.kill()
    bed.wall += jump
    bed.start("after", "GPU-b")
    bed.wait(5)
    if not is_watching:
        bed.turn_on()
    bed.wait(7300, step=900)
    bed.finish("job")
    bed.finish("after")
    bed.wait(10)
    assert bed.seconds() == {"job": 11005, "after": 7305}
    assert bed.caveats()["clock"].seconds == abs(jump)


@pytest.mark.parametrize("survived", [0, 1])
def test_a_kill_between_any_two_writes_counts_the_job_once(bed, survived):
    bed.start("job")
    bed.wait(20)
    bed.finish("job")
    writes = []

    def dying(write):
        def attempt(*arguments):
            if len(writes) == survived:
                raise KeyboardInterrupt
            writes.append(write(*arguments))

        return attempt

    with (
        mock.patch.object(tally.STORED, "save", dying(tally.STORED.save)),
        mock.patch.object(ledger, "write", dying(ledger.write)),
        pytest.raises(KeyboardInterrupt),
    ):
        bed.wait(5)
    bed.kill()
    assert bed.seconds()["job"] <= 20
    bed.turn_on()
    assert bed.seconds() == {"job": 20}


def run_jobs_on_a_full_disk(bed, number):
    full = OSError(28, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), mock.patch("sqlite3.connect", side_effect=full):
        for index in range(number):
            bed.start(f"job{index}")
            with pytest.raises(SwarmhookError, match="has room"):
                bed.wait(10)
            bed.finish(f"job{index}")
    bed.wait(20)


def test_hours_wait_in_memory_while_the_disk_is_full(bed):
    run_jobs_on_a_full_disk(bed, 3)
    assert (bed.seconds("kind"), bed.caveats()) == ({"gpu_t4": 30}, {})


def test_what_cannot_wait_is_reported_as_lost(bed, monkeypatch):
    monkeypatch.setattr(tally, "MOST_WAITING", 2)
    run_jobs_on_a_full_disk(bed, 6)
    assert set(bed.seconds()) == {"job4", "job5"}
    assert (bed.caveats()["unwritten"].times, bed.caveats()["unwritten"].seconds) == (1, 40)


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 1, "runs": {"a": 1}}'])
def test_a_lost_tally_counts_nothing_twice(bed, content):
    bed.start("long")
    bed.start("short", "GPU-b")
    bed.wait(3700, step=100)
    bed.finish("short")
    bed.wait(10)
    bed.kill()
    os.unlink(bed.root + tally.STORED.path)
    if content is not None:
        with open(bed.root + tally.STORED.path, "wb") as file:
            file.write(content)
    assert "damaged" in bed.caveats()
    bed.turn_on()
    assert bed.seconds() == {"long": 3710, "short": 3700}
    assert "damaged" in bed.caveats()


@pytest.mark.parametrize("seed", range(3))
def test_random_jobs_add_up_exactly_though_the_monitor_is_restarted(bed, seed):
    chance = random.Random(seed)
    running, expected = {}, {}
    for number in range(40):
        gpu = chance.choice(["GPU-a", "GPU-b"])
        if gpu in running:
            bed.finish(running.pop(gpu), remove=chance.random() < 0.5)
        else:
            running[gpu] = f"job{number}"
            bed.start(running[gpu], gpu)
            bed.turn()
        if chance.random() < 0.2:
            bed.turn()
            bed.kill()
            bed.turn_on()
        seconds = chance.choice([1.25, 2, 30.5, 1500])
        bed.wait(seconds, step=300)
        for name in running.values():
            expected[name] = expected.get(name, 0) + seconds
    assert bed.seconds() == expected


CARDS = {
    "GPU-a": card("GPU-a", kinds=["gpu", "gpu_t4"], slots=4),
    "GPU-s": card("GPU-s", kinds=["gpu_6gb"], slots=2, slot_mib=6144),
    "GPU-m": card("GPU-m", memory_mib=40960, model="NVIDIA A100-SXM4-40GB"),
    "MIG-1": card("MIG-1", parent="GPU-m", memory_mib=10240, kinds=["slice"], slots=2),
    "MIG-2": card("MIG-2", parent="GPU-m", memory_mib=None, kinds=["slice"]),
    "GPU-u": card("GPU-u"),
}


@pytest.mark.parametrize(
    ("units", "memory_mib", "kind", "fraction"),
    [
        (["GPU-a"], 0, "gpu_t4", 1),
        (["GPU-a::0", "GPU-a::3"], 0, "gpu_t4", 0.5),
        (["GPU-s::1"], 6144, "gpu_6gb", 0.4),
        (["MIG-1"], 0, "slice", 0.25),
        (["MIG-1::0"], 0, "slice", 0.125),
        (["MIG-2"], 0, "slice", 0.5),
        (["GPU-u"], 0, "gpu_t4", 1),
        (["GPU-gone"], 0, "", 1),
    ],
)
def test_what_a_reservation_counts_as(bed, units, memory_mib, kind, fraction):
    bed.cards = CARDS
    bed.start("job", *units, memory_mib=memory_mib)
    bed.wait(80)

    assert bed.seconds("kind") == {kind: 80 * fraction}


@pytest.mark.parametrize(
    ("unit", "at_first"),
    [
        ("MIG-1", {}),
        ("MIG-1", {"MIG-1": card("MIG-1", kinds=["slice"], model="", memory_mib=None)}),
        ("GPU-a::1", {"GPU-a": card("GPU-a", slots=0)}),
        ("GPU-a::1", {"GPU-a": card("GPU-a", kinds=["gpu_t4"], slots=1)}),
    ],
)
def test_a_fraction_that_is_learnt_late_holds_for_the_whole_run_and_is_then_fixed(bed, unit, at_first):
    bed.start("job", unit)
    for devices in (at_first, CARDS, {**CARDS, "GPU-a": card("GPU-a", kinds=["other"], slots=2)}):
        bed.cards = devices
        bed.wait(20)
    assert bed.seconds("kind") == {"slice" if unit == "MIG-1" else "gpu_t4": 15}


def test_what_is_kept_of_labels_is_bounded(bed):
    labels = {f"org.example.image.{number}": "x" for number in range(500)}
    bed.start("job", labels={**labels, "team": "t" * 9999, "com.docker.swarm.node.id": "1"})
    bed.wait(1)

    assert bed.seconds("label:team") == {"t" * tally.LONGEST_TEXT: 1}
    assert bed.seconds("label:com.docker.swarm.node.id") == {"": 1}
    assert bed.seconds("label:org.example.image.499") == {"": 1}


def test_a_create_that_ends_up_on_another_card_is_counted_there(bed):
    bed.start("moved", "GPU-a")
    record = bed.record_of("moved").read_text()
    bed.record_of("moved").write_text('{"Name": "/moved", "State": {"StartedAt": "0001-01-01T00:00:00Z"}}')
    bed.turn()
    (lease,) = LeaseBook(bed.root).live()
    LeaseBook(bed.root).take(lease["bundle"], lease["container"], ["GPU-c::0"])
    bed.turn()
    bed.record_of("moved").write_text(record)

    bed.wait(400)

    assert bed.seconds("kind") == {"gpu_l4": 100}
