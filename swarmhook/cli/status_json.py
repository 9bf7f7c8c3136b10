"""The JSON of `status`. Its fields are public."""

from swarmhook.doctor import occupancy
from swarmhook.node.occupants import Occupants
from swarmhook.node.processes import GpuProcess
from swarmhook.runtime import events
from swarmhook.runtime.shapes import Json
from swarmhook.swarm import capacity, dangers
from swarmhook.swarm.relay import Reading
from swarmhook.swarm.reports import Card, Holder, User
from swarmhook.swarm.state import Swarm

from . import every_node
from .status_views import ThisNode


def this_node(node: ThisNode) -> Json:
    return {
        "gpus": [_local_gpu(card, present) for card, present in zip(node.view.cards, node.occupants, strict=True)],
        "events": [_event(event) for event in node.events],
        "problems": [str(problem) for problem in node.problems],
    }


def other_node(reading: Reading) -> Json:
    cards = reading.report.cards if reading.report else []
    failures = [str(finding.problem) for finding in occupancy.withdrawn(cards) if finding.status == "fail"]
    return {
        **every_node.json_of(reading),
        "gpus": [{**_gpu(card), "holders": [_holder(holder) for holder in card.holders]} for card in cards],
        "problems": [*(reading.report.problems if reading.report else ()), *failures],
    }


def timestamp(since: int) -> str:
    return events.timestamp(since) if since else ""


def _local_gpu(card: Card, present: Occupants) -> Json:
    """Here a holder has an entry for each unit that it holds."""
    holders = []
    for holder, leased in zip(card.holders, present.holders, strict=True):
        holders += [{"unit": unit, **_holder(holder)} for unit in leased.units]
    processes = None if present.processes is None else [_process(process) for process in present.processes]
    return {**_gpu(card), "holders": holders, "processes": processes}


def _gpu(card: Card) -> Json:
    return {
        "index": card.index,
        "uuid": card.uuid,
        "model": card.model,
        "parent": card.parent,
        "memory_mib": card.memory_mib,
        "kinds": card.kinds,
        "slots": card.slots,
        "slot_mib": card.slot_mib,
        "excluded": card.state == "excluded",
        "state": card.state,
        "reason": card.reason,
        "since": timestamp(card.since),
        "health_known": card.health_known,
        "utilisation": card.utilisation,
        "memory_used_mib": card.memory_used_mib,
        "users": [_user(user) for user in card.users],
    }


def _holder(holder: Holder) -> Json:
    return {
        "container": holder.container,
        "name": holder.name,
        "service": holder.service,
        "stack": holder.stack,
        "task": holder.task,
        "since": timestamp(holder.since),
        "slots": holder.slots,
        "memory_mib": holder.memory_mib or None,
        "memory_used_mib": holder.memory_used_mib,
        "idle_seconds": holder.idle_seconds,
    }


def _user(user: User) -> Json:
    return {
        "route": user.route,
        "container": user.container,
        "name": user.name,
        "service": user.service,
        "pid": user.pid or None,
        "user": user.user,
        "command": user.command,
        "memory_used_mib": user.memory_used_mib,
    }


def _process(process: GpuProcess) -> Json:
    return {
        "pid": process.pid,
        "container": process.container,
        "user": process.user,
        "command": process.command,
        "memory_used_mib": process.memory_mib,
    }


def _event(event: dict[str, str]) -> Json:
    return {key: event[key] for key in ("time", "event", "container", "message", "name") if key in event}


def swarm(state: Swarm) -> Json:
    booked = capacity.summarize(state)
    return {
        "kinds": [{"kind": row.kind, "total": row.total, "used": row.used, "free": row.free} for row in booked.kinds],
        "nodes": [_node_usage(row) for row in booked.nodes],
        "waiting": [
            {"task": task.task, "service": task.service, "wants": task.wants, "message": task.message}
            for task in booked.waiting
        ],
        "double_booked": [{"node": each.node, "gpu": each.gpu, "tasks": each.tasks} for each in booked.double_booked],
        "withheld": [{"node": each.node, "kind": each.kind, "units": each.units} for each in booked.withheld],
        "dangers": [_danger(danger) for danger in dangers.find(state)],
    }


def _node_usage(row: capacity.NodeUsage) -> Json:
    return {
        "node": row.node,
        "state": row.state,
        "kind": row.kind,
        "total": row.total,
        "used": row.used,
        "free": row.free,
    }


def _danger(danger: dangers.Danger) -> Json:
    return {
        "cause": danger.cause,
        "node": danger.node,
        "tasks": danger.tasks,
        "message": danger.problem.message,
        "fix": danger.problem.fix,
    }
