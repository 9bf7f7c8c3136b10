"""Finding GPUs through NVML, in a child process because a sick driver hangs its callers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from swarmhook.runtime import child
from swarmhook.runtime.errors import SwarmhookError

from .gpus import Gpu, Inventory

# Without persistence mode, a large machine takes this long to wake its cards.
PATIENT_SECONDS = 60

_FIXES = {
    9: "load the driver with 'sudo modprobe nvidia', or reboot",
    12: "install the NVIDIA driver",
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


def discover(seconds: float = PATIENT_SECONDS) -> Inventory:
    try:
        answer = child.call(__name__, "child_main", [], seconds)
    except child.NoAnswer as error:
        raise SwarmhookError(f"NVML failed ({error})", _CHECK_DRIVER) from None
    if "error" in answer:
        raise SwarmhookError(f"NVML does not load ({answer['error']})", _FIXES.get(answer["code"], _CHECK_DRIVER))
    return Inventory(**{**answer, "gpus": [Gpu(**gpu) for gpu in answer["gpus"]]})


def child_main() -> object:
    import pynvml

    try:
        pynvml.nvmlInit()
        answer = asdict(_Reader(pynvml).inventory())
    except pynvml.NVMLError as error:
        answer = {"error": str(error), "code": error.value}
    return answer


class _Reader:
    def __init__(self, pynvml: Any) -> None:
        self._nvml = pynvml

    def _optional(self, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            return query(*arguments)
        except (self._nvml.NVMLError, UnicodeDecodeError):
            return None

    def inventory(self) -> Inventory:
        nvml = self._nvml
        gpus: list[Gpu] = []
        unreadable = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                card = self._card(handle, index)
                gpus += [card, *self._slices(handle, card)]
            except nvml.NVMLError as error:
                unreadable[str(index)] = str(error)
        cuda = self._optional(nvml.nvmlSystemGetCudaDriverVersion)
        driver = self._optional(nvml.nvmlSystemGetDriverVersion) or ""
        return Inventory(gpus, driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "", unreadable)

    def _memory(self, handle: object) -> int | None:
        memory = self._optional(self._nvml.nvmlDeviceGetMemoryInfo, handle)
        return (memory.total >> 20 or None) if memory else None

    def _card(self, handle: object, index: int) -> Gpu:
        nvml = self._nvml
        mig_mode = self._optional(nvml.nvmlDeviceGetMigMode, handle)
        return Gpu(
            uuid=nvml.nvmlDeviceGetUUID(handle),
            name=self._optional(nvml.nvmlDeviceGetName, handle) or "Graphics Device",
            index=str(index),
            memory_mib=self._memory(handle),
            minor=self._optional(nvml.nvmlDeviceGetMinorNumber, handle),
            mig_mode=bool(mig_mode and mig_mode[0]),
            brand=_BRANDS.get(self._optional(nvml.nvmlDeviceGetBrand, handle), "unknown"),
            arch=".".join(map(str, self._optional(nvml.nvmlDeviceGetCudaComputeCapability, handle) or ())),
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
                instance="" if None in (gpu_instance, compute_instance) else f"gi{gpu_instance}/ci{compute_instance}",
            )

    def _slice_name(self, handle: object, card: Gpu) -> str:
        name: str = self._optional(self._nvml.nvmlDeviceGetName, handle) or ""
        if " MIG " in name:
            return name
        # Early MIG drivers do not name the profile.
        size = self._nvml.nvmlDeviceGetAttributes(handle)
        compute = f"{size.computeInstanceSliceCount}c." * (size.computeInstanceSliceCount != size.gpuInstanceSliceCount)
        return f"{card.name} MIG {compute}{size.gpuInstanceSliceCount}g.{math.ceil(size.memorySizeMB / 1024)}gb"
