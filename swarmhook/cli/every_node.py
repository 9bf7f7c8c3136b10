"""What the commands with --all share."""

from swarmhook.base.shapes import Json
from swarmhook.base.words import listed
from swarmhook.engine import client
from swarmhook.swarm import relay
from swarmhook.swarm.relay import Gathered, Reading

from . import output

_MOST_NAMED = 12


def gather(root: str) -> Gathered:
    with client.connect_to_manager(root) as api:
        gathered = relay.gather(api)
    if gathered.relay_created:
        output.tell(
            f"set up the service {relay.NAME}, which carries each node's report to the managers; "
            "'swarmhook sync --remove' takes it away"
        )
    return gathered


def where(nodes: list[str]) -> str:
    """What stands in front of a message that these nodes share."""
    return f"{listed(nodes, _MOST_NAMED)}: " if nodes else ""


def json_of(reading: Reading) -> Json:
    """How well a node was heard."""
    return {
        "node": reading.node.name,
        "condition": reading.condition,
        "age_seconds": reading.report.age if reading.report else None,
        "message": reading.problem.message if reading.problem else "",
        "fix": reading.problem.fix if reading.problem else "",
        "release": reading.report.release if reading.report else "",
    }
