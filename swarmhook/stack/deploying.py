"""What `docker stack config` lets through, and yet fails or works otherwise once it is deployed."""

import os
import re
from collections.abc import Iterator

from swarmhook.formats import text
from swarmhook.runtime import limits
from swarmhook.runtime.errors import Problem, SwarmhookError, brief, listed, quoted

from . import interpolation
from .demands import demands_of, device_name
from .editing import scalars
from .model import Finding, Service, StackFile

# Of the keys that a stack ignores, those that a service is likely to depend on.
_IGNORED = {
    "privileged": "use cap_add for the capabilities that it needs",
    "network_mode": "for the host's network, attach it to an external network named host",
    "pid": "run it with Compose if it must see the host's processes",
}


def findings(stack: StackFile, folder: str) -> Iterator[Finding]:
    for service in stack.services:
        yield from _missing_image(service)
        yield from _ignored_keys(service)
        yield from _ports_on_one_address(service)
    yield from _local_networks(stack)
    yield from _unread_dotenv(stack, folder)


def relative_mounts(stack: StackFile) -> Iterator[Finding]:
    """Compose makes a missing folder, on its one machine. Swarm rejects the task."""
    lines_by_source: dict[str, int] = {}
    for service in stack.services:
        for item in service.definition.get("volumes").items:
            volume = item.resolved
            source = interpolation.with_defaults(volume.text or volume.get("source").text).partition(":")[0]
            if source.startswith((".", "~")):
                lines_by_source.setdefault(brief(source), item.line)
    if lines_by_source:
        message = (
            f"swarm neither makes nor copies the folders that are mounted from here ({listed([*lines_by_source])})"
        )
        fix = "make them at the same path on every node that may run the task, or use named volumes"
        yield Finding(min(lines_by_source.values()), "warning", "", Problem(message, fix))


def _missing_image(service: Service) -> Iterator[Finding]:
    # With neither key, the file adds to another one that names the image.
    build = service.definition.find("build")
    if build and not service.definition.find("image") and not service.definition.find("extends"):
        fix = "build it, push it to a registry that the nodes can reach, and name it under image"
        yield service.warning(build.key.line, "it has no image, and a stack does not build one", fix)


def _ignored_keys(service: Service) -> Iterator[Finding]:
    for key, fix in _IGNORED.items():
        entry = service.definition.find(key)
        if entry and service.setting(key).lower() not in ("false", "bridge"):
            yield service.warning(entry.key.line, f"a stack ignores {key}", fix)

    gpus = {demand.item for demand in demands_of(service)}
    others = [item for item in service.definition.get("devices").items if item not in gpus]
    if others:
        names = listed([quoted(device_name(item)) for item in others])
        fix = "swarm cannot give a task such devices, so run it with Compose if it needs them"
        yield service.warning(others[0].line, f"a stack ignores devices ({names})", fix)


def _ports_on_one_address(service: Service) -> Iterator[Finding]:
    for item in service.definition.get("ports").items:
        port = interpolation.with_defaults(item.resolved.text)
        if re.match(r"(?!0\.0\.0\.0)([0-9]+(\.[0-9]+){3}|\[::1\]):", port):
            message = f"a stack ignores the address in {quoted(port)}, and opens that port to the network on every node"
            yield service.warning(item.line, message, "remove the port unless that is what you want")


def _local_networks(stack: StackFile) -> Iterator[Finding]:
    for name, entry in stack.root.get("networks").entries.items():
        driver = entry.value.get("driver")
        if driver.text == "bridge":
            message = f"the network {brief(name)} is a bridge, which does not reach from one node to another"
            yield Finding(driver.line, "warning", "", Problem(message, "write driver: overlay"))


def _unread_dotenv(stack: StackFile, folder: str) -> Iterator[Finding]:
    try:
        dotenv = text.read(os.path.join(folder, ".env"), limits.STACK_FILE)
    except SwarmhookError:
        return
    defined = set(re.findall(r"^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=", dotenv, re.M))
    lines_by_name: dict[str, int] = {}
    for scalar in scalars(stack.root):
        for name in interpolation.names_in(scalar.text):
            if name in defined and name not in os.environ:
                lines_by_name.setdefault(name, scalar.line)
    if lines_by_name:
        message = f"a stack does not read .env, from which Compose took {listed([*lines_by_name])}"
        fix = "export them before deploying, as with 'set -a; . ./.env; set +a'"
        yield Finding(min(lines_by_name.values()), "warning", "", Problem(message, fix))
