import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import click

from swarmhook.base import paths
from swarmhook.engine import client
from swarmhook.jobs import storage, view
from swarmhook.node.look import denied_containers, recent_events
from swarmhook.node.reports import Report
from swarmhook.swarm import relay, state
from swarmhook.swarm.explain import Explanation, find_service
from swarmhook.swarm.explain import explain as explain_service
from swarmhook.swarm.placement import REASONS
from swarmhook.swarm.relay import Reading

from . import common_options, output

if TYPE_CHECKING:
    import docker

_RECENT_EVENTS = 50
_MOST_REJECTIONS = 3


@click.command(short_help="Say why a service's tasks are pending or failing.")
@click.argument("service")
@common_options.as_json
def explain(service: str, as_json: bool) -> None:
    """Say, node by node, why a task of SERVICE is not running there. Needs a manager."""
    with client.connect() as api:
        info = api.info()
        client.require_manager(info)
        swarm = state.fetch(api)
        if not any(each.name == service and not each.is_queued for each in swarm.services):
            with suppress(storage.NoSuchJob):
                if explanation := _of_a_job(api, service):
                    _show(explanation, [], as_json)
        found = find_service(swarm, service)
        readings = relay.read(api, swarm) if relay.find(swarm) else []
    reports = relay.fresh_reports(readings)
    if client.is_this_machine(info):
        reports.setdefault(client.dig(info, "Swarm", "NodeID"), _local_events())
    problems = {reading.node.id: reading.problem for reading in readings if reading.problem}
    explanation = explain_service(swarm, found, reports, problems)
    _show(explanation, _unheard(explanation, readings), as_json)


def _of_a_job(api: "docker.APIClient", name: str) -> Explanation | None:
    """While a job is admitted, its tasks are explained like any others."""
    record = storage.find(api, name).record
    if record.active_run:
        return None
    advice = []
    if record.state == "waiting":
        seen = view.of_the_queue(api)
        why = seen.standstill or seen.reasons.get(name, "it has just started")
        advice.append(f"It is number {seen.places.get(name, 1)} in the queue: {why}")
    elif record.state != "done":
        advice.append(f"It has ended: {record.note}. Read its output with 'swarmhook job logs {name}'")
    waiting = record.need.nodes if record.state == "waiting" else 0
    return Explanation(
        name, {}, 0, None, waiting, [], [], advice, job=f"a job for {record.need}, and is {record.state}"
    )


def _show(explanation: Explanation, unheard: list[Reading], as_json: bool) -> NoReturn:
    if as_json:
        output.show_json(_json(explanation, unheard))
    else:
        output.show(_lines(explanation, unheard))
    sys.exit(0 if explanation.ok else 1)


def _local_events() -> Report:
    """This node's own warnings can be read without a monitor."""
    root = paths.root_from_environment()
    return Report(events=recent_events(root, _RECENT_EVENTS), denied=denied_containers(root))


def _unheard(explanation: Explanation, readings: list[Reading]) -> list[Reading]:
    """Nodes whose monitor should have told whether the service's GPUs are well, and did not."""
    in_use = {verdict.node for verdict in explanation.verdicts if verdict.running and explanation.wants}
    return [each for each in readings if each.node.name in in_use and each.condition not in ("fresh", "no-monitor")]


def _json(explanation: Explanation, unheard: list[Reading]) -> dict[str, Any]:
    nodes = [
        {
            "node": verdict.node,
            "reason": verdict.cause.reason,
            "message": verdict.cause.problem.message,
            "running": verdict.running,
        }
        for verdict in explanation.verdicts
    ]
    rejections = [
        {
            "task": rejection.task,
            "node": rejection.node,
            "reason": rejection.cause.reason,
            "message": rejection.cause.problem.message,
            "fix": rejection.cause.problem.fix,
        }
        for rejection in explanation.rejections
    ]
    return {
        "service": explanation.service,
        "wants": explanation.wants,
        "running": explanation.running,
        "desired": explanation.desired,
        "waiting": explanation.waiting,
        "ok": explanation.ok,
        "nodes": nodes,
        "advice": explanation.advice,
        "rejections": rejections,
        "health_unknown": [reading.node.name for reading in unheard],
    }


def _lines(explanation: Explanation, unheard: list[Reading]) -> Iterator[str]:
    wants = ", ".join(f"{kind}={number}" for kind, number in explanation.wants.items()) or "no GPU"
    running = explanation.running if explanation.desired is None else f"{explanation.running} of {explanation.desired}"
    heading = f"{explanation.service} reserves {wants}: {running} running, {explanation.waiting} waiting"
    yield from output.hanging("", f"{explanation.service} is {explanation.job}" if explanation.job else heading)
    if explanation.verdicts:
        yield ""
    verdicts = sorted(explanation.verdicts, key=lambda verdict: REASONS.index(verdict.cause.reason))
    yield from output.table((verdict.node, verdict.cause.problem.message) for verdict in verdicts)
    if unheard:
        yield from ("", "The health of its GPUs is unknown on")
        yield from output.table((reading.node.name, str(reading.problem)) for reading in unheard)

    said_already = [verdict.cause for verdict in verdicts]
    earlier = [rejection for rejection in explanation.rejections if rejection.cause not in said_already]
    if earlier:
        yield from ("", "Earlier")
    for rejection in earlier[:_MOST_REJECTIONS]:
        problem = rejection.cause.problem
        yield from output.hanging("- ", f"On {rejection.node}, {problem.message}. {problem.fix}")

    yield from ("", "What to do")
    all_is_well = "Nothing: it has finished." if explanation.has_finished else "Nothing: it has what it asked for."
    for advice in explanation.advice or [all_is_well]:
        yield from output.hanging("- ", advice)
