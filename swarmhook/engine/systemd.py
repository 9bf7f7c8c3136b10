"""Docker's units, from systemd and from their files. Nothing here starts Docker, so it is safe at boot.

`systemctl show` cannot give it: it neither reads environment files nor keeps quotes, and it misses edits that the
next boot will load. So systemd only names the files, and they are read here.
"""

import glob
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.base import files, limits, processes
from swarmhook.base.errors import SwarmhookError
from swarmhook.formats.text import decode_leniently

SERVICE = "docker.service"
SOCKET = "docker.socket"
# systemd does not answer while it reloads, and a container's start may be waiting for us.
QUERY_SECONDS = 2.0


def systemctl(*arguments: str, seconds: float) -> subprocess.CompletedProcess[str]:
    return processes.run("systemctl", *arguments, seconds=seconds)


def is_running(root: str = "") -> bool:
    return os.path.isdir(root + "/run/systemd/system")


def would_start_docker(root: str) -> bool:
    """Whether a connection to Docker's socket would. That is so from the moment that Docker begins to stop."""
    if not is_running(root):
        return False
    states = systemctl("is-active", SOCKET, SERVICE, seconds=2 * QUERY_SECONDS).stdout.split()
    return len(states) != 2 or (states[0] == "active" and states[1] not in ("active", "reloading"))


def properties(root: str, unit: str, *names: str) -> dict[str, str]:
    """Empty without an answer, and under a root, whose files this machine's systemd does not read."""
    if root or not is_running():
        return {}
    shown = systemctl("show", f"--property={','.join(names)}", unit, seconds=QUERY_SECONDS)
    lines = [line.partition("=") for line in shown.stdout.splitlines()]
    return {name: value for name, _, value in lines}


# In systemd's order of precedence.
_UNIT_FOLDERS = (
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
    "/run/systemd/generator.late",
)
_DROP_IN_FOLDERS = (f"{SERVICE}.d", "service.d")  # the second holds for every service
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
# In an environment file, quotes count only at the start of a value, and what they hold may span lines.
_QUOTED = r"""(?:"(?P<double>(?:[^"\\]|\\.)*)"?|'(?P<single>[^']*)'?)[ \t]*"""
_ENVIRONMENT_ENTRY = re.compile(
    rf"^[ \t]*(?P<name>\w+)[ \t]*=[ \t]*(?P<quoted>(?:{_QUOTED})*)(?P<bare>(?:[^\n\\]|\\.)*)", re.M | re.S
)


@dataclass(frozen=True)
class Word:
    text: str
    origin: str  # the file that it came from


@dataclass(frozen=True)
class Unit:
    exists: bool
    command: list[Word]  # from `dockerd` on, where the unit calls it by that name
    sources: list[str]  # every path whose change could change the command


def load(root: str, main_file: str = "", drop_ins: tuple[str, ...] = ()) -> Unit:
    """`main_file` and `drop_ins` are those that systemd has loaded, which may lie outside the usual folders."""
    main_files = [f"{root}{folder}/{SERVICE}" for folder in _UNIT_FOLDERS]
    if main_file:
        main_files.append(main_file)
    folders = [f"{root}{folder}/{name}" for name in _DROP_IN_FOLDERS for folder in _UNIT_FOLDERS]
    on_disk = [f"{folder}/{name}" for folder in folders for name in files.names_in(folder) if name.endswith(".conf")]

    # Of several drop-ins with one name, only the first counts.
    by_name: dict[str, str] = {}
    for path in [*on_disk, *filter(os.path.exists, drop_ins)]:
        by_name.setdefault(os.path.basename(path), path)
    unit_files = [by_name[name] for name in sorted(by_name)]
    in_force = next(filter(os.path.exists, main_files), None)
    if in_force:
        unit_files.insert(0, in_force)

    settings = _settings(unit_files)
    environment_files = _environment_files(root, settings["EnvironmentFile"])
    variables = _variables(settings["Environment"], environment_files)
    words = [word for line in settings["ExecStart"] for word in _expanded(line, variables)]
    sources = list(dict.fromkeys([*main_files, *folders, *unit_files, *environment_files]))
    return Unit(in_force is not None, _from_dockerd_on(words), sources)


def _settings(unit_files: list[str]) -> dict[str, list[Word]]:
    settings: dict[str, list[Word]] = {"ExecStart": [], "Environment": [], "EnvironmentFile": []}
    for path in unit_files:
        lines = [line.strip() for line in _read(path).splitlines()]
        without_comments = "\n".join(line for line in lines if not line.startswith(("#", ";")))
        for line in without_comments.replace("\\\n", " ").split("\n"):
            key, equals, value = map(str.strip, line.partition("="))
            if not equals or key not in settings:
                continue
            if value:
                settings[key].append(Word(value, path))
            else:
                settings[key].clear()
    return settings


def _environment_files(root: str, patterns: list[Word]) -> list[str]:
    found = []
    for word in patterns:
        pattern = word.text.removeprefix("-").replace("\0", "")
        found += sorted(glob.glob(glob.escape(root) + pattern)) or [root + pattern]
    return found


def _variables(assignments: list[Word], environment_files: list[str]) -> dict[str, Word]:
    variables = {}
    for line in assignments:
        for assignment in _split(line.text):
            name, _, value = assignment.partition("=")
            variables[name] = Word(value, line.origin)
    for path in environment_files:
        for entry in _ENVIRONMENT_ENTRY.finditer(_read(path).replace("\r\n", "\n")):
            variables[entry["name"]] = Word(_environment_value(entry), path)
    return variables


def _environment_value(entry: re.Match[str]) -> str:
    value = ""
    for part in re.finditer(_QUOTED, entry["quoted"], re.S):
        value += part["single"] or _unescaped(part["double"] or "", r'["\\`$]')
    return value + _unescaped(entry["bare"].rstrip(), ".")


def _unescaped(text: str, escapable: str) -> str:
    """A backslash joins two lines, or makes the next character plain."""
    return re.sub(rf"\\(?:\n|({escapable}))", lambda found: found[1] or "", text)


def _expanded(line: Word, variables: dict[str, Word]) -> Iterator[Word]:
    def value_of(reference: re.Match[str]) -> Word:
        return variables.get(reference[1] or reference[2], Word("", line.origin))

    for text in _split(line.text):
        reference = _VARIABLE.fullmatch(text)
        if not reference:
            yield Word(_VARIABLE.sub(lambda found: value_of(found).text, text), line.origin)
        elif text.startswith("${"):
            yield value_of(reference)
        else:
            yield from _words_of(value_of(reference))


def _from_dockerd_on(words: list[Word]) -> list[Word]:
    """Looks past a wrapper such as `sh -c "exec dockerd ..."`."""
    unwrapped = []
    for word in words:
        unwrapped += _words_of(word) if "dockerd " in word.text else [word]
    for place, word in enumerate(unwrapped):
        if word.text.endswith("dockerd"):
            return unwrapped[place:]
    return unwrapped


def _words_of(word: Word) -> list[Word]:
    return [Word(text, word.origin) for text in _split(word.text)]


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def _read(path: str) -> str:
    try:
        return decode_leniently(files.read_if_present(path, limits.SYSTEMD_FILE) or b"")
    except SwarmhookError as error:
        if isinstance(error.__cause__, OSError):
            return ""  # files with proxy passwords are closed to other users, and root reads them all
        raise
