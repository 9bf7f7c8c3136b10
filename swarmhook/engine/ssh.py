"""Docker over ssh://, through the ssh program as the docker command does it.

The SDK's own transport needs paramiko, which is not pure Python, and it has no time limit. Here ssh gets one end of a
socket pair, so the SDK sees an ordinary socket.
"""

import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import docker
import requests
from docker.constants import DEFAULT_DOCKER_API_VERSION
from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief, quoted

_PLACEHOLDER = "unix:///ssh"  # has the SDK send its requests to the adapter mounted at _SCHEME
_SCHEME = "http+docker://"
_STDERR_BYTES = 4096


class _Tunnels:
    """One ssh process for each HTTP connection."""

    def __init__(self, url: str) -> None:
        self._command = _command(url)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115

    def open(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                end = theirs.fileno()
                self._processes.append(subprocess.Popen(self._command, stdin=end, stdout=end, stderr=self._stderr))
            except OSError as error:
                ours.close()
                problem = f"cannot run ssh ({error.strerror}), which an ssh:// address needs"
                raise SwarmhookError(problem, "install openssh-client") from error
        return ours

    def complaint(self) -> str:
        """The last words of an ssh that has failed."""
        if not any(map(_has_failed, self._processes[-1:])):
            return ""
        self._stderr.seek(0)
        lines = self._stderr.read(_STDERR_BYTES).decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "ssh ended without a word"

    def close(self) -> None:
        for process in self._processes:
            process.terminate()
            try:
                process.wait(1)
            except subprocess.TimeoutExpired:
                process.kill()
        self._stderr.close()


def _has_failed(process: subprocess.Popen[bytes]) -> bool:
    try:
        return process.wait(0.5) != 0  # it closes the socket a moment before it ends
    except subprocess.TimeoutExpired:
        return False


class _Connection(UnixHTTPConnection):
    def __init__(self, tunnels: _Tunnels, seconds: float) -> None:
        super().__init__(_PLACEHOLDER, "")
        self._tunnels, self._seconds = tunnels, seconds

    def connect(self) -> None:
        self.sock = self._tunnels.open()
        self.sock.settimeout(self._seconds)


class _Pool(UnixHTTPConnectionPool):
    def __init__(self, tunnels: _Tunnels, seconds: float) -> None:
        super().__init__(_PLACEHOLDER, "")
        self._tunnels, self._seconds = tunnels, seconds

    def _new_conn(self) -> Any:
        return _Connection(self._tunnels, self._seconds)


class _Adapter(UnixHTTPAdapter):
    """One pool for all URLs, so that a command logs in once."""

    def __init__(self, pool: _Pool) -> None:
        super().__init__(_PLACEHOLDER)
        self._pool = pool

    def get_connection(self, url: Any, proxies: Any = None) -> _Pool:
        return self._pool


def _command(url: str) -> list[str]:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host:
        raise SwarmhookError(f"{quoted(url)} is not an ssh address", "write it as ssh://USER@HOST or ssh://HOST:PORT")
    options = ["-T"]
    if parts.username:
        options += ["-l", unquote(parts.username)]
    if port:
        options += ["-p", str(port)]
    remote = ["docker", "system", "dial-stdio"]
    if parts.path.strip("/"):
        remote.insert(1, f"--host=unix://{parts.path}")
    return ["ssh", *options, "--", host, shlex.join(remote)]


@contextmanager
def connect(url: str, seconds: int) -> Iterator[docker.APIClient]:
    tunnels = _Tunnels(url)
    pool = _Pool(tunnels, seconds)

    def client(version: str) -> docker.APIClient:
        api = docker.APIClient(_PLACEHOLDER, version=version, timeout=seconds)
        api.mount(_SCHEME, _Adapter(pool))
        return api

    try:
        # A client given no version would ask for one before our adapter is mounted.
        version = client(DEFAULT_DOCKER_API_VERSION).version(api_version=False)["ApiVersion"]
        with client(version) as api:
            yield api
    except requests.ConnectionError as error:
        complaint = tunnels.complaint()
        if not complaint:
            raise
        raise SwarmhookError(
            f"cannot reach Docker ({url}): {brief(complaint, 300)}",
            "check that ssh logs in there without a question, and that this user may run docker",
        ) from error
    finally:
        pool.close()
        tunnels.close()


def carries(api: docker.APIClient) -> bool:
    return isinstance(api.adapters.get(_SCHEME), _Adapter)
