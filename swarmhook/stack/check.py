"""The GPU mistakes in a stack file."""

import math
from collections.abc import Iterator

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.base.words import brief, quoted
from swarmhook.formats.yaml_tree import Element
from swarmhook.runtime.toolkit import OPT_OUT, VISIBLE_DEVICES

from . import cuda_findings, fit, interpolation, shared_memory
from .demands import ALL, deciding, demands_of, device_name
from .fit import Cluster
from .model import (
    GENERIC_RESOURCES,
    SPEC,
    VERSION_WITH_GENERIC_RESOURCES,
    Finding,
    Level,
    Service,
    StackFile,
)

_CONVERT = "'swarmhook stack convert' turns it into generic_resources"
_LAYOUT = f"write '- {SPEC}:' with kind and value indented below it"


def check(stack: StackFile, cluster: Cluster | None, known_gpu_kind: str = "") -> list[Finding]:
    """Without a cluster, only a kind's name tells that it means GPUs, or that it is the `known_gpu_kind`."""
    gpu_kinds = cluster.swarm.nvidia_kinds if cluster else [known_gpu_kind]
    findings = list(_file_version(stack))
    for service in stack.services:
        reserved = _reserved_gpus(service, gpu_kinds)
        findings += _compose_syntax(service)
        findings += _misplaced_reservations(service)
        findings += _reservations(service)
        findings += _variables_set_by_hand(service)
        if reserved or deciding(demands_of(service)):
            findings += shared_memory.findings(service)
        if reserved:
            findings += cuda_findings.findings(service, _most_cards(reserved, cluster))
            findings += _start_first(service, cluster)
            findings += _several_slices(service, reserved)
    if cluster:
        findings += fit.findings(stack, cluster)
    return in_order(findings)


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(set(findings), key=lambda found: (found.line, found.level, str(found.problem), found.service))


def _reserved_gpus(service: Service, gpu_kinds: list[str]) -> dict[str, int | None]:
    return {kind: number for kind, number in service.reserved.items() if kind in gpu_kinds or ids.names_gpus(kind, [])}


def _most_cards(reserved: dict[str, int | None], cluster: Cluster | None) -> int:
    """The slots of a kind that is shared by size all lie on one card."""
    by_size = cluster.cards_by_size if cluster else {}
    return sum(1 if kind in by_size else max(number or 1, 1) for kind, number in reserved.items())


def _file_version(stack: StackFile) -> Iterator[Finding]:
    version = stack.version_before(VERSION_WITH_GENERIC_RESOURCES)
    if version and any(service.definition.find(*GENERIC_RESOURCES) for service in stack.services):
        # Recent clients read a bare "3" as the newest 3.x, and older ones as 3.0.
        level: Level = "warning" if version.text == "3" else "error"
        message = f"generic_resources needs file version 3.5 or later, and this is {brief(version.text)}"
        yield Finding(version.line, level, "", Problem(message, 'write version: "3.8", or remove the line'))


def _compose_syntax(service: Service) -> Iterator[Finding]:
    for demand in demands_of(service):
        if demand.syntax == "devices" and demand.item:
            message = f"a stack ignores the device {quoted(device_name(demand.item))}"
            yield service.error(demand.line, message, _CONVERT)
            continue
        yield service.error(demand.line, f"a stack rejects {demand.syntax}", _CONVERT)
        if demand.amount == ALL and demand.is_request and not service.opts_out:
            fix = "give a number, as in count: 1, or convert with --all N"
            yield service.error(demand.line, 'a stack cannot ask for "all" GPUs', fix)

    runtime = service.definition.find("runtime")
    if runtime and (variables := interpolation.names_in(service.setting("runtime"))):
        name = brief(variables[0])
        fix = f"if {name} stands for nvidia, write ${{{name}:-nvidia}} and run 'swarmhook stack convert'"
        yield service.error(runtime.key.line, f"a stack rejects runtime, whatever {name} holds", fix)


def _misplaced_reservations(service: Service) -> Iterator[Finding]:
    for path in (("deploy", "resources", "limits"), ("deploy", "resources"), ("deploy",), ()):
        if misplaced := service.definition.find(*path, "generic_resources"):
            message = f"generic_resources does nothing under {path[-1] if path else 'the service'}"
            yield service.error(misplaced.key.line, message, "move it to deploy.resources.reservations")


def _reservations(service: Service) -> Iterator[Finding]:
    entry = service.definition.find(*GENERIC_RESOURCES)
    if not entry:
        return
    if entry.value.form != "list":
        yield service.error(entry.key.line, "generic_resources is not a list", _LAYOUT)
    seen = set()
    for item in entry.value.items:
        spec = item.resolved.get(SPEC)
        kind = spec.get("kind").text
        if named := item.resolved.find("named_resource_spec"):
            fix = f"ask for a count with {SPEC}"
            yield service.error(named.key.line, "a stack cannot ask for a particular GPU", fix)
        elif not kind:
            yield service.error(item.line, f"{SPEC} has no kind inside it", _LAYOUT)
        elif not spec.find("value"):
            yield service.error(item.line, f"{SPEC} has no value inside it", _LAYOUT)
        elif kind in seen:
            message = f"{quoted(kind)} is reserved twice, which gives the same GPUs twice"
            yield service.error(item.line, message, "write it once, with the sum of the values")
        else:
            yield from _value(service, spec.get("value"))
        seen.add(kind)


def _value(service: Service, value: Element) -> Iterator[Finding]:
    number = _number_in(value)
    if number is None:
        message = f"the value {quoted(value.text)} is text, and a stack needs a literal number"
        yield service.error(value.line, message, "write it without quotes or variables, as in value: 1")
        return
    if number < 0:
        effect = "it is negative"
    elif number < 1:
        effect = "Docker makes it 0, and 0 takes every free GPU"
    elif number != int(number):
        effect = f"Docker makes it {int(number)}"
    else:
        return
    fix = "write a whole number from 1; to share GPUs, run 'swarmhook configure --share N' on the nodes"
    yield service.error(value.line, f"the value {brief(value.text)} is not a count: {effect}", fix)


def _number_in(value: Element) -> float | None:
    if value.integer is not None:
        return value.integer
    try:
        number = float(value.text)
    except ValueError:
        return None
    return number if value.plain and math.isfinite(number) else None


def _variables_set_by_hand(service: Service) -> Iterator[Finding]:
    is_meant = service.opts_out or service.takes_open_cards
    for name, variable in service.variables.items():
        line = variable.element.line
        if name == VISIBLE_DEVICES and service.value_of(name) not in ("void", "none") and not is_meant:
            message = f"{name} is set by hand: a reservation overrides it, and without one it gives no GPU by default"
            fix = (
                f"remove it, and reserve with generic_resources; or add {OPT_OUT}=open for the cards that no task is "
                f"on, or {OPT_OUT}=allow for a service that only watches"
            )
            yield service.warning(line, message, fix)
        elif name.startswith(ids.VARIABLE_PREFIX):
            message = f"{brief(name)} is set by hand, so swarm does not know that the GPU is taken"
            yield service.warning(line, message, "in a stack, reserve with generic_resources")


def _several_slices(service: Service, reserved: dict[str, int | None]) -> Iterator[Finding]:
    if sum(number or 0 for kind, number in reserved.items() if "_mig_" in kind) > 1:
        line = service.definition.get(*GENERIC_RESOURCES).line
        message = "it reserves several MIG slices, and as a rule one CUDA process uses only one"
        yield service.warning(line, message, "start a process for each slice, or reserve one larger slice")


def _start_first(service: Service, cluster: Cluster | None) -> Iterator[Finding]:
    if service.is_job or (cluster and fit.has_spare(service, cluster)):
        return
    condition = "since the cluster has no GPU to spare" if cluster else "unless a GPU is spare"
    for section in ("update_config", "rollback_config"):
        if service.setting("deploy", section, "order") == "start-first":
            line = service.definition.get("deploy", section, "order").line
            yield service.warning(line, f"a start-first update waits for ever, {condition}", "use order: stop-first")
