"""Giving a container the devices that it reserved, and that are no NVIDIA GPU."""

from __future__ import annotations

import os
import stat

from swarmhook.base import files, ids
from swarmhook.base.errors import SwarmhookError

from . import cdi, device_nodes
from .spec import set_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CdiIndex, Snapshot

    from .allocator import Grant
    from .container import Container

# Only this container has the node, so who may open it there is for the container to decide.
_ANY_USER = 0o666


def nodes_behind(root: str, name: str) -> list[str]:
    """The paths that a unit names, with each folder replaced by the devices in it."""
    found = []
    for path in name.split():
        if os.path.isdir(root + path):
            found += [f"{path}/{entry}" for entry in files.names_in(root + path) if is_node(f"{root}{path}/{entry}")]
        else:
            found.append(path)
    return found


def is_node(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode)


def deliver(container: Container, grants: list[Grant], snapshot: Snapshot) -> None:
    """Links and folders are read now, and not when the snapshot was made."""
    if container.is_hook:
        raise SwarmhookError(
            "a hook runs too late to add a device", "run 'sudo swarmhook configure --no-hook --restart'"
        )
    names = ids.gpus_of(unit for grant in grants for unit in grant.units)
    index: CdiIndex = {**snapshot["device_cdi"]}
    for name in (name for name in names if snapshot["cards"][name]["delivery"] == "paths"):
        nodes = [{"path": path, "hostPath": container.root + path} for path in nodes_behind(container.root, name)]
        index["devices"] = {**index["devices"], name: {"file": name, "edits": {"deviceNodes": nodes}}}
        index["common"] = {**index["common"], name: {}}
    try:
        edits = cdi.Edits(names, index)
    except cdi.NotCovered as error:
        refusal = SwarmhookError(f"a device that it reserved has just gone ({error})", "see 'sudo swarmhook doctor'")
        refusal.is_worth_a_wait = True
        raise refusal from None
    for node in edits.nodes:
        node["fileMode"] = _ANY_USER
        device_nodes.link(container.root, node.get("hostPath") or node["path"])
    edits.apply(container.spec)
    set_environment(container.spec, {grant.demand.variable: ",".join(ids.gpus_of(grant.units)) for grant in grants})
