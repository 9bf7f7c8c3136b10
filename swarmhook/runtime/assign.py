"""Which units a container gets, given who holds what. Pure."""

from __future__ import annotations

from . import ids
from .errors import SwarmhookError, UnknownGpuError, brief, counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .resolver import Request


class Holdings:
    """The units that other containers hold. A GPU and its slots exclude each other."""

    def __init__(self, container_by_unit: dict[str, str]) -> None:
        self._by_unit = container_by_unit
        self._by_gpu: dict[str, list[str]] = {}
        for unit, container in container_by_unit.items():
            self._by_gpu.setdefault(ids.gpu_of(unit), []).append(container)

    def blockers(self, unit: str) -> list[str]:
        gpu = ids.gpu_of(unit)
        if unit == gpu:
            return self._by_gpu.get(gpu, [])
        return [self._by_unit[held] for held in (unit, gpu) if held in self._by_unit]

    def load(self, gpu: str) -> int:
        return len(self._by_gpu.get(gpu, ()))

    def describe(self, units: list[str]) -> str:
        names = list(dict.fromkeys(brief(name[:12]) for unit in units for name in self.blockers(unit)))
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        return f"container{'s' if len(names) > 1 else ''} {', '.join(names[:4])}{more}"


class Assignment:
    def __init__(self, by_variable: dict[str, list[str]], reassignments: list[str]) -> None:
        self.by_variable = by_variable
        self.reassignments = reassignments
        self.units = list(dict.fromkeys(unit for units in by_variable.values() for unit in units))
        self.gpus = ids.gpus_of(self.units)


def assign(requests: list[Request], pools: dict[str, list[str]], holdings: Holdings) -> Assignment:
    """Keep every named unit that is free, then fill the rest from each variable's own pool."""
    given = {request.variable: [unit for unit in request.units if not holdings.blockers(unit)] for request in requests}
    reassignments = []
    # Narrow kinds choose first, so that `gpu` does not take the only card that `gpu_t4` could use.
    for request in sorted(requests, key=lambda request: len(ids.gpus_of(pools.get(request.variable, ())))):
        variable, pool = request.variable, pools.get(request.variable, [])
        for unit in filter(holdings.blockers, request.units):
            # Whoever was promised a whole GPU must not end up sharing one.
            free = _free(pool if "::" in unit else ids.gpus_of(pool), given, holdings)
            clash = f"{variable} names {unit}, which is held by {holdings.describe([unit])}"
            if not free:
                raise SwarmhookError(
                    f"{clash}, and no other GPU of that kind is free",
                    "stop a holder ('swarmhook status' lists them) or run this elsewhere",
                )
            given[variable].append(_best(free, given, holdings))
            reassignments.append(f"{clash}; gave {given[variable][-1]} instead")

        if request.count:
            free = _free(pool, given, holdings)
            if request.count > len(free):
                raise _too_many(request, pool, len(free), holdings)
            for _ in range(request.count):
                given[variable].append(_best(free, given, holdings))
                free.remove(given[variable][-1])
    return Assignment(given, reassignments)


def _free(pool: list[str], given: dict[str, list[str]], holdings: Holdings) -> list[str]:
    own = Holdings({unit: "" for units in given.values() for unit in units})
    return [unit for unit in pool if not holdings.blockers(unit) and not own.blockers(unit)]


def _best(free: list[str], given: dict[str, list[str]], holdings: Holdings) -> str:
    """Prefer a card that is new to this container, then the least busy one."""
    own = {ids.gpu_of(unit) for units in given.values() for unit in units}
    return min(free, key=lambda unit: (ids.gpu_of(unit) in own, holdings.load(ids.gpu_of(unit))))


def _too_many(request: Request, pool: list[str], free: int, holdings: Holdings) -> SwarmhookError:
    noun = "GPU slot" if pool and "::" in pool[0] else "GPU"
    asks = f"{request.variable} asks for {counted(request.count, noun)} but this node has {len(pool)} of that kind"
    if request.count > len(pool):
        return UnknownGpuError(asks, "ask for fewer, or see its kinds with 'swarmhook status'")
    held = f" (held by {holdings.describe(pool)})" if any(map(holdings.blockers, pool)) else ""
    return SwarmhookError(
        f"{asks} and {free} free{held}", "ask for fewer, or stop a holder ('swarmhook status' lists them)"
    )
