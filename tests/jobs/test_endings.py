"""How a job ends, and when it goes back into the queue, on the model of a swarm."""

import base64

import pytest

from swarmhook.jobs import runs, storage
from swarmhook.jobs.record import KEPT_SECONDS

from .model import Crash, Swarm


@pytest.fixture
def swarm():
    return Swarm(a=1, b=1)


def start(swarm, **more):
    swarm.submit("j", **more)
    swarm.pass_time()
    return swarm.containers_of("j")[0]


def outcome(swarm, seconds=10):
    swarm.pass_time(seconds, rounds=6)
    record = swarm.job("j").record
    return record.state, record.end and record.end.status, len(swarm.containers_of("j"))


def cut_off(swarm, name):
    swarm.machines[name].is_connected = False
    swarm.give_up(swarm.machines[name])


@pytest.mark.parametrize(
    ("status", "was_stopped", "expected"),
    [(0, False, ("done", 0, 1)), (3, False, ("failed", 3, 1)), (0, True, ("running", None, 2))],
)
def test_only_a_run_that_ended_by_itself_has_its_status(swarm, status, was_stopped, expected):
    container = start(swarm)
    container.status, container.was_stopped = status, was_stopped
    assert outcome(swarm) == expected


def test_an_ended_job_is_a_config_with_no_variables_value_for_two_weeks(swarm):
    start(swarm).status = 0
    outcome(swarm)
    (config,) = swarm.all_configs.values()
    assert not swarm.stored and b"MASTER" not in base64.b64decode(config["Spec"]["Data"])
    with pytest.raises(storage.SwarmhookError, match="exists already"):
        swarm.submit("j")
    swarm.pass_time(KEPT_SECONDS - 7200, rounds=1)
    assert swarm.all_configs
    swarm.pass_time(7201, rounds=1)
    assert not swarm.all_configs


def test_a_crash_between_the_config_and_the_removal_loses_nothing(swarm):
    start(swarm).status = 3
    swarm.pass_time(rounds=1)
    swarm.writes_left = 1
    with pytest.raises(Crash):
        swarm.pass_time()
    assert swarm.stored and swarm.all_configs
    assert outcome(swarm) == ("failed", 3, 1) and not swarm.stored


def test_a_job_that_succeeds_on_a_silent_node_waits_for_its_word(swarm):
    container = start(swarm)
    swarm.machines["a"].is_heard, container.status = False, 0
    assert outcome(swarm, 9000) == ("running", None, 1)
    swarm.machines["a"].is_heard = True
    assert outcome(swarm) == ("done", 0, 1)


@pytest.mark.parametrize(("may_requeue", "meanwhile"), [(True, "waiting"), (False, "running")])
def test_a_job_that_finishes_during_a_long_cut_is_done_once_its_node_is_heard(may_requeue, meanwhile):
    swarm = Swarm(a=1)
    container = start(swarm, may_requeue=may_requeue)
    cut_off(swarm, "a")
    container.status = 0
    assert outcome(swarm, 300) == (meanwhile, None, 1)
    swarm.machines["a"].is_connected = True
    assert outcome(swarm) == ("done", 0, 1)


def test_a_second_run_that_has_not_started_does_not(swarm):
    container = start(swarm)
    cut_off(swarm, "a")
    container.status = 0
    swarm.now += 2 * runs.ABSENCE_SECONDS
    swarm.attend()
    swarm.attend()
    assert swarm.job("j").record.state == "starting"
    swarm.machines["a"].is_connected = True
    assert outcome(swarm) == ("done", 0, 1)


def test_a_job_goes_back_three_times(swarm):
    swarm.submit("j")
    for _ in range(4):
        swarm.pass_time(rounds=6)
        (container,) = (each for each in swarm.containers_of("j") if each.status is None)
        container.status, container.was_stopped = 143, True
    assert outcome(swarm) == ("failed", 125, 4)


def test_a_rank_with_no_requeue_never_starts_twice_though_the_other_was_not_placed(swarm):
    swarm.submit("j", nodes=2, may_requeue=False)
    swarm.attend()
    swarm.add_service("web")
    swarm.stored = dict(reversed(swarm.stored.items()))  # the service is quicker
    swarm.pass_time(30)
    swarm.delete(swarm.inspect_service("web")["ID"])
    assert outcome(swarm, 300) == ("failed", 125, 1)


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_job_that_is_scaled_by_hand_ends_with_the_reason(swarm, replicas):
    start(swarm)
    swarm.edit_by_hand("j", lambda spec: spec["Mode"]["Replicated"].update(Replicas=replicas))
    assert outcome(swarm) == ("cancelled", 130, 1)
    assert f"scaled its service to {replicas}" in swarm.job("j").record.note


@pytest.mark.parametrize(
    ("image", "error", "is_retried"),
    [
        ("cuda", "No such image: cuda", False),
        ("cuda@sha256:0", "No such image: cuda@sha256:0", True),
        ("cuda", "toomanyrequests: You have reached your pull rate limit", True),
        ("cuda@sha256:0", "failed to pull: unauthorized: your token has expired", False),
    ],
)
@pytest.mark.parametrize("task_state", ["rejected", "preparing"])  # the second is Docker 29.7's
def test_a_pull_that_may_pass_is_tried_again(image, error, is_retried, task_state):
    swarm = Swarm(a=1)
    swarm.machines["a"].start_error, swarm.machines["a"].state_after_an_error = error, task_state
    swarm.submit("j", image=image)
    swarm.pass_time()
    swarm.machines["a"].start_error = ""
    assert outcome(swarm, 20)[0] == ("waiting" if is_retried else "failed")
    assert outcome(swarm, 60)[0] == ("running" if is_retried else "failed")
    assert is_retried or "run 'docker login'" in swarm.job("j").record.note


def test_a_path_that_one_node_lacks_sends_the_job_to_another_and_one_that_all_lack_fails_it(swarm):
    missing = 'invalid mount config for type "bind": bind source path does not exist: /data'
    swarm.machines["a"].start_error = missing
    swarm.submit("first")
    swarm.pass_time(rounds=6)
    assert [each.job for each in swarm.machines["b"].running] == ["first"]
    swarm.machines["b"].running[0].status, swarm.machines["b"].start_error = 0, missing
    swarm.submit("j")
    swarm.pass_time(rounds=6)
    assert outcome(swarm) == ("failed", 125, 0) and "has no /data" in swarm.job("j").record.note


def test_each_job_has_its_own_port_and_its_nodes_interfaces_and_its_owners_variables_stand():
    swarm = Swarm(a=2, b=2)
    swarm.submit("j", nodes=2)
    swarm.submit("other")
    swarm.submit("own", own_variables=("MASTER_PORT",))
    swarm.attend()
    wide, other, own = (swarm.job(name).service.variables for name in ("j", "other", "own"))
    assert wide["MASTER_PORT"] != other["MASTER_PORT"] and "MASTER_PORT" not in own
    assert wide["NCCL_SOCKET_IFNAME"].startswith("={{") and "}}eth-b{{" in wide["GLOO_SOCKET_IFNAME"]
