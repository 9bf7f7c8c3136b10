"""The port of `monitor --listen`. It serves /metrics and nothing else, from one thread.

Python's own servers give each client a thread and no overall time limit, so a few idle clients could starve a scrape.
Here a client costs a socket, has a deadline, and makes way for a newer one when there is no room.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError, quoted

MOST_CLIENTS = 64
CLIENT_SECONDS = 10.0
REQUEST_LIMIT = 8192
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Address:
    host: str  # empty for every address of this node
    port: int


def parse_address(text: str) -> Address:
    host, colon, digits = text.strip().rpartition(":")
    port = ids.whole_number(digits)
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if not colon or not port or port > 65535 or is_bare_ipv6:
        fix = "give HOST:PORT, such as 127.0.0.1:9477 or [::1]:9477, or :9477 for every address of this node"
        raise SwarmhookError(f"{quoted(text)} is not an address to listen on", fix)
    return Address(host.strip("[]"), port)


@dataclass
class _Client:
    deadline: float
    request: bytes = b""
    unsent: memoryview | None = None


class Listener:
    def __init__(self, address: Address, metrics: Callable[[], bytes | None]) -> None:
        """`metrics` gives the text to serve, or None while there is none yet."""
        self._metrics = metrics
        self._server = _bind(address)
        self.port: int = self._server.getsockname()[1]
        self._clients: dict[socket.socket, _Client] = {}  # oldest first
        self._closing = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._server.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join()
        for connection in list(self._clients):
            self._drop(connection)
        self._selector.close()
        self._server.close()

    def _serve(self) -> None:
        while not self._closing:
            oldest = next(iter(self._clients.values()), None)
            patience = max(oldest.deadline - time.monotonic(), 0) if oldest else None
            ready = {key.fileobj for key, _ in self._selector.select(patience)}
            for connection, client in list(self._clients.items()):
                if time.monotonic() >= client.deadline:
                    self._drop(connection)
                elif connection in ready:
                    self._attend(connection, client)
            if self._server in ready:
                self._accept()

    def _accept(self) -> None:
        try:
            connection, _ = self._server.accept()
        except OSError:
            return
        if len(self._clients) >= MOST_CLIENTS:
            self._drop(next(iter(self._clients)))
        connection.setblocking(False)
        self._clients[connection] = _Client(time.monotonic() + CLIENT_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ)

    def _attend(self, connection: socket.socket, client: _Client) -> None:
        try:
            if client.unsent is None:
                self._receive(connection, client)
            else:
                client.unsent = client.unsent[connection.send(client.unsent) :]
                if not client.unsent:
                    self._drop(connection)
        except BlockingIOError:
            pass
        except OSError:
            self._drop(connection)

    def _receive(self, connection: socket.socket, client: _Client) -> None:
        piece = connection.recv(REQUEST_LIMIT)
        client.request += piece
        if not piece or len(client.request) > REQUEST_LIMIT:
            self._drop(connection)
        elif b"\n\n" in client.request.replace(b"\r", b""):
            client.unsent = memoryview(self._answer(client.request))
            self._selector.modify(connection, selectors.EVENT_WRITE)

    def _answer(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        path = rest.partition(b" ")[0].partition(b"?")[0]
        if method != b"GET":
            return _response(HTTPStatus.METHOD_NOT_ALLOWED, b"Only GET /metrics is served here.\n")
        if path != b"/metrics":
            return _response(HTTPStatus.NOT_FOUND, b"Only /metrics is served here.\n")
        text = self._metrics()
        if text is None:
            return _response(HTTPStatus.SERVICE_UNAVAILABLE, b"The monitor has not finished its first pass.\n")
        return _response(HTTPStatus.OK, text)

    def _drop(self, connection: socket.socket) -> None:
        del self._clients[connection]
        self._selector.unregister(connection)
        connection.close()


def _response(status: HTTPStatus, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        f"Content-Type: {_CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


def _bind(address: Address) -> socket.socket:
    both_families = not address.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families or ":" in address.host else socket.AF_INET
    try:
        server = socket.create_server((address.host, address.port), family=family, dualstack_ipv6=both_families)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise SwarmhookError(
            f"cannot listen on {quoted(f'{address.host}:{address.port}')} ({reason.partition(' (while')[0]})",
            "give --listen an address of this node and a free port",
        ) from error
    server.setblocking(False)
    return server
