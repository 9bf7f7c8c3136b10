"""Engine labels that describe the advertised GPUs. Constraints know only == and !=, hence "at least" labels."""

from swarmhook.base import ids
from swarmhook.engine.pending import LABEL_PREFIX
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import MEMORY_STEPS_GB, PREFIX, size_sold_gb
from swarmhook.runtime.image_needs import CUDA_AT_LEAST_LABEL

_OLDEST_CUDA = 10
_MODEL_LABEL = f"{LABEL_PREFIX}gpu.model."
# The prefix alone does not make a label ours: an operator may have used it too.
_FAMILIES = (
    "gpu.count=",
    "gpu.counted=",
    "gpu.models=",
    "gpu.model.",
    "gpu.memory.at-least.",
    "devices=",
    "driver=",
    "cuda=",
    "cuda.at-least.",
)


def is_ours(label: str) -> bool:
    return label.startswith(tuple(LABEL_PREFIX + family for family in _FAMILIES))


def foreign(labels: list[str]) -> list[str]:
    return [label for label in labels if not is_ours(label)]


def describe(gpus: list[Gpu], model_kinds: dict[str, str], inventory: Inventory) -> list[str]:
    if not gpus:
        return []
    models = sorted({model_kinds[gpu.uuid].removeprefix(PREFIX) for gpu in gpus})
    labels = [f"gpu.count={len(gpus)}", f"gpu.models={','.join(models)}"]
    labels += [f"gpu.model.{model}=true" for model in models]
    # The smallest card decides, since a task may be given any of them.
    smallest = min(size_sold_gb(gpu.name, gpu.memory_mib) for gpu in gpus)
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


def of_devices(kinds: list[str]) -> list[str]:
    return [f"{LABEL_PREFIX}devices={','.join(sorted(kinds))}"] if kinds else []
