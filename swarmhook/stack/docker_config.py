"""What `docker stack config` says of a file."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from swarmhook.base import processes
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import brief

from . import rejections
from .model import Finding, StackFile

SECONDS = 20

# For a variable that is not set here. It passes for a port, a number and a volume's name.
_STAND_IN = "47113"
_SMALLEST_STACK = "services: {app: {image: app}}"


@dataclass
class Verdict:
    findings: list[Finding]
    is_whole: bool = False  # whether Docker judged all of the file
    note: str = ""  # why it did not


def verdict(stack: StackFile, folder: str, known: list[Finding]) -> Verdict:
    """What Docker rejects, except what the `known` errors tell already. Paths start from `folder`."""
    if not shutil.which("docker"):
        return Verdict([], note="there is no docker command here, so 'docker stack config' has not seen the file")
    try:
        said = _complaint(stack.source, folder)
        if not said:
            return Verdict([], is_whole=True)
        if refusal := _complaint(_SMALLEST_STACK, folder):
            raise SwarmhookError(f"this docker cannot check stack files ({brief(refusal)})", "use Docker 23 or later")
        found = list(rejections.findings(stack, folder))
        if not any(finding.level == "error" for finding in (*known, *found)):
            found += _in_dockers_words(said, stack, folder)
    except SwarmhookError as error:
        return Verdict([Finding(1, "warning", "", error.problem)])

    errors = {(finding.service, finding.line) for finding in known if finding.level == "error"}
    new = [finding for finding in found if (finding.service, finding.line) not in errors]
    return Verdict(new, note="Docker stops at the first thing that it rejects, so check again once that is mended")


def _in_dockers_words(said: str, stack: StackFile, folder: str) -> list[Finding]:
    """Its complaint, unless that is only about a variable or a file that this machine lacks."""
    if unset := {name for names in rejections.unset_variables(stack).values() for name in names}:
        said = _complaint(stack.source, folder, unset)
    missing = [os.path.basename(path) for _, _, path in rejections.missing_env_files(stack, folder)]
    if not said or any(name in said for name in (_STAND_IN, *missing)):
        return []
    line = re.search(r"\bline ([0-9]{1,9})", said)
    fix = "correct it, or remove it"
    if stack.root.find("version"):
        fix += ". If it is only too new, remove the line with version"
    return [Finding(int(line[1]) if line else 1, "error", "", Problem(f"Docker says: {brief(said, 300)}", fix))]


def judges_alike(one: StackFile, other: StackFile, folder: str) -> bool:
    """True where Docker cannot be asked."""
    with suppress(SwarmhookError):
        return not shutil.which("docker") or _complaint(one.source, folder) == _complaint(other.source, folder)
    return True


def _complaint(source: str, folder: str, unset: Collection[str] = ()) -> str:
    """On one line. It is empty if Docker accepts the text."""
    # The schema is the client's own. This address keeps it from waiting for a daemon.
    command = ["docker", "--host", f"unix://{os.devnull}", "stack", "config", "--compose-file", "-"]
    if unset:
        command = ["/usr/bin/env", *(f"{name}={_STAND_IN}" for name in unset), *command]
    done = processes.run(*command, seconds=SECONDS, text=source, folder=folder)
    if done.returncode == processes.NOT_RUN:
        message = f"'docker stack config' could not be run, or was given up after {SECONDS} seconds"
        raise SwarmhookError(message, "run it yourself to see what else Docker rejects")
    if done.returncode == 0:
        return ""
    lines = [line for line in done.stderr.splitlines() if " level=warning " not in line]
    return " ".join(" ".join(lines).split()) or f"it ended with status {done.returncode}"
