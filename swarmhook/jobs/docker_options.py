"""From the options that `docker run` has to the template of a swarm task."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from swarmhook.base import ids, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import quoted
from swarmhook.formats import text

from . import mounts
from .mounts import Mount

_SHARED_MEMORY = "/dev/shm"
_ULIMIT = re.compile(r"([a-z]+)=(-?[0-9]{1,18})(?::(-?[0-9]{1,18}))?")
_PORT = re.compile(r"(?:0\.0\.0\.0:)?(?:([0-9]{0,5}):)?([0-9]{1,5})(?:/(tcp|udp))?")
_PRIVILEGES: dict[str, Json] = {
    "seccomp=unconfined": {"Seccomp": {"Mode": "unconfined"}},
    "apparmor=unconfined": {"AppArmor": {"Mode": "disabled"}},
    "label=disable": {"SELinuxContext": {"Disable": True}},
    "no-new-privileges": {"NoNewPrivileges": True},
}


@dataclass(frozen=True)
class Options:
    image: str
    command: tuple[str, ...]
    env: tuple[str, ...]
    env_file: tuple[str, ...]
    volume: tuple[str, ...]
    mount: tuple[str, ...]
    publish: tuple[str, ...]
    secret: tuple[str, ...]
    device: tuple[str, ...]
    label: tuple[str, ...]
    cap_add: tuple[str, ...]
    group_add: tuple[str, ...]
    security_opt: tuple[str, ...]
    ulimit: tuple[str, ...]
    workdir: str | None
    user: str | None
    hostname: str | None
    entrypoint: str | None
    network: str | None
    init: bool
    interactive: bool
    tty: bool
    stop_timeout: int
    shm_size: int | None
    memory: int | None
    cpus: float | None

    @property
    def measures(self) -> dict[str, int]:
        """The memory and processors.

        They are both its limits and its reservations, so that no node is promised more than it has.
        """
        amounts = {"MemoryBytes": self.memory, "NanoCPUs": round((self.cpus or 0) * 10**9)}
        return {measure: amount for measure, amount in amounts.items() if amount}

    @cached_property
    def mounts(self) -> list[Mount]:
        given = [*map(mounts.of_volume_flag, self.volume), *map(mounts.of_mount_flag, self.mount)]
        if any(mount.target.rstrip("/") == _SHARED_MEMORY for mount in given):
            return given
        return [*given, Mount("tmpfs", "", _SHARED_MEMORY, size=self.shm_size or 0)]

    @cached_property
    def variables(self) -> dict[str, str]:
        """A name alone takes its value from this shell, and is left out if it has none."""
        variables = {"PYTHONUNBUFFERED": "1"}  # or a job that is stopped takes its last lines with it
        for entry in (*(entry for path in self.env_file for entry in _entries_in(path)), *self.env):
            name, equals, value = entry.partition("=")
            if not name.strip() or name.startswith(ids.VARIABLE_PREFIX):
                fix = "write NAME=VALUE, and ask for GPUs with --gpus and --kind"
                raise SwarmhookError(f"a job cannot set the variable {quoted(name)}", fix)
            if equals or name in os.environ:
                variables[name] = value if equals else os.environ[name]
        return variables

    @cached_property
    def ports(self) -> list[Json]:
        """On the job's own node, with no routing mesh. Without a port of the node, Docker picks a free one."""
        return [_port(each) for each in self.publish]


def template(options: Options) -> Json:
    privileges: Json = {}
    for option in options.security_opt:
        privileges.update(_privileges(option))
    container = {
        "Image": options.image,
        "Command": None if options.entrypoint is None else [options.entrypoint],
        "Args": options.command,
        "Env": [_literal(f"{name}={value}") for name, value in options.variables.items()],
        "Labels": {key: value for key, _, value in (label.partition("=") for label in options.label)},
        "Dir": options.workdir,
        "User": options.user,
        "Groups": options.group_add,
        "Hostname": options.hostname and _literal(options.hostname),
        "Mounts": [_mount(mount) for mount in options.mounts],
        "CapabilityAdd": options.cap_add,
        "Privileges": privileges or None,
        "Ulimits": list({limit["Name"]: limit for limit in map(_ulimit, options.ulimit)}.values()),
        "Init": options.init or None,
        "TTY": options.tty,
        "OpenStdin": options.interactive,
        "StopGracePeriod": options.stop_timeout * 10**9,
    }
    networks = [{"Target": options.network}] if options.network else []
    return {"ContainerSpec": container, "Resources": {"Limits": options.measures}, "Networks": networks}


def _literal(value: str) -> str:
    """The text, escaped so that swarm does not read it as a template."""
    return value.replace("{{", '{{"{{"}}')


def _entries_in(path: str) -> Iterator[str]:
    """As `docker run` reads the file: a value is all that follows the sign, with its quotes and spaces."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text.read(path, limits.CONFIG)), 1):
        entry = line.lstrip()
        if not entry or entry.startswith("#"):
            continue
        name, equals, value = entry.partition("=")
        name = name if equals else name.rstrip()
        where = f"{path} line {number}"
        if not re.fullmatch(r"[^\s\"']+", name):
            fix = "write NAME=VALUE, with no 'export' in front and no space before the sign"
            raise SwarmhookError(f"{where}: {quoted(name)} is not the name of a variable", fix)
        if value[:1] in ("'", '"') and value[0] not in value[1:]:
            fix = "an env file has no values of several lines, so give this one with -e"
            raise SwarmhookError(f"{where}: the value of {quoted(name)} opens a quote that it does not close", fix)
        yield name + equals + value


def _mount(mount: Mount) -> Json:
    found: Json = {"Type": mount.type, "Source": _literal(mount.source), "Target": _literal(mount.target)}
    if mount.type == "tmpfs":
        found["TmpfsOptions"] = {"SizeBytes": mount.size, "Mode": 0o1777}
    return {**found, "ReadOnly": mount.is_read_only}


def _ulimit(given: str) -> Json:
    if not (found := _ULIMIT.fullmatch(given)):
        raise SwarmhookError(f"--ulimit {quoted(given)} is not a limit", "write NAME=SOFT[:HARD], as in memlock=-1")
    return {"Name": found[1], "Soft": int(found[2]), "Hard": int(found[3] or found[2])}


def _port(given: str) -> Json:
    found = _PORT.fullmatch(given.strip())
    if not found and given.count(":") > 1:
        fix = f"write -p {given.rsplit(':', 2)[1]}:{given.rpartition(':')[2]}, if the node's whole network may reach it"
        raise SwarmhookError(f"-p {quoted(given)} names an address, and swarm opens a port on all of a node's", fix)
    if not found or not 0 < int(found[2]) < 2**16 or int(found[1] or 0) >= 2**16:
        raise SwarmhookError(f"-p {quoted(given)} is not a port", "write [HOSTPORT:]PORT, once for each port")
    port = {"PublishedPort": int(found[1] or 0), "TargetPort": int(found[2]), "Protocol": found[3] or "tcp"}
    return {**port, "PublishMode": "host"}


def _privileges(option: str) -> Json:
    spelling = option.lower().replace(":", "=").removesuffix("=true")
    if spelling not in _PRIVILEGES:
        fix = f"swarm knows only {', '.join(_PRIVILEGES)}"
        raise SwarmhookError(f"a job cannot have --security-opt {quoted(option)}", fix)
    return _PRIVILEGES[spelling]
