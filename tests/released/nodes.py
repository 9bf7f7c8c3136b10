import shlex
import sys
from pathlib import Path

from swarmhook.base import paths


def install_as_stored(machine, folder, fronts=(paths.RUNTIME_FRONT, paths.HOOK_FRONT)):
    """Make it a node that an earlier release configured, and on which `configure` has not run since."""
    machine.write(paths.CONFIG, (folder / "config.toml").read_text())
    machine.write(paths.DAEMON_JSON, (folder / "daemon.json").read_text())
    for path in fronts:
        install_front(machine, folder, path)
    return machine


def install_front(machine, folder, path):
    here = {
        "/usr/bin/python3": sys.executable,
        "/usr/bin/runc": str(machine.bin / "runc"),
        "/usr/lib/swarmhook/swarmhook/": paths.PACKAGE + "/",
    }
    script = (folder / Path(path).name).read_text()
    for theirs, ours in here.items():
        script = script.replace(f"={theirs}", f"={shlex.quote(ours)}")
    machine.write(path, script)
    machine.path(path).chmod(0o755)
