"""What one reading says of a card's health, in words. Pure."""

from typing import Literal

from swarmhook.runtime.shapes import Device

from .readings import Reading, Readings

RESET_ACTIONS = {
    1: "a reset",
    2: "a reboot",
    4: "a reset once its work has ended",
    6: "a reset of its bus",
    7: "a reboot",
}
# Nothing to do, stop peer-to-peer traffic, recover the IMEX domain. Of any other value we know nothing.
HARMLESS_ACTIONS = (0, 3, 5)
_FAULTS = {"lost": "the driver says that it is lost", "needs_reset": "the driver says that it needs a reset"}

# "fault" is an error from a call, "verdict" the driver's recovery action, and "kernel" an Xid in the kernel's log.
Source = Literal["remap", "fault", "verdict", "kernel"]
Evidence = dict[Source, str]


def reading_of_card(device: Device, readings: Readings) -> Reading | None:
    """A slice has its card's health. A card that cannot be opened tells no UUID, so it is known by its index."""
    if reading := readings.by_uuid.get(device["parent"] or device["uuid"]):
        return reading
    index = device["index"].partition(":")[0]
    return next((other for other in readings.devices if not other.uuid and other.index == index), None)


def drivers_evidence(reading: Reading | None) -> Evidence:
    evidence: Evidence = {}
    if reading is None:
        return evidence
    if reading.remap_failed:
        evidence["remap"] = "row remapping has failed, so its memory cannot be repaired"
    if reading.fault:
        evidence["fault"] = _FAULTS[reading.fault]
    if reading.recovery_action in RESET_ACTIONS:
        evidence["verdict"] = verdict(reading.recovery_action)
    return evidence


def why_unknown(reading: Reading | None) -> str:
    """Why the driver's word on this card cannot be had, or nothing if it can."""
    if reading is None:
        return "the driver does not list it"
    if drivers_evidence(reading):
        return ""
    if reading.error:
        return f"the driver cannot open it ({reading.error})"
    if reading.recovery_action is None:
        return "this driver gives no verdict on it"
    if reading.recovery_action not in HARMLESS_ACTIONS:
        return f"the driver asks for recovery action {reading.recovery_action}, which this release does not know"
    return ""


def verdict(action: int) -> str:
    return f"the driver says that it needs {RESET_ACTIONS[action]}"
