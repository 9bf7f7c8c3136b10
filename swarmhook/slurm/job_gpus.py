"""Which GPUs a job really has. Slurm tells it numbers, whose meaning depends on how the node is set up."""

import os
import re
from collections.abc import Callable, Mapping

from swarmhook.base import ids, processes
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief, counted, quoted
from swarmhook.nvidia.gpus import Gpu, Inventory

CUDA_DEVICES = "CUDA_VISIBLE_DEVICES"

_LEAVE_IT = f"leave {CUDA_DEVICES} as Slurm sets it"


def uuids(env: Mapping[str, str], discover: Callable[[], Inventory]) -> list[str]:
    """`discover` must show only the GPUs that this process can open. Any doubt is an error."""
    items = list(dict.fromkeys(ids.split_list(env.get(CUDA_DEVICES, ""))))
    if not items or items in (["NoDevFiles"], ["-1"]):
        value = quoted(env[CUDA_DEVICES]) if CUDA_DEVICES in env else "not set"
        raise SwarmhookError(
            f"this job has no GPU here ({CUDA_DEVICES} is {value})",
            "ask for one with --gpus=1, and under salloc start this with srun",
        )
    granted = _granted(env)
    if granted and len(items) > len(granted):
        problem = f"{CUDA_DEVICES} is {quoted(env[CUDA_DEVICES])}, but Slurm granted {counted(len(granted), 'GPU')}"
        raise SwarmhookError(problem, _LEAVE_IT)
    if all(map(ids.looks_like_gpu, items)):
        return items

    inventory = discover()
    if any(gpu.mig_mode for gpu in inventory.gpus):
        return _beside_mig(env, items, inventory)
    # In a constrained job NVML shows the job's GPUs alone, numbered as Slurm numbers them for CUDA.
    chosen = [_numbered(item, inventory.gpus).uuid for item in items]
    if len(chosen) < len(inventory.gpus):
        _check_numbering(env, items, inventory)
    return chosen


def _granted(env: Mapping[str, str]) -> list[str]:
    """Places in Slurm's list of the node's GPUs, whether the job is constrained or not."""
    return ids.split_list(env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", ""))


def _numbered(item: str, visible: list[Gpu]) -> Gpu:
    number = ids.whole_number(item)
    if number is None or number >= len(visible):
        problem = f"{CUDA_DEVICES} holds {quoted(item)}, but this job can open {counted(len(visible), 'GPU')}, from 0"
        raise SwarmhookError(problem, f"{_LEAVE_IT}, and check 'swarmhook slurm gres'")
    return visible[number]


def _doubt(env: Mapping[str, str]) -> str:
    return f"{CUDA_DEVICES} is {quoted(env[CUDA_DEVICES])}, which is ambiguous: the job can open other GPUs"


def _check_numbering(env: Mapping[str, str], items: list[str], inventory: Inventory) -> None:
    """Where a job can open other GPUs too, Slurm's numbers must be NVML's."""
    minors = [gpu.minor or 0 for gpu in inventory.gpus]
    if minors != sorted(minors) or inventory.unreadable:
        raise SwarmhookError(f"{_doubt(env)}, and NVML's order is not that of /dev", CONSTRAIN_DEVICES)
    if len(minors) > len(_granted(env)):  # otherwise they are all the job's own
        _check_against_slurm(env, items, len(minors))


def _check_against_slurm(env: Mapping[str, str], numbers: list[str], visible: int) -> None:
    # Slurm neither hides nor numbers a card that is not in gres.conf.
    managed = managed_gpus(env)
    if managed != visible:
        fix = "list all of the node's GPUs in gres.conf, as 'swarmhook slurm gres' does"
        raise SwarmhookError(f"{_doubt(env)}, and Slurm manages {managed} of the {visible}", fix)
    granted = _granted(env)
    if granted and not set(numbers) <= set(granted):
        raise SwarmhookError(f"{_doubt(env)}, and was granted {','.join(granted)}", _LEAVE_IT)


def _beside_mig(env: Mapping[str, str], items: list[str], inventory: Inventory) -> list[str]:
    """Slurm names the slices that it detected by UUID, and whole cards by number, as in MIG-1a7b...,1."""
    numbers = [item for item in items if not ids.looks_like_gpu(item)]
    if numbers == items:
        # Nothing shows that Slurm detected the slices, and the order of a hand-written gres.conf is anyone's guess.
        raise SwarmhookError(
            f"{CUDA_DEVICES} is {quoted(env[CUDA_DEVICES])}, which could mean a card or a MIG slice on this node",
            f"use AutoDetect=nvml in gres.conf, and {CONSTRAIN_DEVICES}",
        )

    whole_cards = [gpu for gpu in inventory.usable if not gpu.parent]
    in_slurms_order = sorted(inventory.usable, key=lambda gpu: [int(part) for part in gpu.index.split(":")])
    counts_own_devices = all(item == str(items.index(item)) for item in numbers)
    if counts_own_devices and len(whole_cards) == len(numbers):
        # Constrained: the cards that the job can open are the ones that it was given.
        cards = whole_cards
    else:
        cards = [_numbered(number, in_slurms_order) for number in numbers]
        if inventory.unreadable or any(card.parent for card in cards):
            raise SwarmhookError(f"{_doubt(env)}, and Slurm's order is not NVML's", CONSTRAIN_DEVICES)
        _check_against_slurm(env, numbers, len(in_slurms_order))
    by_number = {number: card.uuid for number, card in zip(numbers, cards, strict=True)}
    return [by_number.get(item, item) for item in items]


CONSTRAIN_DEVICES = "set ConstrainDevices=yes in cgroup.conf"

_SECONDS = 30
# As in gpu:2, gpu:t4:2 and gpu:t4:2(S:0-1).
_GPU_COUNT = re.compile(r"(?:^|,)gpu:(?:[^:,(]+:)*([0-9]{1,9})(?=[,(]|$)")


def short_host_name() -> str:
    """What Slurm calls a node unless it is told otherwise."""
    return os.uname().nodename.partition(".")[0]


def managed_gpus(env: Mapping[str, str]) -> int:
    """How many of this node's GPUs are in gres.conf."""
    shown = processes.run("scontrol", "show", "node", env.get("SLURMD_NODENAME") or short_host_name(), seconds=_SECONDS)
    if shown.returncode:
        reason = brief((shown.stderr or shown.stdout).strip(), 200)
        raise SwarmhookError(f"cannot ask Slurm which GPUs it manages ({reason})", CONSTRAIN_DEVICES)
    offered = ",".join(re.findall(r"\bGres=(\S+)", shown.stdout))
    return sum(map(int, _GPU_COUNT.findall(offered)))


def installed_version() -> tuple[int, ...] | None:
    found = re.search(r"[0-9]+\.[0-9]+\.[0-9]+", processes.run("slurmd", "-V", seconds=_SECONDS).stdout)
    return ids.version_of(found[0]) if found else None
