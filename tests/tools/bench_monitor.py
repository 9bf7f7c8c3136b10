"""The monitor's cost with 8 busy GPUs, against the stand-ins for NVML and for Docker.

The real process runs at its real pace for its processor time and memory. A real driver's own time to answer is not in
those figures. For growth, another process makes 10,000 passes back to back while 1,000 tasks come and go. So that they
take minutes, not hours, they reuse one answer of the driver's child, whose memory ends with it anyway, and what goes by
the clock, such as doctor's checks, runs only as often as it does in that time. Neither node syncs a swarm.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from swarmhook.monitor import driver, loop, report
from swarmhook.monitor.publisher import Publisher
from swarmhook.node import survey
from swarmhook.nvidia import kernel_log
from swarmhook.runtime.leases import LeaseBook

from ..support import api, gpus
from ..support.machine import REPOSITORY, SCRIPTS
from .bench import Node, row

CARDS = [gpus.t4(minor) for minor in range(8)]
PASS_SECONDS = 15
TIMED_PASSES = 4
PASSES = 10_000
WARM_UP = 500
PASSES_TO_A_TASK = 10


class Tasks:
    """One on each card. Each `turn` ends the oldest and starts another, with a name of its own."""

    def __init__(self, machine, docker):
        self._machine, self._docker, self._running = machine, docker, []
        self._started = 0
        for _ in CARDS:
            self._start()

    def turn(self):
        bundle, _ = self._running.pop(0)
        LeaseBook(str(self._machine.root)).release(str(bundle))
        shutil.rmtree(bundle)
        self._start()

    def _start(self):
        number, bundle = self._started, self._machine.bundle()
        self._started += 1
        identity = f"{number:064x}"
        labels = {"com.docker.swarm.task.id": f"t{number}", "com.docker.swarm.service.name": f"s{number}"}
        entry = {"Id": identity, "Names": [f"/s{number}.1.t{number}"], "Labels": labels, "State": "running"}
        self._running.append((bundle, entry))
        state = {"StartedAt": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
        self._docker.replies[f"/containers/{identity}/json"] = {"Config": {"Labels": labels}, "State": state}
        self._docker.replies["/containers/json"] = [entry for _, entry in self._running]
        LeaseBook(str(self._machine.root)).take(str(bundle), identity, [CARDS[number % len(CARDS)].uuid])


@contextmanager
def busy_node(folder):
    machine = Node(folder, CARDS)
    machine.write(kernel_log.DEVICE, "")
    machine.set_facts(*(f"{n} {fact}" for n in range(len(CARDS)) for fact in ("busy 90", f"process {os.getpid()} 900")))
    info = api.info_after_reading(machine.daemon, manager=False)
    with api.serve(machine.folder / "docker.sock", info=info, events=b"") as docker:
        yield machine, Tasks(machine, docker)


def monitor_figures(folder):
    # Side by side, since the first mostly sleeps.
    with (
        busy_node(folder / "paced") as (paced, _),
        busy_node(folder / "hurried") as hurried,
        ThreadPoolExecutor() as pool,
    ):
        growth = pool.submit(_hurried_passes, *hurried)
        each_pass, peak = _paced_passes(paced)
        childs_peak = float(_in_a_process(paced, "childs_peak").communicate()[0])
        seldom, warm, final = map(float, growth.result().split())

    share = each_pass / PASS_SECONDS + seldom
    print("The monitor with 8 GPUs, its children included")
    yield row("percent of a core", 100 * share, 1, f"{1000 * each_pass:.0f} ms a pass")
    yield row("peak memory in MB", peak + childs_peak, 60, f"{peak:.0f} + child {childs_peak:.0f}")
    yield row(f"memory after {PASSES:,} passes, against {WARM_UP}", final / warm, 1.02, f"{final:.1f} / {warm:.1f} MB")


def _paced_passes(machine):
    """Processor seconds for each pass, and peak memory."""
    textfile = machine.folder / "swarmhook.prom"
    command = [SCRIPTS / "swarmhook", "monitor", "--textfile", textfile]
    with subprocess.Popen(command, env=machine.env, stderr=subprocess.DEVNULL) as monitor:
        try:
            while not (textfile.exists() and "doctor_healthy" in textfile.read_text()):
                assert monitor.poll() is None
                time.sleep(0.2)
            time.sleep(PASS_SECONDS / 3)  # so that the time measured begins and ends between passes
            before = _processor_seconds(monitor.pid)
            time.sleep(TIMED_PASSES * PASS_SECONDS)
            return (_processor_seconds(monitor.pid) - before) / TIMED_PASSES, _megabytes(monitor.pid, "VmHWM")
        finally:
            monitor.terminate()


def _hurried_passes(machine, tasks):
    with _in_a_process(machine, "hurry") as hurried:
        while (line := hurried.stdout.readline()) == "turn\n":
            tasks.turn()
            print(file=hurried.stdin, flush=True)
    return line


def _in_a_process(machine, function):
    command = [sys.executable, "-c", f"from {__spec__.name} import *; {function}({str(machine.root)!r})"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=machine.env, cwd=REPOSITORY, text=True, **pipes)


def childs_peak(root):
    """What it adds to the monitor: the pages of Python's own files are the same ones in both."""
    show = "print(open('/proc/self/status').read())"
    script = f"from swarmhook.nvidia import sampler; sampler.sample(''); {show}"
    status = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
    print(_field(status, "RssAnon"))


def hurry(root):
    voice = loop.Voice(lambda _text: None, lambda _problem: None)
    monitor = loop.Monitor(root, root + kernel_log.DEVICE, Publisher(root, f"{root}/swarmhook.prom"), voice)
    monitor._usage.start()
    sight = driver.look(root, "", None)
    node = survey.survey(root)
    report.doctors_findings(node, sight.readings)  # the first run also pays for imports

    # What the timed passes were too few to meet.
    start = _own_processor_seconds()
    survey.survey(root)
    listing = _own_processor_seconds() - start
    report.doctors_findings(node, sight.readings)
    checks = _own_processor_seconds() - start - listing
    seldom = listing / driver.INVENTORY_SECONDS + checks / loop.DOCTOR_SECONDS

    driver.readings.take = lambda *_, **__: replace(sight.readings)
    for number in range(WARM_UP + PASSES):
        if number == WARM_UP:
            warm = _megabytes(os.getpid(), "VmRSS")
        if number % PASSES_TO_A_TASK == 0:
            input("turn\n")
            with open(root + kernel_log.DEVICE, "a") as log:
                log.write(f"veth{number}: renamed\n")
        monitor.make_pass()
    assert not monitor.steps.problems, monitor.steps.problems
    print(seldom, warm, _megabytes(os.getpid(), "VmRSS"))


def _own_processor_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _processor_seconds(pid):
    """Its own, and that of the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def _megabytes(pid, name):
    return _field(Path(f"/proc/{pid}/status").read_text(), name)


def _field(status, name):
    return int(status.partition(f"{name}:")[2].split()[0]) / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(0 if all([*monitor_figures(Path(name))]) else 1)
