"""The `swarmhook` command. Each command is in the module of its own name, which is loaded when it is wanted."""

import importlib
import io
import sys
from typing import Any

import click

from swarmhook import __version__

COMMANDS = (
    "configure",
    "cordon",
    "doctor",
    "explain",
    "job",
    "metrics",
    "monitor",
    "resolve",
    "slurm",
    "stack",
    "status",
    "sync",
    "uncordon",
    "usage",
)
_DEBUG = "swarmhook.debug"


def _note_debug(context: click.Context, _parameter: click.Parameter, given: bool) -> None:
    if given:
        context.meta[_DEBUG] = True


def _add_debug_flag(command: click.Command) -> None:
    """To this command and all below it, so that the flag works wherever it is typed."""
    flag = click.Option(
        ["--debug"], is_flag=True, expose_value=False, callback=_note_debug, help="Show the traceback of an error."
    )
    command.params.append(flag)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _add_debug_flag(subcommand)


class _Commands(click.Group):
    def list_commands(self, _context: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, _context: click.Context, name: str) -> click.Command | None:
        if name in COMMANDS and name not in self.commands:
            self.add_command(getattr(importlib.import_module(f"{__package__}.{name}"), name))
            _add_debug_flag(self.commands[name])
        return self.commands.get(name)

    def invoke(self, context: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(context)
        except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
            raise  # click knows how to end on these
        except Exception as error:
            _tell_of(error, with_traceback=bool(context.meta.get(_DEBUG)))
            sys.exit(1)


def _tell_of(error: Exception, *, with_traceback: bool) -> None:
    import traceback

    from swarmhook.base import paths, tracebacks
    from swarmhook.base.errors import SwarmhookError

    from . import output

    if with_traceback:
        traceback.print_exception(error)
    is_expected = isinstance(error, (SwarmhookError, OSError))
    output.tell(str(error if is_expected else tracebacks.report(paths.root_from_environment(), error)), "error: ")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="swarmhook")
def main() -> None:
    """NVIDIA GPUs for Docker Swarm."""


_add_debug_flag(main)
