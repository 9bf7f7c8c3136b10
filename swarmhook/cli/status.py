import sys

import click

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.doctor import cluster
from swarmhook.engine import client
from swarmhook.formats.times import parse_duration
from swarmhook.jobs import heartbeat
from swarmhook.node import reports
from swarmhook.node.look import look
from swarmhook.node.reports import Report
from swarmhook.node.survey import survey
from swarmhook.swarm import denials, relay, state
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.state import Swarm

from . import common_options, every_node, output, status_idle, status_json, status_table


@click.command(short_help="Show each GPU, its state and who is on it.")
@click.option("--all", "all_nodes", is_flag=True, help="On a manager, show every node's GPUs.")
@common_options.parsed(
    "--idle", "DURATION", parse_duration, "List only the reservations that have done no work for this long."
)
@common_options.root
@common_options.as_json
def status(all_nodes: bool, idle: float | None, root: str, as_json: bool) -> None:
    """Show this node's GPUs and everyone on them, and on a manager what swarm has booked."""
    swarm, error, gathered = None, None, None
    of_others: list[Report] = []
    if not all_nodes:
        heard, readings = [look(survey(root))], list[Reading]()
        swarm, of_others, error = _ask_swarm(root)
        heard[0].problems = [problem for problem in heard[0].problems if problem != error]
    # A manager with no GPU has no reservation of its own, so there the question can only be about the cluster.
    if all_nodes or (idle is not None and swarm and not heard[0].cards):
        gathered = every_node.gather(root)
        swarm, readings = gathered.swarm, cluster.of_interest(gathered.readings)
        heard = list(relay.fresh_reports(readings).values())

    denied = denials.find(swarm, [*heard, *of_others]) if swarm else {}

    if idle is not None:
        is_watched = bool(gathered) or reports.has_monitor(root)
        status_idle.show(heard, idle, as_json, [each for each in readings if each.problem], is_watched=is_watched)
    elif as_json and gathered:
        output.show_json(status_json.of_all_nodes(gathered, readings, denied))
    elif as_json:
        output.show_json(status_json.of_this_node(heard[0], swarm, denied, error))
    else:
        lines = status_table.all_nodes(readings) if all_nodes else status_table.this_node(heard[0])
        if swarm:
            lines += status_table.swarm(swarm, denied, by_node=not all_nodes) + _about_the_heartbeat(root)
        output.show(lines)
    if error:
        output.tell(str(error), "error: ")
        sys.exit(1)


def _about_the_heartbeat(root: str) -> list[str]:
    with client.connect(root) as api:
        return ["", *output.hanging("", heartbeat.NOTICE)] if heartbeat.is_lengthened(api.info()) else []


def _ask_swarm(root: str) -> tuple[Swarm | None, list[Report], Problem | None]:
    """The node's own GPUs are shown even where Docker does not answer."""
    try:
        with client.connect(root) as api:
            if not client.is_manager(api.info()):
                return None, [], None
            swarm = state.fetch(api)
            return swarm, list(relay.fresh_reports(relay.read(api, swarm)).values()), None
    except SwarmhookError as error:
        return None, [], error.problem
