"""What the checks look at, each gathered once, and the ways in which they answer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Snapshot
from swarmhook.engine import client, daemon_json, dockerd
from swarmhook.node import settings, snapshot_builder
from swarmhook.node.cards import Card
from swarmhook.node.look import look
from swarmhook.node.survey import Survey
from swarmhook.nvidia.gpus import Inventory

if TYPE_CHECKING:
    import docker


T = TypeVar("T")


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
    def __init__(self, node: Survey, *, local: bool = False) -> None:
        """Unless `local`, Docker is the one that DOCKER_HOST or the context names."""
        self.node = node
        self.root = root = node.root
        self._local = local
        self.inventory = Source("the driver", self._inventory)
        self.config = Source("config.toml", lambda: settings.load(root))
        self.startup = Source("Docker's unit files", lambda: dockerd.load(root))
        self.daemon = Source("daemon.json", lambda: daemon_json.load(root + self.startup.examine().daemon_json))
        self.info = Source("an answer from Docker", self._info)

    def _inventory(self) -> Inventory:
        if self.node.driver.problem:
            raise self.node.driver.problem.error()
        return self.node.inventory

    def docker(self) -> AbstractContextManager["docker.APIClient"]:
        return client.connect(self.root, local=self._local)

    def _info(self) -> client.Info:
        with self.docker() as api:
            info: client.Info = api.info()
        return info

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
    def ready(self) -> list[Card]:
        return [card for card in self.node.table.gpus.values() if card.state == "ready"]

    @cached_property
    def cards(self) -> list[Card]:
        return look(self.node).cards

    @cached_property
    def snapshot(self) -> Snapshot:
        self.config()
        return snapshot_builder.build(self.root, self.inventory())


CONFIGURE = "run 'sudo swarmhook configure'"
CONFIGURE_AND_RESTART = "run 'sudo swarmhook configure --restart', which stops this node's tasks"


DRAIN_AND_CONFIGURE = "drain this node and run 'sudo swarmhook configure --restart'"


class Skipped(Exception):
    """The check cannot be made, for the reason given."""


def ok(message: str) -> Problem:
    return Problem(message, level="ok")


def warn(message: str, fix: str) -> Problem:
    return Problem(message, fix, level="warn")


def fail(message: str, fix: str) -> Problem:
    return Problem(message, fix, level="fail")


def skip(message: str, fix: str = "") -> Problem:
    return Problem(message, fix, level="skip")
