"""Checks of how GPUs get into containers, and of the versions involved."""

import re
import subprocess
from collections.abc import Iterator

from swarmhook.node.settings import NVIDIA_KEY, OUR_KEY, variables_in
from swarmhook.runtime import cdi, injection, paths, programs
from swarmhook.runtime.errors import SwarmhookError, counted
from swarmhook.runtime.requirements import version_of

from .facts import CONFIGURE, Facts, Finding, Skipped

_NEW_SPEC = f"make a new spec with '{cdi.GENERATE}', and delete any older one"
_UPGRADE_TOOLKIT = "upgrade nvidia-container-toolkit"
# The first engine without each fault. They matter on managers.
_ENGINE_FAULTS = {
    "23.0.2": "rejects running GPU tasks whenever their node is updated",
    "25.0.3": "misjudges resources that are advertised as a count",
    "29.6": "counts the GPUs of finished job tasks as held when it rechecks a node",
}


def _offered(facts: Facts) -> list[str]:
    inventory = facts.inventory()
    excluded = inventory.with_slices(facts.config().choices.exclude)
    return [gpu.uuid for gpu in inventory.usable if gpu not in excluded]


def injector(facts: Facts) -> Iterator[Finding]:
    config = facts.config()
    if config.choices.hook:
        hook = programs.nvidia_hook(config.runtime["nvidia_hook"])
        if not hook or not programs.find(programs.NVIDIA_RUNTIME):
            raise SwarmhookError("a --hook install needs NVIDIA's runtime and its hook", injection.INSTALL_TOOLKIT)
        yield Finding("ok", f"{hook} injects the GPUs")
    elif gpus := _offered(facts):
        yield Finding("ok", injection.choose_injector(gpus, facts.snapshot).reason)
    else:
        raise Skipped("no GPU is offered")


def cdi_specs(facts: Facts) -> Iterator[Finding]:
    index = facts.snapshot["cdi"]
    problems = [index["problems"][gpu] for gpu in _offered(facts) if gpu in index["problems"]]
    for gpu in (gpu for gpu in _offered(facts) if gpu in index["devices"]):
        try:
            cdi.Edits([gpu], index)
        except cdi.NotCovered as error:
            problems.append(str(error))
    for problem in dict.fromkeys(problems):
        yield Finding("fail", problem, _NEW_SPEC)
    for problem in index["broken"]:
        yield Finding("warn", f"a spec is not used: {problem}", _NEW_SPEC)
    covered = len(index["devices"])
    yield Finding("ok", f"current specs cover {counted(covered, 'GPU')}" if covered else "no spec names these GPUs")


def unreserved(facts: Facts) -> Iterator[Finding]:
    if facts.config().exposes_gpus():
        problem = 'unreserved = "allow": a CUDA image that reserved nothing sees every GPU'
        yield Finding("warn", problem, "run 'sudo swarmhook configure --unreserved deny'")
    yield Finding("ok", "an image that reserved nothing sees no GPU")


def engine_version(facts: Facts) -> Iterator[Finding]:
    info = facts.info()
    version = _leading_version(str(info.get("ServerVersion")))
    faults = {fixed: fault for fixed, fault in _ENGINE_FAULTS.items() if version and _older(version, fixed)}
    for fixed, fault in faults.items():
        yield Finding("warn", f"as a manager, Docker {version} {fault}", f"run {fixed} or later on the managers")
    yield Finding("ok", f"Docker {version} has no known fault with GPU tasks")


def toolkit_version(facts: Facts) -> Iterator[Finding]:
    version, config = _toolkit_version(), facts.config()
    if config.choices.hook and _older(version, "1.13.2"):
        yield Finding("fail", f"toolkit {version} has no hook path setting, which --hook needs", _UPGRADE_TOOLKIT)
    elif _older(version, "1.12"):
        yield Finding("warn", f"toolkit {version} reads only one name in {NVIDIA_KEY}", _UPGRADE_TOOLKIT)
    if version.startswith("1.18."):
        fault = "ignores swarm's variables wherever swarmhook is bypassed"
        fault += ", and gives every GPU for NVIDIA_VISIBLE_DEVICES=none" if _older(version, "1.18.2") else ""
        yield Finding("warn", f"toolkit {version} {fault}", f"{_UPGRADE_TOOLKIT} to 1.19 or later")
    lone_name = "DOCKER_RESOURCE_GPU"
    relies_on_it = config.data.get(NVIDIA_KEY) == lone_name and lone_name not in variables_in(
        config.data.get(OUR_KEY, "")
    )
    if relies_on_it and _older(version, "1.20"):
        problem = f'toolkit {version} comments out {NVIDIA_KEY} = "{lone_name}" whenever it rewrites {paths.CONFIG}'
        yield Finding("warn", problem, f"add that name to {OUR_KEY} if a kind uses it, or {CONFIGURE}")
    yield Finding("ok", f"toolkit {version} has no known fault with swarm")


def cgroups(facts: Facts) -> Iterator[Finding]:
    config, driver = facts.config().runtime, facts.local_info().get("CgroupDriver")
    legacy = config["mode"] == "legacy"
    if config["mode"] == "auto" and driver == "systemd" and programs.find(programs.NVIDIA_RUNTIME):
        through_nvidia = config["inject"] == "nvidia" or not facts.snapshot["cdi"]["devices"]
        legacy = through_nvidia and _older(_toolkit_version(), "1.18")
    if legacy and driver == "systemd":
        yield Finding(
            "warn",
            "in legacy mode with the systemd cgroup driver, 'systemctl daemon-reload' takes GPUs from containers",
            f"set mode = \"auto\" (after --hook, use --no-hook) and make a CDI spec with '{cdi.GENERATE}'",
        )
    yield Finding("ok", f"{driver} driver, {config['mode']} mode")


def _toolkit_version() -> str:
    runtime = programs.find(programs.NVIDIA_RUNTIME)
    if not runtime:
        raise Skipped(f"{programs.NVIDIA_RUNTIME} is not installed")
    try:
        banner = subprocess.run([runtime, "--version"], capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SwarmhookError(f"{runtime} does not run ({error})", "reinstall nvidia-container-toolkit") from None
    found = re.search(r"NVIDIA Container Runtime version v?(\S+)", banner.stdout)
    if not found or not _leading_version(found[1]):
        raise Skipped(f"{runtime} does not tell its version")
    return _leading_version(found[1])


def _leading_version(text: str) -> str:
    found = re.match(r"[0-9]+(\.[0-9]+)*", text)
    return found[0] if found else ""


def _older(version: str, than: str) -> bool:
    return (version_of(version) or ()) < (version_of(than) or ())
