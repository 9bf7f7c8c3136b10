"""A courier: a short-lived global service that prints one attachment from each node's report folder, once.

The relay repeats a report every few seconds, so whatever is large or seldom wanted travels this way.
"""

import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmhook.base import files, ids, limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.labels import NODE_LABEL, ROLE_LABEL
from swarmhook.base.shapes import Json
from swarmhook.base.words import quoted
from swarmhook.engine import containers
from swarmhook.node import reports

from . import relay, services, state, task_logs
from .state import Node, Service, Swarm, Task

if TYPE_CHECKING:
    import docker

READ_SECONDS = 10.0
_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_FILE_LABEL = "swarmhook.file"
_QUESTION_LABEL = "swarmhook.question"
_SENT_LABEL = "swarmhook.sent"
_ABANDONED_SECONDS = 3600
_START_SECONDS = 10
_NO_REPORT = 3
_NO_FILE = 4

# Its arguments are the name of the file, and how many seconds to wait for it.
_SCRIPT = f"""{task_logs.SHELL_FUNCTIONS}\
cd {services.REPORT_MOUNT}
[ -f {reports.FILE_NAME} ] || exit {_NO_REPORT}
left=$(($2 * 5))
until [ -f "$1" ]; do
    [ "$left" -gt 0 ] || exit {_NO_FILE}
    left=$((left - 1))
    sleep 0.2
done
send "$(pack "$1" {reports.ATTACHMENT_LIMIT})"
"""


@dataclass
class Request:
    name: str
    question: str
    node_id: str = ""  # of the node that is asked


@dataclass
class Delivery:
    node: Node
    data: bytes | None = None
    problem: Problem | None = None  # when there is no data


def request_in(labels: Mapping[str, str]) -> Request | None:
    """What a container with these labels waits for, if it is a courier."""
    name = labels.get(_FILE_LABEL, "")
    if labels.get(ROLE_LABEL) != "courier" or not _is_attachment(name):
        return None
    return Request(name, labels.get(_QUESTION_LABEL, ""), labels.get(NODE_LABEL, ""))


def _is_attachment(name: str) -> bool:
    return bool(_FILE_NAME.fullmatch(name)) and name != reports.FILE_NAME


def waiting_here(root: str) -> list[Request]:
    """What the couriers on this node wait for."""
    return list(filter(None, (request_in(container.labels) for container in containers.live(root).values())))


def answer(
    root: str, requests: list[Request], prefix: str, answer_to: Callable[[Request], bytes], *, is_secret: bool = False
) -> None:
    """Answers the new requests for files with this prefix, and removes the answers that no courier waits for."""
    folder = root + reports.FOLDER
    requests = [request for request in requests if request.name.startswith(prefix)]
    answered = {name for name in files.names_in(folder) if name.startswith(prefix)}
    for name in answered - {request.name for request in requests}:
        files.remove(f"{folder}/{name}")
    for request in requests:
        if request.name not in answered:
            reports.write_attachment(root, request.name, answer_to(request), services.NOBODY if is_secret else None)


def fetch(
    api: "docker.APIClient", name: str, question: str = "", seconds: int = 40, only: Collection[str] | None = None
) -> list[Delivery]:
    """One delivery for each node, or `only` for those with these ids.

    The courier waits that long for the file, so a monitor can write it in answer.
    """
    if not _is_attachment(name):
        raise SwarmhookError(f"{quoted(name)} cannot be the name of an attachment")
    service_name = f"{services.NAME_PREFIX}courier-{secrets.token_hex(4)}"

    def tasks_on(node: Node) -> list[Task]:
        return [task for task in node.own_tasks if task.service.name == service_name]

    def asked(swarm: Swarm) -> list[Node]:
        return [node for node in swarm.nodes if only is None or node.id in only]

    def has_finished(swarm: Swarm) -> bool:
        return all(any(task.has_ended for task in tasks_on(node)) for node in asked(swarm) if relay.should_run_on(node))

    swarm = state.fetch_own(api)
    passed_over = [f"node.id!={node.id}" for node in swarm.nodes if only is not None and node.id not in only]
    services.create(api, _specification(swarm, service_name, Request(name, question), seconds, passed_over))
    try:
        nodes = asked(services.wait_until(api, has_finished, seconds + _START_SECONDS, only_own=True))
        found = task_logs.in_parallel(api, lambda node: _collect(api, node, tasks_on(node)), nodes, READ_SECONDS + 1)
    finally:
        services.remove(api, service_name)
    too_slow = task_logs.too_slow(READ_SECONDS).problem
    return [delivery or Delivery(node, problem=too_slow) for node, delivery in zip(nodes, found, strict=True)]


def _specification(swarm: Swarm, service_name: str, request: Request, seconds: int, constraints: list[str]) -> Json:
    labels = {_FILE_LABEL: request.name, _QUESTION_LABEL: request.question, _SENT_LABEL: str(int(time.time()))}
    command = ["sh", "-c", _SCRIPT, "courier", request.name, str(seconds)]
    constraints = [*relay.constraints_for(swarm), *constraints]
    spec = services.specification(
        service_name, "courier", relay.image_of(swarm).reference, command, labels, constraints
    )
    services.mount_report_folder(spec)
    spec["TaskTemplate"]["RestartPolicy"] = {"Condition": "none"}
    spec["TaskTemplate"]["LogDriver"] = services.log_driver(megabytes=8)
    return spec


def _collect(api: "docker.APIClient", node: Node, tasks: list[Task]) -> Delivery:
    done = next((task for task in tasks if task.state == "complete"), None)
    if done is None:
        return Delivery(node, problem=_why_missing(node, tasks))
    try:
        with closing(task_logs.lines(api, done.id, reports.ATTACHMENT_LIMIT, READ_SECONDS, tail="all")) as lines:
            line = next(lines, None)
        if line is None:
            raise SwarmhookError("its courier printed nothing", "check that Docker's disk there has room")
        data = line.unpack(reports.ATTACHMENT_LIMIT)
        if len(data) > reports.ATTACHMENT_LIMIT:
            raise limits.too_large("its answer", reports.ATTACHMENT_LIMIT)
    except SwarmhookError as error:
        return Delivery(node, problem=error.problem)
    return Delivery(node, data)


def _why_missing(node: Node, tasks: list[Task]) -> Problem:
    exit_codes = [task.exit_code for task in tasks]
    if _NO_REPORT in exit_codes:
        return relay.NO_MONITOR
    if _NO_FILE in exit_codes:
        return Problem("its monitor did not answer", "see 'systemctl status swarmhook-monitor' there")
    return relay.why_not_running(node, tasks, "the courier")


def abandoned(swarm: Swarm) -> list[Service]:
    """The couriers whose command was killed before it could remove them."""
    couriers = services.with_role(swarm, "courier")
    return [service for service in couriers if time.time() - _sent(service) > _ABANDONED_SECONDS]


def _sent(service: Service) -> int:
    return ids.whole_number(service.label(_SENT_LABEL)) or 0
