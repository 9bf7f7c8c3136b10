"""Builds the snapshot that the create path works from. `runtime.snapshot` calls `rebuild` and `refresh` by name."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from swarmhook.base import paths, programs
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Snapshot
from swarmhook.nvidia import nvml
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import broken_settings, snapshot

from . import cdi_index, enforcement, inventory, settings, survey
from .settings import Settings
from .survey import DriverAnswer, Survey
from .toml_values import salvage_variables

# A container's start waits no longer than this for the driver.
NVML_SECONDS = 3


def build(root: str, known: Inventory | None = None) -> Snapshot:
    """What a start would see now. Writes nothing, and asks the driver unless it is given the answer."""
    if known:
        return _build(root, lambda _config: survey.answer_of(known))
    return _build(root, lambda config: _ask_briefly(root, config))


def rebuild(root: str) -> Snapshot:
    """For a start that is waiting."""
    return _build(root, lambda config: _remembered(root, _ask_briefly(root, config)))


def refresh(root: str, seconds: str = str(nvml.PATIENT_SECONDS)) -> None:
    """With time for a slow driver, so that one that is still silent is taken for hung."""

    def ask_patiently(config: Settings) -> DriverAnswer:
        answer = _remembered(root, survey.ask_driver(root, float(seconds), config.driver_root))
        return replace(answer, state="hung") if answer.state == "silent" else answer

    snapshot.store(root, _build(root, ask_patiently))


def _ask_briefly(root: str, config: Settings) -> DriverAnswer:
    known = inventory.last_good(root)
    if known and inventory.is_slow(known):
        return survey.answer_of(known)
    return survey.ask_driver(root, NVML_SECONDS, config.driver_root)


def _remembered(root: str, answer: DriverAnswer) -> DriverAnswer:
    if answer.inventory and not answer.problem:
        inventory.remember(root, answer.inventory)
    return answer


def _build(root: str, driver: Callable[[Settings], DriverAnswer]) -> Snapshot:
    return of(survey.gather(root, driver))


def of(found: Survey) -> Snapshot:
    """Each source is stamped before it is read, so that no edit is missed."""
    root = found.root
    built = snapshot.empty()
    built["stamps"] = dict(found.stamps)

    def watch(sources: Iterable[str]) -> None:
        for path in sources:
            built["stamps"][path] = snapshot.stamp(path)

    watch([paths.LAUNCHER, root + paths.DRIVER_VERSION])
    config = found.settings
    # Asking the driver can change these: it makes missing device nodes, and its answer is remembered.
    watch([root + paths.INVENTORY, *cdi_index.device_folders(root, config)])
    watch(cdi_index.spec_sources(root, config))

    built["settings"] = config.runtime
    built["driver_state"] = found.driver.state
    built["driver"] = found.inventory.driver
    built["cuda"] = found.inventory.cuda
    built["is_jetson"] = os.path.exists(root + paths.JETSON_RELEASE)
    built["cards"] = found.table.rows
    built["pools"] = found.table.pools
    built["gpu_variables"] = found.table.gpu_variables
    built["other_resources"] = found.table.other_resources
    built["cdi"] = cdi_index.Registry(root, config).index(found.inventory.usable)
    if found.devices:
        built["device_cdi"] = found.devices.index
    built["docker_socket"] = found.docker_files.socket
    built["docker_pid"] = found.docker_files.pid
    built["nvidia_was_default"] = _nvidia_was_default(found)
    if config.choices.wants_memory_limits and found.table.has_sized_slots:
        watch(enforcement.sources())
        built["memory_limits"] = enforcement.for_snapshot(root, found.inventory, config)
    if problem := found.withdrawals_problem:
        built["table_error"] = [problem.message, problem.fix]
    if problem := found.config_problem:
        built["settings_error"] = [problem.message, problem.fix]
        with suppress(SwarmhookError):
            built["gpu_variables"] = salvage_variables(settings.read_text(root))
        broken_settings.from_the_files(root, built)
    return built


def _nvidia_was_default(found: Survey) -> bool:
    """Where `configure` has left no record, we stand in for NVIDIA's runtime."""
    original = found.settings.choices.original
    if not original:
        return True
    name = original.default_runtime
    return name == "nvidia" or programs.NVIDIA_RUNTIME in found.docker_files.runtime_paths.get(name, "")
