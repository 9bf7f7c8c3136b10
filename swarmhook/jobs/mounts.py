"""A job's mounts, from -v and --mount. A relative path means the folder on this machine."""

import csv
import os
import re
from dataclasses import dataclass

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.formats import sizes

_VOLUME_NAME = re.compile(r"[A-Za-z0-9][\w.-]+", re.ASCII)
# The last three mean something only to Docker Desktop.
_MODES = ("", "ro", "rw", "cached", "delegated", "consistent")
_KEYS = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}


@dataclass(frozen=True)
class Mount:
    type: str  # "bind", "volume" or "tmpfs"
    source: str
    target: str
    is_read_only: bool = False
    is_here: bool = False  # its source was relative
    size: int = 0  # of a tmpfs; with none, it may grow to half the node's memory


def of_volume_flag(text: str) -> Mount:
    if text.startswith("/") and ":" not in text:
        return Mount("volume", "", text)
    source, target, mode, *rest = (*text.split(":"), "", "")
    if not target.startswith("/") or mode not in _MODES or any(rest) or not _is_a_source(source):
        fix = "write SOURCE:/TARGET or SOURCE:/TARGET:ro, where SOURCE is a volume, a full path, or . or ./FOLDER"
        raise SwarmhookError(f"-v {quoted(text)} is not a mount", fix)
    if _VOLUME_NAME.fullmatch(source):
        return Mount("volume", source, target, mode == "ro")
    return _bind(source, target, mode == "ro")


def _is_a_source(source: str) -> bool:
    return source.startswith(("/", ".")) or bool(_VOLUME_NAME.fullmatch(source))


def _bind(source: str, target: str, is_read_only: bool) -> Mount:
    is_here = not source.startswith("/")
    return Mount("bind", os.path.realpath(source) if is_here else source, target, is_read_only, is_here)


def of_mount_flag(text: str) -> Mount:
    fields = {}
    for entry in next(csv.reader([text.replace("\n", " ")]), []):
        key, has_value, value = entry.strip().partition("=")
        fields[_KEYS.get(key.lower(), key.lower())] = value if has_value else "true"
    mount_type, source, target = (
        fields.pop("type", "volume").lower(),
        fields.pop("source", ""),
        fields.pop("target", ""),
    )
    is_read_only = fields.pop("readonly", "false").lower() in ("true", "1")
    size = sizes.parse(fields.pop("tmpfs-size")) if "tmpfs-size" in fields else 0
    fields.pop("consistency", None)
    if fields:
        raise SwarmhookError(f"a job's --mount cannot have {quoted(min(fields))}", "leave that out")
    if (
        mount_type not in ("bind", "volume", "tmpfs")
        or not target.startswith("/")
        or (mount_type == "bind" and not source)
    ):
        fix = "write type=bind,source=PATH,target=/PATH, or the type volume or tmpfs"
        raise SwarmhookError(f"--mount {quoted(text)} is not a mount", fix)
    if mount_type != "bind":
        return Mount(mount_type, source, target, is_read_only, size=size)
    mount = _bind(source, target, is_read_only)
    if mount.is_here and not os.path.exists(mount.source):
        raise SwarmhookError(f"--mount names {quoted(mount.source)}, which does not exist", "create it first")
    return mount
