"""Debian's Prometheus scrapes a node, with the shipped settings, alert rules and dashboard."""

import json
import shlex

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from . import monitors
from .conftest import require
from .host import wait_for

SETTINGS = REPOSITORY / "config/prometheus/prometheus.yml"
ALERTS = REPOSITORY / "config/prometheus/alerts.yml"
ALERT_TESTS = REPOSITORY / "config/prometheus/alerts_test.yml"
DASHBOARD = REPOSITORY / "config/grafana/dashboard.json"
TEXTFILE = "/var/lib/prometheus/node-exporter/swarmhook.prom"


@pytest.fixture(scope="module")
def node(module_lab):
    require("prometheus", "promtool")
    swarm = module_lab.swarm("--share 6GB", solo=[gpus.t4(0), gpus.t4(1)])
    (node,) = swarm.nodes
    node.run(f"mkdir -p $(dirname {TEXTFILE})")
    monitors.turn_on(node, f"--listen :9477 --textfile {TEXTFILE}")
    node.write("/etc/lab/prometheus/prometheus.yml", SETTINGS.read_text().replace("15s", "2s"))
    node.write("/etc/lab/prometheus/alerts.yml", ALERTS.read_text())
    flags = "--config.file /etc/lab/prometheus/prometheus.yml --storage.tsdb.path /tmp/prometheus"
    node.run(f"systemd-run --unit lab-prometheus prometheus {flags}")

    swarm.service("llm", "gpu_t4=1", options="--label com.docker.stack.namespace=chat")
    swarm.service("huge", "gpu_t4=9")
    pid = node.run(f"docker inspect --format '{{{{.State.Pid}}}}' {node.wait_for_task('llm')}")
    (held,) = node.gpus_of(node.wait_for_task("llm"))
    node.set_facts(f"{held[-1]} process {pid} 7000", f"{held[-1]} process 1 100", f"{held[-1]} busy 60")
    wait_for(lambda: query(node, "swarmhook_holder_memory_used_bytes > 0"), "Prometheus to see the task")
    return node


def query(node, expression):
    done = node.attempt(f"promtool query instant -o json http://localhost:9090 {shlex.quote(expression)}")
    return json.loads(done.stdout) if done.returncode == 0 else []


def test_promtool_accepts_the_rules_and_their_tests_pass(node):
    node.run(f"promtool check config {SETTINGS} && promtool test rules {ALERT_TESTS}")


def test_promtool_accepts_the_metrics_and_the_file_has_the_same(node):
    def names(text):
        return {line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")}

    wait_for(lambda: "swarmhook_doctor_healthy" in node.read(TEXTFILE), "doctor's verdict")
    printed, written = node.run("swarmhook metrics") + "\n", node.read(TEXTFILE) + "\n"
    for text in (printed, written):
        node.run("promtool check metrics", text)
    assert names(printed) == names(written) | {"swarmhook_monitor_last_pass_age_seconds"}
    assert {series["metric"]["__name__"] for series in query(node, '{__name__=~"swarmhook_.*"}')} >= names(written)


def test_every_query_of_the_dashboard_returns_data(node):
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$node", ".*")
            wait_for(lambda expression=expression: query(node, expression), f"data for {expression}")


def test_a_greedy_task_a_squatter_and_a_queue_each_raise_their_alert(node):
    expected = {
        "SwarmhookMemoryOverReservation": ',holder="llm.1"',
        "SwarmhookUnreservedUser": "",
        "SwarmhookTasksWaiting": ',kind="gpu_t4"',
    }
    for name, labels in expected.items():
        expression = f'ALERTS{{alertname="{name}",alertstate="pending"{labels}}}'
        wait_for(lambda expression=expression: query(node, expression), name)


def test_a_failed_card_fires_its_alert_until_it_is_back(node):
    firing = f'ALERTS{{alertname="SwarmhookGpuFailed",alertstate="firing",UUID="{node.cards[1].uuid}"}}'
    assert not query(node, firing)
    monitors.log_xid(node, 1, 62)
    wait_for(lambda: query(node, firing), "the alert to fire")
    node.run("swarmhook uncordon 1")
    wait_for(lambda: not query(node, firing), "the alert to end")
