"""This node's files and its Docker, as they are before a change."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from swarmhook.engine import client, dockerd_flags, resources
from swarmhook.engine.daemon_json import RUNTIME_NAME, DaemonJson
from swarmhook.formats import text
from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError

from .plan import Change

_USUAL_DATA_ROOT = "/var/lib/docker"
_TASK_LABEL = "com.docker.swarm.task.id"


@dataclass(frozen=True)
class StoredContainer:
    name: str
    is_task: bool


class Setup:
    """Reads each file once, so that a plan and its backup agree on what was there."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.startup = dockerd_flags.load(root)
        self.daemon_path = self.startup.daemon_json
        self._contents: dict[str, bytes | None] = {}
        self.docker_is_running = self.startup.process is not None
        # Touching the socket of a stopped daemon would make systemd start it, and at boot would deadlock.
        self.info = client.local_info(root) if self.docker_is_running else None

    def content(self, path: str) -> bytes | None:
        if path not in self._contents:
            limit = limits.CONFIG if path == paths.CONFIG else limits.DAEMON_JSON
            self._contents[path] = files.read_if_present(self.root + path, limit)
        return self._contents[path]

    def text(self, path: str) -> str:
        return text.decode(self.content(path) or b"", self.root + path)

    def daemon(self) -> DaemonJson:
        return self.daemon_from(self.content(self.daemon_path))

    def daemon_from(self, content: bytes | None) -> DaemonJson:
        name = self.root + self.daemon_path
        return DaemonJson(text.decode(content or b"", name), name)

    def text_change(self, path: str, source: str) -> list[Change]:
        if source == self.text(path):
            return []
        return [Change(path, self.content(path), source.encode())]

    def script_change(self, path: str, script: bytes | None) -> list[Change]:
        """None deletes the script."""
        lost_its_mode = script is not None and not os.access(self.root + path, os.X_OK)
        if script == self.content(path) and not lost_its_mode:
            return []
        return [Change(path, self.content(path), script)]

    def running_resources(self) -> list[str]:
        """What the running Docker advertises, as KIND=VALUE. Where it does not say, the file is the best guess."""
        if not self.info:
            return self.daemon().resources
        advertised = resources.from_api(self.info.get("GenericResources"))
        return [f"{kind}={value}" for kind, values in advertised.items() for value in values]

    def running_default_runtime(self) -> str:
        return str(self.info.get("DefaultRuntime")) if self.info else self.daemon().default_runtime

    def containers_of(self, runtime: str) -> list[StoredContainer]:
        """Containers are bound to their runtime's name. Docker's files tell which, even while it is stopped."""
        folder = f"{self.root}{self._data_root()}/containers"
        found = []
        for container_id in files.names_in(folder):
            if _json_object(f"{folder}/{container_id}/hostconfig.json").get("Runtime") != runtime:
                continue
            config = _json_object(f"{folder}/{container_id}/config.v2.json")
            labels = (config.get("Config") or {}).get("Labels") or {}
            name = str(config.get("Name") or container_id[:12]).removeprefix("/")
            found.append(StoredContainer(name, is_task=_TASK_LABEL in labels))
        return found

    def needs_runtime_front(self) -> bool:
        """Whether anything may still call the script. A daemon that does not answer is assumed to."""
        if self.docker_is_running and (not self.info or RUNTIME_NAME in self.info.get("Runtimes", ())):
            return True
        return bool(self.containers_of(RUNTIME_NAME))

    def _data_root(self) -> str:
        if self.info and self.info.get("DockerRootDir"):
            return str(self.info["DockerRootDir"])
        in_file = None
        with suppress(SwarmhookError):
            in_file = self.daemon().data.get("data-root")
        return self.startup.value("data-root", str(in_file or _USUAL_DATA_ROOT))


def _json_object(path: str) -> dict[str, Any]:
    try:
        value = json.loads(files.read_if_present(path, limits.SPEC) or b"{}")
    except ValueError:
        return {}  # Docker cannot load such a container either
    return value if isinstance(value, dict) else {}
