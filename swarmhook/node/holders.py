"""This node's GPUs, and the container that holds each."""

from dataclasses import dataclass, field
from typing import Any

from swarmhook.engine import daemon_json, dockerd_flags
from swarmhook.node.advertised import advertised_gpus
from swarmhook.nvidia import nvml
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import events, ids
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.leases import LeaseBook

from . import settings

NVML_SECONDS = 20
RECENT_EVENTS = 20


@dataclass
class Holder:
    unit: str
    container: str
    name: str  # empty where Docker could not be asked
    service: str
    task: str
    since: str


@dataclass
class GpuStatus:
    index: str
    uuid: str
    model: str
    memory_mib: int | None
    kinds: list[str]
    slots: int
    excluded: bool
    holders: list[Holder]


@dataclass
class NodeStatus:
    gpus: list[GpuStatus] = field(default_factory=list)
    events: list[dict[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def node_status(root: str, containers: list[dict[str, Any]]) -> NodeStatus:
    """`containers` is Docker's list of them, which supplies the names."""
    status = NodeStatus(events=events.recent(root, RECENT_EVENTS))
    inventory, config, entries = Inventory([]), settings.Settings(), []
    try:
        inventory = nvml.discover(NVML_SECONDS)
    except SwarmhookError as error:
        status.problems.append(str(error))
    try:
        entries = daemon_json.load(root + dockerd_flags.load(root).daemon_json).resources
        config = settings.load(root)
    except SwarmhookError as error:
        status.problems.append(str(error))

    advertised = advertised_gpus(entries, inventory, config)
    excluded = inventory.with_slices(config.choices.exclude)
    holders = _holders(root, containers)
    # A lease is shown even when the driver no longer reports its GPU.
    lost = [Gpu(uuid, uuid, "?") for uuid in holders if uuid not in inventory.by_uuid]
    for gpu in (*inventory.usable, *lost):
        units = {kind: [u for u in entry.units if ids.gpu_of(u) == gpu.uuid] for kind, entry in advertised.items()}
        kinds = [kind for kind in units if units[kind]]
        slots = max(map(len, units.values()), default=0)
        held = holders.get(gpu.uuid, [])
        status.gpus.append(
            GpuStatus(gpu.index, gpu.uuid, gpu.name, gpu.memory_mib, kinds, slots, gpu in excluded, held)
        )
    return status


def _holders(root: str, containers: list[dict[str, Any]]) -> dict[str, list[Holder]]:
    by_id = {container["Id"]: container for container in containers}
    holders: dict[str, list[Holder]] = {}
    for lease in sorted(LeaseBook(root).live(), key=lambda lease: lease["units"]):
        container = by_id.get(lease["container"], {})
        labels = container.get("Labels") or {}
        name = (container.get("Names") or [""])[0].lstrip("/")
        service = labels.get("com.docker.swarm.service.name") or labels.get("com.docker.compose.service", "")
        task, since = labels.get("com.docker.swarm.task.id", ""), events.timestamp(lease["since"])
        for unit in lease["units"]:
            holders.setdefault(ids.gpu_of(unit), []).append(
                Holder(unit, lease["container"], name, service, task, since)
            )
    return holders
