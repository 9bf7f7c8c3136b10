"""What a node can really give of each kind, worked out on that node for its report. Pure."""

from collections.abc import Collection, Mapping

from swarmhook.runtime import ids

from .reports import Claim, Supply


def supply_of(kind: str, units: list[str], ready: Collection[str], leased: Mapping[str, str]) -> Supply:
    """`ready` has the UUIDs of the devices in service. `leased` gives each leased unit's swarm task, or ""."""
    task_on_gpu = {ids.gpu_of(unit): task for unit, task in leased.items()}
    claims: dict[str, Claim] = {}
    for unit in units:
        gpu = ids.gpu_of(unit)
        # A whole card and its slots exclude each other.
        task = leased.get(unit, leased.get(gpu)) if ids.is_slot(unit) else task_on_gpu.get(gpu)
        if task is None:
            continue
        claim = claims.setdefault(task, Claim(task))
        if gpu in ready:
            claim.in_service += 1
        else:
            claim.out_of_service += 1
    in_service = sum(ids.gpu_of(unit) in ready for unit in units)
    return Supply(kind, in_service, list(claims.values()))
