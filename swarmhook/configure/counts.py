"""When swarm may be told a new count.

If a count falls, or a kind changes between UUIDs and a count, while swarm has a task on that kind, swarm's books go
wrong: it sends waiting tasks to units that do not exist, its total for the node sinks to 0, and it then rejects running
tasks. A placeholder is such a task too. A count that grows is safe.
"""

import os
import shlex

from swarmhook.base import ids
from swarmhook.base.errors import Problem
from swarmhook.base.words import listed
from swarmhook.engine import dockerd_check, pending, resources
from swarmhook.engine.containers import Container
from swarmhook.engine.daemon_json import RESOURCES, DaemonJson
from swarmhook.engine.releases import COUNTS_WORK_FROM, UUIDS_WORK_FROM, is_before
from swarmhook.node.choices import Choices

from .layout import Hardware
from .setup import Setup


def availability_command(availability: str) -> str:
    return f"'docker node update --availability {availability} {shlex.quote(os.uname().nodename)}'"


def drain_first(command: str) -> str:
    return (
        f"run {availability_command('drain')} on a manager, then {command} here once the tasks have left, "
        f"and then {availability_command('active')}"
    )


def _tasks(setup: Setup) -> list[Container]:
    """A stopped Docker has ended its tasks, but swarm has yet to hear of that."""
    if not setup.is_in_a_swarm:
        return []
    return [each for each in setup.containers if each.task and (each.is_live or not setup.info)]


def _is_busy(setup: Setup) -> bool:
    return any(task.role not in ("relay", "courier") for task in _tasks(setup))


def keeps_hand_made_resources(setup: Setup, hardware: Hardware, choices: Choices) -> bool:
    """Whether a busy node that was set up by hand goes on advertising just what it does, so that no task is stopped.

    Even spelling out a short UUID takes a restart. An owner who has chosen kinds, shares or devices has asked for one.
    """
    has_chosen = choices.kind or choices.kinds or choices.by_model or choices.share or choices.shares or choices.devices
    if has_chosen or not (setup.info and choices.original and choices.original.kinds and _is_busy(setup)):
        return False
    is_running = RESOURCES not in pending.compare(setup.daemon(), setup.info, setup.startup).differences
    has_same_form = all((entry.count is not None) == bool(choices.counts) for entry in hardware.advertised.values())
    return is_running and has_same_form and bool(hardware.advertised)


def _takes_effect_now(setup: Setup, *, restart: bool) -> bool:
    """Otherwise the change would wait for some later start of Docker, under whatever tasks there are then."""
    return not setup.is_at_boot and (restart or not setup.docker_is_running)


def may_drop_cards(setup: Setup, *, restart: bool) -> bool:
    """Only on a drained node, where even the relay does not run. On any other, a placeholder may be on its way."""
    return _takes_effect_now(setup, restart=restart) and not _tasks(setup)


def by_default(setup: Setup, hardware: Hardware, *, restart: bool, exact: bool) -> tuple[bool, list[str]]:
    """Whether a node whose owner has not chosen advertises counts, and what to tell the owner if it does not."""
    version = str(setup.info.get("ServerVersion")) if setup.info else dockerd_check.version()
    if is_before(version, COUNTS_WORK_FROM) and not is_before(version, UUIDS_WORK_FROM):
        return False, [
            f"this node advertises UUIDs, because Docker {version} misjudges counts; upgrade Docker to "
            f"{COUNTS_WORK_FROM} or later on every manager and here, and run this again"
        ]
    if mixed := [kind for kind, entry in hardware.advertised.items() if entry.foreign]:
        return False, [
            f"this node advertises UUIDs, because {mixed[0]} also lists another vendor's cards; to have counts, give "
            f"the NVIDIA cards a kind of their own with --kind {mixed[0]}=NAME"
        ]
    running = resources.group(setup.running_resources())
    named = [kind for kind in hardware.advertised if kind in running and resources.count_in(running[kind]) is None]
    if not named or exact or (_takes_effect_now(setup, restart=restart) and not _is_busy(setup)):
        return True, []
    command = "'sudo swarmhook configure --restart'"
    finish = drain_first(command) if setup.is_in_a_swarm else f"run {command}"
    return False, [f"this node still advertises UUIDs, with which swarm can book one GPU twice; for counts, {finish}"]


def refusals(setup: Setup, planned: DaemonJson, *, restart: bool) -> list[Problem]:
    before, after = resources.group(setup.running_resources()), resources.group(planned.resources)
    kinds = [kind for kind in before if _shrinks(before[kind], after.get(kind))]
    if not restart and setup.info:
        in_the_file = resources.group(setup.daemon().resources)
        kinds = [kind for kind in kinds if in_the_file.get(kind) != after.get(kind)]  # the others are not our doing
    if not kinds:
        return []

    variables = set(map(ids.variable_of, kinds))
    tasks = [task.short_name for task in _tasks(setup) if variables.intersection(task.variables)]
    changes = listed([_describe(kind, before, after) for kind in kinds])
    harm = f"this {changes}. That corrupts swarm's books if it has tasks here"
    again = "this again with --restart"
    if tasks and not setup.info:
        return [Problem(f"{harm}, and Docker cannot be asked whether it has", f"start Docker, {drain_first(again)}")]
    if tasks:
        return [Problem(f"{harm}, and it has {listed(sorted(tasks))}", drain_first(again))]
    if setup.is_in_a_swarm and not _takes_effect_now(setup, restart=restart):
        return [Problem(f"{harm}, as it may when Docker next starts", "add --restart, or stop Docker first")]
    return []


def _shrinks(before: list[str], after: list[str] | None) -> bool:
    old, new = resources.count_in(before), resources.count_in(after) if after else None
    if old is None:
        return new is not None
    return old > 0 and (new is None or new < old)


def _describe(kind: str, before: resources.Resources, after: resources.Resources) -> str:
    old, new = resources.count_in(before[kind]), resources.count_in(after.get(kind, ["0"]))
    if old is None:
        return f"turns {kind} from UUIDs into a count"
    if new is None:
        return f"turns {kind} from a count into UUIDs"
    return f"lowers {kind} from {old} to {new}"
