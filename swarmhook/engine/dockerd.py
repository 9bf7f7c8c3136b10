"""This node's dockerd: its process, its flags now and at its next start, and where it listens.

Nothing here touches its socket.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from swarmhook.base import ids, limits, paths
from swarmhook.base.errors import Problem, SwarmhookError

from . import daemon_json, systemd
from .systemd import Word

_START_TIME_FIELD = 19  # of /proc/PID/stat, counted from the one after the name
_CLOCK_SLACK_SECONDS = 2


@dataclass(frozen=True)
class Process:
    pid: int
    command: list[str]  # empty where /proc does not show a dockerd
    started: float  # seconds since the epoch, or 0 where /proc does not say
    pid_file: str = ""


def with_pid(pid: int, pid_file: str = "") -> Process:
    command = _read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    is_dockerd = os.path.basename(command[0]).startswith("dockerd")
    return Process(pid, command if is_dockerd else [], _start_time(pid), pid_file)


def from_pid_file(path: str) -> Process | None:
    try:
        pid, written = int(_read(path)[:32]), os.stat(path).st_mtime
    except (OSError, ValueError):
        return None
    process = with_pid(pid, path)
    if not process.started:
        return None
    # A file that outlived a crash or a reboot can name a process that has had the number since.
    was_there_to_write_it = process.started < written + _CLOCK_SLACK_SECONDS
    return process if process.command or was_there_to_write_it else None


def _start_time(pid: int) -> float:
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(fields) <= _START_TIME_FIELD:
        return 0
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(limits.SYSTEMD_FILE))
    except (OSError, ValueError):
        return ""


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
    unit = systemd.load(root, shown.get("FragmentPath", ""), tuple(shown.get("DropInPaths", "").split()))
    from_unit = Startup(_parse(unit.command), unit.sources, unit.exists)

    pid_files = _pid_files(root, from_unit)
    running = next(filter(None, map(from_pid_file, pid_files)), None)
    main_pid = ids.whole_number(shown.get("MainPID", ""))
    if not running and main_pid:
        running = with_pid(main_pid)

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
    running = from_pid_file(root + PID_FILE)
    if running and running.command:
        return Startup(_flags_of(running), [running.pid_file], process=running)
    return load(root).as_running()


def readable_settings(root: str) -> tuple[Startup, dict[str, Any]]:
    """Its current flags and what is in its daemon.json. What cannot be read counts as not set."""
    startup = Startup()
    in_file: dict[str, Any] = {}
    with suppress(SwarmhookError):
        startup = current(root)
        in_file = daemon_json.load(root + startup.daemon_json).data
    return startup, in_file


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


SYSTEM_SOCKET = "/var/run/docker.sock"
_UNIX, _TCP, _FROM_SYSTEMD = "unix://", "tcp://", "fd://"


def of_local_daemon(root: str) -> str | None:
    """None if it listens only with TLS, for which we have no certificate."""
    startup, in_file = readable_settings(root)
    hosts = startup.values("hosts")
    if not hosts and isinstance(in_file.get("hosts"), list):
        hosts = [str(host).strip() for host in in_file["hosts"]]

    # Those that were named come first: systemd's socket may be there with nobody behind it.
    sockets = [host.removeprefix(_UNIX) or SYSTEM_SOCKET for host in hosts if host.startswith(_UNIX)]
    if any(host.startswith(_FROM_SYSTEMD) for host in hosts) and not os.path.exists(root + SYSTEM_SOCKET):
        sockets += systemd.properties(root, systemd.SOCKET, "Listen").get("Listen", "").split()[:1]
    for path in sockets:
        if os.path.exists(root + path):
            return _UNIX + root + path

    listens_only_on_tcp = bool(hosts) and all(host.startswith(_TCP) for host in hosts)
    if root or not listens_only_on_tcp:
        return _UNIX + root + SYSTEM_SOCKET
    if any(in_file.get(key) or any(flag.key == key for flag in startup.flags) for key in ("tls", "tlsverify")):
        return None
    return hosts[0].replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]")
