"""What the kernel itself says about each card, for when NVML does not answer."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from swarmhook.base import ids, processes
from swarmhook.base.errors import SwarmhookError

from .gpus import Gpu

CARDS = "/proc/driver/nvidia/gpus"
_SECONDS = 1
VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def cards(root: str) -> dict[str, Gpu]:
    """By UUID. They are read in a child process, since a stuck driver can block these files too."""
    if not Path(root + CARDS).exists():
        return {}
    try:
        texts = processes.call(__name__, "read_in_child", [root], _SECONDS)
    except SwarmhookError:
        return {}
    found = {}
    for text in texts:
        fields = {name: value.strip() for name, value in re.findall(r"^([^:\n]+):(.*)$", text, re.M)}
        uuid = fields.get("GPU UUID", "")
        if ids.is_full_uuid(uuid):  # a card that is asleep shows question marks
            found[uuid] = Gpu(uuid, fields.get("Model", ""), "", minor=ids.whole_number(fields.get("Device Minor", "")))
    return found


def read_in_child(root: str) -> list[str]:
    paths = glob.glob(f"{glob.escape(root)}{CARDS}/*/information")
    return [Path(path).read_text(errors="replace") for path in paths]


def has_card_on_the_bus(root: str) -> bool:
    for folder in map(Path, glob.glob(f"{glob.escape(root)}/sys/bus/pci/devices/*")):
        with suppress(OSError):
            is_nvidias = (folder / "vendor").read_text().startswith(VENDOR)
            if is_nvidias and (folder / "class").read_text().startswith(_DISPLAY_CLASS):
                return True
    return False
