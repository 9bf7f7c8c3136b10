"""A person takes a GPU out of service, or puts it back."""

import time
from dataclasses import dataclass, replace

from swarmhook.node import inventory, survey, withdrawals
from swarmhook.node.survey import Survey
from swarmhook.node.withdrawals import Withdrawal
from swarmhook.nvidia import readings, verdicts
from swarmhook.runtime import events, ids, paths
from swarmhook.runtime.errors import SwarmhookError, listed, quoted
from swarmhook.runtime.shapes import Device

from . import health, record
from .watch import name_of

REASON_LIMIT = 500
NO_REASON = "no reason was given"
# A cordon is often wanted because the driver hangs, so do not wait long for what is already known.
_SHORT_WAIT = 3


@dataclass(frozen=True)
class Cordoned:
    cordon: Withdrawal
    before: Withdrawal | None


@dataclass(frozen=True)
class Uncordoned:
    cordons: list[Withdrawal]  # those that were lifted, from the card and from its slices
    failure: Withdrawal | None


def look(root: str) -> Survey:
    return survey.survey(root, _SHORT_WAIT if inventory.last_good(root) else survey.NVML_SECONDS)


def look_again(before: Survey) -> Survey:
    """With the cordons and failures as they are now, and no new question to the driver."""
    return survey.gather(before.root, lambda _settings: before.driver, lambda _sources: None)


def find(node: Survey, name: str) -> Device:
    """The one GPU that an index, a UUID or the start of one means."""
    name = name.strip()
    found = node.table.named(name)
    if len(found) > 1:
        choices = listed([device["uuid"] for device in found])
        raise SwarmhookError(f"{quoted(name)} could mean {choices}", "give more of the UUID, or the GPU's index")
    if not found and node.driver_problem:
        problem = f"no GPU {quoted(name)} is known, and {node.driver_problem.message}"
        raise SwarmhookError(problem, "name it by its UUID, which 'docker info' and 'swarmhook status --json' show")
    if not found:
        indices = listed([device["index"] for device in node.table.devices.values() if device["index"]], most=16)
        fix = f"give a UUID, or one of the indices {indices}" if indices else "run this on the node that has the GPU"
        raise SwarmhookError(f"this node has no GPU {quoted(name)}", fix)
    if not found[0]["uuid"]:
        problem = f"GPU {found[0]['index']} has never told its UUID, because {found[0]['reason']}"
        raise SwarmhookError(problem, "it is out of service until the driver can open it")
    return found[0]


def cordon(root: str, device: Device, reason: str) -> Cordoned:
    """A second cordon changes only the reason, and only if it gives one."""
    reason = reason.strip()
    if len(reason) > REASON_LIMIT:
        raise SwarmhookError(f"the reason has {len(reason)} characters", f"give at most {REASON_LIMIT}")
    with withdrawals.editing(root, paths.CORDONS) as cordons:
        before = cordons.get(device["uuid"])
        if before:
            after = Withdrawal(reason or before.reason, before.since)
        else:
            after = Withdrawal(reason or NO_REASON, int(time.time()))
        cordons[device["uuid"]] = after
    if after != before:
        events.record(root, "cordoned", "", f"{name_of(device)} was cordoned: {after.reason}")
    return Cordoned(after, before)


def is_cordoned(root: str, uuid: str) -> bool:
    return uuid in withdrawals.load(root, paths.CORDONS)


def absent_but_withdrawn(node: Survey, name: str) -> str:
    """The UUID of a card that has left the node while it was out of service, if that is what the name means."""
    if not name.strip() or node.table.named(name.strip()):
        return ""
    withdrawn = {**withdrawals.load(node.root, paths.CORDONS), **withdrawals.load(node.root, paths.FAILURES)}
    matches = ids.matching(name.strip(), withdrawn)
    return matches[0] if len(matches) == 1 else ""


def uncordon(node: Survey, uuid: str) -> Uncordoned:
    """The card starts with a clean record, so its earlier failures no longer count as repeats."""
    root = node.root
    uuids = dict.fromkeys([uuid, *(device["uuid"] for device in node.table.with_slices(uuid))])
    with record.lock(root):
        _forget(root, uuid)
        with withdrawals.editing(root, paths.FAILURES) as failures:
            failure = failures.pop(uuid, None)
    with withdrawals.editing(root, paths.CORDONS) as cordons:
        lifted = [cordons.pop(each) for each in uuids if each in cordons]
    if lifted or failure:
        device = node.table.devices.get(uuid)
        events.record(root, "uncordoned", "", f"{name_of(device) if device else uuid} was uncordoned")
    return Uncordoned(lifted, failure)


def standing_evidence(node: Survey, device: Device) -> str:
    """What the driver holds against the card at this moment, if it answers in time."""
    taken = readings.take(node.settings.driver_root and node.root + node.settings.driver_root, _SHORT_WAIT)
    evidence = verdicts.drivers_evidence(verdicts.reading_of_card(device, taken))
    return health.CardHealth(evidence).reason


def _forget(root: str, uuid: str) -> None:
    try:
        stored = record.load(root)
    except record.Damaged:
        return  # the monitor begins it afresh from the list of failures
    if uuid in stored.cards:
        record.save(root, replace(stored, cards={key: card for key, card in stored.cards.items() if key != uuid}))
