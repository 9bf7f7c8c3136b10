import json
import subprocess
import time

import pytest

from swarmhook.base import events, paths
from swarmhook.node import reports, withdrawals
from swarmhook.nvidia import kernel_log
from tests.support import api
from tests.support.machine import SCRIPTS


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Watched:
    """A configured machine with a Docker that answers, a kernel log, and ways to see what the monitor made of them."""

    def __init__(self, machine, docker):
        self.machine = machine
        self.docker = docker
        self.root = str(machine.root)
        self.uuids = [card.uuid for card in machine.cards]
        machine.write(kernel_log.DEVICE, "")
        self.boot("first")

    def boot(self, name):
        self.machine.write(paths.BOOT_ID, name)

    def log_xid(self, index, number, text="pid=7, name=train, some text"):
        with self.machine.path(kernel_log.DEVICE).open("a") as log:
            log.write(f"NVRM: Xid (PCI:0000:{index + 1:02x}:00): {number}, {text}\n")

    def once(self, *arguments, status=0):
        result = self.machine.cli("monitor", "--once", *arguments)
        assert result.exit_code == status, result.output
        return result.output

    def run(self, *arguments, status=0):
        result = self.machine.cli(*arguments)
        assert result.exit_code == status, result.output
        return " ".join(result.output.split())

    def start(self, name, variable, task=""):
        """Create a container through the real runtime, and have Docker list it."""
        outcome = self.machine.create(variable)
        assert outcome.status == 0, outcome.stderr
        labels = {}
        if task:
            labels = {"com.docker.swarm.task.id": task, "com.docker.swarm.service.name": name.partition(".")[0]}
            name = f"{name}.{task}"
        self.list_container(outcome.bundle.name, name, labels)
        return outcome

    def list_container(self, identity, name, labels):
        entry = {"Id": identity, "Names": [f"/{name}"], "Labels": labels, "State": "running", "Created": 1}
        self.docker.replies["/containers/json"].append(entry)
        details = {
            "Id": identity,
            "Config": {"Env": [], "Labels": labels},
            "HostConfig": {},
            "State": {"ExitCode": 143},
        }
        self.docker.replies[f"/containers/{identity}/json"] = details

    @property
    def report(self):
        return reports.parse(self.machine.path(f"{reports.FOLDER}/{reports.FILE_NAME}").read_bytes())

    @property
    def states(self):
        return [card.state for card in self.report.cards]

    @property
    def failures(self):
        return withdrawals.failures(self.root)

    @property
    def cordons(self):
        return withdrawals.cordons(self.root)

    @property
    def events(self):
        return [entry["event"] for entry in events.recent(self.root, 100)]

    def wait_for_passes(self, number):
        for _ in range(number):
            until(lambda written=self.report.written: self.report.written > written)

    def stored(self, path):
        return json.loads(self.machine.read(path))


@pytest.fixture
def watched(node):
    info = api.info_after_reading(node.daemon, manager=False)
    with api.serve(node.folder / "docker.sock", info=info, events=b"") as docker:
        yield Watched(node, docker)


@pytest.fixture
def start_monitor(watched):
    """Starts the real process, and returns once it has reported and doctor has had its say."""
    processes = []

    def start(*options, interval=30):
        command = [SCRIPTS / "swarmhook", "monitor", "--interval", str(interval), *options]
        with (watched.machine.folder / "monitor.log").open("w") as log:
            processes.append(subprocess.Popen(command, env=watched.machine.env, stderr=log))
        until(lambda: reports.last_written(watched.root) and watched.report.findings)
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        assert process.wait() == 0
