"""Asking the dockerd program, which need not be running, for its version and its verdict on a daemon.json."""

import tempfile
from dataclasses import dataclass

from swarmhook.base import processes, programs
from swarmhook.base.words import brief

_VALIDATE_SECONDS = 30


@dataclass(frozen=True)
class Verdict:
    """Both are empty where dockerd accepts the text, or is not installed."""

    complaint: str = ""
    could_not_judge: str = ""


def version() -> str:
    """Empty where it is not installed, or does not say."""
    done = processes.run("dockerd", "--version", seconds=_VALIDATE_SECONDS)
    return done.stdout.partition("version ")[2].partition(",")[0]


def complaint(source: str) -> Verdict:
    dockerd = programs.find("dockerd")
    if not dockerd:
        return Verdict()
    about_source = _validate(dockerd, source)
    if not about_source:
        return Verdict()
    # Old engines have no --validate, and new ones also check the host. An empty file tells those apart from our text.
    about_nothing = _validate(dockerd, "{}")
    if about_nothing:
        return Verdict(could_not_judge=about_nothing)
    return Verdict(complaint=about_source)


def _validate(dockerd: str, source: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(source.encode())
        file.flush()
        done = processes.run(dockerd, "--validate", "--config-file", file.name, seconds=_VALIDATE_SECONDS)
    if done.returncode == 0:
        return ""
    reason = (done.stderr or done.stdout).strip().rpartition(f"{file.name}: ")[2]
    return brief(reason.partition("\n")[0], 400) or f"exit status {done.returncode}"
