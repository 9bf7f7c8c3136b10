"""Where the metrics go: to a file and a port for the monitor, or to the caller for `swarmhook metrics`."""

import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from swarmhook.base import files
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.doctor import checks
from swarmhook.engine import client
from swarmhook.node import reports, survey
from swarmhook.node.look import look
from swarmhook.node.reports import Report
from swarmhook.swarm import state

from . import figures

MOST_CLIENTS = 64
CLIENT_SECONDS = 10

Address = tuple[str, int]  # the host is empty for every address of this node


class _Families(Collector):
    def __init__(self, families: Callable[[], list[Metric]]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families()


def _registry(families: Callable[[], list[Metric]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Families(families))
    return registry


def _text(families: list[Metric]) -> bytes:
    return generate_latest(_registry(lambda: families))


def measure(root: str) -> tuple[bytes, list[Problem]]:
    """The metrics of this moment, and what could not be seen. It needs no monitor, and writes nothing."""
    node = survey.survey(root)
    report = replace(look(node), findings=checks.for_report(node))
    waiting = None
    try:
        with client.connect(root, local=True) as api:
            waiting = figures.Waiting.of(state.fetch(api)) if client.is_manager(api.info()) else None
    except SwarmhookError as error:
        report.problems.append(error.problem)
    families = figures.of(report, not node.driver.problem, figures.count_events(root), waiting)
    if last := reports.last_written(root):
        families += figures.of_the_last_pass(report.written - last.age, last.age)
    return _text(families), list(dict.fromkeys(report.problems))


class Publisher:
    def __init__(self, root: str, textfile: str | None, address: Address | None) -> None:
        self.is_wanted = bool(textfile or address)
        self._root = root
        self._textfile = textfile and _plain_file(textfile)
        self._families: list[Metric] = []
        self._written, self._published = 0, 0.0
        if address:
            threading.Thread(target=_server(address, self._to_serve).serve_forever, daemon=True).start()

    def publish(self, report: Report, driver_up: bool, waiting: figures.Waiting | None) -> None:
        if not self.is_wanted:
            return
        self._written, self._published = report.written, time.monotonic()
        self._families = figures.of(report, driver_up, figures.count_events(self._root), waiting)
        if self._textfile:
            _write(self._textfile, _text(self._families + figures.of_the_last_pass(report.written, None)))

    def _to_serve(self) -> list[Metric]:
        if not self._families:
            return []
        return self._families + figures.of_the_last_pass(self._written, time.monotonic() - self._published)


def _plain_file(path: str) -> str:
    """It is replaced at each pass, which would destroy a device, a pipe or a link."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise SwarmhookError(f"--textfile {quoted(path)} is not a plain file", "name a file that ends in .prom")
    return os.path.realpath(path)


def _write(path: str, text: bytes) -> None:
    try:
        files.replace(path, text)
    except SwarmhookError as error:
        fix = "check that its folder exists, and that the unit swarmhook-monitor lists it in ReadWritePaths="
        if isinstance(error.__cause__, PermissionError):
            fix = "make root the owner of its folder, since swarmhook-monitor may not write to other users' folders"
        raise SwarmhookError(error.problem.message, fix) from error


class _Server(ThreadingHTTPServer):
    """Past the limit, a client is turned away at once."""

    request_queue_size = MOST_CLIENTS

    def __init__(self, listening: socket.socket, handler: type[MetricsHandler]) -> None:
        super().__init__(("", 0), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening
        self._places = threading.Semaphore(MOST_CLIENTS)

    def verify_request(self, *_request: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, *request: Any) -> None:
        try:
            super().finish_request(*request)
        except OSError:
            pass  # the client has left
        finally:
            self._places.release()


def _server(address: Address, families: Callable[[], list[Metric]]) -> _Server:
    class Handler(MetricsHandler):
        registry = _registry(families)
        timeout = CLIENT_SECONDS

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/metrics":
                self.send_error(HTTPStatus.NOT_FOUND, "Only /metrics is served here")
            elif not families():
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "The monitor has not finished its first pass")
            else:
                super().do_GET()

    host, port = address
    both_families = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families or ":" in host else socket.AF_INET
    try:
        return _Server(socket.create_server(address, family=family, dualstack_ipv6=both_families), Handler)
    except (OSError, TypeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        fix = "give --listen an address of this node and a free port"
        raise SwarmhookError(f"cannot listen on {quoted(f'{host}:{port}')} ({reason})", fix) from error
