"""The flags of dockerd, from unit files, from systemd's list of them and from the running process."""

import json
import os
import subprocess
import time

import pytest

from swarmhook.base import paths, processes
from swarmhook.engine import dockerd, systemd

from ..support.dockerd import running_dockerd

UNIT = "/lib/systemd/system/docker.service"
STOCK = "[Service]\nEnvironmentFile=-/etc/default/docker\nExecStart=/usr/bin/dockerd -H fd:// $DOCKER_OPTS\n"
LABEL_DROP_IN = "[Service]\nEnvironment='DOCKER_OPTS=--label a=b'\n"


def load(machine):
    return dockerd.load(str(machine.root))


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ('DOCKER_OPTS="--debug\n  --label a=b\n"\n', ["a=b"]),
        ("DOCKER_OPTS='--debug\r\n  --label a=b'\r\n", ["a=b"]),
        ('DOCKER_OPTS="--debug \\\n  --label a=b"', ["a=b"]),
        ("DOCKER_OPTS=--debug \\\n --label=a=b\n", ["a=b"]),
        ('\ufeff  DOCKER_OPTS = "--label \\"a=b c\\"" \' --label d=e\'\n', ["a=b c", "d=e"]),
        ('NOTE="first\nDOCKER_OPTS=--label a=b\n"\n', []),
        ('# DOCKER_OPTS="--label a=b\nDOCKER_OPTS="--label c=d"\n', ["c=d"]),
        ('NOTE=it\'s\nDOCKER_OPTS="--label a=b"\nDOCKER_OPTS="--label c=d', ["c=d"]),
    ],
)
def test_environment_files_are_read_as_systemd_reads_them(machine, content, labels):
    machine.write(UNIT, STOCK)
    machine.write("/etc/default/docker", content)
    assert load(machine).values("labels") == labels


@pytest.mark.parametrize(
    "folder",
    [
        "/etc/systemd/system/service.d",
        "/usr/lib/systemd/system/service.d",
        "/run/systemd/generator/docker.service.d",
        "/run/systemd/generator.early/docker.service.d",
        "/run/systemd/generator.late/docker.service.d",
        "/etc/systemd/system.control/docker.service.d",
    ],
)
def test_every_place_for_a_drop_in_is_read_and_watched(machine, folder):
    machine.write(UNIT, STOCK)
    assert str(machine.path(folder)) in load(machine).sources
    machine.write(f"{folder}/site.conf", LABEL_DROP_IN)
    (clash,) = load(machine).clashes({"labels": []})
    assert clash.origin.endswith(f"{folder}/site.conf")


def test_a_drop_in_for_docker_hides_one_of_its_name_for_all_services(machine):
    machine.write(UNIT, STOCK)
    machine.write("/etc/systemd/system/service.d/site.conf", LABEL_DROP_IN)
    machine.write("/lib/systemd/system/docker.service.d/site.conf", "")
    assert load(machine).values("labels") == []


def test_files_that_only_systemd_knows_of_are_read(machine):
    machine.write("/opt/engine.service", STOCK)
    machine.write("/opt/site.conf", LABEL_DROP_IN)
    named = str(machine.path("/opt/engine.service")), (str(machine.path("/opt/site.conf")),)
    assert [word.text for word in systemd.load(str(machine.root), *named).command][-2:] == ["--label", "a=b"]


def test_a_systemctl_that_hangs_counts_as_no_answer(machine, monkeypatch):
    machine.install("systemctl", "#!/bin/sh\nexec sleep 600\n")
    monkeypatch.setenv("PATH", machine.env["PATH"])
    done = systemd.systemctl("show", seconds=0.1)
    assert (done.returncode, done.stdout) == (processes.NOT_RUN, "")


def test_flags_that_a_wrapper_adds_are_taken_from_the_process(machine):
    machine.write(UNIT, "[Service]\nExecStart=/usr/local/bin/start-engine\n")
    with running_dockerd(machine, "--label", "a=b"):
        (clash,) = load(machine).clashes({"labels": []})
    assert "running dockerd" in dockerd.clash_problem(clash, "daemon.json").message


def test_the_process_is_believed_until_the_unit_is_edited(machine):
    machine.write(UNIT, STOCK)
    for path in [machine.root, *machine.root.rglob("*")]:
        os.utime(path, (1, 1))
    with running_dockerd(machine, "--label", "a=b"):
        assert load(machine).values("labels") == ["a=b"]
        os.utime(machine.path(UNIT), (time.time() + 5,) * 2)
        assert load(machine).values("labels") == []
        assert dockerd.current(str(machine.root)).values("labels") == ["a=b"]


@pytest.mark.parametrize("named_in", ["daemon.json", "unit"])
def test_a_daemon_with_its_own_pid_file_is_seen_to_run(machine, named_in):
    if named_in == "unit":
        machine.write(UNIT, "[Service]\nExecStart=dockerd -p /run/engine.pid\n")
    else:
        machine.write(paths.DAEMON_JSON, '{"pidfile": "/run/engine.pid"}')
    with running_dockerd(machine, pid_file="/run/engine.pid") as pid:
        assert dockerd.current(str(machine.root)).process.pid == pid
    assert dockerd.current(str(machine.root)).process is None


def test_a_pid_file_from_before_a_reboot_does_not_make_another_process_docker(machine):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        machine.write(dockerd.PID_FILE, str(other.pid))
        os.utime(machine.path(dockerd.PID_FILE), (1, 1))
        assert dockerd.current(str(machine.root)).process is None


def test_resources_come_from_flags_and_from_the_file_that_they_name(machine):
    watched = []
    machine.write("/etc/other.json", '{"node-generic-resources": ["ssd=1"]}')
    with running_dockerd(machine, "--config-file=/etc/other.json", "--node-generic-resource", "gpu=2"):
        assert dockerd.advertised_resources(str(machine.root), watched.extend) == ["gpu=2", "ssd=1"]
        machine.write("/etc/other.json", "{")
        assert dockerd.advertised_resources(str(machine.root)) == ["gpu=2"]
    assert watched == [str(machine.path(path)) for path in (dockerd.PID_FILE, "/etc/other.json")]


@pytest.mark.parametrize(
    ("hosts", "socket"),
    [
        (["tcp://192.0.2.1:2376", "unix:///run/other.sock"], "/run/other.sock"),
        (["unix:///run/not-started-yet.sock"], dockerd.SYSTEM_SOCKET),
        (["unix://"], dockerd.SYSTEM_SOCKET),
        ("nonsense", dockerd.SYSTEM_SOCKET),
    ],
)
def test_the_socket_that_daemon_json_names_is_used(machine, hosts, socket):
    machine.write("/run/other.sock", "")
    machine.write(dockerd.SYSTEM_SOCKET, "")
    machine.write(paths.DAEMON_JSON, json.dumps({"hosts": hosts}))
    assert dockerd.of_local_daemon(str(machine.root)) == f"unix://{machine.root}{socket}"
