"""The one path that decides for a container: the runtime, the hook and `resolve` all take it.

It edits the container's spec in memory and takes the lease. Writing the spec and the log is up to the caller.
"""

from __future__ import annotations

from swarmhook.base import ids
from swarmhook.base.errors import SilentDriverError, SwarmhookError
from swarmhook.base.words import brief, counted, listed

from . import allocator, device_nodes, image_needs, injection, requests, toolkit
from .container import Decision
from .spec import section, set_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Snapshot

    from .allocator import Demand, Grant, Holdings
    from .container import Container
    from .leases import LeaseBook

# From a committed image, these would speak of another task's share.
_SHARE_VARIABLES = ("SWARMHOOK_GPU_MEMORY_MIB", "SWARMHOOK_GPU_MEMORY_FRACTION")


def decide(container: Container, snapshot: Snapshot, book: LeaseBook) -> Decision:
    variables = requests.gpu_variables_in(container.env, snapshot)
    if container.env.get(toolkit.PLACEHOLDER) == "1":
        set_environment(container.spec, {}, drop=tuple(variables))
        toolkit.allow_only(container.spec, "void", snapshot["settings"])
        return Decision("runc", "it is a placeholder, which only takes up swarm's count", edited=True)

    ignored = _left_over_in_the_image(variables, container, snapshot)
    if ignored:
        set_environment(container.spec, {}, drop=tuple(ignored))
    wanted = [requests.read(name, container.env[name], snapshot) for name in variables if name not in ignored]
    if wanted:
        decision = _with_reservation(container, allocator.demands_of(wanted, snapshot["pools"]), snapshot, book)
    else:
        from . import unreserved

        decision = unreserved.decide(container, snapshot, book)
    for name in ignored:
        decision.edited = True
        decision.warn(
            f"ignored {brief(name)}={brief(container.env[name])}, which comes from the image and not from a "
            "reservation; rebuild the image without that variable"
        )
    return decision


def _left_over_in_the_image(variables: list[str], container: Container, snapshot: Snapshot) -> list[str]:
    """The GPU variables that came with the image.

    Asking Docker takes time, so it is done only where the answer can change what the container gets.
    """
    if snapshot["settings_error"]:
        return []
    foreign = [name for name in variables if requests.is_of_another_node(name, container.env[name], snapshot)]
    if len(variables) < 2 and not foreign:
        return []

    from . import image_variables

    of_the_image = image_variables.among(variables, container, snapshot)
    if len(of_the_image) == len(variables):
        # Swarm may have set the very same values again, so all that could be a reservation is taken for one.
        return foreign
    return of_the_image


def _with_reservation(container: Container, demands: list[Demand], snapshot: Snapshot, book: LeaseBook) -> Decision:
    cards = snapshot["cards"]
    for_gpus = [demand for demand in demands if demand.pool["is_of_gpus"]]
    sized = [demand for demand in demands if demand.slot_mib]
    if sized and len(for_gpus) > 1:
        raise SwarmhookError(
            f"{sized[0].variable} reserves a share of one card's memory, and the container reserves other GPUs too",
            "reserve that kind alone, or use whole cards",
        )
    with book.lock():
        holdings = book.holdings_of_others(container, snapshot)
        grants = allocator.Allocator(cards, holdings).allocate(demands)
        if grants is None:
            if for_gpus and snapshot["driver_state"] in ("silent", "hung") and not snapshot["driver"]:
                raise SilentDriverError  # the files may not tell all the GPUs that there are

            from .refusals import Shortages

            shortages = Shortages(cards, holdings, container.describe)
            refusal = shortages.refusal(demands)
            refusal.is_worth_a_wait = shortages.is_unknown_to_swarm(demands, container.is_task)
            raise refusal
        of_gpus = [grant for grant in grants if grant.demand in for_gpus]
        decision = _deliver(container, of_gpus, snapshot) if of_gpus else _deliver_no_gpu(container, snapshot)
        if of_devices := [grant for grant in grants if grant not in of_gpus]:
            from . import other_devices

            other_devices.deliver(container, of_devices, snapshot)
            decision.units = [*decision.units, *(unit for grant in of_devices for unit in grant.units)]
        section(container.spec, "annotations")[toolkit.UNITS_ANNOTATION] = ",".join(decision.units)
        book.take(
            container.bundle, container.id, decision.units, container.pid, _memory_mib(grants), snapshot["docker_pid"]
        )
    _explain_choices(decision, container, of_gpus, snapshot, holdings)
    return decision


def _deliver_no_gpu(container: Container, snapshot: Snapshot) -> Decision:
    toolkit.allow_only(container.spec, "void", snapshot["settings"])
    toolkit.remove_nvidia_hook(container.spec)
    device_nodes.remove_gpu_nodes(container.spec, snapshot["cdi"])
    return Decision("runc", "it reserves only devices, and so gets no NVIDIA GPU", edited=True)


def _memory_mib(grants: list[Grant]) -> int:
    return sum(grant.demand.memory_mib for grant in grants)


def _deliver(container: Container, grants: list[Grant], snapshot: Snapshot) -> Decision:
    """Edit the spec so that the container gets these units and nothing else."""
    units = [unit for grant in grants for unit in grant.units]
    gpus = ids.gpus_of(units)
    memory_mib = _memory_mib(grants)
    misses = image_needs.check(container.env, gpus, snapshot)
    decision = injection.inject(container, gpus, snapshot)
    decision.units = units
    for miss in misses:
        decision.warn(miss)
    if len(gpus) < len(units) and not memory_mib:
        on_fewer = "all on one GPU" if len(gpus) == 1 else f"on only {len(gpus)} GPUs"
        decision.warn(f"it reserved {len(units)} slots and they are {on_fewer}, so it sees {counted(len(gpus), 'GPU')}")
    if mistake := image_needs.cuda_selection_mistake(container.env, gpus):
        decision.warn(mistake)

    changes = _variables(container, grants, snapshot, decision)
    if misses and decision.route == "nvidia":
        changes[image_needs.DISABLE] = "1"  # or its hook would refuse what we let start
    set_environment(container.spec, changes, drop=_SHARE_VARIABLES)
    if memory_mib:
        from . import memory

        device = snapshot["cards"][gpus[0]]
        memory.tell_share(container, device, memory_mib)
        if warning := memory.limit(container, device, memory_mib, snapshot["memory_limits"]):
            decision.warn(warning)
    return decision


def _variables(container: Container, grants: list[Grant], snapshot: Snapshot, decision: Decision) -> dict[str, str]:
    """The variables to set.

    NVIDIA's own `swarm-resource` beats NVIDIA_VISIBLE_DEVICES, so both must name the same GPUs.
    """
    units_by_variable: dict[str, list[str]] = {}
    for grant in grants:
        units_by_variable.setdefault(grant.demand.variable, []).extend(grant.units)
    units_by_variable[toolkit.VISIBLE_DEVICES] = decision.units
    read_by_nvidia = [toolkit.VISIBLE_DEVICES, *snapshot["settings"]["nvidia_variables"]]

    changes = {}
    for variable, units in units_by_variable.items():
        names = ids.gpus_of(units)
        if decision.route == "nvidia" and variable in read_by_nvidia:
            names = toolkit.names_for_nvidia(names, snapshot)
        else:
            names += filter(ids.is_amd, ids.split_list(container.env.get(variable, "")))
        changes[variable] = ",".join(names)
    return changes


def _explain_choices(
    decision: Decision, container: Container, grants: list[Grant], snapshot: Snapshot, holdings: Holdings
) -> None:
    for grant in grants:
        if grant.why:
            names = [snapshot["cards"][gpu]["index"] or gpu for gpu in ids.gpus_of(grant.units)]
            decision.choices.append(f"GPU {listed(names, 16)} for {grant.demand.variable}: {grant.why}")
        # Slots with a size are always placed by the node, so a change of card is not logged for them.
        if grant.replaced and not grant.demand.slot_mib:
            from .refusals import Shortages

            messages = Shortages(snapshot["cards"], holdings, container.describe).reassignments(grant)
            decision.events += [("reassigned", message) for message in messages]
