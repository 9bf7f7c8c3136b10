"""What is known of a job. All of it is in one label of the job's service, so each change is one atomic update."""

from dataclasses import dataclass
from typing import Literal

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import counted, gigabytes, listed
from swarmhook.engine.client import dig
from swarmhook.formats import store, times
from swarmhook.runtime.docker_records import JOB_LABEL
from swarmhook.swarm.state import MEASURES, Service, Swarm, Task

RUN_LABEL = "swarmhook.job.run"
KEPT_SECONDS = 14 * times.DAY

Priority = Literal["high", "normal", "low"]
State = Literal["waiting", "starting", "running", "done", "failed", "cancelled", "timed-out"]


@dataclass(frozen=True)
class Need:
    """What a job asks of each of its nodes."""

    gpus: int = 1
    kinds: tuple[str, ...] = ()  # the preferred one first; with none, any will do
    gpu_mib: int = 0
    nodes: int = 1
    others: tuple[tuple[str, int], ...] = ()  # further kinds, memory and processors, as swarm names them
    constraints: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"{self.gpus} {' or '.join(self.kinds)}" if self.kinds else counted(self.gpus, "GPU")
        if self.gpu_mib:
            text += f" of {gigabytes(self.gpu_mib)} GB"
        text = listed([text, *(f"{number} {kind}" for kind, number in self.others if kind not in MEASURES)])
        return text if self.nodes == 1 else f"{text} on each of {self.nodes} nodes"


@dataclass(frozen=True)
class Place:
    """Where a job was admitted."""

    kind: str
    units: int  # on each node
    nodes: tuple[str, ...]  # their ids, in the order of the ranks


@dataclass(frozen=True)
class Record:
    """Its times are by the leader's clock."""

    owner: str
    need: Need
    priority: Priority = "normal"
    seconds: float = 0  # its time limit, if it has one
    may_requeue: bool = True
    state: State = "waiting"
    passed: int = 0  # how many later jobs have started on cards that it needs
    losses: int = 0  # how often the cluster has cost it a run
    avoid: tuple[str, ...] = ()  # the nodes on which that happened
    run: int = 0  # counts its admissions
    place: Place | None = None
    port: int = 0  # where its ranks meet
    admitted: float = 0
    started: float = 0  # when all its ranks were seen to run
    status: int | None = None  # its exit status, once it has ended
    note: str = ""  # why its last run ended

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def has_ended(self) -> bool:
        return self.state != "waiting" and not self.is_active


FORMAT = store.Format(Record, fix="remove it with 'docker service rm', and submit it again")


@dataclass
class Job:
    service: Service
    record: Record
    tasks: list[Task]  # of every run, the oldest first
    is_stopping: bool = False  # it is no longer admitted, and a node that answers still has a container of it

    @property
    def name(self) -> str:
        return self.service.name

    @property
    def submitted(self) -> float:
        return times.parse_date(str(self.service.raw.get("CreatedAt"))) or 0

    @property
    def changed(self) -> float:
        return times.parse_date(str(self.service.raw.get("UpdatedAt"))) or 0

    @property
    def ranks(self) -> list[Task]:
        """The tasks of its latest run."""
        return [task for task in self.tasks if run_of(task) == str(self.record.run)]


def run_of(task: Task) -> str:
    """Empty for the task that stands in a stopped job's place, and can never be placed."""
    return dig(task.raw, "Spec", "ContainerSpec", "Labels", RUN_LABEL) or ""


def jobs_in(swarm: Swarm) -> tuple[list[Job], list[Problem]]:
    """The oldest first, and what is wrong with those that cannot be read."""
    jobs: dict[str, Job] = {}
    problems = []
    for service in swarm.services:
        if label := service.label(JOB_LABEL):
            try:
                jobs[service.id] = Job(service, FORMAT.decode(label.encode(), f"the job {service.name}"), [])
            except SwarmhookError as error:
                problems.append(error.problem)
    answering = {node.id for node in swarm.nodes if node.state == "ready"}
    for task in sorted((task for task in swarm.tasks if task.service.id in jobs), key=lambda task: task.created):
        job = jobs[task.service.id]
        job.tasks.append(task)
        job.is_stopping |= not job.record.is_active and task.is_holding and task.node_id in answering
    return sorted(jobs.values(), key=lambda job: (job.submitted, job.name)), problems
