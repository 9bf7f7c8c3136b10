"""Every node's totals, for a manager. A courier takes the query to each monitor, and brings back its answer."""

import json
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from swarmhook.base import limits
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import brief
from swarmhook.formats.times import END_OF_TIME
from swarmhook.node import reports
from swarmhook.swarm import courier
from swarmhook.swarm.courier import Delivery, Request

from . import totals
from .totals import Caveat, Name, Query, Sum, Totals

if TYPE_CHECKING:
    import docker

FORMAT = 1
OTHERS = "(others)"

_PREFIX = "usage-"
_LARGEST_SUM = 1e18
_TEXT_LIMIT = 500  # the longest name sets the width of every row
_UPGRADE = "run the same release of swarmhook on the manager and the node"


@dataclass
class Answers:
    totals: dict[str, Totals] = field(default_factory=dict)  # by node
    missing: dict[str, Problem] = field(default_factory=dict)
    closed: set[str] = field(default_factory=set)  # those of the missing that are drained or paused


def gather(api: "docker.APIClient", query: Query) -> Answers:
    question = json.dumps({"format": FORMAT, "since": query.since, "until": query.until, "by": query.by})
    return read_deliveries(courier.fetch(api, f"{_PREFIX}{secrets.token_hex(8)}.json", question))


def read_deliveries(deliveries: list[Delivery]) -> Answers:
    """A node that advertises no GPU is not missed, and is not mentioned unless it has hours."""
    gathered = Answers()
    names = [delivery.node.name for delivery in deliveries]
    for delivery in deliveries:
        node = delivery.node
        name = node.name if names.count(node.name) == 1 else f"{node.name} ({node.id[:12]})"
        try:
            if delivery.data is None:
                raise (delivery.problem or Problem("it did not answer")).error()
            answer = parse_answer(delivery.data)
        except SwarmhookError as error:
            if node.gpu_kinds:
                gathered.missing[name] = error.problem
                if node.closed_as and node.state == "ready":
                    gathered.closed.add(name)
            continue
        if node.gpu_kinds or answer.sums:
            gathered.totals[name] = answer
    return gathered


def answer(root: str, requests: list[Request]) -> None:
    courier.answer(root, requests, _PREFIX, lambda request: _answer_to(root, request.question))


def _answer_to(root: str, question: str) -> bytes:
    try:
        return encode_answer(totals.add_up(root, _parse_question(question)))
    except SwarmhookError as error:
        return json.dumps({"format": FORMAT, "error": error.problem.message, "fix": error.problem.fix}).encode()


def _parse_question(text: str) -> Query:
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise ValueError(text)
        since, until = (_number(document[bound], END_OF_TIME) for bound in ("since", "until"))
        return Query(since, until, tuple(map(totals.parse_grouping, _unpacked(document["by"]))))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise SwarmhookError("its monitor does not understand the query", _UPGRADE) from error


def encode_answer(found: Totals) -> bytes:
    """If the names do not all fit, the smallest are added up as one, so that the total stays true."""
    ranked = sorted(found.sums.items(), key=lambda item: -item[1].reserved)
    caveats = [[each.cause, each.times, each.seconds, each.began, each.ended] for each in found.caveats]
    room = reports.ATTACHMENT_LIMIT - 64 * limits.KIB
    rows = []
    others = Sum()
    for name, amount in ranked:
        row = _row(name, amount)
        room -= len(json.dumps(row)) + len(", ")
        if room > 0:
            rows.append(row)
        else:
            others.add(amount)
    if others.reserved:
        rows.append(_row((OTHERS,) * len(ranked[0][0]), others))
    return json.dumps({"format": FORMAT, "sums": rows, "caveats": caveats}).encode()


def _unpacked(value: object) -> tuple[str, ...]:
    """In this format, a single text may also stand without a list."""
    return tuple(map(_text, value[: totals.MOST_GROUPINGS])) if isinstance(value, list) and value else (_text(value),)


def _row(name: Name, amount: Sum) -> list[object]:
    return [name, round(amount.reserved, 3), round(amount.measured, 6), round(amount.work, 4)]


def parse_answer(data: bytes) -> Totals:
    """From another machine, so every value is checked. Later releases may add fields, and columns on the right."""
    found = Totals()
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise SwarmhookError(f"its answer has format {brief(str(document['format']))}, not {FORMAT}", _UPGRADE)
        if "error" in document:
            raise SwarmhookError(_text(document["error"]), _text(document["fix"]))
        for name, reserved, measured, work, *_ in document["sums"]:
            found.add(_unpacked(name), Sum(_number(reserved), _number(measured), _number(work)))
        for cause, times, seconds, began, ended, *_ in document["caveats"]:
            moments = (_number(began, END_OF_TIME), _number(ended, END_OF_TIME))
            found.caveats.append(Caveat(_text(cause), int(_number(times)), _number(seconds), *moments))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise SwarmhookError("its answer cannot be read", "run 'sudo swarmhook usage' on that node") from error
    return found


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value[:_TEXT_LIMIT]


def _number(value: object, most: float = _LARGEST_SUM) -> float:
    if not isinstance(value, (int, float)) or not 0 <= value <= most:
        raise ValueError(value)
    return value
