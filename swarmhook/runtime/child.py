"""Run one of our modules in a child process that cannot hang its caller."""

from __future__ import annotations

import os
import selectors
import subprocess
import sys
import time

from . import paths
from .errors import SwarmhookError

# The package's own folder goes first: the Debian package keeps its private dependencies there.
_BOOT = "import sys; sys.path.insert(0, sys.argv[1]); __import__(sys.argv[2], fromlist=['_']).child_main(*sys.argv[3:])"


class NoAnswer(SwarmhookError):
    pass


def run(module: str, arguments: list[str], seconds: float) -> bytes:
    """What `module.child_main(*arguments)` prints."""
    command = [sys.executable, "-I", "-c", _BOOT, os.path.dirname(paths.PACKAGE), module, *arguments]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert child.stdout and child.stderr
    output = {child.stdout.fileno(): b"", child.stderr.fileno(): b""}
    deadline = time.monotonic() + seconds
    with child.stdout, child.stderr, selectors.DefaultSelector() as selector:
        for descriptor in output:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            ready = selector.select(deadline - time.monotonic())
            if not ready:
                # No wait after the kill: a process stuck in the driver does not die.
                child.kill()
                raise NoAnswer(f"no answer within {seconds:g} s")
            for key, _ in ready:
                chunk = os.read(key.fd, 1 << 16)
                output[key.fd] += chunk
                if not chunk:
                    selector.unregister(key.fd)
    answer, errors = output.values()
    if child.wait():
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise NoAnswer(last_line or f"exit status {child.returncode}")
    return answer
