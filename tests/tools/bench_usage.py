"""A month's report over a million finished tasks, and what keeping the ledger costs the monitor."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

from swarmhook.base import paths
from swarmhook.formats.times import DAY
from swarmhook.usage import ledger

from ..support.machine import REPOSITORY, SCRIPTS
from ..usage.support import MARCH, Bed, span
from .bench import row

TASKS = 1_000_000
SERVICES = 2000
TEAMS = 20
PASSES = 10_000
WARM_UP = 500
PASSES_TO_A_TASK = 10
PASS_SECONDS = 15


def fill_a_month(root):
    """The first tasks are written as the monitor writes them. The rest are copies at later times, which is quicker."""
    pause = 31 * DAY / TASKS
    first = [
        span(MARCH + n * pause, 2, f"service{n}", percent=n % 100, run=n, team=f"team{n % TEAMS}")
        for n in range(SERVICES)
    ]
    ledger.write(root, first)
    copy = """INSERT INTO spans SELECT began + ?, run, seconds, cards, measured, percent, kind, service, stack, labels
        FROM spans WHERE began <= ?"""
    with closing(ledger.connect(f"{root}{paths.USAGE}/2026-03.db")) as database, database:
        for number in range(1, TASKS // SERVICES):
            database.execute(copy, [number * SERVICES * pause, first[-1].began])


def usage_figures(folder):
    root = str(folder / "ledger")
    fill_a_month(root)
    megabytes = os.path.getsize(f"{root}{paths.USAGE}/2026-03.db") / 2**20
    print(f"GPU hours: {TASKS:,} finished tasks of {SERVICES:,} services in one month, in {megabytes:.0f} MB")
    for by in ("service", "kind", "label:team"):
        command = [SCRIPTS / "swarmhook", "usage", "--root", root, "--since", "2026-02-27", "--by", by, "--json"]
        command += ["--until", "2026-04-02"]
        start = time.perf_counter()
        report = json.loads(subprocess.check_output(command))
        seconds = time.perf_counter() - start
        assert round(report["total"]["gpu_hours"] * 3600) == 2 * TASKS
        yield row(f"seconds for a report by {by}", seconds, 2)

    script = f"from {__spec__.name} import *; keep_books({str(folder / 'books')!r})"
    answer = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY)
    each_pass, warm, final = map(float, answer.split())
    yield row("percent of a core to keep it, with 8 tasks", 100 * each_pass / PASS_SECONDS, 0.1)
    yield row(f"memory after {PASSES:,} passes, against {WARM_UP}", final / warm, 1.02, f"{final:.1f} / {warm:.1f} MB")


def keep_books(folder):
    """Tasks come and go, each with a name of its own."""
    os.mkdir(folder)
    bed = Bed(Path(folder))
    with bed.clocks(), mock.patch("os.fsync", lambda _descriptor: None):
        bed.utilisations = {"GPU-a": 50}
        for number in range(8):
            bed.start(f"task{number}")
        bed.turn_on()
        for number in range(WARM_UP + PASSES):
            if number == WARM_UP:
                warm, start = _megabytes(), time.process_time()
            oldest, is_between = divmod(number, PASSES_TO_A_TASK)
            if not is_between:
                bed.finish(f"task{oldest}", remove=True)
                bed.start(f"task{oldest + 8}")
            bed.wait(PASS_SECONDS, step=PASS_SECONDS)
    print((time.process_time() - start) / PASSES, warm, _megabytes())
    shutil.rmtree(folder)


def _megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(0 if all([*usage_figures(Path(name))]) else 1)
