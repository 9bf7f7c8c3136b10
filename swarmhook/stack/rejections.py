"""What is usual in a Compose file, and a stack rejects. Docker names only the first such thing, and not its line."""

import os
import re
from collections.abc import Iterator

from swarmhook.base.errors import Problem
from swarmhook.base.words import brief, listed
from swarmhook.formats.yaml_tree import Element, Entry

from . import interpolation
from .demands import demands_of
from .editing import scalars
from .model import RESERVATIONS, Finding, Service, StackFile

_TOP_LEVEL_KEYS = {"version", "services", "networks", "volumes", "secrets", "configs"}
_SERVICE_KEYS = re.compile(
    "build|cap_add|cap_drop|cgroup_parent|cgroupns_mode|command|configs|container_name|credential_spec|depends_on|"
    "deploy|devices|dns|dns_search|domainname|entrypoint|env_file|environment|expose|external_links|extra_hosts|"
    "healthcheck|hostname|image|init|ipc|isolation|labels|links|logging|mac_address|network_mode|networks|"
    "oom_score_adj|pid|ports|privileged|read_only|restart|secrets|security_opt|shm_size|stdin_open|stop_grace_period|"
    "stop_signal|sysctls|tmpfs|tty|ulimits|user|userns_mode|volumes|working_dir|x-.*"
)
_FIXES = {
    "name": "remove it: 'docker stack deploy' takes the stack's name",
    "include": "give each file to 'docker stack deploy' with a -c of its own",
    "extends": "write the other service's settings in, as 'docker compose config' does",
    "profiles": "a stack runs every service, so remove the services that you do not want, and then this key",
    "pull_policy": "remove it: 'docker stack deploy --resolve-image' decides that",
    "runtime": "remove it: tasks use the node's default runtime",
    "mem_limit": "use deploy.resources.limits.memory",
    "mem_reservation": "use deploy.resources.reservations.memory",
    "cpus": 'write it in quotes under deploy.resources, as in cpus: "2"',
    "cpu_quota": "use deploy.resources.limits.cpus",
    "cpu_shares": "use deploy.resources.reservations.cpus",
    "volume_driver": "name the driver under the top-level volumes",
    "volumes_from": "mount a named volume in both services",
    "group_add": 'name the group in user, as in user: "1000:44"',
    "scale": "use deploy.replicas",
    "platform": "use a placement constraint, as in node.platform.arch==x86_64",
}
_OTHERWISE = "remove it, or check its spelling"
_REQUIRED = re.compile(r"\$\{(\w+):?\?")


def findings(stack: StackFile, folder: str) -> Iterator[Finding]:
    """A warning is for what may be otherwise in the shell or the folder that deploys the file."""
    for key, entry in stack.root.entries.items():
        if key not in _TOP_LEVEL_KEYS and not key.startswith("x-"):
            yield Finding(entry.key.line, "error", "", _rejected(key))
    version = stack.root.get("version")
    if version.text and (version.plain or not version.text.startswith("3")):
        problem = Problem("a stack's version is 3 or later, and in quotes", "remove the line with version")
        yield Finding(version.line, "error", "", problem)
    for service in stack.services:
        for entry, problem in _rejected_entries(service):
            yield Finding(entry.key.line, "error", service.name, problem)
    owners = {scalar: service.name for service in stack.services for scalar in scalars(service.definition)}
    for scalar, names in unset_variables(stack).items():
        message = f"the variable {brief(listed(names))} is required, and is not set here"
        yield Finding(scalar.line, "warning", owners.get(scalar, ""), Problem(message, "export it before deploying"))
    for service, item, path in missing_env_files(stack, folder):
        yield service.warning(item.line, f"the env_file {brief(path)} is not here", "put it in place before deploying")


def _rejected(key: str) -> Problem:
    return Problem(f"a stack rejects {brief(key)}", _FIXES.get(key, _OTHERWISE))


def _rejected_entries(service: Service) -> Iterator[tuple[Entry, Problem]]:
    definition, demands = service.definition, demands_of(service)
    for key, entry in definition.entries.items():
        if any(demand.entry == entry for demand in demands):
            continue  # the check of the GPU syntax names it
        if not _SERVICE_KEYS.fullmatch(key):
            yield entry, _rejected(key)
        elif key == "depends_on" and entry.value.form == "map":
            fix = "remove it: swarm starts all services at once, and restarts those that fail"
            yield entry, Problem("a stack rejects the long form of depends_on", fix)
        elif key == "env_file" and any(item.resolved.form == "map" for item in entry.value.items):
            yield entry, Problem("a stack rejects the long form of env_file", "write each file as its path alone")
    devices = definition.find(*RESERVATIONS, "devices")
    if devices and not {demand.item for demand in demands}.issuperset(devices.value.items):
        fix = "remove it: a stack reserves hardware only with generic_resources"
        yield devices, Problem("a stack rejects deploy.resources.reservations.devices", fix)
    for section in ("limits", "reservations"):
        cpus = definition.find("deploy", "resources", section, "cpus")
        if cpus and cpus.value.plain and "$" not in cpus.value.text:
            yield cpus, Problem("a stack rejects cpus as a number", 'write it in quotes, as in cpus: "2"')


def unset_variables(stack: StackFile) -> dict[Element, list[str]]:
    """Those without which Docker cannot read the file, by the value that uses them."""
    sections = [service.definition.get(key) for service in stack.services for key in ("volumes", "ports", "deploy")]
    needed = {scalar for section in sections for scalar in scalars(section)}
    found = {}
    for scalar in scalars(stack.root):
        text = interpolation.with_defaults(scalar.text).replace("$$", "")
        names = interpolation.names_in(text) if scalar in needed else _REQUIRED.findall(text)
        if unset := [name for name in names if not os.environ.get(name)]:
            found[scalar] = unset
    return found


def missing_env_files(stack: StackFile, folder: str) -> Iterator[tuple[Service, Element, str]]:
    for service in stack.services:
        env_file = service.definition.get("env_file")
        for item in env_file.items or [env_file]:
            path = os.path.expandvars(interpolation.with_defaults(item.resolved.text))
            if path and not os.path.exists(os.path.join(folder, path)):
                yield service, item, path
