"""The driver's list of GPUs, with the last good one kept for when the driver is slow or cannot open a card."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from swarmhook.base import files, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.formats import times
from swarmhook.formats.store import Stored
from swarmhook.nvidia import nvml, procfs
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import snapshot

# Without persistence mode the driver wakes every card for each question. Past this, a start does not wait for that.
SLOW_SECONDS = 1.5


@dataclass(frozen=True)
class _Record:
    stamps: Any
    inventory: Inventory


# It is only a cache, so one that is damaged or of another format counts as none.
_STORED = Stored(_Record, paths.INVENTORY)


def is_slow(inventory: Inventory) -> bool:
    return inventory.wake_seconds > SLOW_SECONDS


def ask(root: str, seconds: float = nvml.PATIENT_SECONDS, driver_root: str = "", **repeating: Any) -> Inventory:
    """What the driver says now. A card that it cannot open keeps its last description."""
    inventory = nvml.discover(seconds, driver_root and root + driver_root, **repeating)
    record = _STORED.load_if_sound(root) if inventory.unreadable else None
    if not record:
        return inventory
    gpus = [*inventory.gpus, *_unreadable_gpus(inventory, record.inventory)]
    return replace(inventory, gpus=sorted(gpus, key=_place))


def _place(gpu: Gpu) -> list[int]:
    return [int(number) for number in gpu.index.split(":")]


def _unreadable_gpus(now: Inventory, earlier: Inventory) -> list[Gpu]:
    """NVML tells only the index of such a card. If that card's UUID is now elsewhere, the indices have shifted."""
    present = now.by_uuid
    kept = []
    for gpu in earlier.gpus:
        reason = now.unreadable.get(gpu.index.partition(":")[0])
        if reason and (gpu.parent or gpu.uuid) not in present:
            kept.append(replace(gpu, unreadable=reason))
    return kept


def last_good(root: str) -> Inventory | None:
    """The remembered inventory, for as long as nothing says that the cards or the driver could have changed."""
    record = _STORED.load_if_sound(root)
    if record and record.stamps == _stamps(root):
        return record.inventory
    return None


def last_of_any_boot(root: str) -> Inventory:
    """It may list cards that have since been swapped."""
    record = _STORED.load_if_sound(root)
    return record.inventory if record else Inventory([])


def remember(root: str, inventory: Inventory) -> None:
    """Never fails, and writes only on a change: a write makes the next start rebuild the snapshot."""
    if not inventory.gpus or not inventory.driver:
        return
    known = last_good(root)
    if known == inventory and is_slow(known) == is_slow(inventory):
        return
    with suppress(SwarmhookError):
        _STORED.save(root, _Record(_stamps(root), inventory))


def _stamps(root: str) -> object:
    """A card can be swapped only across a reboot, a reload of the driver, or a change of the driver's own files."""
    card_nodes = [name for name in files.names_in(root + "/dev") if name.removeprefix("nvidia").isdigit()]
    return {
        "boot": times.boot_id(""),
        "driver": snapshot.stamp(root + paths.DRIVER_VERSION),
        "addresses": files.names_in(root + procfs.CARDS),
        "nodes": card_nodes,
    }
