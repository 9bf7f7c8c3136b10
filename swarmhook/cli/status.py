import sys
from dataclasses import dataclass, field

import click

from swarmhook.doctor import cluster
from swarmhook.engine import client
from swarmhook.monitor.usage.periods import parse_duration
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Json
from swarmhook.swarm import managers, state
from swarmhook.swarm.state import Swarm

from . import every_node, options, output, status_idle, status_json, status_text, status_views


@dataclass
class _FromDocker:
    containers: list[Json] = field(default_factory=list)
    swarm: Swarm | None = None
    error: str | None = None


def _seconds(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except SwarmhookError as error:
        raise click.BadParameter(str(error)) from None


@click.command(short_help="Show each GPU, its state and who is on it.")
@click.option("--all", "all_nodes", is_flag=True, help="On a manager, show every node's GPUs.")
@click.option(
    "--idle",
    metavar="DURATION",
    callback=_seconds,
    help="List only the reservations that have done no work for this long, such as 2h.",
)
@options.root
@options.as_json
def status(all_nodes: bool, idle: float | None, root: str, as_json: bool) -> None:
    """Show this node's GPUs and everyone on them, and on a manager what swarm has booked."""
    if all_nodes:
        _show_all(root, idle, as_json)
    else:
        _show_node(root, idle, as_json)


def _show_node(root: str, idle: float | None, as_json: bool) -> None:
    docker = _ask_docker(root, wants_swarm=idle is None)
    node = status_views.of_this_node(root, docker.containers)
    if idle is not None:
        status_idle.show([node.view], idle, as_json)
    elif as_json:
        swarm = status_json.swarm(docker.swarm) if docker.swarm else None
        output.show_json({"node": status_json.this_node(node), "cluster": swarm, "error": docker.error})
    else:
        lines = status_text.this_node(node)
        if docker.swarm:
            lines += status_text.swarm(docker.swarm, by_node=True)
        output.show(lines)
    if docker.error:
        output.tell(docker.error, "error: ")
        sys.exit(1)


def _ask_docker(root: str, *, wants_swarm: bool) -> _FromDocker:
    """The node's own GPUs are shown even where Docker does not answer."""
    found = _FromDocker()
    try:
        with client.connect(root) as api:
            info = api.info()
            if client.is_this_machine(info):
                found.containers = api.containers(all=True)
            if wants_swarm and managers.is_manager(info):
                found.swarm = state.fetch(api)
    except SwarmhookError as error:
        found.error = str(error)
    return found


def _show_all(root: str, idle: float | None, as_json: bool) -> None:
    gathered = every_node.gather(root)
    readings = cluster.of_interest(gathered.readings)
    if idle is not None:
        heard = [status_views.of_reading(reading) for reading in readings if reading.condition == "fresh"]
        status_idle.show(heard, idle, as_json, [reading for reading in readings if reading.problem])
    elif as_json:
        output.show_json(
            {
                "nodes": [status_json.other_node(reading) for reading in readings],
                "cluster": status_json.swarm(gathered.swarm),
                "relay_created": gathered.relay_created,
            }
        )
    else:
        output.show(status_text.all_nodes(readings) + status_text.swarm(gathered.swarm, by_node=False))
