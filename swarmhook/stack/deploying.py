"""What `docker stack config` lets through, and yet fails or works otherwise once it is deployed."""

import os
import re
import shlex
from collections.abc import Iterator

from swarmhook.base import limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import brief, listed, quoted
from swarmhook.formats import text

from . import interpolation
from .demands import demands_of, device_name
from .editing import scalars
from .model import SPEC, Finding, Service, StackFile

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
        yield from _endless_restarts(service)
        yield from _unset_in_image(service)
    yield from _nested_defaults(stack)
    yield from _container_names(stack)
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
    for item in (item for item in service.definition.get("devices").items if item not in gpus):
        name = device_name(item)
        yield service.warning(item.line, f"a stack ignores the device {quoted(name)}", way_to_reserve(name))


def way_to_reserve(device: str) -> str:
    """`device` is a path or a CDI name."""
    if device.startswith("/"):
        words = (
            device.split("/")[2:3]
            if device.startswith(("/dev/dri", "/dev/serial", "/dev/infiniband"))
            else device.split("/")[-1:]
        )
    else:
        device = device.removesuffix("=all")
        vendor, _, device_class = device.partition("=")[0].partition("/")
        words = [device_class, vendor.partition(".")[0]]
    kind = re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII).strip("_").lower()[:40] or "device"
    command = f"sudo swarmhook configure --device {shlex.quote(f'{kind}={brief(device, 200)}')} --restart"
    return (
        f"on each drained node that has it, run '{command}'. Then replace this line with "
        f"'- {SPEC}: {{kind: {kind}, value: 1}}' under deploy.resources.reservations.generic_resources"
    )


def _endless_restarts(service: Service) -> Iterator[Finding]:
    written = service.setting("restart").lower().partition(":")[0]
    condition = {"no": "none", "false": "none", "on-failure": "on-failure"}.get(written)
    if condition and not service.is_job and not service.definition.find("deploy", "restart_policy", "condition"):
        message = f"a stack ignores restart: {written}, and runs it again whenever it ends"
        fix = f"write condition: {condition} under deploy.restart_policy"
        yield service.warning(service.definition.get("restart").line, message, fix)


def _unset_in_image(service: Service) -> Iterator[Finding]:
    image = service.setting("image")
    # Docker itself reports one that is required.
    if "?" not in image and (unset := [name for name in interpolation.names_in(image) if not os.environ.get(name)]):
        message = f"its image depends on {listed(unset)}, which is not set here"
        fix = f"export it before deploying, or give it a default, as in ${{{brief(unset[0])}:-latest}}"
        yield service.warning(service.definition.get("image").line, message, fix)


def _nested_defaults(stack: StackFile) -> Iterator[Finding]:
    """By service too, so that Docker's own complaint about the same line is not repeated."""
    owners = {scalar: service.name for service in stack.services for scalar in scalars(service.definition)}
    for scalar in scalars(stack.root):
        for nested in interpolation.nested_in(scalar.text):
            message = f"a stack cannot nest variables, and would pass on a part of {quoted(nested)} as text"
            fix = f"write {brief(interpolation.flattened(nested))}"
            yield Finding(scalar.line, "error", owners.get(scalar, ""), Problem(message, fix))


def _container_names(stack: StackFile) -> Iterator[Finding]:
    named = {service.setting("container_name"): service for service in stack.services}
    for name in ("", *(service.name for service in stack.services)):
        named.pop(name, None)
    users: dict[str, str] = {}
    for service in stack.services:
        for key in ("environment", "command", "entrypoint", "labels", "links"):
            text = " ".join(scalar.text for scalar in scalars(service.definition.get(key)))
            for word in re.findall(r"\w[\w.-]*", text):
                if named.get(word) not in (None, service):
                    users.setdefault(word, service.name)
    for name, user in users.items():
        service = named[name]
        if name not in (scalar.text for scalar in scalars(service.definition.get("networks"))):
            message = f"a stack ignores container_name, so {brief(user)} will not find the host {quoted(name)}"
            fix = f"use the service's name, {brief(service.name)}, or add a network alias"
            yield service.warning(service.definition.get("container_name").line, message, fix)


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
