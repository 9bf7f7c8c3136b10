"""Working out the lease of a running container from its bundle."""

from __future__ import annotations

import os

from swarmhook.base import files, ids, limits
from swarmhook.base.errors import SwarmhookError

from . import device_nodes, leases, open_cards, spec, toolkit
from .allocator import Holdings
from .memory import SHARE_MIB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CardRow, Json, Lease, Pool, RuntimeSettings

# Under a containerd of its own unit, and under one that dockerd starts.
DOCKER_BUNDLES = (
    "/run/containerd/io.containerd.runtime.v2.task/moby",
    "/run/docker/containerd/daemon/io.containerd.runtime.v2.task/moby",
)


class NodeFacts:
    def __init__(
        self, devices: dict[str, CardRow], pools: dict[str, Pool], gpu_variables: list[str], settings: RuntimeSettings
    ) -> None:
        self.devices = toolkit.gpus_in(devices)
        self.pools = pools
        self.gpu_variables = gpu_variables
        self.has_open_cards = settings["has_open_cards"]
        self.policy = settings["unreserved"]


def bundle_folders(root: str) -> list[str]:
    """The folders in which containerd keeps Docker's bundles.

    Under userns-remap, the name has the remapped ids after it.
    """
    found = []
    for parent, usual in (os.path.split(root + folder) for folder in DOCKER_BUNDLES):
        found += [f"{parent}/{name}" for name in files.names_in(parent) if name.startswith(usual)]
    return found


def unleased_bundles(folder: str, known: list[Lease]) -> list[str]:
    leased = {lease["bundle"] for lease in known}
    bundles = [f"{os.path.realpath(folder)}/{name}" for name in files.names_in(folder)]
    return [bundle for bundle in bundles if bundle not in leased and leases.running_pid(bundle)]


def leases_of(bundles: list[str], known: list[Lease], node: NodeFacts) -> list[Lease]:
    holdings = Holdings(known)
    found = []
    for bundle in bundles:
        try:
            lease = _lease_of(bundle, holdings, node)
        except (OSError, SwarmhookError):
            continue  # it has just ended
        if lease:
            holdings.add_lease(lease)
            found.append(lease)
    return found


def _lease_of(bundle: str, holdings: Holdings, node: NodeFacts) -> Lease | None:
    path = f"{bundle}/config.json"
    data = files.read(path, limits.SPEC)
    mentions = [*node.gpu_variables, *(open_cards.MENTIONS if node.has_open_cards else ())]
    if not any(mention.encode() in data for mention in mentions):
        return None
    document = spec.parse(data, path)
    lease = _of_a_reservation(bundle, document, holdings, node)
    if not lease and node.has_open_cards:
        container = os.path.basename(bundle)
        if gpus := open_cards.held_by(container, document, node.devices, node.policy):
            lease = leases.new_open_lease(bundle, container, gpus)
    if lease:
        lease["since"] = int(os.stat(f"{bundle}/{leases.PID_FILE}").st_mtime)
    return lease


def _of_a_reservation(bundle: str, document: Json, holdings: Holdings, node: NodeFacts) -> Lease | None:
    env = spec.environment(document)
    if env.get(toolkit.PLACEHOLDER) == "1":
        return None
    units = ids.split_list(str(spec.view(document, "annotations").get(toolkit.UNITS_ANNOTATION, "")))
    memory_mib = (ids.whole_number(env.get(SHARE_MIB, "")) or 0) if units else 0
    if not units:
        for variable in node.gpu_variables:
            if variable in env and variable in node.pools:
                units += _units_behind(env[variable], node.pools[variable], document, holdings, node)
    if not units:
        return None
    return leases.new_lease(bundle, os.path.basename(bundle), list(dict.fromkeys(units)), memory_mib)


def _units_behind(value: str, pool: Pool, document: Json, holdings: Holdings, node: NodeFacts) -> list[str]:
    """The units of a container that swarmhook did not start, going by its variable."""
    count = ids.whole_number(value.strip())
    if count is not None:
        return _cards_behind_a_count(count, pool, document, holdings, node)
    units = []
    for item in ids.split_list(value):
        name, slot = ids.parse_unit(item)
        found = ids.matching(name, node.devices)
        if len(found) == 1:
            units.append(ids.unit_of(found[0], slot))
    return units


def _cards_behind_a_count(count: int, pool: Pool, document: Json, holdings: Holdings, node: NodeFacts) -> list[str]:
    """The cards to lease for a count that NVIDIA's runtime served.

    It took the count for an index, or gave every GPU, so the cards that the container has come first.
    """
    minors = device_nodes.card_minors_in(document)
    cards = [gpu for gpu in pool["slots"] if gpu in node.devices and not holdings.load(gpu)]
    if minors:
        cards = [gpu for gpu in cards if node.devices[gpu]["minor"] in minors]
    else:
        cards.sort(key=lambda gpu: node.devices[gpu]["index"] != str(count))
    return cards[:count]
