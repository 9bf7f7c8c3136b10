"""How much of a card a reservation counts as."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from swarmhook.base import ids
from swarmhook.base.shapes import Lease
from swarmhook.node.cards import Card
from swarmhook.nvidia.kinds import model_kind

Cards = Mapping[str, Card]


@dataclass(frozen=True)
class Portion:
    """What a container holds of one card or MIG slice."""

    gpu: str
    kind: str  # empty while `cards` is a guess
    cards: float


def portions_of(lease: Lease, cards: Cards) -> list[Portion]:
    portions = []
    for gpu, number in Counter(map(ids.gpu_of, lease["units"])).items():
        card = cards.get(gpu)
        if card is None:
            portions.append(Portion(gpu, "", 1 if ids.is_gpu(gpu) else 0))
            continue
        if not card.is_gpu and not _kind_of(card).lower().startswith("gpu"):
            portions.append(Portion(gpu, _kind_of(card), 0))
            continue
        of_the_gpu = 1 if gpu in lease["units"] else _fraction_in_slots(number, lease["memory_mib"], card)
        kind = "" if _size_is_unknown(lease, card) else _kind_of(card)
        portions.append(Portion(gpu, kind, of_the_gpu * _fraction_of_card(card, cards)))
    return portions


def improved(portions: list[Portion] | None, lease: Lease, cards: Cards) -> list[Portion]:
    """Only a guess is replaced, so later settings change nothing that was known."""
    if portions is None:
        return portions_of(lease, cards)
    if all(portion.kind for portion in portions):
        return portions
    known = {portion.gpu: portion for portion in portions_of(lease, cards) if portion.kind}
    return [portion if portion.kind else known.get(portion.gpu, portion) for portion in portions]


def _size_is_unknown(lease: Lease, card: Card) -> bool:
    """With the driver silent, a slice can lack its card. With a broken settings file, a card can lack its slots."""
    if card.uuid.startswith("MIG-") and not card.parent:
        return True
    is_shared = card.slots > 1 or card.slot_mib > 0
    return card.uuid not in lease["units"] and not lease["memory_mib"] and not is_shared


def _fraction_in_slots(slots: int, memory_mib: int, card: Card) -> float:
    """Slots with a size count as the fraction that their task is told."""
    if memory_mib and card.memory_mib:
        return min(memory_mib / card.memory_mib, 1)
    return slots / max(card.slots, slots)


def _fraction_of_card(gpu: Card, cards: Cards) -> float:
    """A MIG slice counts as its part of the card's memory."""
    if not gpu.parent:
        return 1
    whole = cards.get(gpu.parent)
    if whole and whole.memory_mib and gpu.memory_mib:
        return min(gpu.memory_mib / whole.memory_mib, 1)
    return 1 / sum(other.parent == gpu.parent for other in cards.values())


def _kind_of(card: Card) -> str:
    """A card of several kinds counts once, under the first that says more than "GPU"."""
    if card.kinds:
        return min(card.kinds, key=ids.is_generic_kind)
    return model_kind(card.model, card.memory_mib) if card.model else ""
