"""Whether this machine is meant to have GPUs at all. A manager often is not."""

import glob
import os
from contextlib import suppress
from pathlib import Path

from swarmhook.nvidia import readings
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime.snapshot import DRIVER_VERSION

from .snapshot import JETSON_RELEASE
from .survey import Survey

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def has_gpus(node: Survey) -> bool:
    """A card that lacks its driver counts, and so does one that Docker still advertises."""
    if node.table.devices or node.table.advertised:
        return True
    has_driver_files = any(os.path.exists(node.root + path) for path in (DRIVER_VERSION, JETSON_RELEASE))
    return has_driver_files or _has_card_on_the_bus(node.root)


def _has_card_on_the_bus(root: str) -> bool:
    for folder in map(Path, glob.glob(f"{glob.escape(root)}/sys/bus/pci/devices/*")):
        with suppress(OSError):
            is_nvidias = (folder / "vendor").read_text().startswith(_NVIDIA)
            if is_nvidias and (folder / "class").read_text().startswith(_DISPLAY_CLASS):
                return True
    return False


def readings_of(node: Survey) -> Readings:
    """A driver that has just failed to answer is not waited for a second time."""
    if node.driver_problem or not node.table.devices:
        return Readings(problem=node.driver_problem)
    driver_root = node.settings.driver_root
    return readings.take(driver_root and node.root + driver_root)
