"""Slurm: which GPUs a job really has, and this node's gres.conf."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import PREFIX, model_kinds
from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError, counted, quoted

_CUDA = "CUDA_VISIBLE_DEVICES"
_CONSTRAIN = "set ConstrainDevices=yes in cgroup.conf"
_SCONTROL_SECONDS = 30


def job_environment(
    env: Mapping[str, str], command: Sequence[str], discover: Callable[[], Inventory]
) -> dict[str, str]:
    """The variables that hold a container command to this job's own GPUs."""
    job = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
    if not job:
        raise SwarmhookError("this is not a Slurm job (SLURM_JOB_ID is not set)", "run it under sbatch or srun")
    nodes = ids.whole_number(env.get("SLURM_JOB_NUM_NODES") or env.get("SLURM_NNODES", "")) or 1
    if nodes > 1 and (launcher := _launcher_in(command)):
        raise SwarmhookError(
            f"this job spans {nodes} nodes, and {launcher} would carry this node's GPU UUIDs to the others",
            f"put swarmhook inside, as in '{launcher} swarmhook slurm run -- COMMAND'; pyxis needs no wrapper",
        )
    uuids = ",".join(_job_gpus(env, discover))
    project = env.get("COMPOSE_PROJECT_NAME") or "slurm-" + re.sub(r"[^a-z0-9_-]", "-", job.lower())
    return {_CUDA: uuids, "NVIDIA_VISIBLE_DEVICES": uuids, "COMPOSE_PROJECT_NAME": project}


def short_host_name() -> str:
    """What Slurm calls a node unless it is told otherwise."""
    return os.uname().nodename.partition(".")[0]


def _launcher_in(command: Sequence[str]) -> str:
    """Also behind env, time or `sh -c`."""
    found = re.search(r"(?:^|[\s/;&|(])(srun|mpirun|mpiexec)(?:\s|$)", " ".join(command))
    return found[1] if found else ""


def _job_gpus(env: Mapping[str, str], discover: Callable[[], Inventory]) -> list[str]:
    items = list(dict.fromkeys(ids.split_list(env.get(_CUDA, ""))))
    if items in ([], ["NoDevFiles"], ["-1"]):
        raise SwarmhookError(
            f"this job has no GPU here ({_CUDA} is {quoted(env[_CUDA]) if _CUDA in env else 'not set'})",
            "ask for one with --gpus=1, and under salloc start this with srun",
        )
    granted = ids.split_list(env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", ""))
    if granted and len(items) > len(granted):
        problem = f"{_CUDA} is {quoted(env[_CUDA])}, but Slurm granted {counted(len(granted), 'GPU')}"
        raise SwarmhookError(problem, f"leave {_CUDA} as Slurm sets it")
    if all(map(ids.looks_like_gpu, items)):
        return items

    # In a constrained job NVML shows the job's GPUs alone, numbered as CUDA_VISIBLE_DEVICES numbers them.
    inventory = discover()
    visible = inventory.gpus
    if any(gpu.mig_mode for gpu in visible):
        raise SwarmhookError(f"{_CUDA} holds numbers, which are ambiguous with MIG", "use AutoDetect=nvml in gres.conf")
    chosen = []
    for item in items:
        index = ids.whole_number(item)
        if index is None or index >= len(visible):
            problem = f"{_CUDA} holds {quoted(item)}, but this job can open {counted(len(visible), 'GPU')}, from 0"
            raise SwarmhookError(problem, f"leave {_CUDA} as Slurm sets it, and check 'swarmhook slurm gres'")
        chosen.append(visible[index].uuid)
    if len(chosen) < len(visible):
        _check_numbering(env, items, granted, inventory)
    return chosen


def _check_numbering(env: Mapping[str, str], items: list[str], granted: list[str], inventory: Inventory) -> None:
    """Where a job can open other GPUs too, Slurm's numbers must be NVML's."""
    minors = [gpu.minor or 0 for gpu in inventory.gpus]
    doubt = f"{_CUDA}={env[_CUDA]} is ambiguous: the job can open other GPUs"
    if minors != sorted(minors) or inventory.unreadable:
        raise SwarmhookError(f"{doubt}, and NVML's order is not that of /dev", _CONSTRAIN)
    if len(minors) <= len(granted):
        return  # they are all the job's own
    # Slurm neither hides nor numbers a card that is not in gres.conf.
    if (managed := _managed_gpus(env)) != len(minors):
        fix = "list all of the node's GPUs in gres.conf, as 'swarmhook slurm gres' does"
        raise SwarmhookError(f"{doubt}, and Slurm manages {managed} of the {len(minors)}", fix)
    if granted and not set(items) <= set(granted):
        raise SwarmhookError(f"{doubt}, and was granted {','.join(granted)}", f"leave {_CUDA} as Slurm sets it")


def _managed_gpus(env: Mapping[str, str]) -> int:
    command = ["scontrol", "show", "node", env.get("SLURMD_NODENAME") or short_host_name()]
    try:
        shown = subprocess.check_output(command, text=True, errors="replace", timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise SwarmhookError(f"cannot ask Slurm which GPUs it manages ({error})", _CONSTRAIN) from None
    offered = "".join(re.findall(r"\bGres=(\S+)", shown))
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*([0-9]{1,9})(?=[,(]|$)", offered)))


@dataclass
class Gres:
    node: str
    gres_conf: list[str]
    gres: str


def gres(inventory: Inventory, node: str) -> Gres:
    gpus = sorted(inventory.usable, key=lambda gpu: gpu.minor or 0)
    if not gpus:
        raise SwarmhookError("the driver reports no usable GPU", "check 'nvidia-smi -L', outside any job")
    types = {uuid: kind.removeprefix(PREFIX) for uuid, kind in model_kinds(gpus).items()}
    if any(gpu.parent for gpu in gpus):
        # A hand-written MIG line has no UUID, so jobs would be told ambiguous numbers.
        types = {gpu.uuid: _detectable_type(gpu, types[gpu.uuid]) for gpu in gpus}
        lines = [f"NodeName={node} AutoDetect=nvml"]
    else:
        for gpu in (gpu for gpu in gpus if gpu.minor is None):
            raise SwarmhookError(f"GPU {gpu.index} ({gpu.name}) has no /dev/nvidia file", "write its line by hand")
        # Slurm numbers GPUs in the order of these lines, so they follow the minor numbers.
        runs = groupby(enumerate(gpus), lambda pair: (types[pair[1].uuid], (pair[1].minor or 0) - pair[0]))
        lines = [f"NodeName={node} Name=gpu Type={key[0]} File={_files([gpu for _, gpu in run])}" for key, run in runs]
    counts = Counter(types[gpu.uuid] for gpu in gpus)
    return Gres(node, lines, ",".join(f"gpu:{name}:{count}" for name, count in counts.items()))


def _files(gpus: list[Gpu]) -> str:
    return f"/dev/nvidia[{gpus[0].minor}-{gpus[-1].minor}]" if len(gpus) > 1 else f"/dev/nvidia{gpus[0].minor}"


def _detectable_type(gpu: Gpu, usual: str) -> str:
    """With autodetection, a type must be part of the name that Slurm detects."""
    detected = gpu.name.lower().replace(" ", "_")
    if gpu.parent:
        return detected.rpartition("_mig_")[2]
    return usual if usual in detected else detected
