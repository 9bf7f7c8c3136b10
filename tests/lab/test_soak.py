import pytest

from .host import wait_for
from .soak import CARDS, Day


@pytest.mark.parametrize("counts", [False, True], ids=["uuids", "counts"])
def test_a_short_day_in_production(lab, counts):
    day = Day(lab.bare(**CARDS), seed=1, counts=counts)
    day.live(seconds=1)
    day.settle()

    # The day proves nothing unless its witness ran on the cards, and would have seen two tasks on one.
    a, b, c = day.nodes
    assert any("lock-nvidia" in node.run("ls /var/witness") for node in (b, c))
    for _ in range(2):
        a.run(f"docker run -d -v /var/witness:/witness --device {a.cards[0].node} plain /witness/witness 1 60")
    wait_for(lambda: "overlap" in a.run("ls /var/witness"), "the witness to see the second task")
    with pytest.raises(AssertionError, match="GPUs went wrong on a"):
        day.check()
