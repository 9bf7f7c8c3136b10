"""A node's own branch of every cgroup hierarchy, so that Docker, podman and Slurm never work in the machine's."""

import shlex
import subprocess
from pathlib import Path


class Cgroups:
    def __init__(self, name):
        self._folders = []
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, ours = line.split(":", 2)
            parent = Path("/sys/fs/cgroup", controller.removeprefix("name=") or "unified", ours.lstrip("/"))
            if not parent.exists():
                continue
            folder = parent / name
            folder.mkdir()
            self._folders.append(folder)
            if controller == "cpuset":  # a new one has no processor and no memory
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (folder / setting).write_text((parent / setting).read_text())

    def command(self, *words):
        """The same command, run inside these cgroups."""
        joins = (f"echo 0 >{shlex.quote(str(folder / 'cgroup.procs'))}" for folder in self._folders)
        return ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "sh", *words]

    def remove(self):
        for folder in self._folders:
            subprocess.run(["find", folder, "-depth", "-type", "d", "-delete"], stderr=subprocess.DEVNULL)
