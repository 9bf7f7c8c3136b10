"""The relay: a global service that prints each node's report, so that a manager can read it in that task's log."""

import copy
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from swarmhook.runtime import ids
from swarmhook.runtime.errors import Problem, SwarmhookError, brief

from . import reports, services, state, task_logs
from .reports import Report
from .state import Json, Node, Service, Swarm, Task
from .task_logs import Line

if TYPE_CHECKING:
    import docker

NAME = services.NAME_PREFIX + "relay"
STALE_SECONDS = 60
READ_SECONDS = 4.0
START_SECONDS = 20.0
PRINT_SECONDS = 2
# Raise it with each change to the service. Managers replace an older relay, and leave a newer one alone.
_REVISION = 1
_REVISION_LABEL = "swarmhook.revision"
_CLOCKS_AGREE_SECONDS = 30
_USUAL_ENTRIES = 2

# It ends if the folder is deleted, so that swarm starts it again on the folder that takes its place.
_SCRIPT = f"""{task_logs.SHELL_FUNCTIONS}\
file={services.REPORT_MOUNT}/{reports.FILE_NAME}
while [ "$(stat -c %h {services.REPORT_MOUNT})" != 0 ]; do
    version=$(stat -c '%i %s %y' $file 2>/dev/null)
    if [ -z "$version" ]; then
        packed=
    elif [ "$version" != "$seen" ]; then
        packed=$(pack $file {reports.SIZE_LIMIT})
    fi
    seen=$version
    send "$packed"
    sleep {PRINT_SECONDS}
done
"""

Condition = Literal["fresh", "stale", "silent", "no-monitor", "broken"]

NO_MONITOR = Problem("it runs no monitor", "run 'sudo systemctl enable --now swarmhook-monitor' there")
_NO_GPUS = Problem("it advertises no GPU, so it is not asked", "if it has one, run 'sudo swarmhook doctor' there")
_CHECK_DOCKER = "check Docker on that node, and its route to the managers"
_OTHER_IMAGE = "let the node pull it, or name another image that has a shell with 'swarmhook sync --image NAME'"


@dataclass
class Reading:
    node: Node
    condition: Condition
    report: Report | None = None  # when fresh or stale
    age: int | None = None  # in seconds
    problem: Problem | None = None  # unless fresh


@dataclass
class Gathered:
    swarm: Swarm
    readings: list[Reading]
    relay_created: bool


def find(swarm: Swarm) -> Service | None:
    return next((service for service in services.with_role(swarm, "relay") if service.name == NAME), None)


def image_of(swarm: Swarm) -> str:
    """The relay's own specification is where the swarm remembers the choice."""
    relay = find(swarm)
    return relay.image if relay else services.DEFAULT_IMAGE


def specification(image: str, constraints: list[str]) -> Json:
    labels = {_REVISION_LABEL: str(_REVISION)}
    spec = services.specification(NAME, "relay", image, ["sh", "-c", _SCRIPT], labels, constraints)
    services.mount_report_folder(spec)
    return spec


def _is_left_out(node: Node) -> bool:
    """A worker that advertises nothing seldom has the folder, and swarm would try to mount it there for ever."""
    return not (node.offers or node.is_manager or any(task.is_running for task in _relay_tasks(node)))


def constraints_for(swarm: Swarm) -> list[str]:
    """Changing these restarts no task of the relay, and updates no node."""
    return sorted(_exclusion(node) for node in swarm.nodes if _is_left_out(node))


def _exclusion(node: Node) -> str:
    return f"node.id!={node.id}"


def should_run_on(node: Node) -> bool:
    return node.is_open and not _is_left_out(node)


def ensure(api: "docker.APIClient", swarm: Swarm, image: str | None = None) -> Literal["created", "updated"] | None:
    """Says what it had to do. With no image, the one that is remembered stays."""
    relay = find(swarm)
    wanted = specification(image or image_of(swarm), constraints_for(swarm))
    if relay is None:
        if any(service.name == NAME for service in swarm.services):
            raise SwarmhookError(f"the service {NAME} is not swarmhook's own", "remove it, or give it another name")
        return "created" if services.create(api, wanted) else None

    revision = ids.whole_number(relay.label(_REVISION_LABEL)) or 0
    has_other_image = image not in (None, relay.image)
    if revision >= _REVISION and not has_other_image and relay.constraints == constraints_for(swarm):
        return None
    if revision > _REVISION:
        # A later release wrote it, so only what every release agrees on may change.
        wanted = copy.deepcopy(relay.raw["Spec"])
        wanted["TaskTemplate"]["ContainerSpec"]["Image"] = image or relay.image
        wanted["TaskTemplate"]["Placement"] = {"Constraints": constraints_for(swarm)}
    if services.update(api, relay, wanted):
        return "updated"
    if has_other_image and image_of(state.fetch(api)) != image:
        raise SwarmhookError(f"another manager changed {NAME} at the same moment", "run this again")
    return None


def has_started(swarm: Swarm) -> bool:
    """Whether the relay runs, or has failed to, on every node where it should."""
    image = image_of(swarm)
    return all(_has_tried_to_start(node, image) for node in swarm.nodes if should_run_on(node))


def _has_tried_to_start(node: Node, image: str) -> bool:
    current = [task for task in _relay_tasks(node) if state.dig(task.raw, "Spec", "ContainerSpec", "Image") == image]
    return any(task.is_running or task.has_failed for task in current)


def _relay_tasks(node: Node) -> list[Task]:
    """The newest first."""
    tasks = [task for task in node.own_tasks if task.service.name == NAME]
    return sorted(tasks, key=lambda task: task.created, reverse=True)


def gather(api: "docker.APIClient") -> Gathered:
    """Every node's report, with the relay set up first if it is missing, or leaves out a node that now has GPUs."""
    swarm = state.fetch(api)
    relay = find(swarm)
    created = False
    if relay is None or any(_exclusion(node) in relay.constraints for node in swarm.nodes if should_run_on(node)):
        created = ensure(api, swarm) == "created"
        swarm = services.wait_until(api, has_started, START_SECONDS)
    return Gathered(swarm, read(api, swarm), created)


def read(api: "docker.APIClient", swarm: Swarm) -> list[Reading]:
    """One reading for each node, in the swarm's order. It changes nothing."""
    if find(swarm) is None:
        problem = Problem("no relay carries its report", "run 'swarmhook sync' on a manager")
        return [Reading(node, "silent", problem=problem) for node in swarm.nodes]
    found = task_logs.in_parallel(api, lambda node: _read_node(api, node), swarm.nodes, READ_SECONDS + 0.5)
    too_slow = Problem(str(task_logs.too_slow(READ_SECONDS)), _CHECK_DOCKER)
    return [
        reading or Reading(node, "silent", problem=too_slow) for node, reading in zip(swarm.nodes, found, strict=True)
    ]


def fresh_reports(readings: list[Reading]) -> dict[str, Report]:
    """By the id of their node."""
    return {reading.node.id: reading.report for reading in readings if reading.report and reading.condition == "fresh"}


def _read_node(api: "docker.APIClient", node: Node) -> Reading:
    tasks = _relay_tasks(node)
    running = next((task for task in tasks if task.is_running), None)
    if running is None or node.state != "ready":
        problem = why_not_running(node, tasks, "the relay")
        return Reading(node, "no-monitor" if problem in (NO_MONITOR, _NO_GPUS) else "silent", problem=problem)
    try:
        return _read_task(api, node, running)
    except task_logs.NoAnswer as error:
        return Reading(node, "silent", problem=Problem(error.problem.message, error.problem.fix or _CHECK_DOCKER))
    except SwarmhookError as error:
        fix = error.problem.fix or f"start the relay afresh with 'docker service update --force {NAME}'"
        return Reading(node, "broken", problem=Problem(error.problem.message, fix))


def why_not_running(node: Node, tasks: list[Task], service: str) -> Problem:
    """`tasks` are those of a service of ours on the node, the newest first."""
    if node.state != "ready":
        return Problem(f"it is {node.state}", _CHECK_DOCKER)
    if _is_left_out(node):
        return _NO_GPUS
    if node.availability != "active":
        closed = "drained" if node.availability == "drain" else "paused"
        return Problem(
            f"it is {closed}, so swarm does not start {service} there", "run 'swarmhook status' on that node"
        )
    error = next((task.error for task in tasks if task.has_failed), "")
    if reports.FOLDER in error:
        return NO_MONITOR  # only a monitor makes that folder
    if "No such image" in error:
        return Problem(f"it lacks the image of {service}, {tasks[0].service.image}", _OTHER_IMAGE)
    if error:
        fix = f"see 'docker service ps --no-trunc {tasks[0].service.name}'"
        return Problem(f"{service} failed there: {brief(error, 300)}", fix)
    return Problem(f"{service} has not started there yet", "run 'swarmhook sync', which waits for it")


def _read_task(api: "docker.APIClient", node: Node, task: Task) -> Reading:
    line = _last_line(api, task)
    if not line.packed:
        return Reading(node, "no-monitor", problem=NO_MONITOR)
    report = reports.parse(line.unpack(reports.SIZE_LIMIT))
    # Both times come from the node's own count since it booted, so no two clocks need agree.
    age = max(line.uptime - report.uptime, 0)
    if age > STALE_SECONDS:
        fix = "see 'systemctl status swarmhook-monitor' there"
        return Reading(node, "stale", report, age, Problem(f"its last report is {_duration(age)} old", fix))
    if abs(time.time() - (report.written + age)) > _CLOCKS_AGREE_SECONDS:
        _require_growth(api, task, line)
    return Reading(node, "fresh", report, age)


def _last_line(api: "docker.APIClient", task: Task) -> Line:
    line = task_logs.last_line(api, task.id, _USUAL_ENTRIES, READ_SECONDS)
    if line:
        return line
    # The report is long, or the relay has only just started.
    for pause in (0, 1):
        time.sleep(pause)
        line = task_logs.last_line(api, task.id, task_logs.entries_for(reports.SIZE_LIMIT), READ_SECONDS)
        if line:
            return line
    raise task_logs.NoAnswer("its relay has printed no report", f"see 'docker service ps --no-trunc {NAME}'")


def _require_growth(api: "docker.APIClient", task: Task, line: Line) -> None:
    """A line that looks old has either a wrong clock behind it, or a log that has stopped, as on a full disk."""
    time.sleep(PRINT_SECONDS + 1)
    if _last_line(api, task).uptime == line.uptime:
        raise task_logs.NoAnswer("the log of its relay has stopped", "check that Docker's disk there has room")


def _duration(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    if seconds < 7200:
        return f"{seconds // 60} min"
    return f"{seconds // 3600} h"
