"""Reading a job's label of format 1, which knew only of the last run. Its tasks tell of the others."""

from dataclasses import dataclass, replace

from swarmhook.base.labels import JOB_LABEL, RUN_LABEL
from swarmhook.formats import store, times
from swarmhook.swarm.state import Service, Task

from .record import End, Need, Place, Priority, Record, Run, RunEnd, State


@dataclass(frozen=True)
class _Label:
    owner: str
    need: Need
    priority: Priority = "normal"
    seconds: float = 0
    may_requeue: bool = True
    state: State = "waiting"
    passed: int = 0
    losses: int = 0
    avoid: tuple[str, ...] = ()
    run: int = 0
    place: Place | None = None
    port: int = 0
    admitted: float = 0
    started: float = 0
    status: int = 0
    note: str = ""


_FORMAT = store.Format(_Label, fix="remove it with 'docker service rm', and submit it again")


def is_its_label(label: str) -> bool:
    return label.startswith('{"format":1,')


def record_of(service: Service, tasks: list[Task]) -> Record:
    old = _FORMAT.decode(service.label(JOB_LABEL).encode(), "its record")
    changed = times.parse_date(str(service.raw.get("UpdatedAt"))) or 0
    runs = [run for number in range(1, old.run) if (run := _earlier_run(old, number, tasks))]
    if old.place:
        end = None if old.state in ("starting", "running") else RunEnd(changed, old.note)
        runs.append(Run(old.run, old.place, old.admitted, old.port, old.started, end))
    record = Record(
        owner=old.owner,
        need=old.need,
        priority=old.priority,
        seconds=old.seconds,
        may_requeue=old.may_requeue,
        passed=old.passed,
        losses=old.losses,
        avoid=old.avoid,
        runs=tuple(runs),
    )
    if old.state == "waiting" or old.state == "starting" or old.state == "running":
        return record
    return replace(record, end=End(old.state, old.status, changed, old.note))


def _earlier_run(old: _Label, number: int, tasks: list[Task]) -> Run | None:
    ranks = [task for task in tasks if task.label(RUN_LABEL) == str(number) and task.container]
    if not ranks or not old.place:
        return None
    place = replace(old.place, nodes=tuple(dict.fromkeys(task.node_id for task in ranks)))
    admitted = times.parse_date(ranks[0].created) or 0
    return Run(number, place, admitted, end=RunEnd(ranks[0].updated, "it went back into the queue"))
