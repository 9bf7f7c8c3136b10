"""Kinds that are shared by memory size. Swarm books one total for a node, but a task's slots must lie on one card."""

from dataclasses import dataclass

from .reports import Card, Report


@dataclass
class Sizes:
    slot_mib: int
    capacities: list[int]  # the slots of each card in service
    free: dict[str, int]  # those that no container has leased, by the card's index

    def gigabytes(self, slots: int) -> str:
        return f"{slots * self.slot_mib / 1024:g} GB"


def _free_slots(card: Card) -> int:
    return max(card.slots - sum(holder.slots for holder in card.holders), 0)


def on(report: Report, kind: str) -> Sizes | None:
    cards = [card for card in report.cards if kind in card.kinds and card.slot_mib]
    if not cards:
        return None
    in_service = [card for card in cards if card.state == "ready"]
    free = {card.handle: _free_slots(card) for card in in_service}
    return Sizes(cards[0].slot_mib, [card.slots for card in in_service], free)
