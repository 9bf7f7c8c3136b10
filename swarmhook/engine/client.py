"""Talking to a Docker daemon."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief

from . import dockerd, systemd

if TYPE_CHECKING:
    import docker
    import requests

TIMEOUT_SECONDS = 10

Info = dict[str, Any]


class NotAllowed(SwarmhookError):
    """This user may not use the socket."""


class NotRunning(SwarmhookError):
    """Nothing listens at the address."""


class NoAnswer(SwarmhookError):
    """The time limit passed."""


@contextmanager
def connect(root: str = "", *, local: bool = False) -> Iterator["docker.APIClient"]:
    """The daemon of DOCKER_HOST or the current context, or with `local` the one that this node's files are for.

    It never starts a Docker that someone has stopped.
    """
    with plain_errors("the current context"):
        parameters = _parameters(root, local)
    where = parameters["base_url"]
    with plain_errors(where):
        is_local = local or where.endswith("/run/docker.sock")
        if is_local and where.startswith("unix://") and systemd.would_start_docker(root):
            raise _not_running(where)
        with _open(parameters) as api:
            yield api


@contextmanager
def plain_errors(where: str) -> Iterator[None]:
    """Turns the libraries' errors into ours. Only code that catches errors inside `connect` needs this itself."""
    # Imported late, since they take longer to load than most commands take to run.
    import docker
    import requests

    try:
        yield
    except docker.errors.APIError as error:
        raise SwarmhookError(f"Docker answered: {brief(str(error.explanation or error), 1000)}") from error
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise _unreachable(where, error) from error


@contextmanager
def connect_to_manager(root: str = "") -> Iterator["docker.APIClient"]:
    with connect(root) as api:
        require_manager(api.info())
        yield api


def current_address() -> str:
    """That of the daemon which DOCKER_HOST or the current context names."""
    return str(_parameters("", local=False)["base_url"])


def _parameters(root: str, local: bool) -> dict[str, Any]:
    """The address as `base_url`, and whatever TLS needs."""
    from docker.context import ContextAPI
    from docker.utils import kwargs_from_env

    host = os.environ.get("DOCKER_HOST", "")
    if host.startswith("unix://") or (host and not local):
        return dict(kwargs_from_env())
    if not local and (not root or os.environ.get("DOCKER_CONTEXT")):
        context = ContextAPI.kwargs_from_context()
        if context and not context["base_url"].endswith(f"unix://{dockerd.SYSTEM_SOCKET}"):
            return {**kwargs_from_env(), **context}
    url = dockerd.of_local_daemon(root)
    if not url:
        raise SwarmhookError(
            "this node's Docker listens only on TCP with TLS, so swarmhook cannot ask it",
            f'add "unix://{dockerd.SYSTEM_SOCKET}" to its hosts',
        )
    return {"base_url": url}


def _open(parameters: dict[str, Any]) -> AbstractContextManager["docker.APIClient"]:
    import docker

    from . import ssh

    if parameters["base_url"].startswith("ssh://"):
        return ssh.connect(parameters["base_url"], TIMEOUT_SECONDS)
    return docker.APIClient(timeout=TIMEOUT_SECONDS, **parameters)


def _unreachable(where: str, error: BaseException) -> SwarmhookError:
    causes = _causes(error)
    for cause in causes:
        if isinstance(cause, TimeoutError):
            problem = f"Docker ({where}) did not answer within {TIMEOUT_SECONDS} s"
            return NoAnswer(problem, "see why with 'journalctl -u docker' on its host")
        if isinstance(cause, PermissionError):
            return NotAllowed(f"this user may not use Docker's socket ({where})", "run this with sudo")
        if isinstance(cause, (FileNotFoundError, ConnectionRefusedError)):
            return _not_running(where)
    problem = f"cannot reach Docker ({where}): {brief(str(causes[-1]), 300)}"
    return SwarmhookError(problem, "check DOCKER_HOST and 'docker context ls'")


def _not_running(where: str) -> NotRunning:
    return NotRunning(f"Docker is not running ({where})", "start it with 'sudo systemctl start docker'")


def _causes(error: BaseException) -> list[BaseException]:
    """From the outermost in. The SDK, requests and urllib3 each wrap what the socket raised."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def local_info(root: str) -> Info | None:
    try:
        with connect(root, local=True) as api:
            info: Info = api.info()
    except SwarmhookError:
        return None
    return info


def is_over_ssh(api: "docker.APIClient") -> bool:
    """Each request made at the same time as another is then a login, and sshd allows only a few at once."""
    from . import ssh

    return ssh.carries(api)


def is_this_machine(info: Info) -> bool:
    return bool(info.get("Name") == os.uname().nodename)


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if value else None
    return value


def url_of(api: "docker.APIClient", path: str) -> str:
    return f"{api.base_url}/v{api.api_version}{path}"


def complaint_in(response: "requests.Response") -> str:
    try:
        return brief(str(response.json()["message"]).rpartition(" desc = ")[2], 300)  # without gRPC's preamble
    except (ValueError, KeyError, TypeError):
        return brief(response.text, 300)


def is_manager(info: Info) -> bool:
    return bool(dig(info, "Swarm", "ControlAvailable"))


def is_leader(api: "docker.APIClient", info: Info) -> bool:
    if not is_manager(info):
        return False
    return bool(dig(api.inspect_node(info["Swarm"]["NodeID"]), "ManagerStatus", "Leader"))


def require_manager(info: Info) -> None:
    if not is_manager(info):
        where = "a worker" if dig(info, "Swarm", "LocalNodeState") == "active" else "not in a swarm"
        raise SwarmhookError(f"{info.get('Name')} is {where}", "run this on a manager, or point DOCKER_HOST at one")
