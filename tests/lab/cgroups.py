"""A node's own branch of the machine's cgroups, so that systemd, Docker and Slurm never work in the machine's."""

import shlex
import subprocess
from pathlib import Path

from . import device_filter
from .driver import MAJORS

UNIFIED = ""  # the name of the cgroup v2 hierarchy in /proc/self/cgroup
# For one node. Its disk is in memory, and counts towards that.
MOST_MEMORY = 3 * 2**30
MOST_THREADS = 4096
# Each controller's file under cgroup v1 and v2, and its value.
_LIMITS = {
    "memory": ("memory.limit_in_bytes", "memory.max", MOST_MEMORY),
    "pids": ("pids.max", "pids.max", MOST_THREADS),
}


def hierarchies():
    """This process's folder in each hierarchy that is mounted."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, name, ours = line.split(":", 2)
        for _, top, filesystem, options, *_ in mounts:
            if name == UNIFIED:
                matches = filesystem == "cgroup2"
            else:
                matches = filesystem == "cgroup" and set(name.split(",")) <= set(options.split(","))
            if matches and Path(top + ours).exists():
                found[name] = Path(top + ours)
    return found


def _nearest_with_limits(folder):
    """Under cgroup v2, a folder that has processes of its own can set no limit on its children."""
    for candidate in (folder, *folder.parents):
        offered = candidate / "cgroup.subtree_control"
        if offered.exists() and set(_LIMITS) <= set(offered.read_text().split()):
            return candidate
    raise AssertionError(f"no cgroup above {folder} can limit a lab node's memory and processes")


class Cgroups:
    def __init__(self, name, version, real_devices):
        wanted = {key: parent for key, parent in hierarchies().items() if version == 1 or key in (UNIFIED, *_LIMITS)}
        if not wanted.keys() >= _LIMITS.keys():
            wanted[UNIFIED] = _nearest_with_limits(wanted[UNIFIED])
        self._folders = {key: parent / name for key, parent in wanted.items()}
        for key, folder in self._folders.items():
            folder.mkdir()
            if key == "cpuset":  # a new one has no processor and no memory
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (folder / setting).write_text((folder.parent / setting).read_text())
        self.limit_files = {
            controller: self._folders[controller] / v1 if controller in wanted else self._folders[UNIFIED] / v2
            for controller, (v1, v2, _) in _LIMITS.items()
        }
        for controller, file in self.limit_files.items():
            file.write_text(str(_LIMITS[controller][-1]))
        # This holds for everything below, privileged containers too: no disk, memory or console of the machine.
        simulated = [(major, device_filter.ANY) for major in MAJORS]
        device_filter.allow_only(self._folders[UNIFIED], [*device_filter.HARMLESS, *simulated, *real_devices])

    def at_the_top(self, *words):
        """The same command, run in these cgroups."""
        return _inside(self._folders.values(), words)

    def beside_systemd(self, *words):
        """Once systemd runs, the top of its hierarchies may hold no process."""
        managed = (UNIFIED, "name=systemd")
        return _inside([path / "init.scope" if key in managed else path for key, path in self._folders.items()], words)

    def remove(self):
        for folder in self._folders.values():
            subprocess.run(["find", folder, "-depth", "-type", "d", "-delete"], stderr=subprocess.DEVNULL)


def _inside(folders, words):
    joins = (f"echo 0 >{shlex.quote(str(folder / 'cgroup.procs'))}" for folder in folders)
    return ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "sh", *map(str, words)]
