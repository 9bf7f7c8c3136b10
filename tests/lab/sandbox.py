"""The computer under a lab node: namespaces, a disk in memory, and real systemd as PID 1."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pexpect

from ..support import gpus
from . import supplies
from .cgroups import Cgroups

# With these a node could reboot the machine, load modules into it, set its clock, or reach its hardware and its log.
DROPPED_CAPABILITIES = (
    "audit_control",
    "audit_read",
    "block_suspend",
    "dac_read_search",
    "mac_admin",
    "mac_override",
    "sys_boot",
    "sys_module",
    "sys_pacct",
    "sys_rawio",
    "sys_time",
    "sys_tty_config",
    "syslog",
    "wake_alarm",
)
_WITHOUT = ",".join(f"-{name}" for name in DROPPED_CAPABILITIES)
# The keeper holds the network and the disk over a reboot. It is PID 1 above the node's own, and ends when its
# stdin closes, so a node never outlives the tests, however they end.
_KEEPER = 'mount -t tmpfs -o mode=755,size=1536m disk "$0"; ip link set lo up; echo ready; exec cat'
# A test may have frozen a daemon, and the first process of a container ignores SIGTERM.
_STOP = """
kill -CONT -1
systemctl kill --signal KILL 'docker-*.scope' 'swarmhook-monitor.*'
systemctl stop docker.socket docker.service
"""
_STOP_SECONDS = 15
_POWER_OFF = signal.SIGRTMIN + 4

_ENV = {"PATH": supplies.PATH, "LANG": "C.UTF-8", "HOME": "/root"}


def wait_for(probe, what, seconds=120):
    """The first answer of `probe` that is true. It asks less and less often, to leave the processors to the nodes."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.5)
    return found


def _child_of(pid):
    return int(subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout or 0)


class Sandbox:
    def __init__(self, name, folder, cgroup_version, engine):
        self.name, self.folder, self.cgroup_version = name, folder, cgroup_version
        self._engine = engine
        self.real_devices = []  # those of the machine that it may open from its next boot, by their numbers
        self.pid = None  # of its systemd, as the machine sees it
        (folder / "disk").mkdir(parents=True)
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", "--pid", "--fork", "sh", "-ec", _KEEPER, folder / "disk"],
            env={"PATH": supplies.PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline(), "this machine does not let the lab make namespaces"
        self._keeper_pid = _child_of(self._keeper.pid)
        self._cgroups = self._holder = None

    def power_on(self):
        """Returns as soon as commands can be run. Units may still be starting."""
        programs, units = supplies.docker(self._engine)
        settings = {
            "PATH": supplies.PATH,
            "NAME": self.name,
            "DISK": self.folder / "disk",
            "DOCKER": programs,
            "UNITS": units,
            "NVML": gpus.nvml_folder(),
            "CGROUP_VERSION": str(self.cgroup_version),
            "WITHOUT": _WITHOUT,
        }
        enter = ["nsenter", "--target", self._keeper_pid, "--net", "--mount", "--pid"]
        leave = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork"]
        boot = ["bash", Path(__file__).with_name("boot.sh"), *sorted(supplies.VISIBLE)]
        self._cgroups = Cgroups(f"{self.folder.parent.name}-{self.name}", self.cgroup_version, self.real_devices)
        log = self.folder / "boot.log"
        with log.open("w") as output:
            command = self._cgroups.at_the_top(*enter, *leave, *boot)
            self._holder = subprocess.Popen(
                command, env=settings, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

        def systemd_listens():
            assert self._holder.poll() is None, f"{self.name} did not boot: {log.read_text()}"
            if not self.pid and (unshare := _child_of(self._holder.pid)):
                self.pid = _child_of(unshare)
            process = Path(f"/proc/{self.pid}")
            # Until then its root is the machine's, which may have a systemd of its own.
            has_started = self.pid and (process / "comm").read_text() == "systemd\n"
            return has_started and (process / "root/run/systemd/private").exists()

        wait_for(systemd_listens, f"{self.name} to boot")

    def limit_on(self, controller):
        return int(self._cgroups.limit_files[controller].read_text())

    def power_off(self):
        if self.pid and self._holder.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self._holder.wait()
        if self._cgroups:
            self._cgroups.remove()
        self.pid = self._cgroups = None

    def halt(self):
        """For good, and in order: Docker and systemd take down what they made before the namespaces go."""
        if self.pid and self._holder.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                self.attempt(_STOP, seconds=_STOP_SECONDS)
                os.kill(self.pid, _POWER_OFF)
                self._holder.wait(_STOP_SECONDS)
        self.power_off()
        self._keeper.communicate()

    def _command(self, script):
        """It runs a bash script on the node, as confined as the node itself."""
        enter = ["nsenter", "--target", self.pid, "--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        return self._cgroups.beside_systemd(*enter, "setpriv", "--bounding-set", _WITHOUT, "bash", "-c", script)

    def attempt(self, script, stdin="", seconds=300):
        command = self._command(script)
        return subprocess.run(command, input=stdin, env=_ENV, capture_output=True, text=True, timeout=seconds)

    def terminal(self, script):
        program, *arguments = map(str, self._command(script))
        return pexpect.spawn(program, arguments, env={**_ENV, "TERM": "dumb"}, encoding="utf-8", timeout=120)

    def run(self, script, stdin=""):
        done = self.attempt(script, stdin)
        assert done.returncode == 0, f"{self.name}: {script}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        return done.stdout.strip()

    def write(self, path, content):
        self.run(f"mkdir -p {os.path.dirname(path)} && cat >{path}", content)

    def read(self, path):
        return self.run(f"cat {path}")
