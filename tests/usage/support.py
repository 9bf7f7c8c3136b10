"""A node whose clock the test moves, with the real recorder, real lease files and Docker's records of containers."""

import itertools
import json
import shutil
from datetime import datetime, timezone
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from swarmhook.base import files, paths
from swarmhook.cli.main import main
from swarmhook.formats.times import END_OF_TIME, Instant
from swarmhook.node.cards import Card
from swarmhook.runtime.leases import LeaseBook
from swarmhook.usage import ledger, tally, totals
from swarmhook.usage.ledger import Owner, Span
from swarmhook.usage.recorder import Recorder

from ..support.machine import CONTAINERS

MARCH = ledger.start_of("2026-03")
NOON = MARCH + 14.5 * 86400


def card(uuid, **fields):
    return Card(uuid, "ready", **{"model": "Tesla T4", "memory_mib": 15360, "slots": 1, **fields})


CARDS = {
    "GPU-a": card("GPU-a", kinds=["gpu_t4"]),
    "GPU-b": card("GPU-b", kinds=["gpu_t4"]),
    "GPU-c": card("GPU-c", kinds=["gpu_l4"], slots=4),
}


def span(began, seconds=3600, service="web", cards=1, percent=None, stack="", kind="gpu_t4", run=1, **labels):
    measured = 0 if percent is None else seconds
    return Span(float(began), run, seconds, cards, measured, percent or 0, kind, Owner(service, stack, labels))


def _stamp(moment):
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


class Bed:
    def __init__(self, folder):
        self.folder, self.root = folder, str(folder / "root")
        self.wall, self.uptime, self.boot = NOON, 10 * 86400.0, "first"
        self.cards, self.utilisations = CARDS, {}
        self._bundles, self._numbers = {}, itertools.count(1)
        self._recorder = self._lock = None

    def clocks(self):
        """Puts this node's clocks in place of the machine's."""
        return mock.patch.multiple(
            "swarmhook.formats.times",
            now=lambda _boot="": Instant(self.wall, self.uptime, self.boot),
            boot_id=lambda _root: self.boot,
        )

    @property
    def open_runs(self):
        return tally.STORED.load(self.root).runs

    # Containers

    def record_of(self, name):
        return Path(f"{self.root}{CONTAINERS}/id-of-{name}/config.v2.json")

    def start(self, name, *units, labels=None, memory_mib=0, stamped=0):
        """As on a node, the start sweeps the leases that have ended. Docker dates it `stamped` seconds from now."""
        bundle = self._bundles[name] = self.folder / f"bundle{next(self._numbers)}"
        bundle.mkdir()
        book = LeaseBook(self.root)
        book.live(sweep=True)
        with mock.patch("time.time", lambda: self.wall):
            book.take(str(bundle), f"id-of-{name}", list(units or ["GPU-a"]), memory_mib=memory_mib)
        state = {"Running": True, "StartedAt": _stamp(self.wall + stamped), "FinishedAt": "0001-01-01T00:00:00Z"}
        self.record_of(name).parent.mkdir(parents=True, exist_ok=True)
        self.record_of(name).write_text(json.dumps({"Name": f"/{name}", "Config": {"Labels": labels}, "State": state}))

    def finish(self, name, remove=False, code=0, ago=0):
        shutil.rmtree(self._bundles.pop(name), ignore_errors=True)
        record = json.loads(self.record_of(name).read_text())
        record["State"] |= {"Running": False, "FinishedAt": _stamp(self.wall - ago), "ExitCode": code}
        self.record_of(name).write_text(json.dumps(record))
        if remove:
            self.record_of(name).unlink()

    # The monitor

    def turn_on(self):
        self._lock = files.Lock(self.root + paths.MONITOR_LOCK, 0)
        self._lock.__enter__()
        self._recorder = Recorder(self.root)
        self.turn()

    def kill(self):
        if self._recorder:
            self._lock.__exit__()
        self._recorder = None

    def turn(self):
        self._recorder.take_sample(self.utilisations)
        self._recorder.count(LeaseBook(self.root).live(), self.cards)

    def wait(self, seconds, step=10):
        while seconds > 0:
            passed = min(step, seconds)
            self.wall, self.uptime, seconds = self.wall + passed, self.uptime + passed, seconds - passed
            if self._recorder:
                self.turn()

    def lose_power(self, seconds):
        self.kill()
        shutil.rmtree(self.root + paths.RUN)
        for bundle in self._bundles.values():
            shutil.rmtree(bundle)
        self.wall, self.uptime, self.boot = self.wall + seconds, 30.0, self.boot + "+"

    # Reports

    def totals(self, by="service", since=0, until=END_OF_TIME):
        found = totals.add_up(self.root, totals.Query(since, until, (by,)))
        return totals.Totals({name: amount for (name,), amount in found.sums.items()}, found.caveats)

    def seconds(self, by="service", **period):
        return {name: round(amount.reserved, 2) for name, amount in self.totals(by, **period).sums.items()}

    def caveats(self, since=NOON, **period):
        return {caveat.cause: caveat for caveat in self.totals(since=since, **period).caveats}

    def cli(self, *arguments):
        with mock.patch("time.time", lambda: self.wall):
            return CliRunner().invoke(main, ["usage", "--root", self.root, *arguments], catch_exceptions=False)
