"""Options that several commands share."""

import os

import click

from swarmhook.node.choices import KIND_NAME
from swarmhook.runtime.errors import quoted
from swarmhook.runtime.paths import ROOT_VARIABLE

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

root = click.option(
    "--root",
    envvar=ROOT_VARIABLE,
    default="/",
    metavar="DIR",
    type=click.Path(file_okay=False),
    callback=lambda _context, _parameter, value: os.path.abspath(value).rstrip("/"),
    help="Use the files under DIR in place of this node's.",
)


def checked_kind(name: str) -> str:
    if not KIND_NAME.fullmatch(name):
        message = f"{quoted(name)} is not a kind: use up to 63 letters, digits, dots, dashes and underscores"
        raise click.BadParameter(message, param_hint="--kind")
    return name
