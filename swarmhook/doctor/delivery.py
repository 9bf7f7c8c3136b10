"""Checks of how GPUs get into containers."""

from collections.abc import Iterator

from swarmhook.node import enforcement
from swarmhook.node.toml_values import NVIDIA_KEY, OUR_KEY, variables_in
from swarmhook.runtime import cdi, ids, injection, paths, programs
from swarmhook.runtime.errors import SwarmhookError, counted

from . import versions
from .facts import Facts
from .findings import CONFIGURE, Finding, Skipped, fail, ok, warn
from .versions import is_older

NEW_SPEC = f"make a new spec with '{cdi.GENERATE}', and delete any older one"
_UPGRADE_TOOLKIT = "upgrade nvidia-container-toolkit"


def _offered(facts: Facts) -> list[str]:
    return [device["uuid"] for device in facts.ready]


def injector(facts: Facts) -> Iterator[Finding]:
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
    return mode == "legacy" or is_older(versions.of_toolkit(), "1.18")


def cdi_specs(facts: Facts) -> Iterator[Finding]:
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


def user_namespaces(facts: Facts) -> Iterator[Finding]:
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


def memory_limits(facts: Facts) -> Iterator[Finding]:
    config = facts.config()
    if not config.choices.limit_memory:
        yield ok("no limit on GPU memory is asked for")
        return
    info = facts.local_info() if facts.info.works else None
    for obstacle in enforcement.obstacles(facts.root, facts.inventory(), config, info):
        yield fail(
            f"tasks are not held to their share, because {obstacle.message}",
            f"{obstacle.fix}, or do without by 'sudo swarmhook configure --no-limit-memory'",
        )
    yield ok("the driver is told to hold each task to its share")


def unreserved(facts: Facts) -> Iterator[Finding]:
    if facts.config().exposes_gpus():
        problem = 'unreserved = "allow": a CUDA image that reserved nothing sees every GPU'
        yield warn(problem, "run 'sudo swarmhook configure --unreserved deny'")
    yield ok("an image that reserved nothing sees no GPU")


def toolkit_version(facts: Facts) -> Iterator[Finding]:
    version = versions.of_toolkit()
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
