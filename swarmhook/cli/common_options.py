"""Options that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.paths import ROOT_VARIABLE
from swarmhook.base.words import quoted

F = TypeVar("F", bound=Callable[..., Any])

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


def parsed(flag: str, metavar: str, parse: Callable[[str], object], meaning: str, short: str = "") -> Callable[[F], F]:
    """An option whose value is None, or what `parse` makes of it."""

    def convert(_context: click.Context, _parameter: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except SwarmhookError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(*filter(None, [short, flag]), metavar=metavar, callback=convert, help=meaning)


def checked_kind(name: str) -> str:
    from swarmhook.node.choices import KIND_NAME  # few commands need it

    if not KIND_NAME.fullmatch(name):
        message = f"{quoted(name)} is not a kind: use up to 63 letters, digits, dots, dashes and underscores"
        raise click.BadParameter(message, param_hint="--kind")
    return name
