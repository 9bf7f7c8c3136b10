"""A person takes a GPU out of service, or puts it back."""

import time
from dataclasses import dataclass, replace

from swarmhook.base import events, ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import listed, quoted

from . import devices, inventory, survey, withdrawals
from .cards import Card
from .survey import Survey
from .withdrawals import Withdrawal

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


def quick_survey(root: str) -> Survey:
    return survey.survey(root, _SHORT_WAIT if inventory.last_good(root) else survey.NVML_SECONDS)


def find(node: Survey, name: str) -> Card:
    """The one GPU that an index, a UUID or the start of one means."""
    name = name.strip()
    offered = {key: card for key, card in node.table.cards.items() if not card.is_gpu}
    if device := offered.get(devices.name_of(name) or name):
        return device
    if offered and not ids.is_gpu(name):
        names = listed([card.handle for card in offered.values()], most=16)
        raise SwarmhookError(f"this node offers no device {quoted(name)}", f"give one of {names}")
    found = node.table.named(name)
    if len(found) > 1:
        choices = listed([card.uuid for card in found])
        raise SwarmhookError(f"{quoted(name)} could mean {choices}", "give more of the UUID, or the GPU's index")
    if not found and node.driver.problem:
        problem = f"no GPU {quoted(name)} is known, and {node.driver.problem.message}"
        raise SwarmhookError(problem, "name it by its UUID, which 'docker info' and 'swarmhook status --json' show")
    if not found:
        indices = listed([card.index for card in node.table.gpus.values() if card.index], most=16)
        fix = f"give a UUID, or one of the indices {indices}" if indices else "run this on the node that has the GPU"
        raise SwarmhookError(f"this node has no GPU {quoted(name)}", fix)
    if not found[0].uuid:
        problem = f"GPU {found[0].index} has never told its UUID, because {found[0].reason}"
        raise SwarmhookError(problem, "it is out of service until the driver can open it")
    return found[0]


def cordon(root: str, card: Card, reason: str) -> Cordoned:
    """A second cordon changes only the reason, and only if it gives one."""
    reason = reason.strip()
    if len(reason) > REASON_LIMIT:
        raise SwarmhookError(f"the reason has {len(reason)} characters", f"give at most {REASON_LIMIT}")
    with withdrawals.editing_cordons(root) as cordons:
        before = cordons.get(card.uuid)
        if before:
            after = Withdrawal(reason or before.reason, before.since)
        else:
            after = Withdrawal(reason or NO_REASON, int(time.time()))
        cordons[card.uuid] = after
    if after != before:
        events.record(root, "cordoned", "", f"{card.name} was cordoned: {after.reason}")
    return Cordoned(after, before)


def is_cordoned(root: str, uuid: str) -> bool:
    return uuid in withdrawals.cordons(root)


def absent_but_withdrawn(node: Survey, name: str) -> str:
    """The UUID of a card that has left the node while it was out of service, if that is what the name means."""
    if not name.strip() or node.table.named(name.strip()) or devices.name_of(name) in node.table.cards:
        return ""
    withdrawn = {**withdrawals.cordons(node.root), **withdrawals.failures(node.root)}
    matches = ids.matching(name.strip(), withdrawn)
    return matches[0] if len(matches) == 1 else ""


def uncordon(node: Survey, uuid: str) -> Uncordoned:
    """The card starts with a clean record, so its earlier failures no longer count as repeats."""
    root = node.root
    uuids = dict.fromkeys([uuid, *(card.uuid for card in node.table.with_slices(uuid))])
    with withdrawals.HEALTH.lock(root):
        failure = withdrawals.failures(root).get(uuid)
        record = withdrawals.load_health(root)
        if uuid in record.cards:
            others = {key: health for key, health in record.cards.items() if key != uuid}
            withdrawals.save_health(root, replace(record, cards=others))
    with withdrawals.editing_cordons(root) as cordons:
        lifted = [cordons.pop(each) for each in uuids if each in cordons]
    if lifted or failure:
        card = node.table.cards.get(uuid)
        events.record(root, "uncordoned", "", f"{card.name if card else uuid} was uncordoned")
    return Uncordoned(lifted, failure)
