import sys

import click

from swarmhook.formats import text
from swarmhook.runtime import limits
from swarmhook.runtime.errors import SwarmhookError, counted, printable
from swarmhook.stack.check import check as check_stack
from swarmhook.stack.convert import convert as convert_stack
from swarmhook.stack.model import StackFile
from swarmhook.swarm import state

from . import options, output


@click.group(short_help="Check or convert the GPU settings of a stack file.")
def stack() -> None:
    """Stack and Compose files."""


def _load(path: str) -> StackFile:
    return StackFile(text.read_argument(path, limits.STACK_FILE), path)


@stack.command()
@click.argument("file")
@options.as_json
def check(file: str, as_json: bool) -> None:
    """Report the GPU mistakes in FILE. Exits 1 on an error."""
    document, swarm = _load(file), None
    try:
        swarm = state.fetch_from_manager()
    except SwarmhookError as error:
        output.tell(f"kinds and capacity were not checked: {error.problem.message}", "note: ")
    problems = check_stack(document, swarm)
    errors = sum(problem.level == "error" for problem in problems)
    if as_json:
        output.show_json({"file": file, "cluster_checked": swarm is not None, "problems": problems})
    else:
        for problem in problems:
            service = f"{problem.service}: " if problem.service else ""
            click.echo(printable(f"{file}:{problem.line}: {problem.level}: {service}{problem.message}; {problem.fix}"))
        output.tell(f"{counted(errors, 'error')}, {counted(len(problems) - errors, 'warning')}")
    sys.exit(1 if errors else 0)


@stack.command()
@click.argument("file")
@click.option("--kind", metavar="KIND", help="The kind to reserve. Optional where the cluster has only one.")
def convert(file: str, kind: str | None) -> None:
    """Print FILE with Compose's GPU syntax turned into generic_resources."""
    if kind is not None:
        options.checked_kind(kind)
    converted = convert_stack(_load(file), lambda: kind or _only_kind())
    for note in dict.fromkeys(converted.notes):
        output.tell(note, "note: ")
    click.echo(converted.source.encode(), nl=False)


def _only_kind() -> str:
    try:
        kinds = state.fetch_from_manager().gpu_kinds
    except SwarmhookError as error:
        raise SwarmhookError(
            f"the cluster's kinds are not known: {error.problem.message}", "name one with --kind"
        ) from None
    if len(kinds) != 1:
        raise SwarmhookError(f"the cluster's GPU kinds are: {', '.join(kinds) or 'none'}", "name one with --kind")
    return kinds[0]
