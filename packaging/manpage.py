"""Prints swarmhook(1), made from the command line's own help."""

from collections.abc import Iterator

import click

from swarmhook import __version__
from swarmhook.base import paths
from swarmhook.cli.main import main

FILES = {
    paths.CONFIG: "Settings, shared with NVIDIA's toolkit.",
    paths.DAEMON_JSON: "Advertised GPUs, labels and the default runtime.",
    paths.RUNTIME_FRONT: "The script that Docker calls in place of runc.",
    paths.EVENTS: "Reassignments, refusals, cordons and failures.",
    paths.TRACEBACKS: "The details of unexpected errors, for root alone.",
    paths.CORDONS: "The GPUs that a person took out of service.",
    paths.HEALTH: "The GPUs that the monitor took out of service.",
    paths.BACKUPS: "What --undo restores.",
    "/usr/share/doc/swarmhook": "The manual.",
}


def roff(text: str) -> str:
    return "\\&" + " ".join(text.split()).replace("\\", "\\e").replace("-", "\\-")


def commands(group: click.Group, parent: click.Context) -> Iterator[str]:
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        context = click.Context(command, parent, name)
        if isinstance(command, click.Group):
            yield from commands(command, context)
            continue
        yield ".SS " + roff(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
        yield roff(command.help or "")
        for flag, meaning in filter(None, (parameter.get_help_record(context) for parameter in command.params)):
            yield from (".TP", ".B " + roff(flag), roff(meaning))


def page() -> Iterator[str]:
    yield f'.TH SWARMHOOK 1 "" "swarmhook {__version__}"'
    yield from (".SH NAME", "swarmhook \\- NVIDIA GPUs for Docker Swarm", ".SH COMMANDS")
    yield from commands(main, click.Context(main, info_name="swarmhook"))
    yield from (".SH EXIT STATUS", "0 is success, 1 a failure or a finding, and 2 a usage error.", ".SH FILES")
    for path, meaning in FILES.items():
        yield from (".TP", ".I " + roff(path), roff(meaning))


if __name__ == "__main__":
    print("\n".join(page()))
