"""Gathers the snapshot that the create path works from."""

from collections.abc import Iterable
from contextlib import suppress

from swarmhook.engine import daemon_json, dockerd_flags, resources
from swarmhook.node.advertised import advertised_gpus, pools
from swarmhook.nvidia import nvml, procfs
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import ids, paths, snapshot
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Snapshot

from . import cdi_index, settings
from .settings import Settings

# A container's start waits no longer than this for the driver.
NVML_SECONDS = 3


def build(root: str, inventory: Inventory | None = None) -> Snapshot:
    """Asks NVML unless it is given the answer. Each source is stamped before it is read, so no edit is missed."""
    built = snapshot.empty()

    def watch(sources: Iterable[str]) -> None:
        built["stamps"].update((path, snapshot.stamp(path)) for path in sources)

    watch([paths.LAUNCHER, snapshot.DRIVER_VERSION, *snapshot.DEVICE_FOLDERS, root + paths.CONFIG])
    config = Settings()
    try:
        config = settings.load(root)
    except SwarmhookError as error:
        built["settings_error"] = [error.problem.message, error.problem.fix]
        with suppress(SwarmhookError):
            built["pools"] = {variable: [] for variable in settings.salvage_variables(settings.read_text(root))}

    # dockerd read its file when it started, so breaking it later must not stop tasks.
    entries: list[str] = []
    with suppress(SwarmhookError):
        startup = dockerd_flags.load(root)
        watch([*startup.sources, root + startup.daemon_json])
        entries = [flag.value for flag in startup.flags if flag.key == daemon_json.RESOURCES]
        entries += daemon_json.load(root + startup.daemon_json).resources

    for folder in config.spec_dirs:
        watch([root + folder])
        watch(cdi_index.spec_files(root, folder))
    registry = cdi_index.Registry(root, config)

    if inventory is None:
        with suppress(SwarmhookError):
            inventory = nvml.discover(NVML_SECONDS)
    if inventory and inventory.gpus:
        built["complete"] = not inventory.unreadable
    else:
        inventory = _from_files(entries, registry.uuids(), procfs.cards(root))

    advertised = advertised_gpus(entries, inventory, config)
    built["settings"] = config.runtime
    built["driver"], built["cuda"] = inventory.driver, inventory.cuda
    built["gpus"] = {g.uuid: {"brand": g.brand, "arch": g.arch, "partitioned": g.mig_mode} for g in inventory.gpus}
    built["pools"].update(pools(advertised, inventory, config))
    built["other_resources"] = [ids.variable_of(kind) for kind in resources.group(entries) if kind not in advertised]
    built["cdi"] = registry.index(inventory.usable)
    return built


def _from_files(entries: list[str], cdi_uuids: list[str], described: dict[str, Gpu]) -> Inventory:
    values = (ids.gpu_of(value) for values in resources.group(entries).values() for value in values)
    uuids = dict.fromkeys([*filter(ids.is_full_uuid, values), *cdi_uuids])
    return Inventory([described.get(uuid) or Gpu(uuid, name="", index="") for uuid in uuids])
