"""The plan for the placeholders, in cases and against a model of swarm's scheduler."""

import itertools
import random
import re

import pytest

from swarmhook.node.reports import Claim, Report, Supply
from swarmhook.swarm import placeholders, state, summary

from ..support import api

WORK = api.service("work", {"gpu": 1})


def plan(nodes, supplies, services=(), tasks=(), cards=(), image="busybox"):
    reports = {f"id-{name}": Report(list(cards), supply) for name, supply in supplies.items()}
    return placeholders.plan(state.build(nodes, [WORK, *services], list(tasks)), reports, image)


def changes(found):
    return [each.size for each in found.create], [each.size for each in found.remove]


def holding(size, on="a", name=None, units=None):
    service = api.placeholder(on, "gpu", size, name)
    return {"services": [service], "tasks": [api.task(service, None, on, {"gpu": units or size})]}


@pytest.mark.parametrize(
    ("advertised", "supply", "sizes"),
    [
        (3, Supply("gpu", 3), []),
        (3, Supply("gpu", 2), [1]),
        (3, Supply("gpu", 3, [Claim("", in_service=2)]), [2]),
        (3, Supply("gpu", 2, [Claim("", out_of_service=1)]), [1]),
        (3, Supply("gpu", 3, [Claim("a task that has ended", in_service=1)]), []),
        (2, Supply("gpu", 3, [Claim("", in_service=1)]), []),
        (282, Supply("gpu", 141), [141]),
        (["GPU-1", "GPU-2"], Supply("gpu", 0), []),
    ],
)
def test_what_is_withheld_on_an_idle_node(advertised, supply, sizes):
    assert changes(plan([api.node("a", {"gpu": advertised, "ssd": 4})], {"a": [supply]})) == (sizes, [])


def test_a_task_that_leased_what_it_never_reserved_is_made_up_for():
    service = api.service("sly", {})
    task = api.task(service, 1, "a")
    supplies = {"a": [Supply("gpu", 2, [Claim(task["ID"], in_service=1)])]}
    assert changes(plan([api.node("a", {"gpu": 2})], supplies, [service], [task])) == ([1], [])


@pytest.mark.parametrize("supplies", [{}, {"a": None}], ids=["no report", "cannot tell"])
def test_a_node_that_does_not_tell_keeps_its_placeholders(supplies):
    assert changes(plan([api.node("a", {"gpu": 3})], supplies, **holding(1))) == ([], [])


def test_those_of_a_node_that_has_left_or_a_kind_that_has_gone_are_removed():
    assert changes(plan([api.node("b", {})], {}, **holding(1))) == ([], [1])
    assert changes(plan([api.node("a", {"other": 1})], {"a": []}, **holding(1))) == ([], [1])
    assert changes(plan([api.node("a", {})], {}, **holding(1))) == ([], [1])


def test_a_new_image_replaces_only_a_placeholder_that_does_not_run():
    nodes, supplies, present = [api.node("a", {"gpu": 3})], {"a": [Supply("gpu", 2)]}, holding(1)
    assert changes(plan(nodes, supplies, **present, image="alpine")) == ([], [])
    assert changes(plan(nodes, supplies, present["services"], image="alpine")) == ([1], [1])


def test_waiting_placeholders_are_bounded():
    tasks = [api.task(WORK, slot, "a", {"gpu": 1}) for slot in range(1, 1129)]
    created, _ = changes(plan([api.node("a", {"gpu": 1128})], {"a": [Supply("gpu", 0)]}, tasks=tasks))
    assert sum(created) == 1128 and len(created) <= placeholders.MOST_WAITING


def test_names_are_valid_and_distinct_whatever_nodes_and_kinds_are_called():
    names = ["ü." * 40 + "1", "ü." * 40 + "2"]
    kinds = ["nvidia.com/gpu-" + "x" * 40 + end for end in "ab"]
    nodes = [api.node(name, dict.fromkeys(kinds, 10**6)) for name in names]
    created = plan(nodes, {name: [Supply(kind, 0) for kind in kinds] for name in names}).create
    assert len({each.name for each in created}) == 4
    assert all(re.fullmatch(r"[a-z][A-Za-z0-9_-]{0,61}[0-9]", each.name) for each in created)


def test_no_way_is_made_for_a_task_that_could_not_run_there():
    elsewhere = api.service("elsewhere", {"gpu": 1}, placement={"Constraints": ["node.hostname==b"]})
    holder, present = api.task(WORK, 1, "a", {"gpu": 1}), holding(1)
    supplies = {"a": [Supply("gpu", 1, [Claim(holder["ID"], out_of_service=1)])]}

    def when_waiting(service):
        tasks = [holder, *present["tasks"], api.task(service, 2, error="no suitable node")]
        return changes(plan([api.node("a", {"gpu": 2})], supplies, [elsewhere, *present["services"]], tasks))

    assert (when_waiting(elsewhere), when_waiting(WORK)) == (([], []), ([], [1]))


@pytest.mark.parametrize("supplies", [{}, {"a": [Supply("gpu", 1)]}], ids=["no report", "a card is out"])
def test_one_on_a_node_with_uuids_is_removed(supplies):
    nodes = [api.node("a", {"gpu": ["GPU-1", "GPU-2"]})]
    assert changes(plan(nodes, supplies, **holding(1, units="GPU-2"))) == ([], [1])


def test_no_way_is_made_for_a_task_that_waits_beside_a_free_unit():
    holder = api.task(WORK, 1, "a", {"gpu": 1})
    supplies = {"a": [Supply("gpu", 1, [Claim(holder["ID"], out_of_service=1)])]}
    tasks = [holder, api.task(WORK, 2, error="no suitable node (missing plugin on 1 node)")]
    assert changes(plan([api.node("a", {"gpu": 2})], supplies, tasks=tasks)) == ([1], [])


@pytest.mark.parametrize(("version", "sizes"), [("26.1.5", []), ("29.6.0", [1])])
def test_none_is_made_that_with_a_finished_job_could_cost_a_running_task(version, sizes):
    job = api.service("batch", {"gpu": 1}, job=True)
    tasks = [api.task(job, 1, "a", {"gpu": 1}, state="complete"), api.task(WORK, 1, "a", {"gpu": 1})]
    found = plan([api.node("a", {"gpu": 2}, manager=version)], {"a": [Supply("gpu", 1)]}, [job], tasks)
    assert changes(found) == (sizes, [])
    assert ["'docker service rm batch'" in problem.fix for problem in found.problems] == ([] if sizes else [True])


def test_our_own_services_are_not_shown_as_users():
    present, waiting = holding(2), api.placeholder("a", "gpu", 5)
    tasks = [*present["tasks"], api.task(waiting, None, "a", state="pending"), api.task(WORK, 1, "a", {"gpu": 1})]
    swarm = state.build([api.node("a", {"gpu": 4})], [WORK, waiting, *present["services"]], tasks)
    booked = summary.summarize(swarm)
    assert booked["kinds"] == [{"kind": "gpu", "total": 4, "used": 1, "free": 1}]
    assert booked["waiting"] == []
    assert booked["withheld"] == [{"node": "a", "kind": "gpu", "units": 2}]
    assert [service.name for service in swarm.services] == ["work"]


class Model:
    """One node, whose scheduler serves placeholders first, in any order, and whose tasks need real units in service."""

    TOTAL = 12

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count(1)
        self.out_of_service = set()
        self.running = {}  # the real units of each task
        self.waiting = {}  # what each task wants
        self.placeholders = {}  # the size of each
        self.placed = set()

    def spare(self):
        return sorted(set(range(self.TOTAL)).difference(self.out_of_service, *self.running.values()))

    def unbooked(self):
        return self.TOTAL - sum(map(len, self.running.values())) - sum(self.placeholders[name] for name in self.placed)

    def schedule(self):
        pending = sorted(self.placeholders.keys() - self.placed)
        for name in self.random.sample(pending, len(pending)):
            if self.placeholders[name] <= self.unbooked():
                self.placed.add(name)
        for number, size in list(self.waiting.items()):
            if size <= self.unbooked():
                assert size <= len(self.spare()), "swarm placed a task that the node must refuse"
                self.running[number] = set(self.random.sample(self.spare(), self.waiting.pop(number)))

    def plan(self, make_way):
        services, tasks, claims = [], [], []
        for number, units in self.running.items():
            services.append(api.service(f"s{number}", {"gpu": len(units)}))
            tasks.append(api.task(services[-1], 1, "a", {"gpu": len(units)}))
            claims.append(Claim(tasks[-1]["ID"], len(units - self.out_of_service), len(units & self.out_of_service)))
        for number, size in self.waiting.items():
            services.append(api.service(f"s{number}", {"gpu": size}))
            tasks.append(api.task(services[-1], 1, error="no suitable node"))
        for name, size in self.placeholders.items():
            services.append(api.placeholder("a", "gpu", size, name))
            if name in self.placed:
                tasks.append(api.task(services[-1], None, "a", {"gpu": size}))
        swarm = state.build([api.node("a", {"gpu": self.TOTAL})], services, tasks)
        report = Report(supplies=[Supply("gpu", self.TOTAL - len(self.out_of_service), claims)])
        return placeholders.plan(
            swarm, {"id-a": report}, "busybox", passed_over=() if make_way else [task["ID"] for task in tasks]
        )

    def sync(self):
        for make_way in (True, False, False):
            found = self.plan(make_way)
            for placeholder in found.create:
                self.placeholders[placeholder.name] = placeholder.size
                self.schedule()
            for placeholder in found.remove:
                del self.placeholders[placeholder.name]
                self.placed.discard(placeholder.name)
                self.schedule()


@pytest.mark.parametrize("seed", range(30))
def test_no_task_fails_and_none_waits_for_a_unit_that_is_spare(seed):
    model = Model(seed)
    for _ in range(30):
        if model.random.random() < 0.5:
            model.out_of_service = set(model.random.sample(range(Model.TOTAL), model.random.choice([0, 1, 4, 7])))
        model.sync()
        assert all(size > len(model.spare()) for size in model.waiting.values())
        assert changes(model.plan(make_way=True)) == ([], [])
        for _ in range(3):  # what may happen before the next pass
            if model.running and model.random.random() < 0.5:
                del model.running[model.random.choice(sorted(model.running))]
            else:
                model.waiting[next(model.numbers)] = model.random.choice([1, 2, 2, 4])
            model.schedule()
