"""Checks of how GPUs get into containers, and whether they stay there.

Under Docker's systemd cgroup driver, a reload sets each container's devices back to those that runc told systemd of.
"""

import re
from collections.abc import Iterator

from swarmhook.base import files, ids, paths, processes, programs
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import counted, listed
from swarmhook.node import enforcement, occupants
from swarmhook.node.occupants import Access
from swarmhook.node.toml_values import NVIDIA_KEY, OUR_KEY, variables_in
from swarmhook.runtime import cdi, injection

from .facts import CONFIGURE, Facts, Skipped, fail, ok, warn

NEW_SPEC = f"make a new spec with '{cdi.GENERATE}', and delete any older one"
_UPGRADE_TOOLKIT = "upgrade nvidia-container-toolkit"


def _offered(facts: Facts) -> list[str]:
    return [card.uuid for card in facts.ready]


def injector(facts: Facts) -> Iterator[Problem]:
    config = facts.config()
    if config.choices.hook:
        hook = programs.nvidia_hook(config.runtime["nvidia_hook"])
        if not hook or not programs.find(programs.NVIDIA_RUNTIME):
            raise SwarmhookError("a --hook install needs NVIDIA's runtime and its hook", injection.INSTALL_TOOLKIT)
        yield ok(f"{hook} injects the GPUs")
    elif gpus := _offered(facts):
        yield ok(injection.choose_injector(gpus, facts.snapshot).reason)
    else:
        raise Skipped("no GPU is in service")


def injects_by_hook(facts: Facts) -> bool:
    """Whether NVIDIA's hook, rather than a CDI spec, gives tasks their GPUs."""
    config = facts.config()
    mode = config.runtime["mode"]
    if config.choices.hook:
        return True
    if mode not in ("auto", "legacy") or not programs.find(programs.NVIDIA_RUNTIME):
        return False
    try:
        if injection.choose_injector(_offered(facts), facts.snapshot).edits:
            return False
    except SwarmhookError:
        raise Skipped("needs a way to inject the GPUs") from None
    return mode == "legacy" or is_older(of_toolkit(), "1.18")


def cdi_specs(facts: Facts) -> Iterator[Problem]:
    index = facts.snapshot["cdi"]
    problems = []
    for gpu in _offered(facts):
        if gpu in index["problems"]:
            problems.append(index["problems"][gpu])
        elif gpu in index["devices"]:
            try:
                cdi.Edits([gpu], index)
            except cdi.NotCovered as error:
                problems.append(str(error))
    for problem in dict.fromkeys(problems):
        yield fail(problem, NEW_SPEC)
    for problem in index["broken"]:
        yield warn(f"a spec is not used: {problem}", NEW_SPEC)
    covered = len(index["devices"])
    yield ok(f"current specs cover {counted(covered, 'GPU')}" if covered else "no spec names these GPUs")


def user_namespaces(facts: Facts) -> Iterator[Problem]:
    """A CDI spec's hooks run as the container's root, and open the bundle's config.json to find its files."""
    if "name=userns" not in (facts.local_info().get("SecurityOptions") or ()):
        yield ok("Docker does not remap users")
    elif injects_by_hook(facts):
        yield ok("Docker remaps users, and NVIDIA's legacy hook runs outside the container's namespace")
    else:
        yield fail(
            "Docker runs with userns-remap, under which NVIDIA's CDI hook cannot read a container's spec, "
            "so GPU tasks fail with 'failed to open OCI spec file'",
            f'take userns-remap out of Docker\'s settings, or set mode = "legacy" in {paths.CONFIG}',
        )


def memory_limits(facts: Facts) -> Iterator[Problem]:
    config = facts.config()
    if not config.choices.expects_memory_limits(facts.node.table.has_sized_slots):
        yield ok("no limit on GPU memory is asked for")
        return
    info = facts.local_info() if facts.info.works else None
    for obstacle in enforcement.obstacles(facts.root, facts.inventory(), config, info):
        message = f"tasks are not held to their share, because {obstacle.message}"
        fix = f"{obstacle.fix}, or do without by 'sudo swarmhook configure --no-limit-memory'"
        yield fail(message, fix) if config.choices.limit_memory else warn(message, fix)
    yield ok("the driver is told to hold each task to its share")


def unreserved(facts: Facts) -> Iterator[Problem]:
    if facts.config().exposes_gpus():
        problem = 'unreserved = "allow": a CUDA image that reserved nothing sees every GPU'
        yield warn(problem, "run 'sudo swarmhook configure --unreserved deny', or open for tools that cannot reserve")
    if facts.config().choices.unreserved_policy == "open":
        yield ok("an image that reserved nothing sees only the GPUs that no reservation is on")
    else:
        yield ok("an image that reserved nothing sees no GPU")


def toolkit_version(facts: Facts) -> Iterator[Problem]:
    version = of_toolkit()
    config = facts.config()
    if config.choices.hook and is_older(version, "1.13.2"):
        yield fail(f"toolkit {version} has no hook path setting, which --hook needs", _UPGRADE_TOOLKIT)
    elif is_older(version, "1.12"):
        yield warn(f"toolkit {version} reads only one name in {NVIDIA_KEY}", _UPGRADE_TOOLKIT)

    if version.startswith("1.18."):
        fault = "ignores swarm's variables wherever swarmhook is bypassed"
        if is_older(version, "1.18.2"):
            fault += ", and gives every GPU for NVIDIA_VISIBLE_DEVICES=none"
        yield warn(f"toolkit {version} {fault}", f"{_UPGRADE_TOOLKIT} to 1.19 or later")

    is_in_their_key = config.data.get(NVIDIA_KEY) == ids.ANY_GPU
    is_in_our_key = ids.ANY_GPU in variables_in(config.data.get(OUR_KEY, ""))
    if is_in_their_key and not is_in_our_key and is_older(version, "1.20"):
        problem = f'toolkit {version} comments out {NVIDIA_KEY} = "{ids.ANY_GPU}" whenever it rewrites {paths.CONFIG}'
        yield warn(problem, f"add that name to {OUR_KEY} if a kind uses it, or {CONFIGURE}")
    yield ok(f"toolkit {version} has no known fault with swarm")


_SECONDS = 10


def of_toolkit() -> str:
    runtime = programs.find(programs.NVIDIA_RUNTIME)
    if not runtime:
        raise Skipped(f"{programs.NVIDIA_RUNTIME} is not installed")
    version = of_program(runtime, "NVIDIA Container Runtime")
    if not version:
        raise Skipped(f"{runtime} does not tell its version")
    return version


def of_program(path: str, title: str) -> str:
    """The numbers in its line "TITLE version ...", or nothing."""
    done = processes.run(path, "--version", seconds=_SECONDS)
    if done.returncode == processes.NOT_RUN:
        raise SwarmhookError(f"{path} does not run ({done.stderr})", "reinstall it")
    found = re.search(rf"{re.escape(title)} version v?([0-9]+(\.[0-9]+)*)", done.stdout)
    return found[1] if found else ""


def is_older(version: str, than: str) -> bool:
    return (ids.version_of(version) or ()) < (ids.version_of(than) or ())


_RELOAD = "'systemctl daemon-reload'"
_SCOPES = "/run/systemd/transient"


def daemon_reload(facts: Facts) -> Iterator[Problem]:
    driver = facts.local_info().get("CgroupDriver")
    if driver != "systemd":
        yield ok(f"with Docker's {driver} driver, {_RELOAD} leaves containers alone")
        return
    if finding := _exposed_setup(facts):
        yield finding
    yield from _exposed_containers(facts)
    yield ok(f"tasks keep their GPUs through {_RELOAD}")


def _exposed_setup(facts: Facts) -> Problem | None:
    """NVIDIA's hook allows devices behind runc's back. swarmhook's runtime tells runc of whole cards itself."""
    if not injects_by_hook(facts):
        return None
    make_spec = f"make a CDI spec with '{cdi.GENERATE}'"
    if facts.config().choices.hook:
        fix = f"drain this node, run 'sudo swarmhook configure --no-hook --restart', and {make_spec}"
        return warn(f"in a --hook install, {_RELOAD} takes the GPUs from running tasks", fix)
    if any(card.parent for card in facts.ready):
        fix = f'{make_spec}, and have mode = "auto" in {paths.CONFIG}'
        return warn(f"NVIDIA's legacy hook injects the GPUs, so {_RELOAD} takes MIG slices from running tasks", fix)
    return None


def _exposed_containers(facts: Facts) -> Iterator[Problem]:
    leases = facts.node.leases()
    holders = {lease["container"] for lease in leases}
    names = {each.container: each.short_name for card in facts.cards for each in card.holders}
    names.update({each.container: each.short_name for card in facts.cards for each in card.users})
    by_flag, others = [], []
    for each in occupants.of_running_containers(facts.node, leases):
        name = names.get(each.container, each.container[:12])
        if each.by_hook and each.container not in holders:
            by_flag.append(name)
        elif each.by_hook or _is_unknown_to_systemd(facts, each):
            others.append(name)
    if by_flag:
        fix = f"start such a container with -e {ids.ANY_GPU}=1 in place of --gpus, or add its nodes with --device"
        yield warn(f"{_RELOAD} takes the GPUs from {listed(sorted(by_flag))}, which NVIDIA's hook served", fix)
    if others:
        fix = "start each again when you can, after any other fix of this check"
        yield warn(f"{_RELOAD} takes the GPUs from {listed(sorted(others))}, since systemd was not told of them", fix)


def _is_unknown_to_systemd(facts: Facts, each: Access) -> bool:
    """Some runc versions leave out a device that had no link in /dev/char at the start. A later link is no help."""
    scope = f"{_SCOPES}/docker-{each.container}.scope"
    drop_ins = [f"{scope}.d/{name}" for name in files.names_in(f"{facts.root}{scope}.d")]
    unit = "\n".join(facts.host_file(path) for path in (scope, *drop_ins))
    allowed = set(re.findall(r"^DeviceAllow=(\S+)", unit, re.M))
    if not allowed:
        return False
    for number in each.numbers:
        major = number.partition(":")[0]
        if not allowed & {f"/dev/char/{number}", f"char-{major}"}:
            return True
    return False
