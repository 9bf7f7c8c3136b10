"""The `swarmhook` command. Each module of this folder that defines a command of its own name adds it."""

import importlib
import io
import os
import pkgutil
import sys
import traceback
from typing import Any

import click

from swarmhook import __version__
from swarmhook.runtime import paths, tracebacks
from swarmhook.runtime.errors import SwarmhookError

from . import output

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
    def invoke(self, context: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(context)
        except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
            raise  # click knows how to end on these
        except Exception as error:
            if context.meta.get(_DEBUG):
                traceback.print_exception(error)
            output.tell(_describe(error), "error: ")
            sys.exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, (SwarmhookError, OSError)):
        return str(error)
    return str(tracebacks.report(paths.root_from_environment(), error))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="swarmhook")
def main() -> None:
    """NVIDIA GPUs for Docker Swarm."""


def _add_commands() -> None:
    for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
        if module.name == "main":
            continue
        command = getattr(importlib.import_module(f"{__package__}.{module.name}"), module.name, None)
        if isinstance(command, click.Command):
            main.add_command(command)
    _add_debug_flag(main)


_add_commands()
