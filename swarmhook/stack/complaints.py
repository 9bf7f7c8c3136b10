"""From one complaint of `docker stack config` to the parts of the file that it means, and what to do about them."""

import os
import re
from typing import NamedTuple

from swarmhook.base.errors import Problem
from swarmhook.base.words import brief

from . import interpolation
from .model import Level
from .scratch import Path, Scratch

# Docker refuses these without saying which, or where.
_FORBIDDEN = {
    "extends": "write the other service's settings in, as 'docker compose config' does",
    "mem_limit": "use deploy.resources.limits.memory",
    "memswap_limit": "remove it",
    "cpu_quota": "use deploy.resources.limits.cpus",
    "cpu_shares": "use deploy.resources.reservations.cpus",
    "cpuset": "remove it",
    "volume_driver": "name the driver under the top-level volumes",
    "volumes_from": "mount a named volume in both services",
}
_FIXES = {
    "name": "remove it: 'docker stack deploy' takes the stack's name",
    "include": "give each file to 'docker stack deploy' with a -c of its own",
    "profiles": "a stack runs every service, so remove the services that you do not want, and then this key",
    "depends_on": "remove it: swarm starts all services at once, and restarts those that fail",
    "pull_policy": "remove it: 'docker stack deploy --resolve-image' decides that",
    "env_file": "write each file as its path alone",
    "runtime": "remove it: tasks use the node's default runtime",
    "cpus": 'write it in quotes under deploy.resources, as in cpus: "2"',
    "mem_reservation": "use deploy.resources.reservations.memory",
    "group_add": 'name the group in user, as in user: "1000:44"',
    "deploy.resources.reservations.devices": "remove it: a stack reserves hardware only with generic_resources",
    "scale": "use deploy.replicas",
    "platform": "use a placement constraint, as in node.platform.arch==x86_64",
}
_UNKNOWN_KEY = re.compile(r"(?P<path>\S.*?) Additional property '?(?P<key>.+?)'? is not allowed", re.I)
_BAD_VARIABLE = re.compile(r"invalid interpolation format for (?P<path>.+?): .+")
_BAD_VALUE = re.compile(r"(error while interpolating )?(?P<path>\S+?):? .+")
_SERVICES = ("services",)


class Fault(NamedTuple):
    path: Path
    problem: Problem
    level: Level = "error"  # a warning where the shell or the folder that deploys the file may differ from this one

    @property
    def service(self) -> str:
        return self.path[1] if self.path[:1] == _SERVICES and len(self.path) > 1 else ""


def faults_in(complaint: str, scratch: Scratch) -> list[Fault]:
    """None where the complaint names no place. What is wrong in one service is looked for in all, to save runs."""
    if "forbidden properties" in complaint or "unsupported options" in complaint:
        return [
            Fault(path, Problem(f"a stack rejects {key}", fix))
            for key, fix in _FORBIDDEN.items()
            for path in _in_every_service(key, scratch)
        ]
    if unreadable := re.fullmatch(r"open (.+): [^:]+", complaint):
        return _env_files(unreadable[1], complaint, scratch)
    if found := _UNKNOWN_KEY.fullmatch(complaint):
        return _unknown_keys((*scratch.path_of(found["path"]), found["key"]), scratch)
    if (found := _BAD_VARIABLE.fullmatch(complaint)) and (path := scratch.path_of(found["path"])):
        return _bad_variables(path, complaint, scratch)
    if (found := _BAD_VALUE.fullmatch(complaint)) and (path := scratch.path_of(found["path"])):
        return _bad_values(path, complaint, scratch)
    return []


def fault_of_service(name: str, complaint: str, scratch: Scratch) -> Fault:
    """For a complaint that names no place, once it is known which service causes it."""
    service = (*_SERVICES, name)
    likely = [(*service, key) for key in ("volumes", "ports") if key.removesuffix("s") in complaint.lower()]
    path = next((path for path in likely if scratch.at(path)), service)
    complaint = complaint.removeprefix("decoding failed due to the following error(s): ")
    used = interpolation.names_in(interpolation.with_defaults(scratch.text(path)))
    if unset := [variable for variable in used if not os.environ.get(variable)]:
        fix = f"the likely cause is a variable that is not set here: export {brief(', '.join(unset))}"
        return Fault(path, in_dockers_words(complaint, fix), "warning")
    return Fault(path, in_dockers_words(complaint))


def in_dockers_words(complaint: str, fix: str = "") -> Problem:
    return Problem(f"Docker says: {brief(complaint, 300)}", fix or "correct it, or remove it")


def _in_every_service(key: str, scratch: Scratch) -> list[Path]:
    return [(*_SERVICES, name, key) for name, service in scratch.children(_SERVICES).items() if service.find(key)]


def _within_service(path: Path) -> str:
    """As in "deploy.resources", without the places of items."""
    keys = path[2:] if path[:1] == _SERVICES else path
    return brief(".".join(key for key in keys if not key.isdigit()))


def _unknown_keys(path: Path, scratch: Scratch) -> list[Fault]:
    key = _within_service(path)
    problem = Problem(f"a stack rejects {key}", _FIXES.get(key, "remove it, or check its spelling"))
    is_key_of_service = path[:1] == _SERVICES and len(path) == 3
    paths = _in_every_service(path[-1], scratch) if is_key_of_service else [path]
    return [Fault(each, problem) for each in paths]


def _bad_values(path: Path, complaint: str, scratch: Scratch) -> list[Fault]:
    key = _within_service(path)
    if key == "depends_on":
        problem = Problem("a stack rejects the long form of depends_on", _FIXES[key])
        long_forms = [each for each in _in_every_service(key, scratch) if scratch.text(each).startswith("{")]
        if long_forms:
            return [Fault(each, problem) for each in long_forms]
    return [Fault(path, in_dockers_words(complaint, _FIXES.get(key.rpartition(".")[2], "")))]


def _bad_variables(path: Path, complaint: str, scratch: Scratch) -> list[Fault]:
    # Within a list, Docker does not say which item it means.
    items = {(*path, place): item.text for place, item in scratch.children(path).items() if item.text}
    if unset := re.search(r"required variable (\w+) is missing", complaint):
        name = unset[1]
        problem = Problem(f"the variable {brief(name)} is required, and is not set here", "export it before deploying")
        culprits = [each for each, text in items.items() if name in interpolation.names_in(text)]
        return [Fault(each, problem, "warning") for each in culprits or [path]]

    fix = "a stack knows only ${NAME}, ${NAME:-default} and ${NAME:?message}; write $$ for a dollar sign"
    problem = in_dockers_words(complaint.partition("; you may need")[0], fix)
    culprits = [each for each, text in items.items() if "$" in text and text in complaint]
    return [Fault(each, problem) for each in culprits or [path]]


def _env_files(unreadable: str, complaint: str, scratch: Scratch) -> list[Fault]:
    problem = in_dockers_words(complaint, "put that env_file in place before deploying")
    name = os.path.basename(unreadable)
    return [
        Fault(path, problem, "warning") for path in _in_every_service("env_file", scratch) if name in scratch.text(path)
    ]
