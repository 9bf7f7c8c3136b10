"""What the monitor does for the whole swarm: on the leader it syncs, and on any manager it can count who waits."""

from dataclasses import dataclass, field

from swarmhook.engine import client
from swarmhook.runtime.errors import Problem
from swarmhook.runtime.ids import names_gpus
from swarmhook.swarm import capacity, managers, state, sync

from . import docker_gate


@dataclass(frozen=True)
class ClusterView:
    waiting: dict[str, int] | None = None  # tasks by kind
    changes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def attend(root: str, *, may_sync: bool, count_waiting: bool) -> ClusterView:
    if not docker_gate.is_open(root):
        return ClusterView()
    with client.connect(root, local=True) as api:
        info = api.info()
        if not managers.is_manager(info):
            return ClusterView()
        if may_sync and managers.is_leader(api, info):
            outcome = sync.run(api)
            return ClusterView(_waiting_by_kind(outcome.swarm), outcome.changes, outcome.problems)
        return ClusterView(_waiting_by_kind(state.fetch(api)) if count_waiting else None)


def _waiting_by_kind(swarm: state.Swarm) -> dict[str, int]:
    """The advertised kinds come first, and are there even when nothing waits."""
    summary = capacity.summarize(swarm)
    waiting = {usage.kind: 0 for usage in summary.kinds}
    for task in summary.waiting:
        for kind in task.wants:
            if kind in waiting or names_gpus(kind, []):
                waiting[kind] = waiting.get(kind, 0) + 1
    return waiting
