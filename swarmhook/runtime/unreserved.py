"""What a container gets if it reserves no GPU."""

from __future__ import annotations

from . import cdi, device_nodes, ids, injection, programs, routes
from .decision import Decision
from .errors import SwarmhookError, quoted
from .spec import set_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .container import Container
    from .shapes import Snapshot

_RESERVE = f"reserve one with -e {ids.ANY_GPU}=1, or in a service with --generic-resource"


def decide(container: Container, snapshot: Snapshot) -> Decision:
    spec, env, settings = container.spec, container.env, snapshot["settings"]
    is_denied = settings["unreserved"] != "allow" and not routes.opts_out(env)
    asks = routes.asks_toolkit_for_gpus(spec, env, settings)
    # Before any runtime has seen the spec, only `docker run --gpus` can have put NVIDIA's hook there.
    used_gpus_flag = asks and not container.is_hook and routes.has_nvidia_hook(spec)

    if is_denied and settings["unreserved"] == "deny-all" and (used_gpus_flag or _was_given_gpus(container, snapshot)):
        raise SwarmhookError(
            'this node has unreserved = "deny-all", so --gpus and --device cannot take a GPU that a task may hold',
            f"use -e {ids.ANY_GPU}=1 for a free GPU, or -e {routes.OPT_OUT}=allow for a monitoring container",
        )
    if not asks:
        return _without_gpus(container, snapshot, "it reserves no GPU and asks NVIDIA's runtime for none")
    if is_denied and not used_gpus_flag:
        return _denied(container, snapshot)
    if snapshot["settings_error"]:
        return _with_broken_settings(container, snapshot)
    if used_gpus_flag and not snapshot["nvidia_was_default"]:
        return Decision("runc", "it uses --gpus, which NVIDIA's hook serves as it did before swarmhook")
    if container.is_hook or programs.find(programs.NVIDIA_RUNTIME):
        return Decision("nvidia", "it reserves no GPU, so NVIDIA's runtime decides what it sees")
    if routes.opts_out(env):
        return _opted_out_through_cdi(container, snapshot)
    return Decision("runc", "it reserves no GPU, and NVIDIA's runtime is not installed")


def _was_given_gpus(container: Container, snapshot: Snapshot) -> bool:
    """From Docker 29.2, --gpus arrives as device nodes. A privileged container has every node, and did not ask."""
    if container.is_hook or device_nodes.may_open_any_device(container.spec):
        return False
    return bool(device_nodes.gpu_nodes_in(container.spec, snapshot["cdi"]))


def _without_gpus(container: Container, snapshot: Snapshot, reason: str) -> Decision:
    """NVIDIA's runtime also serves other vendors' CDI annotations."""
    can_hand_over = not container.is_hook and not snapshot["settings_error"]
    others = routes.other_vendors_devices(container.spec, snapshot["settings"])
    if others and can_hand_over and programs.find(programs.NVIDIA_RUNTIME):
        return Decision("nvidia", f"{reason}; that runtime injects its other CDI devices")
    return Decision("runc", reason)


def _denied(container: Container, snapshot: Snapshot) -> Decision:
    routes.allow_only(container.spec, "void", snapshot["settings"])
    reason = f'it reserves no GPU, and unreserved = "{snapshot["settings"]["unreserved"]}" gives it none'
    decision = _without_gpus(container, snapshot, reason)
    decision.edited = True
    decision.events.append(("denied", f"{reason}; {_RESERVE}"))
    return decision


def _with_broken_settings(container: Container, snapshot: Snapshot) -> Decision:
    """NVIDIA's runtime would fail on the same file, so only a container that wants no GPU can start."""
    if container.env.get(routes.VISIBLE_DEVICES, "").strip() != "none":
        raise SwarmhookError(*snapshot["settings_error"])
    decision = Decision("runc", "it asks for no GPU")
    decision.warn(f"started without the driver's libraries, because {snapshot['settings_error'][0]}")
    return decision


def _opted_out_through_cdi(container: Container, snapshot: Snapshot) -> Decision:
    """A monitoring service on a node without NVIDIA's runtime."""
    gpus = _named_gpus(container.env.get(routes.VISIBLE_DEVICES, "all"), snapshot)
    injector = injection.choose_injector(gpus, snapshot)
    if injector.edits:
        routes.remove_nvidia_hook(container.spec)
        injector.edits.apply(container.spec)
        set_environment(container.spec, {routes.VISIBLE_DEVICES: ",".join(gpus) or "none"})
    return Decision("cdi", f"it sets {routes.OPT_OUT}=allow, so {injector.reason}", edited=True)


def _named_gpus(value: str, snapshot: Snapshot) -> list[str]:
    """NVIDIA_VISIBLE_DEVICES as the toolkit reads it, where a number is an index."""
    devices = snapshot["devices"]
    gpus = []
    for item in ids.split_list(value):
        name = item.rpartition("=")[2]
        if name == "none":
            return []
        if name == "all":
            return _all_gpus(snapshot)
        found = [uuid for uuid, device in devices.items() if device["index"] == name] or ids.matching(name, devices)
        if len(found) != 1:
            problem = f"{routes.VISIBLE_DEVICES} holds {quoted(item)}, which names no single GPU on this node"
            raise SwarmhookError(problem, "give an index or a UUID from 'swarmhook status', or all")
        gpus += found
    return list(dict.fromkeys(gpus))


def _all_gpus(snapshot: Snapshot) -> list[str]:
    """A card that has failed may be missing from the spec, and must not keep the monitoring of the others down."""
    partitioned = {device["parent"] for device in snapshot["devices"].values()}
    gpus = []
    for uuid, device in snapshot["devices"].items():
        if uuid in partitioned or device["state"] == "partitioned":
            continue
        if device["state"] == "ready" or cdi.covers(uuid, snapshot["cdi"]):
            gpus.append(uuid)
    return gpus
