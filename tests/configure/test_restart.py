"""Reloads and restarts, and what is said and refused while one is pending."""

import pytest

from swarmhook.configure.setup import Setup
from swarmhook.engine import address
from swarmhook.runtime import paths
from swarmhook.runtime.errors import SwarmhookError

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
    monkeypatch.setattr(address, "of_local_daemon", lambda _root: None)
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


@pytest.mark.parametrize(
    ("running", "change", "words"),
    [
        ("--hook", "--no-hook", "nothing would limit tasks"),
        ("--hook", "--undo", "nothing would limit tasks"),
        ("--counts", "--share 2", "how much of a GPU one gpu_t4 is"),
        ("--counts --share 2", "--no-counts --share gpu_l4=4", "how much of a GPU one gpu_l4 is"),
        ("--share 6GB", "--share 1GB", "how much of a GPU"),
        ("", "--share 6GB", "how much of a GPU"),
        ("--counts --kind small", "--kind big", "what small stands for"),
        ("--counts --kind small", "--remove", "what small stands for"),
        ("--counts --kind small", "--undo", "what small stands for"),
        ("--counts --kind 0=gpu", "--kind 0=spare", "what gpu stands for"),
        ("--counts --kind gpu --share 1GB", "--kind pool", "what gpu stands for"),
        ("--kind gpu_6gb --share 6GB", "--by-model", "what gpu_6gb stands for"),
    ],
)
def test_what_is_unsafe_until_the_restart_is_not_written_under_a_running_daemon(docker, running, change, words):
    machine = docker.machine
    machine.configure()
    machine.configure(*running.split())  # Docker has yet to take up any of it
    docker.start()
    before = machine.files()
    error = machine.configure(*change.split(), status=1).stderr
    assert words in error and "add --restart" in error and machine.files() == before
    docker.stop()
    machine.configure(*change.split())


@pytest.mark.parametrize("flags", ["--share 2", "--counts", "--counts --share 2", "--kind gpu_6gb --share gpu_6gb=6GB"])
def test_what_is_safe_until_the_restart_is_written(docker, flags):
    docker.configure()
    assert "Docker must be restarted" in docker.machine.configure(*flags.split()).stderr


@pytest.mark.parametrize("flags", ["--kind gpu", "--kind gpu_6gb --share gpu_6gb=6GB", "--remove"])
def test_a_models_count_can_leave_the_files_before_the_restart(docker, flags):
    docker.configure(counts=True)
    assert "Docker must be restarted" in docker.machine.configure(*flags.split()).stderr


@pytest.mark.parametrize("flags", ["--share 6GB", "--unreserved deny-all"])
def test_what_a_hook_cannot_do_is_said(machine, flags):
    assert "with --hook, " in machine.configure("--hook", *flags.split()).stderr
    assert "with --hook, " not in machine.configure("--no-hook").stderr


def test_a_count_made_by_hand_can_be_shared_before_the_restart(docker):
    advertise(docker.machine, "gpu=6")
    docker.start()
    docker.machine.configure()
    docker.machine.configure("--share", "2")
    assert len(docker.machine.resources) == 6


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("gpu", ["1", "2"])
def test_an_exclusion_advises_no_restart(docker, counts, gpu):
    docker.configure(counts=counts)
    said = docker.machine.configure("--exclude", gpu).stderr
    assert f"Excluding GPU {gpu} (" in said and "from the next container on, with no restart" in said
    for words in (said, docker.machine.configure().stderr):
        assert "Docker can keep running" in words and "--restart" not in words
    assert "must be restarted" in docker.machine.configure("--kind", "other").stderr


@pytest.mark.parametrize("counts", [False, True])
def test_a_card_that_is_gone_advises_no_restart_and_a_new_one_does(docker, counts):
    docker.configure(counts=counts)
    gone = docker.machine.cards.pop(1)
    assert "Docker can keep running" in docker.machine.configure().stderr
    docker.start()
    docker.machine.cards.append(gone)
    assert "must be restarted" in docker.machine.configure().stderr
