"""What a container's environment reserves. Pure."""

from __future__ import annotations

from . import ids, paths
from .errors import SwarmhookError, UnknownGpuError, brief, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Snapshot

_RECONFIGURE = "run 'swarmhook configure --restart' on this node"
_ACCEPTED = "it must hold GPU UUIDs or a count of 1 or more"


class Request:
    """One variable's demand: particular units, or a count of any."""

    def __init__(self, variable: str, units: list[str], count: int = 0) -> None:
        self.variable = variable
        self.units = units
        self.count = count


def read_requests(env: dict[str, str], snapshot: Snapshot) -> list[Request]:
    listed = snapshot["settings"]["gpu_variables"]
    for variable, value in env.items():
        if variable not in listed and _means_gpus(variable, value, snapshot):
            if snapshot["settings_error"]:
                raise SwarmhookError(*snapshot["settings_error"])
            raise _unlisted(variable, value, snapshot)
    return [_parse(variable, env[variable], snapshot) for variable in listed if variable in env]


def _means_gpus(variable: str, value: str, snapshot: Snapshot) -> bool:
    if variable in snapshot["pools"]:
        return True
    if not variable.startswith(ids.VARIABLE_PREFIX):
        return False
    if any(ids.looks_like_gpu(item) or ids.gpu_of(item) in snapshot["gpus"] for item in ids.split_list(value)):
        return True
    kind = variable.removeprefix(ids.VARIABLE_PREFIX)
    return (ids.is_generic_kind(kind) or ids.is_model_kind(kind)) and variable not in snapshot["other_resources"]


def _unlisted(variable: str, value: str, snapshot: Snapshot) -> SwarmhookError:
    problem = f"{brief(variable)}={brief(value)} asks for a GPU but is not listed in swarm-resources in {paths.CONFIG}"
    usable = [name for name in snapshot["settings"]["gpu_variables"] if snapshot["pools"].get(name)]
    if usable and variable not in snapshot["pools"]:
        return SwarmhookError(problem, f"add it there, or use one that this node has: {', '.join(usable)}")
    return SwarmhookError(problem, "add it there, or run 'swarmhook configure' on this node")


def _parse(variable: str, value: str, snapshot: Snapshot) -> Request:
    items = list(dict.fromkeys(ids.split_list(value)))
    if not items:
        raise SwarmhookError(f"{variable} is empty", _ACCEPTED)
    count = ids.whole_number(value.strip())
    if count == 0:
        raise SwarmhookError(f"{variable}=0 asks for no GPU (a number is a count, not an index)", _ACCEPTED)
    if count:
        return Request(variable, [], count)
    return Request(variable, list(dict.fromkeys(_unit(variable, item, snapshot) for item in items)))


def _unit(variable: str, item: str, snapshot: Snapshot) -> str:
    name, has_slot, slot_text = item.partition("::")
    slot = ids.whole_number(slot_text)
    holds = f"{variable} holds {quoted(item)}"
    if has_slot and slot is None:
        raise SwarmhookError(f"{holds}, whose slot is not a number", "write a slot as UUID::0")

    gpus = snapshot["gpus"]
    # With no word from NVML or the files, NVIDIA's runtime is left to judge a well-formed UUID.
    unverifiable = not gpus and not snapshot["complete"] and ids.is_full_uuid(name)
    found = [name] if name in gpus or unverifiable else ids.matching(name, gpus)
    if len(found) > 1:
        raise SwarmhookError(f"{holds}, which is the start of {len(found)} GPUs' UUIDs", _RECONFIGURE)
    if not found and ids.looks_like_gpu(name):
        raise UnknownGpuError(f"{holds}, which is not a GPU on this node", _RECONFIGURE)
    if not found:
        raise SwarmhookError(f"{holds}, which is not a GPU UUID", _ACCEPTED)
    if not unverifiable and gpus[found[0]]["partitioned"]:
        raise UnknownGpuError(f"{holds}, a card that is in MIG mode", f"{_RECONFIGURE} to advertise its slices")
    return f"{found[0]}::{slot}" if has_slot else found[0]
