"""Who holds a cordoned GPU, and stopping them at a moment when swarm will not send them straight back."""

import time
from dataclasses import dataclass

from swarmhook.engine import client
from swarmhook.node.survey import Survey
from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.swarm import relay, state

from . import report
from .tenants import Tenants

# From a cordon to its placeholder: this node's report, the relay, and the next pass of the leader's monitor.
COUNT_FOLLOWS_SECONDS = 30
_USUAL_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Holder:
    container: str
    name: str
    is_task: bool
    is_dockers: bool
    units: list[str]  # on any card: it gives them all up when it stops


@dataclass(frozen=True)
class Stopped:
    exit_status: int | None  # None if the container was removed before we could ask


def holders_of(node: Survey, tenants: Tenants, uuid: str) -> list[Holder]:
    devices = node.table.devices
    # A slice is also held by whoever holds its card.
    uuids = {uuid, devices[uuid]["parent"], *(device["uuid"] for device in node.table.with_slices(uuid))}
    found = []
    for lease in tenants.leases:
        if uuids.isdisjoint(ids.gpus_of(lease["units"])):
            continue
        identity = tenants.identity_of(lease)
        is_dockers = identity.id in tenants.containers
        found.append(Holder(identity.id, identity.short_name, bool(identity.task), is_dockers, lease["units"]))
    return sorted(found, key=lambda holder: holder.name)


def count_follows(node: Survey, tenants: Tenants) -> bool:
    """Whether swarm will learn of a cordon by itself: a monitor writes reports here, and a relay carries them."""
    roles = [(container.get("Labels") or {}).get(state.ROLE_LABEL) for container in tenants.containers.values()]
    age = report.age_of_last(node.root)
    return "relay" in roles and age is not None and age <= relay.STALE_SECONDS


def replacements_fit(node: Survey, tenants: Tenants, leaving: list[Holder]) -> bool:
    """Whether this node could serve the tasks again. Swarm may well choose it, since they leave it with room."""
    tasks = [holder for holder in leaving if holder.is_task]
    freed = {unit for task in tasks for unit in task.units}
    kept = {unit for lease in tenants.leases for unit in lease["units"]} - freed
    for kind in node.table.advertised:
        units = node.table.units(kind)
        ready = [unit for unit in units if node.table.devices[ids.gpu_of(unit)]["state"] == "ready"]
        free = [unit for unit in ready if unit not in kept and ids.gpu_of(unit) not in kept]
        if len(free) < len(freed.intersection(units)):
            return False
    return True


def seconds_until_counted(cordoned_since: int) -> int:
    """A worker cannot see a placeholder that waits for a unit, so it can only allow the time for one."""
    return min(max(cordoned_since + COUNT_FOLLOWS_SECONDS - int(time.time()), 0), COUNT_FOLLOWS_SECONDS)


def stop(root: str, holder: Holder) -> Stopped:
    """With the container's own signal and grace period. Swarm does not give it its service's grace period."""
    import docker

    if not holder.is_dockers:
        raise SwarmhookError(f"Docker does not know the container {holder.name}", "stop it with its own engine")
    with client.connect(root, local=True) as api:
        try:
            grace = api.inspect_container(holder.container)["Config"].get("StopTimeout")
            api.stop(holder.container, timeout=_USUAL_GRACE_SECONDS if grace is None or grace < 0 else grace)
            return Stopped(api.inspect_container(holder.container)["State"]["ExitCode"])
        except docker.errors.NotFound:
            return Stopped(None)
