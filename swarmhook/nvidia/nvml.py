"""Finding GPUs through NVML, in a child process because a sick driver hangs its callers."""

import ctypes
import glob
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import combinations
from typing import Any

from swarmhook.runtime import child
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.topology import NVLINK_SCORE

from .gpus import Gpu, Inventory

# Without persistence mode, a large machine takes this long to wake its cards.
PATIENT_SECONDS = 60

_LIBRARY_FOLDERS = ("usr/lib64", "usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/nvidia/current", "lib64", "usr/lib")
_MOST_NVLINKS = 36
# NVML's levels run from 0, for one board, to 50, for different processors.
_BEYOND_FARTHEST_ANCESTOR = 60
_NO_LIBRARY = 12
_FIXES = {
    9: "load the driver with 'sudo modprobe nvidia', or reboot",
    _NO_LIBRARY: "install the NVIDIA driver",
    18: "the driver was upgraded under the running kernel module, so reboot",
}
_CHECK_DRIVER = "check the driver with 'nvidia-smi' and 'dmesg'"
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


class NotInstalled(SwarmhookError):
    """There is no NVML library, as on a machine without GPUs."""


class Silent(SwarmhookError):
    """The driver did not answer in time."""


def discover(seconds: float = PATIENT_SECONDS, driver_root: str = "") -> Inventory:
    try:
        answer = child.call(__name__, "read_in_child", [driver_root], seconds)
    except child.TimedOut:
        raise Silent(f"the NVIDIA driver did not answer within {seconds:g} s", _CHECK_DRIVER) from None
    except child.ChildFailed as error:
        raise SwarmhookError(f"asking the NVIDIA driver failed ({error})", _CHECK_DRIVER) from None
    if "error" in answer:
        failure = NotInstalled if answer["code"] == _NO_LIBRARY else SwarmhookError
        raise failure(f"NVML does not load ({answer['error']})", _FIXES.get(answer["code"], _CHECK_DRIVER))
    return inventory_from(answer)


def inventory_from(data: dict[str, Any]) -> Inventory:
    """The reverse of `asdict`."""
    return Inventory(**{**data, "gpus": [Gpu(**gpu) for gpu in data["gpus"]]})


def start(driver_root: str = "") -> Any:
    """The pynvml module, ready for use. Call this only in a child process. Raises pynvml.NVMLError."""
    import pynvml

    if driver_root:
        _load_library_under(driver_root)
    pynvml.nvmlInit()
    return pynvml


def _load_library_under(driver_root: str) -> None:
    """pynvml opens the library by its bare name, which finds a copy that is already loaded."""
    for pattern in _LIBRARY_FOLDERS:
        for path in sorted(glob.glob(f"{glob.escape(driver_root)}/{pattern}/libnvidia-ml.so.1")):
            with suppress(OSError):  # a 32-bit copy does not load
                ctypes.CDLL(path)
                return


def read_in_child(driver_root: str) -> dict[str, Any]:
    import pynvml

    began = time.monotonic()
    try:
        inventory = _Reader(start(driver_root)).inventory()
    except pynvml.NVMLError as error:
        return {"error": str(error), "code": error.value}
    return asdict(replace(inventory, wake_seconds=round(time.monotonic() - began, 2)))


class _Reader:
    def __init__(self, pynvml: Any) -> None:
        self._nvml = pynvml

    def _optional(self, query: Callable[..., Any], *arguments: object) -> Any:
        """None where this driver or this card cannot say."""
        try:
            return query(*arguments)
        except (self._nvml.NVMLError, UnicodeDecodeError):
            return None

    def inventory(self) -> Inventory:
        nvml = self._nvml
        gpus: list[Gpu] = []
        handles = {}
        unreadable = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                card = self._card(handle, index)
                gpus += [card, *self._slices(handle, card)]
                handles[card] = handle
            except nvml.NVMLError as error:
                unreadable[str(index)] = str(error)
        self._add_links(handles)
        cuda = self._optional(nvml.nvmlSystemGetCudaDriverVersion)
        cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else ""
        return Inventory(gpus, self._optional(nvml.nvmlSystemGetDriverVersion) or "", cuda_version, unreadable)

    def _add_links(self, handles: dict[Gpu, object]) -> None:
        """Score each pair of whole cards: the higher, the faster they exchange data."""
        cards = [card for card in handles if not card.mig_mode]
        peers = {card: self._nvlink_peers(handles[card]) for card in cards}
        for one, other in combinations(cards, 2):
            level = self._optional(self._nvml.nvmlDeviceGetTopologyCommonAncestor, handles[one], handles[other])
            nearness = 0 if level is None else _BEYOND_FARTHEST_ANCESTOR - level
            nvlinks = max(peers[one].count(other.pci), peers[other].count(one.pci))
            one.links[other.uuid] = other.links[one.uuid] = nvlinks * NVLINK_SCORE + nearness

    def _nvlink_peers(self, handle: object) -> list[str]:
        """The PCI address at the far end of each active link. Through a switch, that is not a GPU's."""
        peers = []
        for link in range(_MOST_NVLINKS):
            if not self._optional(self._nvml.nvmlDeviceGetNvLinkState, handle, link):
                continue
            if address := _address(self._optional(self._nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
                peers.append(address)
        return peers

    def _memory(self, handle: object) -> int | None:
        memory = self._optional(self._nvml.nvmlDeviceGetMemoryInfo, handle)
        if not memory or not memory.total:
            return None
        return int(memory.total) >> 20

    def _card(self, handle: object, index: int) -> Gpu:
        nvml = self._nvml
        mig_mode = self._optional(nvml.nvmlDeviceGetMigMode, handle)
        persistence = self._optional(nvml.nvmlDeviceGetPersistenceMode, handle)
        return Gpu(
            uuid=nvml.nvmlDeviceGetUUID(handle),
            name=self._optional(nvml.nvmlDeviceGetName, handle) or "Graphics Device",
            index=str(index),
            memory_mib=self._memory(handle),
            minor=self._optional(nvml.nvmlDeviceGetMinorNumber, handle),
            mig_mode=bool(mig_mode and mig_mode[0]),
            brand=_BRANDS.get(self._optional(nvml.nvmlDeviceGetBrand, handle), "unknown"),
            arch=".".join(map(str, self._optional(nvml.nvmlDeviceGetCudaComputeCapability, handle) or ())),
            pci=_address(self._optional(nvml.nvmlDeviceGetPciInfo, handle)),
            persistence=None if persistence is None else bool(persistence),
        )

    def _slices(self, card_handle: object, card: Gpu) -> Iterator[Gpu]:
        nvml = self._nvml
        places = self._optional(nvml.nvmlDeviceGetMaxMigDeviceCount, card_handle) if card.mig_mode else 0
        for place in range(places or 0):
            handle = self._optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card_handle, place)
            if not handle:
                continue  # places can have gaps
            gpu_instance = self._optional(nvml.nvmlDeviceGetGpuInstanceId, handle)
            compute_instance = self._optional(nvml.nvmlDeviceGetComputeInstanceId, handle)
            yield Gpu(
                uuid=nvml.nvmlDeviceGetUUID(handle),
                name=self._slice_name(handle, card),
                index=f"{card.index}:{place}",
                memory_mib=self._memory(handle),
                minor=card.minor,
                parent=card.uuid,
                brand=card.brand,
                arch=card.arch,
                pci=card.pci,
                instance="" if None in (gpu_instance, compute_instance) else f"gi{gpu_instance}/ci{compute_instance}",
            )

    def _slice_name(self, handle: object, card: Gpu) -> str:
        name: str = self._optional(self._nvml.nvmlDeviceGetName, handle) or ""
        if " MIG " in name:
            return name
        # Early MIG drivers do not name the profile.
        size = self._nvml.nvmlDeviceGetAttributes(handle)
        profile = f"{size.gpuInstanceSliceCount}g.{math.ceil(size.memorySizeMB / 1024)}gb"
        if size.computeInstanceSliceCount != size.gpuInstanceSliceCount:
            profile = f"{size.computeInstanceSliceCount}c.{profile}"
        return f"{card.name} MIG {profile}"


def _address(pci: Any) -> str:
    """NVML writes a domain of eight digits in upper case, and the kernel four in lower case."""
    if pci is None:
        return ""
    domain, _, rest = str(pci.busId).lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}" if rest else ""
