import pytest

from swarmhook.monitor import docker_gate


@pytest.mark.parametrize(
    ("states", "is_open"),
    [
        ("active active", True),
        ("active reloading", True),
        ("inactive inactive", True),  # nothing would be started, and Docker may run outside systemd
        ("active inactive", False),
        ("active deactivating", False),
        ("active activating", False),
        ("active failed", False),
        ("", False),
    ],
)
def test_the_socket_is_left_alone_when_it_could_start_docker(machine, monkeypatch, states, is_open):
    machine.path("/run/systemd/system").mkdir(parents=True)
    machine.install("systemctl", f"#!/bin/sh\nprintf '%s\\n' {states}\n")
    monkeypatch.setenv("PATH", machine.env["PATH"])
    assert docker_gate.is_open(str(machine.root)) is is_open


def test_without_systemd_nothing_can_be_started(machine):
    assert docker_gate.is_open(str(machine.root))
