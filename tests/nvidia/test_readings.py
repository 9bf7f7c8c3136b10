import pytest

from swarmhook.base import files
from swarmhook.base.errors import SwarmhookError
from swarmhook.nvidia import nvml, reader
from tests.support import gpus


@pytest.fixture
def take(driver, monkeypatch):
    def with_facts(*facts, **options):
        driver.set_facts(*facts)
        for name, value in driver.env.items():
            monkeypatch.setenv(name, value)
        return nvml.discover(**options)

    return with_facts


def test_each_card_has_its_load_and_its_verdicts(driver, take):
    facts = ["0 busy 70", "0 process 41 100", "0 graphics 41 100", "0 graphics 42 8", "1 recovery 4", "2 remap_failed"]
    first, second, third = take("* noisy", *facts).gpus
    assert (first.uuid, first.utilisation, first.recovery_action) == (driver.cards[0].uuid, 70, 0)
    assert first.processes == [[41, 100], [42, 8]]
    assert first.memory_used_mib >= 100
    assert (second.recovery_action, second.remap_failed, second.processes) == (4, False, [])
    assert third.remap_failed is True


def test_a_faulty_card_does_not_hide_the_others(take):
    said = take("0 lost", "1 needs_reset")

    faults = [said.card_of(card.uuid, str(card.minor)).fault for card in (gpus.t4(0), gpus.t4(1), gpus.l4(2))]
    assert faults == ["lost", "needs_reset", None]


def test_what_the_driver_does_not_say_is_none(driver, take):
    facts = [f"0 unsupported {call}" for call in ("recovery", "remap", "utilisation", "processes")]
    gpu = take(*facts).gpus[0]

    assert (gpu.recovery_action, gpu.remap_failed, gpu.utilisation, gpu.processes) == (None,) * 4
    assert gpu.memory_used_mib == 0


def test_slices_follow_their_card(driver, take):
    driver.plug(gpus.partitioned_a100s(1, places=(0, 2)))
    card, first, second = take("2 process 41 100").gpus
    assert [card.index, first.index, second.index] == ["0", "0:0", "0:2"]
    assert [card.processes, first.processes, second.processes] == [[], [], [[41, 100]]]


def test_a_hung_driver_is_given_up(take):
    with pytest.raises(SwarmhookError, match=r"the NVIDIA driver did not answer within 0\.5 s"):
        take("* hang", seconds=0.5)


def test_a_missing_driver_gives_a_problem(driver, take):
    driver.plug(driver.cards, fault=9)
    with pytest.raises(SwarmhookError, match="does not load"):
        take()


def test_no_child_enters_the_driver_while_an_earlier_one_is_stuck_there(take, tmp_path):
    queue = str(tmp_path / "queue")
    with files.Lock(queue, 1):
        assert reader.read("", "", queue, "0.01") == {"is_queued": True}
    assert len(take(queue=queue).gpus) == 3
    assert len(take(queue=f"{queue}/cannot/be/made").gpus) == 3
