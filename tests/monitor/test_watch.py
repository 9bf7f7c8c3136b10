"""Health from end to end. Each `once` is a new monitor, so all of these also show that a restart forgets nothing."""

import json
import os

import pytest

from swarmhook.base import paths
from swarmhook.monitor.health_watch import MOST_XID_EVENTS, HealthWatch
from swarmhook.monitor.threads import Log
from swarmhook.node.survey import survey
from swarmhook.nvidia import kernel_log
from tests.support import gpus

from .conftest import until

READY = ["ready"] * 3
SECOND_FAILED = ["ready", "failed", "ready"]


@pytest.mark.parametrize(
    ("fact", "words"),
    [
        ("lost", "is lost"),
        ("lost_but_listed", "is lost"),
        ("needs_reset", "needs a reset"),
        ("recovery 2", "reboot"),
        ("remap_failed", "remapping"),
        ("worn_sram", "SRAM"),
        ("prohibited", "Prohibited"),
        ("fabric 2", "fabric"),
    ],
)
def test_a_card_leaves_service_on_the_drivers_word_and_returns_on_it(watched, fact, words):
    named = f"DOCKER_RESOURCE_GPU_T4={watched.uuids[1]}"
    watched.machine.set_facts(f"1 {fact}")
    assert "3 GPUs: 2 ready, 1 failed" in watched.once()
    assert words in watched.failures[watched.uuids[1]].reason
    assert watched.machine.create(named).nodes.count("/dev/nvidia1") == 0

    watched.machine.set_facts()
    assert "GPU 1 (Tesla T4) has recovered" in watched.once()
    assert "/dev/nvidia1" in watched.machine.create(named).nodes
    assert watched.events == ["failed", "reassigned", "recovered"]


def test_an_xid_holds_until_a_reboot_and_is_not_read_twice(watched):
    watched.log_xid(1, 62)
    watched.once()
    since = watched.report.cards[1].since
    watched.once()
    assert (watched.states, watched.report.cards[1].since) == (SECOND_FAILED, since)
    watched.boot("second")
    watched.once()
    assert (watched.states, watched.events) == (READY, ["xid", "failed", "recovered"])


def test_an_applications_xids_are_only_events_and_cannot_flood_the_log(watched):
    for _ in range(500):
        watched.log_xid(0, 31)
    watched.log_xid(7, 79)
    output = watched.once()
    assert (watched.states, watched.events) == (READY, ["xid", "xid"])
    assert "GPU 0 (Tesla T4) logged Xid 31" in output
    assert "the GPU at 0000:08:00 logged Xid 79" in output

    for number in range(200, 300):
        watched.log_xid(0, number)
    watched.once()
    assert len(watched.events) == 2 + MOST_XID_EVENTS


def test_a_fault_takes_every_slice_of_its_card(watched):
    watched.machine.plug(gpus.partitioned_a100s(2))
    watched.machine.configure()
    watched.log_xid(1, 95)
    watched.once()
    states = {card.index: card.state for card in watched.report.cards}
    assert [states[index] for index in ("0:0", "0:1", "1:0", "1:1")] == ["ready", "ready", "failed", "failed"]


def test_a_recovery_does_not_lift_a_cordon(watched):
    watched.run("cordon", 1, "--reason", "fan")
    watched.machine.set_facts("1 recovery 1")
    watched.once()
    watched.machine.set_facts()
    watched.once()
    assert (watched.report.cards[1].state, watched.report.cards[1].reason) == ("cordoned", "fan")


def test_a_repeat_offender_needs_uncordon_and_then_starts_afresh(watched):
    def fail_and_mend():
        watched.log_xid(1, 62)
        watched.once()
        watched.log_xid(1, 154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")
        watched.once()
        return watched.states

    assert [fail_and_mend() for _ in range(3)] == [READY, READY, SECOND_FAILED]
    assert "Cleared the failure of GPU 1" in watched.run("uncordon", 1)
    assert fail_and_mend() == READY


def test_a_missing_driver_fails_no_card_and_returns_none(watched):
    watched.machine.set_facts("1 recovery 1")
    watched.once()
    watched.machine.plug(watched.machine.cards, fault=9)
    assert "health unknown for 3" in watched.once()
    assert watched.states == SECOND_FAILED
    assert str(watched.report.problems[0]).startswith("health unknown: NVML does not load")
    assert [card.utilisation for card in watched.report.cards] == [None] * 3


def test_a_driver_that_lacks_the_verdict_fails_no_card(watched):
    watched.machine.set_facts("1 unsupported recovery", "1 unsupported remap", "2 remap_pending")
    watched.once()
    assert (watched.states, [card.health_known for card in watched.report.cards]) == (READY, [True] * 3)


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 1, "cards": 3}', '{"cards": {"a": {"evidence": {"b": 1}}}}'])
def test_a_damaged_record_puts_no_card_back(watched, damage):
    watched.log_xid(1, 62)
    watched.once()
    watched.machine.write("/dev/kmsg", "")
    watched.machine.write(paths.HEALTH, damage)
    assert "begun afresh" in watched.once()
    assert watched.states == SECOND_FAILED
    assert list(watched.stored(paths.HEALTH)["cards"]) == [watched.uuids[1]]


def test_old_lines_of_the_log_put_no_card_back_when_the_record_is_lost(watched):
    watched.machine.write("/dev/kmsg", "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15\n")
    for facts in [["1 recovery 1"], []] * 3:
        watched.machine.set_facts(*facts)
        watched.once()
    watched.machine.write(paths.HEALTH, "")
    watched.once()
    watched.once()
    assert watched.states == SECOND_FAILED


def test_a_slow_answer_from_before_the_fault_does_not_return_the_card(watched, monkeypatch):
    """In this process, to put the log's line between the driver's reading and its answer."""
    for name, value in watched.machine.env.items():
        monkeypatch.setenv(name, value)
    node = survey(watched.root)
    health = HealthWatch(watched.root, watched.root + "/dev/kmsg", Log(watched.root, print, print))

    watched.log_xid(1, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")
    health.update(node.table.gpus, None)
    health.update(node.table.gpus, node.inventory)
    assert (list(watched.failures), watched.events) == ([watched.uuids[1]], ["xid", "failed"])

    health.update(node.table.gpus, node.inventory)  # this answer is newer than the fault
    assert watched.failures == {}


def test_the_record_of_a_later_release_is_left_alone(watched):
    watched.machine.write(paths.HEALTH, '{"format": 2}')
    assert "has format 2" in watched.once(status=1)
    assert (watched.stored(paths.HEALTH), watched.states) == ({"format": 2}, READY)


def test_an_xid_that_could_not_be_stored_is_read_again(watched, start_monitor):
    start_monitor(interval=1)
    obstacles = [watched.machine.path(f"{folder}/health.json") for folder in (paths.STATE, paths.RUN)]
    obstacles[0].unlink()
    for path in obstacles:
        path.mkdir()

    watched.log_xid(1, 62)
    until(lambda: "health.json" in str(watched.report.problems))
    for path in obstacles:
        path.rmdir()

    until(lambda: watched.states == SECOND_FAILED)


def test_one_pass_beside_a_running_monitor_counts_nothing_twice(watched, start_monitor):
    start_monitor()
    watched.log_xid(1, 62)
    watched.once()
    watched.run("uncordon", 1)

    watched.machine.write(paths.HEALTH_REQUEST, "")
    until(lambda: not watched.machine.path(paths.HEALTH_REQUEST).exists())

    assert (watched.failures, watched.events) == ({}, ["xid", "failed", "uncordoned"])


def test_a_quiet_pass_writes_nothing_to_disk(watched, start_monitor):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in watched.machine.path("/var").rglob("*")}

    start_monitor(interval=1)
    watched.wait_for_passes(2)
    before = stamps()
    watched.machine.write("/dev/kmsg", "eth0: link is up\n")
    watched.wait_for_passes(2)
    assert stamps() == before


def test_an_xid_from_before_the_driver_first_answered_is_not_lost(watched):
    watched.machine.path(paths.INVENTORY).unlink(missing_ok=True)
    watched.machine.plug(watched.machine.cards, fault=9)
    watched.log_xid(1, 62)
    watched.once()
    watched.machine.plug(watched.machine.cards)
    watched.once()
    assert watched.states == SECOND_FAILED


@pytest.mark.parametrize("damage", ["", "{", '{"format": 1, "cards": 1}'])
@pytest.mark.parametrize("path", [paths.HEALTH, paths.STATE + "/failures.json"])
def test_a_damaged_record_refuses_nobody_and_gives_nobody_the_failed_card(watched, path, damage):
    watched.machine.set_facts("0 recovery 1")
    watched.once()

    watched.machine.write(path, damage)

    assert watched.machine.create("DOCKER_RESOURCE_GPU_T4=1").visible == [watched.uuids[1]]
    assert "2 ready" in watched.once()
    assert list(watched.stored(paths.HEALTH)["cards"]) == watched.uuids[:1]


def test_a_card_that_takes_the_others_with_it_is_alone_kept_out(watched):
    for boot in range(3):
        watched.machine.set_facts("1 lost_in_use")
        watched.once()
        assert watched.states == ["failed"] * 3
        advice = json.loads(watched.machine.cli("doctor", "--json").stdout)["checks"]
        watched.machine.set_facts()
        watched.boot(f"boot {boot}")
        watched.once()

    assert watched.states == SECOND_FAILED
    (healthy,) = (each["fix"] for each in advice if each["message"].startswith("GPU 0"))
    assert healthy.startswith("drain this node and reboot it") and "most likely GPU 1" in healthy


def test_the_end_of_draining_peer_traffic_is_no_reset(watched):
    watched.log_xid(1, 74)
    watched.log_xid(1, 154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)")
    watched.log_xid(1, 154, "GPU recovery action changed from 0x3 (Drain P2P) to 0x0 (None)")
    watched.once()
    assert watched.states == SECOND_FAILED


def test_sleeping_cards_are_not_started_at_each_pass_and_the_kernel_is_still_heard(watched, start_monitor):
    watched.machine.set_facts("0 persistence 0")
    start_monitor(interval=1)
    watched.wait_for_passes(3)

    watched.log_xid(1, 79)

    until(lambda: watched.states == SECOND_FAILED)
    assert len((watched.machine.folder / "gpus.starts").read_text().split()) == 1


@pytest.mark.parametrize("date", ["mars 03", "janv.  3", " 3月 03", "Mär 03", "2026-03-03T"])
def test_a_log_in_any_language_is_read(watched, date):
    time = "09:00:01" if date.endswith("T") else " 09:00:01"
    watched.machine.write("/dev/kmsg", f"{date}{time} gpu1 kernel: NVRM: Xid (PCI:0000:02:00): 79, GPU has fallen\n")
    watched.once()
    assert watched.states == SECOND_FAILED


def test_an_xid_in_an_unknown_form_is_not_passed_over_in_silence(watched):
    watched.machine.write("/dev/kmsg", '{"MESSAGE": "NVRM: Xid (PCI:0000:02:00): 79, GPU has fallen off the bus."}\n')
    assert "has an Xid in a form that cannot be read" in watched.once()


def test_a_card_that_could_not_be_started_is_an_event(watched):
    watched.machine.write("/dev/kmsg", "[  20.1] NVRM: GPU 0000:09:00.0: RmInitAdapter failed! (0x62:0x40:1860)\n")
    assert "the GPU at 0000:09:00 could not be started: RmInitAdapter failed!" in watched.once()


def test_a_long_log_is_read_to_its_end_in_one_pass(watched):
    watched.log_xid(1, 79)
    with watched.machine.path("/dev/kmsg").open("a") as log:
        log.write("something else\n" * 200_000 + "NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n")
    watched.once()
    assert watched.states == READY


def test_a_log_with_no_end_holds_up_no_pass(watched):
    assert "3 ready" in watched.once("--kernel-log", "/dev/zero")


def test_only_the_newest_part_of_a_huge_log_is_read(watched):
    watched.log_xid(0, 79)
    with watched.machine.path("/dev/kmsg").open("a") as log:
        log.truncate(log.tell() + kernel_log.MOST_BYTES)
        log.write("\n")
    watched.log_xid(1, 79)

    watched.once()

    assert watched.states == SECOND_FAILED


def test_a_fabric_that_starts_late_at_each_boot_never_keeps_a_card_out(watched):
    for _ in range(4):
        watched.machine.set_facts("1 fabric 1")
        watched.once()
        assert watched.states == SECOND_FAILED
        watched.machine.set_facts("1 fabric 3")
        watched.once()
    assert watched.states == READY


@pytest.mark.parametrize(("version", "is_known"), [("535.54.03", False), ("535.104.05", True), ("525.85.12", True)])
def test_no_pid_is_read_from_a_driver_whose_records_have_another_size(driver, version, is_known):
    driver.plug(driver.cards, driver=version)
    driver.set_facts("0 process 4242 100")
    gpu = json.loads(driver.cli("status", "--json").stdout)["node"]["gpus"][0]
    assert (gpu["processes"] is not None) == is_known


def test_metrics_replace_no_pipe(driver):
    os.mkfifo(pipe := driver.folder / "pipe")
    result = driver.cli("monitor", "--once", "--textfile", pipe)
    assert result.exit_code == 1 and "is not a plain file" in result.stderr and pipe.is_fifo()


def test_a_fatal_error_of_the_whole_driver_is_an_event(watched):
    line = "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.\n"
    watched.machine.write("/dev/kmsg", f"[  20.1] {line}")
    assert "drain this node and reboot it: uvm encountered global fatal error 0x60" in watched.once()
