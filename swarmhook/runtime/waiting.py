"""The two times that a swarm task's create waits, both without the lock.

When the node refuses a task, or the task dies on a bad card, swarm hands the same unit to the next one, and so through
all that wait. While a create waits, its task keeps the unit, and a placeholder has the time to get in line for it.
"""

from __future__ import annotations

import os
import time

from swarmhook.base import files, paths
from swarmhook.base.errors import SwarmhookError

from .spec import view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from swarmhook.base.shapes import Lease

    from .container import Container

    T = TypeVar("T")

# From a change on this node to its placeholder: the report, the relay and the leader's monitor, on a busy day.
NEWS_SECONDS = 5
# After a restart of Docker the relay has to start first. No longer, since `docker inspect` of the container waits too.
CARD_SECONDS = NEWS_SECONDS + 10
LOOK_SECONDS = 5
_POLL_SECONDS = 0.2
_MONITOR_IS_GONE_SECONDS = 60
# A container that ends well, or is stopped or killed, says nothing against its card.
_HARMLESS_EXITS = (0, 137, 143)


def for_a_card(attempt: Callable[[], T]) -> T:
    """Tries again until the refusal has passed, or the time is up."""
    deadline = time.monotonic() + CARD_SECONDS
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            return attempt()
        except SwarmhookError as refusal:
            if not refusal.is_worth_a_wait or time.monotonic() > deadline:
                raise


def for_the_monitor(container: Container, ended: list[Lease]) -> bool:
    """A holder that has just crashed may have lost its card, so the monitor looks first. Says whether it was asked."""
    request = container.root + paths.HEALTH_REQUEST
    exits = [view(container.docker_record(lease["container"]), "State").get("ExitCode", 0) for lease in ended]
    has_crashed = any(status not in _HARMLESS_EXITS for status in exits)
    if has_crashed and _age(container.root + paths.REPORT_FOLDER) < _MONITOR_IS_GONE_SECONDS:
        files.replace(request, b"")
    if _age(request) > LOOK_SECONDS or not container.is_task(container.id):
        return False
    deadline = time.monotonic() + LOOK_SECONDS
    while os.path.exists(request) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return True


def _age(path: str) -> float:
    try:
        return abs(time.time() - os.stat(path).st_mtime)
    except OSError:
        return float("inf")
