"""Whether the daemon that we talk to may act for its swarm."""

from typing import TYPE_CHECKING

from swarmhook.engine.client import Info
from swarmhook.runtime.errors import SwarmhookError

from .state import dig

if TYPE_CHECKING:
    import docker


def is_manager(info: Info) -> bool:
    return bool(dig(info, "Swarm", "ControlAvailable"))


def is_leader(api: "docker.APIClient", info: Info) -> bool:
    if not is_manager(info):
        return False
    return bool(dig(api.inspect_node(info["Swarm"]["NodeID"]), "ManagerStatus", "Leader"))


def require_manager(info: Info) -> None:
    if not is_manager(info):
        where = "a worker" if dig(info, "Swarm", "LocalNodeState") == "active" else "not in a swarm"
        raise SwarmhookError(f"{info.get('Name')} is {where}", "run this on a manager, or point DOCKER_HOST at one")
