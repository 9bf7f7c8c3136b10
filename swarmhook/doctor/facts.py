"""What the checks look at, each gathered once."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from swarmhook.engine import client, daemon_json, dockerd_flags
from swarmhook.node import occupants, presence, settings, snapshot
from swarmhook.node.survey import Survey
from swarmhook.nvidia.gpus import Inventory
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Device, Json, Snapshot
from swarmhook.swarm import cards
from swarmhook.swarm.reports import Card

from .findings import Skipped

if TYPE_CHECKING:
    import docker

T = TypeVar("T")
# "in-use" follows DOCKER_HOST and the context. "stopped" is never asked: under systemd, that would start it.
WhichDocker = Literal["in-use", "local", "stopped"]


class Source(Generic[T]):
    """One link of the chain. Its own check reports its failure; the checks that depend on it are skipped."""

    def __init__(self, name: str, load: Callable[[], T]) -> None:
        self._name = name
        self._load = load

    @cached_property
    def _outcome(self) -> T | SwarmhookError:
        try:
            return self._load()
        except SwarmhookError as error:
            return error

    @property
    def works(self) -> bool:
        return not isinstance(self._outcome, SwarmhookError)

    def examine(self) -> T:
        """For the link's own check."""
        if isinstance(self._outcome, SwarmhookError):
            raise self._outcome
        return self._outcome

    def __call__(self) -> T:
        if not self.works:
            raise Skipped(f"needs {self._name}")
        return self.examine()


class Facts:
    def __init__(self, node: Survey, taken: Readings | None = None, daemon: WhichDocker = "in-use") -> None:
        self.node = node
        self.root = root = node.root
        self._taken = taken
        self._which_docker = daemon
        self.inventory = Source("the driver", self._inventory)
        self.config = Source("config.toml", lambda: settings.load(root))
        self.startup = Source("Docker's unit files", lambda: dockerd_flags.load(root))
        self.daemon = Source("daemon.json", lambda: daemon_json.load(root + self.startup.examine().daemon_json))
        self.info = Source("an answer from Docker", self._info)
        self._containers = Source("Docker's list of containers", self._list_containers)

    def _inventory(self) -> Inventory:
        if self.node.driver_problem:
            raise self.node.driver_problem.error()
        return self.node.inventory

    def docker(self) -> AbstractContextManager["docker.APIClient"]:
        if self._which_docker == "stopped":
            raise client.NotRunning("Docker is not running", "start it with 'sudo systemctl start docker'")
        return client.connect(self.root, local=self._which_docker == "local")

    def _info(self) -> client.Info:
        with self.docker() as api:
            info: client.Info = api.info()
        return info

    def _list_containers(self) -> list[Json]:
        with self.docker() as api:
            return list(api.containers())

    def local_info(self) -> client.Info:
        if not client.is_this_machine(self.info()):
            raise Skipped(f"the Docker in use is {self.info().get('Name')}'s, not this machine's")
        return self.info()

    def host_file(self, path: str) -> str:
        """Its text, or nothing."""
        try:
            return Path(self.root + path).read_text(errors="replace")
        except OSError:
            return ""

    @property
    def containers(self) -> list[Json]:
        """They only supply names, so a check goes on without them."""
        if self.info.works and client.is_this_machine(self.info()) and self._containers.works:
            return self._containers()
        return []

    @property
    def ready(self) -> list[Device]:
        return [device for device in self.node.table.devices.values() if device["state"] == "ready"]

    @cached_property
    def has_gpus(self) -> bool:
        return presence.has_gpus(self.node)

    @cached_property
    def readings(self) -> Readings:
        return self._taken or presence.readings_of(self.node)

    @cached_property
    def cards(self) -> list[Card]:
        found = occupants.find(self.node, self.node.leases(), self.containers, self.readings)
        return cards.of_node(self.node.table, found, self.readings)

    @cached_property
    def snapshot(self) -> Snapshot:
        self.config()
        return snapshot.build(self.root, self.inventory())
