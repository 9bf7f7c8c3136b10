"""A model's kind, such as gpu_t4, derived from its product name."""

import math
import re
import string
from collections.abc import Iterable

from swarmhook.runtime import ids

from .gpus import Gpu

PREFIX = "gpu_"

_NOISE = {"nvidia", "geforce", "tesla", "grid", "nvgpu", "gpu", "with", "design", "edition", "generation"}
_PACKAGING = re.compile(r"sxm\d*|pcie|hbm\d*e?")
_SIZE = re.compile(r"\d+gb")
_VAGUE = ("graphics_device", "")
# Names that were sold with more than one memory size, and the size in GB that goes without a suffix.
USUAL_SIZES = {
    "gpu_rtx2060": 6,
    "gpu_rtx3050": 8,
    "gpu_rtx3060": 12,
    "gpu_rtx3080": 10,
    "gpu_rtx4060_ti": 8,
    "gpu_rtx5060_ti": 8,
    "gpu_rtx3080_laptop": 8,
}
# ECC and firmware change the reported total by less than this; another memory size changes it by more.
_SAME_SIZE = 0.85


def model_kind(name: str, memory_mib: int | None = None) -> str:
    model, mig, profile = name.lower().partition(" mig ")
    words = [word for word in re.findall(r"[a-z0-9]+", re.sub(r"(?<=\d) gb\b", "gb", model)) if word not in _NOISE]
    if any(map(_SIZE.fullmatch, words)):
        # Otherwise the packaging may be all that tells two sizes apart.
        words = [word for word in words if not _PACKAGING.fullmatch(word)]
    stem = re.sub(r"(?<![a-z0-9])(rtx|gtx|gt)_(?=\d)", r"\1", "_".join(words))
    kind = PREFIX + (stem or _VAGUE[0])
    if mig:
        return "_".join([kind, "mig", *re.findall(r"[a-z0-9]+", profile)])
    if memory_mib and (stem in _VAGUE or not _same_size(memory_mib, USUAL_SIZES.get(kind, 0) * 1024 or memory_mib)):
        return _sized(kind, memory_mib)
    return kind


def model_kinds(gpus: Iterable[Gpu]) -> dict[str, str]:
    """Kinds by UUID. Where one name covers two sizes on this node, the larger cards get a suffix."""
    named = {gpu: model_kind(gpu.name, gpu.memory_mib) for gpu in gpus}
    smallest: dict[str, int] = {}
    for gpu, kind in named.items():
        if gpu.memory_mib:
            smallest[kind] = min(gpu.memory_mib, smallest.get(kind, gpu.memory_mib))
    return {
        gpu.uuid: _sized(kind, size) if (size := gpu.memory_mib) and not _same_size(size, smallest[kind]) else kind
        for gpu, kind in named.items()
    }


def hints_at(name: str, kind: str) -> bool:
    """Whether a hand-made name, such as a100 or NVIDIA-3080, can stand for this model's kind."""
    words = kind.split("_")
    numbers = [word.lstrip(string.ascii_lowercase) for word in words]
    return any(map(str.isdigit, name)) and set(model_kind(name).split("_")) <= {*words, *numbers}


def sounds_like_a_model(name: str) -> bool:
    return ids.is_model_kind(name) or any(map(str.isdigit, name))


def _same_size(one: int, other: int) -> bool:
    return min(one, other) / max(one, other) > _SAME_SIZE


def _sized(kind: str, memory_mib: int) -> str:
    return f"{kind}_{math.ceil(memory_mib / 1024)}gb"
