"""A job's output, copied to ours: what its nodes have kept, and while it runs, what Docker's log adds."""

import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from swarmhook.base import paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import listed
from swarmhook.engine import client
from swarmhook.engine.client import dig
from swarmhook.formats import times
from swarmhook.runtime import job_runs
from swarmhook.swarm import task_logs
from swarmhook.swarm.state import Task

from . import output_requests
from .job import Job
from .output_requests import Answer, Question
from .record import Run

if TYPE_CHECKING:
    import docker

_RETRY_SECONDS = 2
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")
# Docker's json-file log has this in place of each byte that is not UTF-8. Its local driver would keep them, but
# Docker reserves the right to change that one's files.
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()
_REPLACED = Problem(
    "this output may not be exactly what the job printed, because Docker's log replaces bytes that it cannot read as "
    "UTF-8",
    "have the job write such data to a file in a mounted folder",
)


@dataclass
class _Source:
    """One rank of one run. The lists are by stream."""

    prefix: bytes
    positions: list[int] = field(default_factory=lambda: [0, 0])
    last_times: list[float] = field(default_factory=lambda: [0, 0])
    is_within_a_line: list[bool] = field(default_factory=lambda: [False, False])
    is_followed: bool = False

    def write(self, stream: int, data: bytes) -> None:
        target = sys.stderr.buffer if stream else sys.stdout.buffer
        for line in _LINE.findall(data) if self.prefix else filter(None, [data]):
            target.write(line if self.is_within_a_line[stream] else self.prefix + line)
            self.is_within_a_line[stream] = not line.endswith(b"\n")
        target.flush()


class Output:
    def __init__(
        self, tell: Callable[[str, str], None], *, last_lines: int | None = None, is_new: bool = False
    ) -> None:
        """`tell` takes a message and its lead.

        A job that `is_new` has printed nothing yet, so its nodes need not be asked for what came before.
        """
        self.problems: list[Problem] = []
        self._tell = tell
        self._last_lines = last_lines
        self._is_new = is_new
        self._lock = threading.Lock()
        self._sources: dict[int, dict[str, _Source]] = {}  # by run and node
        self._finished: set[int] = set()
        self._has_told_of_replacements = False

    def copy(self, api: "docker.APIClient", job: Job, *, follow: bool) -> None:
        """Copies what is new. With `follow`, call it again and again, and once without when the job is over."""
        runs = [run for run in job.record.runs if not run.never_began]
        if self._last_lines is not None and not self._sources:
            self._finished.update(run.number for run in runs[:-1])
        for run in (run for run in runs if run.number not in self._finished):
            running = [task for task in job.tasks_of(run) if task.state == "running"]
            if follow and not run.is_settled and run == job.record.last_run:
                if running:
                    self._follow(api, job, run, running)
            elif run.end or run.started or any(task.container for task in job.tasks_of(run)):
                self._finish(api, job, run, running)

    def skip(self, run: Run) -> None:
        """For a run whose output was shown in another way."""
        self._finished.add(run.number)

    def _write(self, source: _Source, stream: int, data: bytes) -> None:
        source.write(stream, data)
        if not stream and _REPLACEMENT in data and not self._has_told_of_replacements:
            self._has_told_of_replacements = True
            self._tell(str(_REPLACED), "warning: ")

    def _sources_of(self, api: "docker.APIClient", job: Job, run: Run) -> dict[str, _Source]:
        if run.number not in self._sources:
            if sum(not each.never_began for each in job.record.runs) > 1:
                names = listed([_name_of(api, node) for node in run.place.nodes])
                self._tell(f"--- run {run.number}, on {names}", "")
            has_ranks = len(run.place.nodes) > 1
            self._sources[run.number] = {
                node: _Source(f"[{rank}] ".encode() if has_ranks else b"") for rank, node in enumerate(run.place.nodes)
            }
        return self._sources[run.number]

    def _finish(self, api: "docker.APIClient", job: Job, run: Run, running: list[Task]) -> None:
        sources = self._sources_of(api, job, run)
        with self._lock:
            self._finished.add(run.number)
        sizes = run.end.output_bytes if run.end else None
        nodes = [node for node in sources if sizes is None or sizes.get(node, [0, 0]) != sources[node].positions]
        for node_id, problem in self._fetch(api, job, run, nodes).items():
            task = next((task for task in running if task.node_id == node_id), None)
            with suppress(SwarmhookError):
                if task:  # no courier starts on a paused node, but Docker's log is there while the job runs
                    self._copy_log(api, task, sources[node_id], run, follow=False)
                    continue
            folder = f"{paths.JOBS}/{job_runs.job_folder(job.name, job.id)}/{run.number}"
            message = f"the output in {folder} on {_name_of(api, node_id)} cannot be had in full: {problem.message}"
            self.problems.append(Problem(message, problem.fix))

    def _fetch(self, api: "docker.APIClient", job: Job, run: Run, nodes: list[str]) -> dict[str, Problem]:
        """All that these nodes have kept beyond what was shown. Returns the trouble with each, by its id."""
        sources, problems = self._sources[run.number], {}
        last_lines, self._last_lines = self._last_lines, None
        ends: dict[str, list[int]] = {}
        while nodes:
            positions = {node: sources[node].positions for node in nodes}
            answers = output_requests.ask(api, Question([(job.name, job.id)], run.number, positions, last_lines), nodes)
            last_lines, nodes = None, []
            for node, answer in answers.items():
                if isinstance(answer, Problem):
                    problems[node] = answer
                    continue
                if trouble := answer.trouble or _why_nothing(answer, run, node):
                    problems[node] = Problem(trouble)
                for stream, piece in enumerate(answer.pieces[:2]):
                    self._write(sources[node], stream, piece.data)
                    sources[node].positions[stream] = piece.after
                    sources[node].last_times[stream] = times.parse_date(piece.last_time) or 0
                # Only up to where the end was at first, since a job may print faster than this can fetch.
                its_ends = ends.setdefault(node, [piece.printed for piece in answer.pieces])
                has_more = any(piece.after < end for piece, end in zip(answer.pieces, its_ends, strict=False))
                if has_more and any(piece.data for piece in answer.pieces):
                    nodes.append(node)
        return problems

    def _follow(self, api: "docker.APIClient", job: Job, run: Run, running: list[Task]) -> None:
        is_first_look = not self._sources and not self._is_new
        sources = self._sources_of(api, job, run)
        if is_first_look:
            self._fetch(api, job, run, [task.node_id for task in running if task.node_id in sources])
        for task in running:
            source = sources.get(task.node_id)
            if source and not source.is_followed:
                source.is_followed = True
                threading.Thread(target=self._keep_following, args=(task, source, run), daemon=True).start()

    def _keep_following(self, task: Task, source: _Source, run: Run) -> None:
        while run.number not in self._finished:
            with suppress(SwarmhookError, BrokenPipeError), client.connect() as api:  # as at a change of leader
                self._copy_log(api, task, source, run, follow=True)
            time.sleep(_RETRY_SECONDS)

    def _copy_log(self, api: "docker.APIClient", task: Task, source: _Source, run: Run, *, follow: bool) -> None:
        """The times of its entries tell what is new."""
        shown = list(source.last_times)
        query = {"stdout": "1", "stderr": "1", "timestamps": "1", "follow": str(int(follow))}
        if any(shown):
            query["since"] = str(int(min(filter(None, shown))))
        has_terminal = bool(dig(task.raw, "Spec", "ContainerSpec", "TTY"))
        seconds = None if follow else client.TIMEOUT_SECONDS
        for number, entry in task_logs.entries(api, task.id, query, seconds, has_terminal=has_terminal):
            stamp, _, data = entry.partition(b" ")
            stream, moment = int(number == task_logs.STDERR), times.parse_date(stamp.decode(errors="replace")) or 0
            with self._lock:
                if follow and run.number in self._finished:
                    return
                if moment > shown[stream]:
                    self._write(source, stream, data)
                    source.positions[stream] += len(data)
                    source.last_times[stream] = moment


def _why_nothing(answer: Answer, run: Run, node_id: str) -> str:
    """That a node has nothing is no trouble where the run may never have begun."""
    sizes = run.end.output_bytes if run.end else None
    if answer.pieces or not (run.started or node_id in (sizes or ())):
        return ""
    return "the node does not have it. Docker may have deleted it before it was kept, or its 14 days are over"


def _name_of(api: "docker.APIClient", node_id: str) -> str:
    names = [dig(node, "Description", "Hostname") for node in api.nodes({"id": node_id})]
    return names[0] if names else node_id
