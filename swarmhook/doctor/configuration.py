"""Checks of the settings files, the front script and the running daemon."""

import os
from collections.abc import Iterator

from swarmhook.base import files, ids, limits, paths, programs
from swarmhook.base.errors import Problem
from swarmhook.base.words import quoted
from swarmhook.configure import front
from swarmhook.engine import dockerd, dockerd_check, pending, resources
from swarmhook.engine.daemon_json import DEFAULT_RUNTIME, RESOURCES, RESOURCES_MISSPELT, RUNTIME_NAME
from swarmhook.node.advertised import possible_gpu_resources
from swarmhook.node.choices import OUR_KEYS
from swarmhook.node.settings import describe_stray
from swarmhook.node.toml_values import NVIDIA_KEY

from .facts import CONFIGURE, CONFIGURE_AND_RESTART, Facts, Skipped, fail, ok, warn

_TAKE_EFFECT = "run 'sudo swarmhook configure --restart'"


def settings(facts: Facts) -> Iterator[Problem]:
    config = facts.config.examine()
    if facts.node.withdrawals_problem:
        yield facts.node.withdrawals_problem
    if facts.node.docker_files.offer_problem:
        yield facts.node.docker_files.offer_problem
    yield from config.faults
    for *tables, key in config.misplaced_keys():
        problem = f"{key} sits inside [{'.'.join(tables)}] in {paths.CONFIG}, where nothing reads it"
        yield fail(problem, f"move it above the first table, or {CONFIGURE}")
    for path in config.stray_choices():
        yield describe_stray(path)
    for key, nearest in config.unknown_keys().items():
        fix = f"rename it to {nearest}" if nearest else f"remove it; the keys are {', '.join(OUR_KEYS)}"
        yield fail(f"{paths.CONFIG} has the unknown key {quoted(key)} under [swarmhook]", fix)
    if isinstance(config.data.get(NVIDIA_KEY), list):
        yield fail(f"{NVIDIA_KEY} is an array, on which NVIDIA's runtime fails", CONFIGURE)
    if config.choices.original and not config.choices.has_safe_defaults:
        yield warn("this node still has the defaults of an earlier release", CONFIGURE)
    yield ok(paths.CONFIG)


def daemon_json(facts: Facts) -> Iterator[Problem]:
    daemon = facts.daemon.examine()
    rejections = resources.rejections(daemon.resources)
    for problem in rejections:
        yield fail(f"dockerd will not start: {problem}", f"correct it in {daemon.name}, or {CONFIGURE}")
    for flag in facts.startup().clashes(daemon.data):
        yield dockerd.clash_problem(flag, daemon.name)
    if RESOURCES_MISSPELT in daemon.data:
        yield fail(f"dockerd ignores {RESOURCES_MISSPELT}; the key is {RESOURCES}", CONFIGURE)
    if not rejections and (complaint := dockerd_check.complaint(daemon.source).complaint):
        yield fail(f"dockerd will not start: {complaint}", f"correct it in {daemon.name}")
    yield ok(daemon.name)


def variables(facts: Facts) -> Iterator[Problem]:
    facts.config()
    node = facts.node
    if node.docker_files.problem and not node.docker_files.resources:
        raise Skipped("needs daemon.json")
    for kind in node.table.gpu_kinds:
        variable = ids.variable_of(kind)
        if variable not in node.table.gpu_variables:
            yield fail(f"{kind} is advertised but {variable} is not in swarm-resources, so its tasks fail", CONFIGURE)
    if facts.inventory.works:
        for problem in possible_gpu_resources(node.docker_files.resources, node.table.kinds):
            yield problem.marked("warn")
    yield ok("every advertised GPU kind is in swarm-resources")


def runtime(facts: Facts) -> Iterator[Problem]:
    daemon, startup = facts.daemon(), facts.startup()
    default = daemon.default_runtime or startup.value(DEFAULT_RUNTIME, "runc")
    if default != RUNTIME_NAME and facts.config().choices.hook:
        yield from _hook_install(facts, default)
        return
    path = str({**daemon.runtimes, **startup.runtimes}.get(default, {}).get("path"))
    if programs.is_ours(path):
        yield ok("swarmhook is the default runtime")
    elif default == RUNTIME_NAME:
        yield fail(f"the runtime {RUNTIME_NAME} has the path {quoted(path)}, which is not swarmhook's", _TAKE_EFFECT)
    else:
        cause = " ('nvidia-ctk runtime configure' resets it)" if default == "nvidia" else ""
        problem = f"Docker's settings make {quoted(default)} the default runtime{cause}, and tasks need swarmhook there"
        yield fail(problem, _TAKE_EFFECT)


def _hook_install(facts: Facts, default: str) -> Iterator[Problem]:
    config = facts.config()
    mode = config.runtime["mode"]
    needs = "and a --hook install needs"
    if default != "nvidia":
        yield fail(f"the default runtime is {quoted(default)}, {needs} nvidia", _TAKE_EFFECT)
    if mode != "legacy":
        yield fail(f"the toolkit's mode is {quoted(mode)}, {needs} legacy", _TAKE_EFFECT)
    if config.hook_path != paths.HOOK_FRONT:
        yield fail(f"the toolkit's hook path is {quoted(config.hook_path)}, {needs} {paths.HOOK_FRONT}", _TAKE_EFFECT)
    yield ok("NVIDIA's runtime is the default, with swarmhook as its hook")


def front_script(facts: Facts) -> Iterator[Problem]:
    path = _front_in_use(facts)
    script = files.read_if_present(facts.root + path, limits.MIB)
    if script is None or not os.access(facts.root + path, os.X_OK):
        yield fail(f"{path} is {'missing' if script is None else 'not executable'}", CONFIGURE)
        return
    named = front.programs_in(script)
    gone = [program for program in named.values() if not os.path.exists(program)]
    for program in gone:
        yield fail(f"{path} calls {program}, which is gone", CONFIGURE)
    if "python" not in named or "launcher" not in named:
        yield fail(f"{path} is not a script that swarmhook wrote", CONFIGURE)
    elif facts.config.works and not gone:
        config = facts.config().runtime
        runc = programs.low_level_runtime(config["runtimes"]) if "runc" in named else ""
        if script != front.render(path, config, runc, named["python"], named["launcher"]):
            yield warn(f"{path} is older than config.toml or this version of swarmhook", CONFIGURE)
    yield ok(path)


def _front_in_use(facts: Facts) -> str:
    if facts.config.works:
        is_hook = facts.config().choices.hook
    else:
        has_runtime_front = os.path.exists(facts.root + paths.RUNTIME_FRONT)
        is_hook = os.path.exists(facts.root + paths.HOOK_FRONT) and not has_runtime_front
    return paths.HOOK_FRONT if is_hook else paths.RUNTIME_FRONT


def running_daemon(facts: Facts) -> Iterator[Problem]:
    version = facts.info.examine().get("ServerVersion")
    info = facts.local_info()
    waiting = pending.compare(facts.daemon(), info, facts.startup())
    if waiting.differences:
        first, *others = waiting.differences
        also = f" (also pending: {', '.join(others)})" if others else ""
        yield fail(f"a {waiting.action} is pending: {waiting.differences[first]}{also}", _way_to_apply(waiting))
    is_in_swarm = (info.get("Swarm") or {}).get("LocalNodeState") == "active"
    yield ok(f"{version} runs what daemon.json says" + ("" if is_in_swarm else "; not in a swarm"))


def _way_to_apply(waiting: pending.Pending) -> str:
    """Never a bare reload: the file may be the one that is wrong."""
    if waiting.action == "restart":
        return CONFIGURE_AND_RESTART
    if waiting.updates_node:
        caution = "New labels are a node update, so first see what 'swarmhook doctor' on a manager says"
        return f"{_TAKE_EFFECT}, which will only reload Docker. {caution}"
    return f"{_TAKE_EFFECT}, which will only reload Docker"
