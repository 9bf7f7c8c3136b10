"""Engine labels that describe the advertised GPUs. Constraints know only == and !=, hence "at least" labels."""

from swarmhook.engine.client import LABEL_PREFIX
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import PREFIX, model_kinds
from swarmhook.runtime.requirements import CUDA_AT_LEAST_LABEL, version_of

MEMORY_STEPS_GB = (4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 141, 180, 256)
_REPORTED_SHARE = 0.92  # drivers report up to 8% less than the card is sold with
_OLDEST_CUDA = 10
# The prefix alone does not make a label ours: an operator may have used it too.
_FAMILIES = ("gpu.count=", "gpu.models=", "gpu.model.", "gpu.memory.at-least.", "driver=", "cuda=", "cuda.at-least.")


def is_ours(label: str) -> bool:
    return label.startswith(tuple(LABEL_PREFIX + family for family in _FAMILIES))


def describe(gpus: list[Gpu], inventory: Inventory) -> list[str]:
    if not gpus:
        return []
    kinds = model_kinds(inventory.usable)
    models = sorted({kinds[gpu.uuid].removeprefix(PREFIX) for gpu in gpus})
    # The smallest card decides, since a task may be given any of them.
    smallest = min(gpu.memory_mib or 0 for gpu in gpus)
    labels = [
        f"gpu.count={len(gpus)}",
        f"gpu.models={','.join(models)}",
        *(f"gpu.model.{model}=true" for model in models),
        *(f"gpu.memory.at-least.{gb}gb=true" for gb in MEMORY_STEPS_GB if smallest >= gb * 1024 * _REPORTED_SHARE),
        *(f"{name}={value}" for name, value in (("driver", inventory.driver), ("cuda", inventory.cuda)) if value),
    ]
    cuda_major = (version_of(inventory.cuda) or (0,))[0]
    at_least = [f"{CUDA_AT_LEAST_LABEL}{major}=true" for major in range(_OLDEST_CUDA, cuda_major + 1)]
    return [LABEL_PREFIX + label for label in labels] + at_least
