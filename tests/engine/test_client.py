"""Reaching Docker, and saying why not."""

import hashlib
import json
import socket
import sys

import pytest

from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client

from ..support import api

# In the place of ssh and `docker system dial-stdio`: records its arguments, and joins its streams to a socket.
SSH = """#!{python}
import json, os, select, socket, sys
print(json.dumps(sys.argv[1:]), file=open({log!r}, "a"), flush=True)
daemon = socket.socket(socket.AF_UNIX)
daemon.connect({socket!r})
while True:
    source = select.select([0, daemon.fileno()], [], [])[0][0]
    data = os.read(source, 65536)
    if not data:
        break
    os.write(daemon.fileno() if source == 0 else 1, data)
"""


def ask():
    with client.connect() as docker:
        docker.containers()
        return docker.info()


@pytest.fixture
def ssh_log(machine, monkeypatch):
    log = machine.folder / "ssh.log"
    machine.install("ssh", SSH.format(python=sys.executable, log=str(log), socket=str(machine.folder / "far.sock")))
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.setenv("DOCKER_HOST", "ssh://manager.invalid")
    return log


@pytest.mark.parametrize(
    ("url", "arguments"),
    [
        ("ssh://manager.invalid", ["-T", "--", "manager.invalid", "docker system dial-stdio"]),
        (
            "ssh://ops@[2001:db8::1]:2222/run/my docker.sock",
            [
                *["-T", "-l", "ops", "-p", "2222", "--", "2001:db8::1"],
                "docker '--host=unix:///run/my docker.sock' system dial-stdio",
            ],
        ),
    ],
)
def test_ssh_logs_in_once_for_a_whole_command(machine, monkeypatch, ssh_log, url, arguments):
    monkeypatch.setenv("DOCKER_HOST", url)
    with api.serve(machine.folder / "far.sock", info={"Name": "far"}):
        assert ask() == {"Name": "far"}
    assert [json.loads(line) for line in ssh_log.read_text().splitlines()] == [arguments]


def test_a_client_knows_whether_it_is_over_ssh(machine, monkeypatch, ssh_log):
    with api.serve(machine.folder / "far.sock"):
        with client.connect() as docker:
            assert client.is_over_ssh(docker)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{machine.folder}/far.sock")
        with client.connect() as docker:
            assert not client.is_over_ssh(docker)


def test_a_context_can_name_an_ssh_address(machine, monkeypatch, ssh_log):
    folder = f"/docker/contexts/meta/{hashlib.sha256(b'far').hexdigest()}"
    endpoint = {"docker": {"Host": "ssh://manager.invalid", "SkipTLSVerify": False}}
    machine.write(f"{folder}/meta.json", json.dumps({"Name": "far", "Metadata": {}, "Endpoints": endpoint}))
    machine.write("/docker/config.json", '{"currentContext": "far"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(machine.path("/docker")))
    monkeypatch.delenv("DOCKER_HOST")
    with api.serve(machine.folder / "far.sock", info={"Name": "far"}):
        assert ask() == {"Name": "far"}


def test_a_failure_of_ssh_is_told_in_its_own_words(machine, ssh_log):
    machine.install("ssh", "#!/bin/sh\necho 'Permission denied (publickey).' >&2; exit 255\n")
    with pytest.raises(SwarmhookError, match=r"ssh://manager.invalid\): Permission denied \(publickey\)"):
        ask()
    (machine.bin / "ssh").unlink()
    with pytest.raises(SwarmhookError, match="install openssh-client"):
        ask()


def test_a_silent_daemon_behind_ssh_times_out(machine, monkeypatch, ssh_log):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.5)
    with api.serve(machine.folder / "far.sock", info=None), pytest.raises(client.NoAnswer):
        ask()


@pytest.mark.parametrize("url", ["ssh://", "ssh://host:port", "ssh://[::1"])
def test_a_bad_ssh_address_is_named(monkeypatch, ssh_log, url):
    monkeypatch.setenv("DOCKER_HOST", url)
    with pytest.raises(SwarmhookError, match="is not an ssh address"):
        ask()


def test_errors_are_told_apart_by_their_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(client.NotRunning):
        ask()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("docker.sock")
        with pytest.raises(client.NotRunning):
            ask()
        listener.listen()
        monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.1)
        with pytest.raises(client.NoAnswer):
            ask()

    def closed_to_us(*_):
        raise PermissionError(13, "Keine Berechtigung")

    monkeypatch.setattr(socket.socket, "connect", closed_to_us)
    with pytest.raises(client.NotAllowed):
        ask()


def test_words_in_an_address_do_not_decide_what_went_wrong(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "refused://PermissionError timed out")
    with pytest.raises(SwarmhookError, match="cannot reach Docker") as caught:
        ask()
    assert type(caught.value) is SwarmhookError
