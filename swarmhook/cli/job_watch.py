"""Following one job to its end, and saying on stderr what it waits for."""

import time
from typing import TYPE_CHECKING

from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client
from swarmhook.jobs import queue
from swarmhook.jobs.output import Output
from swarmhook.jobs.record import Job, Record

from . import output

if TYPE_CHECKING:
    import docker

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 2
# The reason takes every node's report. A job that can start at once needs none.
_FIRST_REASON_SECONDS = 2
_REASON_SECONDS = 20


def until_it_ends(name: str, copier: Output | None = None) -> Record:
    """Once it has found the job, it outlasts a manager that is away."""
    watch = _Watch(name, copier)
    while True:
        try:
            with client.connect_to_manager() as api:
                while not (record := watch.look(api)):
                    time.sleep(_LOOK_SECONDS)
                return record
        except SwarmhookError as error:
            if isinstance(error, queue.NoSuchJob) or not watch.has_found_it:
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

    def say(self, news: str) -> None:
        if news != self._said:
            output.tell(news)
        self._said = news

    def look(self, api: "docker.APIClient") -> Record | None:
        """Its record, once it has ended and its containers have too."""
        job = queue.find(api, self._name)
        self.has_found_it = True
        record = job.record
        is_over = record.has_ended and not job.is_stopping
        if self._copier:
            ended = [task for task in job.tasks if task.has_ended]
            for error in self._copier.finish(api, job, None if is_over else ended):
                output.tell(f"a part of the log cannot be read: {error}", "warning: ")
            self._copier.follow(job)
        if not is_over:
            self._tell_progress(api, job)
        elif record.note:
            self.say(f"The job {job.name} has ended: {record.note}.")
        return record if is_over else None

    def _tell_progress(self, api: "docker.APIClient", job: Job) -> None:
        record = job.record
        if record.state == "waiting" and time.monotonic() > self._next_reason:
            reasons = queue.view(api).reasons()
            self._next_reason = time.monotonic() + _REASON_SECONDS
            if job.name in reasons:
                again = f" It went back there because {record.note}." if record.note else ""
                place = list(reasons).index(job.name) + 1
                self.say(f"The job {job.name} is number {place} in the queue: {reasons[job.name]}.{again}")
        elif record.state == "starting" and time.time() - record.admitted > _FIRST_REASON_SECONDS:
            self.say(f"The job {job.name} has its cards, and waits for its image to be pulled and started.")
        elif record.state == "running":
            self._next_reason = 0
            if self._said or not self._copier:
                self.say(f"The job {job.name} is running.")
