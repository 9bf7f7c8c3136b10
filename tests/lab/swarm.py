"""Lab nodes on one private bridge with no route out, and a real swarm of them."""

import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .host import Host, wait_for

_NETWORK = "10.77.0"


@contextmanager
def hosts(**cards_by_name):
    """Nodes with GPUs and a CDI spec. Nothing is installed or running on them."""
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="swarmhook-lab-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        nodes = []
        for name, cards in cards_by_name.items():
            nodes.append(Host(name, folder / name))
            cleanup.callback(nodes[-1].halt)
            nodes[-1].plug(cards)
        first = nodes[0]
        first.run("ip link add eth0 type bridge")
        for number, node in enumerate(nodes, 1):
            if node is not first:
                link = f"ip link add to{number} netns {first.pid} type veth peer eth0 netns {node.pid}"
                subprocess.run(link.split(), check=True)
                first.run(f"ip link set to{number} master eth0 up")
            node.run(f"ip address add {_NETWORK}.{number}/24 dev eth0 && ip link set eth0 up")
        yield nodes


class Swarm:
    """The first node is the manager."""

    def __init__(self, nodes):
        self.nodes, self.manager = nodes, nodes[0]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Host.start_docker, nodes))
        self.manager.run(f"docker swarm init --advertise-addr {_NETWORK}.1 --dispatcher-heartbeat 3s")
        token = self.manager.run("docker swarm join-token -q worker")
        for worker in nodes[1:]:
            worker.run(f"docker swarm join --token {token} {_NETWORK}.1:2377")
        self.wait_until_ready()

    def wait_until_ready(self):
        """Until the manager knows each node as that node's own Docker describes it."""

        def is_current(node):
            info = json.loads(node.run("docker info --format '{{json .}}'"))
            seen = json.loads(self.manager.attempt(f"docker node inspect {node.name}").stdout or "[]")
            if not seen or seen[0]["Status"]["State"] != "ready" or info["Swarm"]["LocalNodeState"] != "active":
                return False
            offered = seen[0]["Description"]["Resources"].get("GenericResources")
            return sorted(map(str, offered or ())) == sorted(map(str, info["GenericResources"] or ()))

        wait_for(lambda: all(map(is_current, self.nodes)), "the nodes to be ready")

    def restart(self, node):
        node.run("systemctl restart docker")
        self.wait_until_ready()

    def service(self, name, *resources, image="cuda", options="", command="sleep 3600"):
        reservations = " ".join(f"--generic-resource {resource}" for resource in resources)
        usual = "--detach --no-resolve-image --stop-grace-period 1ms --restart-delay 1s"
        self.manager.run(f"docker service create --name {name} {usual} {reservations} {options} {image} {command}")

    def error_of(self, service, containing=""):
        command = f"docker service ps --no-trunc --format '{{{{.Error}}}}' {service}"

        def errors():
            return [line for line in self.manager.run(command).splitlines() if line and containing in line]

        return wait_for(errors, f"an error from {service} with '{containing}'")[0]

    def clear(self):
        self.manager.run("docker service ls -q | xargs -r docker service rm")
        for node in self.nodes:
            wait_for(lambda node=node: not node.attempt("docker ps -aq | xargs -r docker rm -f").stdout, "no container")
