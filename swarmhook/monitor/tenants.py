"""The node's leases, with what Docker says of its containers."""

from dataclasses import dataclass
from typing import Any

from swarmhook.engine import client
from swarmhook.node.occupants import Identity, identify
from swarmhook.node.survey import Survey
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.runtime.shapes import Lease

from . import docker_gate

Container = dict[str, Any]  # an entry of Docker's list


@dataclass(frozen=True)
class Tenants:
    leases: list[Lease]
    containers: dict[str, Container]  # by id: those that run, and those that have a lease
    problem: Problem | None = None  # why Docker gave none

    def task_of(self, lease: Lease) -> str:
        """Swarm's id for the task, or nothing for a container that swarm did not start."""
        return self.identity_of(lease).task

    def identity_of(self, lease: Lease) -> Identity:
        listed = self.containers.get(lease["container"])
        return identify(listed) if listed else Identity(lease["container"])


def find(node: Survey) -> Tenants:
    leases = node.leases()
    if not docker_gate.is_open(node.root):
        return Tenants(leases, {}, docker_gate.STOPPED)
    try:
        with client.connect(node.root, local=True) as api:
            containers = {container["Id"]: container for container in api.containers()}
            unlisted = {lease["container"] for lease in leases} - containers.keys()
            if unlisted:
                # A container has its lease a moment before it runs.
                starting = api.containers(all=True, filters={"status": ["created", "restarting"]})
                containers |= {container["Id"]: container for container in starting if container["Id"] in unlisted}
                containers |= {container["Id"]: container for container in api.containers()}
    except SwarmhookError as error:
        return Tenants(leases, {}, error.problem)

    if unlisted - containers.keys():
        # Those that have just ended must not be taken for the containers of another engine.
        still_live = {lease["container"] for lease in node.leases()}
        leases = [lease for lease in leases if lease["container"] in still_live]
    return Tenants(leases, containers)
