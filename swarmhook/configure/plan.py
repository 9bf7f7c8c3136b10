"""The node's files as they are, and a plan to change them."""

import difflib
import glob
import os
from dataclasses import dataclass, field

from swarmhook.engine import client, dockerd_flags
from swarmhook.engine.daemon_json import RUNTIME_NAME, DaemonJson
from swarmhook.formats import text
from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError

from .layout import Layout

LARGEST_FILE = max(limits.CONFIG, limits.DAEMON_JSON)


@dataclass(frozen=True)
class Change:
    path: str  # without the root
    before: bytes | None  # None where there is no file
    after: bytes | None

    def diff(self) -> str:
        old, new = (
            text.decode(data or b"", self.path).splitlines() if self.path not in FRONTS else _script_lines(data)
            for data in (self.before, self.after)
        )
        old_name, new_name = ("/dev/null" if data is None else self.path for data in (self.before, self.after))
        return "".join(f"{line}\n" for line in difflib.unified_diff(old, new, old_name, new_name, lineterm=""))


FRONTS = (paths.RUNTIME_FRONT, paths.HOOK_FRONT)


def _script_lines(data: bytes | None) -> list[str]:
    return os.fsdecode(data or b"").splitlines()


@dataclass
class Plan:
    """Changes are in an order that leaves a working node after any one of them."""

    changes: list[Change] = field(default_factory=list)
    daemon: DaemonJson | None = None  # as it will be
    layout: Layout = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def leaves_hook_mode(self) -> bool:
        hook = paths.HOOK_FRONT.encode()
        edits = (change for change in self.changes if change.path == paths.CONFIG)
        return any(hook in (edit.before or b"") and hook not in (edit.after or b"") for edit in edits)


class Node:
    """Reads each file once, so that a plan and its backup agree on what was there."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.startup = dockerd_flags.load(root)
        self.daemon_path = self.startup.daemon_json
        self._contents: dict[str, bytes | None] = {}
        self.is_running = dockerd_flags.running_pid(root) is not None
        # Touching the socket of a stopped daemon would make systemd start it, and at boot would deadlock.
        self.info = client.local_info(root) if self.is_running else None

    def content(self, path: str) -> bytes | None:
        if path not in self._contents:
            limit = limits.CONFIG if path == paths.CONFIG else limits.DAEMON_JSON
            self._contents[path] = files.read_if_present(self.root + path, limit)
        return self._contents[path]

    def text(self, path: str) -> str:
        return text.decode(self.content(path) or b"", self.root + path)

    def daemon(self) -> DaemonJson:
        return DaemonJson(self.text(self.daemon_path), self.root + self.daemon_path)

    def text_change(self, path: str, source: str) -> list[Change]:
        return [] if source == self.text(path) else [Change(path, self.content(path), source.encode())]

    def script_change(self, path: str, script: bytes | None) -> list[Change]:
        is_intact = script == self.content(path) and (script is None or os.access(self.root + path, os.X_OK))
        return [] if is_intact else [Change(path, self.content(path), script)]

    def containers_of(self, runtime: str, *, with_tasks: bool) -> list[str]:
        """Containers are bound to their runtime's name. Docker's files tell which, even while it is stopped."""
        try:
            data_root = self.startup.value("data-root", str(self.daemon().data.get("data-root") or "/var/lib/docker"))
        except SwarmhookError:
            data_root = "/var/lib/docker"
        found = []
        for folder in glob.glob(
            glob.escape(self.root + (self.info or {}).get("DockerRootDir", data_root)) + "/containers/*"
        ):
            host, config = (
                files.read_if_present(f"{folder}/{name}.json", limits.SPEC) for name in ("hostconfig", "config.v2")
            )
            is_task = b'"com.docker.swarm.task.id"' in (config or b"")
            if f'"Runtime":"{runtime}"'.encode() in (host or b"") and (with_tasks or not is_task):
                found.append(os.path.basename(folder)[:12])
        return sorted(found)

    def needs_runtime_front(self) -> bool:
        if self.is_running and (not self.info or RUNTIME_NAME in self.info.get("Runtimes", ())):
            return True
        return bool(self.containers_of(RUNTIME_NAME, with_tasks=True))
