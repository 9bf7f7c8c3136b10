"""Every check, in the order of the chain from driver to task."""

from collections.abc import Callable, Iterator
from functools import partial

from swarmhook.engine import client
from swarmhook.runtime.errors import SwarmhookError

from . import delivery, hardware, probe, setup
from .facts import Facts, Finding, Skipped

Check = Callable[[Facts], Iterator[Finding]]

# A check ends with its "ok" line, which is shown only if it found nothing else.
CHECKS: dict[str, Check] = {
    "driver": hardware.driver,
    "platform": hardware.platform,
    "settings": setup.settings,
    "daemon.json": setup.daemon_json,
    "advertised": hardware.advertised,
    "coverage": hardware.coverage,
    "variables": setup.variables,
    "runtime": setup.runtime,
    "front": setup.front_script,
    "docker": setup.running_daemon,
    "injection": delivery.injector,
    "cdi": delivery.cdi_specs,
    "unreserved": delivery.unreserved,
    "engine": delivery.engine_version,
    "toolkit": delivery.toolkit_version,
    "cgroups": delivery.cgroups,
}


def run(root: str, probe_image: str | None = None) -> Iterator[tuple[str, Finding]]:
    facts = Facts(root)
    for name, check in CHECKS.items():
        findings = _findings(check, facts)
        yield from ((name, finding) for finding in [f for f in findings if f.status != "ok"] or findings)
    if probe_image:
        yield from (("probe", finding) for finding in _findings(partial(probe.probe, image=probe_image), facts))


def _findings(check: Check, facts: Facts) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(check(facts))
    except Skipped as skipped:
        findings.append(Finding("skip", str(skipped)))
    except SwarmhookError as error:
        needs_root = isinstance(error, client.NotAllowed) or isinstance(error.__cause__, PermissionError)
        findings.append(Finding("skip" if needs_root else "fail", error.problem.message, error.problem.fix))
    return findings
