"""The flags of dockerd: those that it runs with, and those of its next start. Nothing here touches its socket."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from swarmhook.runtime import ids, paths
from swarmhook.runtime.errors import Problem, SwarmhookError

from . import daemon_json, process, systemd, unit_files
from .process import Process
from .unit_files import Word

PID_FILE = "/run/docker.pid"
_RUNNING = "the running dockerd's command line"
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
_MERGED_KEYS = ("runtimes",)  # dockerd takes these from flags and the file together


@dataclass(frozen=True)
class Flag:
    name: str
    value: str
    origin: str

    @property
    def key(self) -> str:
        name = self.name.lstrip("-")
        return _KEYS.get(name, name)


@dataclass(frozen=True)
class Startup:
    flags: list[Flag] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # every path whose change could change the flags
    has_unit: bool = False
    process: Process | None = None  # None while Docker is stopped

    def values(self, key: str) -> list[str]:
        return [flag.value for flag in self.flags if flag.key == key and flag.value]

    def value(self, key: str, default: str) -> str:
        values = self.values(key)
        return values[-1] if values else default

    @property
    def daemon_json(self) -> str:
        return os.path.normpath(os.path.join("/", self.value("config-file", paths.DAEMON_JSON)))

    @property
    def runtimes(self) -> dict[str, dict[str, Any]]:
        """Those of --add-runtime, in the form that daemon.json has."""
        pairs = [value.partition("=") for value in self.values("runtimes")]
        return {name: {"path": path} for name, _, path in pairs}

    def clashes(self, daemon_settings: dict[str, Any]) -> list[Flag]:
        """dockerd refuses to start when a flag and a key set the same thing."""
        return [flag for flag in self.flags if flag.key in daemon_settings and flag.key not in _MERGED_KEYS]

    def as_running(self) -> "Startup":
        """With the flags of the running process, where there is one to read."""
        if not self.process or not self.process.command:
            return self
        return replace(self, flags=_flags_of(self.process))


def clash_problem(flag: Flag, daemon_json_name: str) -> Problem:
    message = (
        f"{flag.origin} passes {flag.name} to dockerd, which will not start with {flag.key} also in {daemon_json_name}"
    )
    if flag.origin == _RUNNING:
        return Problem(message, "move the flag's value from whatever starts dockerd into that file, and restart Docker")
    fix = "move the flag's value into that file, then run 'sudo systemctl daemon-reload' while no GPU job is running"
    return Problem(message, fix)


def load(root: str) -> Startup:
    """The flags of dockerd's next start, with which a new daemon.json must agree."""
    shown = systemd.properties(root, systemd.SERVICE, "MainPID", "FragmentPath", "DropInPaths")
    unit = unit_files.load(root, shown.get("FragmentPath", ""), tuple(shown.get("DropInPaths", "").split()))
    from_unit = Startup(_parse(unit.command), unit.sources, unit.exists)

    pid_files = _pid_files(root, from_unit)
    running = next(filter(None, map(process.from_pid_file, pid_files)), None)
    main_pid = ids.whole_number(shown.get("MainPID", ""))
    if not running and main_pid:
        running = process.with_pid(main_pid)

    # A wrapper script can add flags that no unit shows. They come again unless the unit has been edited since.
    flags = list(from_unit.flags)
    if running:
        calls_dockerd = bool(unit.command) and unit.command[0].text.endswith("dockerd")
        if not calls_dockerd or not _changed_since(unit.sources, running.started):
            known = {(flag.key, flag.value) for flag in flags}
            flags += [flag for flag in _flags_of(running) if (flag.key, flag.value) not in known]
    return Startup(flags, [*unit.sources, *pid_files], unit.exists, running)


def current(root: str) -> Startup:
    """The flags that dockerd runs with now, or else those of its next start. Quicker than `load` while it runs."""
    running = process.from_pid_file(root + PID_FILE)
    if running and running.command:
        return Startup(_flags_of(running), [running.pid_file], process=running)
    return load(root).as_running()


def running_pid(root: str) -> int | None:
    """Ask this first at boot: touching the socket of a stopped Docker makes systemd start it."""
    running = current(root).process
    return running.pid if running else None


def advertised_resources(root: str, watch: Callable[[Iterable[str]], None] | None = None) -> list[str]:
    """Each KIND=VALUE from dockerd's flags and from daemon.json. `watch` is told the files that they depend on."""
    startup = current(root)
    if watch:
        watch([*startup.sources, root + startup.daemon_json])
    from_flags = startup.values(daemon_json.RESOURCES)
    try:
        return from_flags + daemon_json.load(root + startup.daemon_json).resources
    except SwarmhookError:
        if from_flags:
            return from_flags  # dockerd has no others, since it refuses to take them from both places
        raise


def _pid_files(root: str, startup: Startup) -> list[str]:
    named = startup.values("pidfile")
    with suppress(SwarmhookError):
        in_file = daemon_json.load(root + startup.daemon_json).data.get("pidfile")
        if in_file and isinstance(in_file, str) and "\0" not in in_file:
            named.append(in_file)
    # The usual one too, since the daemon may have started before another was named.
    return [root + os.path.join("/", path) for path in dict.fromkeys([*named, PID_FILE])]


def _changed_since(sources: list[str], moment: float) -> bool:
    for path in sources:
        # A file that was deleted shows in the time of its folder.
        witness = path if os.path.exists(path) else os.path.dirname(path)
        with suppress(OSError):
            if os.stat(witness).st_mtime > moment:
                return True
    return False


def _flags_of(running: Process) -> list[Flag]:
    return _parse([Word(text, _RUNNING) for text in running.command])


def _parse(words: list[Word]) -> list[Flag]:
    """A flag that takes no value gets the next word as one, which nobody reads."""
    flags = []
    for place, word in enumerate(words):
        following = words[place + 1].text if place + 1 < len(words) else ""
        if word.text.startswith("--"):
            name, equals, value = word.text.partition("=")
            flags.append(Flag(name, value if equals else following, word.origin))
        elif word.text.startswith("-"):
            flags.append(Flag(word.text[:2], word.text[2:].lstrip("=") or following, word.origin))
    return flags
