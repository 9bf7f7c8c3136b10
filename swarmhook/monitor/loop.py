"""The monitor. The driver, doctor's checks and the swarm can each take many seconds, so each has a thread.

The report is written from whatever has come in, and so stays fresh while one of them hangs.
"""

import os
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from swarmhook.base import files, paths
from swarmhook.base.errors import Problem
from swarmhook.doctor import checks
from swarmhook.engine import client
from swarmhook.jobs import output_requests as job_exchange
from swarmhook.jobs.kept_runs import KeptRuns
from swarmhook.node import idle, inventory, reports, survey
from swarmhook.node import snapshot_builder as snapshot_builder
from swarmhook.node.look import look
from swarmhook.node.reports import Ending, Report
from swarmhook.node.survey import DriverAnswer, Survey
from swarmhook.runtime import recovery, snapshot
from swarmhook.runtime.leases import is_alive
from swarmhook.swarm import courier
from swarmhook.usage import exchange as usage_exchange
from swarmhook.usage.recorder import Recorder

from .health_watch import HealthWatch
from .leader import Leader
from .metrics import Publisher
from .threads import Log, Repeating

DOCTOR_SECONDS = 300
_CHANGES_SECONDS = 0.25
_HOURS_SECONDS = 0.5
# Without persistence mode each question starts every idle card. The kernel's log is still read at each pass.
_SECONDS_WITH_SLEEPING_CARDS = 60
_SECONDS_WITH_NOTHING_TO_WATCH = 300
# Once the driver has taken this long, the kernel's log is read without it, since that may say why it is silent.
_SLOW_DRIVER_SECONDS = 1
_DRIVER_QUEUE = paths.RUN + "/monitor-driver.lock"
_NO_ANSWER_YET = Problem("the NVIDIA driver has not answered yet")


class Monitor:
    def __init__(self, root: str, kernel_log: str, publisher: Publisher, log: Log) -> None:
        self._root = root
        self._publisher = publisher
        self._log = log
        self._health = HealthWatch(root, kernel_log, log)
        self._recorder = Recorder(root)
        self._kept_runs = KeptRuns(root)
        self._leader = Leader(root, log, counts_waiting=publisher.is_wanted)

        self._driver = Repeating("driver", self._ask_driver, log)
        self._kernel_log = Repeating("health", self._read_kernel_log, log)
        self._doctor = Repeating("doctor", self._examine, log)
        self.report = Repeating("report", self._write_report, log)
        self._metrics = Repeating("metrics", self._publish, log)
        self._swarm = Repeating("swarm", self._leader.attend, log)
        self._hours = Repeating("GPU hours", self._count_hours, log)
        self._answers = Repeating("answers", self._answer_couriers, log)
        self._runs = Repeating("runs of jobs", self._keep_runs, log)

        no_answer = DriverAnswer("silent", inventory.last_good(root), _NO_ANSWER_YET)
        self._node = survey.gather(root, lambda _settings: no_answer)
        self._node_lock = threading.Lock()
        self._asking_since: float | None = None
        self._asked = 0.0
        self._leases = self._node.leases()
        self._containers: object = None
        self._stamp_of_leases: object = None
        self._snapshot_source: object = None
        self._examined: object = None
        self._reported_runs: object = None

    def run(self, interval: float) -> None:
        """Until the process is stopped. Whatever changes on the node is reported at once."""
        self._adopt_runs()
        self._runs.start(every=interval)
        self._leader.follow_the_swarm(on_news=self._swarm.wake)
        self._driver.start(every=interval)
        self._kernel_log.start(every=None)
        self._doctor.start(every=DOCTOR_SECONDS)
        self.report.start(every=interval + 2 * _SLOW_DRIVER_SECONDS)
        self._metrics.start(every=None)
        self._swarm.start(every=interval, after_a_wake=1)  # swarm takes a moment to act on what it is told
        self._hours.start(every=_HOURS_SECONDS)
        self._answers.start(every=interval)
        try:
            while True:
                time.sleep(_CHANGES_SECONDS)
                self._react()
        finally:
            self._recorder.is_closing = True
            self._hours.run()

    def run_once(self) -> None:
        # A monitor that is running keeps the runs and counts the hours itself.
        with ExitStack() as stack:
            try:
                stack.enter_context(files.Lock(self._root + paths.MONITOR_LOCK, seconds=0))
            except files.LockBusy:
                self._one_pass(is_alone=False)
            else:
                self._one_pass(is_alone=True)

    def _one_pass(self, *, is_alone: bool) -> None:
        if is_alone:
            self._adopt_runs()
            self._runs.run()
        self._driver.run()
        if is_alone:
            self._runs.run()
        self._note_containers()
        self.report.run()
        self._doctor.run()
        self.report.run()
        if is_alone:
            self._recorder.is_closing = True
            self._hours.run()
            self._answers.run()
        self._swarm.run()
        self._metrics.run()

    def _note_containers(self) -> bool:
        """Whether any has come or gone. It reads only files, so the hours are counted while Docker hangs."""
        node = self._node
        folders = [snapshot.stamp(each) for each in (self._root + paths.LEASES, *recovery.bundle_folders(self._root))]
        stamp = folders, sum(not is_alive(lease) for lease in self._leases), id(node.table)
        if stamp == self._containers:
            return False
        self._containers, self._leases = stamp, node.leases()
        self._stamp_of_leases = folders[0]
        return True

    def _react(self) -> None:
        has_other_containers = self._log.attempt("containers", self._note_containers)
        if has_other_containers:
            self._answers.wake()
        if files.names_in(self._root + paths.UNFINISHED_RUNS):
            self._runs.wake()
        if has_other_containers or not self._node.is_current:
            self.report.wake()
        if self._is_driver_slow():
            self._kernel_log.wake()
            if not self.report.latest:
                self.report.wake()
        elif not self._asking_since and (
            self._kept_runs.unjudged() or os.path.exists(self._root + paths.HEALTH_REQUEST)
        ):
            self._driver.wake()

    def _survey(self, answer: DriverAnswer | None = None) -> Survey:
        with self._node_lock:
            self._node = self._node.again(answer)
            return self._node

    def _ask_driver(self) -> None:
        """A create asks for this when the last holder of a card has crashed, and waits until the request has gone."""
        request = self._root + paths.HEALTH_REQUEST
        requested = snapshot.stamp(request)
        endings = self._kept_runs.unjudged()
        if not requested and not endings and time.monotonic() - self._asked < self._least_pause():
            self._log.attempt("health", lambda: self._health.update(self._node.table.gpus, None))
            self.report.wake()
            return
        self._asking_since = self._asked = time.monotonic()
        try:
            node = self._survey(self._drivers_answer())
            self._log.attempt("health", lambda: self._health.update(node.table.gpus, node.driver.present))
            if not node.driver.problem:
                self._log.attempt("snapshot", self._store_snapshot)
                self._log.attempt("idle times", self._note_utilisation)
        finally:
            if endings:
                self._kept_runs.judge(endings, self._survey().table.cards)
                self._runs.wake()
            if requested and requested == snapshot.stamp(request):  # a later one needs a later answer
                files.remove(request)
            self._asking_since = None
            self.report.wake()

    def _least_pause(self) -> float:
        if not self._node.driver.present.sleeping:
            return 0
        has_failed_cards = any(card.state == "failed" for card in self._node.table.gpus.values())
        return _SECONDS_WITH_SLEEPING_CARDS if self._leases or has_failed_cards else _SECONDS_WITH_NOTHING_TO_WATCH

    def _read_kernel_log(self) -> None:
        if self._is_driver_slow():
            self._health.update(self._node.table.gpus, None)

    def _drivers_answer(self) -> DriverAnswer:
        before = self._node.driver
        # A driver that missed the usual limit may only be slow to wake its cards.
        was_slow = before.state in ("slow", "hung")
        seconds = survey.NVML_SECONDS * (3 if was_slow else 1)
        driver_root = self._node.settings.driver_root
        answer = survey.ask_driver(
            self._root, seconds, driver_root, before=before.inventory, queue=self._root + _DRIVER_QUEUE
        )
        if answer.problem:
            state = "hung" if answer.state == "silent" else answer.state
            return DriverAnswer(state, before.inventory or answer.inventory, answer.problem)
        inventory.remember(self._root, answer.present)
        return answer

    def _store_snapshot(self) -> None:
        """Only straight after an answer, so that new files are never stamped beside old cards."""
        node = self._survey()
        if node.table is not self._snapshot_source or not snapshot.current(self._root):
            snapshot.store(self._root, snapshot_builder.of(node))
            self._snapshot_source = node.table
        snapshot.note_that_the_driver_was_asked(self._root)

    def _note_utilisation(self) -> None:
        utilisations = {gpu.uuid: gpu.utilisation for gpu in self._node.driver.present.gpus}
        self._recorder.take_sample(utilisations)
        idle.note_sample(self._root, self._node.leases(), utilisations)

    def _write_report(self) -> Report | None:
        node = self._survey()
        if self._awaits_first_answer():
            return None
        report = look(node)
        self._log.note("look", report.problems)
        # Doctor's checks cost too much for every report.
        if self._examined != (id(node.table), report.problems):
            self._examined = (id(node.table), report.problems)
            self._doctor.wake()
        findings = self._doctor.latest or []
        report = replace(report, findings=findings, problems=self._log.problems, interface=self._leader.interface)
        report.endings, report.unfinished_runs = self._runs_for_report()
        reports.write(self._root, report)
        self.report.latest = report  # before the wake, so that the metrics are of this one
        self._metrics.wake()
        return report

    def _adopt_runs(self) -> None:
        self._log.attempt("runs of earlier jobs", lambda: self._kept_runs.adopt_containers(self._leases))

    def _runs_for_report(self) -> tuple[list[Ending], list[str]]:
        return self._kept_runs.for_report(slots=sum(card.slots for card in self._node.table.cards.values()))

    def _keep_runs(self) -> None:
        has_more = True
        while has_more:
            has_more = self._kept_runs.attend()
            self._log.note("output of jobs", self._kept_runs.problems)
            if (runs := self._runs_for_report()) != self._reported_runs:
                self._reported_runs = runs
                self.report.wake()

    def _answer_couriers(self) -> None:
        with suppress(client.NotRunning, client.NoAnswer):  # the report says so
            requests = courier.waiting_here(self._root)
            job_exchange.answer(self._root, requests, self._kept_runs)
            usage_exchange.answer(self._root, requests)

    def _awaits_first_answer(self) -> bool:
        return self._node.driver.problem == _NO_ANSWER_YET and not self._is_driver_slow()

    def _is_driver_slow(self) -> bool:
        asking_since = self._asking_since
        return bool(asking_since and time.monotonic() - asking_since > _SLOW_DRIVER_SECONDS)

    def _examine(self) -> list[Problem]:
        if self._node.driver.problem == _NO_ANSWER_YET:
            return []
        findings = checks.for_report(self._node)
        if findings != self._doctor.latest:
            self._doctor.latest = findings  # before the wake, so that the report has them
            self.report.wake()
        return findings

    def _count_hours(self) -> None:
        if not self._awaits_first_answer():
            # The main thread's list may lack the newest lease, which a monitor that is killed now would never count.
            is_current = snapshot.stamp(self._root + paths.LEASES) == self._stamp_of_leases
            self._recorder.count(self._leases if is_current else self._node.leases(), self._node.table.cards)

    def _publish(self) -> None:
        if self.report.latest:
            self._publisher.publish(self.report.latest, not self._node.driver.problem, self._swarm.latest)
