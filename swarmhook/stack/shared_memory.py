"""A stack ignores shm_size and ipc, which leaves a task 64 MB of /dev/shm. A tmpfs volume does work there."""

import json
from collections.abc import Iterator

from swarmhook.base.words import quoted
from swarmhook.formats import sizes

from . import interpolation
from .model import Finding, Service

VERSION_WITH_TMPFS_SIZE = (3, 6)

_PATH = "/dev/shm"
_EXAMPLE_BYTES = 4 * 1024**3


def wanted_bytes(service: Service) -> int | None:
    """Its shm_size, unless that is unknown or a volume already takes the place."""
    return None if has_volume(service) else sizes.bytes_in(service.setting("shm_size"))


def has_volume(service: Service) -> bool:
    for item in service.definition.get("volumes").items:
        volume = item.resolved
        short_form = interpolation.with_defaults(volume.text).split(":")
        targets = [volume.get("target").text, *short_form[1:2]]
        if _PATH in (target.rstrip("/") for target in targets):
            return True
    return False


def volume(size: int) -> dict[str, object]:
    return {"type": "tmpfs", "target": _PATH, "tmpfs": {"size": size}}


def findings(service: Service) -> Iterator[Finding]:
    if has_volume(service):
        return
    size = wanted_bytes(service)
    example = json.dumps(volume(size or _EXAMPLE_BYTES)).replace('"', "")
    by_hand = f"add '- {example}' to its volumes, with the size in bytes"
    effect = "so the task gets 64 MB of /dev/shm, which is too little for NCCL and most data loaders"

    if entry := service.definition.find("shm_size"):
        message = f"a stack ignores shm_size: {quoted(entry.value.text)}, {effect}"
        fix = f"run 'swarmhook stack convert', or {by_hand}" if size else by_hand
        yield service.warning(entry.key.line, message, fix)
    elif service.setting("ipc") == "host":
        line = service.definition.get("ipc").line
        yield service.warning(line, f"a stack ignores ipc: host, {effect}", f"choose a size, and {by_hand}")
    else:
        tmpfs = service.definition.get("tmpfs")
        mounts = [element.resolved.text for element in (tmpfs, *tmpfs.items)]
        if any(mount.partition(":")[0] == _PATH for mount in mounts):
            yield service.warning(tmpfs.line, f"a stack ignores the key tmpfs, {effect}", by_hand)
