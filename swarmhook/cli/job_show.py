"""`job ls` and `job show`. The fields of their JSON are public."""

import getpass
import shlex
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import get_args

import click

from swarmhook.base import events
from swarmhook.base.shapes import Json
from swarmhook.base.words import counted, duration, listed
from swarmhook.engine import client
from swarmhook.formats.times import DAY, local_time
from swarmhook.jobs import storage, view
from swarmhook.jobs.job import Job
from swarmhook.jobs.record import KEPT_SECONDS, Run, State
from swarmhook.jobs.view import Occupant, View

from . import common_options, job_names, output
from .output import Row

_ENDED_SHOWN = 10
_WIDEST_OWNER, _WIDEST_CARDS = 10, 18
_MOST_OCCUPANTS = 12


@click.command(short_help="List the jobs, and say why each waits.")
@click.option("-a", "--all", "lists_all", is_flag=True, help=f"Every ended job, and not only the last {_ENDED_SHOWN}.")
@click.option("--owner", metavar="NAME", help="Only this owner's.")
@click.option("--state", type=click.Choice(get_args(State), case_sensitive=False), help="Only those in this state.")
@click.option("-q", "--quiet", is_flag=True, help="Print only their names.")
@common_options.as_json
@click.argument("pattern", required=False, shell_complete=job_names.complete)
def ls(lists_all: bool, owner: str | None, state: str | None, quiet: bool, as_json: bool, pattern: str | None) -> None:
    """List the jobs that run, then those that wait in their order, and then the last that have ended.

    With --json, --state or a PATTERN such as 'lr-*', every job that matches is listed. A pattern matches your own.
    """
    if pattern and job_names.is_pattern(pattern):
        owner = owner or getpass.getuser()
    with client.connect_to_manager() as api:
        seen = view.of_the_queue(api)
        archived, unreadable = storage.archived(api, seen.jobs)
    jobs = [
        job
        for job in sorted([*seen.jobs, *archived], key=lambda job: (job.ended, seen.places.get(job.name, 0)))
        if fnmatchcase(job.name, pattern or "*")
        and owner in (None, job.record.owner)
        and state in (None, job.record.state)
    ]
    ended = [job.name for job in jobs if job.record.end]
    hidden = set() if lists_all or as_json or state or pattern else set(ended[:-_ENDED_SHOWN])
    jobs = [job for job in jobs if job.name not in hidden]
    if as_json:
        output.show_json({"jobs": [_fields(job, seen) for job in jobs]})
    elif quiet:
        click.echo("".join(f"{job.name}\n" for job in jobs), nl=False)
    else:
        output.show(_table(jobs, seen) if jobs else ["There is no job."])
        if hidden:
            output.tell(f"--all adds {counted(len(hidden), 'job')} that ended in the last {KEPT_SECONDS // DAY} days.")
    for problem in filter(None, [*seen.problems, *unreadable, seen.standstill]):
        output.tell(str(problem), "warning: ")


def _time(moment: float | None) -> str | None:
    return events.timestamp(moment) if moment else None


def _nodes_of(run: Run, seen: View) -> list[str]:
    return [seen.cluster.nodes[node].name if node in seen.cluster.nodes else node for node in run.place.nodes]


def _fields(job: Job, seen: View) -> Json:
    record = job.record
    run = record.last_run if record.state != "waiting" else None
    return {
        "name": job.name,
        "owner": record.owner,
        "priority": record.priority,
        "state": record.state,
        "place": seen.places.get(job.name),
        "reason": seen.reasons.get(job.name) or seen.doubt_about(job),
        "note": record.note,
        "wants": str(record.need),
        "kind": run.place.kind if run else None,
        "units": run.place.units if run else None,
        "nodes": _nodes_of(run, seen) if run else [],
        "submitted": events.timestamp(job.submitted),
        "started": _time(run.started if run else None),
        "kept_until": _time(job.ended and job.ended + KEPT_SECONDS),
        "requeued": record.losses,
        "exit_status": record.end.status if record.end else None,
    }


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _table(jobs: list[Job], seen: View) -> list[str]:
    """A sweep's jobs all wait for the same reason, which is said once."""
    rows = [Row(["JOB", "OWNER", "STATE", "AGE", "CARDS"], [""])]
    last_reason = ""
    for job in jobs:
        fields = _fields(job, seen)
        state = f"waiting {fields['place']}" if fields["place"] else fields["state"]
        cards = f"{fields['units']} {fields['kind']}" if fields["kind"] else fields["wants"]
        details = [f"{fields['priority']} priority"] if fields["priority"] != "normal" else []
        if run := job.record.active_run:
            how_long = f", for {duration(max(time.time() - run.started, 0))}" if run.started else ""
            details.append(f"on {listed(fields['nodes'])}{how_long}")
        details += [fields["reason"] if fields["reason"] != last_reason else "", fields["note"]]
        last_reason = fields["reason"]
        age = duration(max(time.time() - job.submitted, 0))
        cells = [job.name, _cut(fields["owner"], _WIDEST_OWNER), state, age, _cut(cards, _WIDEST_CARDS)]
        rows.append(Row(cells, list(filter(None, ["; ".join(filter(None, details))]))))
    others = sum(max(len(row.cells[column]) for row in rows) + 2 for column in range(1, len(rows[0].cells)))
    for row in rows:
        row.cells[0] = _cut(row.cells[0], max(output.width() - others, 12))
    return output.table_with_notes(rows)


@click.command(short_help="Show all that is known of a job.")
@common_options.as_json
@job_names.one
def show(name: str, as_json: bool) -> None:
    """Show JOB's command, cards, ports, times and runs. For one that waits, show who has the cards."""
    with client.connect_to_manager() as api:
        job = storage.find(api, name)
        seen = view.of_the_queue(api)
    occupants = seen.occupants(job.record.need) if job.record.state == "waiting" else []
    if as_json:
        output.show_json(_all_fields(job, seen, occupants))
    else:
        output.show(output.table((title, text) for title, text in _rows(job, seen, occupants) if text))


def _gpus_of(job: Job, seen: View) -> list[str]:
    """While it runs."""
    tasks = {task.id for task in job.tasks}
    return [
        f"{card.name} on {report.node}"
        for report in seen.cluster.reports.values()
        for card in report.cards
        if any(holder.task in tasks for holder in card.holders)
    ]


def _all_fields(job: Job, seen: View, occupants: list[Occupant]) -> Json:
    runs = [
        {
            "number": run.number,
            "nodes": _nodes_of(run, seen),
            "started": _time(run.started),
            "ended": _time(run.end.time if run.end else None),
            "note": run.end.note if run.end else "",
        }
        for run in job.record.runs
    ]
    holders = [
        {
            "name": each.name,
            "owner": each.owner,
            "node": each.node,
            "since": _time(each.since),
            "until": _time(each.until),
        }
        for each in occupants
    ]
    return {
        **_fields(job, seen),
        "image": job.image,
        "command": job.command,
        "gpus": _gpus_of(job, seen),
        "addresses": view.addresses_of(job, seen.swarm.nodes),
        "time_limit_seconds": job.record.seconds or None,
        "ended": _time(job.ended),
        "runs": runs,
        "holders": holders,
    }


def _rows(job: Job, seen: View, occupants: list[Occupant]) -> Iterator[tuple[str, str]]:
    record, fields = job.record, _fields(job, seen)
    yield "job", f"{job.name}, of {record.owner}, at {record.priority} priority"
    if record.end:
        yield "state", f"{record.state}, with status {record.end.status}" + (f": {record.note}" if record.note else "")
    else:
        yield "state", f"waiting, as number {fields['place']} in the queue" if fields["place"] else record.state
    yield "why", fields["reason"]
    yield "image", job.image
    yield "command", shlex.join(job.command) or "the image's own"
    yield "asks for", fields["wants"]
    yield "has", listed(_gpus_of(job, seen), 64)
    yield "ports", listed(view.addresses_of(job, seen.swarm.nodes) or list(record.need.ports), 64)
    yield "submitted", local_time(job.submitted)
    yield "time limit", duration(record.seconds) if record.seconds else ""
    for run in record.runs:
        yield f"run {run.number}", _describe(run, seen)
    yield "kept until", local_time(job.ended + KEPT_SECONDS) if record.end else ""
    for each in occupants[:_MOST_OCCUPANTS]:
        whose = f", a job of {each.owner}," if each.owner else ""
        limit = f"its time limit ends at {local_time(each.until)}" if each.until else "it has no time limit"
        yield "held by", f"{each.name}{whose} on {each.node} for {duration(max(time.time() - each.since, 0))}; {limit}"
    yield "", f"and by {len(occupants) - _MOST_OCCUPANTS} more" if len(occupants) > _MOST_OCCUPANTS else ""


def _describe(run: Run, seen: View) -> str:
    text = f"{run.place.units} {run.place.kind} on {listed(_nodes_of(run, seen))}"
    text += f", from {local_time(run.started or run.admitted)}"
    return f"{text} to {local_time(run.end.time)}: {run.end.note or 'it finished'}" if run.end else text
