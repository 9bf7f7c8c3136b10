"""Creating and removing swarmhook's own services. Another manager may be doing the same at the same moment."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.labels import ROLE_LABEL
from swarmhook.base.shapes import Json
from swarmhook.engine import client
from swarmhook.node import reports

from . import state
from .state import Role, Service, Swarm

if TYPE_CHECKING:
    import docker
    import requests

NAME_PREFIX = "swarmhook-"
REPORT_MOUNT = "/report"
NOBODY = 65534
_RETRY_NANOSECONDS = 5 * 10**9
_POLL_SECONDS = 0.25


def specification(
    name: str, role: Role, image: str, command: list[str], labels: dict[str, str], constraints: list[str]
) -> Json:
    """A global service with no privileges, no GPU and a small log, which ends at once when it is told to."""
    labels = {ROLE_LABEL: role, **labels}
    container = {
        "Image": image,
        "Command": command,
        "Labels": labels,
        "Env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "User": f"{NOBODY}:{NOBODY}",
        "ReadOnly": True,
        "CapabilityDrop": ["ALL"],
        "Privileges": {"NoNewPrivileges": True},
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGKILL",
    }
    template = {
        "ContainerSpec": container,
        "Placement": {"Constraints": constraints},
        "RestartPolicy": {"Condition": "any", "Delay": _RETRY_NANOSECONDS},
        "LogDriver": log_driver(megabytes=1),
    }
    return {
        "Name": name,
        "Labels": labels,
        "TaskTemplate": template,
        "Mode": {"Global": {}},
        "UpdateConfig": {"Parallelism": 0, "FailureAction": "continue"},
    }


def log_driver(megabytes: int) -> Json:
    """A log of a fixed size.

    The node's default driver may keep everything for ever, or nothing that can be read back.
    """
    return {"Name": "json-file", "Options": {"max-size": f"{megabytes}m", "max-file": "2"}}


def mount_report_folder(spec: Json) -> None:
    mount = {"Type": "bind", "Source": reports.FOLDER, "Target": REPORT_MOUNT, "ReadOnly": True}
    spec["TaskTemplate"]["ContainerSpec"]["Mounts"] = [mount]


def with_role(swarm: Swarm, role: Role) -> list[Service]:
    return [service for service in swarm.own_services if service.role == role and service.name.startswith(NAME_PREFIX)]


def create(api: "docker.APIClient", spec: Json, login: bytes | None = None) -> bool:
    """False if it exists already. The SDK's own call would hand this user's registry password to every node."""
    url = client.url_of(api, "/services/create")
    response = api.post(url, json=spec, headers={"X-Registry-Auth": login}, timeout=client.TIMEOUT_SECONDS)
    if response.status_code == HTTPStatus.CONFLICT:
        return False
    check(response, f"create the service {spec['Name']}")
    return True


def update(api: "docker.APIClient", service: Service, spec: Json) -> bool:
    """False if someone else has just changed or removed it."""
    url = client.url_of(api, f"/services/{service.id}/update")
    version = {"version": service.raw["Version"]["Index"]}
    response = api.post(url, params=version, json=spec, timeout=client.TIMEOUT_SECONDS)
    if response.status_code == HTTPStatus.NOT_FOUND or (not response.ok and "out of sequence" in response.text):
        return False
    check(response, f"update the service {service.name}")
    return True


def remove(api: "docker.APIClient", name_or_id: str) -> bool:
    """False if it is gone already."""
    response = api.delete(client.url_of(api, f"/services/{name_or_id}"), timeout=client.TIMEOUT_SECONDS)
    if response.status_code == HTTPStatus.NOT_FOUND or (not response.ok and "does not exist" in response.text):
        return False
    check(response, f"remove the service {name_or_id}")
    return True


def check(response: "requests.Response", purpose: str) -> None:
    if not response.ok:
        raise SwarmhookError(f"Docker would not {purpose}: {client.complaint_in(response)}")


def wait_until(
    api: "docker.APIClient", is_done: Callable[[Swarm], bool], seconds: float, *, only_own: bool = False
) -> Swarm:
    """The swarm once the condition holds, or as it is when the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(_POLL_SECONDS)
        swarm = state.fetch_own(api) if only_own else state.fetch(api)
        if is_done(swarm) or time.monotonic() > deadline:
            return swarm
