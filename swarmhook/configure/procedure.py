"""One run of `configure`: plan, validate, write, and have Docker take up the change."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

from swarmhook.engine import client, pending
from swarmhook.engine.pending import Action, Pending
from swarmhook.runtime import files, paths
from swarmhook.runtime.errors import SwarmhookError

from . import backups, install, interim, rejected, restart, rollback, validate, writer
from .backups import Backup
from .plan import Plan
from .setup import Setup

_LOCK_SECONDS = 30
_SEE_JOURNAL = "see why with 'journalctl -u docker'"
_NODE_UPDATE = (
    "the reload changes this node's engine labels, and to swarm that is a node update, at which a manager can stop "
    "running GPU tasks; 'swarmhook doctor' on a manager says beforehand whether any is in danger"
)

Planner = Callable[[Setup], Plan]


class Progress(Protocol):
    """Told of each step before the next one begins, since a restart takes long and may fail."""

    def planned(self, plan: Plan) -> None: ...

    def warn(self, note: str) -> None: ...


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    written: bool
    docker_needs: Action | None  # to take up the plan; None where Docker runs and does not say
    updates_node: bool
    docker_did: Action | None  # None unless a restart was allowed

    @property
    def is_pending(self) -> bool:
        return self.docker_needs in ("reload", "restart") and self.docker_did is None


def run(root: str, planner: Planner, progress: Progress, *, write: bool, may_restart: bool) -> Outcome:
    lock = files.Lock(f"{root}{paths.RUN}/configure.lock", _LOCK_SECONDS) if write else nullcontext()
    with lock:
        setup = Setup(root)
        plan = planner(setup)
        awaited = _pending(setup, plan)
        if plan.daemon and not plan.undoes:
            validate.check_daemon_json(setup, plan.daemon)
            if awaited and awaited.action != "nothing":
                plan.notes += validate.check_with_dockerd(plan.daemon)
        updates_node = bool(awaited and awaited.updates_node)
        if updates_node and _is_in_a_swarm(setup):
            plan.notes.append(_NODE_UPDATE)
        needs = awaited.action if awaited else None
        progress.planned(plan)

        backup = None
        if write:
            _check_before_writing(setup, plan, needs, may_restart)
            backup = _write(root, plan)
            plan.notes += install.finish(root, plan)
        for note in plan.notes:
            progress.warn(note)
        did = _reload_or_restart_docker(setup, plan, backup) if write and may_restart else None
    return Outcome(plan, write, needs, updates_node, did)


def _pending(setup: Setup, plan: Plan) -> Pending | None:
    if setup.info and plan.daemon:
        return pending.compare(plan.daemon, setup.info, setup.startup)
    if any(change.path == setup.daemon_path for change in plan.changes):
        return Pending({}, "restart")
    return None if setup.docker_is_running else Pending({}, "nothing")


def _is_in_a_swarm(setup: Setup) -> bool:
    swarm = (setup.info or {}).get("Swarm") or {}
    return swarm.get("LocalNodeState") != "inactive"


def _check_before_writing(setup: Setup, plan: Plan, needs: Action | None, may_restart: bool) -> None:
    if may_restart:
        restart.check_possible()
        return
    if plan.daemon and not plan.undoes:
        rejected.check(setup.root, setup.daemon(), plan.daemon)
    if setup.docker_is_running and needs != "nothing" and (danger := interim.danger(setup, plan)):
        raise danger.error()


def _write(root: str, plan: Plan) -> Backup | None:
    """Returns the record of this run, if it makes one."""
    if plan.undoes:
        writer.write(root, plan.changes)
        files.remove(plan.undoes)
        return None
    return backups.write_with_backup(root, plan.changes) if plan.changes else None


def _reload_or_restart_docker(setup: Setup, plan: Plan, backup: Backup | None) -> Action:
    """Does the gentlest thing that works, and returns which that was."""

    def differences(info: client.Info) -> list[str]:
        if not plan.daemon:
            return []
        return list(pending.compare(plan.daemon, info, setup.startup).differences.values())

    if setup.docker_is_running and not setup.info:
        # Asked again, because a daemon that was slow a moment ago must not be restarted for nothing.
        setup.info = client.local_info(setup.root)
    awaited = _pending(setup, plan)
    if not awaited:
        raise SwarmhookError("Docker is running but does not answer, so it was left alone", _SEE_JOURNAL)
    if setup.info and awaited.action == "nothing":
        return "nothing"
    if awaited.action == "reload" and restart.try_reload(setup.root, lambda info: not differences(info)):
        return "reload"

    try:
        info = restart.restart(setup.root)
    except restart.DidNotStart as error:
        outcome = rollback.roll_back(setup, plan, backup)
        raise SwarmhookError(f"{error.problem.message}; {outcome}", _SEE_JOURNAL) from None
    rejected.forget_what_works(setup.root, plan.daemon)
    if info and (left := differences(info)):
        raise SwarmhookError(
            f"Docker restarted and did not take up the change: {'; '.join(left)}",
            f"check with 'systemctl cat docker' that it reads {setup.daemon_path}",
        )
    return "restart"
