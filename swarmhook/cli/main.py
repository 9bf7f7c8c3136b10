import io
import sys
from typing import Any

import click

from swarmhook import __version__
from swarmhook.runtime.errors import SwarmhookError

from . import configure, doctor, explain, output, resolve, slurm, stack, status


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly on this
        except (SwarmhookError, OSError) as error:
            output.tell(str(error), "error: ")
            sys.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="swarmhook")
def main() -> None:
    """NVIDIA GPUs for Docker Swarm."""


for command in (
    configure.configure,
    resolve.resolve,
    doctor.doctor,
    status.status,
    explain.explain,
    stack.stack,
    slurm.slurm,
):
    main.add_command(command)
