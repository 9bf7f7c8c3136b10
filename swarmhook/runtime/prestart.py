"""`swarmhook-prestart`: an OCI hook that rewrites config.json for the hooks after it."""

from __future__ import annotations

import fcntl
import os
import sys

from swarmhook.base import fastjson, files, limits, paths, programs
from swarmhook.base.errors import SwarmhookError

from . import injection, snapshot, toolkit
from .container import Decision
from .create import Creation, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_STATE = "the container state on stdin"
_STATE_FIX = "swarmhook-prestart is meant to be run by an OCI runtime"


def main() -> None:
    run(sys.argv[1:])


def run(arguments: list[str], ignored_signals: int = 0) -> None:
    if arguments in (["poststart"], ["poststop"]):
        return  # as NVIDIA's hook does
    if arguments not in ([], ["prestart"]):
        sys.stderr.write("usage: swarmhook-prestart [prestart] < STATE\n")
        sys.exit(2)

    root = paths.root_from_environment()
    creation = None
    try:
        state = files.read_stream(sys.stdin.buffer, _STATE, limits.HOOK_STATE)
        creation = _creation(state, root)
        if programs.HANDED_OVER in os.environ:
            decision, facts = Decision("nvidia", "the wrapper has done our part"), snapshot.load(root)
        else:
            decision, facts = creation.prepare()
        # Without an argument, the engine runs NVIDIA's hook next. With broken settings, that hook would fail.
        if not arguments or facts["settings_error"]:
            return
        hook = programs.nvidia_hook(facts["settings"]["nvidia_hook"])
        if hook:
            hook_arguments = toolkit.hook_arguments(root, facts["settings"]) if decision.units else arguments
            _become_hook(hook, hook_arguments, state, ignored_signals)
        if decision.route == "nvidia":
            raise SwarmhookError("nvidia-container-runtime-hook is not installed", injection.INSTALL_TOOLKIT)
    except Exception as error:
        message = creation.refuse(error) if creation else describe(root, error)
        sys.exit(f"swarmhook: {message}")


def _creation(data: bytes, root: str) -> Creation:
    state = fastjson.parse_object(data, _STATE, _STATE_FIX)
    bundle, pid = state.get("bundle") or state.get("bundlePath"), state.get("pid")
    if not isinstance(bundle, str) or not bundle.isprintable():
        raise SwarmhookError(f"{_STATE} names no bundle", _STATE_FIX)
    return Creation(root, bundle, str(state.get("id", "")), hook_pid=pid if isinstance(pid, int) else 0)


def _become_hook(hook: str, arguments: list[str], state: bytes, ignored_signals: int) -> NoReturn:
    reader, writer = os.pipe()
    # There is no reader yet, so the pipe must hold it all. Some builds of Python have no memfd_create.
    if len(state) > fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, len(state))
    with open(writer, "wb") as replay:
        replay.write(state)
    os.dup2(reader, 0)
    programs.become(hook, arguments, {}, ignored_signals)
