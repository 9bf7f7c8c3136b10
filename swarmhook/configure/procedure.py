"""One run of `configure`, step by step: plan, validate, write, and bring Docker into line."""

import os
from contextlib import AbstractContextManager, suppress

from swarmhook.engine import client, dockerd_flags
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.formats import text
from swarmhook.node import snapshot
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import decide, files, ids, paths
from swarmhook.runtime.errors import SwarmhookError

from . import backups, install, removal, restart, validate, writer
from .options import Options
from .plan import Node, Plan

_LOCK_SECONDS = 30
_SEE_JOURNAL = "see why with 'journalctl -u docker'"


def lock(root: str) -> AbstractContextManager[None]:
    return files.Lock(f"{root}{paths.RUN}/configure.lock", _LOCK_SECONDS)


class Procedure:
    """Construct it under the lock if it is going to write."""

    def __init__(self, root: str) -> None:
        self._node = Node(root)
        self._root = root
        self._undoing: backups.Backup | None = None
        self._inventory: Inventory | None = None
        self.plan = Plan()

    def plan_install(self, inventory: Inventory, options: Options) -> None:
        validate.check_docker_flavour(self._node)
        self._inventory = inventory
        self._accept(install.plan(self._node, inventory, options))
        if not self._root:
            self.plan.notes += validate.exposure_warnings()

    def plan_removal(self) -> None:
        self._accept(removal.plan(self._node))

    def plan_undo(self) -> None:
        self._undoing = backups.latest(self._root)
        if not self._undoing:
            raise SwarmhookError(f"there is nothing to undo: {self._root}{paths.BACKUPS} holds no backup")
        self.plan = backups.undo_plan(self._node, self._undoing)
        path = self._node.daemon_path
        restored = next((c.after for c in self.plan.changes if c.path == path), self._node.content(path))
        try:
            self.plan.daemon = DaemonJson(text.decode(restored or b"", path), self._root + path)
            validate.check_daemon_json(self._node, self.plan.daemon, ask_dockerd=False)
        except SwarmhookError as error:
            self.plan.notes.append(f"the earlier files were not sound: {error}")
        daemon = self.plan.daemon
        if daemon and validate.is_uninstalled(self._node, daemon.runtimes.get(daemon.default_runtime, {})):
            problem = f"--undo would make {daemon.default_runtime} the default runtime, which is no longer installed"
            raise SwarmhookError(problem, "install it again, or use --remove")

    def _accept(self, plan: Plan) -> None:
        self.plan = plan
        if plan.daemon:
            plan.notes += validate.check_daemon_json(self._node, plan.daemon, ask_dockerd=self.restart_needed)

    @property
    def restart_needed(self) -> bool:
        if self._node.info and self.plan.daemon:
            return bool(client.differences(self.plan.daemon, self._node.info))
        return any(change.path == self._node.daemon_path for change in self.plan.changes)

    def write(self, *, then_restart: bool) -> None:
        if then_restart:
            restart.check_possible()
        elif self.plan.leaves_hook_mode and self._node.is_running and self.restart_needed:
            raise SwarmhookError(
                "between taking out the hook and Docker's restart, nothing would limit tasks to their GPUs",
                "add --restart, or stop Docker first",
            )
        if self._undoing:
            writer.write(self._root, self.plan.changes)
            files.remove(self._undoing.file)
        elif self.plan.changes:
            backups.write_with_backup(self._root, self.plan.changes)
        if self._inventory and not self._root:
            self.plan.notes += self._injection_warnings(self._inventory)

    def _injection_warnings(self, inventory: Inventory) -> list[str]:
        units = (unit for kind in self.plan.layout.values() for unit in kind.units)
        try:
            decide.choose_injector(ids.gpus_of(units), snapshot.build(self._root, inventory))
        except SwarmhookError as error:
            return [f"GPU tasks will be refused: {error}"]
        return []

    def bring_docker_into_line(self) -> str:
        """Returns what that took: "nothing", "reload" or "restart"."""
        info, daemon = self._node.info or client.local_info(self._root), self.plan.daemon
        if info and daemon:
            if not client.differences(daemon, info):
                return "nothing"
            if restart.reload_is_enough(daemon, info) and restart.try_reload(self._root, daemon):
                return "reload"
        elif self._node.is_running and not self.restart_needed:
            raise SwarmhookError("Docker is running but does not answer, so it was left alone", _SEE_JOURNAL)

        last_good_start = None
        with suppress(OSError):
            last_good_start = os.stat(self._root + dockerd_flags.PID_FILE).st_mtime if info else None
        try:
            info = restart.restart(self._root)
        except restart.DidNotStart as error:
            raise SwarmhookError(f"{error.problem.message}; {self._roll_back(last_good_start)}", _SEE_JOURNAL) from None
        for key, difference in (client.differences(daemon, info) if daemon else {}).items():
            raise SwarmhookError(
                f"Docker restarted but did not take up {key}: it {difference}",
                f"check with 'systemctl cat docker' that it reads {self._node.daemon_path}",
            )
        return "restart"

    def _roll_back(self, last_good_start: float | None) -> str:
        """Go back to the files that Docker last started with, which may be several runs ago."""
        try:
            if self._undoing:
                backups.write_with_backup(self._root, writer.reversal(self.plan.changes))
            elif not self._undo_since(last_good_start):
                return "no change of ours was there to roll back"
            restart.restart(self._root)
        except restart.DidNotStart:
            return "the change was rolled back, and Docker does not start without it either"
        except SwarmhookError as error:
            return f"rolling back failed too: {error.problem.message}"
        return "the change was rolled back, and Docker is running again"

    def _undo_since(self, moment: float | None) -> bool:
        undone = False
        while backup := backups.latest(self._root):
            is_from_this_run = bool(self.plan.changes) and not undone
            if not is_from_this_run and (moment is None or backup.made < moment):
                break
            writer.write(self._root, backups.undo_plan(Node(self._root), backup).changes)
            files.remove(backup.file)
            undone = True
        return undone
