"""The environment in which a container command keeps to its job's own GPUs."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from swarmhook.base import ids, limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import brief, counted
from swarmhook.formats import text
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime.toolkit import VISIBLE_DEVICES

from . import job_gpus
from .job_gpus import CONSTRAIN_DEVICES, CUDA_DEVICES

# These are found behind env, time or `sh -c` too.
_LAUNCHER = re.compile(r"(?:^|[\s/;&|(])(srun|mpirun|mpiexec)(?:\s|$)")
_ENGINE = re.compile(r"(?:^|[\s/;&|(])(docker|podman)(-compose)?\s")
_CHOOSES_BY_CUDA = re.compile(
    rf"(device_ids\W{{1,40}}|device=[\"']?|nvidia\.com/gpu=|{VISIBLE_DEVICES}\W{{1,4}})\$\{{?{CUDA_DEVICES}"
)
_COMPOSE_FILES = [
    f"{stem}{override}.{suffix}"
    for stem in ("compose", "docker-compose")
    for override in ("", ".override")
    for suffix in ("yaml", "yml")
]


@dataclass
class Launch:
    variables: dict[str, str]
    warnings: list[Problem]


def prepare(
    env: Mapping[str, str], command: Sequence[str], discover: Callable[[], Inventory], from_zero: bool
) -> Launch:
    job = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
    if not job:
        raise SwarmhookError("this is not a Slurm job (SLURM_JOB_ID is not set)", "run it under sbatch or srun")
    _refuse_to_leave_the_node(env, command)

    uuids = job_gpus.uuids(env, discover)
    project = env.get("COMPOSE_PROJECT_NAME") or "slurm-" + re.sub(r"[^a-z0-9_-]", "-", job.lower())
    variables = {CUDA_DEVICES: ",".join(uuids), VISIBLE_DEVICES: ",".join(uuids), "COMPOSE_PROJECT_NAME": project}
    if not from_zero:
        return Launch(variables, [])

    _refuse_to_choose_by_number(env, command)
    variables[CUDA_DEVICES] = ",".join(map(str, range(len(uuids))))
    return Launch(variables, _other_gpus_in_sight(command, uuids, discover))


def _refuse_to_leave_the_node(env: Mapping[str, str], command: Sequence[str]) -> None:
    nodes = ids.whole_number(env.get("SLURM_JOB_NUM_NODES") or env.get("SLURM_NNODES", "")) or 1
    launcher = _LAUNCHER.search(" ".join(command))
    if nodes > 1 and launcher:
        raise SwarmhookError(
            f"this job spans {nodes} nodes, and {launcher[1]} would carry this node's GPU UUIDs to the others",
            f"put swarmhook inside, as in '{launcher[1]} swarmhook slurm run -- COMMAND'; pyxis needs no wrapper",
        )


def _refuse_to_choose_by_number(env: Mapping[str, str], command: Sequence[str]) -> None:
    """Docker runs outside the job, and would read 0 as the node's first GPU."""
    texts = {"the command": " ".join(command)}
    for path in _compose_files(env, command):
        texts[path] = re.sub(r"(?m)^[ \t]*#.*", "", text.read(path, limits.STACK_FILE))
    for place, content in texts.items():
        if _CHOOSES_BY_CUDA.search(content):
            raise SwarmhookError(
                f"{brief(place)} chooses its GPUs by {CUDA_DEVICES}, so with --from-zero every job would get GPU 0",
                f"choose them by {VISIBLE_DEVICES} there, which holds this job's UUIDs",
            )


def _compose_files(env: Mapping[str, str], command: Sequence[str]) -> list[str]:
    words = re.split(r"[\s=]+", " ".join(command))
    if not any(word.endswith("compose") for word in words):
        return []
    named = [word for flag, word in pairwise(words) if flag in ("-f", "--file")]
    from_variable = [path for path in env.get("COMPOSE_FILE", "").split(os.pathsep) if path]
    return [path for path in named or from_variable or _COMPOSE_FILES if os.path.isfile(path)]


def _other_gpus_in_sight(command: Sequence[str], uuids: list[str], discover: Callable[[], Inventory]) -> list[Problem]:
    """Numbers from 0 are right only for a program that sees no other GPU, as in a container of Docker's."""
    if _ENGINE.search(" ".join(command)):
        return []
    others = len(discover().usable) - len(uuids)
    if others <= 0:
        return []
    message = (
        f"this job can open {counted(others, 'GPU')} beside its own, "
        "so numbers from 0 may mean those, except in a Docker or Podman container"
    )
    return [Problem(message, f"{CONSTRAIN_DEVICES}, or leave out --from-zero")]
