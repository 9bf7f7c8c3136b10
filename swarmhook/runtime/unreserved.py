"""What a container gets if it reserves no GPU."""

from __future__ import annotations

from swarmhook.base import ids, programs
from swarmhook.base.errors import SwarmhookError

from . import cdi, device_nodes, docker_records, injection, open_cards, toolkit
from .container import Decision
from .open_cards import Request
from .spec import section, set_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CardRow, Json, Snapshot

    from .container import Container
    from .leases import LeaseBook

_RESERVE = f"reserve one in a service with --generic-resource, or give 'docker run' --gpus 1 or -e {ids.ANY_GPU}=1"
_RESERVE_IN_A_SERVICE = (
    f"reserve one with --generic-resource, or set {toolkit.OPT_OUT}=open if what deploys it cannot reserve, "
    f"or set {toolkit.VISIBLE_DEVICES}=void if it needs none"
)


def decide(container: Container, snapshot: Snapshot, book: LeaseBook) -> Decision:
    spec, env, settings = container.spec, container.env, snapshot["settings"]
    is_monitor = toolkit.opts_out(env)
    if settings["has_open_cards"] and not is_monitor:
        flags = {} if container.is_hook else open_cards.flags_of(container.id, spec)
        is_monitor = open_cards.only_watches(spec, container.docker_record(container.id), flags)
        if not is_monitor and (decision := _by_its_request(container, flags, snapshot, book)):
            return decision
    is_denied = settings["unreserved"] != "allow" and not is_monitor
    asks = toolkit.asks_toolkit_for_gpus(spec, env, settings)
    # Before any runtime has seen the spec, only `docker run --gpus` can have put NVIDIA's hook there.
    used_gpus_flag = asks and not container.is_hook and toolkit.has_nvidia_hook(spec)

    if is_denied and settings["unreserved"] == "deny-all" and (used_gpus_flag or _was_given_gpus(container, snapshot)):
        raise SwarmhookError(
            'this node has unreserved = "deny-all", so --gpus and --device cannot take a GPU that a task may hold',
            f"use -e {ids.ANY_GPU}=1 for a free GPU, or -e {toolkit.OPT_OUT}=allow for a monitoring container",
        )
    if not asks:
        return _without_gpus(container, snapshot, "it reserves no GPU and asks NVIDIA's runtime for none")
    if is_denied and not used_gpus_flag:
        reason = f'it reserves no GPU, and unreserved = "{settings["unreserved"]}" gives it none'
        is_task = container.is_task(container.id)
        return _denied(container, snapshot, reason, _RESERVE_IN_A_SERVICE if is_task else _RESERVE, tells=is_task)
    if snapshot["settings_error"]:
        return _with_broken_settings(container, snapshot)
    if used_gpus_flag:
        return _through_nvidias_hook(snapshot)
    if container.is_hook or programs.find(programs.NVIDIA_RUNTIME):
        return Decision("nvidia", "it reserves no GPU, so NVIDIA's runtime decides what it sees")
    if is_monitor:
        return _monitor_through_cdi(container, snapshot)
    return Decision("runc", "it reserves no GPU, and NVIDIA's runtime is not installed")


def _through_nvidias_hook(snapshot: Snapshot) -> Decision:
    if snapshot["nvidia_was_default"] and programs.find(programs.NVIDIA_RUNTIME):
        return Decision("nvidia", "it uses --gpus, which NVIDIA's runtime serves as it did before swarmhook")
    return Decision("runc", "it uses --gpus, which NVIDIA's hook serves as it did before swarmhook")


def _by_its_request(container: Container, flags: Json, snapshot: Snapshot, book: LeaseBook) -> Decision | None:
    """None unless it has a claim to open cards: by its flags, by reserving 0, or by its variable under "open"."""
    gpus = toolkit.gpus_in(snapshot["cards"])
    if not container.is_hook and (request := open_cards.request_in(container.spec, flags, gpus)):
        return _on_open_cards(container, request, gpus, snapshot, book)
    names = toolkit.named_in_variable(container.env)
    if not names:
        return None
    if of_its_kinds := _cards_reserved_with_zero(container, snapshot):
        return _on_open_cards(container, Request(open_cards.ALL, [], "zero"), of_its_kinds, snapshot, book)
    if toolkit.takes_open_cards(container.env, snapshot["settings"]["unreserved"]):
        return _on_open_cards(container, Request(0, names, "variable"), gpus, snapshot, book)
    return None


def _cards_reserved_with_zero(container: Container, snapshot: Snapshot) -> dict[str, CardRow]:
    task = docker_records.task_in(container.docker_record(container.id))
    if not task:
        return {}
    from . import task_store

    kinds = task_store.kinds_reserved_with_zero(docker_records.data_root_of(container.spec), task)
    pools = [pool for pool in snapshot["pools"].values() if pool["kind"] in kinds and pool["is_of_gpus"]]
    return {uuid: snapshot["cards"][uuid] for pool in pools for uuid in pool["slots"]}


def _on_open_cards(
    container: Container, request: Request, cards: dict[str, CardRow], snapshot: Snapshot, book: LeaseBook
) -> Decision:
    if problem := snapshot["settings_error"] or snapshot["table_error"]:
        raise SwarmhookError(*problem)
    usable = open_cards.usable(cards)
    with book.lock():
        chooser = open_cards.Chooser(cards, book.holdings_of_others(container, snapshot), container.describe)
        if request.made_by == "variable" and not chooser.has_any_open():
            reason = f"no GPU is open ({chooser.why_closed(usable) or 'this node has none'})"
            return _denied(container, snapshot, reason, "reserve one, or start it again when one is free", tells=True)
        gpus = chooser.choose(request)
        left_out = [gpu for gpu in usable if gpu not in gpus]
        decision = _deliver(container, request, gpus, snapshot, is_ours_to_choose=bool(request.count and left_out))
        book.share(container.bundle, container.id, gpus, container.pid, snapshot["docker_pid"])
    section(container.spec, "annotations")[toolkit.OPEN_CARDS_ANNOTATION] = ",".join(gpus)
    decision.units = gpus
    decision.edited = True
    if request.count == open_cards.ALL and left_out:
        decision.warn(f"it asked for all GPUs and gets the {len(gpus)} that are open: {chooser.why_closed(left_out)}")
    return decision


def _deliver(
    container: Container, request: Request, gpus: list[str], snapshot: Snapshot, *, is_ours_to_choose: bool
) -> Decision:
    """Gives the cards by the way that Docker has prepared, so that capabilities and extra devices work as they always
    have.
    """
    spec, settings = container.spec, snapshot["settings"]
    if request.made_by == "hook":
        if is_ours_to_choose:
            toolkit.allow_only(spec, ",".join(gpus), settings, keeps_auxiliary=True)
        device_nodes.declare_for_hook(spec, [snapshot["cards"][gpu] for gpu in gpus], snapshot["cdi"])
        return _through_nvidias_hook(snapshot)
    if is_ours_to_choose or request.made_by != "nodes":
        return injection.inject(container, gpus, snapshot)
    toolkit.allow_only(spec, "void", settings)
    return _without_gpus(container, snapshot, "Docker has given it the device nodes of the GPUs that it asked for")


def _was_given_gpus(container: Container, snapshot: Snapshot) -> bool:
    """Whether --gpus arrived as device nodes, as it does from Docker 29.2.

    A privileged container has every node without asking.
    """
    if container.is_hook or device_nodes.may_open_any_device(container.spec):
        return False
    return bool(device_nodes.gpu_nodes_in(container.spec, snapshot["cdi"]))


def _without_gpus(container: Container, snapshot: Snapshot, reason: str) -> Decision:
    """The decision for a container that gets no GPU.

    It may still need NVIDIA's runtime, which serves other vendors' CDI annotations too.
    """
    can_hand_over = not container.is_hook and not snapshot["settings_error"]
    others = toolkit.other_vendors_devices(container.spec, snapshot["settings"])
    if others and can_hand_over and programs.find(programs.NVIDIA_RUNTIME):
        return Decision("nvidia", f"{reason}; that runtime injects its other CDI devices")
    return Decision("runc", reason)


def _denied(container: Container, snapshot: Snapshot, reason: str, fix: str, *, tells: bool) -> Decision:
    """Denies the GPUs, and logs it.

    The container's own stderr gets a line only with `tells`, since a pipeline may depend on the streams of any other.
    """
    toolkit.allow_only(container.spec, "void", snapshot["settings"])
    decision = _without_gpus(container, snapshot, reason)
    decision.edited = True
    decision.events.append(("denied", f"{reason}; {fix}"))
    if tells:
        decision.notice = f"this container has no GPU, because {reason}; {fix}"
    return decision


def _with_broken_settings(container: Container, snapshot: Snapshot) -> Decision:
    """NVIDIA's runtime would fail on the same file, so only a container that wants no GPU can start."""
    if container.env.get(toolkit.VISIBLE_DEVICES, "").strip() != "none":
        raise SwarmhookError(*snapshot["settings_error"])
    decision = Decision("runc", "it asks for no GPU")
    decision.warn(f"started without the driver's libraries, because {snapshot['settings_error'][0]}")
    return decision


def _monitor_through_cdi(container: Container, snapshot: Snapshot) -> Decision:
    """Gives a monitoring container its GPUs on a node without NVIDIA's runtime."""
    gpus = _named_gpus(container.env.get(toolkit.VISIBLE_DEVICES, "all"), snapshot)
    injector = injection.choose_injector(gpus, snapshot)
    if injector.edits:
        toolkit.remove_nvidia_hook(container.spec)
        injector.edits.apply(container.spec)
        set_environment(container.spec, {toolkit.VISIBLE_DEVICES: ",".join(gpus) or "none"})
    return Decision("cdi", f"it only watches the GPUs, so {injector.reason}", edited=True)


def _named_gpus(value: str, snapshot: Snapshot) -> list[str]:
    """NVIDIA_VISIBLE_DEVICES as the toolkit reads it, where a number is an index."""
    devices = toolkit.gpus_in(snapshot["cards"])
    names = [item.rpartition("=")[2] for item in ids.split_list(value)]
    if "none" in names:
        return []
    if "all" not in names:
        return open_cards.named(names, devices)
    # A card that has failed may be missing from the spec, and must not keep the monitoring of the others down.
    usable = open_cards.usable(devices)
    return [gpu for gpu in usable if devices[gpu]["state"] == "ready" or cdi.covers(gpu, snapshot["cdi"])]
