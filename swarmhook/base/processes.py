"""Other processes, each with a time limit: a program, or a function of ours in a child that cannot hang us."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import time

from . import fastjson, paths
from .errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# The package's own folder goes first: the Debian package keeps its private dependencies there.
_BOOT = (
    "import sys; sys.path.insert(0, sys.argv[1]); sys.path += filter(None, [sys.argv[2]]); "
    "from swarmhook.base import processes; processes.serve(*sys.argv[3:])"
)
_EXIT_SECONDS = 0.2
NOT_RUN = 256  # no program can end with it


class ChildFailed(SwarmhookError):
    """The child ended without an answer. `traceback` is its own, if it had one."""

    traceback = ""


class TimedOut(ChildFailed):
    pass


def run(
    program: str, *arguments: str, seconds: float, text: str = "", folder: str | None = None
) -> subprocess.CompletedProcess[str]:
    """Never raises. A program that is missing or too slow has the status NOT_RUN, and the reason as its stderr."""
    from . import programs  # a child that only serves a call can do without it

    line = [programs.find(program) or program, *arguments]
    try:
        return subprocess.run(
            line, input=text, capture_output=True, encoding="utf-8", errors="replace", timeout=seconds, cwd=folder
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(line, NOT_RUN, "", f"{program} was given up after {seconds:g} seconds")
    except OSError as error:
        return subprocess.CompletedProcess(line, NOT_RUN, "", f"{program} could not be run: {error.strerror}")


def command(module: str, function: str, arguments: list[str], libraries: str = "") -> list[str]:
    """Given the one folder of the libraries that it needs, the child saves the time of searching for others."""
    flags = ["-I", "-S"] if libraries else ["-I"]
    folders = [os.path.dirname(paths.PACKAGE), libraries]
    return [sys.executable, *flags, "-c", _BOOT, *folders, module, function, *arguments]


def start_detached(module: str, function: str, arguments: list[str]) -> None:
    """With none of our descriptors: containerd waits for every holder of a container's streams."""
    nothing = subprocess.DEVNULL
    subprocess.Popen(
        command(module, function, arguments),
        stdin=nothing,
        stdout=nothing,
        stderr=nothing,
        cwd="/",
        start_new_session=True,
    )


def call(module: str, function: str, arguments: list[str], seconds: float, libraries: str = "") -> Any:
    """What `module.function(*arguments)` returns, which must be a JSON value."""
    child = subprocess.Popen(
        command(module, function, arguments, libraries),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert child.stdout
    with child.stdout:
        line = _read_line(child.stdout.fileno(), seconds)
    # The answer is all that we wait for: a process that is stuck in the driver does not die, even when killed.
    child.kill()
    try:
        child.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        pass

    if line is None:
        raise TimedOut(f"no answer within {seconds:g} s")
    if not line.endswith(b"\n"):
        raise ChildFailed(f"it ended with status {child.returncode} before it answered")
    reply = fastjson.loads(line)
    if "traceback" in reply:
        error = ChildFailed(reply["traceback"].strip().rpartition("\n")[2])
        error.traceback = reply["traceback"]
        raise error
    return reply["answer"]


def _read_line(descriptor: int, seconds: float) -> bytes | None:
    """Up to the end of a line or of the stream. None if that takes too long."""
    deadline = time.monotonic() + seconds
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    line = b""
    while not line.endswith(b"\n"):
        if not waiting.poll(max(deadline - time.monotonic(), 0) * 1000):
            return None
        chunk = os.read(descriptor, 1 << 16)
        if not chunk:
            break
        line += chunk
    return line


def serve(module: str, function: str, *arguments: str) -> NoReturn:
    """The child's side. The answer has a descriptor of its own, because NVIDIA's libraries print to stdout."""
    channel = os.dup(1)
    os.dup2(2, 1)
    try:
        answer = getattr(__import__(module, fromlist=[function]), function)(*arguments)
        reply = fastjson.dumps({"answer": answer})
    except Exception:
        import traceback

        reply = fastjson.dumps({"traceback": traceback.format_exc()})
    with open(channel, "wb") as stream:
        stream.write(reply + b"\n")
    os._exit(0)  # a library's exit handlers can hang
