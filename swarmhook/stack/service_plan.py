"""What a conversion does to each service, and what its author must be told. No text is edited here."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.base.words import brief, counted, listed, quoted
from swarmhook.runtime.toolkit import VISIBLE_DEVICES

from . import interpolation, shared_memory
from .demands import ALL, PATHS, Demand, deciding, demands_of
from .deploying import way_to_reserve
from .model import Finding, Service, texts

_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
_DEFAULT_CAPABILITIES = ("compute", "utility")
_FURTHER_CAPABILITIES = ("compat32", "display", "graphics", "ngx", "video")
_MOST_NAMED = 50


@dataclass
class Plan:
    service: Service
    demands: list[Demand]  # all of them are taken out
    counted_demands: list[Demand] = field(default_factory=list)  # those that the reservation stands for
    gpus: int = 0  # to reserve
    drops_visible_devices: bool = False
    variables: dict[str, str] = field(default_factory=dict)  # to set
    shm_bytes: int | None = None


def plan_for(service: Service, number_for_all: int | None) -> Plan:
    """A demand whose number is unknown counts as no GPU here. `unknown_numbers` reports it."""
    plan = Plan(service, demands_of(service), shm_bytes=shared_memory.wanted_bytes(service))
    asked = deciding(plan.demands)

    if service.opts_out and any(demand.amount == ALL for demand in asked):
        # It watches every GPU, and must take none away from other services.
        if VISIBLE_DEVICES not in service.variables:
            plan.variables[VISIBLE_DEVICES] = ALL
    else:
        # A service that asks for no GPU keeps its variable: without `void`, the image's `all` returns.
        plan.drops_visible_devices = any(demand.count != 0 for demand in asked)
        reserves_already = any(ids.names_gpus(kind, []) for kind in service.reserved)
        if not reserves_already or any(demand.is_request for demand in asked):
            plan.counted_demands = asked

    if any(demand.amount == ALL for demand in plan.counted_demands):
        plan.gpus = number_for_all or 0
    else:
        plan.gpus = sum(demand.count or 0 for demand in plan.counted_demands)

    further = [name for name in _FURTHER_CAPABILITIES if any(name in demand.capabilities for demand in asked)]
    if further and _CAPABILITIES not in service.variables:
        plan.variables[_CAPABILITIES] = ",".join([*_DEFAULT_CAPABILITIES, *further])
    return plan


def unknown_numbers(plans: list[Plan], number_for_all: int | None, file: str) -> list[Problem]:
    """Every reason why a number of GPUs cannot be written, since a stack takes nothing but a literal number."""
    problems = []
    asking_for_all = {}
    for plan in plans:
        name = brief(plan.service.name)
        for demand in plan.counted_demands:
            if demand.amount == ALL:
                asking_for_all[name] = demand.line
            elif demand.count is None:
                problems.append(_unknown_number(demand, f"{file} line {demand.line}: {name}"))

    if asking_for_all and not number_for_all:
        places = [f"{name} (line {line})" for name, line in asking_for_all.items()]
        verb = "asks" if len(places) == 1 else "ask"
        message = f"{file}: {listed(places, _MOST_NAMED)} {verb} for 'all' GPUs, and a stack can only ask for a number"
        problems.append(Problem(message, "say how many each one gets, as in --all 1"))
    return problems


def _unknown_number(demand: Demand, who: str) -> Problem:
    if variables := interpolation.names_in(demand.amount):
        is_a_count = demand.is_request and not (demand.item and demand.item.resolved.find("device_ids"))
        example = "1" if is_a_count else "0"
        return Problem(
            f"{who} takes its GPUs from the variable {brief(variables[0])}, and a stack needs a literal number",
            f"give it a default, as in ${{{brief(variables[0])}:-{example}}} for one GPU",
        )
    message = f"{who} asks for {quoted(demand.amount)} GPUs, and a stack needs a literal number"
    return Problem(message, "write a whole number, as in count: 1")


def notes_on(plan: Plan) -> Iterator[Finding]:
    """What the stack will do otherwise than Compose did."""
    service = plan.service
    for demand in plan.counted_demands:
        yield from _losses(service, demand)

    if plan.gpus and service.opts_out:
        yield service.warning(
            plan.counted_demands[0].line,
            "this looks like monitoring, but now it reserves GPUs like any other service, and sees only those",
            "to watch them all and reserve none, give it 'gpus: all', and convert again",
        )

    ours = {demand.item for demand in plan.demands}
    for path in (PATHS["reservations.devices"], PATHS["gpus"]):
        for item in service.definition.get(*path).items:
            if item not in ours:
                driver = quoted(item.resolved.get("driver").text)
                message = f"left a device that is not NVIDIA's (its driver is {driver}), which a stack rejects too"
                names = [name for name in texts(item.resolved.get("device_ids")) if "/" in name]
                fix = (
                    way_to_reserve(names[0])
                    if names
                    else "offer it with 'swarmhook configure --device', and reserve that"
                )
                yield service.warning(item.line, message, fix)


def _losses(service: Service, demand: Demand) -> Iterator[Finding]:
    has_variables = bool(interpolation.names_in(demand.written))
    if demand.device_ids:
        named = brief(demand.written if has_variables else ", ".join(demand.device_ids))
        message = f"a stack cannot name devices ({named}), so it reserves any {counted(len(demand.device_ids), 'GPU')}"
        yield service.warning(demand.line, message, "")
    elif has_variables:
        message = f"a stack needs a literal number, so {quoted(demand.written)} was taken as {demand.amount}"
        yield service.warning(demand.line, message, "")
    known = ("gpu", "nvidia", *_DEFAULT_CAPABILITIES, *_FURTHER_CAPABILITIES)
    if unknown := [name for name in demand.capabilities if name not in known]:
        message = f"dropped capabilities that NVIDIA's driver does not have ({brief(', '.join(unknown))})"
        yield service.warning(demand.line, message, "")
    if demand.item and demand.item.resolved.find("options"):
        yield service.warning(demand.line, "dropped the driver's options, which a stack cannot pass on", "")
