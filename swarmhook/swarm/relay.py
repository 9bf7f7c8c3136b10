"""The relay: a global service that prints each node's report, so that a manager can read it in that task's log."""

import copy
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from swarmhook.base import ids
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import brief, duration
from swarmhook.node import reports
from swarmhook.node.reports import Report

from . import images, services, state, task_logs
from .images import Image
from .state import Node, Service, Swarm, Task
from .task_logs import Line

if TYPE_CHECKING:
    import docker

NAME = services.NAME_PREFIX + "relay"
READ_SECONDS = 4.0
START_SECONDS = 20.0
_FOLLOW_SECONDS = 10.0
PRINT_SECONDS = 2
# Raise it with each change to the service. Managers replace an older relay, and leave a newer one alone.
_REVISION = 2
_REVISION_LABEL = "swarmhook.revision"
_CLOCKS_AGREE_SECONDS = 30
_LOOKS_A_SECOND = 4

# It prints the report when that changes, and again every few seconds to show that it lives. It ends if the folder is
# deleted, so that swarm starts it again on the folder that takes its place.
_SCRIPT = f"""{task_logs.SHELL_FUNCTIONS}\
file={services.REPORT_MOUNT}/{reports.FILE_NAME}
while version=$(stat -c '%h %i %s %y' {services.REPORT_MOUNT} $file 2>/dev/null); [ "${{version%% *}}" != 0 ]; do
    if [ "$version" != "$seen" ]; then
        seen=$version packed='' looks=0
        [ ! -f $file ] || packed=$(pack $file {reports.SIZE_LIMIT})
    fi
    [ $((looks % {PRINT_SECONDS * _LOOKS_A_SECOND})) != 0 ] || send "$packed"
    looks=$((looks + 1))
    sleep {1 / _LOOKS_A_SECOND}
done
"""

Condition = Literal["fresh", "stale", "silent", "no-monitor", "broken"]

NO_MONITOR = Problem("it runs no monitor", "run 'sudo swarmhook configure --monitor' there")
_NO_GPUS = Problem("it advertises no GPU, so it is not asked", "if it has one, run 'sudo swarmhook configure' there")
_CHECK_DOCKER = "check Docker on that node, and its route to the managers"
_STOPPED = Problem("the log of its relay has stopped", "check that Docker's disk there has room")
_OTHER_IMAGE = "let the node pull it, or name another image that has a shell with 'swarmhook sync --image NAME'"


@dataclass
class Reading:
    node: Node
    condition: Condition
    report: Report | None = None  # when fresh or stale
    problem: Problem | None = None  # unless fresh


@dataclass
class Gathered:
    swarm: Swarm
    readings: list[Reading]
    relay_created: bool


def find(swarm: Swarm) -> Service | None:
    return next((service for service in services.with_role(swarm, "relay") if service.name == NAME), None)


def image_of(swarm: Swarm) -> Image:
    return images.of(find(swarm))


def specification(image: Image, constraints: list[str]) -> Json:
    labels = {_REVISION_LABEL: str(_REVISION), **image.labels}
    spec = services.specification(NAME, "relay", image.reference, ["sh", "-c", _SCRIPT], labels, constraints)
    services.mount_report_folder(spec)
    return spec


def _is_left_out(node: Node) -> bool:
    """Whether the relay keeps off the node.

    A worker that advertises nothing seldom has the report folder, and swarm would try to mount it there for ever.
    """
    return not (node.resources or node.is_manager or any(task.is_running for task in tasks_on(node)))


def constraints_for(swarm: Swarm) -> list[str]:
    """The relay's constraints.

    They are used to leave nodes out, since a change restarts no task and updates no node.
    """
    return sorted(_exclusion(node) for node in swarm.nodes if _is_left_out(node))


def _exclusion(node: Node) -> str:
    return f"node.id!={node.id}"


def should_run_on(node: Node) -> bool:
    return node.is_open and not _is_left_out(node)


def _ensure(api: "docker.APIClient", swarm: Swarm, name: str | None) -> Literal["created", "updated"] | None:
    relay = find(swarm)
    tasks = [task for task in swarm.own_tasks if task.service is relay]
    image = images.best(api, Image(name, name) if name else image_of(swarm), tasks)
    wanted = specification(image, constraints_for(swarm))
    if relay is None:
        if any(service.name == NAME for service in swarm.services):
            raise SwarmhookError(f"the service {NAME} is not swarmhook's own", "remove it, or give it another name")
        return "created" if services.create(api, wanted) else None
    revision = ids.whole_number(relay.label(_REVISION_LABEL)) or 0
    if revision >= _REVISION and image == image_of(swarm) and relay.constraints == constraints_for(swarm):
        return None
    if revision > _REVISION:
        # A later release wrote it, so only what every release agrees on may change.
        wanted = copy.deepcopy(relay.raw["Spec"])
        wanted["Labels"].update(image.labels)
        wanted["TaskTemplate"]["ContainerSpec"]["Image"] = image.reference
        wanted["TaskTemplate"]["Placement"] = {"Constraints": constraints_for(swarm)}
    if services.update(api, relay, wanted):
        return "updated"
    if name and image_of(state.fetch(api)).name != name:
        raise SwarmhookError(f"another manager changed {NAME} at the same moment", "run this again")
    return None


def ensure(api: "docker.APIClient", swarm: Swarm, image: str | None = None, patience: float = 0) -> tuple[str, Swarm]:
    """Returns "created", "updated" or nothing, and the swarm afterwards. With no image, the remembered one stays."""
    done = _ensure(api, swarm, image)
    if not patience:
        return done or "", state.fetch(api) if done else swarm
    if done or not has_started(swarm):
        swarm = services.wait_until(api, has_started, patience)
    # A node may have failed for want of the very image that this manager has.
    while any(task.lacks_its_image for task in swarm.own_tasks) and _ensure(api, swarm, None):
        swarm = services.wait_until(api, has_started, patience)
    return done or "", swarm


def has_started(swarm: Swarm) -> bool:
    """Whether the relay runs, or has failed to, on every node where it should."""
    image = image_of(swarm).reference
    return all(_has_tried_to_start(node, image) for node in swarm.nodes if should_run_on(node))


def _has_tried_to_start(node: Node, image: str) -> bool:
    current = [task for task in tasks_on(node) if task.image == image]
    return any(task.is_running or task.has_failed or task.lacks_its_image for task in current)


def tasks_on(node: Node) -> list[Task]:
    """The relay's tasks on the node, the newest first."""
    tasks = [task for task in node.own_tasks if task.service.name == NAME]
    return sorted(tasks, key=lambda task: task.created, reverse=True)


def gather(api: "docker.APIClient") -> Gathered:
    """Every node's report, with the relay set up first if it is missing, or leaves out a node that now has GPUs."""
    swarm = state.fetch(api)
    relay = find(swarm)
    done = ""
    if relay is None or any(_exclusion(node) in relay.constraints for node in swarm.nodes if should_run_on(node)):
        done, swarm = ensure(api, swarm, patience=START_SECONDS)
    return Gathered(swarm, read(api, swarm), done == "created")


def read(api: "docker.APIClient", swarm: Swarm) -> list[Reading]:
    """One reading for each node, in the swarm's order. It changes nothing."""
    if find(swarm) is None:
        problem = Problem("no relay carries its report", "run 'swarmhook sync' on a manager")
        return [Reading(node, "silent", problem=problem) for node in swarm.nodes]

    too_slow = Problem(str(task_logs.too_slow(READ_SECONDS)), _CHECK_DOCKER)
    found = {node.id: Reading(node, "silent", problem=too_slow) for node in swarm.nodes}

    def read_until_sure(node: Node) -> None:
        with closing(readings_of(api, node, READ_SECONDS)) as readings:
            for reading in readings:
                found[node.id] = reading
                if reading.problem is not _STOPPED:
                    return

    task_logs.in_parallel(api, read_until_sure, swarm.nodes, READ_SECONDS + 0.5)
    return list(found.values())


class Followers:
    """For the leader's monitor: a thread for each relay, which keeps that node's latest reading."""

    def __init__(self, on_news: Callable[[], None]) -> None:
        self._on_news = on_news
        self._threads: dict[str, threading.Thread] = {}  # by the relay's task
        self._latest: dict[str, Reading] = {}

    def read(self, api: "docker.APIClient", swarm: Swarm) -> list[Reading]:
        """Like `read`, without waiting. A node is left out until its first line has come."""
        nodes = {relay.id: node for node in swarm.nodes if (relay := _running_task(node))}
        self._threads = {task: thread for task, thread in self._threads.items() if task in nodes and thread.is_alive()}
        self._latest = {task: reading for task, reading in self._latest.copy().items() if task in nodes}
        for task in nodes.keys() - self._threads.keys():
            self._threads[task] = threading.Thread(target=self._follow, args=(api, nodes[task], task), daemon=True)
            self._threads[task].start()
        return list(self._latest.copy().values())

    def stop(self) -> None:
        """Stops following. Each thread ends when its relay next prints a line."""
        self._threads, self._latest = {}, {}

    def _follow(self, api: "docker.APIClient", node: Node, task: str) -> None:
        with closing(readings_of(api, node, _FOLLOW_SECONDS)) as readings:
            for reading in readings:
                if task not in self._threads:
                    return
                before, self._latest[task] = self._latest.get(task), reading
                if not before or _news_in(before) != _news_in(reading):
                    self._on_news()


def _news_in(reading: Reading) -> object:
    return reading.condition, reading.report and (
        reading.report.supplies,
        reading.report.endings,
        reading.report.unfinished_runs,
    )


def fresh_reports(readings: list[Reading]) -> dict[str, Report]:
    """The reports that are fresh, by the id of their node."""
    return {reading.node.id: reading.report for reading in readings if reading.report and reading.condition == "fresh"}


def _running_task(node: Node) -> Task | None:
    return next((task for task in tasks_on(node) if task.is_running and node.state == "ready"), None)


def readings_of(api: "docker.APIClient", node: Node, seconds: float) -> Generator[Reading, None, None]:
    """One for each line that the node's relay prints. The last says why there are no more."""
    task = _running_task(node)
    if task is None:
        problem = why_not_running(node, tasks_on(node), "the relay")
        yield Reading(node, "no-monitor" if problem in (NO_MONITOR, _NO_GPUS) else "silent", problem=problem)
        return
    silence = Problem("its relay has printed no report", f"see 'docker service ps --no-trunc {NAME}'")
    before: tuple[Line, Reading] | None = None
    try:
        for line in task_logs.lines(api, task.id, reports.SIZE_LIMIT, seconds):
            reading = _reading(node, line, before[1].report if before and before[0].packed == line.packed else None)
            is_doubtful = not before and _looks_old(reading)
            before, silence = (line, reading), _STOPPED
            yield Reading(node, "silent", problem=_STOPPED) if is_doubtful else reading
    except task_logs.NoAnswer as error:
        silence = silence if before else Problem(error.problem.message, _CHECK_DOCKER)
    except SwarmhookError as error:
        yield _broken(node, error)
        return
    yield Reading(node, "silent", problem=silence)


def why_not_running(node: Node, tasks: list[Task], service: str) -> Problem:
    """Why a service of ours does not run on the node. `tasks` are its tasks there, the newest first."""
    if node.state != "ready":
        return Problem(f"it is {node.state}", _CHECK_DOCKER)
    if _is_left_out(node) and not node.closed_as:
        return _NO_GPUS
    if node.closed_as:
        return Problem(f"it is {node.closed_as}, so swarm does not start {service} there", "run this on that node")
    error = next((task.error for task in tasks if task.has_failed or task.lacks_its_image), "")
    if reports.FOLDER in error:
        return NO_MONITOR  # only a monitor makes that folder
    if any(task.lacks_its_image for task in tasks if task.error == error):
        return Problem(f"it lacks the image of {service}, {tasks[0].service.image}", _OTHER_IMAGE)
    if error:
        fix = f"see 'docker service ps --no-trunc {tasks[0].service.name}'"
        return Problem(f"{service} failed there: {brief(error, 300)}", fix)
    return Problem(f"{service} has not started there yet", "run 'swarmhook sync', which waits for it")


def _reading(node: Node, line: Line, known: Report | None) -> Reading:
    if not line.packed:
        return Reading(node, "no-monitor", problem=NO_MONITOR)
    try:
        report = known or reports.parse(line.unpack(reports.SIZE_LIMIT))
    except SwarmhookError as error:
        return _broken(node, error)
    # Both times come from the node's own count since it booted, so no two clocks need agree.
    report = replace(report, node=node.name, age=max(line.uptime - report.uptime, 0))
    if report.age > reports.STALE_SECONDS:
        fix = "see 'systemctl status swarmhook-monitor' there"
        return Reading(node, "stale", report, Problem(f"its last report is {duration(report.age)} old", fix))
    return Reading(node, "fresh", report)


def _broken(node: Node, error: SwarmhookError) -> Reading:
    fix = error.problem.fix or f"start the relay afresh with 'docker service update --force {NAME}'"
    return Reading(node, "broken", problem=Problem(error.problem.message, fix))


def _looks_old(reading: Reading) -> bool:
    """Whether the line's time is far behind ours.

    Either a clock is wrong or the log has stopped, and only the next line tells which.
    """
    report = reading.report if reading.condition == "fresh" else None
    return bool(report and abs(time.time() - report.written - report.age) > _CLOCKS_AGREE_SECONDS)
