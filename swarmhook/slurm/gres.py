"""This node's lines for gres.conf."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import listed
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import PREFIX, model_kinds

# From this release on, Slurm takes a MIG profile's name from the driver. Earlier ones work it out, and differ.
_NAMES_PROFILES_AS_NVIDIA = (23, 2, 6)


@dataclass
class Gres:
    lines: list[str]
    value: str  # of Gres= in slurm.conf
    warnings: list[Problem] = field(default_factory=list)


@dataclass
class _Run:
    """Cards of one type whose device files follow each other."""

    type: str
    first_minor: int
    last_minor: int

    @property
    def files(self) -> str:
        if self.first_minor == self.last_minor:
            return f"/dev/nvidia{self.first_minor}"
        return f"/dev/nvidia[{self.first_minor}-{self.last_minor}]"


def describe(inventory: Inventory, node: str, slurm_version: Callable[[], tuple[int, ...] | None]) -> Gres:
    # Slurm numbers GPUs in the order of gres.conf's lines, so these follow the minor numbers.
    gpus = sorted(inventory.usable, key=lambda gpu: gpu.minor or 0)
    if not gpus:
        raise SwarmhookError("the driver reports no usable GPU", "check 'nvidia-smi -L', outside any job")
    types = {uuid: kind.removeprefix(PREFIX) for uuid, kind in model_kinds(gpus).items()}
    if any(gpu.parent for gpu in gpus):
        return _autodetected(gpus, types, node, slurm_version())
    lines = [f"NodeName={node} Name=gpu Type={run.type} File={run.files}" for run in _runs(gpus, types)]
    return Gres(lines, _value([types[gpu.uuid] for gpu in gpus]))


def _runs(gpus: list[Gpu], types: dict[str, str]) -> list[_Run]:
    runs: list[_Run] = []
    for gpu in gpus:
        if gpu.minor is None:
            raise SwarmhookError(f"GPU {gpu.index} ({gpu.name}) has no /dev/nvidia file", "write its line by hand")
        if runs and runs[-1].type == types[gpu.uuid] and runs[-1].last_minor + 1 == gpu.minor:
            runs[-1].last_minor = gpu.minor
        else:
            runs.append(_Run(types[gpu.uuid], gpu.minor, gpu.minor))
    return runs


def _autodetected(gpus: list[Gpu], types: dict[str, str], node: str, version: tuple[int, ...] | None) -> Gres:
    """A hand-written MIG line has no UUID, so jobs would be told ambiguous numbers."""
    current = [_detected_type(gpu, types[gpu.uuid]) for gpu in gpus]
    early = [_early_profile(gpu, name) if gpu.parent else name for gpu, name in zip(gpus, current, strict=True)]
    is_early = version is not None and version < _NAMES_PROFILES_AS_NVIDIA
    gres = Gres([f"NodeName={node} AutoDetect=nvml"], _value(early if is_early else current))

    differences = {f"{new} is {old}": None for new, old in zip(current, early, strict=True) if new != old}
    if differences and is_early:
        message = f"this Slurm has its own names for MIG profiles: {listed([*differences])}"
        gres.warnings.append(Problem(message, "run this again after an upgrade to Slurm 23.02.6 or later"))
    elif differences and version is None:
        message = f"slurmd is not installed here, and before Slurm 23.02.6 {listed([*differences])}"
        gres.warnings.append(Problem(message, "install Slurm, and run this again"))
    return gres


def _detected_type(gpu: Gpu, usual: str) -> str:
    """With autodetection, a type must be part of the name that Slurm detects."""
    detected = gpu.name.lower().replace(" ", "_")
    if gpu.parent:
        return detected.rpartition("_mig_")[2]
    return usual if usual in detected else detected


def _early_profile(piece: Gpu, profile: str) -> str:
    """The GPU instance's size, and its memory to the nearest GB: 3g.39gb where NVIDIA says 3g.40gb."""
    size = re.search(r"([0-9]+g)\.", profile)
    if not size or not piece.memory_mib:
        return profile
    return f"{size[1]}.{(piece.memory_mib + 512) // 1024}gb"


def _value(types: list[str]) -> str:
    return ",".join(f"gpu:{name}:{count}" for name, count in Counter(types).items())
