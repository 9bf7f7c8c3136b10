"""One look at this node, which makes its report. The monitor stores that, and the commands show it."""

import os
from collections import Counter
from dataclasses import replace

from swarmhook.base import events, ids
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.engine import containers
from swarmhook.nvidia import health
from swarmhook.runtime.allocator import Allocator, Holdings
from swarmhook.runtime.leases import is_alive

from . import idle, network_mounts, occupants, reports
from .cards import Card
from .occupants import Occupants
from .reports import Claim, Event, Report, Supply
from .survey import Survey
from .table import NOT_LISTED

RECENT_EVENTS = 20
_DENIALS_SEARCHED = 2000
_MOST_DENIED = 200


def look(node: Survey) -> Report:
    """Never fails, and writes nothing. What cannot be seen is among the report's problems."""
    leases = node.leases()
    listed, docker_problem = {}, None
    try:
        listed = containers.live(node.root)
    except SwarmhookError as error:
        docker_problem = error.problem
    # One that has just ended must not be taken for the container of another engine.
    leases = [lease for lease in leases if lease["container"] in listed or is_alive(lease)]
    lost_pids = {} if docker_problem else occupants.lost_by_docker(node.root, leases, listed)
    present = Occupants(leases, occupants.of_running_containers(node, leases), listed, lost_pids)

    holdings = Holdings(leases)
    devices = {} if node.settings_problem else node.table.rows
    allocator = Allocator(devices, holdings)
    free = {kind: allocator.free_in(node.table.pools[ids.variable_of(kind)]) for kind in node.table.kinds}
    cards = _cards(node, present, Counter(map(ids.gpu_of, {unit for units in free.values() for unit in units})))
    idle.fill_in(node.root, leases, cards)

    # A guess could take away a placeholder that is needed.
    knows_its_kinds = node.docker_files.resources or not node.docker_files.problem
    knows_its_cards = node.driver.inventory or not node.has_gpus
    can_tell_supplies = knows_its_kinds and knows_its_cards and not (docker_problem and leases)
    report = Report(
        cards=cards,
        supplies=[_supply(node, kind, free[kind], holdings, present) for kind in free] if can_tell_supplies else None,
        events=recent_events(node.root, RECENT_EVENTS),
        denied=denied_containers(node.root),
        problems=_problems(node, docker_problem),
        network_mounts=network_mounts.network_mounts(node.root),
        driver=node.inventory.driver,
        node=os.uname().nodename,
    )
    return reports.stamped(report)


def recent_events(root: str, count: int) -> list[Event]:
    return [Event(**entry) for entry in events.recent(root, count)]


def denied_containers(root: str) -> list[str]:
    """The last of each name, so that a service which keeps restarting hides no other."""
    latest: dict[str, str] = {}
    for event in reversed(events.recent(root, _DENIALS_SEARCHED, only="denied")):
        latest.setdefault(event.get("name", ""), event["container"][:12])
    return list(latest.values())[:_MOST_DENIED]


def _cards(node: Survey, present: Occupants, free_slots: Counter[str]) -> list[Card]:
    """One for each in the table, and one for each GPU that only a lease still names."""
    known = node.table.cards
    leased = ids.gpus_of(unit for lease in present.leases for unit in lease["units"])
    gone = [Card(uuid, "failed", reason=NOT_LISTED) for uuid in leased if uuid not in known]
    cards = [replace(card, free_slots=free_slots[card.uuid]) for card in (*known.values(), *gone)]
    said = node.driver.present
    for card in cards:
        if not card.is_gpu:
            _fill_in_device(card, node, present)
            continue
        reading = said.card_of(card.parent or card.uuid, card.index)  # a slice has its card's health
        unknown = health.why_unknown(reading)
        card.health_known = not unknown
        card.why_health_unknown = "the driver does not answer" if node.driver.problem else unknown
        if card.state in ("ready", "partitioned"):
            card.unheeded_fault = health.CardHealth(health.drivers_evidence(reading)).reason
        if gpu := said.by_uuid.get(card.uuid):
            card.utilisation = gpu.utilisation
            card.memory_used_mib = gpu.memory_used_mib
            card.processes = occupants.processes_on(node.root, gpu)
        card.holders = present.holders_of(card)
        family = {card.uuid, *(each.uuid for each in node.table.with_slices(card.uuid))}
        card.users = present.users_of(card, family, gpu.only_drawing if gpu else ())
    return cards


def _fill_in_device(card: Card, node: Survey, present: Occupants) -> None:
    card.holders = [replace(holder, memory_mib=0) for holder in present.holders_of(card)]
    card.health_known = True  # it is either there or not
    if node.devices:
        card.paths = node.devices.paths(card.uuid)
        for holder in card.holders:
            holder.has_a_dead_node = node.devices.has_changed_under(card.uuid, present.nodes_of(holder.container))


def _supply(node: Survey, kind: str, free: list[str], holdings: Holdings, present: Occupants) -> Supply:
    """While the settings would refuse every task, nothing is in service."""
    entry = node.table.kinds[kind]
    claims: dict[str, Claim] = {}
    in_service = 0
    unclaimed = set(free)
    for unit in entry.all_units:
        gpu = ids.gpu_of(unit)
        is_in_service = node.table.cards[gpu].state == "ready" and not node.settings_problem
        in_service += is_in_service
        # A free slot is of no use where the holders of larger, older ones have been promised its memory.
        holders = holdings.blockers(unit) or (holdings.blockers(gpu) if is_in_service else [])
        if unit in unclaimed or not holders:
            continue
        task = present.container(holders[0]).task
        claim = claims.setdefault(task, Claim(task))
        claim.in_service += is_in_service
        claim.out_of_service += not is_in_service
    return Supply(kind, in_service, list(claims.values()), entry.count)


def _problems(node: Survey, docker_problem: Problem | None) -> list[Problem]:
    problems = [node.settings_problem, node.docker_files.problem, docker_problem]
    if (unseen := node.driver.problem) and node.has_gpus:
        problems.insert(0, Problem(f"health unknown: {unseen.message}", unseen.fix))
    if node.table.gpus and not occupants.may_look(node.root):
        problems.append(occupants.NEEDS_ROOT)
    return list(filter(None, problems))
