import getpass
import re
import secrets
import sys
from dataclasses import replace
from typing import Any, get_args

import click

from swarmhook.base import ids
from swarmhook.base.words import quoted
from swarmhook.engine import client
from swarmhook.formats import sizes, times
from swarmhook.jobs import docker_options, service, submission
from swarmhook.jobs.record import Need, Priority, Record
from swarmhook.swarm import constraints
from swarmhook.swarm.services import NAME_PREFIX

from . import common_options, docker_flags, job_attach, output

_NAME = re.compile(r"[A-Za-z0-9]([\w-]{0,61}[A-Za-z0-9])?", re.ASCII)
_MOST_NODES = 256


@click.command(
    cls=docker_flags.Command,
    short_help="Submit a job.",
    context_settings={"allow_interspersed_args": False, "help_option_names": ["--help"]},
)
@click.option("-d", "--detach", is_flag=True, help="Print the job's name and return.")
@click.option("-i", "--interactive", is_flag=True, help="With -t, give it this terminal once it runs.")
@click.option("-t", "--tty", is_flag=True, help="Give it a terminal.")
@click.option("--name", help="The job's name. By default one is made up.")
@click.option(
    "--gpus", metavar="N|all", callback=docker_flags.parse_gpus, help="How many on each node, or a whole node."
)
@click.option("--kind", "kinds", metavar="KIND[,KIND...]", default="", help="The first of these that is free.")
@common_options.parsed("--gpu-memory", "SIZE", sizes.parse_gpu_memory, "The least memory of each GPU, such as 24GB.")
@click.option("--reserve", multiple=True, metavar="KIND=N", help="Reserve these too, on each node.")
@click.option("--nodes", metavar="N", type=click.IntRange(1, _MOST_NODES), default=1, help="Run one rank on each.")
@click.option("--constraint", multiple=True, metavar="RULE", help="As for a service, such as node.labels.data==fast.")
@common_options.parsed("--time", "DURATION", times.parse_duration, "Stop it once it has run this long, such as 4h.")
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
@click.option(
    "-v", "--volume", multiple=True, metavar="SOURCE:TARGET[:ro]", help="A volume, a node's path, or ./FOLDER."
)
@click.option("--mount", multiple=True, metavar="type=bind,...", help="The same, in Docker's long form.")
@click.option("-p", "--publish", multiple=True, metavar="[HOSTPORT:]PORT", help="Open a port on the job's node.")
@click.option("--secret", multiple=True, metavar="NAME", help="Give it a swarm secret, as /run/secrets/NAME.")
@click.option("--device", multiple=True, metavar="PATH", help="Reserve the kind that offers this device.")
@click.option("-w", "--workdir", metavar="DIR", help="The working folder in the container.")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="The user in the container.")
@click.option("-l", "--label", multiple=True, metavar="KEY=VALUE", help="Label the container.")
@click.option("--entrypoint", metavar="PROGRAM", help="Replace the image's entrypoint.")
@click.option("-h", "--hostname", metavar="NAME", help="The container's host name.")
@click.option("--network", "--net", metavar="NAME", help="Attach it to an overlay network, or to host.")
@click.option("--init", is_flag=True, help="Run it under Docker's init, which passes signals on.")
@click.option("--cap-add", multiple=True, metavar="NAME", help="Add a capability.")
@click.option("--group-add", multiple=True, metavar="GROUP", help="Add a group to its user.")
@click.option("--security-opt", multiple=True, metavar="OPTION", help="Such as seccomp=unconfined.")
@click.option("--ulimit", multiple=True, metavar="NAME=LIMIT", help="Set a limit, such as memlock=-1.")
@click.option("--cpus", metavar="N", type=click.FloatRange(0.001, 10**6), help="Reserve these, and use no more.")
@common_options.parsed("--memory", "SIZE", sizes.parse, "Reserve this much of the node's, and use no more.", short="-m")
@common_options.parsed(
    "--shm-size", "SIZE", sizes.parse, "The size of /dev/shm. The default is half the node's memory."
)
@click.option(
    "--stop-timeout",
    metavar="SECONDS",
    type=click.IntRange(0, times.DAY),
    default=10,
    help="How long it has to end after SIGTERM. The default is 10.",
)
@docker_flags.accepted
@click.argument("image")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(
    detach: bool,
    name: str | None,
    gpus: int | None,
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
    given = docker_options.Options(**as_docker_run)
    name = name or f"job-{secrets.token_hex(3)}"
    if not _NAME.fullmatch(name) or name.startswith(NAME_PREFIX):
        raise click.BadParameter(f"use up to 63 letters, digits and dashes, not {quoted(name)}", param_hint="--name")
    if wrong := [rule for rule in constraint if not constraints.parse(rule)]:
        raise click.BadParameter(f"{quoted(wrong[0])} has neither == nor !=", param_hint="--constraint")
    has_terminal = given.interactive and not detach
    if has_terminal:
        _check_terminal(given, nodes)
    if (no_requeue or has_terminal) and priority == "low":
        flag = "-it" if has_terminal else "--no-requeue"
        raise click.UsageError(f"a low job can be stopped at any time and run again, so it cannot have {flag}")
    if nodes > 1 and given.network not in (None, service.HOST_NETWORK):
        raise click.UsageError("the ranks of a job with --nodes use their nodes' own network, so leave --network out")
    if nodes > 1:
        # Ranks need no overlay network then, and reach each other at the full speed of their nodes.
        given = replace(given, network=service.HOST_NETWORK)
    if given.network == "none":
        raise click.UsageError("swarm cannot run a job with no network, so leave --network out")
    if time == 0:
        raise click.BadParameter("a job needs more time than none", param_hint="--time")

    others = {**dict(map(_reservation, reserve)), **given.measures}
    wanted = tuple(dict.fromkeys(map(common_options.checked_kind, ids.split_list(kinds))))
    need = Need(1 if gpus is None else gpus, wanted, gpu_memory or 0, nodes, tuple(others.items()), constraint)
    record = Record(
        owner=(owner or getpass.getuser()).strip(),
        need=need,
        priority=priority,
        seconds=time or 0,
        may_requeue=not no_requeue and not has_terminal,
        has_terminal=has_terminal,
    )
    with client.connect_to_manager() as api:
        for note in submission.submit(api, name, record, given, asks_for_gpus=bool(gpu_memory) or gpus is not None):
            output.tell(note, "warning: ")
    if not detach:
        sys.exit(job_attach.with_terminal(name) if has_terminal else job_attach.with_output(name))
    output.show([name])
    if given.publish:
        output.tell(f"Once it runs, 'swarmhook job show {name}' prints the address to open.")


def _check_terminal(given: docker_options.Options, nodes: int) -> None:
    if not given.tty:
        raise click.UsageError("swarm cannot tell a job that its input has ended, so write -it, or mount the input")
    if not sys.stdin.isatty():
        raise click.UsageError("-it needs a terminal, and the input is none, so leave -it out")
    if nodes > 1:
        raise click.UsageError("-it is for one node; for a shell in a rank, use 'swarmhook job exec -it --rank N'")


def _reservation(text: str) -> tuple[str, int]:
    kind, _, digits = (part.strip() for part in text.partition("="))
    if not kind or not (number := ids.whole_number(digits)):
        raise click.BadParameter(f"write KIND=N, as in rdma=1, not {quoted(text)}", param_hint="--reserve")
    return kind, number
