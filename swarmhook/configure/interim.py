"""The time between the write and Docker's restart: which changes are unsafe in it, and which need no restart.

The runtime follows the new files at once, while Docker and swarm go on with what they had.
"""

from dataclasses import replace

from swarmhook.engine import resources
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.node import settings, survey, table
from swarmhook.node.settings import Settings
from swarmhook.runtime import ids, paths
from swarmhook.runtime.errors import Problem, SwarmhookError

from .layout import WHOLE
from .notes import Transition
from .plan import Plan
from .setup import Setup

_FIX = "add --restart, or stop Docker first"


def danger(setup: Setup, plan: Plan) -> Problem | None:
    """Why this plan must not be left waiting for a restart of the running Docker."""
    if plan.leaves_hook_mode:
        message = "between taking out the hook and Docker's restart, nothing would limit tasks to their GPUs"
        return Problem(message, _FIX)
    for change in plan.changes:
        if change.path == paths.CONFIG and change.before and change.after:
            old, new = _settings_in(change.before), _settings_in(change.after)
            return _changed_unit(setup, old, new) or _forgotten_kind(setup, plan, old, new)
    return None


def _settings_in(content: bytes) -> Settings:
    try:
        return settings.parse(content.decode("utf-8-sig", "replace"), paths.CONFIG)
    except SwarmhookError:
        return Settings()


def _changed_unit(setup: Setup, before_change: Settings, after_change: Settings) -> Problem | None:
    """A count does not say what it counts, nor a slot its size. Only config.toml does."""
    old, new = before_change.choices, after_change.choices
    if not old.original or not new.original:
        return None  # tasks do not pass through swarmhook yet, or will no longer
    for kind, values in resources.group(setup.running_resources()).items():
        before, after = old.share_of(kind) or WHOLE, new.share_of(kind) or WHOLE
        if before == after or ids.variable_of(kind) not in before_change.runtime["gpu_variables"]:
            continue
        is_our_count = resources.count_in(values) is not None and (old.counts or kind not in old.original.kinds)
        if is_our_count or before.mib or after.mib:
            message = (
                f"this changes how much of a GPU one {kind} is, and until Docker restarts swarm would go on booking "
                "by the old measure, so tasks would not get what they reserved"
            )
            return Problem(message, _FIX)
    return None


def _forgotten_kind(setup: Setup, plan: Plan, old: Settings, new: Settings) -> Problem | None:
    """A count or a size has its meaning from the files, and swarm goes on using a kind that has left them."""
    if not plan.daemon:
        return None
    staying = resources.group(plan.daemon.resources)
    leaving = [kind for kind in _counted_or_sized_kinds(setup, old) if kind not in staying]
    if not leaving:
        return None

    inventory = plan.inventory or survey.survey(setup.root).inventory
    # The new exclusions hold on both sides: to take a card away is what they are for.
    old = replace(old, choices=replace(old.choices, exclude=new.choices.exclude))
    before = table.build(inventory, old, setup.daemon().resources)
    after = table.build(inventory, new, plan.daemon.resources)
    for kind in leaving:
        variable = ids.variable_of(kind)
        if variable in after.gpu_variables:
            is_safe = _offer(before, variable) == _offer(after, variable)
        else:
            # The runtime refuses what looks like a GPU and is not listed. Anything else would start with none.
            is_safe = ids.names_gpus(kind, resources.group(setup.running_resources())[kind])
        if not is_safe:
            message = (
                f"this node would no longer know what {kind} stands for, and until Docker restarts swarm would go on "
                "sending it tasks that reserve that kind, so they would not get what they reserved"
            )
            return Problem(message, _FIX)
    return None


def _counted_or_sized_kinds(setup: Setup, config: Settings) -> list[str]:
    """Of those that the running Docker advertises."""
    kinds = []
    for kind, values in resources.group(setup.running_resources()).items():
        is_our_count = config.choices.counts and resources.count_in(values) is not None
        is_sized = (config.choices.share_of(kind) or WHOLE).mib > 0
        if (is_our_count or is_sized) and ids.variable_of(kind) in config.runtime["gpu_variables"]:
            kinds.append(kind)
    return kinds


def _offer(devices: table.Table, variable: str) -> dict[str, tuple[int, int]]:
    """The number and size of the slots that a variable has on each ready GPU."""
    pool = devices.pools.get(variable)
    if not pool:
        return {}
    ready = [uuid for uuid in pool["slots"] if devices.devices[uuid]["state"] == "ready"]
    return {uuid: (len(pool["slots"][uuid]), pool["slot_mib"]) for uuid in ready}


def only_withdraws(setup: Setup, edited: DaemonJson, change: Transition, new: Settings) -> bool:
    """Whether Docker offers all that the new file does, and beyond that only GPUs which are excluded or have failed."""
    if not change.old.original or setup.running_default_runtime() != edited.default_runtime:
        return False
    inventory, running = change.hardware.inventory, setup.running_resources()
    without_exclusions = replace(new, choices=replace(new.choices, exclude=[]))
    offered = table.build(inventory, without_exclusions, running)
    devices = table.build(inventory, new, running).devices
    out_of_service = {uuid for uuid, device in devices.items() if device["state"] in ("excluded", "failed")}
    if not set(change.layout) <= set(offered.advertised):
        return False

    withdraws_any = False
    for name, entry in offered.advertised.items():
        wanted = set(change.layout[name].units) if name in change.layout else set()
        units = set(offered.units(name))
        number = len(units) if entry.count is None else entry.count
        has_the_right_form = (entry.count is not None) == new.choices.counts and not entry.shortened
        has_what_is_wanted = wanted <= units and number >= len(wanted)
        if not has_the_right_form or not has_what_is_wanted or new.choices.share_of(name) != change.old.share_of(name):
            return False
        if not out_of_service.issuperset(ids.gpus_of(units - wanted)):
            return False
        withdraws_any = withdraws_any or number > len(wanted)
    return withdraws_any
