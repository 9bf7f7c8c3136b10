"""The plan that advertises this node's GPUs and puts swarmhook in the path of its containers."""

from dataclasses import replace

from swarmhook.base import ids, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.engine import resources
from swarmhook.engine.daemon_json import LABELS, RESOURCES, RESOURCES_MISSPELT, RUNTIME_NAME
from swarmhook.node import enforcement, offers, settings, snapshot_builder, survey, table
from swarmhook.node import inventory as inventories
from swarmhook.node.advertised import possible_gpu_resources
from swarmhook.node.choices import Original
from swarmhook.node.offers import Offers
from swarmhook.node.settings import Settings
from swarmhook.node.toml_values import OUR_KEY, variables_in
from swarmhook.nvidia import nvml
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import injection

from . import counts, device_offers, engine_labels, front, layout, losses, notes, options, runtimes, units, validate
from .config_edit import ConfigEditor
from .layout import Hardware
from .notes import Transition
from .options import Flags
from .plan import Plan
from .setup import Setup


def ask_driver(root: str) -> Inventory | None:
    """None on a machine that has no GPU."""
    name = root + paths.CONFIG
    mended = ConfigEditor(settings.read_text(root), name).result()
    driver_root = settings.parse(mended, name).driver_root
    try:
        found = inventories.ask(root, driver_root=driver_root)
    except SwarmhookError as error:
        if isinstance(error, nvml.NotLoaded) and not survey.survey(root, inventory=Inventory([])).has_gpus:
            return None
        raise SwarmhookError(error.problem.message, f"{error.problem.fix}, or give the GPUs with --gpus-from") from None
    return found if found.gpus or survey.survey(root, inventory=found).has_gpus else None


def plan_without_gpus(setup: Setup, flags: Flags, *, restart: bool) -> Plan:
    """Such a machine may come to lead the swarm, and so runs the monitor. Docker changes only for its devices."""
    name = setup.root + paths.CONFIG
    editor = ConfigEditor(setup.text(paths.CONFIG), name)
    old = settings.parse(editor.result(), name).choices
    if flags.devices or old.devices:
        return _plan(setup, Inventory([]), flags, restart=restart, is_from_driver=False)
    monitor = old.monitor if flags.monitor is None and not flags.exact else flags.monitor
    choices = replace(old, monitor=False if monitor is False else None)
    changes = []
    if (choices.monitor is False) != (old.monitor is False):
        editor.remember(choices, old)
        changes = setup.text_change(paths.CONFIG, editor.result())
    changes += units.changes(setup, monitor=choices.monitor is not False, has_gpus=False)
    is_about_gpus = replace(flags, monitor=None, exact=False) != Flags()
    warnings = ["the choices about GPUs were passed over, since this machine has none"] if is_about_gpus else []
    return Plan(changes, notes=warnings, choices=choices, concerns_docker=False)


def plan(
    setup: Setup, inventory: Inventory, flags: Flags, *, restart: bool = False, is_from_driver: bool = False
) -> Plan:
    _check_inventory(inventory)
    return _plan(setup, inventory, flags, restart=restart, is_from_driver=is_from_driver)


def _plan(setup: Setup, inventory: Inventory, flags: Flags, *, restart: bool, is_from_driver: bool) -> Plan:
    validate.check_docker_flavour(setup)
    config_name = setup.root + paths.CONFIG
    editor = ConfigEditor(setup.text(paths.CONFIG), config_name)
    old = settings.parse(editor.result(), config_name)
    if old.faults and not flags.exact:
        raise old.faults[0].error()

    daemon = setup.daemon()
    entries = [*daemon.resources, *(daemon.data.get(RESOURCES_MISSPELT) or ())]
    hardware = Hardware(inventory, old, entries, setup.offers)
    change, warnings = _decide(setup, hardware, old, flags, entries, restart=restart)
    is_kept = not flags.exact and counts.keeps_hand_made_resources(setup, hardware, change.choices)
    if is_kept:
        change, about_later = _as_advertised(change)
        warnings += about_later
    of_devices = device_offers.offers_for(
        setup, old, change.choices, may_drop=counts.may_drop_cards(setup, restart=restart)
    )
    if both := sorted(of_devices.keys() & change.offers.keys()):
        raise SwarmhookError(f"{both[0]} is the kind of NVIDIA GPUs here", "give the device a kind of its own")
    all_offers = {**change.offers, **of_devices}
    device_kinds = {*of_devices, *old.choices.devices, *(hardware.table.kinds.keys() - hardware.table.gpu_kinds.keys())}
    entries = [entry for entry in entries if resources.kind_of(entry) not in device_kinds]
    foreign = _foreign_entries(entries, hardware)
    _check_names(all_offers, hardware, foreign)
    _check_counts(change.offers, foreign)

    # A kind that is taken back lowers a count, so no task of it is left when Docker restarts.
    editor.remove_variables([ids.variable_of(kind) for kind in device_kinds - all_offers.keys()])
    editor.add_variables([ids.variable_of(kind) for kind in of_devices])
    config = _edit_config(editor, change, exact=flags.exact)
    new = settings.parse(config, config_name)
    advertised = daemon.resources if is_kept else [*foreign, *offers.entries_of(all_offers)]
    edited = daemon.edited(
        {
            RESOURCES_MISSPELT: None,
            RESOURCES: _in_present_order(daemon.resources, advertised),
            LABELS: _in_present_order(
                daemon.labels, [*engine_labels.foreign(daemon.labels), *_labels(change, of_devices)]
            ),
            **runtimes.daemon_settings(setup, change.choices),
        }
    )

    warnings += [*editor.repairs, *notes.about(change, with_repairs=not is_kept), *_config_warnings(new, config_name)]
    warnings += _kept_shares(change.offers, flags)
    warnings += map(str, possible_gpu_resources(entries, hardware.table.gpu_kinds))
    limits_memory, about_limits = _memory_limits(setup, change, new, flags, is_from_driver=is_from_driver)
    warnings += about_limits
    runc = runtimes.low_level_runtime(new, setup.root)
    if daemon.default_runtime not in (RUNTIME_NAME, edited.default_runtime) and not old.choices.hook:
        warnings += runtimes.takeover_warnings(setup, runc)
    if not setup.root:
        warnings += validate.exposure_warnings()
    refusals, about_keepers = losses.of_gpus(setup, inventory, old, new, change.offers)
    warnings += about_keepers
    if flags.unreserved:  # the owner has chosen, and is only told
        warnings += [refusal.message for refusal in refusals]
        refusals = []

    # Each file goes before the one that relies on it, and the hook stays until the runtime can take over.
    edits = [
        *setup.change(paths.OFFER, offers.encode(all_offers)),
        *setup.text_change(paths.CONFIG, config),
        *setup.text_change(setup.daemon_path, edited.source),
    ]
    if old.choices.hook and not change.choices.hook:
        edits.reverse()
    script = paths.HOOK_FRONT if change.choices.hook else paths.RUNTIME_FRONT
    return Plan(
        changes=[
            *setup.script_change(script, front.render(script, new.runtime, runc)),
            *edits,
            *units.changes(setup, monitor=change.choices.monitor is not False, has_gpus=True),
        ],
        daemon=edited,
        notes=warnings,
        refusals=refusals,
        choices=change.choices,
        offers=all_offers,
        inventory=inventory,
        is_from_driver=is_from_driver,
        newly_excluded=change.newly_excluded,
        limits_memory=limits_memory,
    )


def finish(root: str, written: Plan) -> list[str]:
    """Seeds the last good inventory, so that no start need wait for a slow driver. Returns warnings."""
    if not written.inventory:
        return []
    if written.is_from_driver:
        inventories.remember(root, written.inventory)
    offered = {gpu.uuid for offer in written.offers.values() for gpu in offer.gpus}
    uuids = [gpu.uuid for gpu in written.inventory.usable if gpu.uuid in offered and not gpu.unreadable]
    if root or not uuids:
        return []
    try:
        injection.choose_injector(uuids, snapshot_builder.build(root, written.inventory))
    except SwarmhookError as error:
        return [f"GPU tasks will be refused: {error}"]
    return []


def _decide(
    setup: Setup, hardware: Hardware, old: Settings, flags: Flags, entries: list[str], *, restart: bool
) -> tuple[Transition, list[str]]:
    """The choices that hold from now on, and the kinds that follow from them. Also returns warnings."""
    variables = ",".join(variables_in(old.data.get(OUR_KEY, "")))
    original = old.choices.original or Original(kinds=list(hardware.advertised), variables=variables)
    choices = options.apply(flags, old.choices, hardware, is_at_boot=setup.is_at_boot)
    choices = replace(choices, original=runtimes.with_replaced_settings(original, setup, old, hook=choices.hook))
    warnings: list[str] = []
    if choices.counts is None:
        has_counts, warnings = counts.by_default(setup, hardware, restart=restart, exact=flags.exact)
        choices = replace(choices, counts=has_counts or None)  # UUIDs that nobody chose are not remembered
    with_new_choices = table.build(hardware.inventory, replace(old, choices=choices), entries, setup.offers)
    excluded = _excluded(with_new_choices)

    # A card that seems to have gone may be one that the driver cannot open.
    may_drop = counts.may_drop_cards(setup, restart=restart) and not hardware.has_unknown_cards
    keeps_counts = bool(choices.counts) and not may_drop
    members = layout.group(hardware, old.choices, choices, excluded, exact=flags.exact, keeps_counts=keeps_counts)
    _check_shares([*(kind for kind, gpus in members.items() if gpus), *choices.devices], flags)
    if not flags.exact and not flags.share:
        choices = layout.with_shares_following(members, hardware, choices, set(flags.shares))
    kinds = layout.arrange(members, hardware, choices, excluded, exact=flags.exact, keeps_counts=keeps_counts)

    newly = excluded - _excluded(hardware.table)
    newly_excluded = [card for key, card in with_new_choices.cards.items() if key in newly and card.parent not in newly]
    return Transition(hardware, old.choices, choices, members, kinds, newly_excluded), warnings


def _as_advertised(change: Transition) -> tuple[Transition, list[str]]:
    """The same change with the present offers, and a warning if the planned ones have other cards."""
    present = {kind: entry.offer for kind, entry in change.hardware.advertised.items()}

    def units_in(of_kinds: Offers) -> dict[str, object]:
        return {kind: (set(offer.units), offer.count) for kind, offer in of_kinds.items()}

    warnings = []
    if units_in(present) != units_in(change.offers):
        message = "daemon.json does not advertise just the GPUs that are here, and mending that would stop the tasks"
        warnings.append(f"{message}; to mend it, {counts.drain_first('this again with --restart')}")
    return replace(change, offers=present), warnings


def _labels(change: Transition, of_devices: Offers) -> list[str]:
    gpus = list(dict.fromkeys(gpu for offer in change.offers.values() for gpu in offer.gpus))
    counted = {kind: offer.count for kind, offer in change.offers.items() if offer.count is not None}
    described = engine_labels.describe(gpus, change.hardware.models, change.hardware.inventory)
    return [*described, *engine_labels.of_counts(counted), *engine_labels.of_devices(list(of_devices))]


def _excluded(devices: table.Table) -> set[str]:
    return {key for key, card in devices.cards.items() if card.state == "excluded"}


def _foreign_entries(entries: list[str], hardware: Hardware) -> list[str]:
    """Other resources, and another vendor's cards even under one of our kinds."""
    foreign = [entry for entry in entries if resources.kind_of(entry) not in hardware.advertised]
    for kind, entry in hardware.advertised.items():
        foreign += [f"{kind}={value}" for value in entry.foreign]
    return foreign


def _in_present_order(present: list[str], wanted: list[str]) -> list[str]:
    """A list that already has the right entries keeps its order, so that nobody restarts Docker for nothing."""
    return present if sorted(present) == sorted(wanted) else wanted


def _edit_config(editor: ConfigEditor, change: Transition, *, exact: bool) -> str:
    # Names are never taken off the list: until Docker restarts, swarm goes on using the old kinds.
    editor.add_variables([ids.variable_of(kind) for kind in (*change.offers, *change.hardware.advertised)])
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


def _check_shares(kinds: list[str], flags: Flags) -> None:
    if unknown := [kind for kind in flags.shares if kind not in kinds]:
        raise SwarmhookError(
            f"--share names the kind {quoted(unknown[0])}", f"use one of this node's: {', '.join(kinds)}"
        )


def _kept_shares(kinds: Offers, flags: Flags) -> list[str]:
    """A kind's own share beats the node's, and `configure` may have recorded it without being asked."""
    return [
        f"{name} keeps its own share, which is {kind.share}; use --share {name}={flags.share} to change it"
        for name, kind in kinds.items()
        if flags.share and kind.share != flags.share and name not in flags.shares
    ]


def _check_names(kinds: Offers, hardware: Hardware, foreign: list[str]) -> None:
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


def _check_counts(kinds: Offers, foreign: list[str]) -> None:
    for name in resources.group(foreign):
        if name in kinds and kinds[name].count is not None:
            raise SwarmhookError(
                f"{name} also lists another vendor's cards, and swarm cannot mix a count with names",
                f"give the NVIDIA cards a kind of their own with --kind {name}=NAME, or use --no-counts",
            )


def _memory_limits(
    setup: Setup, change: Transition, config: Settings, flags: Flags, *, is_from_driver: bool
) -> tuple[bool, list[str]]:
    """Whether shares of a size are enforced, and warnings.

    It refuses the flag. An earlier choice only earns warnings, so that a run at boot still advertises the GPUs.
    """
    has_sizes = any(offer.share.mib for offer in change.offers.values())
    if not config.choices.expects_memory_limits(has_sizes):
        return False, []
    if is_from_driver:
        obstacles = enforcement.obstacles(setup.root, change.hardware.inventory, config, setup.info)
    else:  # this machine may only be building an image, so its driver and toolkit tell nothing
        obstacles = enforcement.obstacles_in(config)
    reasons = "; ".join(f"{problem.message} ({problem.fix})" for problem in obstacles)
    if not obstacles:
        return has_sizes, []
    if not config.choices.limit_memory:
        return False, [f"this node cannot hold a task to its share of a card's memory: {reasons}"]
    if flags.limit_memory or flags.hook:
        raise SwarmhookError(f"this node cannot enforce --limit-memory: {reasons}", "or go without: --no-limit-memory")
    return False, [f"memory can no longer be limited: {problem}, or use --no-limit-memory" for problem in obstacles]
