"""A process that /proc shows as dockerd, for a machine in a scratch folder."""

import subprocess
from contextlib import contextmanager

from swarmhook.engine.dockerd import PID_FILE


@contextmanager
def running_dockerd(machine, *flags, pid_file=PID_FILE):
    script = machine.folder / "wait.sh"
    script.write_text("echo; read line\n")
    command = ["dockerd", script, *flags]
    with subprocess.Popen(command, executable="/bin/sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        machine.write(pid_file, str(process.pid))
        yield process.pid
