"""How fast the queue decides, and how soon a freed card has its next job. Part of `make bench`."""

import random
import statistics
import time
from itertools import pairwise

from swarmhook.jobs import queue
from swarmhook.jobs.record import jobs_in

from ..jobs.cluster import Cluster, cards
from ..lab import manager, monitors, supplies
from ..lab.conftest import Lab
from ..lab.host import wait_for
from ..lab.swarm import Swarm, on_each
from ..support import gpus
from .bench import row

NODES, WAITING = 100, 1000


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
        queue.decision_for(swarm, reports, jobs)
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


def handover_figures():
    """By Docker's own times, from one container's end to the next one's start."""
    if reason := supplies.missing():
        print(f"Jobs were not timed on real nodes: {reason}")
        return
    with Lab() as lab:
        boss, worker = nodes = lab.nodes(boss=[], worker=[gpus.t4(0)])
        swarm = Swarm(nodes)
        on_each(nodes, lambda node: monitors.turn_on(node, "--interval 15"))
        wait_for(lambda: manager.readings(swarm)["worker"].condition == "fresh", "the worker's report")
        names = [boss.run(f"swarmhook job run -d cuda sleep {4 + number}") for number in range(6)]
        boss.run(f"swarmhook job wait {' '.join(names)}")
        spans = []
        for name in names:
            times = "{{.State.StartedAt}}{{println}}{{.State.FinishedAt}}"
            moments = worker.run(f"docker inspect -f '{times}' $(docker ps -aq -f name={name}) | date -f - +%s.%N")
            spans.append(tuple(map(float, moments.split())))
    gaps = [later[0] - earlier[1] for earlier, later in pairwise(spans)]
    print("On two lab nodes, in seconds")
    yield row("from one job's end to the next one's start", statistics.median(gaps), 3, f"at most {max(gaps):.1f}")
