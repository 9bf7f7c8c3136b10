"""What is taken back when Docker does not start, and what is not."""

import json
import os

import pytest

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.configure import backups, rejected, undo
from swarmhook.engine.dockerd import PID_FILE
from swarmhook.node.choices import Share

from .helpers import config

FAILED = "Docker did not start (Job for docker.service failed.); "


def failure(action, **flags):
    with pytest.raises(SwarmhookError) as caught:
        action(**flags)
    return caught.value.problem.message.removeprefix(FAILED)


def state(machine):
    return machine.files(), list(backups.newest_first(str(machine.root)))


def restarts(docker):
    return docker.calls.count("restart")


def has_no_slots(daemon_json):
    """The machine has three cards."""
    return sum(int(entry.partition("=")[2]) for entry in daemon_json.get("node-generic-resources", ())) <= 3


def test_a_first_run_is_rolled_back(docker):
    docker.accepts = lambda daemon_json: daemon_json == {}
    assert failure(docker.configure) == "this run was rolled back, and Docker is running again"
    assert state(docker.machine) == ({paths.DAEMON_JSON: b"{}"}, []) and restarts(docker) == 2


def test_a_daemon_that_never_answers_is_rolled_back(docker):
    answers = [b"not json", docker.server.replies["/info"]]
    docker.start = lambda: docker.server.replies.update({"/info": answers.pop(0)})
    assert failure(docker.configure).endswith("of its restart; this run was rolled back, and Docker is running again")
    assert docker.machine.daemon == {}


@pytest.mark.parametrize("pid_file_time", [None, (1, 1)])
def test_a_choice_in_force_outlives_a_daemon_that_fails_for_its_own_reason(docker, pid_file_time):
    docker.configure()
    docker.machine.configure("--unreserved", "deny")
    before = state(docker.machine)
    docker.accepts = lambda _: False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swarmhook.engine.dockerd._CLOCK_SLACK_SECONDS", float("inf"))
        os.utime(docker.machine.path(PID_FILE), pid_file_time)
        said = failure(docker.configure, share=Share(2))
    assert said == "this run was rolled back, and Docker does not start without it either"
    assert state(docker.machine) == before and restarts(docker) == 2


def test_earlier_runs_stay_if_undoing_this_one_is_enough(docker):
    docker.configure()
    docker.machine.configure("--exclude", "0")
    before = state(docker.machine)
    docker.accepts = has_no_slots
    assert failure(docker.configure, share=Share(2)) == "this run was rolled back, and Docker is running again"
    assert state(docker.machine) == before


@pytest.mark.parametrize(("flags", "undone"), [({}, ""), ({"kind": "gpu"}, "this run and ")])
def test_only_what_docker_never_took_up_is_undone_and_it_stays_on_record(docker, flags, undone):
    machine = docker.machine
    docker.configure()
    docker.configure(exclude=("2",))
    running = machine.daemon
    for earlier in ("--share 2", "--unreserved deny", "--share 3"):
        machine.configure(*earlier.split())
    machine.write(paths.DAEMON_JSON, json.dumps({**machine.daemon, "debug": True}))
    files, records = state(machine)

    docker.accepts = has_no_slots
    assert failure(docker.configure, **flags) == (
        f"Docker is running again, after rolling back {undone}earlier changes to node-generic-resources in "
        "/etc/docker/daemon.json, which it never took up. Your earlier choices are still remembered, and "
        "'swarmhook configure --restart' tries those changes again"
    )
    assert machine.daemon == {**running, "debug": True} and restarts(docker) == 2 + len(flags)
    assert config(machine)["swarmhook"]["unreserved"] == "deny"
    machine.configure("--undo")
    assert state(machine) == (files, records)


def test_all_keys_that_were_never_taken_up_are_listed(docker):
    docker.machine.configure()
    docker.accepts = lambda daemon_json: daemon_json == {}
    assert "changes to node-generic-resources, default-runtime, runtimes and labels in" in failure(docker.configure)
    assert docker.machine.daemon == {}


def test_earlier_runs_are_put_back_if_undoing_them_does_not_help(docker):
    docker.configure()
    docker.machine.configure("--share", "2")
    before = state(docker.machine)
    docker.accepts = lambda _: False
    assert failure(docker.configure) == "this run changed nothing, and nothing was rolled back"
    assert state(docker.machine) == before and restarts(docker) == 2


def test_a_version_on_record_that_does_not_parse_is_passed_over(docker):
    docker.configure()
    running = docker.machine.daemon
    docker.machine.configure("--share", "2")
    record = {"format": 1, "files": [{"path": paths.DAEMON_JSON, "before": "ew==", "after": None}]}
    docker.machine.write(f"{paths.BACKUPS}/00000009.json", json.dumps(record))
    docker.accepts = has_no_slots
    assert "Docker is running again" in failure(docker.configure) and docker.machine.daemon == running


@pytest.mark.parametrize("unknown", ["it was stopped", "there is no record"])
def test_nothing_earlier_is_touched_without_knowing_what_docker_ran_with(docker, unknown):
    docker.configure()
    docker.machine.configure("--share", "2")
    if unknown == "it was stopped":
        docker.stop()
    else:
        docker.machine.path(f"{paths.BACKUPS}/00000002.json").unlink()
    before = state(docker.machine)
    docker.accepts = has_no_slots
    assert failure(docker.configure) == "this run changed nothing, and nothing was rolled back"
    assert state(docker.machine) == before and restarts(docker) == 1


def test_an_undo_that_docker_rejects_is_taken_back_and_can_be_tried_again(docker):
    docker.configure()
    docker.configure(share=Share(2))
    before = state(docker.machine)
    docker.accepts = lambda daemon_json: not has_no_slots(daemon_json)
    assert failure(docker.run, planner=undo.plan) == "this run was rolled back, and Docker is running again"
    assert state(docker.machine) == before


def test_an_edit_made_during_the_restart_is_not_lost(docker):
    def edit_and_fail(_):
        docker.machine.write(paths.DAEMON_JSON, '{"debug": true}')

    docker.accepts = edit_and_fail
    said = failure(docker.configure)
    assert said.startswith("rolling back failed too: ") and "daemon.json has been edited" in said
    assert docker.machine.daemon == {"debug": True}


def test_the_next_boot_does_not_write_again_what_an_earlier_run_broke_docker_with(docker):
    machine = docker.machine
    docker.configure()
    machine.configure("--share", "2")
    docker.accepts = has_no_slots
    assert "Docker is running again" in failure(docker.configure)
    docker.stop()
    working = machine.files()
    error = machine.configure(status=1).stderr
    assert "node-generic-resources" in error and "failed to start with" in error and machine.files() == working
    machine.configure("--share", "1")
    assert has_no_slots(machine.daemon)


def test_the_next_boot_does_not_repeat_a_first_run_that_was_rolled_back(docker):
    docker.accepts = lambda daemon_json: daemon_json == {}
    failure(docker.configure)
    docker.stop()
    docker.machine.cards.pop()
    assert "default-runtime and runtimes" in docker.machine.configure(status=1).stderr
    assert docker.machine.daemon == {}


def test_a_value_is_written_freely_once_docker_has_started_with_it(docker):
    docker.configure()
    docker.accepts = has_no_slots
    failure(docker.configure, share=Share(2))
    docker.configure(exclude=("0",))
    assert docker.machine.path(rejected.PATH).exists()
    docker.accepts = lambda _: True
    docker.configure(share=Share(2), include=("0",))
    assert not docker.machine.path(rejected.PATH).exists()


def test_no_value_is_blamed_when_docker_fails_without_it_too(docker):
    docker.accepts = lambda _: False
    failure(docker.configure)
    docker.machine.configure()
    assert docker.machine.resources


@pytest.mark.parametrize("content", ["", "[]", '{"keys": 1}'])
def test_a_damaged_record_of_failed_values_holds_nothing_back(machine, content):
    machine.write(rejected.PATH, content)
    machine.configure()
    assert machine.resources
