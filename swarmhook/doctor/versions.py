"""The versions of the programs in the chain."""

import re
import subprocess

from swarmhook.runtime import ids, programs
from swarmhook.runtime.errors import SwarmhookError

from .findings import Skipped

_SECONDS = 10


def of_toolkit() -> str:
    runtime = programs.find(programs.NVIDIA_RUNTIME)
    if not runtime:
        raise Skipped(f"{programs.NVIDIA_RUNTIME} is not installed")
    try:
        version = of_program(runtime, "NVIDIA Container Runtime")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SwarmhookError(f"{runtime} does not run ({error})", "reinstall nvidia-container-toolkit") from None
    if not version:
        raise Skipped(f"{runtime} does not tell its version")
    return version


def of_program(path: str, title: str) -> str:
    """The numbers in its line "TITLE version ...", or nothing."""
    command = [path, "--version"]
    banner = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS).stdout
    found = re.search(rf"{re.escape(title)} version v?([0-9]+(\.[0-9]+)*)", banner)
    return found[1] if found else ""


def is_older(version: str, than: str) -> bool:
    return (ids.version_of(version) or ()) < (ids.version_of(than) or ())
