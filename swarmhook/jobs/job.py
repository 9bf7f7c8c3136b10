"""A job as swarm stores it: a service while it lives, and a config once it has ended."""

import base64
import hashlib
from dataclasses import dataclass, field
from functools import lru_cache

from swarmhook.base import ids
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.labels import JOB_LABEL, RUN_LABEL
from swarmhook.base.shapes import Json
from swarmhook.engine.client import dig
from swarmhook.formats import store, times
from swarmhook.swarm.services import NAME_PREFIX
from swarmhook.swarm.state import Service, Swarm, Task

from . import format_1
from .record import Record, Run

LABEL_FORMAT = store.Format(Record, version=2, fix="remove it with 'docker service rm', and submit it again")


@dataclass
class Job:
    """What is stored of it is the record of an ended job. That has no variable's value, and no login."""

    id: str  # of its service
    name: str
    submitted: float
    image: str
    command: list[str]
    record: Record
    # Only a job that is still a service has these.
    service: Service | None = field(default=None, metadata=store.NOT_STORED)
    tasks: list[Task] = field(default_factory=list, metadata=store.NOT_STORED)  # of every run, the oldest first
    is_stopping: bool = field(default=False, metadata=store.NOT_STORED)  # a container outlasts the end of its run

    @property
    def ended(self) -> float:
        """When it ended, or 0 while it has not."""
        return self.record.end.time if self.record.end else 0

    @property
    def open_ports(self) -> list[tuple[str, int]]:
        """While it runs, each node's id with a port that it has there."""
        run = self.record.active_run
        found = []
        for task in (task for task in self.tasks_of(run) if task.state == "running") if run else ():
            published = [port["PublishedPort"] for port in dig(task.raw, "Status", "PortStatus", "Ports") or ()]
            reserved = [int(port.partition("/")[0]) for port in self.record.need.ports]
            found += [(task.node_id, port) for port in sorted({*published, *reserved})]
        return found

    def tasks_of(self, run: Run) -> list[Task]:
        return [task for task in self.tasks if run_of(task) == run.number]


_CONFIG_FORMAT = store.Format(Job, fix="remove it with 'docker config rm'")


def run_of(task: Task) -> int:
    """The number of the task's run. It is 0 for the task that swarm makes for a stopped job, and can never place."""
    return ids.whole_number(task.label(RUN_LABEL)) or 0


@lru_cache(maxsize=4096)
def _record_in(label: str) -> Record:
    """The record in a label. It is cached, since the leader reads every waiting job at each pass."""
    return LABEL_FORMAT.decode(label.encode(), "its record")


def jobs_in(swarm: Swarm) -> tuple[list[Job], list[Problem]]:
    """The jobs that are services, the oldest first, and what is wrong with any that cannot be read."""
    queued = [service for service in swarm.services if service.is_queued]
    tasks: dict[str, list[Task]] = {}
    for task in sorted((task for task in swarm.tasks if task.service.is_queued), key=lambda task: task.created):
        tasks.setdefault(task.service.id, []).append(task)
    answering = {node.id for node in swarm.nodes if node.state == "ready"}
    jobs, problems = [], []
    for service in queued:
        try:
            job = _of_service(service, tasks.get(service.id, []))
        except SwarmhookError as error:
            problems.append(Problem(f"the job {service.name}: {error.problem.message}", error.problem.fix))
            continue
        is_there = any(task.is_holding and task.node_id in answering for task in job.tasks)
        job.is_stopping = is_there and not job.record.active_run
        jobs.append(job)
    return sorted(jobs, key=lambda job: (job.submitted, job.name)), problems


def _of_service(service: Service, tasks: list[Task]) -> Job:
    label = service.label(JOB_LABEL)
    record = format_1.record_of(service, tasks) if format_1.is_its_label(label) else _record_in(label)
    container = service.template["ContainerSpec"]
    command = [*filter(None, container.get("Command") or ()), *(container.get("Args") or ())]
    submitted = times.parse_date(str(service.raw.get("CreatedAt"))) or 0
    return Job(service.id, service.name, submitted, service.image, command, record, service, tasks)


def config_name(job_name: str) -> str:
    """The name of an ended job's config.

    It has room for only a part of the job's name, and swarm ignores letter case.
    """
    digest = hashlib.sha256(job_name.lower().encode(errors="replace")).hexdigest()[:12]
    return f"{NAME_PREFIX}job-{job_name[:36].lower()}-{digest}"


def config_of(job: Job) -> Json:
    data = base64.b64encode(_CONFIG_FORMAT.encode(job)).decode()
    return {"Name": config_name(job.name), "Labels": {JOB_LABEL: job.name}, "Data": data}


def of_config(config: Json) -> Job:
    return _CONFIG_FORMAT.decode(base64.b64decode(config["Spec"]["Data"]), f"the config {config['Spec']['Name']}")
