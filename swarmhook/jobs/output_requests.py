"""What a manager asks of the nodes that keep a job's output: a piece of it, or to remove it. A courier goes between."""

import secrets
import shutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from swarmhook.base import limits, paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.formats import store
from swarmhook.runtime import job_runs
from swarmhook.swarm import courier
from swarmhook.swarm.courier import Delivery, Request

from . import kept_output
from .job import Job

if TYPE_CHECKING:
    import docker

    from .kept_runs import KeptRuns

_PREFIX = "job-"
_MOST_BYTES = 3 * limits.MIB
_ANSWER_SECONDS = 15


@dataclass(frozen=True)
class Question:
    jobs: list[tuple[str, str]]  # each one's name and id
    run: int = 0  # the run of the only job that is to be read; with 0, the jobs are to be removed
    positions: dict[str, list[int]] = field(default_factory=dict)  # from where on, by node and stream
    last_lines: int | None = None


@dataclass
class Piece:
    """Of one stream."""

    length: int
    after: int  # the position after it
    printed: int  # the position of the stream's end
    last_time: str  # Docker's, of the last entry that the node has copied
    data: bytes = field(default=b"", metadata=store.NOT_STORED)  # it follows the answer's line


@dataclass
class Answer:
    pieces: list[Piece] = field(default_factory=list)  # none if the node has no such run
    trouble: str = ""  # why it is not all there


_UPGRADE = "run the same release of swarmhook on the manager and the node"
_QUESTION = store.Format(Question, fix=_UPGRADE)
_ANSWER = store.Format(Answer, fix=_UPGRADE)


def ask(api: "docker.APIClient", question: Question, nodes: list[str]) -> dict[str, Answer | Problem]:
    """By the id of each of these nodes."""
    deliveries = _send(api, question, nodes)
    answers: dict[str, Answer | Problem] = dict.fromkeys(nodes, Problem("it has left the swarm"))
    answers.update({delivery.node.id: _read(delivery) for delivery in deliveries})
    return answers


def remove_output(api: "docker.APIClient", jobs: list[Job]) -> list[Problem]:
    """Returns the trouble with each node that could not be told."""
    runs = [run for job in jobs for run in job.record.runs if not run.never_began]
    nodes = sorted({node for run in runs for node in run.place.nodes})
    if not nodes:
        return []
    question = Question([(job.name, job.id) for job in jobs])
    return [
        Problem(
            f"the output stays in {paths.JOBS} on {each.node.name} until it expires, because {each.problem.message}"
        )
        for each in _send(api, question, nodes)
        if each.problem
    ]


def _send(api: "docker.APIClient", question: Question, nodes: list[str]) -> list[Delivery]:
    text = _QUESTION.encode(question).decode()
    return courier.fetch(api, _PREFIX + secrets.token_hex(8), text, _ANSWER_SECONDS, only=nodes)


def _read(delivery: Delivery) -> Answer | Problem:
    if delivery.data is None:
        return delivery.problem or Problem("it did not answer")
    line, _, data = delivery.data.partition(b"\n")
    try:
        found = _ANSWER.decode(line, "its answer")
    except SwarmhookError as error:
        return error.problem
    for piece in found.pieces:
        piece.data, data = data[: piece.length], data[piece.length :]
    return found


def answer(root: str, requests: list[Request], kept: "KeptRuns") -> None:
    def answer_to(request: Request) -> bytes:
        try:
            found = _carry_out(root, _QUESTION.decode(request.question.encode(), "the question"), request.node_id, kept)
        except (OSError, SwarmhookError) as error:
            found = Answer(trouble=str(error))
        return b"".join([_ANSWER.encode(found), *(piece.data for piece in found.pieces)])

    courier.answer(root, requests, _PREFIX, answer_to, is_secret=True)


def _carry_out(root: str, question: Question, node_id: str, kept: "KeptRuns") -> Answer:
    names = filter(None, (job_runs.job_folder(*job) for job in question.jobs))
    folders = [f"{root}{paths.JOBS}/{name}" for name in names]
    with kept.lock:
        if question.run and folders:
            return _pieces(f"{folders[0]}/{question.run}", question, node_id, kept)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    return Answer()


def _pieces(folder: str, question: Question, node_id: str, kept: "KeptRuns") -> Answer:
    state = kept.state_of(folder)
    if state is None:
        return Answer()
    found, room = Answer(trouble=state.progress.gap), _MOST_BYTES
    positions = question.positions.get(node_id, [0, 0])
    for name, stream, position in zip(kept_output.STREAMS, state.progress.streams, positions, strict=False):
        if question.last_lines is not None:
            position = kept_output.position_of_last_lines(folder, name, stream, question.last_lines)
        data, after = kept_output.read(folder, name, stream, position, room)
        room = max(room - len(data), 0)
        found.pieces.append(Piece(len(data), after, stream.printed, stream.last_time, data))
    return found
