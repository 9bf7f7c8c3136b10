"""How much of a card a reservation counts as."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from swarmhook.nvidia.kinds import model_kind
from swarmhook.runtime import ids
from swarmhook.runtime.shapes import Device, Lease

Devices = Mapping[str, Device]


@dataclass(frozen=True)
class Portion:
    """What a container holds of one card or MIG slice."""

    gpu: str
    kind: str  # empty while `cards` is a guess
    cards: float


def portions_of(lease: Lease, devices: Devices) -> list[Portion]:
    portions = []
    for gpu, number in Counter(map(ids.gpu_of, lease["units"])).items():
        device = devices.get(gpu)
        if device is None:
            portions.append(Portion(gpu, "", 1))
            continue
        of_device = 1 if gpu in lease["units"] else _fraction_in_slots(number, lease["memory_mib"], device)
        kind = "" if _size_is_unknown(lease, device) else _kind_of(device)
        portions.append(Portion(gpu, kind, of_device * _fraction_of_card(device, devices)))
    return portions


def improved(portions: list[Portion], lease: Lease, devices: Devices) -> list[Portion]:
    """Only a guess is replaced, so later settings change nothing that was known."""
    if all(portion.kind for portion in portions):
        return portions
    known = {portion.gpu: portion for portion in portions_of(lease, devices) if portion.kind}
    return [portion if portion.kind else known.get(portion.gpu, portion) for portion in portions]


def _size_is_unknown(lease: Lease, device: Device) -> bool:
    """With the driver silent, a slice can lack its card. With a broken settings file, a card can lack its slots."""
    if device["uuid"].startswith("MIG-") and not device["parent"]:
        return True
    is_shared = device["slots"] > 1 or device["slot_mib"] > 0
    return device["uuid"] not in lease["units"] and not lease["memory_mib"] and not is_shared


def _fraction_in_slots(slots: int, memory_mib: int, device: Device) -> float:
    """Slots with a size count as the fraction that their task is told."""
    if memory_mib and device["memory_mib"]:
        return min(memory_mib / device["memory_mib"], 1)
    return slots / max(device["slots"], slots)


def _fraction_of_card(device: Device, devices: Devices) -> float:
    """A MIG slice counts as its part of the card's memory."""
    if not device["parent"]:
        return 1
    card = devices.get(device["parent"])
    if card and card["memory_mib"] and device["memory_mib"]:
        return min(device["memory_mib"] / card["memory_mib"], 1)
    return 1 / sum(other["parent"] == device["parent"] for other in devices.values())


def _kind_of(device: Device) -> str:
    """A card of several kinds counts once, under the first that says more than "GPU"."""
    if device["kinds"]:
        return min(device["kinds"], key=ids.is_generic_kind)
    return model_kind(device["model"], device["memory_mib"]) if device["model"] else ""
