"""A node whose clock the test moves, with real lease files and a stand-in for Docker's records of containers."""

import itertools
import json
import re
import shutil
import socketserver
import threading
from contextlib import contextmanager
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from unittest import mock

from click.testing import CliRunner

from swarmhook.cli.main import main
from swarmhook.monitor.usage import book_file, ledger, totals
from swarmhook.monitor.usage.clock import Clock, Instant
from swarmhook.monitor.usage.entries import Owner, Span
from swarmhook.monitor.usage.keeper import Keeper
from swarmhook.monitor.usage.lease_watch import LeaseWatch
from swarmhook.monitor.usage.periods import END_OF_TIME
from swarmhook.runtime import paths
from swarmhook.runtime.leases import LeaseBook

from ...support.tables import device

MARCH = ledger.start_of("2026-03")
NOON = MARCH + 14.5 * 86400
DEVICES = {
    "GPU-a": device("GPU-a", kinds=["gpu_t4"]),
    "GPU-b": device("GPU-b", kinds=["gpu_t4"]),
    "GPU-c": device("GPU-c", kinds=["gpu_l4"], slots=4),
}


def span(began, seconds=3600, service="web", cards=1, percent=None, stack="", kind="gpu_t4", run=1, **labels):
    measured = 0 if percent is None else seconds
    return Span(float(began), run, seconds, cards, measured, percent or 0, kind, Owner(service, stack, labels))


def _stamp(moment):
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = re.sub(r"^/v[\d.]+", "", self.path).partition("?")[0]
        node = self.server.node
        node.calls.append(path)
        if not node.docker_is_up:
            return
        if path == "/version":
            documents = [{"ApiVersion": "1.45"}]
        elif path == "/info":
            documents = [{"Swarm": {"LocalNodeState": "active", "ControlAvailable": True}}]
        elif path == "/events":
            documents = node.events[-256:]
        else:
            documents = [node.containers.get(path.removeprefix("/containers/").removesuffix("/json"))]
        self.send_response(404 if documents == [None] else 200)
        self.end_headers()
        self.wfile.write(
            "".join(json.dumps(document or {"message": "no such container"}) + "\n" for document in documents).encode()
        )

    def log_message(self, *_):
        pass


@contextmanager
def docker_of(node, socket):
    with socketserver.UnixStreamServer(str(socket), _Handler) as server:
        server.node = node
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class Bed:
    def __init__(self, folder):
        self.folder, self.root = folder, str(folder / "root")
        self.wall, self.uptime, self.boot = NOON, 10 * 86400.0, "first"
        self.containers, self.events, self.calls, self.docker_is_up = {}, [], [], True
        self.utilisations = {}
        self._bundles, self._numbers = {}, itertools.count(1)
        self._keeper = self._watch = self._lock = None

    def now(self):
        return Instant(self.wall, self.uptime, self.boot)

    # Containers

    def start(self, name, *units, labels=None, memory_mib=0):
        """As on a node, the start sweeps the leases that have ended."""
        bundle = self._bundles[name] = self.folder / f"bundle{next(self._numbers)}"
        bundle.mkdir()
        book = LeaseBook(self.root)
        book.live(sweep=True)
        with mock.patch("swarmhook.runtime.leases.time", SimpleNamespace(time=lambda: self.wall)):
            book.take(str(bundle), f"id-of-{name}", list(units or ["GPU-a"]), memory_mib=memory_mib)
        state = {"StartedAt": _stamp(self.wall), "FinishedAt": "0001-01-01T00:00:00Z", "ExitCode": 0}
        self.containers[f"id-of-{name}"] = {"Name": f"/{name}", "Config": {"Labels": labels}, "State": state}
        self._event("start", name)

    def finish(self, name, remove=False, code=0):
        shutil.rmtree(self._bundles.pop(name), ignore_errors=True)
        self.containers[f"id-of-{name}"]["State"] |= {"FinishedAt": _stamp(self.wall), "ExitCode": code}
        self._event("die", name, exitCode=str(code))
        if remove:
            del self.containers[f"id-of-{name}"]

    def _event(self, action, name, **more):
        labels = self.containers[f"id-of-{name}"]["Config"]["Labels"] or {}
        actor = {"ID": f"id-of-{name}", "Attributes": {**labels, "name": name, "image": "cuda", **more}}
        self.events.append({"Action": action, "Actor": actor, "timeNano": int(self.wall * 1e9)})

    # The monitor

    def turn_on(self):
        self._lock = book_file.lock(self.root, 0)
        self._lock.__enter__()
        self._keeper = Keeper(self.root, self.now())
        self._watch = LeaseWatch(self.root, self._keeper.live_leases(self.now()))
        self.turn()

    def kill(self):
        if self._keeper:
            self._lock.__exit__()
        self._keeper = None

    def look(self):
        self._keeper.take_look(self._watch.look(self.now()))

    def turn(self):
        self.look()
        self._keeper.take_devices(DEVICES)
        self._keeper.take_sample(self.utilisations, self.now())
        self._keeper.ask_docker(self.now())
        self._keeper.write(self.now())

    def wait(self, seconds, step=10):
        while seconds > 0:
            passed = min(step, seconds)
            self.wall, self.uptime, seconds = self.wall + passed, self.uptime + passed, seconds - passed
            if self._keeper:
                self.turn()

    def lose_power(self, seconds):
        self.kill()
        shutil.rmtree(self.root + paths.RUN)
        for bundle in self._bundles.values():
            shutil.rmtree(bundle)
        self.events.clear()
        self.wall, self.uptime, self.boot = self.wall + seconds, 30.0, self.boot + "+"

    # Reports

    def totals(self, by="service", since=0, until=END_OF_TIME):
        with mock.patch.object(Clock, "now", lambda _clock: self.now()):
            return totals.add_up(self.root, totals.Query(since, until, by))

    def seconds(self, by="service", **period):
        return {name: round(amount.reserved, 2) for name, amount in self.totals(by, **period).sums.items()}

    def caveats(self, since=NOON, **period):
        return {caveat.cause: caveat for caveat in self.totals(since=since, **period).caveats}

    def cli(self, *arguments):
        with mock.patch.object(Clock, "now", lambda _clock: self.now()), mock.patch("time.time", lambda: self.wall):
            return CliRunner().invoke(main, ["usage", "--root", self.root, *arguments], catch_exceptions=False)
