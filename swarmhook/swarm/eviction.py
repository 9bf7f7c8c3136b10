"""Who holds a cordoned GPU, and stopping them at a moment when swarm will not send them straight back."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from swarmhook.base import events, ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.labels import GRACE_LABEL
from swarmhook.base.shapes import Json
from swarmhook.base.words import counted
from swarmhook.engine import client, containers
from swarmhook.engine.client import dig
from swarmhook.node import reports
from swarmhook.node.cards import Card, Holder
from swarmhook.node.reports import Report
from swarmhook.runtime.waiting import NEWS_SECONDS

_SWARMS_USUAL_GRACE_NANOSECONDS = 10 * 10**9
_NEVER = -1  # as Docker's time to wait before it kills


@dataclass(frozen=True)
class Terms:
    """How a holder is stopped, and what becomes of it."""

    kill_after: int | None  # in seconds, _NEVER, or None for what Docker gives the container
    warning: str  # why it may not be started again
    is_job: bool = False  # of the queue

    @property
    def waits_for_ever(self) -> bool:
        return self.kill_after == _NEVER


def holders_of(report: Report, card: Card) -> list[Holder]:
    """The containers on the card. The holders of a whole card count as holders of its slices too."""
    family = [each for each in report.cards if each.uuid in (card.uuid, card.parent) or each.parent == card.uuid]
    holders = {holder.container: holder for each in family for holder in each.holders}
    return sorted(holders.values(), key=lambda holder: holder.short_name)


def count_follows(root: str) -> bool:
    """Whether swarm will learn of a cordon by itself: a monitor writes reports here, and a relay carries them."""
    with suppress(SwarmhookError):
        has_relay = any(container.role == "relay" for container in containers.live(root).values())
        return has_relay and reports.has_monitor(root)
    return False


def replacements_fit(report: Report, leaving: list[Holder]) -> bool:
    """Whether this node could serve the tasks again. Swarm may well choose it, since they leave it with room."""
    tasks = {holder.task for holder in leaving if holder.task}
    for supply in report.supplies or ():
        free = supply.in_service - sum(claim.in_service for claim in supply.claims)
        if free < sum(claim.out_of_service for claim in supply.claims if claim.task in tasks):
            return False
    return True


def seconds_until_counted(cordoned_since: int) -> int:
    """How long swarm may take to learn of a cordon.

    A worker cannot see the placeholder, so it can only wait that long.
    """
    return min(max(cordoned_since + NEWS_SECONDS - int(time.time()), 0), NEWS_SECONDS)


def terms_for(root: str, holder: Holder, timeout: int | None) -> Terms:
    """How to stop this holder. It always gets its grace period, which for a task only a manager can look up."""
    if not holder.task:
        warning = f"Swarm did not start {holder.short_name}, so it will not be started again."
        return Terms(None if timeout is None else _at_least(_own_grace(root, holder), timeout), warning)
    if (grace := _grace_of_a_job(root, holder)) is not None:
        return Terms(max(grace, timeout or 0), "", is_job=True)
    task = _task_from_a_manager(root, holder.task)
    if task is None:
        warning = (
            f"Only a manager can tell whether swarm will start {holder.short_name} again. It will not if its restart "
            "condition is none, or if it ends with status 0 and is a job or restarts only on failure."
        )
        return Terms(_NEVER if timeout is None else timeout, warning)
    nanoseconds = task["Spec"]["ContainerSpec"].get("StopGracePeriod", _SWARMS_USUAL_GRACE_NANOSECONDS)
    return Terms(max(math.ceil(nanoseconds / 10**9), timeout or 0), _restart_warning(holder.short_name, task))


def _grace_of_a_job(root: str, holder: Holder) -> int | None:
    with suppress(SwarmhookError):
        if container := containers.live(root).get(holder.container):
            return ids.whole_number(container.labels.get(GRACE_LABEL, ""))
    return None


def _at_least(grace: int, timeout: int) -> int:
    return _NEVER if grace < 0 else max(grace, timeout)


def _own_grace(root: str, holder: Holder) -> int:
    with suppress(SwarmhookError), client.connect(root, local=True) as api:
        return api.inspect_container(holder.container)["Config"].get("StopTimeout") or 0
    return 0


def _task_from_a_manager(root: str, task_id: str) -> Json | None:
    """Swarm's record of the task, from this node's Docker or from the one that DOCKER_HOST names."""
    with suppress(SwarmhookError), client.connect(root) as api:
        if client.is_manager(api.info()):
            task: Json = api.inspect_task(task_id)  # type: ignore[no-untyped-call]
            return task
    return None


def _restart_warning(name: str, task: Json) -> str:
    condition = dig(task, "Spec", "RestartPolicy", "Condition")
    if condition == "none":
        return f"Swarm will not start {name} again, because its restart condition is none."
    if task.get("DesiredState") == "complete":
        return f"{name} belongs to a job. If it ends with status 0, swarm counts it as done, and does not rerun it."
    if condition == "on-failure":
        return f"If {name} ends with status 0, swarm does not start it again, because it restarts only on failure."
    if attempts := dig(task, "Spec", "RestartPolicy", "MaxAttempts"):
        return f"Swarm gives {name} only {counted(attempts, 'restart')}, and this uses up one."
    return ""


def stop(root: str, holder: Holder, terms: Terms) -> int | None:
    """Returns its exit status, unless it was removed at once. The SDK's call cannot wait without a limit."""
    import docker

    if not holder.name:
        raise SwarmhookError(f"Docker does not know the container {holder.short_name}", "stop it with its own engine")
    events.record(root, "evicted", holder.container, "it is stopped, because its card is cordoned", holder.short_name)
    with client.connect(root, local=True) as api:
        url = client.url_of(api, f"/containers/{holder.container}/stop")
        response = api.post(url, params={"t": terms.kill_after}, timeout=None)
        if not response.ok and response.status_code != HTTPStatus.NOT_FOUND:
            raise SwarmhookError(f"Docker answered: {client.complaint_in(response)}")
        try:
            return int(api.inspect_container(holder.container)["State"]["ExitCode"])
        except docker.errors.NotFound:
            return None
