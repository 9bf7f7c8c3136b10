"""Rows of the device table and leases, for testing the allocator with no node around it."""

from swarmhook.base import ids
from swarmhook.runtime.allocator import Allocator, Holdings, demands_of


def device(uuid, **fields):
    usual = {"index": "", "model": "Tesla T4", "parent": "", "minor": None, "memory_mib": 15360}
    usual |= {"brand": "tesla", "arch": "7.5", "slots": 1, "slot_mib": 0, "links": {}}
    return {"uuid": uuid, "delivery": "nvidia", **usual, "state": "ready", "reason": "", **fields}


def pool(units, slot_mib=0):
    slots = {gpu: [] for gpu in ids.gpus_of(units)}
    for gpu, slot in map(ids.parse_unit, units):
        if slot is not None:
            slots[gpu].append(slot)
    return {"is_of_gpus": True, "kind": "kind", "slots": slots, "slot_mib": slot_mib, "missing": 0}


def held(*units, memory_mib=0):
    """Each unit has a holder of its own."""
    return Holdings({"container": f"of-{unit}", "units": [unit], "memory_mib": memory_mib} for unit in units)


def grants(requests, pools, devices, holdings=None):
    table = {row["uuid"]: row for row in devices}
    return Allocator(table, holdings or Holdings()).allocate(demands_of(requests, pools))


def allocate(requests, pools, devices, holdings=None):
    """The units, or None for a refusal."""
    found = grants(requests, pools, devices, holdings)
    return None if found is None else [unit for grant in found for unit in grant.units]
