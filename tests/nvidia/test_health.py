from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmhook.nvidia import health
from swarmhook.nvidia.gpus import Gpu
from swarmhook.nvidia.health import CardHealth, Observation, why_unknown
from swarmhook.nvidia.kernel_log import DriverLoaded, Xid

WELL = Gpu("GPU-a", "Tesla T4", "0", recovery_action=0, remap_failed=False)
OLD_DRIVER = Gpu("GPU-a", "Tesla T4", "0")
LOST = Gpu("", "", "0", unreadable="GPU is lost", fault="lost")
CLOSED = Gpu("", "", "0", unreadable="Insufficient Permissions")
WANTS_RESET = replace(WELL, recovery_action=1)
BAD_MEMORY = replace(WELL, remap_failed=True)
DAY = 86400


def xid(number, **more):
    return Xid("0000:01:00", number, "some text", **more)


def see(reading, *messages, now=1000, rebooted=False):
    return Observation(now, reading, list(messages), rebooted)


def after(*observations):
    card = CardHealth()
    for seen in observations:
        card = health.judge(card, seen)
    return card


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (see(LOST), "it is lost"),
        (see(replace(OLD_DRIVER, fault="needs_reset")), "needs a reset"),
        (see(WANTS_RESET), "needs a reset"),
        (see(replace(WELL, recovery_action=2)), "needs a reboot"),
        (see(BAD_MEMORY), "row remapping has failed"),
        (see(WELL, xid(48)), "Xid 48 (some text)"),
        (see(None, xid(119), xid(120)), "Xid 119"),
        (see(WELL, xid(149, link_fatal=True)), "Xid 149"),
        (see(None, xid(154, recovery_action=4)), "needs a reset"),
    ],
)
def test_a_card_fails_with_its_evidence(seen, words):
    card = after(seen)
    assert (card.failed, card.since) == (True, 1000)
    assert words in card.reason


@pytest.mark.parametrize("number", [13, 31, 43, 45, 63, 69, 92, 94, 109, 149, 999])
def test_other_xids_fail_nothing(number):
    assert after(see(WELL, xid(number))) == CardHealth()


@pytest.mark.parametrize("reading", [None, CLOSED, OLD_DRIVER, replace(WELL, recovery_action=99)])
def test_not_knowing_neither_fails_a_card_nor_returns_one(reading):
    assert bool(why_unknown(reading)) == (reading is not OLD_DRIVER)
    assert not after(see(reading)).failed
    assert after(see(WANTS_RESET), see(reading)).failed
    assert after(see(WELL, xid(62)), see(reading)).failed


@pytest.mark.parametrize("reading", [WELL, LOST, BAD_MEMORY, replace(WELL, recovery_action=3)])
def test_a_verdict_either_way_is_knowledge(reading):
    assert why_unknown(reading) == ""


@pytest.mark.parametrize(
    "story",
    [
        [see(LOST, xid(79)), see(OLD_DRIVER)],
        [see(WANTS_RESET), see(WELL)],
        [see(WELL, xid(119)), see(WANTS_RESET), see(WELL, xid(119))],
        [see(WELL, xid(119)), see(WELL, xid(154, recovery_action=0))],
        [see(OLD_DRIVER, xid(62)), see(OLD_DRIVER, rebooted=True)],
        [see(OLD_DRIVER, xid(62)), see(OLD_DRIVER, DriverLoaded())],
        [see(BAD_MEMORY), see(WELL)],
    ],
)
def test_a_card_returns_by_itself(story):
    assert after(*story[:-1]).failed
    assert after(*story) == CardHealth(failures=[1000])


@pytest.mark.parametrize(
    "story",
    [
        [see(WELL, xid(62)), see(WELL, now=30 * DAY)],  # quiet is no proof
        [see(BAD_MEMORY), see(OLD_DRIVER, rebooted=True)],
        [see(LOST), see(LOST, rebooted=True)],
        [see(LOST), see(OLD_DRIVER, xid(62))],
        [see(WANTS_RESET), see(WANTS_RESET, xid(154, recovery_action=0))],
        [see(WELL, xid(62)), see(WELL, xid(154, recovery_action=0), xid(62))],
        [see(WANTS_RESET), see(LOST)],
    ],
)
def test_a_card_stays_out_until_its_evidence_is_answered(story):
    card = after(*story)
    assert (card.failed, card.since, card.failures) == (True, 1000, [1000])


def test_a_fault_that_the_log_shows_as_mended_is_history():
    assert after(see(WELL, xid(119), xid(154, recovery_action=1), xid(154, recovery_action=0))) == CardHealth()


def flapping(gap):
    return [see(reading, now=1 + turn * gap) for turn in range(3) for reading in (WANTS_RESET, WELL)]


def test_a_card_that_keeps_failing_stays_out_even_after_a_reboot():
    assert not after(*flapping(DAY)[:4]).failed
    card = after(*flapping(DAY), see(WELL, now=100 * DAY, rebooted=True))
    assert (card.failed, card.since) == (True, 1 + 2 * DAY)
    assert "failed 3 times" in card.reason
    assert "swarmhook uncordon" in card.reason
    assert "needs a reset" in card.reason


def test_failures_far_apart_are_forgiven():
    assert not after(*flapping(2 * DAY)).failed


MESSAGES = [xid(13), xid(79), xid(154, recovery_action=0), xid(154, recovery_action=1), DriverLoaded()]
STORIES = st.lists(
    st.builds(
        Observation,
        st.integers(1, 10 * DAY),
        st.sampled_from([None, WELL, OLD_DRIVER, LOST, CLOSED, WANTS_RESET, BAD_MEMORY]),
        st.lists(st.sampled_from(MESSAGES), max_size=3),
        st.booleans(),
    ),
    max_size=20,
)


@given(STORIES)
def test_rules_that_hold_after_any_story(story):
    card = after(*story)
    assert card.failed == bool(card.since) == bool(card.reason)
    assert len(card.failures) <= health.REPEATS
    assert health.judge(card, see(None)).evidence == card.evidence
    assert health.judge(card, see(LOST)).failed
    assert health.judge(card, see(WELL, rebooted=True)).failed == bool(card.kept_out)
