"""What a container's environment reserves. Pure."""

from __future__ import annotations

from swarmhook.base import ids, paths
from swarmhook.base.errors import SwarmhookError, UnknownGpuError
from swarmhook.base.words import brief, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Snapshot

_ACCEPTED = "it must hold GPU UUIDs or a count of 1 or more"
_SHORTEST_PREFIX = len("GPU-") + 8


class Request:
    """One variable's demand: particular units, or a count of any."""

    def __init__(self, variable: str, units: list[str], count: int = 0) -> None:
        self.variable = variable
        self.units = units
        self.count = count


def gpu_variables_in(env: dict[str, str], snapshot: Snapshot) -> list[str]:
    """The variables that ask for an NVIDIA GPU: first the listed ones in their order, then any that are not listed."""
    listed = snapshot["gpu_variables"]
    found = [variable for variable in listed if variable in env and not _is_for_amd(env[variable])]
    for variable, value in env.items():
        if (
            variable.startswith(ids.VARIABLE_PREFIX)
            and variable not in listed
            and _means_gpus(variable, value, snapshot)
        ):
            found.append(variable)
    return list(dict.fromkeys(found))


def _is_for_amd(value: str) -> bool:
    items = ids.split_list(value)
    return bool(items) and all(map(ids.is_amd, items))


def _means_gpus(variable: str, value: str, snapshot: Snapshot) -> bool:
    if variable in snapshot["pools"]:
        return True
    # A kind that the node advertises as something else is judged by its values alone, and so is given no name here.
    kind = "" if variable in snapshot["other_resources"] else variable.removeprefix(ids.VARIABLE_PREFIX)
    return ids.names_gpus(kind, ids.split_list(value), snapshot["cards"])


def is_of_another_node(variable: str, value: str, snapshot: Snapshot) -> bool:
    """Whether swarm cannot have set this, going by what this node advertises."""
    pool = snapshot["pools"].get(variable)
    if not pool or not pool["slots"]:
        return True
    named = [gpu for gpu in ids.gpus_of(ids.split_list(value)) if ids.looks_like_gpu(gpu)]
    return not all(gpu in snapshot["cards"] or ids.matching(gpu, snapshot["cards"]) for gpu in named)


def read(variable: str, value: str, snapshot: Snapshot) -> Request:
    if problem := snapshot["settings_error"] or snapshot["table_error"]:
        refusal = SwarmhookError(*problem)
        refusal.is_worth_a_wait = True
        raise refusal
    if variable not in snapshot["gpu_variables"]:
        raise _unlisted(variable, value, snapshot)
    items = [item for item in ids.split_list(value) if not ids.is_amd(item)]
    if not items:
        raise SwarmhookError(f"{variable} is empty", _ACCEPTED)
    count = ids.whole_number(value.strip())
    if count == 0:
        raise SwarmhookError(f"{variable}=0 asks for nothing (a number is a count, not an index)", _ACCEPTED)
    if count:
        return Request(variable, [], count)
    if variable in snapshot["pools"] and not snapshot["pools"][variable]["is_of_gpus"]:
        raise SwarmhookError(f"{variable} holds {quoted(value)}", "give a count: only the node chooses a device")
    return Request(variable, list(dict.fromkeys(_unit(variable, item, snapshot) for item in items)))


def _unlisted(variable: str, value: str, snapshot: Snapshot) -> SwarmhookError:
    problem = f"{brief(variable)}={brief(value)} asks for a GPU but is not listed in swarm-resources in {paths.CONFIG}"
    pools = snapshot["pools"]
    usable = [name for name in snapshot["gpu_variables"] if name in pools and pools[name]["slots"]]
    if usable and variable not in pools:
        return SwarmhookError(problem, f"add it there, or use one that this node has: {', '.join(usable)}")
    return SwarmhookError(problem, "add it there, or run 'swarmhook configure' on this node")


def _unit(variable: str, item: str, snapshot: Snapshot) -> str:
    """The unit with its full UUID. A card that has left the node keeps its name, and the allocator replaces it."""
    name, slot = ids.parse_unit(item)
    if name in snapshot["cards"] and ids.is_gpu(name):
        return ids.unit_of(name, slot)
    holds = f"{variable} holds {quoted(item)}"
    if not ids.looks_like_gpu(name):
        raise SwarmhookError(f"{holds}, which is not a GPU UUID", _ACCEPTED)
    if ":" in name:
        raise SwarmhookError(f"{holds}, whose slot is not a number", f"write a slot as {ids.unit_of('UUID', 0)}")

    found = ids.matching(name, snapshot["cards"])
    if len(found) > 1:
        fix = "write more of the UUID, or run 'sudo swarmhook configure' if daemon.json has this short form"
        raise SwarmhookError(f"{holds}, which is the start of {len(found)} GPUs' UUIDs", fix)
    if found:
        return ids.unit_of(found[0], slot)
    if len(name) < _SHORTEST_PREFIX:
        raise UnknownGpuError(f"{holds}, which is not a GPU on this node", "'swarmhook status --json' lists the UUIDs")
    return ids.unit_of(name, slot)
