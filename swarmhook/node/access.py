"""Which cards each running container can open, going by the spec that runc was given."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from swarmhook.runtime import device_nodes, docker_records, files, ids, leases, recovery, routes, spec
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.runtime.requirements import is_legacy_image
from swarmhook.runtime.shapes import Device, Json, Lease

from .survey import Survey
from .table import Table

# How a container came by its cards.
# "image": NVIDIA_VISIBLE_DEVICES, as CUDA images set it. "monitoring": it opted out with SWARMHOOK_UNRESERVED=allow.
Way = Literal["gpus", "device", "privileged", "image", "monitoring"]

NEEDS_ROOT = Problem("only root can see the containers that have a GPU with no reservation", "run this with sudo")


@dataclass(frozen=True)
class Access:
    container: str
    way: Way
    gpus: list[str]  # UUIDs, reserved or not
    by_hook: bool  # NVIDIA's hook opened the way, and neither runc nor systemd knows of it
    numbers: list[str]  # of the driver's nodes that runc allowed, as MAJOR:MINOR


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
    # Under userns-remap the folder's name has the remapped ids after it.
    folders = [found for usual in recovery.DOCKER_BUNDLES for found in glob.glob(glob.escape(root + usual) + "*")]
    folders += [os.path.dirname(lease["bundle"]) for lease in live]
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        for name in files.names_in(folder):
            if os.path.exists(f"{folder}/{name}/{leases.PID_FILE}"):
                yield f"{folder}/{name}"


def _access(container: str, document: Json, node: Survey) -> Access | None:
    env = spec.environment(document)
    is_privileged = device_nodes.may_open_any_device(document)
    allowed = _allowed_by_rules(document, node.table)
    from_hook = _given_by_hook(document, env, node)
    devices = list(node.table.devices.values()) if is_privileged else [*allowed, *from_hook]
    gpus = list(dict.fromkeys(device["uuid"] for device in devices if device["uuid"]))
    if not gpus:
        return None

    way: Way
    if routes.opts_out(env):
        way = "monitoring"
    elif is_privileged:
        way = "privileged"
    else:
        way = _way_by_flags(container, document, env)
    # A slice also needs capability nodes, which only the hook allows.
    by_hook = not is_privileged and any(device not in allowed for device in from_hook)
    return Access(container, way, gpus, by_hook, [] if is_privileged else _driver_numbers(document))


def _allowed_by_rules(document: Json, table: Table) -> list[Device]:
    """A container that may make device nodes needs nothing but the rule."""
    rules = spec.view(document, "linux", "resources").get("devices") or ()
    minors = {
        rule.get("minor")
        for rule in rules
        if rule.get("allow") and rule.get("major") == device_nodes.NVIDIA_MAJOR and "r" in str(rule.get("access"))
    }
    has_every_minor = bool(minors & {None, -1})
    cards = [device for device in table.devices.values() if not device["parent"]]
    return [card for card in cards if has_every_minor or card["minor"] in minors]


def _given_by_hook(document: Json, env: dict[str, str], node: Survey) -> list[Device]:
    hooks = spec.view(document, "hooks").get("prestart") or ()
    has_our_hook = any(hook.get("path") == node.settings.hook_path for hook in hooks)
    if not routes.has_nvidia_hook(document) and not has_our_hook:
        return []
    if node.settings.runtime["hardened"] and not _is_trusted(document):
        return []
    names = ids.split_list(env.get(routes.VISIBLE_DEVICES, "all" if is_legacy_image(env) else ""))
    if "all" in names:
        return list(node.table.devices.values())
    return [device for name in names for device in node.table.named(name)]


def _is_trusted(document: Json) -> bool:
    """A hardened toolkit heeds the variable only with this capability, or in a container that swarmhook served."""
    capabilities = spec.view(document, "process", "capabilities").get("bounding") or ()
    return "CAP_SYS_ADMIN" in capabilities or routes.UNITS_ANNOTATION in spec.view(document, "annotations")


def _way_by_flags(container: str, document: Json, env: dict[str, str]) -> Way:
    """NVIDIA's runtime leaves the same spec for each of these, so only Docker's record tells them apart."""
    flags = docker_records.read(document, container, container, "hostconfig.json")
    requests = flags.get("DeviceRequests") or ()
    if any(request.get("Driver") != "cdi" for request in requests):
        return "gpus"
    names_a_card = any("nvidia" in str(device.get("PathOnHost")) for device in flags.get("Devices") or ())
    asks_by_variable = routes.VISIBLE_DEVICES in env or is_legacy_image(env)
    if requests or names_a_card or flags.get("DeviceCgroupRules") or not asks_by_variable:
        return "device"
    return "image"


def _driver_numbers(document: Json) -> list[str]:
    nodes = spec.view(document, "linux").get("devices") or ()
    ours = [node for node in nodes if node.get("major") == device_nodes.NVIDIA_MAJOR or "/nvidia" in node["path"]]
    return [f"{node.get('major')}:{node.get('minor', 0)}" for node in ours]
