"""`swarmhook-runtime`: stands where runc would, edits the spec of a GPU container, and execs the next program."""

from __future__ import annotations

import os
import sys

from swarmhook.base import events, fastjson, paths, programs
from swarmhook.base.words import printable

from . import snapshot
from .create import Creation, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

STDERR = 2


def main() -> NoReturn:
    run(sys.argv[1:])


def run(arguments: list[str], runc: str = "", ignored_signals: int = 0) -> NoReturn:
    """The front script names its runc, so that one program sees a container from create to delete."""
    call = RuncCall(arguments)
    root = paths.root_from_environment()
    creation = None
    try:
        if call.creates and programs.HANDED_OVER not in os.environ:
            creation = Creation(root, call.bundle, call.container, call.verb)
            decision, _ = creation.prepare()
            _tell_the_container(decision.notice, STDERR)
            if decision.route == "nvidia":
                env = {programs.HANDED_OVER: "1", **decision.extra_env}
                programs.become(_nvidias_runtime(), arguments, env, ignored_signals)
        runc = runc or programs.low_level_runtime(snapshot.load(root)["settings"]["runtimes"])
        programs.become(runc, arguments, {}, ignored_signals)
    except Exception as error:
        sys.exit(_logged(call, creation.refuse(error) if creation else describe(root, error)))


def advise(arguments: list[str], containers_stderr: int) -> NoReturn:
    """Like `run`, but it prints what the front script is to do next."""
    call = RuncCall(arguments)
    creation = Creation(paths.root_from_environment(), call.bundle, call.container, call.verb)
    try:
        decision, _ = creation.prepare()
        _tell_the_container(decision.notice, containers_stderr)
        advice = "runc"
        if decision.route == "nvidia":
            advice = f"{'trusting' if decision.extra_env else 'nvidia'}:{_nvidias_runtime()}"
    except Exception as error:
        advice = _logged(call, creation.refuse(error))
    os.write(1, os.fsencode(advice))
    os._exit(0)  # a container waits, and there is nothing to tidy


def _tell_the_container(notice: str, descriptor: int) -> None:
    """During a create, the runtime's stderr is the container's."""
    if notice:
        try:
            os.write(descriptor, f"swarmhook: {printable(notice)}\n".encode())
        except OSError:
            pass


def _nvidias_runtime() -> str:
    return programs.find(programs.NVIDIA_RUNTIME) or programs.NVIDIA_RUNTIME


def _logged(call: RuncCall, refusal: str) -> str:
    """Writes the error into runc's log, since containerd shows that and never stderr."""
    message = f"swarmhook: {refusal}"
    if call.log:
        record = {"level": "error", "msg": message, "time": events.timestamp()}
        line = fastjson.dumps(record) if call.logs_json else message.encode()
        try:
            with open(call.log, "ab") as log:
                log.write(line + b"\n")
        except OSError:
            pass
    return message


CREATING_VERBS = ("create", "run", "restore")
BUNDLE_FLAGS = ("b", "bundle")
INFO_FLAGS = ("h", "help", "v", "version")
VALUE_FLAGS = (
    *("root", "log", "log-format", "rootless", "criu"),
    *("log-level", "cgroup-manager"),  # crun's
    *("console-socket", "pidfd-socket", "pid-file", "preserve-fds"),
    *("image-path", "work-path", "manage-cgroups-mode", "empty-ns", "lsm-profile", "lsm-mount-context"),
)


class RuncCall:
    def __init__(self, arguments: list[str]) -> None:
        words: list[str] = []
        values: dict[str, str] = {}
        asks_for_info = False
        rest = iter(arguments)
        for argument in rest:
            if argument == "--" and words:
                words.extend(rest)
            elif not argument.startswith("-"):
                words.append(argument)
            else:
                name, equals, value = argument[1:].removeprefix("-").partition("=")
                asks_for_info |= name in INFO_FLAGS and not equals
                if name in BUNDLE_FLAGS or name in VALUE_FLAGS:
                    values["bundle" if name in BUNDLE_FLAGS else name] = value if equals else next(rest, "")

        self.verb = words[0] if words else ""
        self.container = words[1] if len(words) > 1 else ""
        self.creates = self.verb in CREATING_VERBS and not asks_for_info
        self.bundle = values.get("bundle") or "."
        self.log = values.get("log", "")
        self.logs_json = values.get("log-format") == "json"
