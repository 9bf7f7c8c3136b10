"""Engine labels that describe the advertised GPUs. Constraints know only == and !=, hence "at least" labels."""

import re

from swarmhook.engine.pending import LABEL_PREFIX
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import PREFIX
from swarmhook.runtime import ids
from swarmhook.runtime.requirements import CUDA_AT_LEAST_LABEL

MEMORY_STEPS_GB = (4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 141, 180, 256)
# Drivers report up to 8% less than a card is sold with, mostly for ECC. The largest cards have ECC in their memory
# chips, and lie closer together: 8% would make the 94 GB H100 NVL a card of 96.
_LARGE_GB = 80
_REPORTED_PART, _REPORTED_PART_IF_LARGE = 0.92, 0.98
_OLDEST_CUDA = 10
_MODEL_LABEL = f"{LABEL_PREFIX}gpu.model."
# The prefix alone does not make a label ours: an operator may have used it too.
_FAMILIES = (
    "gpu.count=",
    "gpu.counted=",
    "gpu.models=",
    "gpu.model.",
    "gpu.memory.at-least.",
    "driver=",
    "cuda=",
    "cuda.at-least.",
)


def is_ours(label: str) -> bool:
    return label.startswith(tuple(LABEL_PREFIX + family for family in _FAMILIES))


def foreign(labels: list[str]) -> list[str]:
    return [label for label in labels if not is_ours(label)]


def model_kinds_in(labels: list[str]) -> list[str]:
    names = [label.partition("=")[0] for label in labels if label.startswith(_MODEL_LABEL)]
    return [PREFIX + name.removeprefix(_MODEL_LABEL) for name in names]


def describe(gpus: list[Gpu], model_kinds: dict[str, str], inventory: Inventory) -> list[str]:
    if not gpus:
        return []
    models = sorted({model_kinds[gpu.uuid].removeprefix(PREFIX) for gpu in gpus})
    labels = [f"gpu.count={len(gpus)}", f"gpu.models={','.join(models)}"]
    labels += [f"gpu.model.{model}=true" for model in models]
    # The smallest card decides, since a task may be given any of them.
    smallest = min(map(_largest_step, gpus))
    labels += [f"gpu.memory.at-least.{gb}gb=true" for gb in MEMORY_STEPS_GB if gb <= smallest]
    if inventory.driver:
        labels.append(f"driver={inventory.driver}")
    if inventory.cuda:
        labels.append(f"cuda={inventory.cuda}")
    labels = [LABEL_PREFIX + label for label in labels]
    if cuda := ids.version_of(inventory.cuda):
        labels += [f"{CUDA_AT_LEAST_LABEL}{major}=true" for major in range(_OLDEST_CUDA, cuda[0] + 1)]
    return labels


def of_counts(counts: dict[str, int]) -> list[str]:
    """Names the kinds that a manager could not tell from other resources, as it cannot tell small=2 from ssd=2."""
    kinds = sorted(kind for kind, count in counts.items() if not ids.names_gpus(kind, [str(count)]))
    return [f"{LABEL_PREFIX}gpu.counted={','.join(kinds)}"] if kinds else []


def _largest_step(gpu: Gpu) -> int:
    """In GB, or 0. It is never above a size that the GPU's name gives, as that of the slice 3g.47gb does."""
    sizes_in_name = [int(size) for size in re.findall(r"([0-9]{1,4}) ?gb", gpu.name.lower())]
    largest = 0
    for gb in MEMORY_STEPS_GB:
        part = _REPORTED_PART_IF_LARGE if gb >= _LARGE_GB else _REPORTED_PART
        if (gpu.memory_mib or 0) >= gb * 1024 * part and gb <= min(sizes_in_name, default=gb):
            largest = gb
    return largest
