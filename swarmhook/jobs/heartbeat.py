"""A longer heartbeat for the swarm while the queue is in use, so that a short cut of the network costs no job.

Swarm gives a node up after three missed heartbeats, and stops its tasks when it returns. Any period other than Docker's
default is the operator's, and stays.
"""

from typing import TYPE_CHECKING

from swarmhook.engine import client
from swarmhook.engine.client import dig
from swarmhook.swarm import services

if TYPE_CHECKING:
    import docker

DOCKERS_SECONDS = 5
SECONDS = 30
NOTICE = (
    f"While the queue is in use, swarm's heartbeat is {SECONDS} s and not {DOCKERS_SECONDS}, so a short cut of the "
    f"network costs no job. A service on a dead node moves after {3 * SECONDS} s."
)
# It marks the period as ours to put back.
_LABEL = "swarmhook.heartbeat"


def is_lengthened(info: client.Info) -> bool:
    spec = dig(info, "Swarm", "Cluster", "Spec")
    return bool(dig(spec, "Labels", _LABEL)) and dig(spec, "Dispatcher", "HeartbeatPeriod") == SECONDS * 10**9


def adjust(api: "docker.APIClient", info: client.Info, *, is_queue_in_use: bool) -> str:
    """Says what it changed, if anything. All else in the swarm's settings is sent back as it came."""
    cluster = dig(info, "Swarm", "Cluster")
    spec = dig(cluster, "Spec") or {}
    labels = {key: value for key, value in (spec.get("Labels") or {}).items() if key != _LABEL}
    period = dig(spec, "Dispatcher", "HeartbeatPeriod")
    if is_queue_in_use and period == DOCKERS_SECONDS * 10**9:
        labels[_LABEL], period = "lengthened", SECONDS * 10**9
    elif not is_queue_in_use and is_lengthened(info):
        period = DOCKERS_SECONDS * 10**9
    elif is_lengthened(info) or not dig(spec, "Labels", _LABEL):
        return ""
    changed = {**spec, "Labels": labels, "Dispatcher": {**spec["Dispatcher"], "HeartbeatPeriod": period}}
    url, version = client.url_of(api, "/swarm/update"), {"version": cluster["Version"]["Index"]}
    response = api.post(url, params=version, json=changed, timeout=client.TIMEOUT_SECONDS)
    if "out of sequence" in response.text:
        return ""  # the next pass looks again
    services.check(response, "change the swarm's heartbeat")
    return f"the swarm's heartbeat is now {period / 10**9:g} s"
