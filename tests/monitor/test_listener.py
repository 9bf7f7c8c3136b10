import socket
from contextlib import ExitStack, suppress

import pytest

from swarmhook.monitor import metrics

from .conftest import until

SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def connect(start_monitor):
    port = free_port()
    start_monitor("--listen", f" 127.0.0.1:{port} ")
    with ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))

        until(lambda: b"swarmhook_info" in ask(connect(), SCRAPE))
        yield connect


def ask(connection, request):
    answer = bytearray()
    with suppress(ConnectionError):
        connection.sendall(request)
        while piece := connection.recv(1 << 20):
            answer += piece
    return bytes(answer)


def test_only_metrics_are_served(connect):
    statuses = {
        SCRAPE: b"200",
        b"GET /metrics?a=b HTTP/1.0\n\n": b"200",
        b"GET / HTTP/1.1\r\n\r\n": b"404",
        b"GET /metrics/../report.json HTTP/1.1\r\n\r\n": b"404",
        b"POST /metrics HTTP/1.1\r\n\r\n": b"501",
        b"GET /metrics HTTP/1.1\r\nA: " + b"a" * 70_000 + b"\r\n\r\n": b"431",
    }
    answers = {request: ask(connect(), request) for request in statuses}

    assert {request: answer.split()[1] for request, answer in answers.items()} == statuses
    assert [b"last_pass_age_seconds" in answer for answer in answers.values()] == [True] * 2 + [False] * 4
    assert b"swarmhook_" not in ask(connect(), b"\xff\x00\n\n")


def test_idle_clients_hold_up_no_scrape_are_bounded_and_are_dropped(connect):
    idle = [connect() for _ in range(metrics.MOST_CLIENTS - 4)]
    assert b"swarmhook_info" in ask(connect(), SCRAPE)

    idle += [connect() for _ in range(8)]
    assert ask(connect(), SCRAPE) == b""

    assert [ask(connection, b"GET /met") for connection in idle[:2]] == [b"", b""]
    until(lambda: b"swarmhook_info" in ask(connect(), SCRAPE))


def test_there_is_nothing_to_scrape_before_the_first_pass(machine):
    address = ("127.0.0.1", free_port())
    metrics.Publisher(str(machine.root), None, address)

    with socket.create_connection(address) as connection:
        assert ask(connection, SCRAPE).split()[1] == b"503"


@pytest.mark.parametrize("host", ["", "127.0.0.1"])
def test_a_port_in_use_is_named(machine, host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in machine.cli("monitor", "--listen", f"{host}:{taken.getsockname()[1]}").stderr


@pytest.mark.parametrize("text", ["", "9477", "localhost", ":0", ":65536", ":http", "::1", ":-1"])
def test_a_bad_address_gets_an_example(machine, text):
    assert "give HOST:PORT" in machine.cli("monitor", "--listen", text).stderr
