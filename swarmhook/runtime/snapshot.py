"""The cache of all that is slow to learn. A child process rebuilds it when one of its sources changes."""

from __future__ import annotations

import binascii
import os
import time

from .. import __version__
from . import fastjson, files, limits, paths
from .errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import RuntimeSettings, Snapshot

FORMAT = 1
_BUILDER = "swarmhook.node.snapshot"
_BUILD_SECONDS = 20
_RETRY_NVML_SECONDS = 60

# Sources with no useful times, which are stamped by what they hold.
DRIVER_VERSION = "/proc/driver/nvidia/version"
DEVICE_FOLDERS = ("/dev", "/dev/nvidia-caps")


def stamp(path: str) -> object:
    """Something that changes whenever this source does."""
    if path in DEVICE_FOLDERS:
        return [name for name in files.names_in(path) if name.startswith("nvidia")]
    try:
        if path == DRIVER_VERSION:
            with open(path, "rb") as file:
                return file.readline().decode(errors="replace")
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def default_settings() -> RuntimeSettings:
    return {
        "gpu_variables": [],
        "nvidia_variables": [],
        "unreserved": "allow",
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
        "complete": False,
        "settings": default_settings(),
        "settings_error": [],
        "gpus": {},
        "driver": "",
        "cuda": "",
        "pools": {},
        "other_resources": [],
        "cdi": {"devices": {}, "common": {}, "problems": {}, "broken": []},
    }


def load(root: str, newer_than: float = 0) -> Snapshot:
    """Never fails. If nothing can be learnt, the result carries a settings error, which stops GPU tasks alone."""
    snapshot = _current(root, newer_than)
    if snapshot:
        return snapshot
    try:
        # Those who wait here use the first one's work.
        with files.Lock(root + paths.SNAPSHOT + ".lock", _BUILD_SECONDS + 1):
            return _current(root, newer_than) or _rebuild(root)
    except SwarmhookError:
        return _rebuild(root)


def _header(body: bytes) -> bytes:
    return f"swarmhook snapshot {FORMAT} {__version__} {binascii.crc32(body)}".encode()


def _current(root: str, newer_than: float) -> Snapshot | None:
    try:
        header, _, body = files.read(root + paths.SNAPSHOT, limits.SPEC).partition(b"\n")
    except SwarmhookError:
        return None
    if header != _header(body):
        return None
    snapshot: Snapshot = fastjson.loads(body)
    if snapshot["built"] < newer_than:
        return None
    if not snapshot["complete"] and abs(time.time() - snapshot["built"]) > _RETRY_NVML_SECONDS:
        return None
    return snapshot if all(stamp(path) == seen for path, seen in snapshot["stamps"].items()) else None


def _rebuild(root: str) -> Snapshot:
    from . import child

    try:
        snapshot: Snapshot = child.call(_BUILDER, "build", [root], _BUILD_SECONDS)
        body = fastjson.dumps(snapshot)
    except (SwarmhookError, OSError, ValueError) as error:
        snapshot = empty()
        snapshot["settings_error"] = [f"this node's settings could not be read ({error})", "run 'swarmhook doctor'"]
        return snapshot
    try:
        files.replace(root + paths.SNAPSHOT, _header(body) + b"\n" + body)
    except SwarmhookError:
        pass  # only the next start's speed depends on it
    return snapshot
