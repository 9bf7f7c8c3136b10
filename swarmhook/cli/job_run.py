import getpass
import re
import secrets
import sys
from dataclasses import replace
from typing import Any, get_args

import click

from swarmhook.base import ids, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.engine import client
from swarmhook.formats import sizes, times
from swarmhook.jobs import container, feasibility, image, service, store, view
from swarmhook.jobs.output import Output
from swarmhook.jobs.record import Need, Priority, Record
from swarmhook.runtime.spec import environment_of
from swarmhook.swarm import constraints
from swarmhook.swarm.services import NAME_PREFIX

from . import job_watch, options, output

_NAME = re.compile(r"[A-Za-z0-9]([\w-]{0,61}[A-Za-z0-9])?", re.ASCII)
_MOST_NODES = 256


@click.command(short_help="Submit a job.", context_settings={"allow_interspersed_args": False})
@click.option("-d", "--detach", is_flag=True, help="Print the job's name and return.")
@click.option("--name", help="The job's name. By default one is made up.")
@click.option("--gpus", metavar="N", type=click.IntRange(1, limits.SLOTS), default=1, help="How many, on each node.")
@click.option("--kind", "kinds", metavar="KIND[,KIND...]", default="", help="The first of these that is free.")
@options.parsed("--gpu-memory", "SIZE", sizes.parse_gpu_memory, "The least memory of each GPU, such as 24GB.")
@click.option("--reserve", multiple=True, metavar="KIND=N", help="Reserve these too, on each node.")
@click.option("--nodes", metavar="N", type=click.IntRange(1, _MOST_NODES), default=1, help="Run one rank on each.")
@click.option("--constraint", multiple=True, metavar="RULE", help="As for a service, such as node.labels.data==fast.")
@options.parsed("--time", "DURATION", times.parse_duration, "Stop it once it has run this long, such as 4h.")
@click.option(
    "--priority",
    type=click.Choice(get_args(Priority), case_sensitive=False),
    default="normal",
    help="A low job is stopped and queued again when another needs its cards.",
)
@click.option("--owner", metavar="NAME", help="Whose job it is. The default is your login name.")
@click.option("--no-requeue", is_flag=True, help="Once it has started, never run it again.")
@click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Set a variable.")
@click.option("--env-file", multiple=True, metavar="FILE", help="Read variables from a file.")
@click.option("-v", "--volume", multiple=True, metavar="SOURCE:TARGET[:ro]", help="Mount a volume, or a node's path.")
@click.option("-w", "--workdir", metavar="DIR", help="The working folder in the container.")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="The user in the container.")
@click.option("-l", "--label", multiple=True, metavar="KEY=VALUE", help="Label the container.")
@click.option("--entrypoint", metavar="PROGRAM", help="Replace the image's entrypoint.")
@click.option("--network", metavar="NAME", help="Attach it to an overlay network, or to host.")
@click.option("--init", is_flag=True, help="Run it under Docker's init, which passes signals on.")
@click.option("--cap-add", multiple=True, metavar="NAME", help="Add a capability.")
@click.option("--ulimit", multiple=True, metavar="NAME=LIMIT", help="Set a limit, such as memlock=-1.")
@click.option("--cpus", metavar="N", type=click.FloatRange(0.001, 10**6), help="Reserve these, and use no more.")
@options.parsed("--memory", "SIZE", sizes.parse, "Reserve this much of the node's, and use no more.", short="-m")
@options.parsed("--shm-size", "SIZE", sizes.parse, "The size of /dev/shm. The default is half the node's memory.")
@click.option(
    "--stop-timeout",
    metavar="SECONDS",
    type=click.IntRange(0, times.DAY),
    default=10,
    help="How long it has to end after SIGTERM. The default is 10.",
)
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(
    detach: bool,
    name: str | None,
    gpus: int,
    kinds: str,
    gpu_memory: int | None,
    reserve: tuple[str, ...],
    nodes: int,
    constraint: tuple[str, ...],
    time: float | None,
    priority: Priority,
    owner: str | None,
    no_requeue: bool,
    **as_docker_run: Any,
) -> None:
    """Run IMAGE when it is the job's turn, show its output, and exit with its status. Ctrl-C cancels it.

    By default it gets one whole card of any kind.
    """
    given = container.Options(**as_docker_run)
    name = name or f"job-{secrets.token_hex(3)}"
    if not _NAME.fullmatch(name) or name.startswith(NAME_PREFIX):
        raise click.BadParameter(f"use up to 63 letters, digits and dashes, not {quoted(name)}", param_hint="--name")
    if wrong := [rule for rule in constraint if not constraints.parse(rule)]:
        raise click.BadParameter(f"{quoted(wrong[0])} has neither == nor !=", param_hint="--constraint")
    if no_requeue and priority == "low":
        raise click.UsageError("a low job can be stopped at any time and run again, so it cannot have --no-requeue")
    if nodes > 1 and given.network not in (None, "host"):
        raise click.UsageError("the ranks of a job with --nodes use their nodes' own network, so leave --network out")
    if nodes > 1:
        # Ranks need no overlay network then, and reach each other at the full speed of their nodes.
        given = replace(given, network=service.HOST_NETWORK)
    if time == 0:
        raise click.BadParameter("a job needs more time than none", param_hint="--time")
    others = {**dict(map(_reservation, reserve)), **given.measures}
    wanted = tuple(dict.fromkeys(map(options.checked_kind, ids.split_list(kinds))))
    need = Need(gpus, wanted, gpu_memory or 0, nodes, tuple(others.items()), constraint)
    record = Record((owner or getpass.getuser()).strip(), need, priority, time or 0, not no_requeue)

    _submit(name, record, given)
    if detach:
        output.show([name])
    else:
        sys.exit(_attach(name))


def _reservation(text: str) -> tuple[str, int]:
    kind, _, digits = (part.strip() for part in text.partition("="))
    if not kind or not (number := ids.whole_number(digits)):
        raise click.BadParameter(f"write KIND=N, as in rdma=1, not {quoted(text)}", param_hint="--reserve")
    return kind, number


def _submit(name: str, record: Record, given: container.Options) -> None:
    template = container.template(given)
    variables = environment_of(template["ContainerSpec"]["Env"])
    with client.connect_to_manager() as api:
        seen = view.of_the_nodes(api)
        login = image.login_for(api, given.image)
        resolved = image.resolve(api, given.image, login)
        template["ContainerSpec"]["Image"] = resolved.reference
        need = replace(record.need, architectures=resolved.architectures)
        if given.network == service.HOST_NETWORK and (port := ids.whole_number(variables.get("MASTER_PORT", ""))):
            need = replace(need, ports=(f"{port}/tcp",))
        if never := feasibility.why_never(need, seen.capacities):
            raise SwarmhookError(f"the job was not submitted, because {never.message}", never.fix)
        own_variables = tuple(variable for variable in service.VARIABLES if variable in variables)
        record = replace(record, need=need, own_variables=own_variables)
        store.submit(api, service.new(name, record, template), login)
    if seen.standstill:
        output.tell(str(seen.standstill), "warning: ")


def _attach(name: str) -> int:
    """Returns its exit status. A second Ctrl-C, or a lost terminal, leaves the job to itself."""
    copier = Output(output.tell, is_new=True)
    try:
        return job_watch.until_it_ends(name, copier).status
    except KeyboardInterrupt:
        try:
            with client.connect_to_manager() as api:
                store.cancel(api, name)
        except SwarmhookError as error:
            message = f"the job {name} was not cancelled: {error.problem.message}"
            raise SwarmhookError(message, error.problem.fix) from None
        output.tell(f"Cancelled the job {name}, and waiting for it to stop.")
        return job_watch.until_it_ends(name, copier).status
