"""What `configure` does when systemctl or dockerd fail."""

import os

import pytest

from swarmhook.configure import restart
from swarmhook.configure.options import Options
from swarmhook.configure.procedure import Procedure
from swarmhook.engine import client
from swarmhook.engine.dockerd_flags import PID_FILE
from swarmhook.nvidia import smi
from swarmhook.runtime import paths
from swarmhook.runtime.errors import SwarmhookError

from ..support import api, gpus

SHOW = ["systemctl", "show", "--property=LoadState,NeedDaemonReload", "docker"]
RESTART = ["systemctl", "restart", "docker"]


class Docker:
    """A running daemon that reads daemon.json when it is told to."""

    def __init__(self, machine, fp, server):
        self.machine, self.fp, self.server = machine, fp, server
        self.validate = [str(machine.bin / "dockerd"), "--validate", fp.any()]

    def take_up(self, _process=None):
        self.server.replies["/info"] = api.info_after_reading(self.machine.daemon)

    def behave(self, unit="LoadState=loaded\nNeedDaemonReload=no\n"):
        self.fp.register(SHOW, stdout=unit)
        self.fp.register(self.validate, occurrences=9)
        self.fp.register(["systemctl", "reset-failed", "docker"], occurrences=9)

    def configure(self):
        procedure = Procedure(str(self.machine.root))
        procedure.plan_install(smi.parse(gpus.smi_csv(self.machine.cards), "gpus"), Options())
        procedure.write(then_restart=True)
        return procedure.bring_docker_into_line(), procedure.plan.notes


@pytest.fixture
def docker(machine, fp, monkeypatch):
    monkeypatch.setenv("PATH", machine.env["PATH"])
    monkeypatch.setattr(restart, "START_SECONDS", 0.1)
    monkeypatch.setattr(restart, "RELOAD_SECONDS", 0.1)
    machine.write(paths.DAEMON_JSON, "{}")
    machine.write(PID_FILE, str(os.getpid()))
    with api.serve(machine.folder / "docker.sock") as server:
        yield Docker(machine, fp, server)


def test_it_restarts_once_and_only_when_needed(docker, fp):
    fp.register(RESTART, callback=docker.take_up)
    for expected in ("restart", "nothing"):
        docker.behave()
        assert docker.configure()[0] == expected
    assert fp.call_count(RESTART) == 1


def test_a_reload_that_does_not_take_is_followed_by_a_restart(docker, fp):
    docker.behave()
    resources = [api.named_resource("gpu_l4" if "L4" in c.name else "gpu_t4", c.uuid) for c in docker.machine.cards]
    docker.server.replies["/info"] = api.info(GenericResources=resources)
    reload = fp.register(["systemctl", "reload", "docker"])
    fp.register(RESTART, callback=docker.take_up)
    assert (docker.configure()[0], reload.call_count()) == ("restart", 1)


@pytest.mark.parametrize(("second_try", "words"), [(0, "Docker is running again"), (1, "does not start without it")])
def test_a_failed_restart_is_rolled_back(docker, fp, second_try, words):
    docker.behave()
    fp.register(RESTART, returncode=1, stderr="Job for docker.service failed.")
    fp.register(RESTART, returncode=second_try)
    with pytest.raises(SwarmhookError, match=f"Job for docker.service failed.*rolled back.*{words}"):
        docker.configure()
    assert docker.machine.files() == {paths.DAEMON_JSON: b"{}"}


def test_a_daemon_that_never_answers_is_rolled_back(docker, fp, monkeypatch):
    docker.behave()
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.2)
    fp.register(RESTART, callback=lambda _: docker.server.replies.update({"/info": None}))
    fp.register(RESTART, callback=docker.take_up)
    with pytest.raises(SwarmhookError, match=r"did not answer.*running again"):
        docker.configure()
    assert docker.machine.daemon == {}


def test_a_change_that_did_not_take_is_reported(docker, fp):
    docker.behave()
    fp.register(RESTART)
    with pytest.raises(SwarmhookError, match="did not take up node-generic-resources"):
        docker.configure()


@pytest.mark.parametrize(
    ("unit", "words"),
    [("LoadState=loaded\nNeedDaemonReload=yes\n", "daemon-reload"), ("LoadState=not-found", "own way")],
)
def test_a_restart_that_cannot_work_is_refused_before_writing(docker, unit, words):
    docker.behave(unit)
    with pytest.raises(SwarmhookError, match=words):
        docker.configure()
    assert docker.machine.files() == {paths.DAEMON_JSON: b"{}"}


def test_dockerds_objection_stops_the_write(docker, fp):
    fp.register(docker.validate, returncode=1, stderr="unknown directive: colour")
    docker.behave()
    with pytest.raises(SwarmhookError, match=r"dockerd rejects .*unknown directive: colour"):
        docker.configure()
    assert docker.machine.daemon == {}


def test_a_dockerd_that_cannot_validate_only_earns_a_warning(docker, fp):
    fp.register(docker.validate, returncode=125, stderr="unknown flag: --validate", occurrences=2)
    docker.behave()
    fp.register(RESTART, callback=docker.take_up)
    took, notes = docker.configure()
    assert (took, notes[-1]) == ("restart", "dockerd could not validate the new daemon.json (unknown flag: --validate)")


@pytest.mark.parametrize("info", [{"DockerRootDir": "/var/snap/docker/common"}, {"SecurityOptions": ["name=rootless"]}])
def test_a_running_snap_or_rootless_daemon_is_refused(docker, info):
    docker.server.replies["/info"] = api.info(**info)
    with pytest.raises(SwarmhookError, match=r"snap|rootless"):
        docker.configure()


def test_a_stopped_daemons_socket_is_not_touched(docker):
    docker.machine.path(PID_FILE).unlink()
    Procedure(str(docker.machine.root))
    assert docker.server.calls == []
