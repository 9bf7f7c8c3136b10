"""What each GPU is doing now, and what the driver thinks of its health. None means that the driver does not say."""

import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any, Literal

from swarmhook.runtime import child
from swarmhook.runtime.errors import Problem, SwarmhookError

from . import sampler

SECONDS = 20

Fault = Literal["lost", "needs_reset"]

_CHECK_DRIVER = "check the driver with 'nvidia-smi' and 'sudo dmesg'"


@dataclass(frozen=True)
class Process:
    pid: int  # in the host's PID namespace
    memory_mib: int | None


@dataclass(frozen=True)
class Reading:
    """One card or MIG slice. Health belongs to the card, so a slice has none of its own."""

    index: str  # "1", or "1:0" for a slice
    uuid: str = ""  # empty for a card that the driver cannot open
    error: str = ""  # why it cannot
    fault: Fault | None = None  # what a call on this card failed with
    recovery_action: int | None = None  # the driver's own verdict, where 0 is "nothing to do"
    remap_failed: bool | None = None
    utilisation: int | None = None  # percent
    memory_used_mib: int | None = None
    processes: list[Process] | None = None  # compute and graphics; a process on a slice is listed there only


@dataclass(frozen=True)
class Readings:
    devices: list[Reading] = field(default_factory=list)
    problem: Problem | None = None  # why there are none
    does_not_load: bool = False  # the problem is a driver that is missing, not one that hangs

    @property
    def by_uuid(self) -> dict[str, Reading]:
        return {reading.uuid: reading for reading in self.devices if reading.uuid}


def take(driver_root: str = "", seconds: float = SECONDS, queue: str = "") -> Readings:
    """Ask the driver once, in a child process. Never raises. `driver_root` is a whole path.

    A process that is stuck in the driver cannot be killed. A caller that asks again and again names a lock file as
    `queue`: the stuck child keeps that lock, and later children then give up before they touch the driver.
    """
    try:
        answer = child.call(
            sampler.__name__, "sample", [driver_root, queue, str(seconds / 2)], seconds, _folder_of_pynvml()
        )
    except child.TimedOut:
        return Readings(problem=Problem(f"the NVIDIA driver did not answer within {seconds:g} s", _CHECK_DRIVER))
    except (SwarmhookError, OSError) as error:
        return Readings(problem=Problem(f"the NVIDIA driver could not be asked ({error})", _CHECK_DRIVER))
    if "problem" in answer:
        return Readings(problem=Problem(answer["problem"], _CHECK_DRIVER), does_not_load="does_not_load" in answer)
    return Readings([_reading(device) for device in answer["devices"]])


def _folder_of_pynvml() -> str:
    spec = importlib.util.find_spec("pynvml")
    if spec is None or spec.origin is None or spec.submodule_search_locations:
        return ""  # not NVIDIA's single file, so let the child search as usual
    return os.path.dirname(spec.origin)


def _reading(device: dict[str, Any]) -> Reading:
    listed = device.pop("processes", None)
    processes = None if listed is None else [Process(pid, memory_mib) for pid, memory_mib in listed]
    return Reading(**device, processes=processes)
