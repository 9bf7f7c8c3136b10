import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client
from swarmhook.jobs import output_requests, storage, terminal
from swarmhook.jobs.streaming import Output

from . import job_names, job_run, job_show, job_watch, output

if TYPE_CHECKING:
    import docker


@click.group(short_help="Run jobs that take turns on the GPUs.")
def job() -> None:
    """Jobs wait in a queue until there are cards for them. Needs a manager."""


job.add_command(job_run.run)
job.add_command(job_show.ls)
job.add_command(job_show.show)


@job.command(short_help="Print a job's output.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option("-n", "--tail", metavar="N", type=click.IntRange(0), help="Only the last N lines of the last run.")
@job_names.one
def logs(name: str, follow: bool, tail: int | None) -> None:
    """Print the output of each run of JOB. With several nodes, each line begins with its rank."""
    copier = Output(output.tell, last_lines=tail)
    if follow:
        job_watch.until_it_ends(name, copier)
    else:
        with client.connect_to_manager() as api:
            copier.copy(api, storage.find(api, name), follow=False)
        for problem in copier.problems:
            output.tell(str(problem), "error: ")
    sys.exit(1 if copier.problems else 0)


@job.command("exec", short_help="Run a command in a job.", context_settings={"allow_interspersed_args": False})
@click.option("-i", "--interactive", is_flag=True, help="Pass this input on.")
@click.option("-t", "--tty", is_flag=True, help="Give it a terminal.")
@click.option("--rank", metavar="N", type=click.IntRange(0), default=0, help="On this node of a job with several.")
@job_names.one
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def execute(interactive: bool, tty: bool, rank: int, name: str, command: tuple[str, ...]) -> None:
    """Run COMMAND in JOB's container by 'docker exec', through ssh if that is on another machine."""
    with client.connect_to_manager() as api:
        target = terminal.target_of(api, storage.find(api, name), rank)
    flags = [flag for flag, is_given in (("-i", interactive), ("-t", tty)) if is_given]
    arguments = ["exec", *flags, target.container, *command]
    status = target.docker(*arguments)
    # Docker's own failure and the command's can have the same status.
    if status in (1, 125) and not target.answers():
        raise target.unreachable(*arguments).error()
    sys.exit(status)


@job.command(short_help="Wait until jobs have ended.")
@job_names.owner
@job_names.several
def wait(patterns: tuple[str, ...], owner: str | None) -> None:
    """Wait for each JOB and print its exit status. Exits with the first status that is not 0."""
    with client.connect_to_manager() as api:
        names = job_names.expand(api, patterns, owner)
        for name in names:
            storage.find(api, name)
    statuses = []
    for name in names:
        statuses.append(job_watch.until_it_ends(name).status)
        output.show([str(statuses[-1])])
    sys.exit(next(filter(None, statuses), 0))


@job.command(short_help="Stop jobs, or take them out of the queue.")
@job_names.owner
@job_names.several
def cancel(patterns: tuple[str, ...], owner: str | None) -> None:
    """Cancel each JOB. One that runs is signalled, and killed after its grace period. Its log stays."""

    def act(api: "docker.APIClient", name: str) -> None:
        if not storage.cancel(api, name):
            output.tell(f"{name} had already ended")

    with client.connect_to_manager() as api:
        names = job_names.expand(api, patterns, owner)
        # The youngest go first, or each would start on the cards that the one before has left.
        is_a_sweep = any(map(job_names.is_pattern, patterns))
        sys.exit(_for_each(api, names[::-1] if is_a_sweep else names, act))


@job.command(short_help="Remove jobs that have ended.")
@job_names.owner
@job_names.several
def rm(patterns: tuple[str, ...], owner: str | None) -> None:
    """Remove each JOB, with its status and its log."""
    removed = []

    def act(api: "docker.APIClient", name: str) -> None:
        found = storage.find(api, name)
        storage.remove(api, found)
        removed.append(found)

    with client.connect_to_manager() as api:
        status = _for_each(api, job_names.expand(api, patterns, owner), act)
        for problem in output_requests.remove_output(api, removed):
            output.tell(str(problem), "warning: ")
    sys.exit(status)


def _for_each(api: "docker.APIClient", names: list[str], act: Callable[["docker.APIClient", str], None]) -> int:
    """Returns the exit status."""
    status = 0
    for name in names:
        try:
            act(api, name)
            output.show([name])
        except SwarmhookError as error:
            output.tell(str(error), "error: ")
            status = 1
    return status
