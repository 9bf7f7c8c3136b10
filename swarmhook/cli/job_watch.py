"""Following one job to its end, and saying on stderr what it waits for."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import listed
from swarmhook.engine import client
from swarmhook.jobs import storage, view
from swarmhook.jobs.job import Job
from swarmhook.jobs.record import End
from swarmhook.jobs.streaming import Output
from swarmhook.swarm import state

from . import output

if TYPE_CHECKING:
    import docker

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 2
# The reason takes every node's report. A job that can start at once needs none.
_FIRST_REASON_SECONDS = 2
_REASON_SECONDS = 20
# A job that was stopped may turn out to have finished first, so its nodes get this long to say so.
_FINAL_REPORT_SECONDS = 10


def until_it_ends(name: str, copier: Output | None = None) -> End:
    watch = _Watch(name, copier)
    end = watch.until(watch.is_over).record.end
    assert end
    return end


def until_it_runs(name: str) -> Job:
    """Or until it has ended."""

    def runs(job: Job) -> bool:
        run = job.record.active_run
        return bool(job.record.end or (run and any(task.state == "running" for task in job.tasks_of(run))))

    return _Watch(name, None).until(runs)


def ends_within(name: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with client.connect_to_manager() as api:
        while not storage.find(api, name).record.end:
            if time.monotonic() > deadline:
                return False
            time.sleep(_LOOK_SECONDS)
    return True


class _Watch:
    def __init__(self, name: str, copier: Output | None) -> None:
        self._has_found_it = False
        self._ports: object = None
        self._name = name
        self._copier = copier
        self._said = ""
        self._next_reason = time.monotonic() + _FIRST_REASON_SECONDS
        self._stopped: float | None = None

    def say(self, news: str) -> None:
        if news != self._said:
            output.tell(news)
        self._said = news

    def until(self, is_awaited: Callable[[Job], bool]) -> Job:
        """Once it has found the job, it outlasts a manager that is away."""
        while True:
            try:
                with client.connect_to_manager() as api:
                    while not (job := self._look(api, is_awaited)):
                        time.sleep(_LOOK_SECONDS)
                    return job
            except SwarmhookError as error:
                if isinstance(error, storage.NoSuchJob) or not self._has_found_it:
                    raise
                self.say(f"Waiting for the manager: {error.problem.message}.")
                time.sleep(_RETRY_SECONDS)

    def _look(self, api: "docker.APIClient", is_awaited: Callable[[Job], bool]) -> Job | None:
        job = storage.find(api, self._name)
        self._has_found_it = True
        is_done = is_awaited(job)
        self._tell_addresses(api, job)
        if self._copier:
            self._copier.copy(api, job, follow=not is_done)
        if not is_done:
            self._tell_progress(api, job)
            return None
        for problem in self._copier.problems if self._copier else ():
            output.tell(str(problem), "error: ")
        if job.record.end and job.record.note and is_awaited == self.is_over:
            self.say(f"The job {job.name} has ended: {job.record.note}.")
        return job

    def _tell_addresses(self, api: "docker.APIClient", job: Job) -> None:
        if (ports := job.open_ports) and ports != self._ports:
            self._ports = ports
            addresses = view.addresses_of(job, state.build(api.nodes(), [], []).nodes)
            output.tell(f"The job {job.name} is at {listed(addresses)}")

    def is_over(self, job: Job) -> bool:
        """Whether it has ended, and its containers have too."""
        run = job.record.last_run
        if not job.record.end or job.is_stopping:
            return False
        self._stopped = self._stopped or time.monotonic()
        return not run or run.is_settled or not job.service or time.monotonic() - self._stopped > _FINAL_REPORT_SECONDS

    def _tell_progress(self, api: "docker.APIClient", job: Job) -> None:
        record, run = job.record, job.record.active_run
        is_time_for_a_reason = time.monotonic() > self._next_reason
        if record.state == "waiting" and is_time_for_a_reason:
            seen = self._view(api)
            if place := seen.places.get(job.name):
                again = f" It went back there because {record.note}." if record.note else ""
                self.say(f"The job {job.name} is number {place} in the queue: {seen.reasons[job.name]}.{again}")
        elif run and any(task.has_ended for task in job.tasks_of(run)):
            if is_time_for_a_reason and (doubt := self._view(api).doubt_about(job)):
                self.say(f"The job {job.name} has stopped, but {doubt}.")
        elif run and run.started:
            self._next_reason = time.monotonic() + _FIRST_REASON_SECONDS
            if self._said or not self._copier:
                self.say(f"The job {job.name} is running.")
        elif run and time.time() - run.admitted > _FIRST_REASON_SECONDS:
            self.say(f"The job {job.name} has its cards, and waits for its image to be pulled and started.")

    def _view(self, api: "docker.APIClient") -> view.View:
        self._next_reason = time.monotonic() + _REASON_SECONDS
        return view.of_the_queue(api)
