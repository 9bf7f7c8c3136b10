"""A model's kind, such as gpu_t4, derived from its product name."""

import math
import re
import string
from collections.abc import Iterable
from functools import cache

from swarmhook.base import ids
from swarmhook.base.errors import Problem

from .gpus import Gpu

PREFIX = "gpu_"

_NOISE = {"nvidia", "geforce", "tesla", "grid", "nvgpu", "gpu", "with", "design", "edition", "generation"}
_PACKAGING = re.compile(r"sxm\d*|pcie|hbm\d*e?")
_SIZE = re.compile(r"\d+gb")
# What a driver calls a card that is newer than itself.
_UNNAMED = "gpu_graphics_device"

# Names that exist in more than one memory size, and the size in GB that goes without a suffix.
USUAL_SIZES = {
    "gpu_rtx2060": 6,
    "gpu_rtx3050": 8,
    "gpu_rtx3060": 12,
    "gpu_rtx3080": 10,
    "gpu_rtx4060_ti": 8,
    "gpu_rtx5060_ti": 8,
    "gpu_rtx3080_laptop": 8,
    # Workshops rebuild these with twice the memory, and the driver's name for them stays the same.
    "gpu_rtx2080_ti": 11,
    "gpu_rtx4080": 16,
    "gpu_rtx4080_super": 16,
    "gpu_rtx4090": 24,
    "gpu_rtx4090_d": 24,
}
_SIZES_SOLD_GB = (4, 6, 8, 12, 16, 20, 22, 24, 32, 48)
# ECC and firmware change the reported total by less than this; another memory size changes it by more.
_SAME_SIZE = 0.85

MEMORY_STEPS_GB = (4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 141, 180, 256)
# Drivers report up to 8% less than a card is sold with, mostly for ECC. The largest cards have ECC in their memory
# chips, and lie closer together: 8% would make the 94 GB H100 NVL a card of 96.
_LARGE_GB = 80
_REPORTED_PART, _REPORTED_PART_IF_LARGE = 0.92, 0.98

# These sizes have no label of their own. Each has the least that a driver reports for it, in MiB.
_OTHER_SIZES_SOLD = {11: 10_900, 72: 71_000, 94: 94_000, 144: 145_000, 288: 274_000}
# A card that shares the system's memory reports none.
_SIZES_SOLD_BY_KIND = {"gpu_gb10": 128}


@cache
def size_sold_gb(name: str, memory_mib: int | None) -> int:
    """The largest size that it reaches, or 0. It is never above a size in its name, as in the slice 3g.47gb."""
    if not memory_mib:
        return _SIZES_SOLD_BY_KIND.get(_kind_of_name(name), 0)
    sizes_in_name = [int(size) for size in re.findall(r"([0-9]{1,4}) ?gb", name.lower())]
    least_mib: dict[int, float] = {**_OTHER_SIZES_SOLD}
    for gb in MEMORY_STEPS_GB:
        least_mib[gb] = gb * 1024 * (_REPORTED_PART_IF_LARGE if gb >= _LARGE_GB else _REPORTED_PART)
    reached = [gb for gb, mib in least_mib.items() if memory_mib >= mib and gb <= min(sizes_in_name, default=gb)]
    return max(reached, default=0)


def model_kind(name: str, memory_mib: int | None = None) -> str:
    if _is_slice(name):
        # The profile 1g.24gb-me lacks the media engines that 1g.24gb+me has.
        return _kind_of_name(re.sub(r"gb-([a-z]+)$", r"gb-no-\1", name.lower()))
    kind = _kind_of_name(name)
    if memory_mib and kind in USUAL_SIZES and not _same_size(memory_mib, USUAL_SIZES[kind] * 1024):
        return f"{kind}_{_gb_sold(memory_mib)}gb"
    return _sized(kind, memory_mib) if memory_mib and kind == _UNNAMED else kind


def model_kinds(gpus: Iterable[Gpu]) -> dict[str, str]:
    """Kinds by UUID. Where one name covers two sizes on this node, the larger cards get a suffix."""
    named = [(gpu, model_kind(gpu.name, gpu.memory_mib)) for gpu in gpus]
    smallest: dict[str, int] = {}
    for gpu, kind in named:
        if gpu.memory_mib:
            smallest[kind] = min(gpu.memory_mib, smallest.get(kind, gpu.memory_mib))
    kinds = {}
    for gpu, kind in named:
        if gpu.memory_mib and not _same_size(gpu.memory_mib, smallest[kind]):
            kinds[gpu.uuid] = _sized(kind, gpu.memory_mib)
        else:
            kinds[gpu.uuid] = kind
    return kinds


def size_warnings(gpus: Iterable[Gpu]) -> dict[str, Problem]:
    """By model kind: why another node might give the same card another kind."""
    cards = [gpu for gpu in gpus if not gpu.parent]
    kinds = model_kinds(cards)
    give_memory = "add memory.total to the nvidia-smi query, or run configure on the node without --gpus-from"
    warnings = {}
    for card in cards:
        kind = kinds[card.uuid]
        if not card.memory_mib and kind in USUAL_SIZES:
            message = f"{kind} assumes the {USUAL_SIZES[kind]} GB card, since the inventory does not give its memory"
            warnings[kind] = Problem(message, give_memory)
        elif not card.memory_mib and kind == _UNNAMED:
            message = f"{kind} could be any model, since the inventory gives neither its name nor its memory"
            warnings[kind] = Problem(message, give_memory)
        elif kind != model_kind(card.name, card.memory_mib):
            message = f"{kind} has its size in its name only because this node also has a smaller {card.name}"
            warnings[kind] = Problem(message, f"on nodes that have only the larger card, configure with --kind {kind}")
    return warnings


def hints_at(name: str, kind: str) -> bool:
    """Whether a hand-made name, such as a100 or NVIDIA-3080, can stand for this model's kind."""
    words = kind.split("_")
    numbers = [word.lstrip(string.ascii_lowercase) for word in words]
    return any(map(str.isdigit, name)) and set(model_kind(name).split("_")) <= {*words, *numbers}


def sounds_like_a_model(name: str) -> bool:
    return ids.is_model_kind(name) or any(map(str.isdigit, name))


def _is_slice(name: str) -> bool:
    return " mig " in name.lower()


def _kind_of_name(name: str) -> str:
    model, _, profile = name.lower().partition(" mig ")
    model = re.sub(r"(?<=\d) gb\b", "gb", model)
    words = [word for word in re.findall(r"[a-z0-9]+", model) if word not in _NOISE]
    if any(map(_SIZE.fullmatch, words)):
        # Otherwise the packaging may be all that tells two sizes apart.
        words = [word for word in words if not _PACKAGING.fullmatch(word)]
    stem = re.sub(r"(?<![a-z0-9])(rtx|gtx|gt)_(?=\d)", r"\1", "_".join(words))
    kind = PREFIX + stem if stem else _UNNAMED
    if _is_slice(name):
        return "_".join([kind, "mig", *re.findall(r"[a-z0-9]+", profile)])
    return kind


def _same_size(one: int, other: int) -> bool:
    return min(one, other) / max(one, other) > _SAME_SIZE


def _gb_sold(memory_mib: int) -> int:
    """With ECC on, a 48 GB card reports 45. Its kind must not depend on that."""
    reported = math.ceil(memory_mib / 1024)
    return min((size for size in _SIZES_SOLD_GB if size >= reported), default=reported)


def _sized(kind: str, memory_mib: int) -> str:
    return f"{kind}_{math.ceil(memory_mib / 1024)}gb"
