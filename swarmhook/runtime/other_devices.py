"""Giving a container the devices that it reserved, and that are no NVIDIA GPU."""

from __future__ import annotations

import os
import stat

from swarmhook.base import ids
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


def paths_in(name: str) -> dict[str, str]:
    """A unit's paths on the host, by their names in a container. "HOST:/INNER" gives one another name there."""
    parts = (part.partition(":/") for part in name.split())
    return {f"/{inner}" if inner else path: path for path, _, inner in parts}


def nodes_behind(root: str, name: str) -> dict[str, str]:
    """The same, with each folder replaced by the devices in it and below it."""
    found = {}
    for inner, path in paths_in(name).items():
        if not os.path.isdir(root + path):
            found[inner] = path
        for folder, _, entries in sorted(os.walk(root + path)):
            for entry in sorted(entries):
                if is_node(f"{folder}/{entry}"):
                    below = f"{folder}/{entry}".removeprefix(root + path)
                    found[inner + below] = path + below
    return found


def is_node(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode)


def deliver(container: Container, grants: list[Grant], snapshot: Snapshot) -> None:
    """Adds the devices to the spec. Links and folders are read now, and not when the snapshot was made."""
    if container.is_hook:
        raise SwarmhookError(
            "a hook runs too late to add a device", "run 'sudo swarmhook configure --no-hook --restart'"
        )
    names = ids.gpus_of(unit for grant in grants for unit in grant.units)
    index: CdiIndex = {**snapshot["device_cdi"]}
    taken: dict[str, str] = {}
    for name in (name for name in names if snapshot["cards"][name]["delivery"] == "paths"):
        paths = nodes_behind(container.root, name)
        for inner, path in paths.items():
            if taken.setdefault(inner, path) != path:
                message = f"{taken[inner]} and {path} would both be {inner} in it"
                raise SwarmhookError(message, "reserve only one of them, or offer them under different names")
        nodes = [{"path": inner, "hostPath": container.root + path} for inner, path in paths.items()]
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
