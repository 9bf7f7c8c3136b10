"""A terminal in a job's container. It is Docker's own, through ssh if the container is on another machine."""

import os
import shlex
import shutil
import socket
import subprocess
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from swarmhook.base import processes
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import counted
from swarmhook.engine import client, dockerd
from swarmhook.engine.client import dig
from swarmhook.node import network
from swarmhook.swarm import state
from swarmhook.swarm.state import Node

from .job import Job

if TYPE_CHECKING:
    import docker

_SSH_SECONDS = 5


def this_node(api: "docker.APIClient", nodes: list[Node]) -> Node | None:
    """The node that this command runs on, if any. A laptop may have a node's name, so the name alone does not tell."""
    named = [node for node in nodes if node.name == os.uname().nodename]
    connected_to = dig(api.info(), "Swarm", "NodeID") if client.current_address().startswith("unix://") else None
    return next((node for node in named if node.id == connected_to or network.interface_with(node.address)), None)


@dataclass(frozen=True)
class Target:
    """A running container, and how the docker command reaches it."""

    container: str
    node: str
    host: str  # for docker's --host, or nothing for the Docker that is in use

    def docker(self, *arguments: str, is_quiet: bool = False) -> int:
        """Runs docker on our own terminal. Each argument reaches the container as it is, since no shell reads it."""
        if not shutil.which("docker"):
            raise self.unreachable(*arguments, why="this machine has no docker command").error()
        command = ["docker", *(["--host", self.host] if self.host else []), *arguments]
        hidden = subprocess.DEVNULL if is_quiet else None
        env = {name: value for name, value in os.environ.items() if name != "DOCKER_CONTEXT" or not self.host}
        with subprocess.Popen(command, stdin=hidden, stdout=hidden, stderr=hidden, env=env) as child:
            while True:
                try:
                    status = child.wait()
                    return status if status >= 0 else 128 - status
                except KeyboardInterrupt:
                    continue  # docker has had the signal too, and decides what it means
                except SystemExit:
                    child.terminate()
                    raise

    def answers(self) -> bool:
        return not self.host or self.docker("version", is_quiet=True) == 0

    def unreachable(self, *arguments: str, why: str = "") -> Problem:
        why = why or f"Docker on {self.node} cannot be reached through {self.host}"
        return Problem(why, f"log in to {self.node}, and run: {shlex.join(['docker', *arguments])}")


def target_of(api: "docker.APIClient", job: Job, rank: int = 0) -> Target:
    run = job.record.active_run
    if not run:
        raise SwarmhookError(f"the job {job.name} is {job.record.state}", f"see 'swarmhook job show {job.name}'")
    if rank >= len(run.place.nodes):
        raise SwarmhookError(f"the job {job.name} has {counted(len(run.place.nodes), 'rank')}", "they count from 0")
    tasks = [task for task in job.tasks_of(run) if task.node_id == run.place.nodes[rank] and task.state == "running"]
    if not tasks:
        raise SwarmhookError(f"the job {job.name} has no running container", f"see 'swarmhook job show {job.name}'")
    (node,) = state.build(api.nodes({"id": tasks[0].node_id}), [], []).nodes
    return Target(tasks[0].container[:12], node.name, _host_of(api, node))


def _host_of(api: "docker.APIClient", node: Node) -> str:
    if node.id == dig(api.info(), "Swarm", "NodeID"):
        return ""
    if this_node(api, [node]):
        return f"unix://{dockerd.SYSTEM_SOCKET}"
    in_use = urlsplit(client.current_address())
    user = f"{in_use.username}@" if in_use.scheme == "ssh" and in_use.username else ""
    address = f"[{node.address}]" if ":" in node.address else node.address
    return f"ssh://{user}{node.name if _ssh_knows(node.name) else address}"


def _ssh_knows(name: str) -> bool:
    """Whether the node's name leads anywhere, by this user's settings for ssh or by DNS."""
    lines = processes.run("ssh", "-G", "--", name, seconds=_SSH_SECONDS).stdout.splitlines()
    settings = {key: value for key, _, value in (line.partition(" ") for line in lines)}
    if "proxyjump" in settings or "proxycommand" in settings:
        return True
    try:
        return bool(socket.getaddrinfo(settings.get("hostname", name), None))
    except (OSError, UnicodeError):
        return False
