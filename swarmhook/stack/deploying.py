"""What `docker stack config` lets through, and yet fails or works otherwise once it is deployed."""

import os
import re
import shlex
import zlib
from collections.abc import Iterator

from swarmhook.base import limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import brief, listed, quoted
from swarmhook.formats import text
from swarmhook.formats.yaml_tree import Element

from . import interpolation
from .demands import demands_of, device_name
from .editing import scalars
from .model import SPEC, Finding, Service, StackFile

# Of the keys that a stack ignores, those that a service is likely to depend on.
_IGNORED = {
    "privileged": "use cap_add for the capabilities that it needs",
    "network_mode": "a stack can neither cut a service off nor give it another's network, so run it with Compose",
    "pid": "run it with Compose if it must see the host's processes",
}
# Folders under /dev that hold no device, and the devices that every container may open.
_NEEDS_NO_RESERVATION = re.compile(
    r"/dev/(shm|mqueue|hugepages|log|null|zero|u?random|std(in|out|err)|disk|pts)?(/|:|$)"
)
_LONGEST_KIND = 40
_RESTART_CONDITION = ("deploy", "restart_policy", "condition")


def findings(stack: StackFile, folder: str) -> Iterator[Finding]:
    for service in stack.services:
        yield from _missing_image(service)
        yield from _ignored_keys(service)
        yield from _ignored_devices(service)
        yield from _ports_on_one_address(service)
        yield from _endless_restarts(service)
        yield from _unset_in_image(service)
    yield from _misread_variables(stack)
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


def without_restart_keys(stack: StackFile) -> Iterator[Finding]:
    """Nothing in the file says which commands are meant to end, and a server should come back when it fails."""
    services = [
        service
        for service in stack.services
        if not (service.is_job or service.definition.find("restart") or service.definition.find(*_RESTART_CONDITION))
    ]
    if services:
        names = listed([brief(service.name) for service in services])
        message = f"Compose ran {names} once, and a stack runs a service again whenever it ends"
        fix = "for one that is meant to end, write condition: none under deploy.restart_policy"
        yield Finding(services[0].definition.line, "warning", "", Problem(message, fix))


def _missing_image(service: Service) -> Iterator[Finding]:
    # With neither key, the file adds to another one that names the image.
    build = service.definition.find("build")
    if build and not service.definition.find("image") and not service.definition.find("extends"):
        fix = "build it, push it to a registry that the nodes can reach, and name it under image"
        yield service.warning(build.key.line, "it has no image, and a stack does not build one", fix)


def _ignored_keys(service: Service) -> Iterator[Finding]:
    for key, fix in _IGNORED.items():
        entry = service.definition.find(key)
        value = service.setting(key).lower()
        if (key, value) == ("network_mode", "host"):
            fix = "for the host's network, attach it to an external network named host"
        if entry and value not in ("false", "bridge", "default"):
            yield service.warning(entry.key.line, f"a stack ignores {key}", fix)


def _ignored_devices(service: Service) -> Iterator[Finding]:
    for item in service.definition.get("volumes").items:
        name = device_name(item, with_inner_name=True)
        if name.startswith("/dev/") and not _NEEDS_NO_RESERVATION.match(name):
            fix = "remove it, and reserve a GPU" if name.startswith("/dev/nvidia") else way_to_reserve(name)
            yield service.warning(item.line, f"a task cannot open {quoted(name)} by mounting it", fix)

    gpus = {demand.item for demand in demands_of(service)}
    for item in (item for item in service.definition.get("devices").items if item not in gpus):
        name = device_name(item, with_inner_name=True)
        yield service.warning(item.line, f"a stack ignores the device {quoted(name)}", way_to_reserve(name))


def way_to_reserve(device: str) -> str:
    """`device` is a path or a CDI name."""
    if device.startswith("/"):
        words = [word for word in device.partition(":/")[0].split("/")[2:] if word not in ("bus", "by-id", "net")]
    else:
        device = device.removesuffix("=all")
        vendor, _, device_class = device.partition("=")[0].partition("/")
        words = [device_class, vendor.partition(".")[0]]
    kind = re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII).strip("_").lower() or "device"
    if len(kind) > _LONGEST_KIND:
        # Two sticks of one make differ only in the serial number at the end.
        kind = f"{kind[: _LONGEST_KIND - 9]}_{zlib.crc32(kind.encode()):08x}"
    command = f"sudo swarmhook configure --device {shlex.quote(f'{kind}={brief(device, 200)}')} --restart"
    return (
        f"on each drained node that has it, run '{command}'. Then replace this line with "
        f"'- {SPEC}: {{kind: {kind}, value: 1}}' under deploy.resources.reservations.generic_resources"
    )


def _endless_restarts(service: Service) -> Iterator[Finding]:
    written = service.setting("restart").lower().partition(":")[0]
    condition = {"no": "none", "false": "none", "on-failure": "on-failure"}.get(written)
    if condition and not service.is_job and not service.definition.find(*_RESTART_CONDITION):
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


def _misread_variables(stack: StackFile) -> Iterator[Finding]:
    """Docker overlooks a stray dollar sign if a good variable follows it, and then drops the sign."""
    owners = {scalar: service.name for service in stack.services for scalar in scalars(service.definition)}
    for scalar in _values_in(stack.root):
        problems = [_nesting(nested) for nested in interpolation.nested_in(scalar.text)]
        for stray in interpolation.stray_dollars_in(scalar.text)[:1]:
            fix = f"write ${brief(stray)} for a dollar sign"
            if stray.startswith("${"):
                fix = "a stack knows only ${NAME}, ${NAME:-default} and ${NAME:?message}"
            problems.append(Problem(f"a stack takes {quoted(stray)} for a variable, and cannot read it", fix))
        for name in interpolation.names_before_a_dash_in(scalar.text)[:1]:
            message = f"a stack takes all that follows ${brief(name)} for its default, and drops it"
            problems.append(Problem(message, f"write ${{{brief(name)}}}"))
        yield from (Finding(scalar.line, "error", owners.get(scalar, ""), problem) for problem in problems)


def _values_in(element: Element) -> Iterator[Element]:
    if element.form == "scalar":
        yield element
    for child in element.children[1::2] if element.form == "map" else element.children:
        yield from _values_in(child)


def _nesting(nested: str) -> Problem:
    flat = interpolation.flattened(nested)
    dropped = [brief(name) for name in interpolation.names_in(nested) if name not in interpolation.names_in(flat)]
    fix = f"write {brief(flat)}" + (f", in which {listed(dropped)} no longer counts" if dropped else "")
    return Problem(f"a stack cannot nest variables, and would pass on a part of {quoted(nested)} as text", fix)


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
