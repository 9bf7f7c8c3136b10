"""What the monitor does for the whole swarm: the leader syncs and admits jobs, and any manager counts who waits."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from swarmhook.base.errors import Problem
from swarmhook.engine import client
from swarmhook.jobs import heartbeat, queue
from swarmhook.node import network
from swarmhook.swarm import relay, state, sync

from .figures import Waiting
from .threads import Log

if TYPE_CHECKING:
    import docker


class Leader:
    def __init__(self, root: str, log: Log, *, counts_waiting: bool) -> None:
        self._root = root
        self._log = log
        self._counts_waiting = counts_waiting
        self._memory = sync.Memory()
        self._queue_memory = queue.Memory()
        self.interface = ""  # the one with this node's address in the swarm, which each pass learns on the way
        self._on_news: Callable[[], None] | None = None
        self._followers: relay.Followers | None = None
        self._events: threading.Thread | None = None

    def follow_the_swarm(self, on_news: Callable[[], None]) -> None:
        """While it leads, it is to be woken by each change of a report, a node or a service."""
        self._on_news = on_news
        self._followers = relay.Followers(on_news)
        self._memory.read = self._followers.read

    def attend(self) -> Waiting | None:
        """Returns who waits, on a manager that publishes metrics."""
        # The report already says when Docker is stopped.
        with suppress(client.NotRunning), client.connect(self._root, local=True) as api:
            info = api.info()
            self.interface = network.interface_with(client.dig(info, "Swarm", "NodeAddr") or "")
            if client.is_leader(api, info):
                swarm = self._lead(api, info)
                return Waiting.of(swarm) if self._counts_waiting else None
            self._step_down()
            if self._counts_waiting and client.is_manager(info):
                return Waiting.of(state.fetch(api))
        return None

    def _lead(self, api: "docker.APIClient", info: client.Info) -> state.Swarm:
        if self._on_news and not (self._events and self._events.is_alive()):
            self._events = threading.Thread(target=_follow_events, args=(api, self._on_news), daemon=True)
            self._events.start()
        # Trouble with the placeholders must not hold up the queue.
        outcome = self._log.attempt("placeholders", lambda: self._sync(api))
        if outcome is None:
            swarm = state.fetch(api)
            outcome = sync.Outcome([], [], swarm, self._memory.read(api, swarm))
        self._tell("sync", outcome.changes, outcome.problems)
        reports = relay.fresh_reports(outcome.readings)
        self._tell("jobs", *queue.attend(api, outcome.swarm, reports, self._queue_memory, time.time()))
        if change := heartbeat.adjust(api, info, is_queue_in_use=self._queue_memory.is_in_use(time.time())):
            self._log.say(change)
        return outcome.swarm

    def _sync(self, api: "docker.APIClient") -> sync.Outcome:
        with client.plain_errors("on this node"):
            return sync.run(api, memory=self._memory)

    def _tell(self, topic: str, changes: list[str], problems: list[Problem]) -> None:
        self._log.note(topic, problems)
        for change in changes:
            self._log.say(change)

    def _step_down(self) -> None:
        for topic in ("placeholders", "sync", "jobs"):
            self._log.note(topic, [])
        if self._followers:
            self._followers.stop()


def _follow_events(api: "docker.APIClient", on_news: Callable[[], None]) -> None:
    """Until Docker stops. The next pass then starts it again."""
    import requests

    filters = json.dumps({"type": ["node", "service"]})
    with (
        suppress(requests.RequestException),
        api.get(client.url_of(api, "/events"), params={"filters": filters}, stream=True, timeout=None) as response,
    ):
        for _ in response.iter_content(chunk_size=None):
            on_news()
