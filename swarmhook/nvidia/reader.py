"""The questions for NVML. This runs in a child process at each pass of the monitor, so it imports little."""

from __future__ import annotations

import ctypes
import math
import resource
import time
from contextlib import ExitStack, suppress
from itertools import combinations

from swarmhook.base import files
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.ids import version_of
from swarmhook.runtime.topology import NVLINK_SCORE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from swarmhook.base.shapes import Json

_LIBRARY_FOLDERS = ("usr/lib64", "usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/nvidia/current", "lib64", "usr/lib")
_MOST_NVLINKS = 36
# To reach nvidia-persistenced, NVML fills tables as long as the hard limit on open files: 52 GiB at containerd's.
_MOST_OPEN_FILES = 4096
# NVML's levels run from 0, for one board, to 50, for different processors.
_BEYOND_FARTHEST_ANCESTOR = 60
_RECOVERY_FIELD = 230
_PROHIBITED = 2
_FABRIC_IS_NOT_READY = (1, 2)  # not started, and in progress
# Their records of a process are longer than those of every other driver, so all pids but the first would be misread.
_DRIVERS_WITH_OTHER_PROCESS_RECORDS = (535,), (535, 104)
_UNSIGNED_LONG_TYPES = (2, 3)
_FAULTS = {15: "lost", 16: "needs_reset"}
# NVML's brand numbers, by the names that images use in NVIDIA_REQUIRE_*.
_BRANDS = {
    1: "quadro",
    2: "tesla",
    3: "nvs",
    4: "grid",
    5: "geforce",
    6: "titan",
    7: "vapps",
    8: "vpc",
    9: "vcs",
    10: "vws",
    11: "cloudgaming",
    12: "quadrortx",
    13: "nvidiartx",
    14: "nvidia",
    15: "geforcertx",
    16: "titanrtx",
}


def read(driver_root: str, linked: str = "", queue: str = "", queue_seconds: str = "0") -> Json:
    """The fields of an `Inventory`. The links are left out if the whole cards are those listed in `linked`."""
    import pynvml

    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MOST_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        try:
            if queue:
                stack.enter_context(files.Lock(queue, float(queue_seconds)))
        except files.LockBusy:
            return {"is_queued": True}
        except SwarmhookError:
            pass  # a lock file that cannot be made is no reason to go blind
        began = time.monotonic()
        try:
            if driver_root:
                _load_library_under(driver_root)
            pynvml.nvmlInit()
            inventory = _Reader(pynvml).inventory(linked)
        except pynvml.NVMLError as error:
            return {"error": str(error), "code": error.value}
        return {**inventory, "wake_seconds": round(time.monotonic() - began, 2)}


def _load_library_under(driver_root: str) -> None:
    """pynvml opens the library by its bare name, which finds a copy that is already loaded."""
    import glob

    for pattern in _LIBRARY_FOLDERS:
        for path in sorted(glob.glob(f"{glob.escape(driver_root)}/{pattern}/libnvidia-ml.so.1")):
            with suppress(OSError):  # a 32-bit copy does not load
                ctypes.CDLL(path)
                return


class _Reader:
    def __init__(self, pynvml: Any) -> None:
        self._nvml = pynvml
        self._fault: str | None = None  # of the card in hand: any question can be the one that reveals it
        self._driver: str = self._ask(pynvml.nvmlSystemGetDriverVersion) or ""

    def _ask(self, question: Callable[..., Any], *arguments: object) -> Any:
        """None where this driver or this card cannot say."""
        try:
            return question(*arguments)
        except self._nvml.NVMLError as error:
            self._note(error.value)
        except UnicodeDecodeError:
            pass
        return None

    def _note(self, code: int) -> None:
        self._fault = self._fault or _FAULTS.get(code)

    def inventory(self, linked: str) -> Json:
        nvml = self._nvml
        gpus: list[Json] = []
        whole_cards = []
        unreadable, faults = {}, {}
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                card, *slices = self._card_and_slices(handle, index)
            except nvml.NVMLError as error:
                unreadable[str(index)] = str(error)
                if error.value in _FAULTS:
                    faults[str(index)] = _FAULTS[error.value]
                continue
            gpus += [card, *slices]
            if not card["mig_mode"]:
                whole_cards.append((card, handle))
        if ",".join(card["uuid"] for card, _ in whole_cards) != linked:
            self._add_links(whole_cards)
        cuda = self._ask(nvml.nvmlSystemGetCudaDriverVersion)
        return {
            "gpus": gpus,
            "driver": self._driver,
            "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
            "unreadable": unreadable,
            "faults": faults,
        }

    def _card_and_slices(self, handle: object, index: int) -> list[Json]:
        nvml = self._nvml
        self._fault = None
        uuid = nvml.nvmlDeviceGetUUID(handle)
        name = self._ask(nvml.nvmlDeviceGetName, handle)
        mig_mode = self._ask(nvml.nvmlDeviceGetMigMode, handle)
        persistence = self._ask(nvml.nvmlDeviceGetPersistenceMode, handle)
        rows = self._ask(nvml.nvmlDeviceGetRemappedRows, handle)
        card = {
            "uuid": uuid,
            "name": name or "Graphics Device",
            "index": str(index),
            "minor": self._ask(nvml.nvmlDeviceGetMinorNumber, handle),
            "mig_mode": bool(mig_mode and mig_mode[0]),
            "brand": _BRANDS.get(self._ask(nvml.nvmlDeviceGetBrand, handle), "unknown"),
            "arch": ".".join(map(str, self._ask(nvml.nvmlDeviceGetCudaComputeCapability, handle) or ())),
            "pci": _address(self._ask(nvml.nvmlDeviceGetPciInfo, handle)),
            "persistence": None if persistence is None else bool(persistence),
            "recovery_action": self._recovery_action(handle),
            "remap_failed": None if rows is None else bool(rows[3]),
            "has_worn_sram": self._has_worn_sram(handle),
            "hindrance": self._hindrance(handle),
            **self._memory_and_load(handle),
        }
        if self._fault and not (name and card["memory_mib"]):
            # A card that has only a UUID left must not be given a kind, or lose its labels, by what it cannot tell.
            raise nvml.NVMLError(next(code for code, fault in _FAULTS.items() if fault == self._fault))
        if card["persistence"] is False and card["processes"] == [] and card["utilisation"]:
            card["utilisation"] = 0  # our own question started the card, which reads as work
        slices = self._slices(handle, card) if card["mig_mode"] else []
        if card["processes"]:
            on_slices = {pid for piece in slices for pid, _ in piece["processes"] or ()}
            card["processes"] = [(pid, mib) for pid, mib in card["processes"] if pid not in on_slices]
        return [{**card, "fault": self._fault}, *slices]

    def _recovery_action(self, handle: object) -> int | None:
        fields = self._ask(self._nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_FIELD])
        if fields is None:
            return None
        verdict = fields[0]
        if verdict.nvmlReturn:  # the call succeeds even when its field fails
            self._note(verdict.nvmlReturn)
            return None
        return int(verdict.value.ullVal if verdict.valueType in _UNSIGNED_LONG_TYPES else verdict.value.uiVal)

    def _has_worn_sram(self, handle: object) -> bool | None:
        status = self._nvml.c_nvmlEccSramErrorStatus_v1_t()
        if self._ask(self._nvml.nvmlDeviceGetSramEccErrorStatus, handle, ctypes.byref(status)) is None:
            return None
        return bool(status.bThresholdExceeded)

    def _hindrance(self, handle: object) -> str | None:
        if self._ask(self._nvml.nvmlDeviceGetComputeMode, handle) == _PROHIBITED:
            return "prohibited"
        fabric = self._nvml.c_nvmlGpuFabricInfo_t()
        self._ask(self._nvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
        return "no_fabric" if fabric.state in _FABRIC_IS_NOT_READY else None

    def _memory_and_load(self, handle: object) -> Json:
        nvml = self._nvml
        rates = self._ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        # The older form of this call counts the driver's own reserve as in use.
        memory = self._ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
        memory = memory or self._ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        is_told = memory and memory.total
        return {
            "memory_mib": memory.total >> 20 if is_told else None,
            "reserved_mib": math.ceil(getattr(memory, "reserved", 0) / (1 << 20)) if is_told else 0,
            "memory_used_mib": memory.used >> 20 if is_told else None,
            "utilisation": None if rates is None else rates.gpu,
            **self._processes(handle),
        }

    def _processes(self, handle: object) -> Json:
        first, last = _DRIVERS_WITH_OTHER_PROCESS_RECORDS
        if first <= (version_of(self._driver) or ()) < last:
            return {"processes": None}
        compute = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        graphics = self._ask(self._nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
        if compute is None and not graphics:
            return {"processes": None}
        # A process that does both kinds of work is in both lists, with the same memory.
        memory_by_pid: dict[int, int | None] = {}
        for process in (*(compute or ()), *(graphics or ())):
            if process.usedGpuMemory is None:
                memory_by_pid.setdefault(process.pid, None)
            else:
                memory_by_pid[process.pid] = max(process.usedGpuMemory >> 20, memory_by_pid.get(process.pid) or 0)
        computing = {process.pid for process in compute or ()}
        only_drawing = [pid for pid in memory_by_pid if pid not in computing]
        return {"processes": list(memory_by_pid.items()), "only_drawing": only_drawing}

    def _slices(self, card_handle: object, card: Json) -> list[Json]:
        nvml = self._nvml
        slices = []
        for place in range(self._ask(nvml.nvmlDeviceGetMaxMigDeviceCount, card_handle) or 0):
            handle = self._ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card_handle, place)
            if not handle:
                continue  # places can have gaps
            instances = [self._ask(nvml.nvmlDeviceGetGpuInstanceId, handle)]
            instances.append(self._ask(nvml.nvmlDeviceGetComputeInstanceId, handle))
            piece = {
                "uuid": nvml.nvmlDeviceGetUUID(handle),
                "name": self._slice_name(handle, card["name"]),
                "index": f"{card['index']}:{place}",
                "parent": card["uuid"],
                "instance": "" if None in instances else "gi{}/ci{}".format(*instances),
                **{key: card[key] for key in ("minor", "brand", "arch", "pci")},
                **self._memory_and_load(handle),
            }
            slices.append(piece)
        return slices

    def _slice_name(self, handle: object, card_name: str) -> str:
        name: str = self._ask(self._nvml.nvmlDeviceGetName, handle) or ""
        if " MIG " in name:
            return name
        # Early MIG drivers do not name the profile.
        size = self._nvml.nvmlDeviceGetAttributes(handle)
        profile = f"{size.gpuInstanceSliceCount}g.{(size.memorySizeMB + 1023) // 1024}gb"
        if size.computeInstanceSliceCount != size.gpuInstanceSliceCount:
            profile = f"{size.computeInstanceSliceCount}c.{profile}"
        return f"{card_name} MIG {profile}"

    def _add_links(self, cards: list[tuple[Json, object]]) -> None:
        """Score each pair of whole cards: the higher, the faster they exchange data."""
        peers = {card["uuid"]: self._nvlink_peers(handle) for card, handle in cards}
        for card, _ in cards:
            card["links"] = {}
        for (one, ones_handle), (other, others_handle) in combinations(cards, 2):
            level = self._ask(self._nvml.nvmlDeviceGetTopologyCommonAncestor, ones_handle, others_handle)
            nearness = 0 if level is None else _BEYOND_FARTHEST_ANCESTOR - level
            nvlinks = max(peers[one["uuid"]].count(other["pci"]), peers[other["uuid"]].count(one["pci"]))
            one["links"][other["uuid"]] = other["links"][one["uuid"]] = nvlinks * NVLINK_SCORE + nearness

    def _nvlink_peers(self, handle: object) -> list[str]:
        """The PCI address at the far end of each active link. Through a switch, that is not a GPU's."""
        peers = []
        for link in range(_MOST_NVLINKS):
            if not self._ask(self._nvml.nvmlDeviceGetNvLinkState, handle, link):
                continue
            if address := _address(self._ask(self._nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
                peers.append(address)
        return peers


def _address(pci: Any) -> str:
    """NVML writes a domain of eight digits in upper case, and the kernel four in lower case."""
    if pci is None:
        return ""
    domain, _, rest = str(pci.busId).lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}" if rest else ""
