"""Health from end to end. Each `once` is a new monitor, so all of these also show that a restart forgets nothing."""

import threading

import pytest

from swarmhook.monitor import driver, loop, record, watch
from swarmhook.runtime import files, paths
from swarmhook.runtime.errors import SwarmhookError
from tests.support import gpus

READY = ["ready"] * 3
SECOND_FAILED = ["ready", "failed", "ready"]


@pytest.fixture(autouse=True)
def without_doctor(monkeypatch):
    monkeypatch.setattr("swarmhook.monitor.report.doctors_findings", lambda *_: [])


@pytest.mark.parametrize(
    ("fact", "words"),
    [("lost", "is lost"), ("needs_reset", "needs a reset"), ("recovery 2", "reboot"), ("remap_failed", "remapping")],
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
    assert len(watched.events) == 2 + watch.MOST_XID_EVENTS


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
    assert watched.report.problems[0].startswith("health unknown: the NVIDIA driver does not load")
    assert [card.utilisation for card in watched.report.cards] == [None] * 3


def test_a_driver_that_lacks_the_verdict_fails_no_card(watched):
    watched.machine.set_facts("1 unsupported recovery", "1 unsupported remap", "2 remap_pending")
    watched.once()
    assert (watched.states, [card.health_known for card in watched.report.cards]) == (READY, [True, False, True])


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 1, "cards": 3}', '{"cards": {"a": {"evidence": {"b": 1}}}}'])
def test_a_damaged_record_puts_no_card_back(watched, damage):
    watched.log_xid(1, 62)
    watched.once()
    watched.machine.write("/dev/kmsg", "")
    watched.machine.write(record.PATH, damage)
    assert "begun afresh" in watched.once()
    assert watched.states == SECOND_FAILED
    assert list(record.load(watched.root).cards) == [watched.uuids[1]]


def test_old_lines_of_the_log_put_no_card_back_when_the_record_is_lost(watched):
    watched.machine.write("/dev/kmsg", "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15\n")
    for facts in [["1 recovery 1"], []] * 3:
        watched.machine.set_facts(*facts)
        watched.once()
    watched.machine.write(record.PATH, "")
    watched.once()
    watched.once()
    assert watched.states == SECOND_FAILED


def test_a_slow_answer_from_before_the_fault_does_not_return_the_card(watched, running, monkeypatch):
    real_look, has_read, may_answer = driver.look, threading.Event(), threading.Event()

    def slow_look(*arguments):
        sight = real_look(*arguments)
        has_read.set()
        may_answer.wait()
        return sight

    running.make_pass()
    with monkeypatch.context() as patch:
        patch.setattr(driver, "look", slow_look)
        patch.setattr(loop, "_DRIVER_PATIENCE", 0)
        running.make_pass()
        has_read.wait()
        watched.log_xid(1, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")
        running.make_pass()
    may_answer.set()
    running.make_pass()
    assert (watched.states, watched.events) == (SECOND_FAILED, ["xid", "failed"])
    running.make_pass()  # this answer is newer than the fault
    assert watched.states == READY


def test_the_record_of_a_later_release_is_left_alone(watched):
    watched.machine.write(record.PATH, '{"format": 2}')
    assert "has format 2" in watched.once(status=1)
    assert (watched.stored(record.PATH), watched.states) == ({"format": 2}, READY)


def test_an_xid_that_could_not_be_stored_is_read_again(watched, running, monkeypatch):
    def full(path, *_, **__):
        raise SwarmhookError(f"cannot write {path} (No space left on device)")

    running.make_pass()
    watched.log_xid(1, 62)
    with monkeypatch.context() as patch:
        patch.setattr(files, "replace", full)
        running.make_pass()
    assert not watched.failures
    running.make_pass()
    assert watched.states == SECOND_FAILED


def test_one_pass_beside_a_running_monitor_counts_nothing_twice(watched, running):
    running.make_pass()
    watched.log_xid(1, 62)
    watched.once()
    watched.run("uncordon", 1)
    running.make_pass()
    assert (watched.states, watched.events) == (READY, ["xid", "failed", "uncordoned"])


def test_a_quiet_pass_writes_nothing_to_disk(watched, running):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in watched.machine.path("/var").rglob("*")}

    running.make_pass()
    before = stamps()
    watched.machine.write("/dev/kmsg", "eth0: link is up\n")
    running.make_pass()
    assert stamps() == before


def test_an_xid_from_before_the_driver_first_answered_is_not_lost(watched):
    watched.machine.path(paths.INVENTORY).unlink(missing_ok=True)
    watched.machine.plug(watched.machine.cards, fault=9)
    watched.log_xid(1, 62)
    watched.once()
    watched.machine.plug(watched.machine.cards)
    watched.once()
    assert watched.states == SECOND_FAILED
