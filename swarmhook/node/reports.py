"""A report: one node at one moment. Its monitor writes it, and the relay carries it to the managers.

Nodes of different releases share a swarm. So a later release may add values to a `state`, `level`, `route` or `event`,
and a reader takes those words as text.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from swarmhook import __version__
from swarmhook.base import files, limits, paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.formats import store, times

from .cards import Card, shortfall

# In memory, so that a full disk does not silence a node and no report outlives a reboot. It is mounted into the relay.
FOLDER = paths.REPORT_FOLDER
FILE_NAME = "report.json"
SIZE_LIMIT = 256 * limits.KIB
ATTACHMENT_LIMIT = 4096 * limits.KIB
STALE_SECONDS = 60


@dataclass
class Claim:
    """The units of one kind that a swarm task has leased."""

    task: str  # empty for all the containers that swarm did not start
    in_service: int = 0
    out_of_service: int = 0


@dataclass
class Supply:
    """What the node can really give of one kind. The placeholders follow from this."""

    kind: str
    in_service: int  # units on ready cards, leased or not
    claims: list[Claim] = field(default_factory=list)
    count: int | None = None  # what its Docker advertises, if that is a count


@dataclass
class Event:
    time: str
    event: str
    container: str = ""
    message: str = ""
    name: str = ""


@dataclass
class Ending:
    """How one run of a job ended on this node."""

    task: str
    fault: str = ""  # of a card that it held, if it failed
    was_evicted: bool = False
    run: str = ""  # as `run_key` gives it
    status: int | None = None  # None if Docker lost it
    was_stopped: bool = False  # it was sent a signal to stop, so its status says nothing of its work
    output_bytes: list[int] | None = None  # of stdout and stderr, once the node has kept both


def run_key(job_id: str, run: int) -> str:
    return f"{job_id}.{run}"


@dataclass
class Report:
    cards: list[Card] = field(default_factory=list)
    supplies: list[Supply] | None = None  # None while the node cannot tell, so that its placeholders stay as they are
    findings: list[Problem] = field(default_factory=list)  # of doctor's checks
    events: list[Event] = field(default_factory=list)  # oldest first
    problems: list[Problem] = field(default_factory=list)  # what could not be seen, and why
    driver: str = ""
    network_mounts: list[str] = field(default_factory=list)
    denied: list[str] = field(default_factory=list)  # the latest containers that were denied a GPU, by short id
    # Only a monitor fills in these. That of release 0.3 keeps no runs, and leaves `unfinished_runs` out.
    endings: list[Ending] | None = None  # the latest
    unfinished_runs: list[str] | None = None  # the keys of those that have begun here and have no ending yet
    interface: str = ""  # the network interface that has the node's address in the swarm
    # `stamped` fills in these.
    release: str = ""
    written: int = 0  # by the node's own calendar, as every time in a report is
    uptime: int = 0  # seconds since the node booted, which no change of its clock disturbs
    # Whoever reads it fills in these.
    node: str = field(default="", compare=False, metadata=store.NOT_STORED)
    age: int = field(default=0, compare=False, metadata=store.NOT_STORED)

    def shortfalls(self) -> dict[str, Problem]:
        """By kind."""
        found = {supply.kind: shortfall(supply.kind, supply.count, self.cards) for supply in self.supplies or ()}
        return {kind: problem for kind, problem in found.items() if problem}

    def seconds_since(self, moment: int) -> int | None:
        return max(self.written + self.age - moment, 0) if moment else None


def _read_problem(value: Any, _type: type) -> Problem:
    if not isinstance(value, dict):
        return Problem(_converter.structure(value, str))
    texts = [value["message"], value.get("fix", ""), value["status"], value["check"]]
    return Problem(*_converter.structure(texts, list[str]))


def _write_problem(problem: Problem) -> object:
    """In format 1 a finding is an object, and any other problem a sentence."""
    if not problem.check:
        return str(problem)
    return {"check": problem.check, "status": problem.level, "message": problem.message, "fix": problem.fix}


# A report comes from another machine. The largest number is still a year of four digits.
_converter = store.strict_converter(longest_text=2000, numbers=range(2**37))
_converter.register_structure_hook(Problem, _read_problem)
_converter.register_unstructure_hook(Problem, _write_problem)
_FIX = "run 'sudo swarmhook monitor --once' on that node, and see 'journalctl -u swarmhook-monitor' there"
_FORMAT = store.Format(Report, fix=_FIX, converter=_converter)


def stamped(report: Report) -> Report:
    return replace(report, release=__version__, written=int(time.time()), uptime=int(times.uptime()))


def write(root: str, report: Report) -> None:
    _publish(root, FILE_NAME, encode(stamped(report)))


def last_written(root: str) -> Report | None:
    """By a monitor on this node, since it booted."""
    with suppress(SwarmhookError):
        report = parse(files.read(f"{root}{FOLDER}/{FILE_NAME}", SIZE_LIMIT))
        return replace(report, age=max(int(times.uptime()) - report.uptime, 0))
    return None


def has_monitor(root: str) -> bool:
    last = last_written(root)
    return last is not None and last.age <= STALE_SECONDS


def write_attachment(root: str, name: str, data: bytes, only_for_group: int | None = None) -> None:
    """A larger file beside the report, which travels only when a manager sends a courier for it."""
    if len(data) > ATTACHMENT_LIMIT:
        raise limits.too_large(name, ATTACHMENT_LIMIT)
    _publish(root, name, data, only_for_group)


def _publish(root: str, name: str, data: bytes, only_for_group: int | None = None) -> None:
    folder = root + FOLDER
    try:
        files.make_folder(folder)
    except OSError as error:
        raise files.write_error(folder, error) from error
    if only_for_group is None:
        files.replace(f"{folder}/{name}", data)
    else:
        files.replace(f"{folder}/{name}", data, 0o640, (0, only_for_group))


def encode(report: Report) -> bytes:
    """The fullest form of the report that a reader will take."""
    for form in _ever_shorter(report):
        data = _FORMAT.encode(form)
        if len(data) <= SIZE_LIMIT:
            return data
    raise limits.too_large("this node's report", SIZE_LIMIT)


def _ever_shorter(report: Report) -> Iterator[Report]:
    yield report
    for most in (64, 16, 4, 0):
        note = f"the report was too large, so it lists at most {most} events, and as many holders and users of a card"
        cards = [replace(card, holders=card.holders[:most], users=card.users[:most]) for card in report.cards]
        events = report.events[-most:] if most else []
        yield replace(report, cards=cards, events=events, problems=[*report.problems, Problem(note)])


def parse(data: bytes) -> Report:
    if len(data) > SIZE_LIMIT:
        raise SwarmhookError(f"its report is larger than {SIZE_LIMIT // limits.KIB} KiB", _FIX)
    return _FORMAT.decode(data, "its report")
