import sys
from collections.abc import Iterator
from functools import partial

import click

from swarmhook.base.errors import Problem
from swarmhook.base.shapes import Json
from swarmhook.base.words import counted
from swarmhook.doctor import checks, cluster, probe
from swarmhook.doctor.facts import Facts
from swarmhook.node.survey import survey

from . import common_options, every_node, output

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": ""}


@click.command(short_help="Check the whole chain from driver to task.")
@click.option(
    "--probe",
    "image",
    metavar="IMAGE",
    help="Also start IMAGE once for each kind that has a free GPU, and start CUDA there if it has python3.",
)
@click.option("--all", "all_nodes", is_flag=True, help="On a manager, give the findings of every node's monitor.")
@common_options.root
@common_options.as_json
def doctor(image: str | None, all_nodes: bool, root: str, as_json: bool) -> None:
    """Compare the hardware, the files and the running daemon. Exits 1 on a failure."""
    if all_nodes and image:
        raise click.UsageError("--probe starts a container on this node alone, so it cannot go with --all")
    findings = _examine_all(root, as_json) if all_nodes else _examine_node(root, image, as_json)
    sys.exit(0 if _is_healthy(findings) else 1)


def _examine_node(root: str, image: str | None, as_json: bool) -> list[Problem]:
    facts = Facts(survey(root))
    findings = []
    for finding in _findings(facts, image):
        findings.append(finding)
        if not as_json:
            output.show(_lines(finding))

    to_send = probe.of_run(facts, findings) if image else None
    if as_json:
        checked = [_json(finding) for finding in findings]
        output.show_json({"healthy": _is_healthy(findings), "checks": checked, "summary": to_send})
        return findings
    if to_send:
        output.show(["", "To tell us how it went, send these lines. They name no machine, image or UUID."])
        output.show(output.table((f"  {topic}", text) for topic, text in to_send.items()))
    output.show(["", _tally(findings)])
    return findings


def _findings(facts: Facts, image: str | None) -> Iterator[Problem]:
    yield from checks.examine(facts)
    if image:
        yield from checks.run_check("probe", partial(probe.probe, image=image), facts)


def _examine_all(root: str, as_json: bool) -> list[Problem]:
    gathered = every_node.gather(root)
    # One that was never configured advertises nothing, though it may have GPUs.
    of_interest = cluster.of_interest(gathered.readings)
    readings = of_interest + [
        each for each in gathered.readings if each.condition == "no-monitor" and not each.node.gpu_kinds
    ]
    shared = cluster.findings_of_all(gathered.swarm, readings)
    findings = list(shared)
    if as_json:
        output.show_json(
            {
                "healthy": _is_healthy(findings),
                "checks": [{**_json(finding), "nodes": nodes} for finding, nodes in shared.items()],
                "nodes": [every_node.json_of(reading) for reading in readings],
                "relay_created": gathered.relay_created,
            }
        )
        return findings
    lines = [line for each in findings if each.level != "ok" for line in _lines(each, every_node.where(shared[each]))]
    heard = sum(reading.condition == "fresh" for reading in readings)
    total = f"{heard} of {counted(len(readings), 'node')} reported: {_tally(findings)}"
    output.show([*lines, "", total] if lines else [total])
    return findings


def _lines(finding: Problem, where: str = "") -> list[str]:
    lead = f"{finding.level:<5}{finding.check:<11} "
    lines = output.hanging(lead, where + finding.message, colour=_COLOURS[finding.level])
    if finding.fix:
        lines += output.hanging("fix: ".rjust(len(lead)), finding.fix)
    return lines


def _json(finding: Problem) -> Json:
    return {
        "check": finding.check,
        "status": finding.level,
        "message": finding.message,
        "fix": finding.fix,
    }


def _is_healthy(findings: list[Problem]) -> bool:
    return all(finding.level != "fail" for finding in findings)


def _tally(findings: list[Problem]) -> str:
    statuses = [finding.level for finding in findings]
    return f"{counted(statuses.count('fail'), 'failure')}, {counted(statuses.count('warn'), 'warning')}"
