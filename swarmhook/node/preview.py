"""What the runtime would decide for a spec, with nothing written."""

import os
from dataclasses import dataclass, field
from typing import Literal

from swarmhook.base import ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Route
from swarmhook.runtime import decide, spec
from swarmhook.runtime.container import Container
from swarmhook.runtime.leases import LeaseBook

from . import snapshot_builder


@dataclass(frozen=True)
class Preview:
    """Its fields are those of `resolve --json`, and so are public."""

    route: Route | Literal["refused"]
    reason: str
    requests: dict[str, str]
    gpus: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)  # why these GPUs, where the node chose
    env_changes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def preview(root: str, bundle: str) -> Preview:
    path = bundle if os.path.isfile(bundle) else os.path.join(bundle, "config.json")
    folder = os.path.dirname(os.path.realpath(path))
    container = Container(root, os.path.basename(folder), folder, spec.load(path))
    before = spec.environment(container.spec)
    facts = snapshot_builder.build(root)
    requests = {variable: before[variable] for variable in facts["gpu_variables"] if variable in before}
    try:
        decision = decide.decide(container, facts, LeaseBook(root, read_only=True))
    except SwarmhookError as refusal:
        return Preview("refused", str(refusal), requests)
    after = spec.environment(container.spec)
    return Preview(
        route=decision.route,
        reason=decision.reason,
        requests=requests,
        gpus=ids.gpus_of(decision.units),
        units=decision.units,
        choices=decision.choices,
        env_changes={name: value for name, value in after.items() if before.get(name) != value},
        notes=[message for _, message in decision.events],
    )
