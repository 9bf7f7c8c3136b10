"""What a user can send us after a probe: versions, models and verdicts, and no name, address, path or UUID."""

import os
import platform
import re
import subprocess
from collections import Counter
from contextlib import suppress

from swarmhook import __version__
from swarmhook.runtime import injection, programs
from swarmhook.runtime.errors import SwarmhookError

from . import versions
from .facts import Facts
from .findings import Finding, Skipped

_UNKNOWN = "unknown"


def of_run(facts: Facts, findings: list[Finding]) -> dict[str, str]:
    inventory = facts.node.inventory
    info = facts.info() if facts.info.works else {}
    system = re.search(r'^PRETTY_NAME="?([^"\n]+)', facts.host_file("/etc/os-release"), re.M)
    kernel = re.match(r"[\d.]*", os.uname().release)  # a local build can have any suffix
    models = Counter(gpu.name for gpu in inventory.usable)
    not_ok = dict.fromkeys(f"{each.check} {each.status}" for each in findings if each.status != "ok")
    probes = Counter(each.status for each in findings if each.check == "probe")
    trials = dict.fromkeys(f"{each.status}: {each.problem.message}" for each in findings if each.check == "cuda")
    return {
        "swarmhook": f"{__version__}, Python {platform.python_version()}",
        "system": f"{system[1] if system else _UNKNOWN}, Linux {kernel[0] if kernel else ''}, {os.uname().machine}",
        "gpus": ", ".join(f"{number} x {model}" for model, number in models.items()) or "none",
        "driver": f"{inventory.driver}, CUDA {inventory.cuda}" if inventory.driver else _UNKNOWN,
        "docker": str(info.get("ServerVersion", _UNKNOWN)),
        "cgroups": f"v{info.get('CgroupVersion')}, {info.get('CgroupDriver')}" if info else _UNKNOWN,
        "runc": _runc_version(),
        "toolkit": f"{_toolkit_version()}, {facts.node.settings.runtime['mode']} mode",
        "injection": _injection(facts),
        "checks": ", ".join(not_ok) or "all ok",
        "probe": ", ".join(f"{number} {status}" for status, number in probes.items()),
        "cuda": "; ".join(trials) or "not reached",
    }


def _runc_version() -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return versions.of_program(programs.find("runc") or "runc", "runc") or _UNKNOWN
    return _UNKNOWN


def _toolkit_version() -> str:
    with suppress(Skipped, SwarmhookError):
        return versions.of_toolkit()
    return _UNKNOWN


def _injection(facts: Facts) -> str:
    if facts.node.settings.choices.hook:
        return "NVIDIA's hook"
    with suppress(Skipped, SwarmhookError):
        injector = injection.choose_injector([device["uuid"] for device in facts.ready], facts.snapshot)
        return "a CDI spec" if injector.edits else "NVIDIA's runtime"
    return _UNKNOWN
