"""Putting into words why a container does not get what swarm named, or gets nothing. Pure."""

from __future__ import annotations

from swarmhook.base import ids
from swarmhook.base.errors import SwarmhookError, UnknownGpuError
from swarmhook.base.words import brief, counted, gigabytes, gpu_name, listed

from .allocator import Allocator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from swarmhook.base.shapes import CardRow, State

    from .allocator import Demand, Grant, Holdings

_FIXES: dict[State, str] = {
    "excluded": "take the GPU back with 'sudo swarmhook configure --include {gpu}'",
    "cordoned": "put it back with 'sudo swarmhook uncordon {gpu}'",
    "failed": "'sudo swarmhook doctor' on this node says how to get it back",
    "partitioned": "drain this node and run 'sudo swarmhook configure --restart' to advertise its slices",
}
_STOP_A_HOLDER = "stop a holder ('swarmhook status' lists them) or run this elsewhere"


class Shortages:
    def __init__(self, devices: dict[str, CardRow], holdings: Holdings, describe: Callable[[str], str]) -> None:
        """`describe` gives a container's name for its id."""
        self._devices = devices
        self._holdings = holdings
        self._describe = describe

    def reassignments(self, grant: Grant) -> list[str]:
        demand = grant.demand
        instead = [unit for unit in grant.units if unit not in demand.named]
        return [
            f"{demand.variable} names {brief(unit)}, {self._obstacle(unit)}; gave {other} instead"
            for unit, other in zip(grant.replaced, instead, strict=False)  # a count replaces nothing
        ]

    def refusal(self, demands: list[Demand]) -> SwarmhookError:
        allocator = Allocator(self._devices, self._holdings)
        unmet = [demand for demand in demands if allocator.allocate([demand]) is None]
        if not unmet:
            variables = listed(list(dict.fromkeys(demand.variable for demand in demands)))
            message = f"{variables} draw on the same GPUs, and this node has too few free for all of them"
            return SwarmhookError(message, "ask for fewer, or put each GPU under one kind with 'swarmhook configure'")

        demand = unmet[0]
        if demand.slot_mib:
            message = self._no_card_fits(demand, allocator)
        elif demand.named:
            message = self._no_replacement(demand)
        else:
            message = self._too_few(demand, len(allocator.free_units(demand)))
        involved = ids.gpus_of([*demand.named, *self._of_its_kind(demand)])
        out = [self._devices[gpu] for gpu in involved if self._is_out(gpu)]
        if any(map(self._holdings.load, involved)) and not out:
            return SwarmhookError(message, _STOP_A_HOLDER)
        if out:
            fix = _FIXES[out[0]["state"]].format(gpu=out[0]["index"] or out[0]["uuid"].replace(" ", ","))
            return UnknownGpuError(message, f"run this elsewhere, or {fix}")
        return UnknownGpuError(message, "ask for less, or see this node's kinds with 'swarmhook status'")

    def is_unknown_to_swarm(self, demands: list[Demand], is_task: Callable[[str], bool]) -> bool:
        """Whether swarm counts a card here that is missing, out of service or held without swarm's booking."""
        if any(demand.pool["missing"] for demand in demands):
            return True
        gpus = ids.gpus_of(gpu for demand in demands for gpu in (*demand.named, *self._of_its_kind(demand)))
        holders = [container for gpu in gpus for container in self._holdings.blockers(gpu)]
        return any(map(self._is_out, gpus)) or any(map(self._holdings.sharers, gpus)) or not all(map(is_task, holders))

    def _of_its_kind(self, demand: Demand) -> list[str]:
        """The cards that swarm counts under this kind.

        An excluded card has left daemon.json but is counted until Docker restarts, so it is found by its model.
        """
        pool = demand.pool["slots"]
        models = {self._devices[gpu]["model"] for gpu in pool}
        excluded = [gpu for gpu, device in self._devices.items() if device["state"] == "excluded"]
        return [*pool, *(gpu for gpu in excluded if gpu not in pool and self._devices[gpu]["model"] in models)]

    def _is_out(self, gpu: str) -> bool:
        return gpu in self._devices and self._devices[gpu]["state"] != "ready"

    def _obstacle(self, unit: str) -> str:
        gpu = ids.gpu_of(unit)
        if gpu not in self._devices:
            return "which is not a GPU on this node"
        if self._is_out(gpu):
            return f"which {condition(self._devices[gpu])}"
        if holders := self._holders([unit]):
            return f"which is held by {holders}"
        return "which another of its reservations needs"

    def _holders(self, units: list[str]) -> str:
        containers = dict.fromkeys(container for unit in units for container in self._holdings.blockers(unit))
        return listed([brief(self._describe(container)) for container in containers])

    def _no_replacement(self, demand: Demand) -> str:
        lost = [
            unit
            for unit in demand.named
            if ids.gpu_of(unit) not in self._devices or self._is_out(ids.gpu_of(unit)) or self._holdings.blockers(unit)
        ]
        unit = (lost or demand.named)[0]
        others = [gpu for gpu in self._of_its_kind(demand) if gpu != ids.gpu_of(unit)]
        problem = f"{demand.variable} names {brief(unit)}, {self._obstacle(unit)}"
        return f"{problem}, and no other GPU of that kind is free{self._causes(others)}"

    def _too_few(self, demand: Demand, free: int) -> str:
        pool = demand.pool["slots"]
        noun = ("GPU" if demand.pool["is_of_gpus"] else "device") + ("" if demand.whole else " slot")
        offered = [slots for gpu, slots in pool.items() if self._devices[gpu]["state"] != "excluded"]
        total = sum(len(slots) or 1 for slots in offered)
        asks = f"{demand.variable} asks for {counted(demand.number, noun)} but this node has {total} of that kind"
        if free < total:
            asks += f" and {free} free"
        return asks + self._causes(self._of_its_kind(demand))

    def _no_card_fits(self, demand: Demand, allocator: Allocator) -> str:
        room = allocator.room_by_card(demand)
        sizes = [
            f"{gigabytes(len(slots) * demand.slot_mib)} GB on {short_name(self._devices[gpu])}"
            for gpu, slots in room.items()
        ]
        asks = f"{demand.variable} asks for {gigabytes(demand.memory_mib)} GB, which fits on no single card"
        return f"{asks}: this node has {listed(sizes, 16) or 'nothing'} free{self._causes(self._of_its_kind(demand))}"

    def _causes(self, gpus: list[str]) -> str:
        """What keeps these GPUs from being given out, in brackets."""
        out = [self._devices[gpu] for gpu in gpus if self._is_out(gpu)]
        causes = [f"{short_name(device)} {condition(device)}" for device in out]
        if holders := self._holders([gpu for gpu in gpus if not self._is_out(gpu)]):
            causes.append(f"held by {holders}")
        return f" ({listed(causes)})" if causes else ""


def condition(device: CardRow) -> str:
    if device["state"] == "excluded":
        return "is excluded"
    if device["state"] == "partitioned":
        return "is a card in MIG mode"
    state = "is cordoned" if device["state"] == "cordoned" else "has failed"
    return f"{state}: {brief(device['reason'], 200)}" if device["reason"] else state


def short_name(device: CardRow) -> str:
    return gpu_name(device["index"], device["uuid"])
