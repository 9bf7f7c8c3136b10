"""The names and patterns by which a command is given its jobs."""

import getpass
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import click

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.engine import client
from swarmhook.jobs import storage

if TYPE_CHECKING:
    import docker


def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    with suppress(SwarmhookError), client.connect() as api:
        return [job.name for job in storage.every_job(api) if job.name.startswith(typed)]
    return []


one = click.argument("name", metavar="JOB", shell_complete=complete)
several = click.argument("patterns", metavar="JOB|PATTERN...", nargs=-1, required=True, shell_complete=complete)
owner = click.option("--owner", metavar="NAME", help="Have a pattern match this owner's jobs, and not your own.")


def is_pattern(text: str) -> bool:
    return any(char in text for char in "*?[")


def expand(api: "docker.APIClient", patterns: tuple[str, ...], owner: str | None) -> list[str]:
    """A name stands for itself. A pattern matches only one owner's jobs, so that it cannot catch a stranger's."""
    owner = owner or getpass.getuser()
    jobs = storage.every_job(api) if any(map(is_pattern, patterns)) else []
    names = []
    for pattern in patterns:
        matching = [job for job in jobs if fnmatchcase(job.name, pattern)]
        own = [job.name for job in sorted(matching, key=lambda job: job.submitted) if job.record.owner == owner]
        if is_pattern(pattern) and not own:
            fix = "add --owner NAME for someone else's" if matching else "'swarmhook job ls --all' lists them"
            raise storage.NoSuchJob(f"no job of {quoted(owner)} matches {quoted(pattern)}", fix)
        names += own if is_pattern(pattern) else [pattern]
    return list(dict.fromkeys(names))
