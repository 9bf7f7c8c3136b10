"""The real queue under any order of crashes, stale views, rival leaders, lost nodes and meddling."""

from contextlib import suppress
from dataclasses import replace

import docker
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from swarmhook.jobs import runs, storage
from swarmhook.jobs.record import CANCELLED, NOT_RUN, TIMED_OUT

from .model import Crash, Swarm

any_one = st.integers(0, 5)
nodes = st.sampled_from("ab")


class Queue(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.swarm = Swarm(a=2, b=2)
        self.jobs = []
        self.old_view = self.swarm.view()

    def pick(self, number):
        return self.jobs[number % len(self.jobs)]

    @precondition(lambda self: len(self.jobs) < 6)
    @rule(
        gpus=st.integers(1, 2),
        ranks=st.integers(1, 2),
        terms=st.sampled_from([{}, {"may_requeue": False}, {"priority": "low"}, {"seconds": 60}]),
        rounds=st.integers(0, 2),
    )
    def submit(self, gpus, ranks, terms, rounds):
        self.jobs.append(f"job{len(self.jobs)}")
        self.swarm.submit(self.jobs[-1], gpus, ranks, **terms)
        self.swarm.pass_time(rounds=rounds)

    @rule(writes=st.none() | st.integers(0, 2), is_stale=st.booleans())
    def a_leader_attends(self, writes, is_stale):
        """One with a stale view is also a second leader."""
        self.swarm.writes_left = writes
        with suppress(Crash):
            self.swarm.attend(self.old_view if is_stale else None)
        self.swarm.writes_left = None

    @rule()
    def a_leader_looks_and_stalls(self):
        self.old_view = self.swarm.view()

    @rule(agents=st.sets(nodes), reaps=st.booleans())
    def swarm_acts(self, agents, reaps):
        self.swarm.orchestrate()
        for name in sorted(agents):
            self.swarm.run_agent(self.swarm.machines[name])
        if reaps:
            self.swarm.reap()

    @rule(seconds=st.sampled_from([1, 20, 100]), rounds=st.integers(1, 3))
    def time_passes(self, seconds, rounds):
        self.swarm.pass_time(seconds, rounds)

    @rule(node=nodes, number=any_one, status=st.sampled_from([0, 0, 3]))
    def a_command_ends(self, node, number, status):
        if running := [each for each in self.swarm.machines[node].running if each.job]:
            running[number % len(running)].status = status

    @rule(node=nodes, status=st.sampled_from([0, 143]))
    def docker_restarts(self, node, status):
        for container in self.swarm.machines[node].running:
            container.status, container.was_stopped = status, True

    @rule(node=nodes, is_connected=st.booleans(), is_heard=st.booleans(), is_given_up=st.booleans())
    def a_node_comes_or_goes(self, node, is_connected, is_heard, is_given_up):
        machine = self.swarm.machines[node]
        machine.is_connected, machine.is_heard = is_connected, is_heard
        if is_given_up:
            self.swarm.give_up(machine)

    @rule(number=st.integers(0, 1))
    def a_service_races_for_a_card(self, number):
        try:
            self.swarm.delete(self.swarm.inspect_service(f"web{number}")["ID"])
        except docker.errors.NotFound:
            self.swarm.add_service(f"web{number}")

    @precondition(lambda self: self.jobs)
    @rule(number=any_one, change=st.sampled_from(["cancel", "force", 0, 2]))
    def someone_meddles(self, number, change):
        name = self.pick(number)
        with suppress(docker.errors.NotFound):
            if change == "cancel":
                storage.cancel(self.swarm, name)
            elif change == "force":
                self.swarm.edit_by_hand(name, lambda spec: spec["TaskTemplate"].update(ForceUpdate=self.swarm.now))
            else:
                self.swarm.edit_by_hand(name, lambda spec: spec["Mode"]["Replicated"].update(Replicas=change))

    def runs_of(self, name):
        by_run = {}
        for container in self.swarm.containers_of(name):
            by_run.setdefault(int(container.run.partition(".")[2]), []).append(container)
        return [by_run[number] for number in sorted(by_run)]

    def has_succeeded(self, job, run):
        return len(run) == job.record.need.nodes and all(each.status == 0 and not each.was_stopped for each in run)

    @invariant()
    def no_job_is_lost_none_starts_twice_and_no_status_is_false(self):
        for job in map(self.swarm.job, self.jobs):
            runs_begun, end = self.runs_of(job.name), job.record.end
            assert job.record.may_requeue or len(runs_begun) <= 1, "a job with --no-requeue started twice"
            for run in runs_begun[:-1]:
                is_excused = any(each.was_given_up for each in run) or len(run) > 1
                assert is_excused or not self.has_succeeded(job, run), "a job that had finished ran again"
            if end and end.state == "done":
                assert any(self.has_succeeded(job, run) for run in runs_begun), "a job is done and did not finish"
            elif end and end.status not in (NOT_RUN, TIMED_OUT, CANCELLED):
                own = [each.status for run in runs_begun for each in run if not each.was_stopped]
                assert end.status in own, "a job has a status that it never ended with"

    def teardown(self):
        """Once all is mended, every job ends, and one whose last run finished is done."""
        swarm = self.swarm
        for raw in [raw for raw in swarm.stored.values() if raw["Spec"]["Name"].startswith("web")]:
            swarm.delete(raw["ID"])
        for node in swarm.machines.values():
            node.is_connected = node.is_heard = True
        for _ in range(40):
            if not swarm.stored:
                break
            swarm.pass_time(30)
            for node in swarm.machines.values():
                for container in node.running:
                    container.status = 0
        assert not swarm.stored, "a job never ended"
        self.no_job_is_lost_none_starts_twice_and_no_status_is_false()
        for job in map(swarm.job, self.jobs):
            last = self.runs_of(job.name)[-1:]
            if last and self.has_succeeded(job, last[0]) and not any(each.was_given_up for each in last[0]):
                assert job.record.state == "done", "a job finished and is not done"


TestQueue = Queue.TestCase
TestQueue.settings = settings(stateful_step_count=40)


def _believe_swarm(monkeypatch):
    by_its_ending = runs._by_its_ending
    monkeypatch.setattr(
        runs, "_by_its_ending", lambda ending, *more: by_its_ending(replace(ending, was_stopped=False), *more)
    )


def _wait_for_no_word(monkeypatch):
    monkeypatch.setattr(runs, "_settled", lambda record, *_more: record)
    monkeypatch.setattr(runs, "awaited_nodes", lambda *_arguments: [])


@pytest.mark.parametrize(
    ("put_back", "complaint"),
    [(_believe_swarm, "did not finish|never ended with"), (_wait_for_no_word, "twice|ran again|is not done")],
)
def test_the_simulation_finds_a_fault_that_is_put_back(monkeypatch, put_back, complaint):
    put_back(monkeypatch)
    search = settings(max_examples=2000, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=complaint):
        run_state_machine_as_test(Queue, settings=search)
