"""The allocator against a plain model, and its preferences one by one."""

from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmhook.runtime import allocator
from swarmhook.runtime.allocator import Holdings
from swarmhook.runtime.refusals import Shortages
from swarmhook.runtime.requests import Request

from ..support.tables import allocate, device, grants, held, pool

CARDS = "abcd"
STATES = ["ready"] * 6 + ["excluded", "cordoned", "failed", "partitioned"]
GB = 1024


def card_of(unit):
    return unit.partition("::")[0]


def clash(one, other):
    return one == other or one == card_of(other) or other == card_of(one)


@st.composite
def situations(draw):
    """Up to three kinds, which may overlap as hand-made ones do."""
    devices = [device(card, state=draw(st.sampled_from(STATES))) for card in CARDS]
    offered, requests = {}, []
    for variable in "XYZ"[: draw(st.integers(1, 3))]:
        cards = draw(st.lists(st.sampled_from(CARDS), min_size=1, unique=True))
        slots = draw(st.sampled_from([0, 0, 2]))
        offered[variable] = [f"{card}::{slot}" for slot in range(slots) for card in cards] or cards
        named = draw(st.lists(st.sampled_from(offered[variable]), min_size=1, max_size=2, unique=True))
        requests.append(Request(variable, [], len(named)) if draw(st.booleans()) else Request(variable, named))
    taken = []
    for unit in draw(st.lists(st.sampled_from([*CARDS, "a::0", "b::1", "c::0"]), max_size=2)):
        if not any(clash(unit, other) for other in taken):
            taken.append(unit)
    return devices, offered, requests, taken


def valid_assignments(devices, offered, requests, taken):
    ready = [row["uuid"] for row in devices if row["state"] == "ready"]
    choices = []
    for request in requests:
        free = [u for u in offered[request.variable] if card_of(u) in ready and not any(clash(u, t) for t in taken)]
        choices.append(list(combinations(free, request.count or len(request.units))))
    for assignment in product(*choices):
        units = [unit for chosen in assignment for unit in chosen]
        if not any(clash(one, other) for one, other in combinations(units, 2)):
            yield [set(chosen) for chosen in assignment]


@settings(max_examples=max(settings().max_examples, 600))
@given(situations())
def test_it_gives_a_valid_assignment_exactly_when_there_is_one(situation):
    devices, offered, requests, taken = situation
    pools = {variable: pool(units) for variable, units in offered.items()}
    valid = list(valid_assignments(*situation))
    holdings = held(*taken)
    found = grants(requests, pools, devices, holdings)

    assert [unit for unit in (*CARDS, "a::0", "b::1") if holdings.blockers(unit) != held(*taken).blockers(unit)] == []
    shortages = Shortages({row["uuid"]: row for row in devices}, holdings, str)
    if found is None:
        assert valid == []
        assert shortages.refusal(allocator.demands_of(requests, pools)).problem.fix
        return
    assert [set(grant.units) for grant in found] in valid
    assert [len(shortages.reassignments(grant)) for grant in found] == [len(grant.replaced) for grant in found]
    if len(requests) == 1:
        could_be_kept = {unit for (units,) in valid for unit in units} & set(requests[0].units)
        assert could_be_kept <= set(found[0].units)


@given(
    memory=st.lists(st.integers(1, 24), min_size=1, max_size=4),
    states=st.lists(st.sampled_from(STATES), min_size=4, max_size=4),
    steps=st.lists(st.tuples(st.sampled_from([1, 2, 6]), st.integers(1, 6), st.booleans(), st.booleans()), max_size=12),
)
def test_no_card_is_promised_more_memory_than_it_has(memory, states, steps):
    """Kinds of three sizes are on the same cards, as while a change of --share is under way."""
    devices = [device(card, memory_mib=gb * GB, state=state) for card, gb, state in zip(CARDS, memory, states)]  # noqa: B905
    leases = []
    for size, number, by_name, frees_one in steps:
        offered = [f"{row['uuid']}::{slot}" for row in devices for slot in range(row["memory_mib"] // (size * GB))]
        request = Request("X", offered[-number:]) if by_name and len(offered) >= number else Request("X", [], number)

        def room(row, size=size, offered=offered):
            there = [lease for lease in leases if card_of(lease["units"][0]) == row["uuid"]]
            free = {u for u in offered if card_of(u) == row["uuid"]} - {u for lease in there for u in lease["units"]}
            in_slots = row["memory_mib"] // (size * GB) * size * GB  # the rest may be the driver's own
            unpromised = max(in_slots - sum(lease["memory_mib"] for lease in there), 0)
            return min(len(free), unpromised // (size * GB))

        fitting = {row["uuid"]: room(row) for row in devices if row["state"] == "ready" and room(row) >= number}
        units = allocate([request], {"X": pool(offered, size * GB)}, devices, Holdings(leases))
        if units is None:
            assert fitting == {}
        else:
            (card,) = set(map(card_of, units))
            assert len(set(units)) == number and fitting[card] == min(fitting.values())
            assert not any(unit in lease["units"] for unit in units for lease in leases)
            leases.append({"container": "c", "units": units, "memory_mib": number * size * GB})
        if frees_one and leases:
            leases.pop(0)


TWO_SHARED = {"X": pool(["c::0", "d::0", "c::1", "d::1", "c::2", "d::2"])}
ALL = [device(card) for card in CARDS]


@pytest.mark.parametrize(
    ("requests", "pools", "taken", "expected"),
    [
        ([Request("X", [], 2)], {"X": pool("dcba")}, ["c"], ["d", "b"]),
        ([Request("X", ["b", "c"])], {"X": pool("abcd")}, ["b"], ["c", "a"]),
        ([Request("ANY", [], 1), Request("T4", [], 1)], {"ANY": pool("ab"), "T4": pool("a")}, [], ["b", "a"]),
        ([Request("X", [], 1), Request("Y", ["a"])], {"X": pool("ab"), "Y": pool("abc")}, [], ["b", "a"]),
        ([Request("X", ["a"]), Request("Y", ["a"])], {"X": pool("ab"), "Y": pool("ac")}, [], ["a", "c"]),
        ([Request("X", ["a"]), Request("Y", [], 2)], {"X": pool("ab"), "Y": pool("acd")}, ["d"], ["b", "a", "c"]),
        ([Request("X", [], 1)], TWO_SHARED, ["c::0"], ["d::0"]),
        ([Request("X", [], 2)], TWO_SHARED, ["c::0", "c::1"], ["d::0", "c::2"]),
        ([Request("X", [], 4)], TWO_SHARED, [], ["c::0", "d::0", "c::1", "d::1"]),
        ([Request("X", ["c::0", "d::0"])], TWO_SHARED, ["d::0", "d::1"], ["c::0", "d::2"]),
        ([Request("X", ["c"])], TWO_SHARED, ["c::0"], ["d"]),
        ([Request("X", ["c", "d::1"])], TWO_SHARED, [], ["c", "d::1"]),
        ([Request("X", ["a::0", "b::0"])], {"X": pool("ab")}, ["b"], None),
        ([Request("X", ["gone"])], {}, [], None),
        ([Request("X", ["a::0"])], {}, [], ["a::0"]),
        (
            [Request("Y", ["c::0"]), Request("X", [], 1)],
            {"Y": pool(["c::0"]), **TWO_SHARED},
            ["d::0", "d::1"],
            ["c::0", "d::2"],
        ),
    ],
)
def test_preferences(requests, pools, taken, expected):
    assert allocate(requests, pools, ALL, held(*taken)) == expected


def test_a_long_request_evens_out_the_load():
    pools = {"X": pool([f"{card}::{slot}" for card in "cd" for slot in range(6)])}
    units = allocate([Request("X", [], 6)], pools, ALL, held("d::0", "d::1"))
    assert units == ["c::0", "d::2", "c::1", "c::2", "c::3", "d::3"]


def test_a_choice_that_was_taken_back_does_not_count_as_the_containers_own_card():
    pools = {"X": pool(["c::0", "d::0"]), "Y": pool(["c::0", "a::0"]), "W": pool(["d::1", "b::1", "a::1", "c::2"])}
    requests = [Request("X", [], 1), Request("Y", [], 2), Request("W", [], 1)]
    assert allocate(requests, pools, ALL) == ["d::0", "c::0", "a::0", "b::1"]


@pytest.mark.parametrize(
    ("requests", "pools", "reasons"),
    [
        ([Request("X", ["a"])], {"X": pool("ab")}, [""]),
        ([Request("X", [], 2)], {"X": pool("ab")}, ["no other is free"]),
        ([Request("X", [], 1)], {"X": pool("ab")}, ["the first that are free, since no links set any apart"]),
        ([Request("X", [], 1)], TWO_SHARED, ["the least loaded"]),
        ([Request("X", [], 1)], {"X": pool(["a::0"], 6 * GB)}, ["the card that it fills most tightly"]),
        (
            [Request("X", [], 1), Request("Y", [], 3)],
            {"X": pool("ab"), "Y": pool("acd")},
            ["only these leave enough for its other reservations", "no other is free"],
        ),
    ],
)
def test_each_choice_says_why(requests, pools, reasons):
    assert [grant.why for grant in grants(requests, pools, ALL)] == reasons


def test_a_named_slot_of_a_size_moves_to_the_card_that_it_fills():
    devices = [device("a", memory_mib=24 * GB), device("b", memory_mib=15 * GB)]
    pools = {"X": pool(["a::0", "b::0", "a::1", "b::1", "a::2", "a::3"], 6 * GB)}
    assert allocate([Request("X", ["a::0", "b::0"])], pools, devices) == ["b::0", "b::1"]
    assert allocate([Request("X", ["a"])], pools, devices) == ["a"]
    assert allocate([Request("X", [], 3)], pools, devices, held("a")) is None


def test_a_hopeless_search_ends():
    cards = [f"g{number}" for number in range(56)]
    requests = [Request("X", [], 28), Request("Y", [], 29)]
    assert allocate(requests, {"X": pool(cards), "Y": pool(cards)}, map(device, cards)) is None
