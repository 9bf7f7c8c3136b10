"""A node's report: what its monitor writes at each pass, and the relay carries to the managers.

Nodes of different releases share a swarm. So a later release may add fields, and values to a `state`, `status`, `route`
or `event`, under the same format number: a reader skips fields that it does not know, and takes those words as text.
A figure that the driver does not give is None, never 0.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_origin

import cattrs
import cattrs.cols

from swarmhook import __version__
from swarmhook.runtime import files, limits, paths
from swarmhook.runtime.errors import SwarmhookError, brief

FORMAT = 1
# In memory, so that a full disk does not silence a node and no report outlives a reboot. It is mounted into the relay.
FOLDER = paths.RUN + "/report"
FILE_NAME = "report.json"
SIZE_LIMIT = 256 * limits.KIB
ATTACHMENT_LIMIT = 4096 * limits.KIB
_TEXT_LIMIT = 2000
_NUMBER_LIMIT = 2**37  # as a time, still a year of four digits


@dataclass
class Holder:
    """A container that has a lease on a card."""

    container: str
    name: str = ""
    service: str = ""
    stack: str = ""
    task: str = ""  # swarm's id for it
    slots: int = 1
    since: int = 0
    memory_mib: int = 0  # what it reserved, on a card that is shared by size
    memory_used_mib: int | None = None
    idle_seconds: int | None = None
    idle_at_least: bool = False  # nobody was watching before that, so it may have been idle for longer


@dataclass
class User:
    """A container or a process that can or does use a card without a lease."""

    route: str  # how it came by the card
    container: str = ""
    name: str = ""
    service: str = ""
    pid: int = 0
    user: str = ""
    command: str = ""
    memory_used_mib: int | None = None


@dataclass
class Card:
    """A row of the node's device table, with what the monitor saw of it."""

    uuid: str
    state: str
    index: str = ""
    model: str = ""
    parent: str = ""  # the card of a MIG slice
    memory_mib: int | None = None
    kinds: list[str] = field(default_factory=list)
    slots: int = 0
    slot_mib: int = 0  # 0 unless it is shared by size
    reason: str = ""
    since: int = 0
    health_known: bool = False
    utilisation: int | None = None  # percent
    memory_used_mib: int | None = None
    holders: list[Holder] = field(default_factory=list)
    users: list[User] = field(default_factory=list)

    @property
    def handle(self) -> str:
        """What to call it in a command. It has no index while the driver does not list it."""
        return self.index or self.uuid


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


@dataclass
class Finding:
    check: str
    status: str
    message: str
    fix: str = ""


@dataclass
class Event:
    time: str
    event: str
    container: str = ""
    message: str = ""
    name: str = ""


@dataclass
class Report:
    cards: list[Card] = field(default_factory=list)
    supplies: list[Supply] | None = None  # None while the node cannot tell, so that its placeholders stay as they are
    findings: list[Finding] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # oldest first
    problems: list[str] = field(default_factory=list)  # what the monitor could not see, and why
    driver: str = ""
    # `stamped` fills in the rest.
    release: str = ""
    written: int = 0  # by the node's own calendar, as every time in a report is
    uptime: int = 0  # seconds since the node booted, which no change of its clock disturbs


def stamped(report: Report) -> Report:
    uptime = int(time.clock_gettime(time.CLOCK_BOOTTIME))
    return replace(report, release=__version__, written=int(time.time()), uptime=uptime)


def write(root: str, report: Report) -> None:
    _publish(root, FILE_NAME, encode(stamped(report)))


def write_attachment(root: str, name: str, data: bytes) -> None:
    """A larger file beside the report, which travels only when a manager sends a courier for it."""
    if len(data) > ATTACHMENT_LIMIT:
        raise limits.too_large(name, ATTACHMENT_LIMIT)
    _publish(root, name, data)


def _publish(root: str, name: str, data: bytes) -> None:
    folder = root + FOLDER
    try:
        files.make_folder(folder)
    except OSError as error:
        raise files.write_error(folder, error) from error
    files.replace(os.path.join(folder, name), data)


def encode(report: Report) -> bytes:
    """The fullest form of the report that a reader will take."""
    for form in _ever_shorter(report):
        data = json.dumps({"format": FORMAT, **_converter.unstructure(form)}, separators=(",", ":")).encode()
        if len(data) <= SIZE_LIMIT:
            return data
    raise limits.too_large("this node's report", SIZE_LIMIT)


def _ever_shorter(report: Report) -> Iterator[Report]:
    yield report
    for most in (64, 16, 4, 0):
        note = f"the report was too large, so it lists at most {most} events, and as many holders and users of a card"
        cards = [replace(card, holders=card.holders[:most], users=card.users[:most]) for card in report.cards]
        events = report.events[-most:] if most else []
        yield replace(report, cards=cards, events=events, problems=[*report.problems, note])


def parse(data: bytes) -> Report:
    """A report from another machine, with every value checked."""
    fix = "run 'sudo swarmhook monitor --once' on that node, and see 'journalctl -u swarmhook-monitor' there"
    if len(data) > SIZE_LIMIT:
        raise SwarmhookError(f"its report is larger than {SIZE_LIMIT // limits.KIB} KiB", fix)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SwarmhookError("its report is not valid JSON", fix) from error
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise SwarmhookError("its report has no format number", fix)
    if version > FORMAT:
        message = f"its report has format {brief(str(version))}, and this release reads format {FORMAT}"
        raise SwarmhookError(message, "upgrade swarmhook on this machine")
    try:
        return _converter.structure(document, Report)
    except cattrs.BaseValidationError as error:
        raise SwarmhookError(f"its report is not valid: {brief(cattrs.transform_error(error)[0])}", fix) from error


def _text(value: object, _type: type) -> str:
    if not isinstance(value, str):
        raise ValueError(value)
    return value[:_TEXT_LIMIT]


def _number(value: object, _type: type) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < _NUMBER_LIMIT:
        raise ValueError(value)
    return int(value)


def _truth(value: object, _type: type) -> bool:
    if not isinstance(value, bool):
        raise ValueError(value)
    return value


def _is_list(wanted: object) -> bool:
    return get_origin(wanted) is list


def _list_reader(list_type: type) -> Callable[[object, type], Any]:
    read_items = cattrs.cols.list_structure_factory(list_type, _converter)

    def read(value: object, _type: type) -> Any:
        if not isinstance(value, list):
            raise ValueError(value)
        return read_items(value, list_type)

    return read


# By itself cattrs would turn any value into the type that is asked for.
_converter = cattrs.Converter(omit_if_default=True)
_converter.register_structure_hook(str, _text)
_converter.register_structure_hook(int, _number)
_converter.register_structure_hook(bool, _truth)
_converter.register_structure_hook_factory(_is_list, _list_reader)
