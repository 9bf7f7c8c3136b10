"""One look at the driver: readings at every pass, and the list of GPUs only when it may have changed."""

import time
from dataclasses import dataclass, replace

from swarmhook.node import inventory, survey
from swarmhook.node.survey import DriverAnswer
from swarmhook.nvidia import readings
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import paths

INVENTORY_SECONDS = 600
_QUEUE = paths.RUN + "/monitor-driver.lock"


@dataclass(frozen=True)
class Sight:
    readings: Readings
    answer: DriverAnswer
    listed_at: float = 0  # when the inventory was taken, by the monotonic clock


def look(root: str, driver_root: str, before: Sight | None) -> Sight:
    """Only the readings meet a hung driver, and they queue, so stuck children do not pile up."""
    taken = readings.take(driver_root and root + driver_root, seconds=_patience(before), queue=root + _QUEUE)
    if taken.problem:
        known = before.answer.inventory if before else inventory.last_good(root)
        return Sight(taken, DriverAnswer("missing" if taken.does_not_load else "hung", known, taken.problem))
    if before and _still_holds(before, taken):
        return replace(before, readings=taken)

    answer = survey.ask_driver(root, _patience(before), driver_root)
    if answer.inventory and not answer.problem:
        inventory.remember(root, answer.inventory)
    return Sight(taken, answer, time.monotonic())


def _patience(before: Sight | None) -> float:
    """A driver that missed the usual limit may only be slow to wake its cards."""
    known = before.answer.inventory if before else None
    was_slow = bool(before and before.readings.problem) or bool(known and inventory.is_slow(known))
    return 3 * readings.SECONDS if was_slow else readings.SECONDS


def _still_holds(before: Sight, taken: Readings) -> bool:
    if before.answer.problem or time.monotonic() - before.listed_at > INVENTORY_SECONDS:
        return False
    return _outline(before.readings) == _outline(taken)


def _outline(taken: Readings) -> list[tuple[str, str]]:
    return [(reading.index, reading.uuid or reading.error) for reading in taken.devices]
