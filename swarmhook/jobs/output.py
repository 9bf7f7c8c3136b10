"""A job's output, copied from its tasks' logs to ours."""

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client
from swarmhook.formats import times
from swarmhook.swarm import task_logs
from swarmhook.swarm.state import Task

from .record import Job, run_of

if TYPE_CHECKING:
    import docker

_STDERR = 2
_RETRY_SECONDS = 2


class Output:
    """A followed log never ends by itself, so the rest is read once more at the end. Its times tell what is new."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[tuple[str, int], bytes] = {}  # the time of the last entry, by task and stream
        self._unfinished_lines: set[tuple[str, int]] = set()
        self._followed: set[str] = set()
        self._finished: set[str] = set()

    def follow(self, job: Job) -> None:
        """Call it again and again. Each task that has started since is followed too."""
        for task in _with_logs(job):
            if task.id not in self._followed and task.is_running:
                self._followed.add(task.id)
                threading.Thread(target=self._follow, args=(task, _prefix(job, task)), daemon=True).start()

    def finish(self, api: "docker.APIClient", job: Job, tasks: list[Task] | None = None) -> list[SwarmhookError]:
        """Copies all that these tasks have printed so far, and returns what kept any from being read."""
        errors = []
        for task in _with_logs(job) if tasks is None else tasks:
            if task.id in self._finished or not task.container:
                continue
            with self._lock:
                self._finished.add(task.id)
            try:
                self._copy(api, task, _prefix(job, task), follow=False)
            except SwarmhookError as error:
                errors.append(error)
        return errors

    def _follow(self, task: Task, prefix: bytes) -> None:
        while task.id not in self._finished:
            with suppress(SwarmhookError, BrokenPipeError), client.connect() as api:  # as at a change of leader
                self._copy(api, task, prefix, follow=True)
            time.sleep(_RETRY_SECONDS)

    def _copy(self, api: "docker.APIClient", task: Task, prefix: bytes, *, follow: bool) -> None:
        seen = {stream: moment for (owner, stream), moment in self._latest.copy().items() if owner == task.id}
        query = {"stdout": "1", "stderr": "1", "timestamps": "1", "follow": str(int(follow))}
        if seen:
            query["since"] = str(int(times.parse_date(min(seen.values()).decode()) or 0))
        for stream, entry in task_logs.entries(api, task.id, query, None if follow else client.TIMEOUT_SECONDS):
            moment, _, data = entry.partition(b" ")
            with self._lock:
                if follow and task.id in self._finished:
                    return
                if moment > seen.get(stream, b""):
                    self._latest[task.id, stream] = moment
                    self._write((task.id, stream), prefix, data)

    def _write(self, source: tuple[str, int], prefix: bytes, data: bytes) -> None:
        target = sys.stderr.buffer if source[1] == _STDERR else sys.stdout.buffer
        target.write(data if source in self._unfinished_lines else prefix + data)
        target.flush()
        if data.endswith(b"\n"):
            self._unfinished_lines.discard(source)
        else:
            self._unfinished_lines.add(source)


def _with_logs(job: Job) -> list[Task]:
    return [task for task in job.tasks if run_of(task) and task.container]


def _prefix(job: Job, task: Task) -> bytes:
    nodes = job.record.place.nodes if job.record.place else ()
    if len(nodes) < 2:
        return b""
    return f"[{nodes.index(task.node_id) if task in job.ranks and task.node_id in nodes else '?'}] ".encode()
