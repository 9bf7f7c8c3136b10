"""GPU hours under real Docker and systemd, against Docker's own times."""

import json
import random
from collections import Counter

import pytest

from swarmhook.formats.times import HOUR, parse_date

from ..support import gpus
from . import monitors
from .conftest import Lab
from .host import wait_for
from .monitors import UNIT
from .swarm import Swarm, on_each

SEED = 15
RUN = "docker run --stop-timeout 0 -e DOCKER_RESOURCE_GPU_T4=1"


@pytest.fixture(scope="module")
def cluster():
    """The boss has two T4s. The worker has an L4 in four slots."""
    with Lab() as lab:
        boss, worker = nodes = lab.nodes(None, boss=[gpus.t4(0), gpus.t4(1)], worker=[gpus.l4(0)])
        boss.run("swarmhook configure")
        worker.run("swarmhook configure --share 4")
        swarm = Swarm(nodes)
        on_each(nodes, monitors.turn_on)
        on_each(nodes, lambda node: node.wait_for_task("swarmhook-relay"))
        yield swarm


def usage(node, arguments=""):
    return json.loads(node.attempt(f"swarmhook usage --json {arguments}").stdout)


def seconds_by_name(report):
    return {row["name"]: row["gpu_hours"] * HOUR for row in report["rows"]}


def wait_until_counted(*nodes):
    def is_closed(node):
        return not json.loads(node.run("cat /var/lib/swarmhook/usage/open.json")).get("runs")

    wait_for(lambda: all(map(is_closed, nodes)), "every run to be in the ledger")


def wait_until_named(node, name):
    wait_for(lambda: name in seconds_by_name(usage(node)), f"{name} to be counted")


def dockers_seconds(node, container):
    state = json.loads(node.run(f"docker inspect {container}"))[0]["State"]
    return parse_date(state["FinishedAt"]) - parse_date(state["StartedAt"])


def test_a_two_second_job_that_is_removed_at_once_counts_under_its_name(cluster):
    boss = cluster.manager
    for name in ("blink", "wink"):
        boss.run(f"{RUN} --rm --name {name} --label team=eyes plain sleep 2")
    wait_until_named(boss, "wink")
    wait_until_counted(boss)
    times = boss.run("docker events --since 1 --until 0s -f container=blink -f event=start -f event=die --format json")
    started, died = (json.loads(line)["timeNano"] / 1e9 for line in times.splitlines())
    counted = seconds_by_name(usage(boss))
    assert counted["blink"] == pytest.approx(died - started, abs=2)
    assert seconds_by_name(usage(boss, "--by label:team"))["eyes"] == pytest.approx(
        counted["blink"] + counted["wink"], abs=0.01
    )


def test_a_seeded_run_agrees_with_docker_across_the_swarm(cluster):
    boss, worker = cluster.nodes
    boss.set_facts("0 busy 80", "1 busy 80")
    chance = random.Random(SEED)
    names = [f"job{number}" for number in range(8)]
    for name in names:
        resource = chance.choice(["gpu_t4=1", "gpu_t4=2", "gpu_l4=1", "gpu_l4=3"])
        options = f"--restart-condition none --container-label reserves={resource}"
        cluster.service(name, resource, image="plain", options=options, command=f"sleep {chance.randint(2, 9)}")
    boss.run("swarmhook monitor --once --kernel-log /dev/null")
    wait_for(lambda: monitors.task_states(boss, " ".join(names)) == ["Complete"] * len(names), "the jobs", 300)
    wait_until_counted(boss, worker)

    expected = Counter()
    for node, cards_in_a_unit in ((boss, 1), (worker, 1 / 4)):
        listing = """docker ps -a -f label=reserves --format '{{.Names}} {{.Label "reserves"}}'"""
        for container, resource in map(str.split, node.run(listing).splitlines()):
            cards = int(resource.partition("=")[2]) * cards_in_a_unit
            expected[container.partition(".")[0]] += cards * dockers_seconds(node, container)
    report = usage(boss, "--all")
    counted = seconds_by_name(report)
    assert (report["nodes"], report["missing"]) == (["boss", "worker"], [])
    assert {name: counted[name] for name in names} == pytest.approx(dict(expected), rel=0.01)
    boss.run(f"docker service rm {' '.join(names)}")


def test_a_placeholder_counts_for_nothing_and_a_busy_card_shows_its_load(cluster):
    boss = cluster.manager
    boss.set_facts("0 busy 80", "1 busy 80")
    monitors.wait_for_passes(boss, 2)
    boss.run(f"{RUN} -d --name notebook plain sleep 3600")
    wait_for(lambda: monitors.placeholders(boss) == ["Running"], "a placeholder")

    def utilisation():
        return {row["name"]: row["mean_utilisation"] for row in usage(boss)["rows"]}

    wait_for(lambda: utilisation().get("notebook") == 80, "the notebook's utilisation")
    assert not [name for name in utilisation() if name.startswith("swarmhook")]
    boss.run("docker rm -f notebook")


def test_a_killed_monitor_and_a_restarted_docker_lose_nothing_that_docker_knows(cluster):
    boss = cluster.manager
    for name in ("unwatched", "interrupted"):
        boss.run(f"{RUN} -d --name {name} plain sleep 3600")
        wait_until_named(boss, name)
    boss.run(f"systemctl kill -s KILL {UNIT}; systemctl stop {UNIT}")
    # A run of about a second that no monitor saw cannot be told from its container's run before it.
    boss.run(f"sleep 2; docker stop unwatched; systemctl start {UNIT}")
    cluster.restart(boss)
    wait_until_counted(boss)
    report = usage(boss)
    for name in ("unwatched", "interrupted"):
        assert seconds_by_name(report)[name] == pytest.approx(dockers_seconds(boss, name), rel=0.01)
    assert "down" in [gap["cause"] for gap in report["gaps"]]


def test_a_node_that_is_off_is_named_and_its_time_off_is_not_counted(cluster):
    boss, worker = cluster.nodes
    worker.run("docker run -d --name cut -e DOCKER_RESOURCE_GPU_L4=1 plain sleep 3600")
    wait_until_named(worker, "cut")
    monitors.wait_for_passes(worker, 3)
    worker.power_off()
    off = float(boss.run("date +%s.%N"))
    wait_for(lambda: boss.run("docker node inspect -f '{{.Status.State}}' worker") == "down", "the worker to be down")
    done = boss.attempt("swarmhook usage --all --by node")
    assert (done.returncode, "worker is missing from the totals" in done.stderr) == (1, True)

    worker.boot()
    worker.start_docker()
    wait_until_counted(worker)
    report = usage(worker)
    started = parse_date(worker.run("docker inspect -f '{{.State.StartedAt}}' cut"))
    assert 0 < seconds_by_name(report)["cut"] <= (off - started) / 4
    assert "reboot" in [gap["cause"] for gap in report["gaps"]]
