"""A job that may be slow, run beside the monitor's loop so that it delays nothing else."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """At most one run at a time, so a job that hangs does not pile up."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._result: T | None = None

    @property
    def is_idle(self) -> bool:
        """Whether the last run has ended, and its result has been collected."""
        return self._thread is None

    def start(self, job: Callable[[], T | None]) -> None:
        """Does nothing unless idle. The job must not raise."""
        if not self.is_idle:
            return

        def run() -> None:
            self._result = job()

        # Not a ThreadPoolExecutor, whose threads would keep the process from exiting.
        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def collect(self, patience: float | None = 0) -> T | None:
        """The result of a run that has ended, once. A patience of None waits for it."""
        if self._thread is None:
            return None
        self._thread.join(patience)
        if self._thread.is_alive():
            return None
        result, self._result, self._thread = self._result, None, None
        return result
