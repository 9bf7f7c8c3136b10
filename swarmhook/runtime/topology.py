"""Choosing the cards that are best connected to each other. Pure.

A pair of cards has a score, and a set has the sum of its pairs' scores. The best set has the highest. Between equals,
the one that leaves the strongest links unbroken wins, and then the earliest.
"""

from __future__ import annotations

from itertools import combinations

# For each NVLink. It is more than all of a set's PCIe scores together, which are at most 60 a pair.
NVLINK_SCORE = 100_000
# Up to this many free cards, every set is tried.
_EXHAUSTIVE = 8
_PCIE_PATHS = {60: "one board", 50: "one PCIe switch", 40: "PCIe switches", 30: "one host bridge", 20: "one processor"}

Links = dict[str, dict[str, int]]
Scores = list[list[int]]  # by the cards' places in a list


def best_set(links: Links, kept: list[str], free: list[str], number: int) -> list[str]:
    """The `number` of the `free` cards that go best with each other and with those that are `kept`."""
    cards = [*kept, *free]
    scores = [[links[one].get(other, 0) for other in cards] for one in cards]
    fixed = tuple(range(len(kept)))
    candidates = range(len(kept), len(cards))
    if len(free) <= _EXHAUSTIVE:
        sets = [fixed + chosen for chosen in combinations(candidates, number)]
    else:
        sets = sorted({_grown(scores, (*fixed, seed), len(kept) + number) for seed in candidates})

    totals = {members: _total(scores, members) for members in sets}
    highest = max(totals.values())
    best = min((members for members in sets if totals[members] == highest), key=lambda members: _harm(scores, members))
    return [cards[place] for place in best if place not in fixed]


def _total(scores: Scores, members: tuple[int, ...]) -> int:
    return sum(scores[one][other] for one, other in combinations(members, 2))


def _harm(scores: Scores, members: tuple[int, ...]) -> tuple[int, int]:
    """The scores of the links that the set would cut off from later tasks: each member's strongest, and then all."""
    left = [place for place in range(len(scores)) if place not in members]
    cut = [[scores[member][place] for place in left] for member in members]
    return sum(max(row, default=0) for row in cut), sum(map(sum, cut))


def _grown(scores: Scores, start: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Add the card that adds most, until the set has its size."""
    members = list(start)
    gains = {
        place: sum(scores[member][place] for member in members) for place in range(len(scores)) if place not in members
    }
    while len(members) < size:
        chosen = max(gains, key=gains.__getitem__)
        members.append(chosen)
        del gains[chosen]
        for place in gains:
            gains[place] += scores[chosen][place]
    return tuple(sorted(members))


def describe(links: Links, cards: list[str]) -> str:
    """Why these were chosen, in an operator's words."""
    if len(cards) == 1:
        return "taking it breaks up the weakest links"
    scores = [links[one].get(other, 0) for one, other in combinations(cards, 2)]
    if min(scores) >= NVLINK_SCORE:
        return "the best connected, with NVLink between all of them"
    if max(scores) >= NVLINK_SCORE:
        return "the best connected, with NVLink between some of them"
    if min(scores) in _PCIE_PATHS:
        return f"the best connected, through {_PCIE_PATHS[min(scores)]}"
    return "the best connected, though they span processors"
