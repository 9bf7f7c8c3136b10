"""Talking to a Docker daemon, and comparing what it runs with what daemon.json says."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from swarmhook.engine import resources
from swarmhook.runtime.errors import SwarmhookError, brief

from .daemon_json import RESOURCES, RUNTIME_NAME, DaemonJson

if TYPE_CHECKING:
    import docker

TIMEOUT_SECONDS = 10
SYSTEM_SOCKET = "/var/run/docker.sock"
LABEL_PREFIX = "swarmhook."

Info = dict[str, Any]


class NotAllowed(SwarmhookError):
    pass


@contextmanager
def connect(root: str = "", *, local: bool = False) -> Iterator["docker.APIClient"]:
    """The daemon of DOCKER_HOST or the current context, or with `local` the one that this node's files are for."""
    import docker
    import requests

    host = os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT", "")
    where = host or "the current context"
    try:
        if (local and not host.startswith("unix://")) or (root and not host):
            where = f"unix://{root}{SYSTEM_SOCKET}"
            api = docker.APIClient(where, timeout=TIMEOUT_SECONDS)
        else:
            api = docker.from_env(timeout=TIMEOUT_SECONDS, use_ssh_client=True).api
        with api:
            yield api
    except docker.errors.APIError as error:
        raise SwarmhookError(f"Docker answered: {brief(str(error.explanation or error), 1000)}") from error
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise _unreachable(where, str(error)) from error


def _unreachable(where: str, reason: str) -> SwarmhookError:
    if "timed out" in reason.lower():
        problem = f"Docker ({where}) did not answer within {TIMEOUT_SECONDS} s"
        return SwarmhookError(problem, "see why with 'journalctl -u docker' on its host")
    if "PermissionError" in reason:
        return NotAllowed(f"this user may not use Docker's socket ({where})", "run this with sudo")
    if "FileNotFoundError" in reason or "refused" in reason:
        return SwarmhookError(f"Docker is not running ({where})", "start it with 'sudo systemctl start docker'")
    return SwarmhookError(
        f"cannot reach Docker ({where}): {brief(reason, 300)}", "check DOCKER_HOST and 'docker context'"
    )


def local_info(root: str) -> Info | None:
    try:
        with connect(root, local=True) as api:
            info: Info = api.info()
    except SwarmhookError:
        return None
    return info


def is_this_machine(info: Info) -> bool:
    return bool(info.get("Name") == os.uname().nodename)


def differences(daemon: DaemonJson, info: Info) -> dict[str, str]:
    """What the running daemon has not taken up from the file, by key."""

    def entries(grouped: resources.Resources) -> set[str]:
        return {f"{kind}={value}" for kind, values in grouped.items() for value in values}

    def our_labels(labels: list[str]) -> set[str]:
        return {label for label in labels if label.startswith(LABEL_PREFIX)}

    def our_runtime(runtimes: dict[str, Any]) -> set[str]:
        return {str(runtimes[RUNTIME_NAME].get("path"))} if RUNTIME_NAME in runtimes else set()

    pairs = {
        RESOURCES: (
            entries(resources.group(daemon.resources)),
            entries(resources.from_api(info.get("GenericResources"))),
        ),
        "default-runtime": ({daemon.default_runtime or "runc"}, {str(info.get("DefaultRuntime"))}),
        "runtimes": (our_runtime(daemon.runtimes), our_runtime(info.get("Runtimes") or {})),
        "labels": (our_labels(daemon.labels), our_labels(info.get("Labels") or [])),
    }
    return {key: _describe(wanted, running) for key, (wanted, running) in pairs.items() if wanted != running}


def _describe(wanted: set[str], running: set[str]) -> str:
    def some(values: set[str]) -> str:
        return min(values) + (f" and {len(values) - 1} more" if len(values) > 1 else "")

    parts = [f"lacks {some(wanted - running)}"] if wanted - running else []
    return " and ".join(parts + ([f"still has {some(running - wanted)}"] if running - wanted else []))
