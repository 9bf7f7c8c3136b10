"""Which cards `docker run --gpus` and `--device` get: open ones, which are ready and have no reservation on them.

Such containers share an open card with one another, and keep reservations off it while they run.
"""

from __future__ import annotations

from swarmhook.base import ids
from swarmhook.base.errors import SwarmhookError, UnknownGpuError
from swarmhook.base.words import counted, listed, quoted

from . import device_nodes, docker_records, spec, toolkit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Literal

    from swarmhook.base.shapes import CardRow, Json

    from .allocator import Holdings

    Devices = dict[str, CardRow]
    # Docker has added NVIDIA's hook, as it does before 29.2, or the device nodes. Or there is only the variable,
    # with or without a reservation of 0.
    Origin = Literal["hook", "nodes", "variable", "zero"]

# The spec of such a container has one of these.
MENTIONS = ("nvidia", f'"major":{device_nodes.NVIDIA_MAJOR}')
ALL = -1  # Docker's count for `--gpus all`
_TO_WATCH = f"a container that only watches the GPUs may set {toolkit.OPT_OUT}=allow"


class Request:
    """What a container asks for without a reservation: so many cards or all, and particular ones by index or UUID."""

    def __init__(self, count: int, names: list[str], made_by: Origin) -> None:
        self.count = ALL if "all" in names else count
        self.names = [name for name in names if name != "all"]
        self.made_by = made_by


def request_in(document: Json, flags: Json, devices: Devices) -> Request | None:
    """What --gpus or --device ask for. The spec makes a count look like an index, so Docker's `flags` are read."""
    all_requests = flags.get("DeviceRequests") or ()
    requests = [request for request in all_requests if _is_for_nvidia(request)]
    counts = [request.get("Count") or 0 for request in requests]
    count = ALL if ALL in counts else sum(counts)
    names = [name for request in requests for name in _names_in(request)]
    # A privileged container has every node, and did not ask for them.
    minors = [] if device_nodes.may_open_any_device(document) else device_nodes.card_minors_in(document)
    in_variable = toolkit.named_in_variable(spec.environment(document))

    # A hook that no flag explains was added by NVIDIA's runtime, for the variable alone.
    has_dockers_hook = toolkit.has_nvidia_hook(document) and bool(all_requests or not flags)
    made_by: Origin = "hook" if in_variable and has_dockers_hook else "nodes"
    if made_by == "hook":
        # For a request with no count and no id, Docker leaves the image's own variable to NVIDIA's hook.
        names = names if count or names else in_variable
    elif not device_nodes.card_minors_in(document):
        return None
    elif all_requests and not (requests and all(name == "all" or _behind(name, devices) for name in names)):
        count, names = 0, []  # a CDI spec may call a card anything, so the nodes have to tell which it got
    elif flags and (requests or not flags.get("Devices")):
        host_paths = [device.get("PathOnHost") for device in flags.get("Devices") or ()]
        minors = [minor for minor in minors if f"/dev/nvidia{minor}" in host_paths]
    names += _with_minors(minors, devices)
    return Request(count, names, made_by) if count or names else None


def flags_of(container_id: str, document: Json) -> Json:
    """Docker's record of --gpus and --device. It is read only where the spec shows a trace of them."""
    if not toolkit.has_nvidia_hook(document) and not device_nodes.card_minors_in(document):
        return {}
    return docker_records.read(document, container_id, "hostconfig.json")


def only_watches(document: Json, record: Json, flags: Json) -> bool:
    """Whether it asks only to watch the GPUs.

    From Docker 29.2 the capabilities of --gpus do not reach the spec, so they are taken from its `flags`.
    """
    requests = [request for request in flags.get("DeviceRequests") or () if _is_for_nvidia(request)]
    capabilities = {name for request in requests for name in _capabilities_in(request)} - {"gpu", "nvidia"}
    return toolkit.only_watches(spec.environment(document), docker_records.image_in(record), capabilities)


def _with_minors(minors: list[int], devices: Devices) -> list[str]:
    return [uuid for uuid, device in devices.items() if device["minor"] in minors and not device["parent"]]


def _is_for_nvidia(request: Json) -> bool:
    """Whether the request is for NVIDIA's cards. Docker 29.2 added the drivers nvidia.cdi and nvidia.runtime-hook."""
    driver = str(request.get("Driver") or "nvidia")
    return driver.partition(".")[0] == "nvidia" or (driver == "cdi" and bool(_names_in(request)))


def _names_in(request: Json) -> list[str]:
    """The cards that a request names.

    Compose can put several into one entry, and a CDI name has its vendor and kind in front.
    """
    entries = ids.split_list(",".join(request.get("DeviceIDs") or ()))
    return [entry.rpartition("=")[2] for entry in entries if "/" not in entry or "nvidia.com/gpu=" in entry]


def _capabilities_in(request: Json) -> list[str]:
    return [name for alternative in request.get("Capabilities") or () for name in alternative]


def held_by(container_id: str, document: Json, devices: Devices, policy: str) -> list[str]:
    """The cards of a running container. Where swarmhook did not choose them, Docker took the first for a count."""
    if chosen := spec.view(document, "annotations").get(toolkit.OPEN_CARDS_ANNOTATION):
        return ids.split_list(str(chosen))
    flags = flags_of(container_id, document)
    request = request_in(document, flags, devices)
    if not request and toolkit.takes_open_cards(spec.environment(document), policy):
        request = request_in(document, {}, devices)  # NVIDIA's runtime has served its variable
    if not request or only_watches(document, docker_records.read(document, container_id), flags):
        return []
    if request.count == ALL:
        return usable(devices)
    names = [*request.names, *map(str, range(min(request.count, len(devices))))]
    return list(dict.fromkeys(gpu for name in names for gpu in _behind(name, devices)))


def usable(devices: Devices) -> list[str]:
    """The cards and slices that can do work. A card in MIG mode works only through its slices."""
    partitioned = {device["parent"] for device in devices.values()}
    return [uuid for uuid, device in devices.items() if uuid not in partitioned and device["state"] != "partitioned"]


def _behind(name: str, devices: Devices) -> list[str]:
    """The GPU that an index or a UUID means, or its slices. Nothing if it means no single one."""
    index = name.removeprefix("gpu").removeprefix("mig")  # as a CDI spec names it under the strategy type-index
    found = [uuid for uuid, device in devices.items() if index and device["index"] == index] or ids.matching(
        name, devices
    )
    if len(found) != 1:
        return []
    return [uuid for uuid, device in devices.items() if device["parent"] == found[0]] or found


def named(names: list[str], devices: Devices) -> list[str]:
    gpus = []
    for name in names:
        found = _behind(name, devices)
        if not found:
            problem = f"it asks for the GPU {quoted(name)}, which names no single GPU on this node"
            raise UnknownGpuError(problem, "give an index or a UUID from 'swarmhook status', or all")
        gpus += found
    return list(dict.fromkeys(gpus))


class Chooser:
    def __init__(self, devices: Devices, holdings: Holdings, describe: Callable[[str], str]) -> None:
        """`describe` gives a container's name for its id."""
        self._devices = devices
        self._holdings = holdings
        self._describe = describe

    def choose(self, request: Request) -> list[str]:
        gpus = named(request.names, self._devices)
        for gpu in gpus:
            # A card is often excluded from swarm so that it can be used by name.
            is_kept_for_this = self._devices[gpu]["state"] == "excluded" and not self._holdings.reservers(gpu)
            if not self._is_open(gpu) and not is_kept_for_this:
                fix = f"use --gpus 1 for an open GPU; {_TO_WATCH}"
                raise self._refusal(f"it asks for a GPU by name, but {self.why_closed([gpu])}", fix, [gpu])

        others = [gpu for gpu in usable(self._devices) if self._is_open(gpu) and gpu not in gpus]
        if request.count == ALL:
            gpus += others
        else:
            others.sort(key=lambda gpu: (bool(self._devices[gpu]["parent"]), len(self._holdings.sharers(gpu))))
            gpus += others[: max(request.count - len(gpus), 0)]
        if len(gpus) < max(request.count, 1):
            raise self._too_few(request, gpus)
        return gpus

    def has_any_open(self) -> bool:
        return any(map(self._is_open, usable(self._devices)))

    def _is_open(self, gpu: str) -> bool:
        return self._devices[gpu]["state"] == "ready" and not self._holdings.reservers(gpu)

    def _too_few(self, request: Request, found: list[str]) -> SwarmhookError:
        closed = [gpu for gpu in usable(self._devices) if gpu not in found]
        wanted = "every open GPU" if request.count == ALL else counted(request.count, "GPU")
        message = f"it asks for {wanted}, and this node has {len(found)} that no reservation is on"
        if closed:
            message += f" ({self.why_closed(closed)})"
        return self._refusal(message, f"ask for fewer, or run it elsewhere; {_TO_WATCH}", closed)

    def _refusal(self, message: str, fix: str, closed: list[str]) -> SwarmhookError:
        is_certain = closed and all(self._holdings.reservers(gpu) for gpu in closed)
        return SwarmhookError(message, fix) if is_certain else UnknownGpuError(message, fix)

    def why_closed(self, gpus: list[str]) -> str:
        from .refusals import condition, short_name

        reasons = []
        for gpu in gpus:
            device = self._devices[gpu]
            holders = listed([self._describe(container) for container in self._holdings.reservers(gpu)])
            reasons.append(f"{short_name(device)} {f'is held by {holders}' if holders else condition(device)}")
        return listed(reasons, 8)
