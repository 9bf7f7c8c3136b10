"""The child's side of `readings`. It starts at every pass of the monitor, so it imports as little as it can."""

from __future__ import annotations

from contextlib import ExitStack

from swarmhook.runtime import files
from swarmhook.runtime.errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .readings import Fault

_RECOVERY_FIELD = 230
_UNSIGNED_LONG_TYPES = (2, 3)
_FAULTS: dict[int, Fault] = {15: "lost", 16: "needs_reset"}


def sample(driver_root: str, queue: str = "", queue_seconds: str = "0") -> object:
    with ExitStack() as stack:
        try:
            if queue:
                stack.enter_context(files.Lock(queue, float(queue_seconds)))
        except SwarmhookError as error:
            # A lock file that cannot be made is no reason to go blind.
            if not isinstance(error.__cause__, OSError):
                return {"problem": "an earlier question to the NVIDIA driver is still waiting for its answer"}
        return _read_all(driver_root)


def _read_all(driver_root: str) -> object:
    import pynvml

    try:
        library = _start(driver_root)
        count = library.nvmlDeviceGetCount()
    except (pynvml.NVMLError, SwarmhookError) as error:
        return {"problem": f"the NVIDIA driver does not load ({error})", "does_not_load": True}
    return {"devices": [device for index in range(count) for device in _Card(library, index).read()]}


def _start(driver_root: str) -> Any:
    import pynvml

    if driver_root:
        from . import nvml  # a third of this child's time, which most nodes can save

        return nvml.start(driver_root)
    pynvml.nvmlInit()
    return pynvml


class _Card:
    """The questions about one card. Any of them can be the one that reveals a fault."""

    def __init__(self, library: Any, index: int) -> None:
        self._nvml = library
        self._index = index
        self._fault: Fault | None = None

    def read(self) -> list[dict[str, Any]]:
        """The card, then its slices."""
        library = self._nvml
        try:
            handle = library.nvmlDeviceGetHandleByIndex(self._index)
            uuid = library.nvmlDeviceGetUUID(handle)
        except library.NVMLError as error:
            return [{"index": str(self._index), "error": str(error), "fault": _FAULTS.get(error.value)}]

        rows = self._ask(library.nvmlDeviceGetRemappedRows, handle)
        card = {
            "index": str(self._index),
            "uuid": uuid,
            "recovery_action": self._recovery_action(handle),
            "remap_failed": None if rows is None else bool(rows[3]),
            **self._load(handle),
        }
        slices = self._slices(handle)
        if card["processes"]:
            on_slices = {pid for piece in slices for pid, _ in piece["processes"] or ()}
            card["processes"] = [(pid, mib) for pid, mib in card["processes"] if pid not in on_slices]
        card["fault"] = self._fault
        return [card, *slices]

    def _ask(self, question: Callable[..., Any], *arguments: object) -> Any:
        try:
            return question(*arguments)
        except self._nvml.NVMLError as error:
            self._note(error.value)
            return None

    def _note(self, code: int) -> None:
        self._fault = self._fault or _FAULTS.get(code)

    def _recovery_action(self, handle: object) -> int | None:
        fields = self._ask(self._nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_FIELD])
        if fields is None:
            return None
        verdict = fields[0]
        if verdict.nvmlReturn:  # the call succeeds even when its field fails
            self._note(verdict.nvmlReturn)
            return None
        return int(verdict.value.ullVal if verdict.valueType in _UNSIGNED_LONG_TYPES else verdict.value.uiVal)

    def _load(self, handle: object) -> dict[str, Any]:
        library = self._nvml
        rates = self._ask(library.nvmlDeviceGetUtilizationRates, handle)
        # The older form of this call counts the driver's own reserve as in use.
        memory = self._ask(library.nvmlDeviceGetMemoryInfo, handle, library.nvmlMemory_v2)
        memory = memory or self._ask(library.nvmlDeviceGetMemoryInfo, handle)
        return {
            "utilisation": None if rates is None else rates.gpu,
            "memory_used_mib": memory.used >> 20 if memory and memory.total else None,
            "processes": self._processes(handle),
        }

    def _processes(self, handle: object) -> list[tuple[int, int | None]] | None:
        compute = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        graphics = self._ask(self._nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
        if compute is None and not graphics:
            return None
        # A process that does both kinds of work is in both lists, with the same memory.
        memory_by_pid: dict[int, int | None] = {}
        for process in (*(compute or ()), *(graphics or ())):
            if process.usedGpuMemory is None:
                memory_by_pid.setdefault(process.pid, None)
            else:
                memory_by_pid[process.pid] = max(process.usedGpuMemory >> 20, memory_by_pid.get(process.pid) or 0)
        return list(memory_by_pid.items())

    def _slices(self, card_handle: object) -> list[dict[str, Any]]:
        library = self._nvml
        mode = self._ask(library.nvmlDeviceGetMigMode, card_handle)
        if not mode or not mode[0]:
            return []
        slices = []
        for place in range(self._ask(library.nvmlDeviceGetMaxMigDeviceCount, card_handle) or 0):
            handle = self._ask(library.nvmlDeviceGetMigDeviceHandleByIndex, card_handle, place)
            if not handle:
                continue  # places can have gaps
            if uuid := self._ask(library.nvmlDeviceGetUUID, handle):
                slices.append({"index": f"{self._index}:{place}", "uuid": uuid, **self._load(handle)})
        return slices
