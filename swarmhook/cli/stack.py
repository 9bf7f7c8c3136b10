import os
import sys

import click

from swarmhook.base import limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief, counted, printable
from swarmhook.engine import client
from swarmhook.formats import text
from swarmhook.stack import deploying, docker_config, fit
from swarmhook.stack.check import check as find_gpu_mistakes
from swarmhook.stack.check import in_order
from swarmhook.stack.convert import ConversionError, without_version
from swarmhook.stack.convert import convert as convert_stack
from swarmhook.stack.model import Finding, StackFile
from swarmhook.swarm import relay, state

from . import common_options, output


@click.group(short_help="Check or convert the GPU settings of a stack file.")
def stack() -> None:
    """Stack and Compose files."""


@stack.command()
@click.argument("file")
@common_options.as_json
def check(file: str, as_json: bool) -> None:
    """Report the GPU mistakes in FILE, and all that Docker rejects in it. Exits 1 on an error."""
    document = _load(file)
    cluster = _cluster_if_known()
    findings = [*find_gpu_mistakes(document, cluster), *deploying.findings(document, _folder_of(file))]
    verdict = docker_config.verdict(document, _folder_of(file), findings)
    findings = in_order(findings + verdict.findings)
    errors = sum(finding.level == "error" for finding in findings)

    if as_json:
        output.show_json(
            {
                "file": file,
                "cluster_checked": cluster is not None,
                "docker_checked": verdict.is_whole,
                "problems": [_as_json(finding) for finding in findings],
            }
        )
    else:
        for finding in findings:
            click.echo(printable(f"{file}:{finding.line}: {finding.level}: {_described(finding)}"))
        _say_what_docker_has_not_judged(verdict)
        output.tell(f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}")
    sys.exit(1 if errors else 0)


@stack.command()
@click.argument("file")
@click.option("--kind", metavar="KIND", help="The kind to reserve. Optional where the cluster has only one.")
@click.option(
    "--all",
    "number_for_all",
    metavar="N",
    type=click.IntRange(1, limits.SLOTS),
    help='The number of GPUs for each service that asks for "all" of them.',
)
def convert(file: str, kind: str | None, number_for_all: int | None) -> None:
    """Print FILE with Compose's GPU syntax turned into generic_resources, and say what else stands in the way."""
    if kind is not None:
        common_options.checked_kind(kind)
    document = _load(file)
    try:
        converted = convert_stack(document, lambda: kind or _only_kind(), number_for_all)
    except ConversionError as refusal:
        _tell_other_obstacles(document, file)
        for problem in refusal.problems[:-1]:
            output.tell(str(problem), "error: ")
        raise

    for note in dict.fromkeys(converted.notes):
        output.tell(f"{file}:{note.line}: {_described(note)}", "note: ")
    result, version = converted.stack, document.root.find("version")
    newest = without_version(result) if version and not version.written.anchor else None
    if version and newest and not docker_config.judges_alike(result, newest, _folder_of(file)):
        result = newest
        output.tell(f"{file}:{version.key.line}: removed the version, which forbids every newer key", "note: ")
    _tell_what_is_left(result, converted.kind, _folder_of(file))
    click.echo(result.source.encode(), nl=False)


def _load(file: str) -> StackFile:
    return StackFile(text.read_argument(file, limits.STACK_FILE), file)


def _folder_of(file: str) -> str:
    return os.path.dirname(file) or os.curdir


def _cluster_if_known() -> fit.Cluster | None:
    try:
        with client.connect_to_manager() as api:
            swarm = state.fetch(api)
            return fit.cluster_of(swarm, relay.read(api, swarm))
    except SwarmhookError as error:
        output.tell(f"kinds and capacity were not checked: {error.problem.message}", "note: ")
        return None


def _only_kind() -> str:
    fix = "name one with --kind"
    try:
        with client.connect_to_manager() as api:
            kinds = state.fetch(api).nvidia_kinds
    except SwarmhookError as error:
        raise SwarmhookError(f"the cluster's kinds are not known: {error.problem.message}", fix) from None
    if len(kinds) != 1:
        raise SwarmhookError(f"the cluster's GPU kinds are: {', '.join(kinds) or 'none'}", fix)
    return kinds[0]


def _tell_other_obstacles(document: StackFile, file: str) -> None:
    """What a conversion would not mend either."""
    verdict = docker_config.verdict(document, _folder_of(file), find_gpu_mistakes(document, None))
    for finding in in_order([*deploying.findings(document, _folder_of(file)), *verdict.findings]):
        output.tell(f"{file}:{finding.line}: {_described(finding)}", "note: ")


def _tell_what_is_left(result: StackFile, kind: str, folder: str) -> None:
    findings = [
        *find_gpu_mistakes(result, None, known_gpu_kind=kind),
        *deploying.findings(result, folder),
        *deploying.relative_mounts(result),
        *deploying.without_restart_keys(result),
    ]
    verdict = docker_config.verdict(result, folder, findings)
    findings = in_order(findings + verdict.findings)
    for finding in findings:
        output.tell(f"line {finding.line} of the result: {_described(finding)}", "note: ")
    _say_what_docker_has_not_judged(verdict)
    if errors := sum(finding.level == "error" for finding in findings):
        message = f"the result will not work as it is: 'swarmhook stack check' finds {counted(errors, 'error')} in it"
        output.tell(message, "warning: ")


def _say_what_docker_has_not_judged(verdict: docker_config.Verdict) -> None:
    if verdict.note:
        output.tell(verdict.note, "note: ")


def _described(finding: Finding) -> str:
    return f"{brief(finding.service)}: {finding.problem}" if finding.service else str(finding.problem)


def _as_json(finding: Finding) -> dict[str, object]:
    return {
        "line": finding.line,
        "level": finding.level,
        "message": finding.problem.message,
        "fix": finding.problem.fix,
        "service": finding.service,
    }
