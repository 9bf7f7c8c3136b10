"""`status --all`: its growth with the number of nodes, and its time on the lab. Part of `make bench`."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from swarmhook.swarm.reports import Card, Claim, Event, Finding, Holder, Report, Supply

from ..lab import manager, supplies
from ..lab.conftest import Lab
from ..lab.swarm import on_each
from ..support import api, gpus
from ..support.machine import SCRIPTS, Machine
from .bench import Call, compare, medians, row

FEW, MANY = 50, 500
LAB_NODES = 8


def busy_report(uuids):
    holders = [Holder(f"{n:064x}", f"s{n}.1.{n:025}", f"s{n}", "shop", f"{n:025}", since=1) for n in range(len(uuids))]
    cards = [
        Card(uuid, "ready", str(n), "Tesla T4", "", 15360, ["gpu_t4"], 1, health_known=True, holders=[holders[n]])
        for n, uuid in enumerate(uuids)
    ]
    return Report(
        cards=cards,
        supplies=[Supply("gpu_t4", len(cards), [Claim(holder.task, in_service=1) for holder in holders])],
        findings=[Finding(f"check{n}", "ok", "all is as it should be on this node") for n in range(15)],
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
        met = [*growth_figures(Path(name)), *lab_figures()]
    sys.exit(0 if all(met) else 1)
