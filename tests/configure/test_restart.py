"""Reloads and restarts, and what is said and refused while one is pending."""

import pytest

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.configure.setup import Setup
from swarmhook.engine import dockerd

from ..support import api
from .helpers import advertise, report

UNIT = "/lib/systemd/system/docker.service"


def with_an_older_label(docker):
    docker.configure()
    docker.server.replies["/info"]["Labels"].append("swarmhook.cuda=9.0")


def test_it_restarts_once_and_only_when_needed(docker):
    assert (docker.configure().docker_did, docker.calls[-1]) == ("restart", "restart")
    assert (docker.configure().docker_did, docker.calls) == ("nothing", [])


def test_a_reload_of_labels_is_announced_as_a_node_update(docker):
    with_an_older_label(docker)
    assert docker.configure().docker_did == "reload"
    warning, call = docker.calls
    assert "node update" in warning and call == "reload"


def test_a_reload_that_does_not_take_is_followed_by_a_restart(docker):
    with_an_older_label(docker)
    docker.reload = lambda: None
    assert (docker.configure().docker_did, docker.calls[-2:]) == ("restart", ["reload", "restart"])


def test_a_runtime_given_by_flag_is_kept_by_a_restart_in_place_of_a_reload(docker):
    docker.machine.write(UNIT, "[Service]\nExecStart=dockerd --add-runtime nvidia=/usr/bin/nvidia-container-runtime")
    with_an_older_label(docker)
    assert (docker.configure().docker_did, docker.calls) == ("restart", ["restart"])
    docker.configure(hook=True)
    assert (docker.machine.daemon["default-runtime"], list(docker.machine.daemon["runtimes"])) == (
        "nvidia",
        ["swarmhook"],
    )


def test_it_is_said_beforehand_what_docker_will_need(docker):
    def foreseen(status):
        found = report(docker.machine, "--dry-run", "--fail-if-pending", status=status)
        return found["docker_needs"], found["node_update"], found["restart_needed"]

    assert foreseen(1) == ("restart", False, True)
    docker.machine.configure()
    docker.machine.configure("--check")
    assert foreseen(1) == ("restart", False, True)
    docker.start()
    assert foreseen(0) == ("nothing", False, False)
    with_an_older_label(docker)
    assert foreseen(1) == ("reload", True, True)
    assert "by a reload" in docker.machine.configure().stderr
    docker.server.replies["/info"] = b"not json"
    assert foreseen(1) == (None, False, False)


def test_a_daemon_that_does_not_answer_is_not_restarted_for_nothing(docker):
    docker.configure()
    docker.server.replies["/info"] = b"not json"
    with pytest.raises(SwarmhookError, match="left alone"):
        docker.configure()
    assert docker.calls == []


def test_a_daemon_that_we_have_no_address_for_keeps_a_good_change(docker, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setattr(dockerd, "of_local_daemon", lambda _root: None)
    assert docker.configure().docker_did == "restart" and docker.machine.resources


def test_a_change_that_did_not_take_is_reported(docker):
    docker.start = lambda: None
    with pytest.raises(SwarmhookError, match=r"did not take up the change: daemon\.json advertises gpu_l4="):
        docker.configure()


@pytest.mark.parametrize(
    ("unit", "words"),
    [("LoadState=loaded\nNeedDaemonReload=yes\n", "daemon-reload"), ("LoadState=not-found", "own way")],
)
def test_a_restart_that_cannot_work_is_refused_before_writing(docker, unit, words):
    docker.unit = unit
    with pytest.raises(SwarmhookError, match=words):
        docker.configure()
    assert docker.machine.files() == {paths.DAEMON_JSON: b"{}"}


def test_dockerds_objection_stops_the_write(docker):
    docker.machine.install("dockerd", '#!/bin/sh\nif grep -q gpu "$3"; then echo "$3: bad colour" >&2; exit 1; fi\n')
    with pytest.raises(SwarmhookError, match=r"dockerd rejects .*daemon.json: bad colour"):
        docker.configure()
    assert docker.machine.daemon == {}


def test_a_dockerd_that_cannot_validate_only_earns_a_warning(docker):
    docker.machine.install("dockerd", "#!/bin/sh\necho 'unknown flag: --validate' >&2; exit 125\n")
    docker.configure()
    assert docker.calls[-2:] == ["dockerd could not validate the new daemon.json (unknown flag: --validate)", "restart"]


@pytest.mark.parametrize(
    ("info", "word"),
    [({"DockerRootDir": "/var/snap/docker/common"}, "snap"), ({"SecurityOptions": ["name=rootless"]}, "rootless")],
)
def test_a_running_snap_or_rootless_daemon_is_refused(docker, info, word):
    docker.server.replies["/info"] = api.info(**info)
    with pytest.raises(SwarmhookError, match=word):
        docker.configure()


def test_a_stopped_daemons_socket_is_not_touched(docker):
    docker.stop()
    Setup(str(docker.machine.root))
    assert docker.server.calls == []


@pytest.mark.parametrize("change", ["--no-hook", "--undo"])
def test_the_hook_is_not_taken_out_under_a_running_daemon(docker, change):
    machine = docker.machine
    machine.configure()
    machine.configure("--hook")
    docker.start()
    before = machine.files()
    error = machine.configure(change, status=1).stderr
    assert "nothing would limit tasks to their GPUs; add --restart" in error
    assert machine.files() == before
    docker.stop()
    machine.configure(change)


@pytest.mark.parametrize("flags", ["--share 6GB", "--unreserved deny-all"])
def test_what_a_hook_cannot_do_is_said(machine, flags):
    assert "with --hook, " in machine.configure("--hook", *flags.split()).stderr
    assert "with --hook, " not in machine.configure("--no-hook").stderr


def test_a_count_made_by_hand_can_be_shared_before_the_restart(docker):
    advertise(docker.machine, "gpu=6")
    docker.start()
    docker.machine.configure()
    docker.machine.configure("--share", "2")
    assert docker.machine.resources == ["gpu=6"]
    assert len(docker.machine.offered) == 6


def test_a_device_is_still_given_out_while_a_change_of_gpus_awaits_the_restart(machine, docker):
    machine.path("/dev").mkdir()
    machine.path("/dev/fuse").symlink_to("/dev/null")
    docker.configure(devices=(("fuse", "/dev/fuse"),))
    machine.configure("--share", "gpu_t4=2")

    assert machine.create("DOCKER_RESOURCE_FUSE=1").nodes == ["/dev/fuse"]
    refusal = machine.create("DOCKER_RESOURCE_FUSE=1").refusal
    assert "asks for 1 device" in refusal and "GPU" not in refusal
