"""The cache of all that is slow to learn. A child process rebuilds it when one of its sources changes."""

from __future__ import annotations

import os
import time

from swarmhook.base import fastjson, files, limits, paths
from swarmhook.base.errors import SwarmhookError

from .. import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CdiIndex, RuntimeSettings, Snapshot

FORMAT = 6
# The builder needs libraries, so it runs in a child, and is named here in place of being imported.
_BUILDER = "swarmhook.node.snapshot_builder"
_BUILD_SECONDS = 20
_WAIT_SECONDS = 15
_ASK_AGAIN_SECONDS = 60
_ASKED = paths.SNAPSHOT + ".asked"
_CHECKSUM_PRIME = 1_000_000_007

# Like the driver's version, these have no useful times, and are stamped by what they hold.
_DEVICE_FOLDERS = ("/dev", "/dev/nvidia-caps")


def stamp(path: str) -> object:
    """Something that changes whenever this source does."""
    if path.endswith(_DEVICE_FOLDERS):
        return [name for name in files.names_in(path) if name.startswith("nvidia")]
    try:
        # Most sources are absent, and asking costs less than the exception.
        if not os.access(path, os.F_OK):
            return None
        if path.endswith(paths.DRIVER_VERSION):
            with open(path, "rb") as file:
                return file.readline().decode(errors="replace")
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if status.st_rdev:
        return [status.st_rdev]  # a device's times change as it is used
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def default_settings() -> RuntimeSettings:
    return {
        "gpu_variables": [],
        "nvidia_variables": [],
        "unreserved": "allow",
        "has_open_cards": False,
        "inject": "auto",
        "mode": "auto",
        "runtimes": ["runc", "crun"],
        "nvidia_hook": "nvidia-container-runtime-hook",
        "cdi_kind": "nvidia.com/gpu",
        "annotation_prefixes": ["cdi.k8s.io/"],
        "injection_keys": [],
        "accepts_mounts": False,
        "disable_require": False,
        "hardened": False,
        "config_without_hardening": "",
    }


def empty() -> Snapshot:
    return {
        "stamps": {},
        "built": time.time(),
        "settings": default_settings(),
        "settings_error": [],
        "table_error": [],
        "driver_state": "missing",
        "driver": "",
        "cuda": "",
        "is_jetson": False,
        "cards": {},
        "pools": {},
        "gpu_variables": [],
        "other_resources": [],
        "cdi": _no_cdi_specs(),
        "device_cdi": _no_cdi_specs(),
        "memory_limits": {"hook": [], "obstacle": ""},
        "docker_socket": "",
        "docker_pid": 0,
        "nvidia_was_default": True,
    }


def _no_cdi_specs() -> CdiIndex:
    return {"devices": {}, "common": {}, "problems": {}, "broken": [], "control_nodes": {}}


def load(root: str, newer_than: float = 0) -> Snapshot:
    """Never fails. If nothing can be learnt, the result carries a settings error, which stops GPU tasks alone."""
    snapshot = current(root, newer_than)
    if snapshot:
        return snapshot
    try:
        # Starts that waited for the lock use the snapshot that the first one built.
        with files.Lock(root + paths.SNAPSHOT + ".lock", _BUILD_SECONDS + 1):
            return current(root, newer_than) or _rebuild(root)
    except files.LockBusy as error:
        # A second builder would only slow down the one that is running.
        return current(root) or _unknown(root, error)
    except SwarmhookError:
        return _rebuild(root)


def store(root: str, snapshot: Snapshot) -> None:
    body = fastjson.dumps(snapshot)
    try:
        files.replace(root + paths.SNAPSHOT, _header(body) + b"\n" + body)
    except SwarmhookError:
        pass  # only the next start's speed depends on it


def note_that_the_driver_was_asked(root: str) -> None:
    """The monitor calls this after each answer, so that no start asks the driver again."""
    files.replace(root + _ASKED, b"")


def refresh_if_old(root: str, snapshot: Snapshot) -> None:
    """Have the driver asked again in the background, at most once a minute.

    That is how a node without the monitor learns of a lost card, and how it hears from a driver that is too slow for
    a start to wait for.
    """
    if _age(snapshot["built"]) < _ASK_AGAIN_SECONDS and snapshot["driver_state"] not in ("silent", "hung"):
        return
    marker = root + _ASKED
    try:
        if os.path.exists(marker) and _age(os.stat(marker).st_mtime) < _ASK_AGAIN_SECONDS:
            return
        note_that_the_driver_was_asked(root)

        from swarmhook.base import processes

        processes.start_detached(_BUILDER, "refresh", [root])
    except (OSError, SwarmhookError):
        pass  # the next start tries again


def after_waiting_for_the_driver(root: str, snapshot: Snapshot) -> Snapshot:
    """A snapshot for a start that needs a driver which has not answered yet.

    Afterwards the driver is known to be slow, or hung.
    """
    from swarmhook.base import processes

    try:
        processes.call(_BUILDER, "refresh", [root, str(_WAIT_SECONDS)], _WAIT_SECONDS + _BUILD_SECONDS)
    except (OSError, SwarmhookError):
        return snapshot
    return load(root)


def _age(moment: float) -> float:
    """The time since that moment. It is never negative, though the clock can be set back."""
    return abs(time.time() - moment)


def _header(body: bytes) -> bytes:
    """The first line, with a simple checksum.

    Loading binascii for a real one takes longer than checking the whole snapshot.
    """
    checksum = int.from_bytes(body, "big") % _CHECKSUM_PRIME
    return f"swarmhook snapshot {FORMAT} {__version__} {checksum}".encode()


def current(root: str, newer_than: float = 0) -> Snapshot | None:
    try:
        header, _, body = files.read(root + paths.SNAPSHOT, limits.SPEC).partition(b"\n")
    except SwarmhookError:
        return None
    if header != _header(body):
        return None
    snapshot: Snapshot = fastjson.loads(body)
    state = snapshot["driver_state"]
    # Asking again is of use only if the driver will answer while a start waits.
    if snapshot["built"] < newer_than and state in ("answers", "missing"):
        return None
    if state == "missing" and _age(snapshot["built"]) > _ASK_AGAIN_SECONDS:
        return None
    if any(stamp(path) != seen for path, seen in snapshot["stamps"].items()):
        return None
    return snapshot


def _rebuild(root: str) -> Snapshot:
    try:
        from swarmhook.base import processes

        snapshot: Snapshot = processes.call(_BUILDER, "rebuild", [root], _BUILD_SECONDS)
    except Exception as error:  # even a damaged module must stop only GPU tasks
        return _unknown(root, error)
    store(root, snapshot)
    return snapshot


def _unknown(root: str, error: Exception) -> Snapshot:
    fix = "run 'sudo swarmhook doctor' on this node"
    if childs_traceback := getattr(error, "traceback", ""):
        from swarmhook.base import tracebacks

        fix = tracebacks.keep(root, childs_traceback)
    snapshot = empty()
    snapshot["settings_error"] = [f"the process that gathers this node's settings and GPUs failed ({error})", fix]
    from . import broken_settings

    broken_settings.from_the_files(root, snapshot)
    return snapshot
