"""Everyone on a card: those who hold it, and those who can or do use it with no reservation."""

import os
import pwd
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from swarmhook.base import files, ids, limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.labels import OWNER_LABEL
from swarmhook.base.shapes import Json, Lease
from swarmhook.engine.containers import Container
from swarmhook.nvidia.gpus import Gpu
from swarmhook.runtime import device_nodes, docker_records, leases, open_cards, recovery, spec, toolkit
from swarmhook.runtime.image_needs import is_legacy_image

from .cards import Card, Holder, Process, User
from .survey import Survey
from .table import Table

# How a container came by its cards.
# "image": NVIDIA_VISIBLE_DEVICES, as CUDA images set it.
# "monitoring": it opted out, is a known exporter, or asks only for the utility capability.
Way = Literal["gpus", "device", "privileged", "image", "monitoring"]

NEEDS_ROOT = Problem(
    "only root can see the containers that have a GPU with no reservation", "run this with sudo", "skip"
)


@dataclass(frozen=True)
class Access:
    container: str
    way: Way
    gpus: list[str]  # UUIDs, reserved or not
    by_hook: bool  # NVIDIA's hook opened the way, and neither runc nor systemd knows of it
    numbers: list[str]  # of the driver's nodes that runc allowed, as MAJOR:MINOR
    variables: list[str]  # swarm's, in its environment


def may_look(root: str) -> bool:
    return bool(root) or os.geteuid() == 0


def of_running_containers(node: Survey, live: list[Lease]) -> list[Access]:
    """Those that can open a GPU. It asks neither Docker nor the driver."""
    found = []
    for bundle in _running_bundles(node.root, live):
        try:
            document = spec.load(f"{bundle}/config.json")
        except (OSError, SwarmhookError):
            continue  # it has just ended
        if access := _access(os.path.basename(bundle), document, node):
            found.append(access)
    return found


def _running_bundles(root: str, live: list[Lease]) -> Iterator[str]:
    folders = recovery.bundle_folders(root)
    folders += [os.path.dirname(lease["bundle"]) for lease in live]
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        for name in files.names_in(folder):
            if leases.running_pid(f"{folder}/{name}"):
                yield f"{folder}/{name}"


def lost_by_docker(root: str, live: list[Lease], listed: Mapping[str, Container]) -> dict[str, int]:
    """The pid of each container that runs unknown to Docker, which ended before it had recorded the start."""
    folders = set(map(os.path.realpath, recovery.bundle_folders(root)))
    lost = {}
    for lease in filter(leases.has_outlived_docker, live):
        container = lease["container"]
        if os.path.dirname(lease["bundle"]) in folders and not (container in listed and listed[container].is_running):
            pid = leases.running_pid(lease["bundle"])
            if _process(root, pid, None).container == container:
                lost[container] = pid
    return lost


def _access(container: str, document: Json, node: Survey) -> Access | None:
    env = spec.environment(document)
    is_privileged = device_nodes.may_open_any_device(document)
    allowed = _allowed_by_rules(document, node.table)
    from_hook = _given_by_hook(document, env, node)
    devices = list(node.table.gpus.values()) if is_privileged else [*allowed, *from_hook]
    gpus = list(dict.fromkeys(device.uuid for device in devices if device.uuid))
    if not gpus:
        return None

    flags = docker_records.read(document, container, "hostconfig.json")
    record = docker_records.read(document, container)
    is_trusted = toolkit.opts_out(env) or toolkit.is_exporter(docker_records.image_in(record))
    way: Way
    if is_trusted or (open_cards.only_watches(document, record, flags) and not is_privileged):
        way = "monitoring"
    elif is_privileged:
        way = "privileged"
    else:
        way = _way_by_flags(flags, env)
    # A slice also needs capability nodes, which only the hook allows.
    by_hook = not is_privileged and any(device not in allowed for device in from_hook)
    variables = [name for name in env if name.startswith(ids.VARIABLE_PREFIX)]
    return Access(container, way, gpus, by_hook, [] if is_privileged else _driver_numbers(document), variables)


def _allowed_by_rules(document: Json, table: Table) -> list[Card]:
    """A container that may make device nodes needs nothing but the rule."""
    rules = spec.view(document, "linux", "resources").get("devices") or ()
    minors = {
        rule.get("minor")
        for rule in rules
        if rule.get("allow") and rule.get("major") == device_nodes.NVIDIA_MAJOR and "r" in str(rule.get("access"))
    }
    has_every_minor = bool(minors & {None, -1})
    cards = [device for device in table.gpus.values() if not device.parent]
    return [card for card in cards if has_every_minor or card.minor in minors]


def _given_by_hook(document: Json, env: dict[str, str], node: Survey) -> list[Card]:
    hooks = spec.view(document, "hooks").get("prestart") or ()
    has_our_hook = any(hook.get("path") == node.settings.hook_path for hook in hooks)
    if not toolkit.has_nvidia_hook(document) and not has_our_hook:
        return []
    if node.settings.runtime["hardened"] and not _is_trusted(document):
        return []
    names = toolkit.named_in_variable(env)
    if "all" in names:
        return list(node.table.gpus.values())
    return [device for name in names for device in node.table.named(name)]


def _is_trusted(document: Json) -> bool:
    """A hardened toolkit heeds the variable only with this capability, or in a container that swarmhook served."""
    capabilities = spec.view(document, "process", "capabilities").get("bounding") or ()
    return "CAP_SYS_ADMIN" in capabilities or toolkit.UNITS_ANNOTATION in spec.view(document, "annotations")


def _way_by_flags(flags: Json, env: dict[str, str]) -> Way:
    """NVIDIA's runtime leaves the same spec for each of these, so only Docker's record tells them apart."""
    requests = flags.get("DeviceRequests") or ()
    if any(request.get("Driver") != "cdi" for request in requests):
        return "gpus"
    names_a_card = any("nvidia" in str(device.get("PathOnHost")) for device in flags.get("Devices") or ())
    asks_by_variable = toolkit.VISIBLE_DEVICES in env or is_legacy_image(env)
    if requests or names_a_card or flags.get("DeviceCgroupRules") or not asks_by_variable:
        return "device"
    return "image"


def _driver_numbers(document: Json) -> list[str]:
    nodes = spec.view(document, "linux").get("devices") or ()
    ours = [node for node in nodes if node.get("major") == device_nodes.NVIDIA_MAJOR or "/nvidia" in node["path"]]
    return [f"{node.get('major')}:{node.get('minor', 0)}" for node in ours]


# Under either cgroup driver, and whatever the parent, the container's id is somewhere in the cgroup's path.
_CONTAINER_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_PROC_FILE_LIMIT = 64 * limits.KIB


@dataclass(frozen=True)
class Occupants:
    leases: list[Lease]
    accesses: list[Access]
    containers: Mapping[str, Container]  # empty where Docker could not be asked
    lost_pids: Mapping[str, int]  # by container

    def holders_of(self, card: Card) -> list[Holder]:
        holders = []
        for lease in sorted(self.leases, key=lambda lease: lease["units"]):
            units = [unit for unit in lease["units"] if ids.gpu_of(unit) == card.uuid]
            if not units:
                continue
            container = self.container(lease["container"])
            holder = Holder(
                container=container.id,
                name=container.name,
                service=container.service,
                stack=container.stack,
                task=container.task,
                owner=container.labels.get(OWNER_LABEL, ""),
                slots=max(card.slots, 1) if card.uuid in units else len(units),
                since=lease["since"],
                memory_mib=lease["memory_mib"],
                memory_used_mib=_memory_of(container.id, card),
                is_open=bool(lease.get("is_open")),
                lost_pid=self.lost_pids.get(container.id, 0),
                units=units,
            )
            holders.append(holder)
        return holders

    def users_of(self, card: Card, family: set[str], only_drawing: Collection[int]) -> list[User]:
        """`family` has the card and its slices. Whoever holds a slice has the card's own node too."""
        entitled = {lease["container"] for lease in self.leases if family.intersection(ids.gpus_of(lease["units"]))}
        processes = card.processes or []
        routes: dict[str, str] = {each.container: "process" for each in processes if each.container}
        routes.update({each.container: each.way for each in self.accesses if card.uuid in each.gpus})
        inside = []
        for container in map(self.container, routes.keys() - entitled):
            user = User(routes[container.id], container.id, container.short_name, container.service)
            user.memory_used_mib = _memory_of(container.id, card)
            if own := [each for each in processes if each.container == container.id]:
                largest = max(own, key=lambda each: each.memory_used_mib or 0)
                user.pid, user.user, user.command = largest.pid, largest.user, largest.command
            inside.append(user)
        outside = []
        for each in (process for process in processes if not process.container):
            route = "display" if each.pid in only_drawing else "process"
            outside.append(User(route, "", "", "", each.pid, each.user, each.command, each.memory_used_mib))
        return [*sorted(inside, key=lambda user: user.name), *outside]

    def nodes_of(self, holder: str) -> list[Json]:
        """The device nodes that it was given at its start."""
        bundle = next(lease["bundle"] for lease in self.leases if lease["container"] == holder)
        with suppress(OSError, SwarmhookError):
            return list(spec.view(spec.load(f"{bundle}/config.json"), "linux").get("devices") or ())
        return []

    def container(self, container_id: str) -> Container:
        return self.containers.get(container_id) or Container(container_id)


def _memory_of(container: str, card: Card) -> int | None:
    """Unknown if that of any of its processes is. A process that cannot be identified could be anyone's."""
    if card.processes is None or any(not process.user for process in card.processes):
        return None
    amounts = [process.memory_used_mib for process in card.processes if process.container == container]
    return None if None in amounts else sum(filter(None, amounts))


def processes_on(root: str, gpu: Gpu) -> list[Process] | None:
    """The driver tells only their pids."""
    return None if gpu.processes is None else [_process(root, pid, memory_mib) for pid, memory_mib in gpu.processes]


def _process(root: str, pid: int, memory_mib: int | None) -> Process:
    status = _text(f"{root}/proc/{pid}/status")
    uid = re.search(r"^Uid:\s+(\d+)", status, re.M)
    name = re.search(r"^Name:\t(.*)$", status, re.M)
    # The outermost is the one that this node's Docker started.
    container = _CONTAINER_ID.search(_text(f"{root}/proc/{pid}/cgroup"))
    return Process(
        pid,
        memory_mib,
        container=container[0] if container else "",
        user=_user_name(int(uid[1])) if uid else "",
        command=name[1] if name else "",
    )


def _text(path: str) -> str:
    with suppress(OSError, SwarmhookError):
        return files.read(path, _PROC_FILE_LIMIT).decode(errors="replace")
    return ""


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
