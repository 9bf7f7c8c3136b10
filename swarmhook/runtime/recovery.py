"""Working out the lease of a running container from its bundle."""

from __future__ import annotations

import os

from . import device_nodes, files, ids, leases, limits, routes, spec
from .errors import SwarmhookError
from .holdings import Holdings
from .memory import SHARE_MIB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Device, Json, Lease, Pool

# Under a containerd of its own unit, and under one that dockerd starts.
DOCKER_BUNDLES = (
    "/run/containerd/io.containerd.runtime.v2.task/moby",
    "/run/docker/containerd/daemon/io.containerd.runtime.v2.task/moby",
)


class NodeFacts:
    def __init__(self, devices: dict[str, Device], pools: dict[str, Pool], gpu_variables: list[str]) -> None:
        self.devices = devices
        self.pools = pools
        self.gpu_variables = gpu_variables


def unleased_bundles(folder: str, known: list[Lease]) -> list[str]:
    leased = {lease["bundle"] for lease in known}
    bundles = [f"{os.path.realpath(folder)}/{name}" for name in files.names_in(folder)]
    return [bundle for bundle in bundles if bundle not in leased and os.path.exists(f"{bundle}/{leases.PID_FILE}")]


def leases_of(bundles: list[str], known: list[Lease], node: NodeFacts) -> list[Lease]:
    holdings = Holdings(known)
    found = []
    for bundle in bundles:
        try:
            lease = _lease_of(bundle, holdings, node)
        except (OSError, SwarmhookError):
            continue  # it has just ended
        if lease:
            holdings.add(lease["units"], lease["container"], lease["memory_mib"])
            found.append(lease)
    return found


def _lease_of(bundle: str, holdings: Holdings, node: NodeFacts) -> Lease | None:
    path = f"{bundle}/config.json"
    data = files.read(path, limits.SPEC)
    if not any(variable.encode() in data for variable in node.gpu_variables):
        return None
    document = spec.parse(data, path)
    env = spec.environment(document)
    if env.get(routes.PLACEHOLDER) == "1":
        return None
    units = ids.split_list(str(spec.view(document, "annotations").get(routes.UNITS_ANNOTATION, "")))
    memory_mib = (ids.whole_number(env.get(SHARE_MIB, "")) or 0) if units else 0
    if not units:
        for variable in node.gpu_variables:
            if variable in env and variable in node.pools:
                units += _units_behind(env[variable], node.pools[variable], document, holdings, node)
    if not units:
        return None
    lease = leases.new_lease(bundle, os.path.basename(bundle), list(dict.fromkeys(units)), memory_mib)
    lease["since"] = int(os.stat(f"{bundle}/{leases.PID_FILE}").st_mtime)
    return lease


def _units_behind(value: str, pool: Pool, document: Json, holdings: Holdings, node: NodeFacts) -> list[str]:
    """For a container that this release did not start, going by its variable."""
    count = ids.whole_number(value.strip())
    if count is not None:
        return _cards_behind_a_count(count, pool, document, holdings, node)
    units = []
    for item in ids.split_list(value):
        name, slot = ids.parse_unit(item)
        found = ids.matching(name, node.devices)
        if len(found) != 1:
            continue
        # The first release left no trace of a slot in the spec. Any free one stands for it.
        free = holdings.free_slots(found[0], pool["slots"].get(found[0], []))
        if slot is None and free:
            slot = free[0]
        units.append(ids.unit_of(found[0], slot))
    return units


def _cards_behind_a_count(count: int, pool: Pool, document: Json, holdings: Holdings, node: NodeFacts) -> list[str]:
    """NVIDIA's runtime took the count for an index, or gave it every GPU. Those that it has come first."""
    minors = device_nodes.card_minors_in(document)
    cards = [gpu for gpu in pool["slots"] if not holdings.load(gpu)]
    if minors:
        cards = [gpu for gpu in cards if node.devices[gpu]["minor"] in minors]
    else:
        cards.sort(key=lambda gpu: node.devices[gpu]["index"] != str(count))
    return cards[:count]
