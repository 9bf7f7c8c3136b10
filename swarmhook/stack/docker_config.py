"""What `docker stack config` says of a file.

Docker names one fault a run. To list them all, each one is left out of a scratch copy, and Docker is asked again.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.base import processes
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief

from .complaints import Fault, fault_of_service, faults_in, in_dockers_words
from .model import Finding, StackFile
from .scratch import Scratch

SECONDS = 20

_SMALLEST_STACK = "services: {app: {image: app}}"

_Lines = dict[str, set[int]]  # by service, or under "" for the file as a whole


@dataclass
class Verdict:
    findings: list[Finding]
    is_whole: bool  # whether Docker judged all of the file


def verdict(stack: StackFile, folder: str, known: list[Finding]) -> Verdict:
    """Everything that Docker rejects, except what the `known` errors tell already. Paths start from `folder`."""
    program = shutil.which("docker")
    if not program:
        return Verdict([], is_whole=False)
    known_errors: _Lines = {}
    for finding in known:
        if finding.level == "error":
            known_errors.setdefault(finding.service, set()).add(finding.line)
    findings = []
    try:
        for finding in _rejections(stack, _Docker(program, folder), known_errors):
            findings.append(finding)
    except SwarmhookError as error:
        return Verdict([*findings, Finding(1, "warning", "", error.problem)], is_whole=False)
    return Verdict(findings, is_whole=True)


class _Docker:
    def __init__(self, program: str, folder: str) -> None:
        # The schema is the client's own. This address keeps it from waiting for a daemon.
        self._command = [program, "--host", f"unix://{os.devnull}", "stack", "config", "--compose-file", "-"]
        self._folder = folder
        self._deadline = time.monotonic() + SECONDS

    def complaint(self, source: str) -> str:
        """On one line. Empty if Docker accepts this text."""
        left = max(self._deadline - time.monotonic(), 0)
        done = processes.run(*self._command, seconds=left, text=source, folder=self._folder)
        if done.returncode == processes.NOT_RUN:
            reason = (
                f"was given up after {SECONDS} seconds" if time.monotonic() > self._deadline else "could not be run"
            )
            raise SwarmhookError(f"'docker stack config' {reason}", "run it yourself to see what else Docker rejects")
        if done.returncode == 0:
            return ""
        lines = [line for line in done.stderr.splitlines() if " level=warning " not in line]
        return " ".join(" ".join(lines).split()) or f"it ended with status {done.returncode}"


def _rejections(stack: StackFile, docker: _Docker, known: _Lines) -> Iterator[Finding]:
    about_the_original = docker.complaint(stack.source)
    if not about_the_original:
        return
    if refusal := docker.complaint(_SMALLEST_STACK):
        raise SwarmhookError(f"this docker cannot check stack files ({brief(refusal)})", "use Docker 23 or later")

    whole = Scratch(stack.root)
    # Without a version, Docker judges by its newest schema. What only the version forbids is found last.
    version = stack.root.find("version")
    scratch = whole.without([("version",)])
    is_explained = bool(version and version.value.line in known.get("", ()))
    is_version_known = is_explained
    while complaint := docker.complaint(scratch.text()):
        is_explained = True
        faults = _placed_faults(complaint, scratch) or list(_service_by_service(docker, scratch))
        if not faults:
            yield Finding(1, "error", "", in_dockers_words(complaint))
            break
        scratch = scratch.without(fault.path for fault in faults)
        for fault in faults:
            if not _is_known(fault, whole, known):
                yield Finding(whole.lines(fault.path).start, fault.level, fault.service, fault.problem)
    else:
        if version and not is_version_known and (complaint := docker.complaint(scratch.with_back(("version",)).text())):
            is_explained = True
            yield Finding(version.value.line, "error", "", in_dockers_words(complaint, "remove the line with version"))

    # The scratch copy has no repeated keys and no tags, so it cannot show their faults.
    if "yaml:" in about_the_original or not is_explained:
        line = re.search(r"\bline ([0-9]{1,9})", about_the_original)
        yield Finding(int(line[1]) if line else 1, "error", "", in_dockers_words(about_the_original))


def _is_known(fault: Fault, whole: Scratch, known: _Lines) -> bool:
    path = fault.path
    if "generic_resources" in path:
        # One wrong indent there is several faults to Docker.
        path = path[: path.index("generic_resources") + 1]
    return not known.get(fault.service, set()).isdisjoint(whole.lines(path))


def _placed_faults(complaint: str, scratch: Scratch) -> list[Fault]:
    """Only those that can still be left out, so that the questions come to an end."""
    return [fault for fault in faults_in(complaint, scratch) if scratch.at(fault.path)]


def _service_by_service(docker: _Docker, scratch: Scratch) -> Iterator[Fault]:
    """Some complaints name no place, such as those about the text of a volume or a port."""
    paths = {name: ("services", name) for name in scratch.children(("services",))}
    if docker.complaint(scratch.without(paths.values()).text()):
        return  # no service is the cause
    for name in paths:
        alone = scratch.without(path for other, path in paths.items() if other != name)
        if complaint := docker.complaint(alone.text()):
            yield from _placed_faults(complaint, alone) or [fault_of_service(name, complaint, alone)]
