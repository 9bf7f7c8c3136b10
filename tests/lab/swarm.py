"""Lab nodes on one private bridge with no route out, and a real swarm of them."""

import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import supplies
from .host import Host, wait_for

_NETWORK = "10.77.0"
# Swarm's ingress network would make a VXLAN device in the machine's kernel for each node, and no test needs it.
# While a local network has its name, Docker cannot set it up.
_INIT = f"""
set -e
local=$(docker network create ingress)
docker swarm init --advertise-addr {_NETWORK}.1 --dispatcher-heartbeat 3s
ingress() {{ docker network ls --quiet --filter scope=swarm --filter name=ingress; }}
until [ -n "$(ingress)" ]; do sleep 0.1; done
echo y | docker network rm $(ingress)
until [ -z "$(ingress)" ]; do sleep 0.1; done
docker network rm $local
"""


def on_each(nodes, action):
    """All at once."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, nodes))


@contextmanager
def hosts(cgroup_v1=False, engine=supplies.CURRENT, **cards_by_name):
    """Nodes with GPUs and a CDI spec. Nothing is installed or running on them."""
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="swarmhook-lab-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        nodes = []
        cleanup.callback(on_each, nodes, Host.halt)
        for name in cards_by_name:
            nodes.append(Host(name, folder / name, 1 if cgroup_v1 else 2, engine))
        on_each(nodes, Host.boot)
        on_each(nodes, lambda node: node.plug(cards_by_name[node.name]))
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
    """The first nodes are the managers. The very first is `manager`, and leads at the start."""

    def __init__(self, nodes, managers=1):
        self.nodes, self.managers, self.manager = nodes, nodes[:managers], nodes[0]
        on_each(nodes, Host.start_docker)
        self.manager.run(_INIT)
        for node in nodes[1:]:
            token = self.manager.run(f"docker swarm join-token -q {'manager' if node in self.managers else 'worker'}")
            address = f"{_NETWORK}.{nodes.index(node) + 1}"
            node.run(f"docker swarm join --advertise-addr {address} --token {token} {_NETWORK}.1:2377")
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
        node.restart_docker()
        self.wait_until_ready()

    @contextmanager
    def drained(self, node):
        def make(availability):
            command = f"docker node update --availability {availability} {node.name}"
            wait_for(lambda: self.manager.attempt(command).returncode == 0, "a leader to take the change")

        make("drain")
        wait_for(lambda: not node.run("docker ps -q -f label=com.docker.swarm.task.id"), "the tasks to leave")
        yield
        self.wait_until_ready()
        make("active")

    def service(self, name, *resources, image="cuda", options="", command="sleep 3600"):
        reservations = " ".join(f"--generic-resource {resource}" for resource in resources)
        usual = "--detach --no-resolve-image --stop-grace-period 1ms --restart-delay 1s"
        self.manager.run(f"docker service create --name {name} {usual} {reservations} {options} {image} {command}")

    def remove_services(self, listing):
        """The leader can remove an ended job or a placeholder that has just been listed, which fails the command."""
        command = f"{listing} | xargs -r docker service rm"
        wait_for(lambda: self.manager.attempt(command).returncode == 0, "the services to be removed")

    def remove_users_services(self):
        self.remove_services("docker service ls --format '{{.Name}}' | grep -v ^swarmhook-")

    def error_of(self, service, containing=""):
        command = f"docker service ps --no-trunc --format '{{{{.Error}}}}' {service}"

        def errors():
            return [line for line in self.manager.run(command).splitlines() if line and containing in line]

        return wait_for(errors, f"an error from {service} with '{containing}'")[0]

    def clear(self):
        self.remove_services("docker service ls -q")
        for node in self.nodes:
            wait_for(lambda node=node: not node.attempt("docker ps -aq | xargs -r docker rm -f").stdout, "no container")
