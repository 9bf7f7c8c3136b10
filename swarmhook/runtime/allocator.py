"""Who holds which unit, and which units a container gets. Pure.

Only a ready device is given out. A unit that swarm named is kept if it is free. Otherwise, and for a count, the node
chooses from the variable's pool.
"""

from __future__ import annotations

from swarmhook.base import ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from swarmhook.base.shapes import CardRow, Lease, Pool

    from .requests import Request


# The first choice is right for every layout that `configure` makes. Only kinds that overlap by hand need a search,
# and this bounds how long a hopeless one keeps other starts waiting.
_MOST_TRIES = 5000
_OURSELVES = ""


class Demand:
    """So many units from one pool, of which swarm may have named some."""

    def __init__(self, variable: str, pool: Pool, named: list[str], number: int, *, whole: bool) -> None:
        self.variable = variable
        self.pool = pool
        self.named = named
        self.number = number
        self.whole = whole  # whoever was promised a whole GPU must not end up sharing one
        self.slot_mib = 0 if whole else pool["slot_mib"]

    @property
    def memory_mib(self) -> int:
        return self.number * self.slot_mib


class Grant:
    def __init__(self, demand: Demand, units: list[str], why: str = "") -> None:
        self.demand = demand
        self.units = units
        self.why = why  # empty if the node had nothing to choose

    @property
    def replaced(self) -> list[str]:
        """The named units that the container does not get."""
        return [unit for unit in self.demand.named if unit not in self.units]


def demands_of(requests: list[Request], pools: dict[str, Pool]) -> list[Demand]:
    demands = []
    for request in requests:
        pool = pools.get(request.variable) or _empty_pool(request.variable)
        if request.count:
            demands.append(_demand_for_a_count(request.variable, pool, request.count))
            continue
        slots = [unit for unit in request.units if ids.is_slot(unit)]
        cards = [unit for unit in request.units if not ids.is_slot(unit)]
        if cards:
            demands.append(Demand(request.variable, pool, cards, len(cards), whole=True))
        if slots:
            demands.append(Demand(request.variable, pool, slots, len(slots), whole=False))
    return demands


def _empty_pool(kind: str) -> Pool:
    return {"kind": kind, "is_of_gpus": True, "slots": {}, "slot_mib": 0, "missing": 0}


def _demand_for_a_count(variable: str, pool: Pool, count: int) -> Demand:
    return Demand(variable, pool, [], count, whole=not any(pool["slots"].values()))


class Allocator:
    def __init__(self, devices: dict[str, CardRow], holdings: Holdings) -> None:
        self._devices = devices
        self._holdings = holdings
        self._ready = {uuid for uuid, device in devices.items() if device["state"] == "ready"}
        self._named: set[str] = set()
        self._taken: list[str] = []
        self._tries = 0

    def allocate(self, demands: list[Demand]) -> list[Grant] | None:
        """One grant for each demand, in their order, or None if they cannot all be met."""
        self._named = {unit for demand in demands for unit in demand.named}
        self._tries = 0
        # Narrow kinds choose first, so that `gpu` does not take the only card that `gpu_t4` could use.
        grants = self._meet(sorted(demands, key=lambda demand: len(demand.pool["slots"])))
        if grants is None:
            return None
        return sorted(grants, key=lambda grant: demands.index(grant.demand))

    def _meet(self, demands: list[Demand]) -> list[Grant] | None:
        """Give the first demand its best grant that leaves the others enough."""
        if not demands:
            return []
        for grant in self._grants_for(demands[0]):
            self._holdings.add(grant.units, _OURSELVES)
            self._taken += grant.units
            others = self._meet(demands[1:])
            del self._taken[-len(grant.units) :]
            self._holdings.remove(grant.units)
            if others is not None:
                return [grant, *others]
        return None

    def _grants_for(self, demand: Demand) -> Iterator[Grant]:
        """The grants that could meet the demand, the best first."""
        if demand.slot_mib:
            yield from self._tightest_fits(demand)
            return
        kept = [unit for unit in demand.named if self._is_free(unit)]
        if len(kept) == demand.number:
            yield Grant(demand, kept)
        spare = [unit for unit in self.free_units(demand) if unit not in kept]
        missing = demand.number - len(kept)
        if missing > len(spare):
            return
        if missing:
            # What swarm named for this container's other kinds is left to them, if there is enough without it.
            unnamed = [unit for unit in spare if unit not in self._named]
            choose = self._best_cards if demand.whole else self._least_loaded_slots
            grant = choose(demand, kept, unnamed if len(unnamed) >= missing else spare)
            if _can_go_together(grant.units):
                yield grant
        yield from self._any_grants(demand, [*kept, *spare])

    def _any_grants(self, demand: Demand, free: list[str]) -> Iterator[Grant]:
        from itertools import combinations

        for units in combinations(free, demand.number):
            self._tries += 1
            if self._tries > _MOST_TRIES:
                return
            if _can_go_together(list(units)):
                yield Grant(demand, list(units), "only these leave enough for its other reservations")

    def _is_free(self, unit: str) -> bool:
        return ids.gpu_of(unit) in self._ready and not self._holdings.blockers(unit)

    def free_in(self, pool: Pool) -> list[str]:
        """Every unit that tasks could still be given. Whatever shows a number of free slots goes by this."""
        demand = _demand_for_a_count("", pool, 1)
        if not demand.slot_mib:
            return self.free_units(demand)
        return [ids.unit_of(gpu, slot) for gpu, slots in self.room_by_card(demand).items() for slot in slots]

    def free_units(self, demand: Demand) -> list[str]:
        """The pool's units that could be given out now, in the pool's order."""
        free = []
        for gpu, slots in demand.pool["slots"].items():
            if gpu not in self._ready:
                continue
            if slots and not demand.whole:
                free += [ids.unit_of(gpu, slot) for slot in self._holdings.free_slots(gpu, slots)]
            elif not self._holdings.load(gpu):
                free.append(gpu)
        return free

    def _best_cards(self, demand: Demand, kept: list[str], spare: list[str]) -> Grant:
        missing = demand.number - len(kept)
        if missing == len(spare):
            return Grant(demand, [*kept, *spare], "no other is free")
        if not any(self._devices[gpu]["links"] for gpu in spare):
            return Grant(demand, [*kept, *spare[:missing]], "the first that are free, since no links set any apart")

        from . import topology

        links = {gpu: self._devices[gpu]["links"] for gpu in (*kept, *spare)}
        chosen = topology.best_set(links, kept, spare, missing)
        return Grant(demand, [*kept, *chosen], topology.describe(links, [*kept, *chosen]))

    def _least_loaded_slots(self, demand: Demand, kept: list[str], spare: list[str]) -> Grant:
        """Each slot goes to a card that is new to this container if there is one, and then to the least busy."""
        free_by_gpu: dict[str, list[str]] = {}
        for unit in spare:
            free_by_gpu.setdefault(ids.gpu_of(unit), []).append(unit)
        load = {gpu: self._holdings.load(gpu) for gpu in free_by_gpu}
        own = set(ids.gpus_of([*self._taken, *kept]))
        units = list(kept)
        while len(units) < demand.number:
            gpu = min(free_by_gpu, key=lambda gpu: (gpu in own, load[gpu]))
            units.append(free_by_gpu[gpu].pop(0))
            own.add(gpu)
            load[gpu] += 1
            if not free_by_gpu[gpu]:
                del free_by_gpu[gpu]
        return Grant(demand, units, "the least loaded")

    def room_by_card(self, demand: Demand) -> dict[str, list[int]]:
        """The slots of a size that each ready card can still give. No card is promised more memory than it has."""
        room = {}
        for gpu, slots in demand.pool["slots"].items():
            if gpu not in self._ready:
                continue
            room[gpu] = self._holdings.free_slots(gpu, slots)
            if memory_mib := self._devices[gpu]["memory_mib"]:
                # What lies beyond the slots may be the driver's own reserve.
                memory_mib = min(memory_mib, len(slots) * demand.slot_mib)
                unpromised = max(memory_mib - self._holdings.promised_mib(gpu), 0)
                del room[gpu][unpromised // demand.slot_mib :]
        return room

    def _tightest_fits(self, demand: Demand) -> Iterator[Grant]:
        """The grants of slots of a size.

        They lie on one card whatever swarm named, and the fullest card is first, which keeps room for a large request.
        """
        room = self.room_by_card(demand)
        for gpu in sorted(room, key=lambda gpu: len(room[gpu])):
            if len(room[gpu]) >= demand.number:
                units = [ids.unit_of(gpu, slot) for slot in room[gpu][: demand.number]]
                yield Grant(demand, units, "the card that it fills most tightly")


def _can_go_together(units: list[str]) -> bool:
    """Whether one container may have all these units. It may not have a GPU and one of that GPU's own slots."""
    whole = {unit for unit in units if not ids.is_slot(unit)}
    return not any(ids.is_slot(unit) and ids.gpu_of(unit) in whole for unit in units)


_WHOLE = None


class Holdings:
    def __init__(self, leases: Iterable[Lease] = ()) -> None:
        self._holders: dict[str, dict[int | None, str]] = {}  # containers, by GPU and slot
        self._promised_mib: dict[str, int] = {}
        self._sharers: dict[str, list[str]] = {}  # the containers on each open card
        for lease in leases:
            self.add_lease(lease)

    def add_lease(self, lease: Lease) -> None:
        if not lease.get("is_open"):
            self.add(lease["units"], lease["container"], lease["memory_mib"])
            return
        for gpu in lease["units"]:
            self._sharers.setdefault(gpu, []).append(lease["container"])

    def add(self, units: list[str], container: str, memory_mib: int = 0) -> None:
        """Records a lease. Its slots, if they have a size, all lie on one card."""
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
        places = holders if slot is _WHOLE else (slot, _WHOLE)
        return [*(holders[place] for place in places if place in holders), *self.sharers(gpu)]

    def reservers(self, gpu: str) -> list[str]:
        return list(dict.fromkeys(self._holders.get(gpu, {}).values()))

    def sharers(self, gpu: str) -> list[str]:
        return self._sharers.get(gpu, [])

    def free_slots(self, gpu: str, slots: list[int]) -> list[int]:
        holders = self._holders.get(gpu, {})
        if _WHOLE in holders or gpu in self._sharers:
            return []
        return [slot for slot in slots if slot not in holders]

    def load(self, gpu: str) -> int:
        return len(self._holders.get(gpu, ())) + len(self.sharers(gpu))

    def promised_mib(self, gpu: str) -> int:
        return self._promised_mib.get(gpu, 0)
