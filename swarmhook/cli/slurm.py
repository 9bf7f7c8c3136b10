import os
import shutil

import click

from swarmhook.nvidia import nvml
from swarmhook.runtime import programs
from swarmhook.runtime.errors import SwarmhookError, printable, quoted
from swarmhook.slurm.jobs import gres as describe_gres
from swarmhook.slurm.jobs import job_environment, short_host_name

from . import options, output


@click.group(short_help="Run containers on a Slurm job's own GPUs.")
def slurm() -> None:
    """Slurm with Docker or enroot."""


@slurm.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...]) -> None:
    """Run COMMAND with the UUIDs of this job's GPUs in its environment."""
    added = job_environment(os.environ, command, nvml.discover)
    path = shutil.which(command[0])
    if not path:
        raise SwarmhookError(f"there is no command {quoted(command[0])}", "check its spelling and PATH")
    programs.become(path, list(command[1:]), added)


@slurm.command()
@options.as_json
def gres(as_json: bool) -> None:
    """Print this node's gres.conf lines and its Gres= value for slurm.conf."""
    inventory = nvml.discover()
    for index, reason in inventory.unreadable.items():
        output.tell(f"GPU {index} is left out, because NVML answered {quoted(reason)}", "warning: ")
    result = describe_gres(inventory, short_host_name())
    if as_json:
        output.show_json(result)
    else:
        comment = f"# In slurm.conf, set GresTypes=gpu and add to this node's line: Gres={result.gres}"
        output.show(map(printable, [*result.gres_conf, comment]))
