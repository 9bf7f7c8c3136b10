"""The recorder's threads, on the real clock."""

import shutil
import threading
import time

import pytest

from swarmhook.monitor.steps import Steps
from swarmhook.monitor.usage import accounts, book_file, idle, ledger, recorder, totals
from swarmhook.monitor.usage.periods import END_OF_TIME
from swarmhook.monitor.usage.recorder import Recorder
from swarmhook.nvidia.readings import Reading, Readings
from swarmhook.runtime.leases import LeaseBook, new_lease

from ...lab.sandbox import wait_for
from .support import DEVICES

BUSY = Readings([Reading("0", "GPU-a", utilisation=70)])


@pytest.fixture
def live(bed, monkeypatch):
    bed.kill()
    shutil.rmtree(bed.root)
    bed.wall = time.time() - 5
    monkeypatch.setattr(recorder, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(recorder, "_TURN_SECONDS", 0.02)
    return bed


def new_recorder(bed, leases=None):
    bed.warnings = []
    made = Recorder(bed.root, Steps(bed.root, bed.warnings.append))
    made.observe(DEVICES, leases or LeaseBook(bed.root).live(), {}, BUSY)
    return made


def sums(bed):
    return totals.add_up(bed.root, totals.Query(0, END_OF_TIME, "service")).sums


def test_one_pass_counts_and_samples(live):
    live.start("job")
    new_recorder(live).close()
    assert sums(live)["job"].reserved >= 5
    assert sums(live)["job"].utilisation == pytest.approx(70)
    assert idle.by_container(live.root, LeaseBook(live.root).live()) == {"id-of-job": idle.Idle(0, at_least=False)}
    assert live.warnings == []


def test_one_pass_leaves_the_books_to_a_monitor_that_keeps_them(live):
    live.start("job")
    with book_file.lock(live.root, 0):
        new_recorder(live).close()
    assert (book_file.load(live.root), live.warnings) == (None, [])


def test_a_lease_with_no_file_counts_too(live):
    new_recorder(live, [new_lease(str(live.folder), "older", ["GPU-a"], 0)]).close()
    assert list(sums(live)) == ["older"]


def test_no_job_slips_by_while_docker_hangs(live, monkeypatch):
    asked, thawed, real_ask = threading.Event(), threading.Event(), accounts.ask

    def ask(*arguments):
        asked.set()
        thawed.wait()
        return real_ask(*arguments)

    monkeypatch.setattr(accounts, "ask", ask)
    live.start("first")
    running = new_recorder(live)
    running.start()
    asked.wait()
    live.start("short", "GPU-b")
    wait_for(lambda: running._looks.qsize(), "a look")
    looks = running._looks.qsize()
    live.wall += 2
    live.finish("short", remove=True)
    LeaseBook(live.root).live(sweep=True)
    wait_for(lambda: running._looks.qsize() > looks, "another look")
    thawed.set()
    wait_for(lambda: ledger.files_by_month(live.root) and "short" in sums(live), "the short job")
    running.close()
    assert live.warnings == []
    assert not book_file.is_being_kept(live.root)
