import os
import pty

import pytest

from swarmhook.base import paths
from swarmhook.node import cordons
from swarmhook.swarm import eviction
from tests.monitor.conftest import watched as watched
from tests.support import gpus
from tests.support.machine import SCRIPTS


@pytest.fixture
def story(watched, monkeypatch):
    """What --evict did, in order."""
    done = []
    watched.docker.on_post = lambda path, query: done.append((path.split("/")[2], query.get("t", [None])[0]))
    monkeypatch.setattr("swarmhook.cli.cordon.sleep", lambda _seconds: done.append("waited"))
    return done


def on(watched, index):
    return f"DOCKER_RESOURCE_GPU_T4={watched.uuids[index]}"


def with_relay_and_monitor(watched):
    watched.list_container("relay", "swarmhook-relay.a.b", {"swarmhook.role": "relay"})
    watched.once()


def test_a_cordon_holds_from_the_next_container_until_uncordon(watched):
    backups = sorted(watched.machine.path(paths.BACKUPS).iterdir())
    watched.start("train.1", on(watched, 0), task="t1")
    said = watched.run("cordon", watched.uuids[1][:12], "--reason", "noisy fan")
    assert "Cordoned GPU 1 (Tesla T4). No further container gets it. Reason: noisy fan" in said
    assert "Nobody holds it" in said
    assert "Swarm still counts it" in said
    assert "noisy fan" in watched.machine.create(on(watched, 1)).refusal

    assert "Lifted the cordon on GPU 1 (Tesla T4)" in watched.run("uncordon", 1)
    assert "/dev/nvidia1" in watched.machine.create(on(watched, 1)).nodes
    assert watched.events == ["cordoned", "refused", "uncordoned"]
    assert sorted(watched.machine.path(paths.BACKUPS).iterdir()) == backups


def test_both_name_the_holder_and_stop_nothing(watched, story):
    watched.start("train.1", on(watched, 0), task="t1")
    assert "still held by train.1. Nothing was stopped" in watched.run("cordon", 0)
    assert "still held by train.1." in watched.run("uncordon", 0)
    assert story == []


def test_a_second_cordon_keeps_its_time_and_its_reason(watched, monkeypatch):
    watched.run("cordon", 0, "--reason", "fan")
    first = watched.cordons
    monkeypatch.setattr(cordons.time, "time", lambda: 2e9)
    assert "has been cordoned since" in watched.run("cordon", 0)
    assert watched.cordons == first
    assert "Only its reason has changed. Reason: pump" in watched.run("cordon", 0, "--reason", "pump")
    assert watched.cordons[watched.uuids[0]].since == first[watched.uuids[0]].since


def test_a_reason_stays_text(watched):
    assert "\x1b" not in watched.run("cordon", 0, "--reason", "a\x1b[2J\nb") + watched.run("uncordon", 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["7"], "no GPU '7'; give a UUID, or one of the indices 0, 1 and 2"),
        ([""], "no GPU ''"),
        (["0", "--reason", "x" * 501], "at most 500"),
    ],
)
def test_bad_input_cordons_nothing(watched, arguments, words):
    assert words in watched.run("cordon", *arguments, status=1)
    assert not watched.cordons


def test_a_card_can_be_cordoned_by_index_while_the_driver_hangs(watched, monkeypatch):
    watched.once()
    monkeypatch.setattr(cordons, "_SHORT_WAIT", 0.1)
    watched.machine.set_facts("* hang")
    watched.run("cordon", 2)
    assert list(watched.cordons) == [watched.uuids[2]]


def test_slices_go_and_come_with_their_card(watched):
    watched.machine.plug(gpus.partitioned_a100s(1))
    watched.machine.configure()
    watched.run("cordon", "0:1")
    watched.run("cordon", "0")
    assert "its card is cordoned. Run 'sudo swarmhook uncordon 0'" in watched.run("uncordon", "0:0")
    watched.run("uncordon", "0")
    assert not watched.cordons


def test_uncordon_says_when_it_changes_nothing_or_will_not_last(watched):
    assert "nothing changed" in watched.run("uncordon", 0)
    watched.machine.set_facts("0 recovery 1")
    watched.once()
    assert "will take it out again, because the driver says that it needs a reset" in watched.run("uncordon", 0)
    assert not watched.failures


def test_a_card_that_was_taken_out_of_the_node_can_be_forgotten(watched):
    watched.run("cordon", 2)
    watched.machine.plug(watched.machine.cards[:2])
    watched.machine.configure()
    assert "no longer in this node" in watched.run("uncordon", watched.uuids[2])
    assert not watched.cordons


def as_a_manager(watched, desired="running", grace=None, **restart_policy):
    watched.docker.replies["/info"]["Swarm"]["ControlAvailable"] = True
    container = {} if grace is None else {"StopGracePeriod": grace * 10**9}
    spec = {"ContainerSpec": container, "RestartPolicy": restart_policy}
    watched.docker.replies["/tasks/t1"] = {"DesiredState": desired, "Spec": spec}


@pytest.mark.parametrize(
    ("grace", "flags", "seconds"),
    [(60, [], "60"), (None, [], "10"), (60, ["--timeout", 5], "60"), (60, ["--timeout", 90], "90")],
)
def test_on_a_manager_a_task_has_its_services_grace_period(watched, story, grace, flags, seconds):
    container = watched.start("train.1", on(watched, 0), task="t1").bundle.name
    watched.start("notebook", on(watched, 1))
    as_a_manager(watched, grace=grace)
    said = watched.run("cordon", 0, "--evict", *flags)
    assert f"It is killed after {seconds} s. Stopped train.1. Swarm replaces it" in said
    assert story == [(container, seconds)]


@pytest.mark.parametrize(("flags", "seconds"), [([], "-1"), (["--timeout", 5], "5")])
def test_on_a_worker_a_task_is_killed_only_after_a_timeout(watched, story, flags, seconds):
    container = watched.start("train.1", on(watched, 0), task="t1").bundle.name
    said = watched.run("cordon", 0, "--evict", *flags)
    assert ("it is not killed without --timeout" in said) == (not flags)
    assert said.index("Only a manager can tell whether swarm will start train.1 again") < said.index("Signalling")
    assert story == [(container, seconds)]


@pytest.mark.parametrize(("flags", "seconds"), [([], None), (["--timeout", 5], "90")])
def test_another_container_has_its_own_grace_period(watched, story, flags, seconds):
    container = watched.start("notebook", on(watched, 1)).bundle.name
    watched.docker.replies[f"/containers/{container}/json"]["Config"]["StopTimeout"] = 90
    assert "will not be started again" in watched.run("cordon", 1, "--evict", *flags)
    assert story == [(container, seconds)]


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"Condition": "none"}, "Swarm will not start train.1 again"),
        ({"Condition": "on-failure"}, "If train.1 ends with status 0, swarm does not start it again"),
        ({"Condition": "on-failure", "desired": "complete"}, "train.1 belongs to a job"),
        ({"Condition": "any", "MaxAttempts": 2}, "only 2 restarts"),
    ],
)
def test_a_task_that_swarm_may_not_start_again_is_named_before_it_is_stopped(watched, story, task, words):
    watched.start("train.1", on(watched, 0), task="t1")
    as_a_manager(watched, **task)
    said = watched.run("cordon", 0, "--evict")
    assert said.index(words) < said.index("Signalling")


def test_at_a_terminal_such_a_task_is_stopped_only_after_a_yes(watched, story):
    watched.start("train.1", on(watched, 0), task="t1")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    outcome = watched.machine.run([SCRIPTS / "swarmhook", "cordon", "0", "--evict"], None, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert "nothing was stopped, and the card stays cordoned" in outcome.stderr
    assert story == []


def test_evict_warns_of_a_task_that_swarm_takes_for_finished(watched, story):
    container = watched.start("job.1", on(watched, 0), task="t1").bundle.name
    watched.docker.replies[f"/containers/{container}/json"]["State"]["ExitCode"] = 0
    assert "a job counts it as done" in watched.run("cordon", 0, "--evict")


def test_evict_waits_for_the_placeholder_only_if_the_replacement_would_be_refused(watched, story):
    with_relay_and_monitor(watched)
    first = watched.start("train.1", on(watched, 0), task="t1").bundle.name
    watched.run("cordon", 0, "--evict")
    assert story == [(first, "-1")]

    watched.run("uncordon", 0)
    watched.start("train.2", on(watched, 1), task="t2")
    assert "Waiting" in watched.run("cordon", 0, "--evict")
    assert story[1:] == ["waited", (first, "-1")]


def test_an_old_cordon_needs_no_wait_and_a_clock_set_back_no_long_one():
    assert eviction.seconds_until_counted(1) == 0
    assert eviction.seconds_until_counted(2**36) == eviction.NEWS_SECONDS


def test_an_uncordon_during_the_wait_saves_the_holder(watched, story, monkeypatch):
    with_relay_and_monitor(watched)
    watched.start("train.1", on(watched, 0), task="t1")
    watched.start("train.2", on(watched, 1), task="t2")
    monkeypatch.setattr("swarmhook.cli.cordon.sleep", lambda _: watched.machine.path(paths.CORDONS).unlink())
    assert "uncordoned meanwhile" in watched.run("cordon", 0, "--evict", status=1)
    assert story == []


def test_a_holder_that_docker_does_not_know_is_an_error_and_the_cordon_holds(watched, story):
    watched.machine.create(on(watched, 0))
    assert "stop it with its own engine" in watched.run("cordon", 0, "--evict", status=1)
    assert (story, list(watched.cordons)) == ([], watched.uuids[:1])
