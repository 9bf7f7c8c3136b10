"""Every check, in the order of the chain from driver to task."""

import os
from collections.abc import Callable, Iterator

from swarmhook.base import paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.engine import client
from swarmhook.node.survey import Survey

from . import cluster, configuration, delivery, hardware, occupancy
from .facts import Facts, Skipped, skip

Check = Callable[[Facts], Iterator[Problem]]

# A check ends with its "ok" line, which is shown only if it found nothing else.
CHECKS: dict[str, Check] = {
    "driver": hardware.driver,
    "health": occupancy.health,
    "uvm": hardware.uvm,
    "platform": hardware.platform,
    "settings": configuration.settings,
    "daemon.json": configuration.daemon_json,
    "advertised": hardware.advertised,
    "coverage": hardware.coverage,
    "variables": configuration.variables,
    "runtime": configuration.runtime,
    "front": configuration.front_script,
    "docker": configuration.running_daemon,
    "injection": delivery.injector,
    "cdi": delivery.cdi_specs,
    "userns": delivery.user_namespaces,
    "limits": delivery.memory_limits,
    "unreserved": delivery.unreserved,
    "users": occupancy.users,
    "engine": cluster.engine,
    "toolkit": delivery.toolkit_version,
    "cgroups": delivery.daemon_reload,
}
_FOR_ANY_NODE = ("driver", "docker", "engine")
# Once swarmhook is set up, these stand between Docker and every container, with or without a GPU.
_FOR_ANY_INSTALL = ("settings", "daemon.json", "runtime", "front")


def examine(facts: Facts) -> Iterator[Problem]:
    for name in _names_for(facts):
        yield from _outcome(name, facts)


def for_report(node: Survey) -> list[Problem]:
    """What a node's monitor passes on. The swarm's own dangers are found by whichever manager reads the reports."""
    facts = Facts(node, local=True)
    return [finding for name in _names_for(facts) if name != "engine" for finding in _outcome(name, facts)]


def _names_for(facts: Facts) -> list[str]:
    if facts.node.has_gpus:
        return list(CHECKS)
    is_set_up = any(os.path.exists(facts.root + front) for front in (paths.RUNTIME_FRONT, paths.HOOK_FRONT))
    wanted = [*_FOR_ANY_NODE, *(_FOR_ANY_INSTALL if is_set_up else ()), *(["health"] if facts.node.devices else ())]
    return [name for name in CHECKS if name in wanted]


def _outcome(name: str, facts: Facts) -> list[Problem]:
    findings = run_check(name, CHECKS[name], facts)
    return [finding for finding in findings if finding.level != "ok"] or findings


def run_check(name: str, check: Check, facts: Facts) -> list[Problem]:
    """An error ends this check alone."""
    findings: list[Problem] = []
    try:
        findings.extend(check(facts))
    except Skipped as skipped:
        findings.append(skip(str(skipped)))
    except SwarmhookError as error:
        needs_root = isinstance(error, client.NotAllowed) or isinstance(error.__cause__, PermissionError)
        findings.append(error.problem.marked("skip" if needs_root else "fail"))
    return [finding.marked(check=finding.check or name) for finding in findings]
