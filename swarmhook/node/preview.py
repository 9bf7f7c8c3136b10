"""What the runtime would decide for a spec, with nothing written."""

import os
from dataclasses import dataclass, field

from swarmhook.runtime import decide, ids, spec
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.leases import LeaseBook
from swarmhook.runtime.resolver import read_requests

from . import snapshot


@dataclass
class Preview:
    route: str  # "runc", "cdi", "nvidia" or "refused"
    reason: str
    requests: dict[str, str] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)
    env_changes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def preview(root: str, bundle: str) -> Preview:
    path = bundle if os.path.isfile(bundle) else os.path.join(bundle, "config.json")
    document = spec.load(path)
    before = spec.environment(document)
    known = snapshot.build(root)
    asked = {variable: before[variable] for variable in known["settings"]["gpu_variables"] if variable in before}
    try:
        if requests := read_requests(before, known):
            holdings = LeaseBook(root).held_by_others(os.path.dirname(os.path.realpath(path)))
            decision = decide.with_reservation(document, requests, holdings, known, root, "create")
        else:
            decision = decide.without_reservation(document, known, "create")
    except SwarmhookError as refusal:
        return Preview("refused", str(refusal), asked)
    changes = {name: value for name, value in spec.environment(document).items() if before.get(name) != value}
    notes = [message for _, message in decision.events]
    return Preview(decision.route, decision.reason, asked, ids.gpus_of(decision.units), decision.units, changes, notes)
