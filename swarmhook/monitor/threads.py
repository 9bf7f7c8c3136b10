"""The monitor's threads. Each refreshes one value, so one that fails or hangs stops no other."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from swarmhook.base import tracebacks
from swarmhook.base.errors import Problem, SwarmhookError

T = TypeVar("T")


class Log:
    """Says each problem once, and keeps those that still hold."""

    def __init__(self, root: str, say: Callable[[str], None], warn: Callable[[Problem], None]) -> None:
        self.say = say
        self.failed: set[str] = set()
        self._root = root
        self._warn = warn
        self._problems: dict[str, list[Problem]] = {}

    @property
    def problems(self) -> list[Problem]:
        by_topic = self._problems.copy()  # other threads write to it
        return list(dict.fromkeys(problem for problems in by_topic.values() for problem in problems))

    def note(self, topic: str, problems: list[Problem]) -> None:
        """What is wrong under this topic now, in place of what was before."""
        known = self.problems
        self._problems[topic] = problems
        for problem in problems:
            if problem not in known:
                self._warn(problem)

    def attempt(self, topic: str, work: Callable[[], T]) -> T | None:
        """What the work returns, or None if it failed."""
        try:
            result = work()
        except Exception as error:
            self.failed.add(topic)
            self.note(
                topic, [error.problem if isinstance(error, SwarmhookError) else tracebacks.report(self._root, error)]
            )
            return None
        self.failed.discard(topic)
        self.note(topic, [])
        return result


class Repeating(Generic[T]):
    def __init__(self, topic: str, work: Callable[[], T], log: Log) -> None:
        self.latest: T | None = None  # None before the first run, and after one that failed
        self._topic = topic
        self._work = work
        self._log = log
        self._is_due = threading.Event()
        self._one_at_a_time = threading.Lock()

    def run(self) -> None:
        with self._one_at_a_time:
            self.latest = self._log.attempt(self._topic, self._work)

    def start(self, every: float | None, *, after_a_wake: float | None = None) -> None:
        """With `after_a_wake`, the next pause is that short, and each later one twice as long until it is `every`."""
        threading.Thread(target=self._repeat, args=(every, after_a_wake), name=self._topic, daemon=True).start()

    def wake(self) -> None:
        """Has it run again as soon as it can."""
        self._is_due.set()

    def _repeat(self, every: float | None, after_a_wake: float | None) -> None:
        pause = after_a_wake or every
        while True:
            self._is_due.clear()
            self.run()
            was_woken = self._is_due.wait(pause)
            if every and pause and after_a_wake:
                pause = after_a_wake if was_woken else min(2 * pause, every)
