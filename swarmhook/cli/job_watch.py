"""Following one job to its end, and saying on stderr what it waits for."""

import time
from typing import TYPE_CHECKING

from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client
from swarmhook.jobs import store, view
from swarmhook.jobs.job import Job
from swarmhook.jobs.output import Output
from swarmhook.jobs.record import End

from . import output

if TYPE_CHECKING:
    import docker

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 2
# The reason takes every node's report. A job that can start at once needs none.
_FIRST_REASON_SECONDS = 2
_REASON_SECONDS = 20
# A job that was stopped may turn out to have finished first, so its nodes get this long to say so.
_LAST_WORD_SECONDS = 10


def until_it_ends(name: str, copier: Output | None = None) -> End:
    """Once it has found the job, it outlasts a manager that is away."""
    watch = _Watch(name, copier)
    while True:
        try:
            with client.connect_to_manager() as api:
                while not (end := watch.look(api)):
                    time.sleep(_LOOK_SECONDS)
                return end
        except SwarmhookError as error:
            if isinstance(error, store.NoSuchJob) or not watch.has_found_it:
                raise
            watch.say(f"Waiting for the manager: {error.problem.message}.")
            time.sleep(_RETRY_SECONDS)


class _Watch:
    def __init__(self, name: str, copier: Output | None) -> None:
        self.has_found_it = False
        self._name = name
        self._copier = copier
        self._said = ""
        self._next_reason = time.monotonic() + _FIRST_REASON_SECONDS
        self._stopped: float | None = None

    def say(self, news: str) -> None:
        if news != self._said:
            output.tell(news)
        self._said = news

    def look(self, api: "docker.APIClient") -> End | None:
        """Its end, once its containers have ended too."""
        job = store.find(api, self._name)
        self.has_found_it = True
        is_over = self._is_over(job)
        if self._copier:
            self._copier.copy(api, job, follow=not is_over)
        if not is_over:
            self._tell_progress(api, job)
            return None
        for problem in self._copier.problems if self._copier else ():
            output.tell(str(problem), "error: ")
        if job.record.note:
            self.say(f"The job {job.name} has ended: {job.record.note}.")
        return job.record.end

    def _is_over(self, job: Job) -> bool:
        run = job.record.last_run
        if not job.record.end or job.is_stopping:
            return False
        self._stopped = self._stopped or time.monotonic()
        return not run or run.is_settled or not job.service or time.monotonic() - self._stopped > _LAST_WORD_SECONDS

    def _tell_progress(self, api: "docker.APIClient", job: Job) -> None:
        record, run = job.record, job.record.active_run
        is_time_for_a_reason = time.monotonic() > self._next_reason
        if record.state == "waiting" and is_time_for_a_reason:
            reasons = self._view(api).reasons
            if job.name in reasons:
                again = f" It went back there because {record.note}." if record.note else ""
                place = list(reasons).index(job.name) + 1
                self.say(f"The job {job.name} is number {place} in the queue: {reasons[job.name]}.{again}")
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
