"""Reading this node's settings, Docker's files and the driver, and making the table of cards from them."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from swarmhook.base import ids, paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import DriverState, Lease
from swarmhook.engine import daemon_json, dockerd, resources
from swarmhook.nvidia import nvml, procfs
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import recovery, snapshot
from swarmhook.runtime.leases import LeaseBook

from . import cdi_index, inventory, offers, settings, table, withdrawals
from .devices import Devices
from .offers import Offers
from .settings import Settings

NVML_SECONDS = 20

# Told of each file before it is read.
Watch = Callable[[Iterable[str]], None]


@dataclass(frozen=True)
class DriverAnswer:
    state: DriverState
    inventory: Inventory | None = None  # the last good one, if the driver gave none
    problem: Problem | None = None

    @property
    def present(self) -> Inventory:
        """What the driver said this time, which alone tells of health and load."""
        return Inventory([]) if self.problem or not self.inventory else self.inventory


@dataclass(frozen=True)
class DockerFiles:
    resources: list[str]  # those that the running dockerd started with, from daemon.json or its flags
    offers: Offers  # what they mean
    socket: str
    pid: int  # 0 while Docker is stopped
    runtime_paths: dict[str, str]
    problem: Problem | None
    offer_problem: Problem | None  # the kinds are then guessed at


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
    devices: Devices | None  # None on a node that offers none
    stamps: dict[str, object]  # of each file, from just before it was read

    @property
    def is_current(self) -> bool:
        return all(snapshot.stamp(path) == stamp for path, stamp in self.stamps.items())

    def again(self, answer: DriverAnswer | None = None) -> "Survey":
        """With the files as they are now, and no new question to the driver."""
        driver = answer or self.driver
        if driver == self.driver and self.is_current:
            return replace(self, driver=driver)
        return gather(self.root, lambda _settings: driver)

    @property
    def has_gpus(self) -> bool:
        """A manager often has none. A card that lacks its driver counts, and so does one that Docker advertises."""
        if self.table.gpus or self.table.gpu_kinds:
            return True
        has_driver = any(os.path.exists(self.root + path) for path in (paths.DRIVER_VERSION, paths.JETSON_RELEASE))
        return has_driver or procfs.has_card_on_the_bus(self.root)

    @property
    def settings_problem(self) -> Problem | None:
        """What refuses every reservation, if anything does."""
        return self.config_problem or self.withdrawals_problem

    def leases(self) -> list[Lease]:
        """The live leases, with those that the next start would recover from containers that have none."""
        leases = LeaseBook(self.root).live()
        node = recovery.NodeFacts(self.table.rows, self.table.pools, self.table.gpu_variables, self.settings.runtime)
        for folder in recovery.bundle_folders(self.root):
            bundles = recovery.unleased_bundles(folder, leases)
            leases += recovery.leases_of(bundles, leases, node)
        return leases


def ask_driver(root: str, seconds: float, driver_root: str, **repeating: Any) -> DriverAnswer:
    try:
        found = inventory.ask(root, seconds, driver_root, **repeating)
    except nvml.Silent as error:
        return DriverAnswer("silent", inventory.last_good(root), error.problem)
    except SwarmhookError as error:
        return DriverAnswer("missing", inventory.last_good(root), error.problem)
    return answer_of(found)


def answer_of(found: Inventory) -> DriverAnswer:
    return DriverAnswer("slow" if inventory.is_slow(found) else "answers", found)


def survey(root: str, seconds: float = NVML_SECONDS, inventory: Inventory | None = None) -> Survey:
    """Never fails, and writes nothing. The driver is asked unless its answer is given."""

    def driver(config: Settings) -> DriverAnswer:
        return answer_of(inventory) if inventory else ask_driver(root, seconds, config.driver_root)

    return gather(root, driver)


def gather(root: str, driver: Callable[[Settings], DriverAnswer]) -> Survey:
    stamps: dict[str, object] = {}

    def watch(sources: Iterable[str]) -> None:
        stamps.update({path: snapshot.stamp(path) for path in sources})

    watch([root + paths.CONFIG, *withdrawals.sources(root)])
    config = Settings()
    cordons: dict[str, withdrawals.Withdrawal] = {}
    failures: dict[str, withdrawals.Withdrawal] = {}
    config_problem = withdrawals_problem = None
    try:
        config = settings.load(root)
    except SwarmhookError as error:
        config_problem = error.problem
    try:
        cordons = withdrawals.cordons(root)
        failures = withdrawals.failures(root)
    except SwarmhookError as error:
        withdrawals_problem = error.problem

    docker_files = _read_docker_files(root, watch)
    if not docker_files.offers:
        config_problem = config_problem or config.layout_fault
    answer = driver(config)
    found = answer.inventory
    if found is None:
        found = _from_files(root, docker_files, config)
    devices = None
    if names := [gpu.uuid for offer in docker_files.offers.values() if offer.is_of_devices for gpu in offer.gpus]:
        watch(cdi_index.spec_sources(root, config))
        devices = Devices(root, config, names)
        for name in names:
            watch(devices.sources(name))
            if fault := devices.fault(name):
                failures[name] = withdrawals.Withdrawal(fault, 0)
    cards = table.build(found, config, docker_files.resources, docker_files.offers, cordons, failures)
    return Survey(
        root, config, found, cards, answer, docker_files, config_problem, withdrawals_problem, devices, stamps
    )


def _read_docker_files(root: str, watch: Watch) -> DockerFiles:
    """dockerd read its file when it started, so breaking it later must not stop tasks."""
    socket = (dockerd.of_local_daemon(root) or "").removeprefix("unix://")
    entries: list[str] = []
    runtime_paths = {}
    problem = offer_problem = None
    try:
        entries = dockerd.advertised_resources(root, watch)
        daemon = daemon_json.load(root + dockerd.current(root).daemon_json)
        runtime_paths = {name: str(entry.get("path")) for name, entry in daemon.runtimes.items()}
    except SwarmhookError as error:
        problem = error.problem

    watch([root + paths.OFFER, root + offers.PINNED])
    offered: Offers = {}
    process = None
    try:
        process = dockerd.current(root).process
        pin = offers.pinned(root, process)
        offered = pin.offers if pin else offers.load(root)
        if pin:
            entries = pin.resources
        elif problem and not entries:
            entries = offers.entries_of(offered)
    except SwarmhookError as error:
        offer_problem = error.problem
    return DockerFiles(entries, offered, socket, process.pid if process else 0, runtime_paths, problem, offer_problem)


def _from_files(root: str, docker_files: DockerFiles, config: Settings) -> Inventory:
    """With no word from the driver, the GPUs that Docker advertises, a CDI spec names or the kernel module lists."""
    values = [value for of_one_kind in resources.group(docker_files.resources).values() for value in of_one_kind]
    offered = {gpu.uuid: gpu for offer in docker_files.offers.values() if not offer.is_of_devices for gpu in offer.gpus}
    uuids = [*offered, *(uuid for uuid in ids.gpus_of(values) if ids.is_full_uuid(uuid))]
    uuids += cdi_index.Registry(root, config).uuids()
    described = procfs.cards(root)
    uuids += described
    gpus = {uuid: described.get(uuid) or Gpu(uuid, name="", index="") for uuid in uuids}

    # A UUID's model, memory and card never change, though its index and minor can at any boot.
    remembered = {**offered, **inventory.last_of_any_boot(root).by_uuid}
    for uuid in gpus.keys() & remembered.keys():
        gpus[uuid] = replace(remembered[uuid], index="", minor=gpus[uuid].minor, unreadable="", links={})
    return Inventory(list(gpus.values()))
