"""Kinds that are shared by memory size. Swarm books one total for a node, but a task's slots must lie on one card."""

from dataclasses import dataclass

from .relay import Reading
from .reports import Card, Report


@dataclass
class Sizes:
    slot_mib: int
    capacities: list[int]  # the slots of each card in service
    free: dict[str, int]  # those that no container has leased, by the card's index

    def gigabytes(self, slots: int) -> str:
        return f"{slots * self.slot_mib / 1024:g} GB"


def _cards_by_size(report: Report, kind: str) -> list[Card]:
    return [card for card in report.cards if kind in card.kinds and card.slot_mib]


def _free_slots(card: Card) -> int:
    return max(card.slots - sum(holder.slots for holder in card.holders), 0)


def on(report: Report, kind: str) -> Sizes | None:
    cards = _cards_by_size(report, kind)
    if not cards:
        return None
    in_service = [card for card in cards if card.state == "ready"]
    free = {card.handle: _free_slots(card) for card in in_service}
    return Sizes(cards[0].slot_mib, [card.slots for card in in_service], free)


def largest_card(readings: list[Reading], kind: str) -> int | None:
    """The most slots that one task can ever get. None unless every node with the kind reports sharing it by size."""
    slots = []
    for reading in readings:
        if kind not in reading.node.offers:
            continue
        cards = _cards_by_size(reading.report, kind) if reading.report else []
        if not cards:
            return None
        slots += [card.slots for card in cards]
    return max(slots, default=None)
