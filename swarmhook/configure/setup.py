"""This node's files and its Docker, as they are before a change."""

import os
from contextlib import suppress
from functools import cached_property

from swarmhook.base import files, limits, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client, dockerd, resources
from swarmhook.engine.containers import Container, all_on_disk, data_root
from swarmhook.engine.daemon_json import RUNTIME_NAME, DaemonJson
from swarmhook.formats import text
from swarmhook.node import offers
from swarmhook.node.offers import Offers, Pin
from swarmhook.runtime.spec import view

from .plan import Change, content_of

BOOT_UNIT = "swarmhook-refresh.service"


class Setup:
    """Reads each file once, so that a plan and its backup agree on what was there."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.startup = dockerd.load(root)
        self.daemon_path = self.startup.daemon_json
        self._contents: dict[str, bytes | None] = {}
        self.docker_is_running = self.startup.process is not None
        # Touching the socket of a stopped daemon would make systemd start it, and at boot would deadlock.
        self.info = client.local_info(root) if self.docker_is_running else None

    def content(self, path: str) -> bytes | None:
        if path not in self._contents:
            limit = limits.CONFIG if path == paths.CONFIG else limits.DAEMON_JSON
            self._contents[path] = content_of(self.root + path, limit)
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

    def change(self, path: str, content: bytes | None) -> list[Change]:
        """None deletes the file."""
        return [] if content == self.content(path) else [Change(path, self.content(path), content)]

    def script_change(self, path: str, script: bytes | None) -> list[Change]:
        """None deletes the script."""
        lost_its_mode = script is not None and not os.access(self.root + path, os.X_OK)
        if script == self.content(path) and not lost_its_mode:
            return []
        return [Change(path, self.content(path), script)]

    @cached_property
    def is_at_boot(self) -> bool:
        """Told by the unit's cgroup and not by a flag, since operators have copies of the unit from other releases."""
        cgroups = files.read_if_present(f"{self.root}/proc/self/cgroup", limits.MIB) or b""
        return f"/{BOOT_UNIT}\n".encode() in cgroups

    @cached_property
    def offers(self) -> Offers:
        """Those of the files. Damaged ones are guessed at again, and written anew."""
        with suppress(SwarmhookError):
            return offers.decode(self.content(paths.OFFER), paths.OFFER)
        return {}

    @cached_property
    def pin(self) -> Pin | None:
        with suppress(SwarmhookError):
            return offers.pinned(self.root, dockerd.current(self.root).process)
        return None

    def running_resources(self) -> list[str]:
        """What Docker advertises, or last did, as KIND=VALUE. Where it does not say, the files are the best guess."""
        if self.info:
            advertised = resources.from_api(self.info.get("GenericResources"))
            return [f"{kind}={value}" for kind, values in advertised.items() for value in values]
        with suppress(SwarmhookError):
            return self.pin.resources if self.pin else self.daemon().resources
        return []

    @property
    def is_in_a_swarm(self) -> bool:
        if self.info:
            return view(self.info, "Swarm").get("LocalNodeState") != "inactive"
        return os.path.exists(f"{self.data_root}/swarm/docker-state.json")

    @cached_property
    def containers(self) -> list[Container]:
        return all_on_disk(self.data_root)

    @cached_property
    def data_root(self) -> str:
        told = (self.info or {}).get("DockerRootDir")
        return f"{self.root}{told}" if told else data_root(self.root)

    def containers_of(self, runtime: str) -> list[Container]:
        """Containers are bound to their runtime's name."""
        return [container for container in self.containers if container.runtime == runtime]

    def needs_runtime_front(self) -> bool:
        """Whether anything may still call the script. A daemon that does not answer is assumed to."""
        if self.docker_is_running and (not self.info or RUNTIME_NAME in self.info.get("Runtimes", ())):
            return True
        return bool(self.containers_of(RUNTIME_NAME))
