"""Which job starts, and where."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmhook.jobs.schedule import MOST_PASSES

from .cluster import Cluster, cards

GB = 1024


def test_the_order_is_priority_then_the_owner_with_fewest_then_age():
    cluster = Cluster(a=cards("t4", 4))
    for name, owner, priority in [
        ("low", "cy", "low"),
        ("ann1", "ann", "normal"),
        ("ann2", "ann", "normal"),
        ("ann3", "ann", "normal"),
        ("bo1", "bo", "normal"),
        ("urgent", "di", "high"),
    ]:
        cluster.submit(name, owner=owner, priority=priority)

    decision = cluster.step()

    assert decision.order == ["urgent", "ann1", "bo1", "ann2", "ann3", "low"]
    assert list(decision.admitted) == decision.order[:4]


def test_jobs_are_packed_so_that_whole_nodes_stay_free():
    cluster = Cluster(a=cards("t4", 4), b=cards("t4", 4))
    cluster.add_service("web", {"gpu_t4": 1}, on="b")
    for name, gpus in {"one": 1, "two": 2, "four": 4}.items():
        cluster.submit(name, gpus)
    assert cluster.start() == {"one": "b gpu_t4=1", "two": "b gpu_t4=2", "four": "a gpu_t4=4"}


def test_a_list_of_kinds_is_in_order_of_preference():
    cluster = Cluster(a=cards("t4", 2), b=cards("l4", 1), c=cards("a100", 1))
    for name in ("first", "second", "third", "fourth"):
        cluster.submit(name, kinds=("gpu_l4", "gpu_t4"))
    assert list(cluster.start().values()) == ["b gpu_l4=1", "a gpu_t4=1", "a gpu_t4=1"]


def test_memory_takes_the_smallest_card_that_is_sold_with_that_much():
    cluster = Cluster(a=cards("t4", 1), b=cards("a100", 1), c=cards("l4", 1))
    for name in ("first", "second", "third"):
        cluster.submit(name, gpu_mib=24 * GB)
    assert cluster.start() == {"first": "c gpu_l4=1", "second": "b gpu_a100=1"}


def test_slots_of_a_size_must_fit_one_card_and_are_never_a_whole_card():
    cluster = Cluster(a=cards("l4", 2, "gpu_6gb", slots=3, slot_mib=6 * GB))
    for name in ("first", "second", "third"):
        cluster.submit(name, gpu_mib=7 * GB)
    cluster.submit("whole")
    cluster.submit("small", gpu_mib=2 * GB)
    assert cluster.start() == {"first": "a gpu_6gb=2", "second": "a gpu_6gb=2", "small": "a gpu_6gb=1"}
    assert cluster.start() == {}


def test_a_card_that_is_out_of_service_is_not_counted_on():
    cluster = Cluster(a=cards("t4", 2))
    cluster.cards["a"][0].state, cluster.cards["a"][0].free_slots = "cordoned", 0
    cluster.submit("two", 2, passed=MOST_PASSES)
    cluster.submit("one")
    assert cluster.start() == {"one": "a gpu_t4=1"}


def test_memory_that_jobs_reserve_is_not_promised_twice():
    cluster = Cluster(a=cards("t4", 2))
    for name in ("first", "second"):
        cluster.submit(name, others=(("MemoryBytes", 20 * 2**30),))
    assert list(cluster.start()) == ["first"]
    assert cluster.start() == {}


def test_all_ranks_start_or_none():
    cluster = Cluster(a=cards("t4", 2), b=cards("t4", 2), c=cards("l4", 2))
    cluster.submit("small", kinds=("gpu_t4",))
    cluster.submit("wide", 2, nodes=2)
    assert list(cluster.start()) == ["small"]
    cluster.end("small")
    assert cluster.start() == {"wide": "a+b gpu_t4=2"}


def test_after_eight_have_passed_a_node_is_kept_and_the_other_stays_in_use():
    cluster = Cluster(a=cards("t4", 2), b=cards("t4", 2))
    for number in range(4):
        cluster.submit(f"small{number}")
    cluster.start()
    cluster.submit("big", 2)
    leaving = "small1"
    for number in range(4, 4 + MOST_PASSES):
        cluster.submit(f"small{number}")
        cluster.end(leaving)
        (leaving,) = cluster.start()

    cluster.submit("later")
    cluster.end(leaving)
    assert cluster.start() == {}
    assert "no other job may start on the gpu_t4 of a" in cluster.decide().reasons["big"]
    cluster.end("small2")
    assert cluster.start() == {"later": "b gpu_t4=1"}
    cluster.end("small0")
    assert cluster.start() == {"big": "a gpu_t4=2"}


def test_a_waiting_service_keeps_jobs_off_every_card_that_it_could_use():
    cluster = Cluster(a=cards("t4", 2), b=cards("l4", 1))
    cluster.submit("running", kinds=("gpu_t4",))
    cluster.start()
    cluster.add_service("web", {"gpu_t4": 2})
    for name in ("first", "second"):
        cluster.submit(name, priority="high")
    assert cluster.start() == {"first": "b gpu_l4=1"}


@pytest.mark.parametrize(
    ("wants", "more"),
    [({"gpu_t4": 9}, {}), ({"gpu_t4": 2}, {}), ({"gpu_t4": 1}, {"placement": {"Constraints": ["node.role==manager"]}})],
    ids=["too large", "another service has its card", "no node is allowed"],
)
def test_a_service_that_can_never_fit_holds_up_nobody(wants, more):
    cluster = Cluster(a=cards("t4", 2))
    cluster.add_service("other", {"gpu_t4": 1}, on="a")
    cluster.add_service("web", wants, **more)
    cluster.submit("job", priority="low")
    assert list(cluster.start()) == ["job"]
    assert cluster.step().stopped == {}


def test_only_as_many_low_jobs_are_stopped_as_are_needed_and_the_newest_first():
    cluster = Cluster(a=cards("t4", 3))
    for name, priority in {"old": "low", "new": "low", "plain": "normal"}.items():
        cluster.submit(name, priority=priority)
        cluster.start()
    cluster.add_service("web", {"gpu_t4": 1})

    assert cluster.step().stopped == {"new": "the service web"}
    assert cluster.step().stopped == {}
    cluster.end("new")
    assert cluster.start() == {}
    cluster.submit("two", 2, priority="high")
    assert cluster.step().stopped == {}


def test_a_job_that_is_still_stopping_does_not_start_elsewhere():
    cluster = Cluster(a=cards("t4", 1), b=cards("l4", 1))
    cluster.submit("low", priority="low")
    cluster.start()
    cluster.submit("plain", kinds=("gpu_t4",))

    assert list(cluster.step().stopped) == ["low"]
    assert cluster.start() == {}
    cluster.end("low")
    assert cluster.start() == {"plain": "a gpu_t4=1", "low": "b gpu_l4=1"}


_JOBS = st.fixed_dictionaries(
    {
        "gpus": st.sampled_from([1, 1, 1, 2, 4]),
        "owner": st.sampled_from(["ann", "bo"]),
        "priority": st.sampled_from(["normal", "normal", "high", "low"]),
        "kinds": st.sampled_from([(), ("gpu_t4",), ("gpu_l4", "gpu_t4")]),
        "gpu_mib": st.sampled_from([0, 0, 7 * GB]),
        "nodes": st.sampled_from([1, 1, 1, 2]),
    }
)
_EVENTS = st.lists(st.one_of(_JOBS, _JOBS, st.integers(0, 99), st.sampled_from(["1", "2"])), min_size=20, max_size=60)


@settings(max_examples=40)
@given(_EVENTS)
def test_no_node_is_over_capacity_no_service_is_passed_and_only_low_jobs_are_stopped(events):
    """A job is a dict, a number ends something, and a text is a service that wants so many T4s."""
    cluster = Cluster(a=cards("t4", 4), b=cards("t4", 2) + cards("l4", 2), c=cards("l4", 2, "gpu_6gb", 3, 6 * GB))

    def most_free_t4s():
        return max(sum(card.free_slots for card in own if "gpu_t4" in card.kinds) for own in cluster.cards.values())

    for number, event in enumerate(events):
        running = sorted({task.service.name for task in cluster.swarm.tasks})
        waiting = [task.service for task in cluster.swarm.tasks if task.is_waiting]
        if isinstance(event, dict):
            cluster.submit(f"job{number}", **event)
        elif isinstance(event, str) and not waiting:
            cluster.add_service(f"service{number}", {"gpu_t4": int(event)})
        elif isinstance(event, int) and running:
            cluster.end(running[event % len(running)])
        wanted = max((task.service.wants["gpu_t4"] for task in cluster.swarm.tasks if task.is_waiting), default=0)
        service_fits = most_free_t4s() >= wanted
        jobs = cluster.jobs

        decision = cluster.step()  # which fails if a task finds no card

        assert not service_fits or most_free_t4s() >= wanted
        assert all(jobs[name].record.priority == "low" for name in decision.stopped)
        assert all(len(set(place.nodes)) == jobs[name].record.need.nodes for name, place in decision.admitted.items())
        assert cluster.decide().stopped.keys() <= decision.admitted.keys() | jobs.keys() - decision.stopped.keys()


@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 1, 1, 1, 2, 4]), min_size=30, max_size=50), st.randoms(use_true_random=False))
def test_nobody_is_passed_more_than_eight_times(sizes, random):
    """On one node every later job that starts is on the cards that a blocked one needs."""
    cluster = Cluster(a=cards("t4", 4))
    names = [f"job{number:02}" for number in range(len(sizes))]
    for name, gpus in zip(names, sizes, strict=True):
        cluster.submit(name, gpus)
    waiting, running, passed = set(names), [], Counter()

    while waiting:
        for name in cluster.start():
            waiting.remove(name)
            running.append(name)
            passed.update(earlier for earlier in waiting if earlier < name)
        cluster.end(running.pop(random.randrange(len(running))))

    assert max(passed.values(), default=0) <= MOST_PASSES


def test_a_job_that_asks_for_nothing_takes_the_smallest_card_that_serves():
    cluster = Cluster(big=cards("a100", 1), small=cards("t4", 2))
    cluster.submit("j")
    assert cluster.start() == {"j": "small gpu_t4=1"}


def test_no_job_is_stopped_for_replicas_that_may_not_share_a_node():
    cluster = Cluster(a=cards("t4", 2))
    cluster.submit("idle", priority="low")
    cluster.start()
    cluster.add_service("web", {"gpu_t4": 1}, placement={"MaxReplicas": 1})
    cluster.tasks.append({**cluster.tasks[-1], "ID": "second", "Slot": 2})
    assert cluster.decide().stopped == {}
