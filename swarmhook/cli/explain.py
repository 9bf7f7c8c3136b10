import sys
from collections.abc import Iterator

import click

from swarmhook.swarm import state
from swarmhook.swarm.explain import REASONS, Explanation, find_service
from swarmhook.swarm.explain import explain as explain_service

from . import options, output


@click.command(short_help="Say why a service's tasks are pending or failing.")
@click.argument("service")
@options.as_json
def explain(service: str, as_json: bool) -> None:
    """Say, node by node, why a task of SERVICE is not running there. Needs a manager."""
    swarm = state.fetch_from_manager()
    explanation = explain_service(swarm, find_service(swarm, service))
    if as_json:
        output.show_json(explanation)
    else:
        output.show(_lines(explanation))
    sys.exit(0 if explanation.ok else 1)


def _lines(explanation: Explanation) -> Iterator[str]:
    wants = ", ".join(f"{kind}={number}" for kind, number in explanation.wants.items()) or "no GPU"
    running = explanation.running if explanation.desired is None else f"{explanation.running} of {explanation.desired}"
    yield from output.hanging(
        "", f"{explanation.service} reserves {wants}: {running} running, {explanation.waiting} waiting"
    )
    yield ""
    verdicts = sorted(explanation.nodes, key=lambda verdict: REASONS.index(verdict.reason))
    yield from output.table((verdict.node, verdict.message) for verdict in verdicts)
    yield from ("", "What to do")
    for advice in explanation.advice or ["Nothing: it has what it asked for."]:
        yield from output.hanging("- ", advice)
