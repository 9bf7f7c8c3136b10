"""The plan that takes swarmhook off a node."""

from typing import Any

from swarmhook.base import ids, paths
from swarmhook.base.words import listed
from swarmhook.engine import resources
from swarmhook.engine.daemon_json import DEFAULT_RUNTIME, LABELS, RESOURCES, RUNTIME_NAME, RUNTIMES
from swarmhook.node import settings, survey, table
from swarmhook.node.choices import Original
from swarmhook.node.settings import TABLE, Settings
from swarmhook.node.toml_values import OUR_KEY
from swarmhook.nvidia.gpus import Inventory

from . import engine_labels, runtimes, units, validate
from .config_edit import ConfigEditor
from .plan import Plan
from .setup import Setup


def plan(setup: Setup, inventory: Inventory | None = None) -> Plan:
    """The GPUs are needed only to turn counts back into UUIDs. The driver is then asked, unless they are given."""
    editor = ConfigEditor(setup.text(paths.CONFIG), setup.root + paths.CONFIG)
    config = settings.parse(editor.result(), setup.root + paths.CONFIG)
    if config.faults:
        raise config.faults[0].error()
    original = config.choices.original
    notes: list[str] = []

    kept_runtimes = _runtimes_to_keep(setup, original or Original(), notes)
    edited = setup.daemon().edited(
        {
            RESOURCES: _resources_to_keep(setup, config, inventory, notes),
            LABELS: engine_labels.foreign(setup.daemon().labels),
            RUNTIMES: kept_runtimes,
            DEFAULT_RUNTIME: _default_runtime(setup, config, kept_runtimes, notes),
        }
    )
    # The boot unit would set the node up again. Then Docker's file, so that a cut-short removal still has its record
    # of what to give back.
    changes = units.changes(setup, monitor=False, has_gpus=False)
    changes += setup.text_change(setup.daemon_path, edited.source)
    if TABLE in config.data:
        runtimes.unset_hook(editor, original)
        if original:
            editor.set((OUR_KEY,), original.variables or None)
        editor.set((TABLE,), None)
        changes += setup.text_change(paths.CONFIG, editor.result())

    changes += setup.script_change(paths.HOOK_FRONT, None)
    if RUNTIME_NAME not in kept_runtimes and not setup.needs_runtime_front():
        changes += setup.script_change(paths.RUNTIME_FRONT, None)
    elif setup.content(paths.RUNTIME_FRONT):
        notes.append(f"{paths.RUNTIME_FRONT} stays, because containers call it until they are removed")
    changes += setup.change(paths.OFFER, None)
    concerns_docker = any(change.path == setup.daemon_path for change in changes) or setup.needs_runtime_front()
    return Plan(changes, edited, notes, concerns_docker=concerns_docker or bool(original))


def _runtimes_to_keep(setup: Setup, original: Original, notes: list[str]) -> dict[str, dict[str, Any]]:
    kept = {}
    for name, entry in setup.daemon().runtimes.items():
        if name not in (RUNTIME_NAME, original.added_runtime):
            kept[name] = entry
            continue
        # Swarm replaces its tasks' containers; others would never start again.
        containers = [container.short_name for container in setup.containers_of(name) if not container.task]
        if containers:
            kept[name] = entry
            notes.append(
                f"the runtime {name} stays registered for the containers created under it "
                f"({listed(containers)}); re-create them, then run --remove again"
            )
    return kept


def _default_runtime(setup: Setup, config: Settings, kept: dict[str, dict[str, Any]], notes: list[str]) -> str:
    name = setup.daemon().default_runtime
    if runtimes.we_set_the_default_runtime(setup.daemon(), config.choices):
        name = (config.choices.original or Original()).default_runtime
    is_shim = "." in name  # such as io.containerd.kata.v2, which needs no entry
    if name not in ("runc", *kept, *setup.startup.runtimes) and not is_shim:
        return ""  # dockerd does not start with a default that is not defined
    if validate.is_uninstalled(setup, kept, name):
        notes.append(f"the earlier default runtime, {name}, is no longer installed, so runc becomes the default")
        return ""
    return name


def _resources_to_keep(setup: Setup, config: Settings, inventory: Inventory | None, notes: list[str]) -> list[str]:
    """Adopted kinds stay, as whole UUIDs: NVIDIA's runtime cannot read a slot, and takes a count for an index."""
    entries, original = setup.daemon().resources, config.choices.original
    if not original:
        return entries
    values_by_kind = resources.group(entries)
    kept = []
    for entry in entries:
        kind, value = resources.kind_of(entry), entry.partition("=")[2].strip()
        is_ours = ids.variable_of(kind) in config.runtime["gpu_variables"] and not ids.is_amd(value)
        if kind not in original.kinds:
            if not is_ours:
                kept.append(entry)
        elif config.choices.counts and resources.count_in(values_by_kind[kind]) is not None:
            inventory = inventory or survey.survey(setup.root).inventory
            uuids = ids.gpus_of(table.build(inventory, config, [entry], setup.offers).units(kind))
            kept += [f"{kind}={uuid}" for uuid in uuids]
            if not uuids:
                notes.append(f"{entry} is dropped, since the GPUs behind it are unknown; --gpus-from can name them")
        else:
            kept.append(f"{kind}={ids.gpu_of(value)}")
    return list(dict.fromkeys(kept))
