"""From the options that `docker run` has to the template of a swarm task."""

import os
import re
from dataclasses import dataclass

from swarmhook.base import ids, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.formats import text
from swarmhook.swarm.state import Json

_SHARED_MEMORY = "/dev/shm"
# InfiniBand cannot register memory under containerd's usual limit.
_MEMLOCK = "memlock=-1"
_VOLUME_NAME = re.compile(r"[A-Za-z0-9][\w.-]+", re.ASCII)
_ULIMIT = re.compile(r"([a-z]+)=(-?[0-9]{1,18})(?::(-?[0-9]{1,18}))?")


@dataclass(frozen=True)
class Options:
    image: str
    command: tuple[str, ...]
    env: tuple[str, ...]
    env_file: tuple[str, ...]
    volume: tuple[str, ...]
    label: tuple[str, ...]
    cap_add: tuple[str, ...]
    ulimit: tuple[str, ...]
    workdir: str | None
    user: str | None
    entrypoint: str | None
    network: str | None
    init: bool
    stop_timeout: int
    shm_size: int | None
    memory: int | None
    cpus: float | None

    @property
    def measures(self) -> dict[str, int]:
        """They are both its limits and its reservations, so that no node is promised more than it has."""
        amounts = {"MemoryBytes": self.memory, "NanoCPUs": round((self.cpus or 0) * 10**9)}
        return {measure: amount for measure, amount in amounts.items() if amount}


def template(options: Options) -> Json:
    mounts = [_mount(volume) for volume in options.volume]
    if all(mount["Target"].rstrip("/") != _SHARED_MEMORY for mount in mounts):
        # With no size, it may grow to half the node's memory.
        tmpfs = {"SizeBytes": options.shm_size or 0, "Mode": 0o1777}
        mounts.append({"Type": "tmpfs", "Target": _SHARED_MEMORY, "TmpfsOptions": tmpfs})
    container = {
        "Image": options.image,
        "Command": [options.entrypoint] if options.entrypoint else None,
        "Args": options.command,
        "Env": [_literal(entry) for entry in _environment(options)],
        "Labels": {key: value for key, _, value in (label.partition("=") for label in options.label)},
        "Dir": options.workdir,
        "User": options.user,
        "Mounts": mounts,
        "CapabilityAdd": options.cap_add,
        "Ulimits": list({limit["Name"]: limit for limit in map(_ulimit, (_MEMLOCK, *options.ulimit))}.values()),
        "Init": options.init or None,
        "StopGracePeriod": options.stop_timeout * 10**9,
    }
    networks = [{"Target": options.network}] if options.network else []
    return {"ContainerSpec": container, "Resources": {"Limits": options.measures}, "Networks": networks}


def _literal(value: str) -> str:
    """Swarm would read it as a template."""
    return value.replace("{{", '{{"{{"}}')


def _environment(options: Options) -> list[str]:
    """A name alone takes its value from this shell, and is left out if it has none."""
    lines = [line.lstrip() for path in options.env_file for line in text.read(path, limits.CONFIG).splitlines()]
    variables = {"PYTHONUNBUFFERED": "1"}  # or a job that is stopped takes its last lines with it
    for entry in (*(line for line in lines if line and not line.startswith("#")), *options.env):
        name, equals, value = entry.partition("=")
        if not name.strip() or name.startswith(ids.VARIABLE_PREFIX):
            fix = "write NAME=VALUE, and ask for GPUs with --gpus and --kind"
            raise SwarmhookError(f"a job cannot set the variable {quoted(name)}", fix)
        if equals or name.strip() in os.environ:
            variables[name.strip()] = value if equals else os.environ[name.strip()]
    return [f"{name}={value}" for name, value in variables.items()]


def _mount(volume: str) -> Json:
    source, target, mode, *rest = (*volume.split(":"), "", "")
    is_path = source.startswith("/")
    if (
        not target.startswith("/")
        or mode not in ("", "ro", "rw")
        or any(rest)
        or not (is_path or _VOLUME_NAME.fullmatch(source))
    ):
        fix = "write SOURCE:/TARGET or SOURCE:/TARGET:ro, where SOURCE is a volume's name or a full path on the node"
        raise SwarmhookError(f"-v {quoted(volume)} is not a mount", fix)
    mount_type = "bind" if is_path else "volume"
    return {"Type": mount_type, "Source": _literal(source), "Target": _literal(target), "ReadOnly": mode == "ro"}


def _ulimit(given: str) -> Json:
    if not (found := _ULIMIT.fullmatch(given)):
        raise SwarmhookError(f"--ulimit {quoted(given)} is not a limit", "write NAME=SOFT[:HARD], as in memlock=-1")
    return {"Name": found[1], "Soft": int(found[2]), "Hard": int(found[3] or found[2])}
