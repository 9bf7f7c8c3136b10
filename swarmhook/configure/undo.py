"""The plan that restores the files from before the last change."""

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError

from . import backups, validate, writer
from .backups import Backup
from .plan import Plan
from .setup import Setup


def plan(setup: Setup) -> Plan:
    backup = backups.latest(setup.root)
    if not backup:
        raise SwarmhookError(f"there is nothing to undo: {setup.root}{paths.BACKUPS} holds no backup")
    undoing = reversal_of(backup, setup)
    restored = {change.path: change.after for change in undoing.changes}

    # The operator asked for the old files, so what was wrong with them is only a warning.
    try:
        undoing.daemon = setup.daemon_from(restored.get(setup.daemon_path, setup.content(setup.daemon_path)))
        validate.check_daemon_json(setup, undoing.daemon)
    except SwarmhookError as error:
        undoing.notes.append(f"the files being restored have a problem: {error}")
    if undoing.daemon and validate.is_uninstalled(setup, undoing.daemon.runtimes, undoing.daemon.default_runtime):
        raise SwarmhookError(
            f"--undo would make {undoing.daemon.default_runtime} the default runtime, which is no longer installed",
            "install it again, or use --remove",
        )
    return undoing


def reversal_of(backup: Backup, setup: Setup) -> Plan:
    undoing = Plan(undoes=backup.file)
    for change in writer.reversal(backup.changes):
        present = setup.content(change.path)
        if present == change.after:
            continue  # the run was cut short before this file
        if present != change.before:
            raise SwarmhookError(
                f"{setup.root}{change.path} has been edited since the last configure, and --undo would lose that",
                "revert that edit first, or use --remove",
            )
        if change.path == paths.RUNTIME_FRONT and change.after is None and setup.needs_runtime_front():
            undoing.notes.append(
                f"{change.path} stays, because containers call it until they are removed; "
                "those created under it must be re-created after Docker restarts"
            )
        else:
            undoing.changes.append(change)
    return undoing
