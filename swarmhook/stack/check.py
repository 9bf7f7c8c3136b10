"""The GPU mistakes in a stack file. Everything else is left to `docker stack config`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.engine.resources import names_gpus
from swarmhook.formats.yaml_tree import Node
from swarmhook.runtime import ids
from swarmhook.runtime.errors import brief, quoted
from swarmhook.runtime.routes import VISIBLE_DEVICES
from swarmhook.swarm.state import Swarm, nearest

from . import model
from .model import GENERIC, SPEC, StackFile

_CONVERT = "'swarmhook stack convert' turns it into generic_resources"
_LAYOUT = f"write '- {SPEC}:' with kind and value indented below it"

_Found = tuple[int, str, str, str]  # line, level, message, fix


@dataclass(frozen=True, order=True)
class Problem:
    line: int
    level: str  # "error" or "warning"
    message: str
    fix: str
    service: str


def check(stack: StackFile, swarm: Swarm | None) -> list[Problem]:
    problems = [
        Problem(*found, name)
        for name, service in stack.services.items()
        for found in (
            *_compose_syntax(service),
            *_reservations(service),
            *_by_hand(service),
            *_placement(service, swarm),
        )
    ]
    version = stack.old_version
    if version and any(service.find(*GENERIC) for service in stack.services.values()):
        # Recent clients read a bare "3" as the newest 3.x, and older ones as 3.0.
        level = "warning" if version.text == "3" else "error"
        message = f"generic_resources needs file version 3.5 or later, and this is {version.text}"
        problems.append(Problem(version.line, level, message, 'write version: "3.8", or remove the line', ""))
    if swarm:
        problems += _total_demand(stack, swarm)
    return sorted(problems)


def _compose_syntax(service: Node) -> Iterator[_Found]:
    for demand in model.demands(service):
        yield demand.line, "error", f"a stack rejects {demand.syntax}", _CONVERT
        if demand.amount == "all" and demand.entry.key.text != "runtime":
            yield demand.line, "error", 'a stack cannot ask for "all" GPUs', "give a number, as in count: 1"
    for item in service.get("devices").items:
        if item.resolved.text.startswith((model.CDI_PREFIX, "/dev/nvidia")):
            message = f"a stack ignores the device {quoted(item.resolved.text)}"
            yield item.line, "error", message, "reserve a GPU with generic_resources"


def _reservations(service: Node) -> Iterator[_Found]:
    for path in (("deploy", "resources", "limits"), ("deploy", "resources"), ("deploy",), ()):
        if misplaced := service.find(*path, GENERIC[-1]):
            message = f"generic_resources does nothing under {path[-1] if path else 'the service'}"
            yield misplaced.key.line, "error", message, "move it to deploy.resources.reservations"
    entry = service.find(*GENERIC)
    if entry and entry.value.kind != "list":
        yield entry.key.line, "error", "generic_resources is not a list", _LAYOUT
    seen = set()
    for item in service.get(*GENERIC).items:
        spec = item.resolved.get(SPEC)
        kind = spec.get("kind").text
        if named := item.resolved.find("named_resource_spec"):
            yield named.key.line, "error", "a stack cannot ask for a particular GPU", f"ask for a count with {SPEC}"
        elif not kind or not spec.find("value"):
            yield item.line, "error", f"{SPEC} has no {'value' if kind else 'kind'} inside it", _LAYOUT
        elif kind in seen:
            yield (
                item.line,
                "error",
                f"{quoted(kind)} is reserved twice, which gives the same GPUs twice",
                "add them up",
            )
        else:
            yield from _value(spec.get("value"))
        seen.add(kind)


def _value(value: Node) -> Iterator[_Found]:
    try:
        number = float(value.text if value.integer is None else value.integer) if value.plain else math.nan
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        message = f"the value {quoted(value.text)} is text, and a stack needs a literal number"
        yield value.line, "error", message, "write it without quotes or variables, as in value: 1"
    elif number < 1 or number != int(number):
        effect = f"Docker makes it {int(number)}" if number >= 0 else "it is negative"
        effect += ", and 0 takes every free GPU" if 0 <= number < 1 else ""
        fix = "write a whole number from 1; to share GPUs, run 'swarmhook configure --share N' on the nodes"
        yield value.line, "error", f"the value {brief(value.text)} is not a count: {effect}", fix


def _by_hand(service: Node) -> Iterator[_Found]:
    for variable in model.variables(service):
        if variable.name == VISIBLE_DEVICES and variable.value != "void":
            message = f"{VISIBLE_DEVICES} is set by hand: a reservation overrides it, and without one swarm is bypassed"
            yield variable.node.line, "warning", message, "remove it, and reserve with generic_resources"
        elif variable.name.startswith(ids.VARIABLE_PREFIX):
            message = f"{brief(variable.name)} is set by hand, so swarm does not know that the GPU is taken"
            yield variable.node.line, "warning", message, "in a stack, reserve with generic_resources"


def _replicas(service: Node) -> int | None:
    """None for one on each node, or for a number that is not known yet."""
    if service.get("deploy", "mode").text.startswith("global"):
        return None
    return service.get("deploy", "replicas").integer if service.find("deploy", "replicas") else 1


def _placement(service: Node, swarm: Swarm | None) -> Iterator[_Found]:
    has_spare = swarm is not None
    for item in service.get(*GENERIC).items:
        kind_node, number = item.resolved.get(SPEC, "kind"), item.resolved.get(SPEC, "value").integer
        kind = kind_node.text
        if not swarm or not kind or "$" in kind:
            has_spare = False
        elif kind not in swarm.kinds:
            close = nearest(kind, swarm.kinds)
            fix = f"the nearest is {close}, and kinds are case-sensitive" if close else "see 'swarmhook status'"
            yield kind_node.line, "error", f"no node advertises {quoted(kind)}", fix
        elif number and number > 0:
            sizes = [node.total(kind) for node in swarm.nodes]
            room, replicas = sum(size // number for size in sizes), _replicas(service)
            has_spare &= room > replicas if replicas is not None else all(size >= 2 * number for size in sizes if size)
            if not room:
                message = f"a task needs {number} of {kind}, and no node has more than {max(sizes)}"
                yield item.line, "error", message, "reserve fewer: a task cannot span nodes"
            elif replicas and replicas > room:
                message = f"{replicas} replicas need {number} of {kind} each, and the cluster has room for {room}"
                yield item.line, "error", message, "lower replicas, or add GPUs"

    uses_gpus = any(names_gpus(kind, []) or (swarm and kind in swarm.gpu_kinds) for kind in model.reserved(service))
    for section in ("update_config", "rollback_config"):
        order = service.get("deploy", section, "order")
        if order.text == "start-first" and uses_gpus and not has_spare:
            condition = "since the cluster has no GPU to spare" if swarm else "unless a GPU is spare"
            yield order.line, "warning", f"a start-first update waits for ever, {condition}", "use order: stop-first"


def _total_demand(stack: StackFile, swarm: Swarm) -> Iterator[Problem]:
    """Services that fit one by one but not together."""
    for kind in swarm.gpu_kinds:
        total = sum(node.total(kind) for node in swarm.nodes)
        needs = {
            name: (model.reserved(service).get(kind) or 0) * (_replicas(service) or 0)
            for name, service in stack.services.items()
        }
        users = [name for name, need in needs.items() if need > 0]
        if max(needs.values(), default=0) <= total < sum(needs.values()):
            message = f"{', '.join(users)} together need {sum(needs.values())} of {kind}, and the cluster has {total}"
            line = stack.services[users[-1]].get(*GENERIC).line
            yield Problem(line, "error", message, "lower replicas, or add GPUs", users[-1])
