"""Looking at the queue, and naming the jobs of a sweep."""

import json
import time
from dataclasses import replace

from swarmhook.jobs import service, storage

from .model import Swarm


def change(cluster, name, edit):
    job = cluster.jobs[name]
    cluster.services[name]["Spec"] = service.with_record(job, edit(job.record))


def end(cluster, name, when=1):
    change(cluster, name, lambda record: record.ended("done", 0, "", time.time() - 1000 + when))


def test_ls_fits_a_small_terminal_and_shows_the_last_ten_that_ended(run, cluster, machine):
    for number in range(14):
        cluster.submit(f"old-{number}")
        end(cluster, f"old-{number}", number)
    cluster.submit("a-very-long-name-" * 3 + "x", 2, owner="someone-with-a-long-name", kinds=("gpu_t4", "gpu_l4"))
    cluster.start()
    cluster.submit("next", 2, owner="bob", priority="high")
    machine.env["COLUMNS"] = "80"

    result = run("job", "ls")

    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "old-3 " not in result.stdout and "old-4 " in result.stdout and "--all adds 4 jobs" in result.stderr
    assert len(json.loads(run("job", "ls", "--json").stdout)["jobs"]) == 16
    assert len(run("job", "ls", "-q", "--all").stdout.split()) == 16
    assert run("job", "ls", "-q", "--owner", "bob").stdout == run("job", "ls", "-q", "--state", "waiting").stdout
    assert run("job", "ls", "-q", "old-1?").stdout.split() == ["old-10", "old-11", "old-12", "old-13"]


def test_show_says_who_holds_the_cards_and_until_when(run, cluster):
    cluster.add_service("server", {"gpu_t4": 1}, on="a")
    cluster.submit("long", kinds=("gpu_t4",), seconds=7200)
    cluster.start()
    change(cluster, "long", lambda record: record.with_run(replace(record.last_run, started=time.time() - 3590)))
    cluster.submit("mine", kinds=("gpu_t4",))

    shown = json.loads(run("job", "show", "--json", "mine").stdout)
    text = run("job", "show", "mine").stdout

    assert [bool(each["until"]) for each in shown["holders"]] == [True, False]
    assert "the time limit of long ends in 60m" in shown["reason"]
    assert text.count("held by") == 2 and "it has no time limit" in text and "its time limit ends at" in text
    assert "run 1" in run("job", "show", "long").stdout


def test_a_pattern_matches_only_your_own_jobs(run, cluster):
    for name, owner in (("lr-1", "ann"), ("lr-2", "ann"), ("lr-3", "bob"), ("other", "ann")):
        cluster.submit(name, owner=owner)

    assert run("job", "ls", "-q", "lr-*").stdout.split() == ["lr-1", "lr-2"]
    assert run("job", "cancel", "lr-*").stdout.split() == ["lr-2", "lr-1"]
    assert [name for name, job in cluster.jobs.items() if not job.record.end] == ["lr-3", "other"]
    assert "add --owner NAME for someone else's" in run("job", "cancel", "*-3").stderr
    assert run("job", "cancel", "--owner", "bob", "*").stdout == "lr-3\n"
    waited = run("job", "wait", "lr-*")
    assert (waited.exit_code, waited.stdout) == (130, "130\n130\n")


def test_the_shell_completes_a_job_s_name(run, cluster, machine):
    for name in ("lr-1", "other"):
        cluster.submit(name)
    machine.env.update(_MAIN_COMPLETE="bash_complete", COMP_WORDS="swarmhook job logs l", COMP_CWORD="3")
    assert run().stdout == "plain,lr-1\n"


def test_a_shell_whose_terminal_is_lost_gives_its_card_back():
    swarm = Swarm(a=2)
    for name in ("lost", "kept"):
        swarm.submit(name, has_terminal=True, may_requeue=False)
    for _ in range(8):
        swarm.pass_time(50)
        storage.change(swarm, "kept", lambda record: replace(record, renewals=record.renewals + 1))

    assert (swarm.job("lost").record.state, swarm.job("lost").record.note) == ("cancelled", "its terminal was lost")
    assert [each.job for each in swarm.machines["a"].running] == ["kept"]


def test_a_terminal_is_not_given_up_for_a_time_in_which_no_manager_led():
    swarm = Swarm(a=1)
    swarm.submit("shell", has_terminal=True, may_requeue=False)
    swarm.pass_time()
    swarm.now += 3600
    swarm.pass_time()
    assert swarm.job("shell").record.state == "running"
