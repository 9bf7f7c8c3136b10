"""The network file systems that are mounted on this machine, by which a job's folder is known on other nodes."""

import os
import re
from contextlib import suppress
from pathlib import Path

_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|ceph|lustre|beegfs|gpfs|wekafs|panfs|fuse\.(glusterfs|ceph(-fuse)?|sshfs|juicefs|mfs)"
)
_MOST_REPORTED = 200


def _mounts(root: str) -> list[tuple[str, str]]:
    """Each mount point with what is mounted there, which is nothing unless it is a network file system."""
    found = []
    with suppress(OSError):
        for line in Path(f"{root}/proc/self/mountinfo").read_text(errors="replace").splitlines():
            of_the_mount, _, of_the_file_system = line.partition(" - ")
            _, _, _, subfolder, point, *_ = of_the_mount.split(" ")
            file_system, source, *_ = of_the_file_system.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), point)
            is_shared = _NETWORK_TYPES.fullmatch(file_system)
            found.append((point, f"{source}{subfolder.rstrip('/')} on {point}" if is_shared else ""))
    return found


def network_mounts(root: str) -> list[str]:
    """As in "nas:/export on /data"."""
    return sorted({name for _, name in _mounts(root) if name})[:_MOST_REPORTED]


def behind(root: str, path: str) -> set[str]:
    """What the folder lies on, and all that is mounted below it. An empty name stands for this machine's own disks."""
    by_point = dict(_mounts(root))  # a later mount hides an earlier one at the same point
    above = [point for point in by_point if os.path.commonpath([point, path]) == point]
    below = [point for point in by_point if os.path.commonpath([point, path]) == path]
    return {by_point.get(point, "") for point in (max(above, key=len, default=""), *below)}
