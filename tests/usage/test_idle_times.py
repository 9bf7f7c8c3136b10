import pytest

from swarmhook.node import idle
from swarmhook.node.cards import Card, Holder
from swarmhook.runtime.leases import LeaseBook


def sample(bed, *percents):
    """Of GPU a, one a minute. GPU b is always idle."""
    for percent in percents:
        bed.wait(60)
        idle.note_sample(bed.root, LeaseBook(bed.root).live(), {"GPU-a": percent, "GPU-b": 0})


def idleness(bed):
    """The seconds, and whether it may have been longer."""
    holder = Holder("id-of-job")
    idle.fill_in(bed.root, LeaseBook(bed.root).live(), [Card("GPU-a", "ready", holders=[holder])])
    return None if holder.idle_seconds is None else (holder.idle_seconds, holder.idle_at_least)


@pytest.fixture(autouse=True)
def job(bed):
    bed.kill()
    bed.start("job", "GPU-a", "GPU-b")


@pytest.mark.parametrize(
    ("percents", "expected"),
    [
        ([], None),
        ([0, 0, 0], (120, False)),
        ([0, 0, 1], (0, False)),
        ([0, 50, 0, 0, 0], (180, False)),
        ([0, 0, None], None),
        ([0, None, 0, 0], (60, True)),
    ],
)
def test_it_is_idle_since_any_of_its_cards_last_worked(bed, percents, expected):
    sample(bed, *percents)
    assert idleness(bed) == expected


def test_time_that_nobody_watched_is_not_idle(bed):
    sample(bed, 0, 0)
    bed.wait(600)
    assert idleness(bed) is None
    sample(bed, 0, 0)
    assert idleness(bed) == (60, True)


def test_the_calendar_makes_no_difference(bed):
    sample(bed, 9, 0)
    bed.wall += 86400
    sample(bed, 0)
    assert idleness(bed) == (120, False)


def test_a_container_that_is_started_again_begins_afresh(bed):
    sample(bed, 0, 0)
    bed.finish("job")
    bed.start("job")
    assert idleness(bed) is None


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": 1}'])
def test_a_damaged_file_tells_nothing(bed, text):
    with open(bed.root + idle.STORED.path, "w") as file:
        file.write(text)
    assert idleness(bed) is None
