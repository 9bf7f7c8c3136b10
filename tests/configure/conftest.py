import os
import subprocess
from functools import partial

import pytest

from swarmhook.base import paths
from swarmhook.configure import install, procedure, restart
from swarmhook.configure.options import Flags
from swarmhook.engine import systemd
from swarmhook.engine.dockerd import PID_FILE
from swarmhook.nvidia import smi

from ..support import api, gpus


class Docker:
    """In the place of systemctl and a running daemon, which reads daemon.json when it is told to."""

    def __init__(self, machine, server):
        self.machine, self.server = machine, server
        self.unit = "LoadState=loaded\nNeedDaemonReload=no\n"
        self.accepts = lambda _daemon_json: True
        self.calls = []  # of reload and restart, and warnings, in order
        self.start()

    def start(self):
        self.stop()
        self.machine.write(PID_FILE, str(os.getpid()))
        self.server.replies["/info"] = api.info_after_reading(self.machine.daemon)

    def stop(self):
        self.machine.path(PID_FILE).unlink(missing_ok=True)

    def reload(self):
        resources = self.server.replies["/info"]["GenericResources"]
        self.server.replies["/info"] = api.info_after_reading(self.machine.daemon, GenericResources=resources)

    def systemctl(self, verb, *_arguments, seconds):
        if verb in ("reload", "restart"):
            self.calls.append(verb)
        if verb == "reload":
            self.reload()
        if verb == "restart":
            self.stop()
            if not self.accepts(self.machine.daemon):
                return subprocess.CompletedProcess([], 1, "", "Job for docker.service failed.\nSee the journal.")
            self.start()
        return subprocess.CompletedProcess([], 0, self.unit, "")

    def run(self, planner):
        """As with --restart, which the command line refuses under a root."""
        return procedure.run(str(self.machine.root), planner, self, write=True, may_restart=True)

    def configure(self, **flags):
        inventory = smi.parse(gpus.smi_csv(self.machine.cards), "gpus")
        return self.run(partial(install.plan, inventory=inventory, flags=Flags(**flags), restart=True))

    def planned(self, plan):
        self.calls.clear()

    def warn(self, note):
        self.calls.append(note)

    def wait(self, for_what):
        pass


@pytest.fixture
def docker(machine, monkeypatch):
    monkeypatch.setenv("PATH", machine.env["PATH"])
    monkeypatch.setattr(restart, "START_SECONDS", 0.1)
    monkeypatch.setattr(restart, "RELOAD_SECONDS", 0.1)
    machine.write(paths.DAEMON_JSON, "{}")
    with api.serve(machine.folder / "docker.sock") as server:
        daemon = Docker(machine, server)
        monkeypatch.setattr(systemd, "systemctl", daemon.systemctl)
        yield daemon
