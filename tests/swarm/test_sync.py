"""The rounds of a sync, on a stand-in swarm that books the same unit for every placeholder."""

import pytest

from swarmhook.swarm import courier, relay, services, state, sync
from swarmhook.swarm.reports import Report, Supply

from ..support import api

WORK = api.service("work", {"gpu": 1})


class MistakenSwarm:
    """As after a manager restart. Placeholders' tasks get the given ids in turn, and the running task's is "m"."""

    def __init__(self, task_ids):
        self.task_ids = iter(task_ids)
        self.services = [WORK, api.own_service(relay.specification("busybox", []))]
        self.tasks = [{**api.task(WORK, 1, "a", {"gpu": "GPU-2"}), "ID": "m"}]

    def fetch(self, _api):
        return state.build([api.node("a", {"gpu": ["GPU-1", "GPU-2"]})], self.services, self.tasks)

    def create(self, _api, spec):
        self.services.append(api.own_service(spec))
        self.tasks.append({**api.task(self.services[-1], None, "a", {"gpu": "GPU-2"}), "ID": next(self.task_ids)})
        return True

    def remove(self, _api, service_id):
        self.services = [service for service in self.services if service["ID"] != service_id]
        self.tasks = [task for task in self.tasks if task["ServiceID"] != service_id]
        return True

    def sync(self, monkeypatch):
        reading = relay.Reading(self.fetch(None).nodes[0], "fresh", Report(supplies=[Supply("gpu", 1)]))
        monkeypatch.setattr(state, "fetch", self.fetch)
        monkeypatch.setattr(services, "create", self.create)
        monkeypatch.setattr(services, "remove", self.remove)
        monkeypatch.setattr(services.time, "sleep", lambda _seconds: None)
        monkeypatch.setattr(relay, "read", lambda _api, _swarm: [reading])
        return sync.run(None)


def test_a_placeholder_is_replaced_until_swarm_would_reject_it_and_not_the_task(monkeypatch):
    swarm = MistakenSwarm("abz")
    assert swarm.sync(monkeypatch).problems == []
    assert [task["ID"] for task in swarm.tasks] == ["m", "z"]


def test_with_no_such_luck_there_is_no_placeholder_and_sync_says_so(monkeypatch):
    swarm = MistakenSwarm(f"a{number}" for number in range(100))
    (problem,) = swarm.sync(monkeypatch).problems
    assert [task["ID"] for task in swarm.tasks] == ["m"] and "--counts" in problem.fix


def test_a_placeholder_that_cannot_start_is_a_problem(monkeypatch):
    swarm, placeholder = MistakenSwarm(""), api.placeholder("a", "gpu", 1)
    swarm.services.append(placeholder)
    swarm.tasks.append(api.task(placeholder, None, "a", state="rejected", error="No such image: busybox"))
    (problem,) = swarm.sync(monkeypatch).problems
    assert problem.message == "a: it lacks the image of a placeholder, busybox" and "--image" in problem.fix


def test_only_an_abandoned_courier_is_removed(monkeypatch):
    swarm = MistakenSwarm("z")
    for name, sent in (("swarmhook-courier-old", 1), ("swarmhook-courier-new", 2**36), ("theirs", 1)):
        spec = services.specification(name, "courier", "busybox", [], {"swarmhook.sent": str(sent)}, [])
        swarm.services.append(api.own_service(spec))
    assert swarm.sync(monkeypatch).changes[0] == "removed the abandoned service swarmhook-courier-old"
    assert {"id-swarmhook-courier-new", "id-theirs"} < {service["ID"] for service in swarm.services}


@pytest.mark.parametrize("name", ["", "../snapshot", ".hidden", "report.json", "a b"])
def test_a_courier_asks_only_for_an_attachment(name):
    assert courier.request_in({state.ROLE_LABEL: "courier", "swarmhook.file": name}) is None


@pytest.mark.parametrize("arguments", [("--image", " "), ("--image", "alpine", "--remove")])
def test_bad_arguments(machine, arguments):
    result = machine.cli("sync", *arguments)
    assert result.exit_code == 2 and "--image" in result.stderr
