import os
import shutil

import click

from swarmhook.base import programs
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import printable, quoted
from swarmhook.nvidia import nvml
from swarmhook.slurm import job_gpus
from swarmhook.slurm.gres import describe
from swarmhook.slurm.run import prepare

from . import common_options, output


@click.group(short_help="Run containers on a Slurm job's own GPUs.")
def slurm() -> None:
    """Slurm with Docker or enroot."""


@slurm.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--from-zero",
    is_flag=True,
    help="Put numbers from 0 in CUDA_VISIBLE_DEVICES, for programs such as vLLM that take no UUID there. "
    "Containers must then choose their GPUs by NVIDIA_VISIBLE_DEVICES.",
)
@click.argument("command", nargs=-1, required=True)
def run(from_zero: bool, command: tuple[str, ...]) -> None:
    """Run COMMAND with the UUIDs of this job's GPUs in its environment."""
    launch = prepare(os.environ, command, nvml.discover, from_zero)
    path = shutil.which(command[0])
    if not path:
        raise SwarmhookError(f"there is no command {quoted(command[0])}", "check its spelling and PATH")
    for warning in launch.warnings:
        output.tell(str(warning), "warning: ")
    programs.become(path, list(command[1:]), launch.variables)


@slurm.command()
@common_options.as_json
def gres(as_json: bool) -> None:
    """Print this node's gres.conf lines and its Gres= value for slurm.conf."""
    inventory = nvml.discover()
    for index, reason in inventory.unreadable.items():
        output.tell(f"GPU {index} is left out, because the driver answered {quoted(reason)}", "warning: ")
    node = job_gpus.short_host_name()
    described = describe(inventory, node, job_gpus.installed_version)
    for warning in described.warnings:
        output.tell(str(warning), "warning: ")
    if as_json:
        output.show_json({"node": node, "gres_conf": described.lines, "gres": described.value})
    else:
        comment = f"# In slurm.conf, set GresTypes=gpu and add to this node's line: Gres={described.value}"
        output.show(map(printable, [*described.lines, comment]))
