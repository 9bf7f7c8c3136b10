"""Finding the next program, and becoming it without leaving a trace of Python."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import os

from . import paths
from .errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import NoReturn

NVIDIA_RUNTIME = "nvidia-container-runtime"
NVIDIA_HOOK_NAMES = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")
STANDARD_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# Set for NVIDIA's runtime, so that if it calls us back we only pass the call on.
HANDED_OVER = "SWARMHOOK_HANDED_OVER"


def is_ours(path: str) -> bool:
    return any(
        name.endswith((paths.RUNTIME_FRONT, paths.HOOK_FRONT)) or os.path.basename(name).startswith("swarmhook")
        for name in (path, os.path.realpath(path))
    )


def find(*names: str) -> str | None:
    """The first of these programs on PATH or in the standard folders, never swarmhook itself."""
    folders = [folder for folder in os.environ.get("PATH", "").split(":") if folder.startswith("/")]
    for name in names:
        for path in [name] if "/" in name else [f"{folder}/{name}" for folder in (*folders, *STANDARD_FOLDERS)]:
            if os.path.isfile(path) and os.access(path, os.X_OK) and not is_ours(path):
                # /bin and /usr/bin are often one folder; the answer must not depend on PATH's order.
                return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return None


def low_level_runtime(names: Iterable[str]) -> str:
    candidates = [name for name in names if not os.path.basename(name).startswith(NVIDIA_RUNTIME)]
    path = find(*candidates, "runc")
    if not path:
        raise SwarmhookError(
            f"no low-level runtime was found (looked for {', '.join(dict.fromkeys([*candidates, 'runc']))})",
            f"install runc, or name it under runtimes in {paths.CONFIG}",
        )
    return path


def nvidia_hook(configured: str) -> str | None:
    return find(configured, *NVIDIA_HOOK_NAMES)


def ignored_signals(proc_stat: str) -> int:
    """The mask of ignored signals in a line of /proc/PID/stat."""
    fields = proc_stat.rpartition(")")[2].split()
    return int(fields[30]) if len(fields) > 30 else 0


def become(path: str, arguments: list[str], extra_env: dict[str, str], ignored: int = 0) -> NoReturn:
    """Exec with the signals and environment that we were started with, which Python has since changed."""
    env = _original_environment()
    env.update({os.fsencode(name): os.fsencode(value) for name, value in extra_env.items()})
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        if not ignored >> (number - 1) & 1:
            _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execve(path, [path, *arguments], env)
    except OSError as error:
        raise SwarmhookError(f"cannot run {path} ({error.strerror})", "reinstall it") from error


def _original_environment() -> dict[bytes, bytes]:
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in entries if name}
