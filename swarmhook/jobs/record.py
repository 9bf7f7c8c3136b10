"""What is known of a job. While the job lives, all of it is one label of its service, so each change is one update."""

from dataclasses import dataclass, replace
from typing import Literal

from swarmhook.base.words import counted, gigabytes, listed
from swarmhook.formats import times
from swarmhook.swarm.state import MEASURES

KEPT_SECONDS = 14 * times.DAY
# The first is docker run's, the second that of timeout, and the third a shell's for Ctrl-C.
NOT_RUN, TIMED_OUT, CANCELLED = 125, 124, 130
ALL_GPUS = 0

Priority = Literal["high", "normal", "low"]
FinalState = Literal["done", "failed", "cancelled", "timed-out"]
State = Literal["waiting", "starting", "running", FinalState]


@dataclass(frozen=True)
class Need:
    """What a job asks of each of its nodes."""

    gpus: int = 1  # or ALL_GPUS, for all of the node's cards of one kind
    kinds: tuple[str, ...] = ()  # the preferred one first; with none, any will do
    gpu_mib: int = 0
    nodes: int = 1
    others: tuple[tuple[str, int], ...] = ()  # further kinds, memory and processors, as swarm names them
    constraints: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()  # those that its image is for, if its registry told them
    ports: tuple[str, ...] = ()  # of the node, as in "8888/tcp"
    excluded_nodes: tuple[str, ...] = ()  # the ids of those that lack a path which it mounts
    # With a relative path, it runs only on the node where it was submitted, or on one with these network mounts.
    home_node: str = ""
    network_mounts: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"{self.gpus} {' or '.join(self.kinds)}" if self.kinds else counted(self.gpus, "GPU")
        if self.gpus == ALL_GPUS:
            text = f"all {' or '.join(self.kinds) or 'GPUs'}"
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
class RunEnd:
    time: float
    note: str  # why it ended
    # The sizes of stdout and stderr on each node where it began. It is None until every node has reported the end.
    output_bytes: dict[str, list[int]] | None = None


@dataclass(frozen=True)
class Run:
    """One admission of a job."""

    number: int
    place: Place
    admitted: float
    port: int = 0  # where its ranks meet
    started: float = 0  # when all its ranks were seen to run
    end: RunEnd | None = None

    @property
    def is_settled(self) -> bool:
        """Whether nothing more is to be learnt of it."""
        return self.end is not None and self.end.output_bytes is not None

    @property
    def never_began(self) -> bool:
        return self.end is not None and self.end.output_bytes == {} and not self.started


@dataclass(frozen=True)
class End:
    state: FinalState
    status: int
    time: float
    note: str = ""


@dataclass(frozen=True)
class Record:
    """Its times are by the leader's clock. Its state follows from its runs and its end."""

    owner: str
    need: Need
    priority: Priority = "normal"
    seconds: float = 0  # its time limit, if it has one
    may_requeue: bool = True
    has_terminal: bool = False  # it ends when its terminal is lost
    renewals: int = 0  # its terminal counts this up, to show that it is still there
    own_variables: tuple[str, ...] = ()  # those that the queue would set, and that its owner has set instead
    passed: int = 0  # how many later jobs have started on cards that it needs
    losses: int = 0  # how often the cluster has cost it a run
    avoid: tuple[str, ...] = ()  # the nodes on which that happened
    failed_pulls: int = 0
    not_before: float = 0  # when its image may be tried again
    runs: tuple[Run, ...] = ()  # of those that never began, only the last is kept
    end: End | None = None

    @property
    def last_run(self) -> Run | None:
        return self.runs[-1] if self.runs else None

    @property
    def active_run(self) -> Run | None:
        return self.runs[-1] if self.runs and not self.runs[-1].end else None

    @property
    def deadline(self) -> float | None:
        """When the time limit of its present run ends."""
        run = self.active_run
        return run.started + self.seconds if run and run.started and self.seconds else None

    @property
    def state(self) -> State:
        if self.end:
            return self.end.state
        if run := self.active_run:
            return "running" if run.started else "starting"
        return "waiting"

    @property
    def note(self) -> str:
        """Why it ended, or why it went back into the queue."""
        if self.end:
            return self.end.note
        return self.runs[-1].end.note if self.runs and self.runs[-1].end else ""

    def with_run(self, run: Run) -> "Record":
        """With this in the place of the run that has its number."""
        return replace(self, runs=tuple(run if each.number == run.number else each for each in self.runs))

    def requeued(self, note: str, now: float) -> "Record":
        return self.with_run(replace(run, end=RunEnd(now, note))) if (run := self.active_run) else self

    def ended(self, state: FinalState, status: int, note: str, now: float) -> "Record":
        return replace(self.requeued(note, now), end=End(state, status, now, note))
