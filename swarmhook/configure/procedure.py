"""One run of `configure`: plan, validate, write, and have Docker take up the change."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

from swarmhook.base import files, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client, dockerd, pending
from swarmhook.engine.daemon_json import RESOURCES
from swarmhook.engine.pending import Action, Pending
from swarmhook.node import offers, survey, table
from swarmhook.node.offers import Pin

from . import backups, counts, install, losses, rejected, restart, rollback, units, validate, writer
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

    def wait(self, for_what: str) -> None: ...


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    written: bool
    docker_needs: Action | None  # to take up the plan; None where Docker runs and does not say
    updates_node: bool
    docker_did: Action | None  # None unless a restart was allowed
    runs_monitor: bool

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
        if plan.daemon:
            plan.refusals += counts.refusals(setup, plan.daemon, restart=may_restart)
        updates_node = bool(awaited and awaited.updates_node)
        if updates_node and setup.is_in_a_swarm:
            plan.notes.append(_NODE_UPDATE)
        needs = awaited.action if awaited else None
        if needs == "restart" and setup.info and (may_restart or not write):
            refusals, warnings = losses.of_a_restart(setup)
            plan.refusals += refusals
            plan.notes += warnings
        if write:
            _check_before_writing(setup, plan, needs, may_restart)
        else:
            plan.notes += map(str, plan.refusals)
        progress.planned(plan)
        backup = None
        if write:
            backup = _write(setup, plan, awaited)
            plan.notes += install.finish(root, plan)
        for note in plan.notes:
            progress.warn(note)
        did = None
        if write and may_restart and plan.concerns_docker:
            did = _reload_or_restart_docker(setup, plan, backup, progress)
        for note in units.start_or_stop_monitor(setup, plan.changes) if write else ():
            plan.notes.append(note)
            progress.warn(note)
    return Outcome(plan, write, needs, updates_node, did, units.is_monitor_enabled(root, plan.changes))


def _pending(setup: Setup, plan: Plan) -> Pending | None:
    if not plan.concerns_docker:
        return Pending({}, "nothing")
    if setup.info and plan.daemon:
        return pending.compare(plan.daemon, setup.info, setup.startup)
    if any(change.path == setup.daemon_path for change in plan.changes):
        return Pending({}, "restart")
    return None if setup.docker_is_running else Pending({}, "nothing")


def _check_before_writing(setup: Setup, plan: Plan, needs: Action | None, may_restart: bool) -> None:
    if plan.refusals:
        raise SwarmhookError(f"nothing was changed, because {plan.refusals[0].message}", plan.refusals[0].fix)
    if not plan.concerns_docker:
        return
    if may_restart:
        restart.check_possible()
        return
    if plan.daemon and not plan.undoes:
        rejected.check(setup.root, setup.daemon(), plan.daemon)
    if setup.docker_is_running and needs != "nothing" and plan.leaves_hook_mode:
        message = "between taking out the hook and Docker's restart, nothing would limit tasks to their GPUs"
        raise SwarmhookError(message, "add --restart, or stop Docker first")


def _write(setup: Setup, plan: Plan, awaited: Pending | None) -> Backup | None:
    """Returns the record of this run, if it makes one."""
    root = setup.root
    has_same_resources = bool(setup.info and plan.daemon and awaited and RESOURCES not in awaited.differences)
    if plan.concerns_docker and not has_same_resources:
        _pin_running_offer(setup, plan)
    backup = None
    if plan.undoes:
        writer.write(root, plan.changes)
        files.remove(plan.undoes)
    elif plan.changes:
        backup = backups.write_with_backup(root, plan.changes)
    if has_same_resources:
        files.remove(root + offers.PINNED)
    return backup


def _pin_running_offer(setup: Setup, plan: Plan) -> None:
    """What the running Docker advertises keeps the meaning that the present files give it."""
    process = dockerd.current(setup.root).process
    if not process or setup.pin or not plan.changes:
        return
    node = survey.survey(setup.root, inventory=plan.inventory)
    running = setup.running_resources()
    advertised = table.build(node.inventory, node.settings, running, setup.offers).kinds
    if advertised:
        setup.pin = Pin(running, {kind: entry.offer for kind, entry in advertised.items()})
        offers.pin(setup.root, process, setup.pin)


def _reload_or_restart_docker(setup: Setup, plan: Plan, backup: Backup | None, progress: Progress) -> Action:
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

    progress.wait("Docker to restart")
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
