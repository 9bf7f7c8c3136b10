import json
import os
import re
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from swarmhook.base import events, paths
from swarmhook.base.errors import Problem
from swarmhook.monitor import figures, metrics
from swarmhook.node.cards import Card, Holder, User
from swarmhook.node.reports import Report
from tests.support import api
from tests.support.machine import REPOSITORY

MIB = 1 << 20


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        series = Counter((sample.name, *sorted(sample.labels.items())) for sample in self.samples)
        assert set(series.values()) == {1}

    def values(self, name, **labels):
        named = (sample for sample in self.samples if sample.name == f"swarmhook_{name}")
        return [sample.value for sample in named if labels.items() <= sample.labels.items()]


def render(*cards, findings=(), waiting=None, last_pass=None):
    families = figures.of(Report(list(cards), findings=list(findings)), True, Counter(), waiting)
    return Scrape(metrics._text(families + figures.of_the_last_pass(last_pass, None)).decode())


def task(name, task_id, **more):
    return Holder(f"c-{task_id}", f"{name}.{task_id}", service=name.partition(".")[0], task=task_id, **more)


def shared_card(*holders, **more):
    free = max(3 - sum(holder.slots for holder in holders), 0)
    return Card("GPU-a", "ready", "0", kinds=["gpu_6gb"], slots=3, free_slots=free, holders=list(holders), **more)


def test_a_card_has_its_capacity_state_load_and_holders():
    holder = task("llm.2", "t1", slots=2, memory_mib=12288, memory_used_mib=13000, stack="chat")
    card = shared_card(holder, memory_mib=23034, utilisation=45, memory_used_mib=13100, users=[User("process")])
    scrape = render(card, Card("GPU-b", "failed", "1", kinds=["gpu_6gb"], slots=3))
    assert scrape.values("gpu_state", state="failed") == [0, 1]
    assert (scrape.values("kind_slots"), scrape.values("kind_slots_free")) == ([6], [1])
    assert scrape.values("gpu_utilization_ratio", UUID="GPU-a") == [0.45]
    assert scrape.values("gpu_memory_used_bytes") == [13100 * MIB]
    assert scrape.values("holder_slots", UUID="GPU-a", holder="llm.2", service="llm", stack="chat") == [2]
    assert scrape.values("holder_memory_reserved_bytes") == [12288 * MIB]
    assert scrape.values("holder_memory_used_bytes") == [13000 * MIB]
    assert scrape.values("gpu_unreserved_users", how="process") == [1]
    assert scrape.values("gpu_unreserved_users", how="privileged") == [0, 0]


def test_what_is_not_known_has_no_series():
    scrape = render(shared_card(task("llm.1", "t1")))
    unknown = ["gpu_utilization_ratio", "gpu_memory_used_bytes", "gpu_memory_total_bytes", "holder_memory_used_bytes"]
    unknown += [
        "holder_memory_reserved_bytes",
        "doctor_healthy",
        "waiting_tasks",
        "monitor_last_pass_timestamp_seconds",
    ]
    assert [name for name in unknown if scrape.values(name)] == []


def test_only_a_failure_makes_doctor_unhealthy():
    assert render(findings=[Problem("", "", "warn", "a")]).values("doctor_healthy") == [1]
    assert render(findings=[Problem("", "", "ok", "a"), Problem("", "", "fail", "b")]).values("doctor_healthy") == [0]


def test_a_restarted_task_has_the_same_series_and_two_of_one_name_share_one():
    assert render(shared_card(task("web.1", "t1"))).samples == render(shared_card(task("web.1", "t2"))).samples
    assert render(shared_card(task("web.1", "t1"), task("web.1", "t2"))).values("holder_slots") == [2]


def test_a_crowd_has_a_bounded_number_of_series_and_the_right_total():
    slots = render(shared_card(*(task(f"s{n}.1", f"t{n}") for n in range(500)))).values("holder_slots")
    assert (len(slots), sum(slots)) == (figures.MOST_HOLDERS + 1, 500)


def test_names_stay_text():
    scrape = render(shared_card(Holder("c", 'a"} 1\nswarmhook_gpu_slots{x="\\', stack="\udcff\x1b")))
    assert (scrape.values("holder_slots"), scrape.values("gpu_slots")) == ([1], [3])


def test_events_are_counted_by_kind_and_start_from_zero_with_a_new_log(machine):
    root = str(machine.root)
    for event in ("refused", "refused", "reassigned"):
        events.record(root, event, "c", '{"event":"refused"}')
    assert figures.count_events(root) == {"refused": 2, "reassigned": 1}
    machine.path(paths.EVENTS).rename(machine.path(paths.EVENTS + ".1"))
    assert figures.count_events(root) == {}


def test_the_command_needs_no_monitor_and_the_textfile_agrees_with_it(watched):
    watched.start("train.1", f"DOCKER_RESOURCE_GPU_T4={watched.uuids[1]}", task="t1")
    watched.machine.set_facts("1 busy 30")
    printed = Scrape(watched.machine.cli("metrics").stdout)
    assert printed.values("holder_slots", UUID=watched.uuids[1], holder="train.1") == [1]
    assert printed.values("gpu_utilization_ratio") == [0, 0.3, 0]
    assert printed.values("monitor_last_pass_age_seconds") == []

    textfile = watched.machine.folder / "swarmhook.prom"
    watched.once("--textfile", textfile)
    written = Scrape(textfile.read_text()).samples
    assert [sample for sample in written if "last_pass" not in sample.name] == printed.samples
    assert len(Scrape(watched.machine.cli("metrics").stdout).values("monitor_last_pass_age_seconds")) == 1


def test_a_manager_counts_waiting_tasks_by_kind(watched):
    service = api.service("train", {"gpu_t4": 2}, replicas=2)
    replies = {
        "/nodes": [api.node("a", {"gpu_t4": 1, "gpu_l4": 1})],
        "/services": [service],
        "/tasks": [api.task(service, slot, error="no suitable node") for slot in (1, 2)],
    }
    watched.docker.replies.update(replies)
    watched.docker.replies["/info"]["Swarm"]["ControlAvailable"] = True
    scrape = Scrape(watched.machine.cli("metrics").stdout)
    assert [scrape.values("waiting_tasks", kind=kind) for kind in ("gpu_t4", "gpu_l4")] == [[2], [0]]


def test_a_textfile_that_cannot_be_written_costs_no_report(watched):
    assert "ReadWritePaths=" in watched.once("--textfile", watched.machine.folder / "absent/a.prom", status=1)
    assert watched.states == ["ready"] * 3


def test_a_textfile_in_another_users_folder_is_told_its_own_fix(watched, monkeypatch):
    textfile = watched.machine.folder / "a.prom"
    real_open = os.open

    def refusing_open(path, *rest, **more):
        if str(path).startswith(str(textfile)):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *rest, **more)

    monkeypatch.setattr(os, "open", refusing_open)
    assert "make root the owner of its folder" in watched.run("monitor", "--once", "--textfile", textfile, status=1)


def test_the_shipped_rules_and_dashboard_name_only_real_metrics_and_each_rule_is_tested():
    holder = task("llm.1", "t1", memory_mib=1, memory_used_mib=1)
    card = shared_card(holder, memory_mib=1, utilisation=1, memory_used_mib=1)
    waiting = figures.Waiting({"gpu_t4": 1}, {"waiting": 1})
    scrape = render(card, findings=[Problem("", "", "ok", "a")], waiting=waiting, last_pass=1)
    rules = (REPOSITORY / "config/prometheus/alerts.yml").read_text()
    dashboard = json.dumps(json.loads((REPOSITORY / "config/grafana/dashboard.json").read_text()))
    assert set(re.findall(r"swarmhook_\w+", rules + dashboard)) <= {sample.name for sample in scrape.samples}
    rule_tests = (REPOSITORY / "config/prometheus/alerts_test.yml").read_text()
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", rule_tests))
