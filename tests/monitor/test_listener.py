import socket
from contextlib import ExitStack, suppress

import pytest

from swarmhook.monitor import listener
from swarmhook.monitor.listener import Address, Listener, parse_address
from swarmhook.runtime.errors import SwarmhookError

SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(text=b"up 1\n"):
            server = Listener(Address("127.0.0.1", 0), lambda: text)
            stack.callback(server.close)
            return lambda: stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))

        yield start


def ask(connection, request):
    connection.sendall(request)
    answer = bytearray()
    with suppress(ConnectionResetError):
        while piece := connection.recv(1 << 20):
            answer += piece
    return bytes(answer)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (SCRAPE, 200),
        (b"GET /metrics?a=b HTTP/1.0\n\n", 200),
        (b"GET / HTTP/1.1\r\n\r\n", 404),
        (b"GET /metrics/../report.json HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
        (b"\xff\x00\n\n", 405),
    ],
)
def test_only_metrics_are_served(serve, request_, status):
    answer = ask(serve()(), request_)
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert answer.endswith(b"\r\n\r\nup 1\n") == (status == 200)


def test_there_is_nothing_to_scrape_before_the_first_pass(serve):
    assert ask(serve(None)(), SCRAPE).startswith(b"HTTP/1.1 503 ")


def test_idle_clients_make_way_for_a_scrape(serve, monkeypatch):
    monkeypatch.setattr(listener, "CLIENT_SECONDS", 3600)
    connect = serve()
    idle = [connect() for _ in range(listener.MOST_CLIENTS + 10)]
    assert ask(connect(), SCRAPE).endswith(b"up 1\n")
    assert idle[0].recv(1) == b""


def test_a_client_that_does_not_read_holds_nobody_up(serve):
    text = b"x" * 20_000_000
    connect = serve(text)
    connect().sendall(SCRAPE)
    assert ask(connect(), SCRAPE).endswith(text)


def test_a_slow_client_is_dropped(serve, monkeypatch):
    monkeypatch.setattr(listener, "CLIENT_SECONDS", 0.1)
    assert ask(serve()(), b"GET /met") == b""


def test_an_oversized_request_is_dropped(serve):
    assert ask(serve()(), b"GET /metrics HTTP/1.1\r\nA: " + b"a" * listener.REQUEST_LIMIT + b"\r\n\r\n") == b""


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SwarmhookError, match="already in use"):
        Listener(Address(*taken.getsockname()), lambda: None)


@pytest.mark.parametrize(("text", "host"), [(":9477", ""), (" 127.0.0.1:9477 ", "127.0.0.1"), ("[::1]:9477", "::1")])
def test_addresses(text, host):
    assert parse_address(text) == Address(host, 9477)


@pytest.mark.parametrize("text", ["", "9477", "localhost", ":0", ":65536", ":http", "::1", ":-1"])
def test_a_bad_address_gets_an_example(text):
    with pytest.raises(SwarmhookError, match="give HOST:PORT"):
        parse_address(text)
