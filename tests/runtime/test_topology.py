"""The choice of cards by their links."""

import json
import random
from itertools import combinations

import pytest

from swarmhook.runtime.requests import Request
from swarmhook.runtime.topology import NVLINK_SCORE

from ..support import gpus
from ..support.tables import allocate, device, held, pool


def random_machine(seed, size):
    """Each pair's NVLinks and PCIe score."""
    chance = random.Random(seed)
    places = [(chance.randrange(2), chance.randrange(3)) for _ in range(size)]
    pairs = {}
    for one, other in combinations(range(size), 2):
        same_socket, same_switch = places[one][0] == places[other][0], places[one] == places[other]
        pairs[one, other] = (chance.choice([0, 0, 0, 1, 2, 12]), 50 if same_switch else 20 if same_socket else 10)
    return pairs


def rows_of(pairs, size):
    rows = [device(str(number), links={}) for number in range(size)]
    for (one, other), (nvlinks, pcie) in pairs.items():
        rows[one]["links"][str(other)] = rows[other]["links"][str(one)] = nvlinks * NVLINK_SCORE + pcie
    return rows


def quality(pairs, cards):
    among = [pairs[pair] for pair in combinations(sorted(map(int, cards)), 2)]
    return sum(nvlinks for nvlinks, _ in among), sum(pcie for _, pcie in among)


@pytest.mark.parametrize("size", range(2, 9))
def test_up_to_eight_cards_it_equals_an_exhaustive_search(size):
    cards = [str(number) for number in range(size)]
    for seed in range(40):
        pairs = random_machine(seed, size)
        taken = random.Random(seed).sample(cards, seed % 2)
        free = [card for card in cards if card not in taken]
        for number in range(1, len(free) + 1):
            chosen = allocate([Request("X", [], number)], {"X": pool(cards)}, rows_of(pairs, size), held(*taken))
            assert len(set(chosen) & set(free)) == number
            assert quality(pairs, chosen) == max(quality(pairs, some) for some in combinations(free, number))


@pytest.mark.parametrize("number", [2, 4, 8])
def test_sixteen_cards_are_taken_from_one_island(number):
    pairs = {(one, other): (int(one % 2 == other % 2), 10) for one, other in combinations(range(16), 2)}
    cards = [str(card) for card in range(16)]
    chosen = allocate([Request("X", [], number)], {"X": pool(cards)}, rows_of(pairs, 16), held("0"))
    assert len(set(chosen)) == number and len({int(card) % 2 for card in chosen}) == 1


def test_one_card_is_not_taken_from_a_pair_on_a_small_socket():
    pairs = {(one, other): (0, 20 if one >= 2 else 10) for one, other in combinations(range(8), 2)}
    pairs[0, 1] = (0, 50)
    assert allocate([Request("X", [], 1)], {"X": pool("01234567")}, rows_of(pairs, 8)) == ["2"]


def test_a_replacement_goes_with_the_cards_that_are_kept():
    pairs = {pair: (int(pair in ((0, 3), (1, 2))), 10) for pair in combinations(range(5), 2)}
    assert allocate([Request("X", ["0", "4"])], {"X": pool("01234")}, rows_of(pairs, 5), held("4")) == ["0", "3"]


def test_from_the_driver_to_the_task(driver):
    cards = [gpus.t4(minor) for minor in range(5)]
    driver.plug(cards)
    driver.set_facts("0 nvlink 3", "3 nvlink 0", "1 socket 1", "4 socket 1")
    driver.configure()
    one, two = "DOCKER_RESOURCE_GPU_T4=1", "DOCKER_RESOURCE_GPU_T4=2"
    (why,) = json.loads(driver.cli("resolve", driver.bundle(two), "--json").stdout)["choices"]
    assert why == "GPU 0 and 3 for DOCKER_RESOURCE_GPU_T4: the best connected, with NVLink between all of them"
    assert driver.create(one).visible == [cards[1].uuid]
    assert driver.create(two).visible == [cards[0].uuid, cards[3].uuid]


def test_a_driver_that_tells_no_topology_gets_the_plain_order(driver):
    driver.set_facts(*(f"{row} unsupported topology" for row in range(3)), "0 socket 1")
    driver.configure()
    assert driver.create("DOCKER_RESOURCE_GPU=2").visible == [card.uuid for card in driver.cards[:2]]
