"""Puts what one pass saw into the node's report."""

from swarmhook.doctor import checks
from swarmhook.node.survey import Survey
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import events, files, ids
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.runtime.shapes import Device
from swarmhook.swarm import reports, supplies
from swarmhook.swarm.reports import Card, Event, Finding, Holder, Report, Supply

from . import docker_gate, health
from .tenants import Tenants
from .watch import reading_of

RECENT_EVENTS = 20


def build(
    node: Survey, readings: Readings, tenants: Tenants, findings: list[Finding], problems: list[Problem]
) -> Report:
    cards = [_card(device, node, readings, tenants) for device in node.table.devices.values()]
    return Report(
        cards=cards,
        supplies=_supplies(node, tenants),
        findings=findings,
        events=[_event(entry) for entry in events.recent(node.root, RECENT_EVENTS)],
        problems=[str(problem) for problem in problems],
        driver=node.inventory.driver,
    )


def blind_spots(node: Survey, readings: Readings, tenants: Tenants) -> list[Problem]:
    """What could not be seen, and why."""
    problems = [node.settings_problem, node.docker_files_problem, tenants.problem]
    if unseen := readings.problem or node.driver_problem:
        problems.append(Problem(f"health unknown: {unseen.message}", unseen.fix))
    return [problem for problem in problems if problem]


def doctors_findings(node: Survey) -> list[Finding]:
    if not docker_gate.is_open(node.root):
        return [Finding("docker", "fail", docker_gate.STOPPED.message, docker_gate.STOPPED.fix)]
    return [Finding(check, found.status, found.message, found.fix) for check, found in checks.run(node.root)]


def age_of_last(root: str) -> int | None:
    """Seconds since a monitor wrote this node's report, if one has since the node booted."""
    try:
        last = reports.parse(files.read(f"{root}{reports.FOLDER}/{reports.FILE_NAME}", reports.SIZE_LIMIT))
    except SwarmhookError:
        return None
    return max(reports.stamped(last).uptime - last.uptime, 0)


def _card(device: Device, node: Survey, readings: Readings, tenants: Tenants) -> Card:
    reading = readings.by_uuid.get(device["uuid"])
    whole_card = node.table.devices.get(device["parent"], device)
    return Card(
        uuid=device["uuid"],
        state=device["state"],
        index=device["index"],
        model=device["model"],
        parent=device["parent"],
        memory_mib=device["memory_mib"],
        kinds=device["kinds"],
        slots=device["slots"],
        slot_mib=device["slot_mib"],
        reason=device["reason"],
        since=device["since"],
        health_known=not health.why_unknown(reading_of(whole_card, readings)),
        utilisation=reading.utilisation if reading else None,
        memory_used_mib=reading.memory_used_mib if reading else None,
        holders=_holders(device, tenants),
    )


def _holders(device: Device, tenants: Tenants) -> list[Holder]:
    holders = []
    for lease in tenants.leases:
        slots = sum(ids.gpu_of(unit) == device["uuid"] for unit in lease["units"])
        if slots:
            container = tenants.containers.get(lease["container"], {})
            labels = container.get("Labels") or {}
            name = (container.get("Names") or [""])[0].lstrip("/")
            service = labels.get("com.docker.swarm.service.name", "")
            holders.append(Holder(lease["container"], name, service, "", tenants.task_of(lease), slots, lease["since"]))
    return holders


def _supplies(node: Survey, tenants: Tenants) -> list[Supply] | None:
    """None where a guess could take away a placeholder that is needed."""
    cannot_tell_tasks_from_others = tenants.problem and tenants.leases
    has_no_inventory = node.driver.inventory is None
    if node.settings_problem or node.docker_files_problem or cannot_tell_tasks_from_others or has_no_inventory:
        return None
    ready = {uuid for uuid, device in node.table.devices.items() if device["state"] == "ready"}
    leased = {unit: tenants.task_of(lease) for lease in tenants.leases for unit in lease["units"]}
    return [supplies.supply_of(kind, node.table.units(kind), ready, leased) for kind in node.table.advertised]


def _event(entry: dict[str, str]) -> Event:
    return Event(entry["time"], entry["event"], entry["container"], entry["message"], entry.get("name", ""))
