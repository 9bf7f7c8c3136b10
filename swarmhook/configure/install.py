"""The plan that advertises this node's GPUs and puts swarmhook in the path of its containers."""

from dataclasses import replace

from swarmhook.engine import resources
from swarmhook.engine.daemon_json import LABELS, RESOURCES, RESOURCES_MISSPELT, RUNTIME_NAME
from swarmhook.node import enforcement, settings, snapshot, table
from swarmhook.node import inventory as inventories
from swarmhook.node.advertised import possible_gpu_resources
from swarmhook.node.choices import Original
from swarmhook.node.settings import Settings
from swarmhook.node.toml_values import OUR_KEY, variables_in
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import ids, injection, paths
from swarmhook.runtime.errors import SwarmhookError, listed, quoted

from . import front, interim, labels, layout, notes, options, runtimes, validate
from .config_edit import ConfigEditor
from .hardware import Hardware
from .layout import Layout, Members
from .notes import Transition
from .options import Flags
from .plan import Plan
from .setup import Setup


def ask_driver(root: str) -> Inventory:
    name = root + paths.CONFIG
    mended = ConfigEditor(settings.read_text(root), name).result()
    driver_root = settings.parse(mended, name).driver_root
    try:
        return inventories.ask(root, driver_root=driver_root)
    except SwarmhookError as error:
        raise SwarmhookError(error.problem.message, f"{error.problem.fix}, or give the GPUs with --gpus-from") from None


def plan(setup: Setup, inventory: Inventory, flags: Flags, *, is_from_driver: bool = False) -> Plan:
    validate.check_docker_flavour(setup)
    _check_inventory(inventory)
    config_name = setup.root + paths.CONFIG
    editor = ConfigEditor(setup.text(paths.CONFIG), config_name)
    old = settings.parse(editor.result(), config_name)
    if old.faults and not flags.exact:
        raise old.faults[0].error()
    daemon = setup.daemon()
    entries = [*daemon.resources, *(daemon.data.get(RESOURCES_MISSPELT) or ())]
    hardware = Hardware(inventory, old, entries, daemon.labels)
    foreign = _foreign_entries(entries, hardware)

    change = _decide(setup, hardware, old, flags, entries)
    _check_names(change.layout, hardware, foreign)
    config = _edit_config(editor, change, exact=flags.exact)
    new = settings.parse(config, config_name)
    ours = _entries(change.layout, counts=change.choices.counts)
    if change.choices.counts:
        _check_counts(change.layout, table.build(inventory, new, ours), foreign)
    gpus = list(dict.fromkeys(gpu for kind in change.layout.values() for gpu in kind.gpus))
    our_labels = labels.describe(gpus, hardware.models, inventory)
    if change.choices.counts:
        our_labels += labels.of_counts({name: len(kind.units) for name, kind in change.layout.items()})
    edited = daemon.edited(
        {
            RESOURCES_MISSPELT: None,
            RESOURCES: _in_present_order(daemon.resources, [*foreign, *ours]),
            LABELS: _in_present_order(daemon.labels, [*labels.foreign(daemon.labels), *our_labels]),
            **runtimes.daemon_settings(setup, change.choices),
        }
    )

    warnings = [*editor.repairs, *notes.about(change), *_config_warnings(new, config_name)]
    warnings += _kept_shares(change.layout, flags)
    warnings += map(str, possible_gpu_resources(entries, hardware.table.advertised))
    warnings += _check_memory_limits(setup, inventory, new, flags)
    runc = runtimes.low_level_runtime(new, setup.root)
    if daemon.default_runtime not in (RUNTIME_NAME, edited.default_runtime) and not old.choices.hook:
        warnings += runtimes.takeover_warnings(setup, new, runc)
    if not setup.root:
        warnings += validate.exposure_warnings()

    # Each file goes before the one that relies on it, and the hook stays until the runtime can take over.
    edits = [*setup.text_change(paths.CONFIG, config), *setup.text_change(setup.daemon_path, edited.source)]
    if old.choices.hook and not change.choices.hook:
        edits.reverse()
    script = paths.HOOK_FRONT if change.choices.hook else paths.RUNTIME_FRONT
    return Plan(
        changes=[*setup.script_change(script, front.render(script, new.runtime, runc)), *edits],
        daemon=edited,
        notes=warnings,
        layout=change.layout,
        inventory=inventory,
        is_from_driver=is_from_driver,
        newly_excluded=change.newly_excluded,
        only_withdraws=interim.only_withdraws(setup, edited, change, new),
    )


def finish(root: str, written: Plan) -> list[str]:
    """Seeds the last good inventory, so that no start need wait for a slow driver. Returns warnings."""
    if not written.inventory:
        return []
    if written.is_from_driver:
        inventories.remember(root, written.inventory)
    uuids = [gpu.uuid for kind in written.layout.values() for gpu in kind.gpus if not gpu.unreadable]
    if root or not uuids:
        return []
    try:
        injection.choose_injector(uuids, snapshot.build(root, written.inventory))
    except SwarmhookError as error:
        return [f"GPU tasks will be refused: {error}"]
    return []


def _decide(setup: Setup, hardware: Hardware, old: Settings, flags: Flags, entries: list[str]) -> Transition:
    """The choices that hold from now on, and the kinds that follow from them."""
    variables = ",".join(variables_in(old.data.get(OUR_KEY, "")))
    original = old.choices.original or Original(kinds=list(hardware.advertised), variables=variables)
    choices = options.apply(flags, old.choices, hardware)
    choices = replace(choices, original=runtimes.with_replaced_settings(original, setup, old, hook=choices.hook))

    with_new_choices = table.build(hardware.inventory, replace(old, choices=choices), entries)
    excluded = _excluded(with_new_choices)
    members = layout.group(hardware, old.choices, choices, excluded, exact=flags.exact)
    _check_shares(members, flags)
    if not flags.exact and not flags.share:
        choices = layout.with_shares_following(members, hardware, choices, set(flags.shares))
    kinds = layout.arrange(members, hardware, choices, excluded, exact=flags.exact)
    choices = layout.with_members_recorded(members, kinds, hardware, choices)

    newly = excluded - _excluded(hardware.table)
    newly_excluded = [
        Gpu(device["uuid"], device["model"], device["index"])
        for key, device in with_new_choices.devices.items()
        if key in newly and device["parent"] not in newly
    ]
    return Transition(hardware, old.choices, choices, members, kinds, newly_excluded)


def _excluded(devices: table.Table) -> set[str]:
    return {key for key, device in devices.devices.items() if device["state"] == "excluded"}


def _foreign_entries(entries: list[str], hardware: Hardware) -> list[str]:
    """Other resources, and another vendor's cards even under one of our kinds."""
    foreign = [entry for entry in entries if resources.kind_of(entry) not in hardware.advertised]
    for kind, entry in hardware.advertised.items():
        foreign += [f"{kind}={value}" for value in entry.foreign]
    return foreign


def _entries(kinds: Layout, *, counts: bool) -> list[str]:
    if counts:
        return [f"{name}={len(kind.units)}" for name, kind in kinds.items()]
    return [f"{name}={unit}" for name, kind in kinds.items() for unit in kind.units]


def _in_present_order(present: list[str], wanted: list[str]) -> list[str]:
    """A list that already has the right entries keeps its order, so that nobody restarts Docker for nothing."""
    return present if sorted(present) == sorted(wanted) else wanted


def _edit_config(editor: ConfigEditor, change: Transition, *, exact: bool) -> str:
    # Names are never taken off the list: until Docker restarts, swarm goes on using the old kinds.
    editor.add_variables([ids.variable_of(kind) for kind in (*change.layout, *change.hardware.advertised)])
    editor.remember(change.choices, None if exact else change.old)
    if change.choices.hook:
        runtimes.set_hook(editor)
    else:
        runtimes.unset_hook(editor, change.old.original)
    return editor.result()


def _config_warnings(config: Settings, name: str) -> list[str]:
    unknown = [f"{name} has the unknown key {quoted(key)} under [swarmhook]" for key in config.unknown_keys()]
    return unknown + [str(settings.describe_stray(path)) for path in config.stray_choices()]


def _check_inventory(inventory: Inventory) -> None:
    if all(gpu.unreadable for gpu in inventory.usable):
        reasons = "".join(f" (GPU {index}: {reason})" for index, reason in inventory.unreadable.items())
        raise SwarmhookError(
            f"the driver reports no usable GPU{reasons}, so nothing was changed",
            "check 'nvidia-smi -L'; a card in MIG mode needs slices",
        )


def _check_shares(members: Members, flags: Flags) -> None:
    kinds = [kind for kind, gpus in members.items() if gpus]
    if unknown := [kind for kind in flags.shares if kind not in kinds]:
        raise SwarmhookError(
            f"--share names the kind {quoted(unknown[0])}", f"use one of this node's: {', '.join(kinds)}"
        )


def _kept_shares(kinds: Layout, flags: Flags) -> list[str]:
    """A kind's own share beats the node's, and `configure` may have recorded it without being asked."""
    return [
        f"{name} keeps its own share, which is {kind.share}; use --share {name}={flags.share} to change it"
        for name, kind in kinds.items()
        if flags.share and kind.share != flags.share and name not in flags.shares
    ]


def _check_names(kinds: Layout, hardware: Hardware, foreign: list[str]) -> None:
    """A task's variable has its kind in upper case, so a new kind must differ from all others by more than case."""
    other_resources = [kind for kind in resources.group(foreign) if kind not in hardware.advertised]
    names_by_variable: dict[str, list[str]] = {}
    for name in (*kinds, *other_resources):
        names_by_variable.setdefault(ids.variable_of(name), []).append(name)
    for name in kinds:
        rivals = list(names_by_variable[ids.variable_of(name)])
        rivals.remove(name)
        if rivals and name not in hardware.advertised:
            raise SwarmhookError(
                f"the kind {name} and the resource {rivals[0]} would both reach tasks as {ids.variable_of(name)}",
                "choose another name with --kind",
            )


def _check_counts(kinds: Layout, as_read: table.Table, foreign: list[str]) -> None:
    """Each count must mean to the runtime, which has only the files, exactly the units that were counted."""
    foreign_kinds = resources.group(foreign)
    for name, kind in kinds.items():
        if name in foreign_kinds:
            raise SwarmhookError(
                f"{name} also lists another vendor's cards, and swarm cannot mix a count with names",
                f"give the NVIDIA cards a kind of their own with --kind {name}=NAME, or use --no-counts",
            )
        if set(as_read.units(name)) != set(kind.units):
            raise SwarmhookError(
                f"a count could not tell that {name} means {listed([notes.name_of(gpu) for gpu in kind.gpus])}",
                "give each GPU a single kind with --by-model or --kind GPU=NAME, or use --no-counts",
            )


def _check_memory_limits(setup: Setup, inventory: Inventory, config: Settings, flags: Flags) -> list[str]:
    """Refuses the flag. An earlier choice only earns warnings, so that a run at boot still advertises the GPUs."""
    if not config.choices.limit_memory:
        return []
    obstacles = enforcement.obstacles(setup.root, inventory, config, setup.info)
    if obstacles and (flags.limit_memory or flags.hook):
        reasons = "; ".join(f"{problem.message} ({problem.fix})" for problem in obstacles)
        raise SwarmhookError(f"this node cannot enforce --limit-memory: {reasons}", "or go without: --no-limit-memory")
    return [f"memory can no longer be limited: {problem}, or use --no-limit-memory" for problem in obstacles]
