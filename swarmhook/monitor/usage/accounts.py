"""What Docker says of a container: whose it is, and when it started and finished.

A container that has been removed lives on in Docker's list of recent events, with its name and labels.
"""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from swarmhook.engine import client
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.swarm.state import dig

from .. import docker_gate
from .entries import Owner
from .periods import parse_date

if TYPE_CHECKING:
    import docker

MOST_LABELS = 64
LONGEST_TEXT = 256

_SWARMS_LABELS = "com.docker.swarm."
_SERVICE_LABEL = "com.docker.swarm.service.name"
_STACK_LABELS = ("com.docker.stack.namespace", "com.docker.compose.project")
_NOT_LABELS = ("name", "image", "exitCode", "execDuration")
# What Docker records for a container that it finds dead after a crash, with the time at which it found it.
_FOUND_DEAD = "255"

Json = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """About one run of a container, which is told from its other runs by when it started."""

    container: str
    earliest_start: float
    latest_start: float

    def fits(self, started: float) -> bool:
        return self.earliest_start <= started <= self.latest_start


@dataclass(frozen=True)
class Account:
    owner: Owner | None = None  # None for a container that Docker does not know
    started: float | None = None
    finished: float | None = None


def ask(root: str, questions: Mapping[str, Question]) -> dict[str, Account] | None:
    """None if Docker does not answer, which the monitor reports elsewhere."""
    if not docker_gate.is_open(root):
        return None
    try:
        with client.connect(root, local=True) as api:
            events = cache(partial(_recent_events, api))
            return {key: _account(api, question, events) for key, question in questions.items()}
    except SwarmhookError:
        return None


def owner_of(name: str, labels: Mapping[str, str]) -> Owner:
    """Swarm's own labels are left out, since they differ for each task. Of too many, the shortest names stay."""
    names = sorted((name for name in labels if not name.startswith(_SWARMS_LABELS)), key=len)[:MOST_LABELS]
    kept = {name[:LONGEST_TEXT]: labels[name][:LONGEST_TEXT] for name in sorted(names)}
    stack = next((labels[label] for label in _STACK_LABELS if label in labels), "")
    service = labels.get(_SERVICE_LABEL) or name.removeprefix("/")
    return Owner(service[:LONGEST_TEXT], stack[:LONGEST_TEXT], kept)


def _account(api: "docker.APIClient", question: Question, events: Callable[[], list[Json]]) -> Account:
    inspected = _inspected(api, question)
    if inspected.started is not None:
        return inspected
    from_events = _from_events(question, events())
    return replace(from_events, owner=inspected.owner or from_events.owner)


def _inspected(api: "docker.APIClient", question: Question) -> Account:
    """Docker keeps only the times of a container's latest run."""
    import docker

    try:
        details = api.inspect_container(question.container)
    except (docker.errors.APIError, docker.errors.NullResource):
        return Account()
    owner = owner_of(details.get("Name") or "", dig(details, "Config", "Labels") or {})
    state = details.get("State") or {}
    started, finished = (parse_date(state.get(field) or "") for field in ("StartedAt", "FinishedAt"))
    if started is None or not question.fits(started):
        return Account(owner)
    if finished is None or finished < started or str(state.get("ExitCode")) == _FOUND_DEAD:
        return Account(owner, started)
    return Account(owner, started, finished)


def _from_events(question: Question, all_events: list[Json]) -> Account:
    events = [
        event
        for event in all_events
        if dig(event, "Actor", "ID") == question.container and _time_of(event) >= question.earliest_start
    ]
    if not events:
        return Account()
    attributes = dig(events[0], "Actor", "Attributes") or {}
    labels = {name: value for name, value in attributes.items() if name not in _NOT_LABELS}
    owner = owner_of(attributes.get("name", ""), labels)

    start = next((event for event in events if event["Action"] == "start" and question.fits(_time_of(event))), None)
    # The start may have been pushed out of Docker's list. A finish that comes before it is an earlier run's.
    after = events[events.index(start) + 1 :] if start else events
    started = _time_of(start) if start else None
    if not after or after[0]["Action"] != "die" or dig(after[0], "Actor", "Attributes", "exitCode") == _FOUND_DEAD:
        return Account(owner, started)
    return Account(owner, started, _time_of(after[0]))


def _time_of(event: Json) -> float:
    return int(event["timeNano"]) / 1e9


def _recent_events(api: "docker.APIClient") -> list[Json]:
    """Not by `api.events`, which would wait for ever for a Docker that hangs."""
    filters = json.dumps({"type": ["container"], "event": ["start", "die"]})
    query = {"since": "1", "until": f"{time.time():.6f}", "filters": filters}
    reply = api.get(f"{api.base_url}/v{api.api_version}/events", params=query, timeout=client.TIMEOUT_SECONDS)
    return [json.loads(line) for line in reply.content.splitlines()] if reply.ok else []
