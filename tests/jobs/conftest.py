import pytest

from swarmhook.swarm import services

from ..support import api
from .cluster import Cluster, cards


@pytest.fixture
def cluster():
    return Cluster(a=cards("t4", 2), b=cards("l4", 1))


@pytest.fixture
def run(machine, cluster, monkeypatch):
    """Runs a command against a stand-in API that shows the cluster."""

    def create(_api, spec, _login=None):
        cluster.services[spec["Name"]] = {"ID": spec["Name"], "Spec": spec}
        return True

    def update(_api, service, spec):
        cluster.services[service.name]["Spec"] = spec
        return True

    def run(*arguments, has_monitor=True, last_node="ready", **more_replies):
        nodes = cluster.raw_nodes
        nodes[0]["ManagerStatus"] = {"Leader": True}
        nodes[-1]["Status"]["State"] = last_node
        replies = {"nodes": nodes, "services": list(cluster.services.values()), "tasks": cluster.tasks}
        replies |= {f"services/{name}": raw for name, raw in cluster.services.items()}
        replies |= {"distribution/cuda/json": {"Descriptor": {"digest": "sha256:abc"}}, **more_replies}
        reports = {name.removeprefix("id-"): report for name, report in cluster.reports.items()}
        with api.serve(machine.folder / "docker.sock", **api.with_relay(replies, reports if has_monitor else {})):
            return machine.cli(*arguments)

    monkeypatch.setattr(services, "create", create)
    monkeypatch.setattr(services, "update", update)
    machine.env.update(LOGNAME="ann", FROM_THE_SHELL="x", DOCKER_CONFIG=str(machine.folder), COLUMNS="120")
    machine.env["XDG_CACHE_HOME"] = str(machine.folder)
    return run
