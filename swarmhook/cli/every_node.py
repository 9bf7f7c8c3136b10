"""What the commands with --all share."""

from swarmhook.base.shapes import Json
from swarmhook.engine import client
from swarmhook.swarm import relay
from swarmhook.swarm.relay import Gathered, Reading

from . import output


def gather(root: str) -> Gathered:
    with client.connect_to_manager(root) as api:
        gathered = relay.gather(api)
    if gathered.relay_created:
        output.tell(
            f"set up the service {relay.NAME}, which carries each node's report to the managers; "
            "'swarmhook sync --remove' takes it away"
        )
    return gathered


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
