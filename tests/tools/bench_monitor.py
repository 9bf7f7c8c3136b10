"""The monitor's cost with 8 busy GPUs, against the stand-ins for NVML and for Docker.

The real process runs at its real pace for its processor time and memory: once on a worker, and once on a leader that
follows 100 nodes. A real driver's own time to answer is not in those figures. For growth, another process makes 10,000
passes back to back while 1,000 tasks come and go. So that they take minutes, not hours, they reuse one answer of the
driver's child, whose memory ends with it anyway.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from swarmhook.doctor import checks
from swarmhook.formats import times
from swarmhook.monitor import loop
from swarmhook.monitor.metrics import Publisher
from swarmhook.monitor.threads import Log
from swarmhook.node import reports, survey
from swarmhook.nvidia import kernel_log, nvml
from swarmhook.runtime.leases import LeaseBook
from swarmhook.swarm import relay

from ..support import api, gpus
from ..support.machine import REPOSITORY, SCRIPTS
from .bench import Node, row
from .bench_reports import busy_report

FOLLOWED_NODES = 100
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
        self._docker.replies["/containers/json"] = [entry for _, entry in self._running]
        LeaseBook(str(self._machine.root)).take(str(bundle), identity, [CARDS[number % len(CARDS)].uuid])


def _relay_log(docker, report):
    """A line at the relay's pace, with a new report at the monitor's."""
    for number in count():
        if number % (PASS_SECONDS // relay.PRINT_SECONDS) == 0:
            data = reports.encode(reports.stamped(report))
        yield api.Log(api.relay_line(data, times.uptime())).tail("all")
        if docker.closing.wait(relay.PRINT_SECONDS):
            return


def _lead(docker):
    cluster = api.large_cluster(FOLLOWED_NODES)
    names = [node["Description"]["Hostname"] for node in cluster["nodes"]]
    report = busy_report([card.uuid for card in CARDS])
    for path, reply in api.with_relay(cluster, dict.fromkeys(names)).items():
        docker.replies[f"/{path}"] = json.dumps(reply).encode() if reply else lambda: _relay_log(docker, report)
    docker.replies["/info"]["Swarm"].update(ControlAvailable=True, NodeID="me")
    docker.replies.update({"/nodes/me": {"ManagerStatus": {"Leader": True}}, "/events": None})


@contextmanager
def busy_node(folder, *, leads=False):
    machine = Node(folder, CARDS)
    machine.write(kernel_log.DEVICE, "")
    machine.set_facts(*(f"{n} {fact}" for n in range(len(CARDS)) for fact in ("busy 90", f"process {os.getpid()} 900")))
    with api.serve(
        machine.folder / "docker.sock", info=api.info_after_reading(machine.daemon, manager=False)
    ) as docker:
        if leads:
            _lead(docker)
        yield machine, Tasks(machine, docker)


def monitor_figures(folder):
    # Side by side, since the first two mostly sleep.
    with (
        busy_node(folder / "worker") as (worker, _),
        busy_node(folder / "leader", leads=True) as (leader, _),
        busy_node(folder / "hurried") as hurried,
        ThreadPoolExecutor() as pool,
    ):
        growth = pool.submit(_hurried_passes, *hurried)
        (each_pass, peak), (leaders_pass, leaders_peak) = pool.map(_paced_passes, (worker, leader))
        childs_peak = float(_in_a_process(worker, "childs_peak").communicate()[0])
        seldom, warm, final = map(float, growth.result().split())

    print("The monitor with 8 GPUs, its children included")
    yield row("percent of a core", 100 * (each_pass / PASS_SECONDS + seldom), 1, f"{1000 * each_pass:.0f} ms a pass")
    yield row("peak memory in MB", peak + childs_peak, 60, f"{peak:.0f} + child {childs_peak:.0f}")
    yield row(f"memory after {PASSES:,} passes, against {WARM_UP}", final / warm, 1.02, f"{final:.1f} / {warm:.1f} MB")
    print(f"The same on a leader that follows {FOLLOWED_NODES} nodes")
    yield row("percent of a core", 100 * (leaders_pass / PASS_SECONDS + seldom), 5)
    yield row("peak memory in MB", leaders_peak + childs_peak, 90)


def _paced_passes(machine):
    """Processor seconds for each pass, and peak memory."""
    textfile = machine.folder / "swarmhook.prom"
    command = [SCRIPTS / "swarmhook", "monitor", "--textfile", textfile]
    with subprocess.Popen(command, env=machine.env, stderr=subprocess.DEVNULL) as monitor:
        try:
            while not (textfile.exists() and "doctor_healthy" in textfile.read_text()):
                assert monitor.poll() is None
                time.sleep(0.2)
            time.sleep(PASS_SECONDS * 4 / 3)  # until it has settled, and is between passes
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
    script = f"from swarmhook.nvidia import reader; reader.read(''); {show}"
    status = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
    print(_field(status, "RssAnon"))


def hurry(root):
    log = Log(root, lambda _text: None, lambda _problem: None)
    monitor = loop.Monitor(root, root + kernel_log.DEVICE, Publisher(root, f"{root}/swarmhook.prom", None), log)
    monitor.run_once()  # the first run also pays for imports
    # The timed passes were too few to meet doctor's checks.
    node = survey.survey(root)
    start = _own_processor_seconds()
    checks.for_report(node)
    seldom = (_own_processor_seconds() - start) / loop.DOCTOR_SECONDS

    nvml.discover = lambda *_, **__: node.inventory
    findings = checks.for_report(node)
    checks.for_report = lambda _node: findings
    for number in range(WARM_UP + PASSES):
        if number == WARM_UP:
            warm = _megabytes(os.getpid(), "VmRSS")
        if number % PASSES_TO_A_TASK == 0:
            input("turn\n")
            with open(root + kernel_log.DEVICE, "a") as file:
                file.write(f"veth{number}: renamed\n")
        for step in (monitor._driver, monitor.report, monitor._hours, monitor._metrics):
            step.run()
    assert not log.problems, log.problems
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
