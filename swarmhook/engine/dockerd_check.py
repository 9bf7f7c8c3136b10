"""Having dockerd judge a daemon.json before it is written."""

import subprocess
import tempfile
from dataclasses import dataclass

from swarmhook.runtime import programs
from swarmhook.runtime.errors import brief

_VALIDATE_SECONDS = 30


@dataclass(frozen=True)
class Verdict:
    """Both are empty where dockerd accepts the text, or is not installed."""

    complaint: str = ""
    could_not_judge: str = ""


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
        command = [dockerd, "--validate", "--config-file", file.name]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_VALIDATE_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
    if done.returncode == 0:
        return ""
    reason = (done.stderr or done.stdout).strip().rpartition(f"{file.name}: ")[2]
    return brief(reason.partition("\n")[0], 400) or f"exit status {done.returncode}"
