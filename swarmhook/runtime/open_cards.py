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

    from swarmhook.base.shapes import CardRow, Json

    from .allocator import Holdings

    Devices = dict[str, CardRow]

# The spec of such a container has one of these.
MENTIONS = ("nvidia", f'"major":{device_nodes.NVIDIA_MAJOR}')
_ALL = -1  # Docker's count for `--gpus all`
_TO_WATCH = f"a container that only watches the GPUs may set {toolkit.OPT_OUT}=allow"


class Wish:
    """What the flags ask for: so many cards or all of them, and particular ones by index or UUID."""

    def __init__(self, count: int, names: list[str], *, by_hook: bool, only_watches: bool) -> None:
        self.count = count
        self.names = names
        self.by_hook = by_hook  # as before Docker 29.2, which puts the device nodes into the spec itself
        self.only_watches = only_watches


def wish_in(container_id: str, document: Json, devices: Devices) -> Wish | None:
    """None if neither flag was used. The spec makes a count look like an index, so Docker's own record is read."""
    env = spec.environment(document)
    in_variable = [
        name for name in ids.split_list(env.get(toolkit.VISIBLE_DEVICES, "")) if name not in ("void", "none")
    ]
    by_hook = toolkit.has_nvidia_hook(document) and bool(in_variable)
    minors = device_nodes.card_minors_in(document)
    if not by_hook and not minors:
        return None

    flags = docker_records.read(document, container_id, "hostconfig.json")
    requests = [request for request in flags.get("DeviceRequests") or () if _is_for_nvidia(request)]
    counts = [request.get("Count") or 0 for request in requests]
    names = [name for request in requests for name in _names_in(request)]
    if by_hook and not requests:
        names = in_variable
    if device_nodes.may_open_any_device(document):
        minors = []  # a privileged container has every node, and did not ask for them
    elif flags and not by_hook and (requests or not flags.get("Devices")):
        host_paths = [device.get("PathOnHost") for device in flags.get("Devices") or ()]
        minors = [minor for minor in minors if f"/dev/nvidia{minor}" in host_paths]
    names += [uuid for uuid, device in devices.items() if device["minor"] in minors and not device["parent"]]

    count = _ALL if _ALL in counts or "all" in names else sum(counts)
    if not count and not names:
        return None
    capabilities = {name for request in requests for name in _capabilities_in(request)} - {"gpu"}
    only_watches = capabilities == {"utility"} if capabilities else toolkit.only_watches(env)
    return Wish(count, [name for name in names if name != "all"], by_hook=by_hook, only_watches=only_watches)


def _is_for_nvidia(request: Json) -> bool:
    return request.get("Driver") in (None, "", "nvidia") or bool(request.get("Driver") == "cdi" and _names_in(request))


def _names_in(request: Json) -> list[str]:
    """Compose can put several ids into one entry, and a CDI name has its vendor and kind in front."""
    entries = ids.split_list(",".join(request.get("DeviceIDs") or ()))
    return [entry.rpartition("=")[2] for entry in entries if "/" not in entry or "nvidia.com/gpu=" in entry]


def _capabilities_in(request: Json) -> list[str]:
    return [name for alternative in request.get("Capabilities") or () for name in alternative]


def held_by(container_id: str, document: Json, devices: Devices) -> list[str]:
    """The cards of a running container. Where swarmhook did not choose them, Docker took the first for a count."""
    if chosen := spec.view(document, "annotations").get(toolkit.OPEN_CARDS_ANNOTATION):
        return ids.split_list(str(chosen))
    wish = wish_in(container_id, document, devices)
    if not wish or wish.only_watches or toolkit.opts_out(spec.environment(document)):
        return []
    if wish.count == _ALL:
        return usable(devices)
    names = [*wish.names, *map(str, range(min(wish.count, len(devices))))]
    return list(dict.fromkeys(gpu for name in names for gpu in _behind(name, devices)))


def usable(devices: Devices) -> list[str]:
    """A card in MIG mode works only through its slices."""
    partitioned = {device["parent"] for device in devices.values()}
    return [uuid for uuid, device in devices.items() if uuid not in partitioned and device["state"] != "partitioned"]


def _behind(name: str, devices: Devices) -> list[str]:
    """The GPU that an index or a UUID means, or its slices. Nothing if it means no single one."""
    found = [uuid for uuid, device in devices.items() if device["index"] == name] or ids.matching(name, devices)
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

    def choose(self, wish: Wish) -> list[str]:
        gpus = named(wish.names, self._devices)
        for gpu in gpus:
            # A card is often excluded from swarm so that it can be used by name.
            is_kept_for_this = self._devices[gpu]["state"] == "excluded" and not self._holdings.reservers(gpu)
            if not self._is_open(gpu) and not is_kept_for_this:
                fix = f"use --gpus 1 for an open GPU; {_TO_WATCH}"
                raise self._refusal(f"it asks for a GPU by name, but {self.why_closed([gpu])}", fix, [gpu])

        others = [gpu for gpu in usable(self._devices) if self._is_open(gpu) and gpu not in gpus]
        if wish.count == _ALL:
            gpus += others
        else:
            others.sort(key=lambda gpu: (bool(self._devices[gpu]["parent"]), len(self._holdings.sharers(gpu))))
            gpus += others[: max(wish.count - len(gpus), 0)]
        if len(gpus) < max(wish.count, 1):
            raise self._too_few(wish, gpus)
        return gpus

    def _is_open(self, gpu: str) -> bool:
        return self._devices[gpu]["state"] == "ready" and not self._holdings.reservers(gpu)

    def _too_few(self, wish: Wish, found: list[str]) -> SwarmhookError:
        closed = [gpu for gpu in usable(self._devices) if gpu not in found]
        wanted = "every open GPU" if wish.count == _ALL else counted(wish.count, "GPU")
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
