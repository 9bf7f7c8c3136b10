"""The rounds of a sync, on a stand-in swarm of one node with two cards, one of which is out of service."""

import pytest

from swarmhook.base.labels import ROLE_LABEL
from swarmhook.node.reports import Claim, Report, Supply
from swarmhook.swarm import courier, relay, services, state, sync
from swarmhook.swarm.images import Image

from ..support import api

WORK = api.service("work", {"gpu": 1})


class SmallSwarm:
    """A task holds the bad card. Swarm places every placeholder, and never a waiting task."""

    def __init__(self, monkeypatch):
        self.services = [WORK, api.own_service(relay.specification(Image("busybox", "busybox"), []))]
        self.tasks = [api.task(WORK, 1, "a", {"gpu": 1})]
        supply = Supply("gpu", 1, [Claim(self.tasks[0]["ID"], out_of_service=1)])
        reading = relay.Reading(self.fetch(None).nodes[0], "fresh", Report(supplies=[supply]))
        monkeypatch.setattr("swarmhook.swarm.images.best", lambda _api, present, _tasks: present)
        monkeypatch.setattr(state, "fetch", self.fetch)
        monkeypatch.setattr(services, "create", self.create)
        monkeypatch.setattr(services, "remove", self.remove)
        monkeypatch.setattr(services.time, "sleep", lambda _seconds: None)
        monkeypatch.setattr(sync, "SETTLE_SECONDS", 0)
        monkeypatch.setattr(relay, "read", lambda _api, _swarm: [reading])

    def fetch(self, _api):
        return state.build([api.node("a", {"gpu": 2})], self.services, self.tasks)

    def create(self, _api, spec):
        self.services.append(api.own_service(spec))
        self.tasks.append(api.task(self.services[-1], None, "a", {"gpu": 1}))
        return True

    def remove(self, _api, service_id):
        self.services = [service for service in self.services if service["ID"] != service_id]
        self.tasks = [task for task in self.tasks if task["ServiceID"] != service_id]
        return True


@pytest.fixture
def swarm(monkeypatch):
    return SmallSwarm(monkeypatch)


def test_way_is_made_only_once_for_a_task_that_swarm_does_not_place(swarm):
    memory = sync.Memory()
    assert sync.run(None, memory=memory).changes == ["created a placeholder for gpu=1 on a"]
    swarm.tasks.append(api.task(WORK, 2, error="no suitable node"))
    assert [change.split()[0] for change in sync.run(None, memory=memory).changes] == ["removed", "created"]
    assert sync.run(None, memory=memory).changes == []


def test_a_placeholder_that_cannot_start_is_a_problem(swarm):
    placeholder = api.placeholder("a", "gpu", 1)
    swarm.services.append(placeholder)
    swarm.tasks.append(api.task(placeholder, None, "a", state="rejected", error="No such image: busybox"))
    (problem,) = sync.run(None).problems
    assert problem.message == "a: it lacks the image of a placeholder, busybox" and "--image" in problem.fix


def test_only_an_abandoned_courier_is_removed(swarm):
    for name, sent in (("swarmhook-courier-old", 1), ("swarmhook-courier-new", 2**36), ("theirs", 1)):
        spec = services.specification(name, "courier", "busybox", [], {"swarmhook.sent": str(sent)}, [])
        swarm.services.append(api.own_service(spec))
    assert sync.run(None).changes[0] == "removed the abandoned service swarmhook-courier-old"
    assert {"id-swarmhook-courier-new", "id-theirs"} < {service["ID"] for service in swarm.services}


@pytest.mark.parametrize("name", ["", "../snapshot", ".hidden", "report.json", "a b"])
def test_a_courier_asks_only_for_an_attachment(name):
    assert courier.request_in({ROLE_LABEL: "courier", "swarmhook.file": name}) is None


@pytest.mark.parametrize("arguments", [("--image", " "), ("--image", "alpine", "--remove")])
def test_bad_arguments(machine, arguments):
    result = machine.cli("sync", *arguments)
    assert result.exit_code == 2 and "--image" in result.stderr
