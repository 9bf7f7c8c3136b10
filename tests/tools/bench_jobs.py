"""How fast the queue decides, and how soon a freed card has its next job. Part of `make bench`."""

import os
import random
import re
import statistics
import time
from itertools import pairwise

from swarmhook.base import paths
from swarmhook.engine import client
from swarmhook.jobs import queue, service, storage
from swarmhook.jobs.job import Job, config_of, jobs_in
from swarmhook.jobs.record import Need, Record

from ..jobs.cluster import TEMPLATE, Cluster, cards
from ..lab import manager, monitors, supplies
from ..lab.conftest import Lab
from ..lab.host import wait_for
from ..lab.swarm import Swarm, on_each
from ..support import gpus
from .bench import row

NODES, WAITING, ENDED = 100, 1000, 5000
IDLE_SECONDS = 90
USAGE = "usage --all"


def _submit(cluster, chance, prefix):
    for number in range(WAITING):
        cluster.submit(
            f"{prefix}{number}",
            chance.choice([1, 1, 1, 2, 4, 8]),
            owner=f"user{chance.randrange(30)}",
            priority=chance.choice(["high", "low", *["normal"] * 8]),
            kinds=chance.choice([(), (), ("gpu_t4",), ("gpu_l4", "gpu_a100")]),
            gpu_mib=chance.choice([0, 0, 12288, 24576]),
            nodes=chance.choice([2, *[1] * 19]),
        )


def _seconds_to_decide(cluster):
    swarm, reports = cluster.swarm, cluster.reports
    jobs = jobs_in(swarm)[0]
    times = []
    for _ in range(5):
        start = time.perf_counter()
        queue.decision_for(swarm, queue.cluster_of(swarm, reports, 0), jobs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def decision_figures():
    chance = random.Random(1)
    cluster = Cluster(**{f"n{number}": cards(("t4", "l4", "a100")[number % 3], 8) for number in range(NODES)})
    _submit(cluster, chance, "first")
    print(f"One decision over {WAITING:,} waiting jobs and {NODES} nodes, in seconds")
    yield row("with every card free", _seconds_to_decide(cluster), 0.2)
    started = list(cluster.start())
    for name in [name for name in cluster.services if name not in started]:
        del cluster.services[name]
    for name in started[::20]:
        cluster.end(name)
    _submit(cluster, chance, "later")
    yield row("with nearly every card held", _seconds_to_decide(cluster), 0.2)


def _seconds(action, times=5):
    spans = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans)


def _handover(boss, worker):
    """By the jobs' own clocks, from one's last line to the next one's first."""
    script = "cut -d' ' -f1 /proc/uptime; sleep 3; cut -d' ' -f1 /proc/uptime"
    submit = f'swarmhook job run -d --priority high --kind gpu_t4 cuda sh -c "{script}"'
    names = [boss.run(submit) for _ in range(8)]
    boss.run(f"swarmhook job wait {' '.join(names)}")
    spans = [list(map(float, worker.run(f"cat {paths.JOBS}/{name}.*/1/stdout").split())) for name in names]
    return statistics.median(later[0] - earlier[1] for earlier, later in pairwise(spans)), names[0]


def _monitor_file(node, name):
    return node.run(f"cat /proc/$(systemctl show --property MainPID --value {monitors.UNIT})/{name}")


def _idle_load(boss):
    """The monitor's processor time with that of its children, as a part of one core."""

    def ticks():
        return sum(map(int, _monitor_file(boss, "stat").rpartition(")")[2].split()[11:15]))

    time.sleep(20)
    before = ticks()
    time.sleep(IDLE_SECONDS)
    return (ticks() - before) / os.sysconf("SC_CLK_TCK") / IDLE_SECONDS


def _fill_the_queue(boss):
    """The waiting jobs want a card that a job holds for good."""
    boss.run("swarmhook job run -d --name holder --kind gpu_l4 cuda sleep 9999")
    waiting = Record("ann", Need(kinds=("gpu_l4",)))
    ended = waiting.ended("done", 0, "", time.time())
    boss.run(f"systemctl stop {monitors.UNIT}")
    with manager.api_of(boss) as api:
        for number in range(WAITING):
            storage.submit(api, service.new(f"waiting{number}", waiting, TEMPLATE), None)
        for number in range(ENDED):
            config = config_of(Job(f"id{number}", f"ended{number}", time.time(), "cuda", ["true"], ended))
            api.post(client.url_of(api, "/configs/create"), json=config).raise_for_status()
    boss.run(f"systemctl start {monitors.UNIT}")


def _costs(boss, worker):
    handover, ended = _handover(boss, worker)
    idle = _idle_load(boss)
    names = []
    submission = _seconds(
        lambda: names.append(boss.run("swarmhook job run -d --kind gpu_t4 --priority high cuda true"))
    )
    boss.run(f"swarmhook job wait {' '.join(names)}")
    return {"a submission": submission, "a hand-over": handover, "the leader's idle load": idle}, ended


def lab_figures():
    if reason := supplies.missing():
        print(f"Jobs were not timed on real nodes: {reason}")
        return
    with Lab() as lab:
        boss, worker = nodes = lab.nodes(boss=[], worker=[gpus.t4(0), gpus.l4(1)])
        swarm = Swarm(nodes)
        on_each(nodes, lambda node: monitors.turn_on(node, "--interval 15"))
        wait_for(lambda: manager.readings(swarm)["worker"].condition == "fresh", "the worker's report")
        empty, ended = _costs(boss, worker)
        print("On two lab nodes")
        yield row("from one job's end to the next one's start", empty["a hand-over"], 3, "seconds")
        commands = [f"job logs {ended}", USAGE]
        turns = [[_seconds(lambda each=each: boss.run(f"swarmhook {each}"), 1) for each in commands] for _ in range(15)]
        logs, usage = map(statistics.median, zip(*turns, strict=True))
        yield row("job logs, against usage --all", logs / usage, 1, f"{logs:.2f} / {usage:.2f} s")
        name = boss.run("swarmhook job run -d cuda sh -c 'yes $(seq -s, 36) | head -c 100000000'")
        boss.run(f"swarmhook job wait {name}")
        wait_for(lambda: worker.run(f"cat {paths.JOBS}/{name}.*/1/stdout | wc -c") == "100000000", "the copy")
        peak = int(re.search(r"VmHWM:\s+(\d+)", _monitor_file(worker, "status"))[1]) / 1000
        yield row("peak MB of a monitor that copies 100 MB", peak, 60)
        _fill_the_queue(boss)
        full, _ = _costs(boss, worker)
    print(f"With {WAITING:,} jobs waiting and {ENDED:,} ended, against an empty queue")
    for what in empty:
        yield row(what, full[what] / empty[what], 1.5, f"{full[what]:.3f} / {empty[what]:.3f}")
