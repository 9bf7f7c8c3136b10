"""Mistakes in a service that do not keep it from running, but give it other GPUs than its author meant. Pure."""

from collections.abc import Iterator

from swarmhook.nvidia.kinds import PREFIX
from swarmhook.runtime.errors import listed

from . import constraints
from .causes import reserve_command
from .reports import Report
from .state import Node, Service, Swarm

_MODEL_KEY = "engine.labels.swarmhook.gpu.model."
_MODELS_KEY = "engine.labels.swarmhook.gpu.models"


def advice_on(swarm: Swarm, service: Service, reports: dict[str, Report]) -> Iterator[str]:
    for kind, number in service.wants.items():
        if number == 0:
            command = reserve_command(service, kind, kind, 1)
            yield f"It reserves 0 of {kind}, which swarm takes to mean every free one: {command}"
    for text in service.constraints:
        constraint = constraints.parse(text)
        if not constraint or not constraint.key.startswith(_MODEL_KEY):
            continue
        if constraint.must_equal and constraint.value.lower() == "true":
            yield from _label_for_a_card(swarm, service, constraint.key.removeprefix(_MODEL_KEY), reports)


def _label_for_a_card(swarm: Swarm, service: Service, model: str, reports: dict[str, Report]) -> Iterator[str]:
    allowed = [
        node for node in swarm.nodes if not any(constraints.violation(text, node) for text in service.constraints)
    ]
    own_kind = PREFIX + model
    for kind, number in service.wants.items():
        mixed = [node.name for node in allowed if _may_give_another_model(node, kind, model, reports.get(node.id))]
        if not mixed:
            continue
        command = reserve_command(service, kind, own_kind, number)
        if own_kind in swarm.kinds:
            fix = f"Reserve the model's own kind: {command}"
        else:
            configure = "'sudo swarmhook configure --by-model --restart'"
            fix = f"Give each model a kind of its own there, with {configure}, and then run {command}"
        yield (
            f"Its constraint asks for the model {model}, but a label describes a node, not a card: "
            f"on {listed(mixed)}, {kind} can be another model. {fix}"
        )


def _may_give_another_model(node: Node, kind: str, model: str, report: Report | None) -> bool:
    others = set((constraints.value_on(node, _MODELS_KEY) or model).split(",")) - {model}
    if not others or kind not in node.gpu_kinds:
        return False
    if kind.removeprefix(PREFIX) in others or node.gpu_kinds == [kind]:
        return True
    return report is not None and len({card.model for card in report.cards if kind in card.kinds}) > 1
