"""Which running tasks swarm would reject. Task ids here sort as the names of their services do."""

import pytest

from swarmhook.swarm import overbooking, state

from ..support import api

EARLY, LATE = api.service("early", {"gpu": 1}), api.service("late", {"gpu": 1})
BATCH, ZIP = api.service("batch", {"gpu": 1}, job=True), api.service("zip", {"gpu": 1}, job=True)
UUIDS = ["GPU-1", "GPU-2"]


def find(offered, *tasks, version="26.1.5+dfsg1", availability="active", services=()):
    nodes = [api.node("boss", {}, manager=version), api.node("a", {"gpu": offered}, availability=availability)]
    return overbooking.find(state.build(nodes, [EARLY, LATE, BATCH, ZIP, *services], list(tasks)))


def on(service, unit, slot=1, **more):
    return api.task(service, slot, "a", {"gpu": unit}, **more)


def summary(found):
    return [(danger.cause, danger.node, danger.tasks) for danger in found]


def test_a_double_booking_stops_the_task_whose_id_sorts_later():
    (danger,) = find(UUIDS, on(LATE, "GPU-2"), on(EARLY, "GPU-2"), version="29.7.2")
    assert danger.tasks == ["late.1"]
    assert danger.problem.message == (
        "the next update of node a, or a manager restart, would stop late.1, "
        "because swarm has booked GPU-2 both for it and for early.1"
    )
    assert "'docker node update --availability pause a'" in danger.problem.fix


def test_one_update_stops_only_the_first_of_several():
    tasks = [on(service, unit, slot) for service in (EARLY, LATE) for slot, unit in enumerate(UUIDS, 1)]
    assert [danger.problem.message[:12] for danger in find(UUIDS, *tasks)] == ["the next upd", "a few update"]


@pytest.mark.parametrize(
    ("offered", "tasks", "more"),
    [
        (UUIDS, [on(EARLY, "GPU-1"), on(LATE, "GPU-2")], {}),
        (2, [on(EARLY, 1), on(LATE, 1)], {}),
        (UUIDS, [on(EARLY, "GPU-1", state="failed"), on(LATE, "GPU-1")], {}),
        (UUIDS, [on(EARLY, "GPU-1"), on(LATE, "GPU-1")], {"availability": "pause"}),
        (UUIDS, [on(BATCH, "GPU-1", state="complete"), on(LATE, "GPU-2")], {}),
        (UUIDS, [on(BATCH, "GPU-1", state="complete"), on(ZIP, "GPU-1", state="complete")], {}),
        (UUIDS, [on(BATCH, "GPU-1", state="complete"), on(LATE, "GPU-1")], {"version": "29.6.0"}),
        (2, [on(BATCH, 1, state="complete"), on(LATE, 1)], {}),
        (2, [on(LATE, 1)], {"version": "25.0.3"}),
        (UUIDS, [on(LATE, "GPU-1")], {"version": "23.0.2"}),
        (2, [on(LATE, 1)], {"version": "dev"}),
    ],
)
def test_silence_when_nothing_would_be_stopped(offered, tasks, more):
    assert find(offered, *tasks, **more) == []


@pytest.mark.parametrize(("offered", "unit"), [(UUIDS, "GPU-1"), (1, 1)])
def test_a_finished_job_on_an_old_manager(offered, unit):
    (danger,) = find(offered, on(BATCH, unit, state="complete"), on(LATE, unit), version="29.5.3")
    assert summary([danger]) == [("finished-job", "a", ["late.1"])]
    assert "batch" in danger.problem.message and danger.problem.fix.startswith("run 'docker service rm batch'")


def test_where_the_job_sorts_later_it_is_the_job_that_is_rejected():
    (danger,) = find(UUIDS, on(ZIP, "GPU-1", state="complete"), on(LATE, "GPU-1"))
    assert danger.tasks == [] and "late.1 would run on" in danger.problem.message


def test_the_command_names_every_job_that_would_take_the_first_ones_place():
    other = api.service("crunch", {"gpu": 1}, job=True)
    finished = [on(job, "GPU-1", state="complete") for job in (BATCH, other)]
    (danger,) = find(UUIDS, *finished, on(LATE, "GPU-1"), services=[other])
    assert "'docker service rm batch crunch'" in danger.problem.fix


def test_a_job_with_work_left_is_not_to_be_removed_yet():
    (danger,) = find(1, on(BATCH, 1, state="complete"), on(BATCH, 1, slot=2))
    assert danger.tasks == ["batch.2"] and danger.problem.fix.startswith("run 'docker node update --availability pause")


def test_a_finished_job_can_also_take_a_gpu_tasks_memory():
    job = api.service("archive", {}, job=True, MemoryBytes=2**35)
    train = api.service("train", {"gpu": 1}, MemoryBytes=2**30)
    found = find(1, api.task(job, 1, "a", state="complete"), on(train, 1), services=[job, train])
    assert summary(found) == [("finished-job", "a", ["train.1"])]


@pytest.mark.parametrize(("version", "offered", "unit"), [("25.0.2", 2, 1), ("20.10.24+dfsg1", UUIDS, "GPU-1")])
def test_a_manager_that_is_too_old(version, offered, unit):
    (danger,) = find(offered, on(LATE, unit), version=version)
    assert summary([danger]) == [("old-manager", "boss", ["late.1"])]
    assert version in danger.problem.message and "25.0.3" in danger.problem.fix
