"""What the checks look at, each gathered once, and the findings that they make."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from swarmhook.engine import client, daemon_json, dockerd_flags
from swarmhook.node import holders, settings, snapshot
from swarmhook.node.advertised import Advertised, advertised_gpus
from swarmhook.nvidia import nvml
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Snapshot

T = TypeVar("T")

CONFIGURE = "run 'sudo swarmhook configure'"
CONFIGURE_AND_RESTART = "run 'sudo swarmhook configure --restart', which stops this node's tasks"


@dataclass(frozen=True)
class Finding:
    status: str  # "ok", "warn", "fail" or "skip"
    message: str
    fix: str = ""


class Skipped(Exception):
    pass


class Source(Generic[T]):
    """One link of the chain. Its own check reports its failure; the checks that depend on it are skipped."""

    def __init__(self, name: str, load: Callable[[], T]) -> None:
        self._name, self._load = name, load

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
        if isinstance(self._outcome, SwarmhookError):
            raise self._outcome
        return self._outcome

    def __call__(self) -> T:
        if not self.works:
            raise Skipped(f"needs {self._name}")
        return self.examine()


class Facts:
    def __init__(self, root: str) -> None:
        self.root = root
        self.inventory = Source("the driver", lambda: nvml.discover(holders.NVML_SECONDS))
        self.config = Source("config.toml", lambda: settings.load(root))
        self.startup = Source("Docker's unit files", lambda: dockerd_flags.load(root))
        self.daemon = Source("daemon.json", lambda: daemon_json.load(root + self.startup.examine().daemon_json))
        self.info = Source("an answer from Docker", self._ask_docker)

    def _ask_docker(self) -> client.Info:
        with client.connect(self.root) as api:
            info: client.Info = api.info()
        return info

    def local_info(self) -> client.Info:
        if not client.is_this_machine(self.info()):
            raise Skipped(f"the Docker in use is {self.info().get('Name')}'s, not this machine's")
        return self.info()

    @cached_property
    def advertised(self) -> dict[str, Advertised]:
        config = self.config() if self.config.works else settings.Settings()
        return advertised_gpus(self.daemon().resources, self.inventory(), config)

    @cached_property
    def snapshot(self) -> Snapshot:
        self.config()
        return snapshot.build(self.root, self.inventory())
