"""Reading this node's settings, Docker's files and the driver, and making the device table of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from swarmhook.engine import address, daemon_json, dockerd_flags, resources
from swarmhook.nvidia import nvml, procfs
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import ids, paths, recovery
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.runtime.leases import LeaseBook
from swarmhook.runtime.shapes import DriverState, Lease

from . import cdi_index, inventory, settings, table, withdrawals
from .settings import Settings

NVML_SECONDS = 20

# Told of each file before it is read.
Watch = Callable[[Iterable[str]], None]


@dataclass(frozen=True)
class DriverAnswer:
    state: DriverState
    inventory: Inventory | None = None  # the last good one, if the driver gave none
    problem: Problem | None = None
    is_installed: bool = True


@dataclass(frozen=True)
class DockerFiles:
    resources: list[str]  # in daemon.json and in dockerd's flags
    socket: str
    runtime_paths: dict[str, str] = field(default_factory=dict)
    problem: Problem | None = None


@dataclass(frozen=True)
class Survey:
    root: str
    settings: Settings
    inventory: Inventory
    table: table.Table
    driver: DriverAnswer
    docker_files: DockerFiles
    config_problem: Problem | None
    withdrawals_problem: Problem | None

    @property
    def settings_problem(self) -> Problem | None:
        """What refuses every reservation, if anything does."""
        return self.config_problem or self.withdrawals_problem

    @property
    def resources(self) -> list[str]:
        return self.docker_files.resources

    @property
    def driver_problem(self) -> Problem | None:
        return self.driver.problem

    @property
    def docker_files_problem(self) -> Problem | None:
        return self.docker_files.problem

    def leases(self) -> list[Lease]:
        """The live leases, with those that the next start would recover from containers that have none."""
        leases = LeaseBook(self.root).live()
        node = recovery.NodeFacts(self.table.devices, self.table.pools, self.table.gpu_variables)
        for folder in recovery.DOCKER_BUNDLES:
            bundles = recovery.unleased_bundles(self.root + folder, leases)
            leases += recovery.leases_of(bundles, leases, node)
        return leases


def ask_driver(root: str, seconds: float, driver_root: str) -> DriverAnswer:
    try:
        found = inventory.ask(root, seconds, driver_root)
    except nvml.Silent as error:
        return DriverAnswer("silent", inventory.last_good(root), error.problem)
    except SwarmhookError as error:
        is_installed = not isinstance(error, nvml.NotInstalled)
        return DriverAnswer("missing", inventory.last_good(root), error.problem, is_installed)
    return answer_of(found)


def answer_of(found: Inventory) -> DriverAnswer:
    return DriverAnswer("slow" if inventory.is_slow(found) else "answers", found)


def survey(root: str, seconds: float = NVML_SECONDS, inventory: Inventory | None = None) -> Survey:
    """Never fails, and writes nothing. The driver is asked unless its answer is given."""

    def driver(config: Settings) -> DriverAnswer:
        return answer_of(inventory) if inventory else ask_driver(root, seconds, config.driver_root)

    return gather(root, driver, lambda _sources: None)


def gather(root: str, driver: Callable[[Settings], DriverAnswer], watch: Watch) -> Survey:
    watch(root + path for path in (paths.CONFIG, paths.CORDONS, paths.FAILURES))
    config = Settings()
    cordons: dict[str, withdrawals.Withdrawal] = {}
    failures: dict[str, withdrawals.Withdrawal] = {}
    config_problem = withdrawals_problem = None
    try:
        config = settings.load(root)
    except SwarmhookError as error:
        config_problem = error.problem
    try:
        cordons = withdrawals.load(root, paths.CORDONS)
        failures = withdrawals.load(root, paths.FAILURES)
    except SwarmhookError as error:
        withdrawals_problem = error.problem

    docker_files = _read_docker_files(root, watch)
    answer = driver(config)
    found = answer.inventory
    if found is None:
        found = _from_files(root, docker_files.resources, config)
    devices = table.build(found, config, docker_files.resources, cordons, failures)
    return Survey(root, config, found, devices, answer, docker_files, config_problem, withdrawals_problem)


def _read_docker_files(root: str, watch: Watch) -> DockerFiles:
    """dockerd read its file when it started, so breaking it later must not stop tasks."""
    socket = (address.of_local_daemon(root) or "").removeprefix("unix://")
    entries: list[str] = []
    try:
        entries = dockerd_flags.advertised_resources(root, watch)
        daemon = daemon_json.load(root + dockerd_flags.current(root).daemon_json)
    except SwarmhookError as error:
        return DockerFiles(entries, socket, problem=error.problem)
    runtime_paths = {name: str(entry.get("path")) for name, entry in daemon.runtimes.items()}
    return DockerFiles(entries, socket, runtime_paths)


def _from_files(root: str, entries: list[str], config: Settings) -> Inventory:
    """With no word from the driver, the GPUs that Docker advertises, a CDI spec names or the kernel module lists."""
    values = [value for of_one_kind in resources.group(entries).values() for value in of_one_kind]
    uuids = [uuid for uuid in ids.gpus_of(values) if ids.is_full_uuid(uuid)]
    uuids += cdi_index.Registry(root, config).uuids()
    described = procfs.cards(root)
    uuids += described
    gpus = {uuid: described.get(uuid) or Gpu(uuid, name="", index="") for uuid in uuids}

    # A UUID's model, memory and card never change, though its index and minor can at any boot.
    remembered = inventory.last_of_any_boot(root).by_uuid
    for uuid in gpus.keys() & remembered.keys():
        gpus[uuid] = replace(remembered[uuid], index="", minor=gpus[uuid].minor, unreadable="", links={})
    return Inventory(list(gpus.values()))
