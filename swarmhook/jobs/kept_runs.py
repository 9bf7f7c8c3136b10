"""The runs of jobs that a node keeps. Its monitor copies each one's output, and records how it ended."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from swarmhook.base import events, files, ids, limits, paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Lease
from swarmhook.engine import client, containers, dockerd
from swarmhook.engine.containers import Container
from swarmhook.engine.daemon_json import RUNTIME_NAME
from swarmhook.formats import store, times
from swarmhook.node.cards import Card
from swarmhook.node.reports import Ending, run_key
from swarmhook.runtime import job_runs, leases, snapshot

from .kept_output import STREAMS, Copier, Progress
from .record import KEPT_SECONDS

_STATE_FILE = "state.json"
_BYTES_AT_A_TIME = 8 * limits.MIB
_SAVE_SECONDS = 5
_EVENTS_SEARCHED = 200
# Enough for the leader to hear of each, since it starts no job here until it has had a report.
_LEAST_ENDINGS = 64
_MOST_ENDINGS = 600
# People send these to a job that is to go on, as when they ask it for a checkpoint.
_HARMLESS_SIGNALS = {str(each.value) for each in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)}


@dataclass(frozen=True)
class _Start:
    """As `runtime.job_runs` writes it."""

    job: str
    run: int
    container: str
    task: str
    units: list[str]
    boot: str
    docker_pid: int = 0


@dataclass
class State:
    progress: Progress = field(default_factory=Progress)
    ending: Ending | None = None


_START = store.Format(_Start, opens_later_versions=True)
_STATE = store.Format(State, opens_later_versions=True)


def _stored_state(folder: str) -> State:
    path = f"{folder}/{_STATE_FILE}"
    data = files.read_if_present(path, limits.STATE_FILE)
    return State() if data is None else _STATE.decode(data, path)


class _UnfinishedRun:
    def __init__(self, root: str, data_root: str, link: str) -> None:
        self.folder = os.path.realpath(link)
        start_file = f"{self.folder}/{job_runs.START_FILE}"
        self.start = _START.decode(files.read(start_file, limits.STATE_FILE), start_file)
        self.key = run_key(self.start.job, self.start.run)
        self.state = _stored_state(self.folder)
        self.failure: Ending | None = None  # it awaits the driver's word on its cards
        self.is_finished = False
        self.copier = Copier(self.folder, data_root, self.start.container, self.state.progress)
        self._root, self._data_root, self._link = root, data_root, link
        self._seen: object = None
        self._saved = time.monotonic()

    def attend(self) -> bool:
        """Says whether there is more to copy. Docker has closed the log by the time that it records the end."""
        record = f"{self._data_root}/containers/{self.start.container}/config.v2.json"
        seen = snapshot.stamp(record), snapshot.stamp(job_runs.docker_log(self._data_root, self.start.container))
        if seen == self._seen and not self.state.ending:
            return False
        container = containers.on_disk(self._data_root, self.start.container)
        if container and not container.started and container.exit_code and not self._was_start_cut_off(container):
            self._finish()
            shutil.rmtree(self.folder, ignore_errors=True)  # it never began
            return False
        if not self.state.ending and not self.failure and (ending := self._ending(container)):
            if ending.status and not ending.was_stopped:
                self.failure = ending
            else:
                self.state.ending = ending
        is_all = self.copier.copy(_BYTES_AT_A_TIME)
        if is_all and self.state.ending:
            self._keep(self.state.ending, container)
        elif self.copier.must_be_stored or time.monotonic() - self._saved > _SAVE_SECONDS:
            self._save()
        # A start that is cut off changes neither file, so a container is read each time until it has started.
        self._seen = seen if is_all and container and container.started else None
        return not is_all

    def _ending(self, container: Container | None) -> Ending | None:
        """How the run ended, or None while it runs."""
        has_rebooted = self.start.boot != job_runs.boot_id()
        has_ended = bool(container and container.started and not container.is_running)
        if container and not has_ended and not has_rebooted and not self._was_start_cut_off(container):
            return None
        status = container.exit_code if container and has_ended else None
        if has_rebooted and status == containers.FOUND_DEAD:
            status = None
        evictions = events.recent(self._root, _EVENTS_SEARCHED, only="evicted")
        was_evicted = any(each["container"] == self.start.container for each in evictions)
        # Whatever was cut off by a reboot has not ended by itself, whichever status swarm then shows.
        was_stopped = self._was_told_to_stop(container) or (has_rebooted and status is None and bool(container))
        return Ending(self.start.task, "", was_evicted and was_stopped, self.key, status, was_stopped)

    def _was_start_cut_off(self, container: Container) -> bool:
        """Whether Docker ended before it had recorded the start. The command may have begun all the same."""
        return not container.started and bool(self.start.docker_pid) and leases.has_ended(self.start.docker_pid)

    def _was_told_to_stop(self, container: Container | None) -> bool:
        noted = files.read_if_present(f"{self.folder}/{job_runs.SIGNALS_FILE}", limits.STATE_FILE)
        if noted is not None:
            signals = set(noted.decode(errors="replace").split())
            has_own_signal = not container or container.has_own_stop_signal
            return has_own_signal or not signals or not signals <= _HARMLESS_SIGNALS
        if not container:
            return False
        return container.was_signalled or (not self._are_signals_noted(container) and self._has_docker_gone(container))

    def _are_signals_noted(self, container: Container) -> bool:
        """Whether the front script notes this container's signals. It does not under --hook, or before format 4."""
        script = files.read_if_present(self._root + paths.RUNTIME_FRONT, limits.MIB) or b""
        return container.runtime == RUNTIME_NAME and paths.UNFINISHED_RUNS.encode() in script

    def _has_docker_gone(self, container: Container) -> bool:
        """Whether the dockerd that started the container is stopping, or has been replaced."""
        process = dockerd.current(self._root).process
        with suppress(OSError):
            if process and process.pid_file and os.path.getmtime(process.pid_file) > (container.started or 0):
                return True
        return client.local_info(self._root) is None

    def _keep(self, ending: Ending, container: Container | None) -> None:
        if ending.output_bytes is None:
            if not container:
                self.copier.note_a_missing_end()
            elif container.started and not container.has_json_log:
                self._copy_through_docker()
        self.state.ending = replace(ending, output_bytes=[stream.printed for stream in self.state.progress.streams])
        self._save()
        self._finish()

    def _copy_through_docker(self) -> None:
        """Copies the output by Docker's API, for a job that release 0.3 started with its node's usual log driver."""
        try:
            with client.connect(self._root, local=True) as api:
                for name in STREAMS:
                    pieces = api.logs(self.start.container, name == "stdout", name == "stderr", stream=True)
                    self.copier.append(name, pieces)
        except SwarmhookError as error:
            self.copier.note_gap(error.problem.message)

    def _save(self) -> None:
        self.copier.sync()
        files.replace(f"{self.folder}/{_STATE_FILE}", _STATE.encode(self.state), durable=True)
        self._saved, self.copier.must_be_stored = time.monotonic(), False

    def _finish(self) -> None:
        self.copier.close()
        files.remove(self._link)
        self.is_finished = True


class KeptRuns:
    """The monitor's threads share one, under its lock."""

    def __init__(self, root: str) -> None:
        self.lock = threading.RLock()
        self.problems: list[Problem] = []
        self._root = root
        self._unfinished: dict[str, _UnfinishedRun] = {}  # by container
        self._endings: list[Ending] | None = None  # of the finished runs, the oldest first
        self._next_expiry = 0.0

    def adopt_containers(self, live: list[Lease]) -> None:
        """Begins the folders of the jobs that started under release 0.3, whose runtime made none."""
        data_root = containers.data_root(self._root)
        units = {lease["container"]: lease["units"] for lease in live}
        for each in containers.all_on_disk(data_root):
            if each.started:
                with suppress(SwarmhookError):  # as a rule, it has its folder
                    job_runs.begin(self._root, data_root, each.id, each.labels, units.get(each.id, []))

    def attend(self) -> bool:
        """Says whether there is more to copy."""
        has_more, problems = False, []
        for run in self._runs():
            with self.lock:
                try:
                    has_more |= run.attend()
                except OSError as error:
                    problems.append(files.write_error(run.folder, error).problem)
                except SwarmhookError as error:
                    problems.append(error.problem)
                if run.is_finished:
                    self._note_finished(run)
        self.problems = problems
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + times.HOUR
            self._remove_expired()
        return has_more

    def _runs(self) -> list[_UnfinishedRun]:
        with self.lock:
            if self._endings is None:
                self._endings = self._stored_endings()
            folder = self._root + paths.UNFINISHED_RUNS
            names = files.names_in(folder)
            for name in self._unfinished.keys() - set(names):
                self._unfinished.pop(name).copier.close()
            for name in set(names) - self._unfinished.keys():
                try:
                    link = f"{folder}/{name}"
                    self._unfinished[name] = _UnfinishedRun(self._root, containers.data_root(self._root), link)
                except SwarmhookError:
                    files.remove(link)  # someone has deleted or damaged its folder
            return list(self._unfinished.values())

    def _note_finished(self, run: _UnfinishedRun) -> None:
        self._unfinished.pop(run.start.container, None)
        if run.state.ending:
            self._endings = [*(self._endings or ()), run.state.ending][-_MOST_ENDINGS:]

    def _state_files(self) -> list[tuple[float, str]]:
        """Each run's folder, with the time at which its state was last stored. The oldest comes first."""
        found = []
        for job in (name for name in files.names_in(self._root + paths.JOBS) if not name.startswith(".")):
            for run in files.names_in(folder := f"{self._root}{paths.JOBS}/{job}"):
                with suppress(OSError):
                    found.append((os.path.getmtime(f"{folder}/{run}/{_STATE_FILE}"), f"{folder}/{run}"))
        return sorted(found)

    def _stored_endings(self) -> list[Ending]:
        endings = []
        for _, folder in self._state_files()[-_MOST_ENDINGS:]:
            with suppress(SwarmhookError):
                endings.append(_stored_state(folder).ending)
        return list(filter(None, endings))

    def _remove_expired(self) -> None:
        """Removes old runs, a day later than their jobs' records, whose times are by another clock."""
        in_use = {run.folder for run in self._runs()}
        for stored, folder in self._state_files():
            if time.time() - stored > KEPT_SECONDS + times.DAY and os.path.realpath(folder) not in in_use:
                shutil.rmtree(folder, ignore_errors=True)
        for job in files.names_in(self._root + paths.JOBS):
            with suppress(OSError):
                if time.time() - os.path.getmtime(folder := f"{self._root}{paths.JOBS}/{job}") > times.HOUR:
                    os.rmdir(folder)  # only if it is empty

    def unjudged(self) -> list[_UnfinishedRun]:
        return [run for run in self._unfinished.copy().values() if run.failure]

    def judge(self, runs: list[_UnfinishedRun], cards: Mapping[str, Card]) -> None:
        """Ends these failed runs, naming a failed card as the cause. `cards` is from after the runs had failed."""
        for run in runs:
            held = [cards[gpu] for gpu in ids.gpus_of(run.start.units) if gpu in cards]
            faults = [f"{card.name} failed: {card.reason}" for card in held if card.state == "failed"]
            with self.lock:
                if run.failure:
                    run.state.ending, run.failure = replace(run.failure, fault=faults[0] if faults else ""), None

    def for_report(self, slots: int) -> tuple[list[Ending], list[str]]:
        """The latest endings, and the keys of the runs that have none yet. `slots` jobs can end here at once."""
        with self.lock:
            runs = self._runs()
            endings = [*(self._endings or ())[-(_LEAST_ENDINGS + slots) :]]
            endings += [run.state.ending for run in runs if run.state.ending]
            return endings, sorted(run.key for run in runs if not run.state.ending)

    def state_of(self, folder: str) -> State | None:
        """The run's state, after copying all that has been printed.

        The caller must have the lock, so that the files match it.
        """
        for run in self._runs():
            if run.folder == os.path.realpath(folder):
                run.attend()
                return run.state
        return _stored_state(folder) if os.path.exists(f"{folder}/{_STATE_FILE}") else None
