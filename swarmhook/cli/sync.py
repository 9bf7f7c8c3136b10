import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from swarmhook.base import paths
from swarmhook.base.errors import Problem
from swarmhook.base.words import listed, nodes_by_message
from swarmhook.engine import client
from swarmhook.jobs import heartbeat, storage
from swarmhook.jobs.job import jobs_in
from swarmhook.swarm import placeholders, relay, state
from swarmhook.swarm import sync as swarm_sync

from . import output

if TYPE_CHECKING:
    import docker

_MOST_NAMES = 20


@click.command(short_help="Keep swarm from counting GPUs that are out of service.")
@click.option(
    "--image", metavar="NAME", help="Use this image, and remember it. It needs a shell. The default is busybox."
)
@click.option("--remove", is_flag=True, help="Remove the relay, every placeholder and the ended jobs.")
def sync(image: str | None, remove: bool) -> None:
    """Make the relay and the placeholders match the nodes' reports. Needs a manager.

    The relay carries each node's report to the managers. A placeholder books the GPUs that a node cannot give, because
    they are cordoned, have failed or are leased outside swarm. A monitor on the leading manager does this by itself.
    """
    if remove and image is not None:
        raise click.UsageError("--image and --remove cannot be used together")
    if image is not None:
        image = image.strip()
    if image == "":
        raise click.BadParameter("the name is empty", param_hint="--image")
    with client.connect_to_manager() as api:
        if remove:
            about_jobs = list(_remove_jobs(api))
            output.show([*_removal_lines(swarm_sync.remove_all(api)), *about_jobs])
            return
        outcome = swarm_sync.run(api, image, relay.START_SECONDS)
    output.show(_lines(outcome))
    for problem in _unheard(outcome):
        output.tell(str(problem), "warning: ")
    for problem in outcome.problems:
        output.tell(str(problem), "error: ")
    sys.exit(1 if outcome.problems else 0)


def _remove_jobs(api: "docker.APIClient") -> Iterator[str]:
    """Only those that have ended. The others are someone's work."""
    jobs = jobs_in(state.fetch(api))[0]
    ended = [job for job in (*jobs, *storage.archived(api, jobs)[0]) if job.record.end]
    for job in ended:
        storage.remove(api, job)
    if ended:
        names = listed([job.name for job in ended], _MOST_NAMES)
        yield from output.hanging("", f"Removed the ended jobs {names}. Their output stays in {paths.JOBS}.")
    if live := [job.name for job in jobs if not job.record.end]:
        yield from output.hanging(
            "",
            f"The jobs {listed(live, _MOST_NAMES)} have not ended, and stay as services. "
            "To remove them, cancel them with 'swarmhook job cancel' and run this again.",
        )
    if change := heartbeat.adjust(api, api.info(), is_queue_in_use=False):
        yield f"{change.capitalize()}."


def _removal_lines(names: list[str]) -> Iterator[str]:
    if not names:
        yield "There was no relay or placeholder to remove."
        return
    yield from output.hanging("", f"Removed {listed(names)}.")
    yield from output.hanging("", "If the leading manager runs swarmhook-monitor, stop it, or it puts them back.")


def _lines(outcome: swarm_sync.Outcome) -> Iterator[str]:
    for change, times in Counter(outcome.changes).items():
        repeats = f" ({times} times)" if times > 1 else ""
        yield from output.hanging("", f"{change[0].upper()}{change[1:]}{repeats}.")
    if not outcome.changes:
        yield "Nothing needed changing."
    reserved: Counter[tuple[str, str]] = Counter()
    for placeholder in placeholders.existing(outcome.swarm):
        reserved[placeholder.node_id, placeholder.kind] += placeholder.size
    rows = [
        (node.name, kind, node.total(kind), reserved[node.id, kind])
        for node in outcome.swarm.nodes
        for kind in sorted(node.resources)
        if reserved[node.id, kind]
    ]
    if rows:
        yield ""
        yield from output.table([("NODE", "KIND", "TOTAL", "WITHHELD"), *rows])


def _unheard(outcome: swarm_sync.Outcome) -> Iterator[Problem]:
    """One problem for all the GPU nodes that have it."""
    unheard = [(each.node.name, each.problem) for each in outcome.readings if each.problem and each.node.gpu_kinds]
    for problem, nodes in nodes_by_message(unheard).items():
        yield Problem(f"nothing was changed for {listed(nodes)}: {problem.message}", problem.fix)
