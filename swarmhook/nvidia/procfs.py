"""What the kernel module itself says about each card, for when NVML does not answer."""

import glob
import re
from pathlib import Path

from swarmhook.runtime import child, ids
from swarmhook.runtime.errors import SwarmhookError

from .gpus import Gpu

CARDS = "/proc/driver/nvidia/gpus"
_SECONDS = 1


def cards(root: str) -> dict[str, Gpu]:
    """By UUID. They are read in a child process, since a stuck driver can block these files too."""
    if not Path(root + CARDS).exists():
        return {}
    try:
        texts = child.call(__name__, "read_in_child", [root], _SECONDS)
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
