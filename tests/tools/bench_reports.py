"""How fast news crosses the cluster, and what `status --all` costs. Part of `make bench`."""

import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from swarmhook.base.errors import Problem
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Claim, Event, Report, Supply
from swarmhook.swarm import relay

from ..lab import manager, monitors, supplies
from ..lab.conftest import Lab
from ..lab.swarm import Swarm, on_each
from ..support import api, gpus
from ..support.machine import SCRIPTS, Machine
from .bench import Call, compare, medians, row

FEW, MANY = 50, 500
LAB_NODES = 8
READS = 1500


def busy_report(uuids):
    holders = [Holder(f"{n:064x}", f"s{n}.1.{n:025}", f"s{n}", "shop", f"{n:025}", since=1) for n in range(len(uuids))]
    cards = [
        Card(uuid, "ready", str(n), "Tesla T4", "", 15360, ["gpu_t4"], 1, health_known=True, holders=[holders[n]])
        for n, uuid in enumerate(uuids)
    ]
    return Report(
        cards=cards,
        supplies=[Supply("gpu_t4", len(cards), [Claim(holder.task, in_service=1) for holder in holders])],
        findings=[Problem("all is as it should be on this node", "", "ok", f"check{n}") for n in range(15)],
        events=[Event("2026-01-01T00:00:00Z", "reassigned", f"{n:064x}", "it was given a free GPU") for n in range(20)],
    )


def _simulated_cluster(size):
    cluster = api.large_cluster(size)
    reports = {}
    for node in cluster["nodes"]:
        offered = node["Description"]["Resources"]["GenericResources"]
        reports[node["Description"]["Hostname"]] = busy_report([each["NamedResourceSpec"]["Value"] for each in offered])
    replies = api.with_relay(cluster, reports)
    return {
        path: reply if isinstance(reply, api.Log) else json.dumps(reply).encode() for path, reply in replies.items()
    }


def growth_figures(folder):
    samples = {FEW: [], MANY: []}
    machine = Machine(folder / "reader")
    call = Call([SCRIPTS / "swarmhook", "status", "--all"], machine.env)
    for _ in range(3):
        for size, times in samples.items():
            # Made anew each time: a report that has lain for half a minute is read twice.
            with api.serve(machine.folder / "docker.sock", **_simulated_cluster(size)):
                times.append(medians({"status": call}, 1)["status"])
    print(f"Growth with {MANY // FEW} times the nodes, of 8 GPUs each")
    times = {size: statistics.median(times) for size, times in samples.items()}
    yield compare(times, f"status --all, {MANY} simulated nodes", MANY, FEW, MANY / FEW)


def lab_figures():
    if reason := supplies.missing():
        print(f"status --all was not timed on real nodes: {reason}")
        return
    with Lab() as lab:
        swarm = lab.swarm(**{f"n{n}": [gpus.t4(minor, f"n{n}") for minor in range(4)] for n in range(LAB_NODES)})
        # Long enough that swarm still takes the frozen node for a live one, which is the slow case.
        swarm.manager.run("docker swarm update --dispatcher-heartbeat 60s && swarmhook sync")
        on_each(swarm.nodes, lambda node: manager.publish(swarm, node, busy_report([c.uuid for c in node.cards])))
        usual = _median_seconds(swarm)
        frozen = swarm.nodes[-1]
        frozen.run("systemctl kill --kill-whom=main --signal=STOP docker")
        with_one_frozen = _median_seconds(swarm)
        conditions = [reading.condition for reading in manager.readings(swarm).values()]
        assert conditions == ["fresh"] * (LAB_NODES - 1) + ["silent"], conditions
        assert all(node.state == "ready" for node in manager.view(swarm).nodes)
    print(f"status --all on {LAB_NODES} lab nodes, in seconds")
    yield row("every node answers", usual, 3)
    yield row("more with one node frozen", with_one_frozen - usual, 5)


def _seconds_until(node, command, is_done):
    start = time.perf_counter()
    node.run(command)
    while not is_done():
        assert time.perf_counter() - start < 120, command
        time.sleep(0.05)
    return time.perf_counter() - start


def _heap_bytes(node):
    with manager.api_of(node) as docker:
        profile = docker.get(f"{docker.base_url}/debug/pprof/heap", params={"gc": 1, "debug": 1}).text
    return int(re.search(r"HeapAlloc = (\d+)", profile)[1])


def news_figures():
    """With the monitors at their real pace. Each time includes that of the command itself."""
    if reason := supplies.missing():
        print(f"News was not timed on real nodes: {reason}")
        return
    with Lab() as lab:
        boss, worker = nodes = lab.nodes(boss=[], worker=[gpus.t4(0), gpus.t4(1)])
        swarm = Swarm(nodes)
        on_each(nodes, lambda node: monitors.turn_on(node, "--interval 15"))
        worker.wait_for_task("swarmhook-relay")

        def withholds(number):
            return lambda: manager.view(swarm).nodes[1].withheld("gpu_t4") == number

        changes = {
            "a cordon": ("swarmhook cordon 0", withholds(1)),
            "an uncordon": ("swarmhook uncordon 0", withholds(0)),
            "a docker run": ("docker run -d --name one -e DOCKER_RESOURCE_GPU_T4=1 cuda sleep 99", withholds(1)),
            "its end": ("docker rm -f one", withholds(0)),
        }
        rounds = [{name: _seconds_until(worker, *change) for name, change in changes.items()} for _ in range(5)]
        usage = statistics.median(_seconds_until(boss, "swarmhook usage --all", lambda: True) for _ in range(3))
        before = _heap_bytes(boss)
        with manager.api_of(boss) as docker:
            seen = manager.view(swarm)
            for _ in range(READS // len(nodes)):
                relay.read(docker, seen)
        kept = (_heap_bytes(boss) - before) / READS

    print("On two lab nodes, in seconds until swarm's count follows")
    for name in changes:
        yield row(name, statistics.median(each[name] for each in rounds), 3)
    yield row("usage --all, until it has answered", usage, 4)
    yield row("kB that dockerd keeps for each read", kept / 1000)


def _median_seconds(swarm):
    on_each(swarm.nodes, lambda node: manager.put_report(node, busy_report([card.uuid for card in node.cards])))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        done = swarm.manager.attempt("swarmhook status --all")
        times.append(time.perf_counter() - start)
        assert "gpu_t4" in done.stdout, done.stderr
    return statistics.median(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        met = [*growth_figures(Path(name)), *lab_figures(), *news_figures()]
    sys.exit(0 if all(met) else 1)
