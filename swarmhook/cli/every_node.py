"""What the commands with --all share."""

from swarmhook.engine import client
from swarmhook.runtime.shapes import Json
from swarmhook.swarm import managers, relay
from swarmhook.swarm.relay import Gathered, Reading

from . import output


def gather(root: str) -> Gathered:
    with client.connect(root) as api:
        managers.require_manager(api.info())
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
        "age_seconds": reading.age,
        "message": reading.problem.message if reading.problem else "",
        "fix": reading.problem.fix if reading.problem else "",
        "release": reading.report.release if reading.report else "",
    }
