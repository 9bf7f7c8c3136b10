"""Getting Docker running again after it has failed to start with our change.

This run is undone first. Earlier runs are touched only if that does not help, only in the keys of daemon.json that
Docker never took up, and only for good if Docker then starts. config.toml keeps their choices, which were in force.
What Docker failed with is noted in `rejected`, so that the next boot does not write it again.
"""

from contextlib import suppress

from swarmhook.base import files, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import listed
from swarmhook.engine import pending
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.node import offers

from . import backups, rejected, restart, undo, writer
from .backups import Backup
from .plan import Plan
from .setup import Setup


def roll_back(before: Setup, plan: Plan, backup: Backup | None) -> str:
    """Says what was done. `before` is the node as this run found it, and `backup` is this run's record."""
    try:
        _undo_this_run(before.root, plan, backup)
        if plan.changes and _docker_starts(before.root):
            _note_what_failed(before.root, plan.daemon)
            return "this run was rolled back, and Docker is running again"
        keys = _restore_what_docker_ran_with(before)
    except SwarmhookError as error:
        return f"rolling back failed too: {error.problem.message}"

    if keys:
        also = "this run and " if plan.changes else ""
        return (
            f"Docker is running again, after rolling back {also}earlier changes to {listed(keys)} in "
            f"{before.daemon_path}, which it never took up. Your earlier choices are still remembered, and "
            "'swarmhook configure --restart' tries those changes again"
        )
    if plan.changes:
        return "this run was rolled back, and Docker does not start without it either"
    return "this run changed nothing, and nothing was rolled back"


def _undo_this_run(root: str, plan: Plan, backup: Backup | None) -> None:
    if backup:
        _revert(root, backup)
    elif plan.changes:
        # An --undo has used up its record, and taking it back makes that record again.
        backups.write_with_backup(root, writer.reversal(plan.changes))


def _restore_what_docker_ran_with(before: Setup) -> list[str]:
    """The keys of daemon.json whose earlier values got Docker started. With none, the file is as it was."""
    if not before.info:
        return []  # nothing tells what Docker ran with
    now = Setup(before.root)
    daemon = now.daemon()
    never_taken_up = list(pending.compare(daemon, before.info, before.startup).differences)
    good = _version_that_docker_ran(before)
    if not never_taken_up or not good:
        return []
    restored = daemon.edited({key: good.data.get(key) for key in never_taken_up})
    changes = now.text_change(now.daemon_path, restored.source)
    if before.pin:
        changes += now.change(paths.OFFER, offers.encode(before.pin.offers))
    backup = backups.write_with_backup(now.root, changes)
    if _docker_starts(now.root):
        _note_what_failed(now.root, daemon)
        return never_taken_up
    _revert(now.root, backup)
    return []


def _version_that_docker_ran(before: Setup) -> DaemonJson | None:
    """The newest daemon.json on record that agrees with what the daemon said of itself. File times can lie."""
    for backup in backups.newest_first(before.root):
        for change in backup.changes:
            if change.path != before.daemon_path:
                continue
            with suppress(SwarmhookError):
                version = before.daemon_from(change.before)
                if not pending.compare(version, before.info or {}, before.startup).differences:
                    return version
    return None


def _note_what_failed(root: str, failed: DaemonJson | None) -> None:
    with suppress(OSError, SwarmhookError):  # Docker is running again, which is what the operator must hear
        if failed:
            rejected.remember(root, failed, Setup(root).daemon())


def _revert(root: str, backup: Backup) -> None:
    writer.write(root, undo.reversal_of(backup, Setup(root)).changes)
    files.remove(backup.file)


def _docker_starts(root: str) -> bool:
    try:
        restart.restart(root)
    except restart.DidNotStart:
        return False
    return True
