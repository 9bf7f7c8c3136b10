"""Asking NVML, in a child process because a sick driver hangs its callers."""

import importlib.util
import os

from swarmhook.base import processes
from swarmhook.base.errors import SwarmhookError

from . import reader
from .gpus import Gpu, Inventory

# Without persistence mode, a large machine takes this long to wake its cards.
PATIENT_SECONDS = 60
_NO_MODULE = 9
_NO_LIBRARY = 12
_FIXES = {
    _NO_MODULE: "load the driver with 'sudo modprobe nvidia', or reboot",
    _NO_LIBRARY: "install the NVIDIA driver",
    18: "the driver was upgraded under the running kernel module, so reboot",
}
_CHECK_DRIVER = "check the driver with 'nvidia-smi' and 'sudo dmesg'"


class NotLoaded(SwarmhookError):
    """There is no NVML library or no kernel module, as on a machine without GPUs."""


class Silent(SwarmhookError):
    """The driver did not answer in time."""


def discover(
    seconds: float = PATIENT_SECONDS, driver_root: str = "", *, before: Inventory | None = None, queue: str = ""
) -> Inventory:
    """The links between cards take many questions, so they are copied from `before` while the cards are the same.

    A process that is stuck in the driver cannot be killed. A caller that asks again and again names a lock file as
    `queue`: the stuck child keeps that lock, and later children then give up before they touch the driver.
    """
    cards = [gpu for gpu in before.usable if not gpu.parent and not gpu.unreadable] if before else []
    links = {gpu.uuid: gpu.links for gpu in cards}
    arguments = [driver_root, ",".join(links), queue, str(seconds / 2)]
    try:
        answer = processes.call(reader.__name__, "read", arguments, seconds, _folder_of_pynvml())
    except processes.TimedOut:
        raise Silent(f"the NVIDIA driver did not answer within {seconds:g} s", _CHECK_DRIVER) from None
    except (processes.ChildFailed, OSError) as error:
        raise SwarmhookError(f"asking the NVIDIA driver failed ({error})", _CHECK_DRIVER) from None
    if "is_queued" in answer:
        raise Silent("an earlier question to the NVIDIA driver is still waiting for its answer", _CHECK_DRIVER)
    if "error" in answer:
        failure = NotLoaded if answer["code"] in (_NO_LIBRARY, _NO_MODULE) else SwarmhookError
        raise failure(f"NVML does not load ({answer['error']})", _FIXES.get(answer["code"], _CHECK_DRIVER))
    gpus = [Gpu(**{"links": links.get(gpu["uuid"], {}), **gpu}) for gpu in answer["gpus"]]
    return Inventory(**{**answer, "gpus": gpus})


def _folder_of_pynvml() -> str:
    spec = importlib.util.find_spec("pynvml")
    if spec is None or spec.origin is None or spec.submodule_search_locations:
        return ""  # not NVIDIA's single file, so let the child search as usual
    return os.path.dirname(spec.origin)
