"""Who holds which unit. A GPU and its slots exclude each other. Pure."""

from __future__ import annotations

from . import ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from .shapes import Lease

_WHOLE = None


class Holdings:
    def __init__(self, leases: Iterable[Lease] = ()) -> None:
        self._holders: dict[str, dict[int | None, str]] = {}  # containers, by GPU and slot
        self._promised_mib: dict[str, int] = {}
        for lease in leases:
            self.add(lease["units"], lease["container"], lease["memory_mib"])

    def add(self, units: list[str], container: str, memory_mib: int = 0) -> None:
        """Slots with a size all lie on one card."""
        for unit in units:
            gpu, slot = ids.parse_unit(unit)
            self._holders.setdefault(gpu, {})[slot] = container
        if memory_mib and units:
            card = ids.gpu_of(units[0])
            self._promised_mib[card] = self.promised_mib(card) + memory_mib

    def remove(self, units: list[str]) -> None:
        for unit in units:
            gpu, slot = ids.parse_unit(unit)
            del self._holders[gpu][slot]

    def blockers(self, unit: str) -> list[str]:
        """The containers that keep this unit from being given out."""
        gpu, slot = ids.parse_unit(unit)
        holders = self._holders.get(gpu, {})
        if slot is _WHOLE:
            return list(holders.values())
        return [holders[place] for place in (slot, _WHOLE) if place in holders]

    def free_slots(self, gpu: str, slots: list[int]) -> list[int]:
        holders = self._holders.get(gpu, {})
        if _WHOLE in holders:
            return []
        return [slot for slot in slots if slot not in holders]

    def load(self, gpu: str) -> int:
        return len(self._holders.get(gpu, ()))

    def promised_mib(self, gpu: str) -> int:
        return self._promised_mib.get(gpu, 0)
