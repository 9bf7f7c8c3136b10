"""Puts what one pass saw into the node's report."""

from swarmhook.doctor import checks
from swarmhook.node import access, occupants, presence
from swarmhook.node.survey import Survey
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import events, files, ids
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.swarm import cards, reports, supplies
from swarmhook.swarm.reports import Card, Event, Finding, Report, Supply

from . import docker_gate
from .tenants import Tenants
from .usage import idle

RECENT_EVENTS = 20


def build(
    node: Survey, readings: Readings, tenants: Tenants, findings: list[Finding], problems: list[Problem]
) -> Report:
    return Report(
        cards=_cards(node, readings, tenants),
        supplies=_supplies(node, tenants),
        findings=findings,
        events=[_event(entry) for entry in events.recent(node.root, RECENT_EVENTS)],
        problems=[str(problem) for problem in problems],
        driver=node.inventory.driver,
    )


def blind_spots(node: Survey, readings: Readings, tenants: Tenants) -> list[Problem]:
    """What could not be seen, and why."""
    problems = [node.settings_problem, node.docker_files_problem, tenants.problem]
    if not access.may_look(node.root):
        problems.append(access.NEEDS_ROOT)
    unseen = readings.problem or node.driver_problem
    if unseen and presence.has_gpus(node):
        problems.append(Problem(f"health unknown: {unseen.message}", unseen.fix))
    return [problem for problem in problems if problem]


def doctors_findings(node: Survey, readings: Readings) -> list[Finding]:
    findings = checks.for_report(node, readings, may_ask_docker=docker_gate.is_open(node.root))
    return [Finding(each.check, each.status, each.problem.message, each.problem.fix) for each in findings]


def age_of_last(root: str) -> int | None:
    """Seconds since a monitor wrote this node's report, if one has since the node booted."""
    try:
        last = reports.parse(files.read(f"{root}{reports.FOLDER}/{reports.FILE_NAME}", reports.SIZE_LIMIT))
    except SwarmhookError:
        return None
    return max(reports.stamped(last).uptime - last.uptime, 0)


def _cards(node: Survey, readings: Readings, tenants: Tenants) -> list[Card]:
    present = occupants.find(node, tenants.leases, tenants.containers.values(), readings)
    rows = cards.of_node(node.table, present, readings)
    idle.fill_in(node.root, tenants.leases, rows)
    return rows


def _supplies(node: Survey, tenants: Tenants) -> list[Supply] | None:
    """None where a guess could take away a placeholder that is needed."""
    cannot_tell_tasks_from_others = tenants.problem and tenants.leases
    has_no_inventory = node.driver.inventory is None
    if node.settings_problem or node.docker_files_problem or cannot_tell_tasks_from_others or has_no_inventory:
        return None
    ready = {uuid for uuid, device in node.table.devices.items() if device["state"] == "ready"}
    leased = {unit: tenants.task_of(lease) for lease in tenants.leases for unit in lease["units"]}
    # An exclusion takes a card out of Docker's files at once, but swarm counts it until Docker restarts.
    excluded = {uuid for uuid, device in node.table.devices.items() if device["state"] == "excluded"}
    still_held = [unit for unit in leased if ids.gpu_of(unit) in excluded]
    emptied = [pool["kind"] for pool in node.table.pools.values() if pool["slots"] and pool["slots"].keys() <= excluded]
    return [
        supplies.supply_of(kind, list(dict.fromkeys([*node.table.units(kind), *still_held])), ready, leased)
        for kind in dict.fromkeys([*node.table.advertised, *emptied])
    ]


def _event(entry: dict[str, str]) -> Event:
    return Event(entry["time"], entry["event"], entry["container"], entry["message"], entry.get("name", ""))
