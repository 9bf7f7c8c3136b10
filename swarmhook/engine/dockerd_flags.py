"""The flags that dockerd is started with: from its systemd unit, or failing that from the running process."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError

PID_FILE = "/run/docker.pid"
# In systemd's order of precedence.
_UNIT_FOLDERS = (
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
# Flags whose key in daemon.json has another name.
_KEYS = {
    "H": "hosts",
    "host": "hosts",
    "D": "debug",
    "l": "log-level",
    "s": "storage-driver",
    "G": "group",
    "b": "bridge",
    "p": "pidfile",
    "label": "labels",
    "add-runtime": "runtimes",
    "exec-opt": "exec-opts",
    "node-generic-resource": "node-generic-resources",
    "log-opt": "log-opts",
    "storage-opt": "storage-opts",
    "insecure-registry": "insecure-registries",
    "registry-mirror": "registry-mirrors",
    "default-ulimit": "default-ulimits",
    "default-address-pool": "default-address-pools",
    "dns-opt": "dns-opts",
}
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")

_Word = tuple[str, str]  # the text, and the file that it came from


@dataclass(frozen=True)
class Flag:
    name: str
    value: str
    origin: str

    @property
    def key(self) -> str:
        name = self.name.lstrip("-")
        return _KEYS.get(name, name)


@dataclass
class Startup:
    flags: list[Flag] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # every path whose change could change the flags
    has_unit: bool = False

    def value(self, key: str, default: str) -> str:
        return next((flag.value for flag in reversed(self.flags) if flag.key == key and flag.value), default)

    @property
    def daemon_json(self) -> str:
        return os.path.normpath(os.path.join("/", self.value("config-file", paths.DAEMON_JSON)))

    def clashes(self, daemon_settings: dict[str, Any]) -> list[Flag]:
        """dockerd refuses to start when a flag and a key set the same thing."""
        return [flag for flag in self.flags if flag.key in daemon_settings]


def clash_error(flag: Flag, daemon_json: str) -> SwarmhookError:
    return SwarmhookError(
        f"{flag.origin} passes {flag.name} to dockerd, which will not start with {flag.key} also in {daemon_json}",
        "move the flag's value into that file, then run 'sudo systemctl daemon-reload' while no GPU job is running",
    )


def running_pid(root: str) -> int | None:
    try:
        with open(root + PID_FILE) as file:
            pid = int(file.read(32))
    except (OSError, ValueError):
        return None
    return pid if os.path.exists(f"/proc/{pid}") else None


def load(root: str) -> Startup:
    startup = Startup()
    units = [f"{root}{folder}/docker.service" for folder in _UNIT_FOLDERS]
    startup.sources += [*units, *(f"{unit}.d" for unit in units)]
    drop_ins: dict[str, str] = {}
    for unit in units:
        for name in files.names_in(f"{unit}.d"):
            if name.endswith(".conf"):
                drop_ins.setdefault(name, f"{unit}.d/{name}")
    main_unit = [unit for unit in units if os.path.exists(unit)][:1]
    startup.has_unit = bool(main_unit)
    words = _command([*main_unit, *(drop_ins[name] for name in sorted(drop_ins))], root, startup.sources)
    if not words and (pid := running_pid(root)):
        startup.sources.append(root + PID_FILE)
        words = [(word, "the running dockerd's command line") for word in _read(f"/proc/{pid}/cmdline").split("\0")]

    for (word, origin), (following, _) in zip(words, [*words[1:], ("", "")], strict=False):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            startup.flags.append(Flag(name, value if equals else following, origin))
        elif word.startswith("-"):
            startup.flags.append(Flag(word[:2], word[2:].lstrip("=") or following, origin))
    return startup


def _command(unit_files: list[str], root: str, sources: list[str]) -> list[_Word]:
    settings: dict[str, list[_Word]] = {"ExecStart": [], "Environment": [], "EnvironmentFile": []}
    for path in unit_files:
        sources.append(path)
        for key, value in _assignments(path):
            if key in settings:
                settings[key] = [*settings[key], (value, path)] if value else []

    variables: dict[str, _Word] = {}
    for line, path in settings["Environment"]:
        for word in _split(line):
            name, _, value = word.partition("=")
            variables[name] = (value, path)
    for pattern, _ in settings["EnvironmentFile"]:
        pattern = root + pattern.removeprefix("-").replace("\0", "")
        for path in sorted(glob.glob(pattern)) or [pattern]:
            sources.append(path)
            variables.update((name, (_unquoted(value), path)) for name, value in _assignments(path))

    words = [word for line, path in settings["ExecStart"] for word in _expand(line, path, variables)]
    # Past a wrapper such as `sh -c "dockerd ..."`.
    words = [(part, origin) for word, origin in words for part in (_split(word) if "dockerd " in word else [word])]
    return words[next((place for place, (word, _) in enumerate(words) if word.endswith("dockerd")), 0) :]


def _expand(line: str, path: str, variables: dict[str, _Word]) -> Iterator[_Word]:
    for word in _split(line):
        if whole := _VARIABLE.fullmatch(word):
            value, origin = variables.get(whole[1] or whole[2], ("", path))
            yield from ((part, origin) for part in ([value] if whole[1] else _split(value)))
        else:
            yield _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], ("", ""))[0], word), path


def _read(path: str) -> str:
    try:
        return (files.read_if_present(path, limits.SYSTEMD_FILE) or b"").decode("utf-8-sig", "replace")
    except SwarmhookError as error:
        if isinstance(error.__cause__, OSError):
            return ""  # files with proxy passwords are closed to other users, and root reads them all
        raise


def _assignments(path: str) -> Iterator[tuple[str, str]]:
    lines = (line.strip() for line in _read(path).splitlines())
    joined = "\n".join(line for line in lines if not line.startswith(("#", ";"))).replace("\\\n", " ")
    for line in joined.split("\n"):
        key, equals, value = line.partition("=")
        if equals:
            yield key.strip(), value.strip()


def _unquoted(value: str) -> str:
    return value[1:-1] if value[:1] in "\"'" and value[-1:] == value[:1] else value


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()
