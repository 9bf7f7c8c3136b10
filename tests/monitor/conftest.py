import json
from contextlib import closing

import pytest

from swarmhook.monitor import loop
from swarmhook.monitor.publisher import Publisher
from swarmhook.node import withdrawals
from swarmhook.nvidia import kernel_log
from swarmhook.runtime import events, paths
from swarmhook.swarm import reports
from tests.support import api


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
        self.machine.write(kernel_log.BOOT_ID, name)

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
        return withdrawals.load(self.root, paths.FAILURES)

    @property
    def cordons(self):
        return withdrawals.load(self.root, paths.CORDONS)

    @property
    def events(self):
        return [entry["event"] for entry in events.recent(self.root, 100)]

    def stored(self, path):
        return json.loads(self.machine.read(path))


@pytest.fixture
def watched(node):
    info = api.info_after_reading(node.daemon, manager=False)
    with api.serve(node.folder / "docker.sock", info=info, events=b"") as docker:
        yield Watched(node, docker)


@pytest.fixture
def running(watched, monkeypatch):
    """A monitor whose passes and glances the test makes. What it says is in `.words`."""
    for name, value in watched.machine.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(loop.report, "doctors_findings", lambda *_: [])
    monkeypatch.setattr(loop, "_DRIVER_PATIENCE", 60)
    words = []
    voice = loop.Voice(words.append, lambda problem: words.append(str(problem)))
    with closing(
        loop.Monitor(watched.root, watched.root + kernel_log.DEVICE, Publisher(watched.root), voice)
    ) as monitor:
        monitor.words = words
        yield monitor
