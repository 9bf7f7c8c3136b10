"""The JSON of `status`. Its fields are public."""

from dataclasses import asdict

from swarmhook.base import events
from swarmhook.base.errors import Problem
from swarmhook.base.shapes import Json
from swarmhook.doctor.cluster import problems_in
from swarmhook.jobs import queue
from swarmhook.node.cards import Card, Holder, User
from swarmhook.node.reports import Event, Report
from swarmhook.swarm import overbooking, summary
from swarmhook.swarm.relay import Gathered, Reading
from swarmhook.swarm.state import Swarm

from . import every_node


def of_this_node(report: Report, state: Swarm | None, denied: dict[str, Problem], error: Problem | None) -> Json:
    node = {
        "gpus": [_local_gpu(card) for card in report.cards],
        "events": [_event(event) for event in report.events],
        "problems": [str(problem) for problem in problems_in(report) if problem.level == "fail"],
    }
    return {"node": node, "cluster": _swarm(state, denied) if state else None, "error": str(error) if error else None}


def of_all_nodes(gathered: Gathered, readings: list[Reading], denied: dict[str, Problem]) -> Json:
    nodes = [_other_node(reading) for reading in readings]
    return {"nodes": nodes, "cluster": _swarm(gathered.swarm, denied), "relay_created": gathered.relay_created}


def _other_node(reading: Reading) -> Json:
    report = reading.report or Report()
    return {
        **every_node.json_of(reading),
        "gpus": [{**_gpu(card), "holders": [_holder(holder) for holder in card.holders]} for card in report.cards],
        "problems": [str(problem) for problem in problems_in(report, reading.node) if problem.level == "fail"],
    }


def timestamp(since: int) -> str:
    return events.timestamp(since) if since else ""


def _local_gpu(card: Card) -> Json:
    """Here a holder has an entry for each unit that it holds."""
    holders = [{"unit": unit, **_holder(holder)} for holder in card.holders for unit in holder.units]
    processes = None if card.processes is None else [asdict(process) for process in card.processes]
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
        "free_slots": card.free_slots,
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
        "owner": holder.owner,
        "since": timestamp(holder.since),
        "slots": holder.slots,
        "reserved": not holder.is_open,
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


def _event(event: Event) -> Json:
    return {key: value for key, value in asdict(event).items() if value or key != "name"}


def _swarm(state: Swarm, denied: dict[str, Problem]) -> Json:
    dangers = [_danger(danger) for danger in overbooking.find(state)]
    denials = [{"service": name, "message": each.message, "fix": each.fix} for name, each in denied.items()]
    return {**summary.summarize(state), "dangers": dangers, "denied": denials, "jobs": queue.count_by_state(state)}


def _danger(danger: overbooking.Danger) -> Json:
    return {
        "cause": danger.cause,
        "node": danger.node,
        "tasks": danger.tasks,
        "message": danger.problem.message,
        "fix": danger.problem.fix,
    }
