import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from swarmhook.base import events
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import duration, listed
from swarmhook.engine import client
from swarmhook.formats.times import DAY
from swarmhook.jobs import exchange, store, view
from swarmhook.jobs.job import Job
from swarmhook.jobs.output import Output
from swarmhook.jobs.record import KEPT_SECONDS

from . import job_run, job_watch, options, output

if TYPE_CHECKING:
    import docker

_names = click.argument("names", metavar="JOB...", nargs=-1, required=True)


@click.group(short_help="Run jobs that take turns on the GPUs.")
def job() -> None:
    """Jobs wait in a queue until there are cards for them. Needs a manager."""


job.add_command(job_run.run)


@job.command(short_help="List the jobs, and say why each waits.")
@options.as_json
def ls(as_json: bool) -> None:
    """List the jobs that run, then those that wait in their order, and then those that have ended."""
    with client.connect_to_manager() as api:
        seen = view.of_the_queue(api)
        archived, unreadable = store.archived(api, seen.jobs)
    reasons = seen.reasons
    places = {name: place for place, name in enumerate(reasons, 1)}
    jobs = sorted([*seen.jobs, *archived], key=lambda each: (each.ended, places.get(each.name, 0)))
    names = {node.id: node.name for node in seen.swarm.nodes}
    rows = [
        _json(each, places.get(each.name), reasons.get(each.name) or seen.doubt_about(each), names) for each in jobs
    ]
    if as_json:
        output.show_json({"jobs": rows})
    elif jobs:
        titles = ("PLACE", "JOB", "OWNER", "PRIORITY", "AGE", "STATE", "CARDS", "")
        output.show(output.table([titles, *map(_row, jobs, rows)]))
        if jobs[-1].record.end:
            output.tell(f"A job's status and log stay for {KEPT_SECONDS // DAY} days after its end, or until 'job rm'.")
    else:
        output.show(["There is no job."])
    for problem in filter(None, [*seen.problems, *unreadable, seen.standstill]):
        output.tell(str(problem), "warning: ")


def _json(job: Job, place: int | None, reason: str, node_names: dict[str, str]) -> Json:
    record = job.record
    run = record.last_run if record.state != "waiting" else None
    where = run.place if run else None
    return {
        "name": job.name,
        "owner": record.owner,
        "priority": record.priority,
        "state": record.state,
        "place": place,
        "reason": reason,
        "note": record.note,
        "wants": str(record.need),
        "kind": where.kind if where else None,
        "units": where.units if where else None,
        "nodes": [node_names.get(node, node) for node in where.nodes] if where else [],
        "submitted": events.timestamp(job.submitted),
        "started": events.timestamp(run.started) if run and run.started else None,
        "kept_until": events.timestamp(job.ended + KEPT_SECONDS) if record.end else None,
        "requeued": record.losses,
        "exit_status": record.end.status if record.end else None,
    }


def _row(job: Job, fields: Json) -> list[object]:
    record = job.record
    cards = f"{fields['units']} {fields['kind']}" if fields["kind"] else fields["wants"]
    details = [fields["reason"], record.note]
    if run := record.active_run:
        how_long = f", for {duration(time.time() - run.started)}" if run.started else ""
        details = [f"on {listed(fields['nodes'])}{how_long}", fields["reason"]]
    age = duration(max(time.time() - job.submitted, 0))
    said = "; ".join(filter(None, details))
    return [fields["place"] or "", job.name, record.owner, record.priority, age, record.state, cards, said]


@job.command(short_help="Print a job's output.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option("-n", "--tail", metavar="N", type=click.IntRange(0), help="Only the last N lines of the last run.")
@click.argument("name", metavar="JOB")
def logs(name: str, follow: bool, tail: int | None) -> None:
    """Print the output of each run of JOB. With several nodes, each line begins with its rank."""
    copier = Output(output.tell, last_lines=tail)
    if follow:
        job_watch.until_it_ends(name, copier)
    else:
        with client.connect_to_manager() as api:
            copier.copy(api, store.find(api, name), follow=False)
        for problem in copier.problems:
            output.tell(str(problem), "error: ")
    sys.exit(1 if copier.problems else 0)


@job.command(short_help="Wait until jobs have ended.")
@_names
def wait(names: tuple[str, ...]) -> None:
    """Wait for each JOB and print its exit status. Exits with the first status that is not 0."""
    with client.connect_to_manager() as api:
        for name in names:
            store.find(api, name)
    statuses = []
    for name in names:
        statuses.append(job_watch.until_it_ends(name).status)
        output.show([str(statuses[-1])])
    sys.exit(next(filter(None, statuses), 0))


@job.command(short_help="Stop jobs, or take them out of the queue.")
@_names
def cancel(names: tuple[str, ...]) -> None:
    """Cancel each JOB. One that runs is signalled, and killed after its grace period. Its log stays."""

    def act(api: "docker.APIClient", name: str) -> None:
        if not store.cancel(api, name):
            output.tell(f"{name} had already ended")

    sys.exit(_for_each(names, act))


@job.command(short_help="Remove jobs that have ended.")
@_names
def rm(names: tuple[str, ...]) -> None:
    """Remove each JOB, with its status and its log."""
    removed = []

    def act(api: "docker.APIClient", name: str) -> None:
        found = store.find(api, name)
        store.remove(api, found)
        removed.append(found)

    status = _for_each(names, act)
    with client.connect_to_manager() as api:
        for problem in exchange.remove_output(api, removed):
            output.tell(str(problem), "warning: ")
    sys.exit(status)


def _for_each(names: tuple[str, ...], act: Callable[["docker.APIClient", str], None]) -> int:
    """Returns the exit status."""
    has_failed = False
    with client.connect_to_manager() as api:
        for name in names:
            try:
                act(api, name)
                output.show([name])
            except SwarmhookError as error:
                output.tell(str(error), "error: ")
                has_failed = True
    return 1 if has_failed else 0
