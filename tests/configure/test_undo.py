"""--undo, and the records that it works from."""

import json

import pytest

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.configure import backups, undo
from swarmhook.configure.setup import Setup

from .helpers import advertise, report


def test_undo_steps_back_and_refuses_after_an_edit(machine):
    advertise(machine, f"NVIDIA-GPU={machine.cards[0].uuid[:12]}")
    machine.write(paths.CONFIG, "# mine\n")
    states = [machine.files()]
    for arguments in ([], ["--share", "2"], ["--remove"]):
        machine.configure(*arguments)
        states.append(machine.files())

    machine.edit_config(bottom="# an edit")
    error = machine.configure("--undo", status=1).stderr
    assert f"{paths.CONFIG} has been edited" in error and error.endswith("; revert that edit first, or use --remove\n")
    machine.write(paths.CONFIG, states[-1][paths.CONFIG])
    for expected in reversed(states[:-1]):
        machine.configure("--undo")
        assert machine.files() == expected
    assert "nothing to undo" in machine.configure("--undo", status=1).stderr


def test_undo_keeps_the_script_that_containers_still_call(machine):
    machine.configure()
    machine.write("/var/lib/docker/containers/abc/hostconfig.json", '{"Runtime":"swarmhook"}')
    (warning,) = report(machine, "--undo")["warnings"]
    assert warning.startswith(f"{paths.RUNTIME_FRONT} stays, because containers call it")
    assert warning.endswith("; those created under it must be re-created after Docker restarts")
    assert list(machine.files()) == [paths.RUNTIME_FRONT]


@pytest.mark.parametrize("record", ["{", "[]", '{"format": 1}', '{"format": 1, "files": [{"path": "/a", "after": 1}]}'])
def test_a_damaged_backup_is_named(machine, record):
    machine.write(f"{paths.BACKUPS}/00000007.json", record)
    error = machine.configure("--undo", status=1).stderr
    assert "00000007.json " in error
    assert "delete it to reach the one before" in error


def test_only_the_latest_backups_are_kept(machine):
    for slots in range(2, backups.KEPT + 5):
        machine.configure("--share", slots)
    assert len(list(machine.path(paths.BACKUPS).iterdir())) == backups.KEPT


def test_a_run_that_was_cut_short_is_undone_as_far_as_it_got(machine):
    machine.configure()
    before = machine.files()
    machine.configure("--share", "2")
    machine.write(paths.DAEMON_JSON, before[paths.DAEMON_JSON])
    assert [file["path"] for file in report(machine, "--undo")["files"]] == [paths.CONFIG, paths.OFFER]
    assert machine.files() == before


def test_the_script_goes_back_to_its_earlier_text_while_containers_call_it(machine):
    machine.configure()
    before = machine.files()
    machine.configure("--unreserved", "deny")
    machine.write("/var/lib/docker/containers/abc/hostconfig.json", '{"Runtime":"swarmhook"}')
    machine.configure("--undo")
    assert machine.files() == before


def test_files_that_dockerd_would_reject_are_restored_with_a_warning(machine):
    advertise(machine, "gpu=0", "gpu=1")
    machine.configure()
    (warning,) = report(machine, "--undo")["warnings"]
    assert warning.startswith("the files being restored have a problem: dockerd would not start")
    assert machine.resources == ["gpu=0", "gpu=1"]


def test_docker_is_compared_with_the_daemon_json_that_an_undo_leaves(docker):
    docker.configure(counts=False)
    docker.machine.configure("--unreserved", "deny")
    docker.machine.configure("--share", "2")
    assert report(docker.machine, "--undo")["docker_needs"] == "nothing"
    assert report(docker.machine, "--undo")["docker_needs"] == "nothing"
    assert report(docker.machine, "--undo")["docker_needs"] == "restart"


def test_a_default_runtime_that_is_gone_is_not_restored(machine, monkeypatch):
    machine.write(paths.DAEMON_JSON, json.dumps({"default-runtime": "old", "runtimes": {"old": {"path": "/gone"}}}))
    machine.configure()
    setup = Setup(str(machine.root))
    is_uninstalled = undo.validate.is_uninstalled

    def as_on_a_real_node(given, *others):
        """Under a root, programs are not looked for."""
        monkeypatch.setattr(given, "root", "")
        return is_uninstalled(given, *others)

    monkeypatch.setattr(undo.validate, "is_uninstalled", as_on_a_real_node)
    with pytest.raises(SwarmhookError, match="make old the default runtime, which is no longer installed; install it"):
        undo.plan(setup)
