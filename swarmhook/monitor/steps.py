"""Keeps one failing step of the monitor from stopping the others, and says each trouble once."""

from collections.abc import Callable
from typing import TypeVar

from swarmhook.runtime import tracebacks
from swarmhook.runtime.errors import Problem, SwarmhookError

T = TypeVar("T")


class Steps:
    def __init__(self, root: str, warn: Callable[[Problem], None]) -> None:
        self._root = root
        self._warn = warn
        self._problems: dict[str, list[Problem]] = {}
        self._failed: set[str] = set()

    @property
    def problems(self) -> list[Problem]:
        """Those that the last run of each step had."""
        by_step = self._problems.copy()  # other threads run steps too
        return list(dict.fromkeys(problem for problems in by_step.values() for problem in problems))

    @property
    def any_failed(self) -> bool:
        return bool(self._failed)

    def attempt(self, step: str, work: Callable[[], T]) -> T | None:
        """What the work returns, or None if it failed."""
        try:
            result = work()
        except SwarmhookError as error:
            problem = error.problem
        except Exception as error:
            problem = tracebacks.report(self._root, error)
        else:
            self._failed.discard(step)
            self.note(step, [])
            return result
        self._failed.add(step)
        self.note(step, [problem])
        return None

    def note(self, topic: str, problems: list[Problem]) -> None:
        """What is wrong under this topic now, in place of what was before."""
        known = self.problems
        self._problems[topic] = problems
        for problem in problems:
            if problem not in known:
                self._warn(problem)
