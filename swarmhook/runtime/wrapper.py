"""`swarmhook-runtime`: stands where runc would, edits the spec of a GPU container, and execs the next program."""

from __future__ import annotations

import os
import sys

from . import events, fastjson, paths, programs, snapshot
from .create import Creation, describe
from .runc_args import RuncCall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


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
            if decision.route == "nvidia":
                nvidia = programs.find(programs.NVIDIA_RUNTIME) or programs.NVIDIA_RUNTIME
                programs.become(nvidia, arguments, {programs.HANDED_OVER: "1", **decision.extra_env}, ignored_signals)
        runc = runc or programs.low_level_runtime(snapshot.load(root)["settings"]["runtimes"])
        programs.become(runc, arguments, {}, ignored_signals)
    except Exception as error:
        message = creation.refuse(error) if creation else describe(root, error)
        _fail(call, f"swarmhook: {message}")


def _fail(call: RuncCall, message: str) -> NoReturn:
    """containerd shows the last error in runc's log, and never stderr."""
    if call.log:
        record = {"level": "error", "msg": message, "time": events.timestamp()}
        line = fastjson.dumps(record) if call.logs_json else message.encode()
        try:
            with open(call.log, "ab") as log:
                log.write(line + b"\n")
        except OSError:
            pass
    sys.exit(message)
