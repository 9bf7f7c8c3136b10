"""Checks of the settings files, the front script and the running daemon."""

import os
from collections.abc import Iterator

from swarmhook.configure import front, restart, validate
from swarmhook.engine import client, dockerd_flags, resources
from swarmhook.engine.daemon_json import RESOURCES, RESOURCES_MISSPELT, RUNTIME_NAME
from swarmhook.node.advertised import advertised_gpus, doubts
from swarmhook.node.settings import NVIDIA_KEY, OUR_KEYS, describe_stray
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import files, ids, limits, paths, programs
from swarmhook.runtime.errors import quoted

from .facts import CONFIGURE, CONFIGURE_AND_RESTART, Facts, Finding


def settings(facts: Facts) -> Iterator[Finding]:
    config = facts.config.examine()
    for *tables, key in config.misplaced_keys():
        problem = f"{key} sits inside [{'.'.join(tables)}] in {paths.CONFIG}, where nothing reads it"
        yield Finding("fail", problem, f"move it above the first table, or {CONFIGURE}")
    for path in config.stray_choices():
        stray = describe_stray(path)
        yield Finding("fail", stray.message, stray.fix)
    for key, nearest in config.unknown_keys().items():
        fix = f"rename it to {nearest}" if nearest else f"remove it; the keys are {', '.join(OUR_KEYS)}"
        yield Finding("fail", f"{paths.CONFIG} has the unknown key {quoted(key)} under [swarmhook]", fix)
    if isinstance(config.data.get(NVIDIA_KEY), list):
        yield Finding("fail", f"{NVIDIA_KEY} is an array, on which NVIDIA's runtime fails", CONFIGURE)
    yield Finding("ok", paths.CONFIG)


def daemon_json(facts: Facts) -> Iterator[Finding]:
    daemon = facts.daemon.examine()
    rejections, clashes = resources.rejections(daemon.resources), facts.startup().clashes(daemon.data)
    for problem in rejections:
        yield Finding("fail", f"dockerd will not start: {problem}", f"correct it in {daemon.name}, or {CONFIGURE}")
    for flag in clashes:
        error = dockerd_flags.clash_error(flag, daemon.name)
        yield Finding("fail", error.problem.message, error.problem.fix)
    if RESOURCES_MISSPELT in daemon.data:
        yield Finding("fail", f"dockerd ignores {RESOURCES_MISSPELT}; the key is {RESOURCES}", CONFIGURE)
    if not rejections and (complaint := validate.dockerd_complaint(daemon.source)[0]):
        yield Finding("fail", f"dockerd will not start: {complaint}", f"correct it in {daemon.name}")
    yield Finding("ok", daemon.name)


def variables(facts: Facts) -> Iterator[Finding]:
    config = facts.config()
    inventory = facts.inventory() if facts.inventory.works else Inventory([])
    advertised = advertised_gpus(facts.daemon().resources, inventory, config)
    for kind in advertised:
        if ids.variable_of(kind) not in config.runtime["gpu_variables"]:
            problem = f"{kind} is advertised but {ids.variable_of(kind)} is not in swarm-resources, so its tasks fail"
            yield Finding("fail", problem, CONFIGURE)
    for problem, fix in doubts(facts.daemon().resources, advertised) if inventory.gpus else ():
        yield Finding("warn", problem, fix)
    yield Finding("ok", "every advertised GPU kind is in swarm-resources")


def runtime(facts: Facts) -> Iterator[Finding]:
    daemon = facts.daemon()
    default = daemon.default_runtime or "runc"
    if default == RUNTIME_NAME or not facts.config().choices.hook:
        path = daemon.runtimes.get(default, {}).get("path")
        if not programs.is_ours(str(path)):
            cause = " ('nvidia-ctk runtime configure' resets it)" if default == "nvidia" else ""
            cause = cause or (f", whose path is {quoted(path)}" if default == RUNTIME_NAME else "")
            problem = f"default-runtime is {default}{cause}, so tasks do not pass through swarmhook"
            yield Finding("fail", problem, "run 'sudo swarmhook configure --restart'")
        yield Finding("ok", "swarmhook is the default runtime")
        return
    config = facts.config()
    for name, actual, wanted in (
        ("default-runtime", default, "nvidia"),
        ("the toolkit's mode", config.runtime["mode"], "legacy"),
        ("the toolkit's hook path", config.hook_path, paths.HOOK_FRONT),
    ):
        if actual != wanted:
            problem = f"{name} is {quoted(actual)}, and a --hook install needs {wanted}"
            yield Finding("fail", problem, "run 'sudo swarmhook configure --restart'")
    yield Finding("ok", "NVIDIA's runtime is the default, with swarmhook as its hook")


def front_script(facts: Facts) -> Iterator[Finding]:
    path = paths.HOOK_FRONT if facts.config.works and facts.config().choices.hook else paths.RUNTIME_FRONT
    if not facts.config.works and not os.path.exists(facts.root + path):
        path = paths.HOOK_FRONT if os.path.exists(facts.root + paths.HOOK_FRONT) else path
    script = files.read_if_present(facts.root + path, limits.MIB)
    if script is None or not os.access(facts.root + path, os.X_OK):
        yield Finding("fail", f"{path} is {'missing' if script is None else 'not executable'}", CONFIGURE)
        return
    named = front.programs_in(script)
    gone = [program for program in named.values() if not os.path.exists(program)]
    for program in gone:
        yield Finding("fail", f"{path} calls {program}, which is gone", CONFIGURE)
    if "python" not in named or "launcher" not in named:
        yield Finding("fail", f"{path} is not a script that swarmhook wrote", CONFIGURE)
    elif facts.config.works and not gone:
        config = facts.config().runtime
        runc = programs.low_level_runtime(config["runtimes"]) if "runc" in named else ""
        if script != front.render(path, config, runc, named["python"], named["launcher"]):
            yield Finding("warn", f"{path} is older than config.toml or this version of swarmhook", CONFIGURE)
    yield Finding("ok", path)


def running_daemon(facts: Facts) -> Iterator[Finding]:
    version = facts.info.examine().get("ServerVersion")
    info, daemon = facts.local_info(), facts.daemon()
    # Never a bare reload: the file may be the one that is wrong.
    gentle = "run 'sudo swarmhook configure --restart'; a reload is enough for this, and stops no task"
    fix = gentle if restart.reload_is_enough(daemon, info) else CONFIGURE_AND_RESTART
    given_as_flags = {flag.key for flag in facts.startup().flags}
    pending = {key: text for key, text in client.differences(daemon, info).items() if key not in given_as_flags}
    if pending:
        first, *others = pending
        also = f" (also pending: {', '.join(others)})" if others else ""
        yield Finding("fail", f"a restart is pending: in {first}, the running Docker {pending[first]}{also}", fix)
    swarm = (info.get("Swarm") or {}).get("LocalNodeState")
    yield Finding("ok", f"{version} runs what daemon.json says" + ("" if swarm == "active" else "; not in a swarm"))
