"""The monitor: its pass, and the loop around it.

The driver, doctor's checks and the swarm can each take many seconds, so each is asked in the background. The report
is written from whatever has come in, and so stays fresh while one of them hangs.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from swarmhook.node import inventory, settings, survey
from swarmhook.node.survey import DriverAnswer, Survey
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import files, paths, snapshot
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.swarm import reports
from swarmhook.swarm.reports import Finding, Report

from . import cluster, driver, report, tenants
from .background import Background
from .cluster import ClusterView
from .driver import Sight
from .publisher import Publisher
from .steps import Steps
from .usage.recorder import Recorder
from .watch import HealthWatch

DOCTOR_SECONDS = 300
# Between passes, how often it looks for a new cordon or lease.
GLANCE_SECONDS = 1
_DRIVER_PATIENCE = 5
_ONLY_ONE = paths.RUN + "/monitor.lock"
_NO_ANSWER_YET = Problem("the NVIDIA driver has not answered yet")


@dataclass(frozen=True)
class Voice:
    """Where the monitor's words go."""

    say: Callable[[str], None]
    warn: Callable[[Problem], None]


class Monitor:
    def __init__(self, root: str, kernel_log: str, publisher: Publisher, voice: Voice) -> None:
        self._root = root
        self._publisher = publisher
        self._voice = voice
        self.steps = Steps(root, voice.warn)
        self.report: Report | None = None
        self._health = HealthWatch(root, kernel_log)
        self._usage = Recorder(root, self.steps)

        self._driver: Background[Sight] = Background()
        self._sight: Sight | None = None
        self._no_answer = DriverAnswer("silent", inventory.last_good(root), _NO_ANSWER_YET)
        self._doctor: Background[list[Finding]] = Background()
        self._findings: list[Finding] = []
        self._doctor_due = 0.0
        self._cluster: Background[ClusterView] = Background()
        self._waiting: dict[str, int] | None = None

        self._node: Survey | None = None
        self._node_stamps: dict[str, object] = {}  # of the files that it was made from
        self._leases_stamp: object = None
        self._docker_answered = False

    def run(self, interval: float) -> None:
        """Until the process is stopped."""
        self._usage.start()
        while True:
            next_pass = time.monotonic() + interval
            self.steps.attempt("pass", self.make_pass)
            while (left := next_pass - time.monotonic()) > 0:
                time.sleep(min(left, GLANCE_SECONDS))
                self.steps.attempt("glance", self.glance)

    def run_once(self) -> None:
        """One pass that waits for each of its parts."""
        self._start_driver()
        if not self._take_driver(patience=None):
            self._judge()
        self._ask_doctor()
        self._take_doctor(patience=None)
        self._write_report()
        self._start_cluster()
        self._take_cluster(patience=None)
        self._publish()
        self._usage.close()

    def make_pass(self) -> None:
        self._start_driver()
        if not self._take_driver(_DRIVER_PATIENCE):
            self._judge()  # the kernel's log may say why the driver is silent
        self._write_report()
        self._publish()
        self._ask_doctor()
        self._start_cluster()

    def glance(self) -> None:
        """Passes news on at once, so that the placeholders need not wait for this node's next pass as well."""
        has_news = [self._take_driver(0), self._take_doctor(0), self._files_changed(), self._leases_changed()]
        if any(has_news):
            self._write_report()
        if self._take_cluster(0) or any(has_news):
            self._publish()

    def close(self) -> None:
        self._health.close()
        self._usage.close()

    # The driver and the cards' health

    def _start_driver(self) -> None:
        driver_root = self._node.settings.driver_root if self._node else _driver_root(self._root)
        look = partial(driver.look, self._root, driver_root, self._sight)
        self._driver.start(partial(self.steps.attempt, "driver", look))

    def _take_driver(self, patience: float | None) -> bool:
        sight = self._driver.collect(patience)
        if sight is None:
            return False
        self._sight = sight
        self._judge(sight.readings)
        return True

    def _judge(self, readings: Readings | None = None) -> None:
        """Readings are judged once, when they are new. Old ones could undo what the kernel has said since."""

        def update() -> None:
            outcome = self._health.update(self._survey().table.devices, readings or Readings(), int(time.time()))
            self.steps.note("kernel log", outcome.problems)
            for news in outcome.news:
                self._voice.say(news.message)

        self.steps.attempt("health", update)

    # The node's files

    def _survey(self) -> Survey:
        """Made again only when one of its sources has changed."""
        answer = self._sight.answer if self._sight else self._no_answer
        if self._node and self._node.driver == answer and not self._files_changed():
            return self._node
        stamps: dict[str, object] = {}

        def watch(sources: Iterable[str]) -> None:
            stamps.update({path: snapshot.stamp(path) for path in sources})

        self._node = survey.gather(self._root, lambda _settings: answer, watch)
        self._node_stamps = stamps
        self._doctor_due = 0
        return self._node

    def _files_changed(self) -> bool:
        return any(snapshot.stamp(path) != stamp for path, stamp in self._node_stamps.items())

    def _leases_changed(self) -> bool:
        return snapshot.stamp(self._root + paths.LEASES) != self._leases_stamp

    # Doctor's checks, which cost too much for every pass

    def _ask_doctor(self) -> None:
        is_due = self._doctor.is_idle and time.monotonic() >= self._doctor_due
        if is_due and self._node and self._sight:
            self._doctor_due = time.monotonic() + DOCTOR_SECONDS
            examine = partial(report.doctors_findings, self._node, self._sight.readings)
            self._doctor.start(partial(self.steps.attempt, "doctor", examine))

    def _take_doctor(self, patience: float | None) -> bool:
        findings = self._doctor.collect(patience)
        if findings is None or findings == self._findings:
            return False
        self._findings = findings
        return True

    # The swarm

    def _start_cluster(self) -> None:
        if not self._docker_answered:
            self._waiting = None
            return
        attend = partial(cluster.attend, self._root, may_sync=True, count_waiting=self._publisher.is_wanted)
        self._cluster.start(lambda: self.steps.attempt("swarm", attend) or ClusterView())

    def _take_cluster(self, patience: float | None) -> bool:
        view = self._cluster.collect(patience)
        if view is None:
            return False
        self.steps.note("sync", view.problems)
        for change in view.changes:
            self._voice.say(change)
        has_changed = view.waiting != self._waiting
        self._waiting = view.waiting
        return has_changed

    # What comes out

    def _write_report(self) -> None:
        def write() -> None:
            self._leases_stamp = snapshot.stamp(self._root + paths.LEASES)
            node = self._survey()
            readings = self._sight.readings if self._sight else Readings(problem=_NO_ANSWER_YET)
            present = tenants.find(node)
            if self._docker_answered != (present.problem is None):
                self._docker_answered = present.problem is None
                self._doctor_due = 0
            self._usage.observe(node.table.devices, present.leases, present.containers, readings)
            self.steps.note("blind spots", report.blind_spots(node, readings, present))
            self.report = reports.stamped(report.build(node, readings, present, self._findings, self.steps.problems))
            reports.write(self._root, self.report)

        self.steps.attempt("report", write)

    def _publish(self) -> None:
        if self.report:
            driver_up = bool(self._sight and not self._sight.readings.problem)
            self.steps.attempt("metrics", partial(self._publisher.publish, self.report, driver_up, self._waiting))


def _driver_root(root: str) -> str:
    try:
        return settings.load(root).driver_root
    except SwarmhookError:
        return ""  # the report will say what is wrong with the settings


@contextmanager
def alone(root: str) -> Iterator[None]:
    """Held by the monitor that loops, since two would count everything twice."""
    with ExitStack() as stack:
        try:
            stack.enter_context(files.Lock(root + _ONLY_ONE, seconds=2))
        except SwarmhookError as error:
            if isinstance(error.__cause__, OSError):
                raise
            fix = "see it with 'systemctl status swarmhook-monitor', or make one pass with 'swarmhook monitor --once'"
            raise SwarmhookError("a monitor is already running on this node", fix) from None
        yield
