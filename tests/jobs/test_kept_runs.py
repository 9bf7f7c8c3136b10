"""What a node keeps of a run: from the create, through the front script's kill, to the monitor's report."""

import json
import shutil
from types import SimpleNamespace

import pytest

from swarmhook.base import labels, paths
from swarmhook.jobs import kept_output, output_requests
from swarmhook.jobs.kept_runs import KeptRuns
from swarmhook.jobs.output_requests import Question
from swarmhook.node import reports
from swarmhook.swarm.courier import Request

from ..support.dockerd import running_dockerd
from ..support.machine import CONTAINERS

LABELS = {labels.JOB_LABEL: "train", labels.SERVICE_ID_LABEL: "abc", labels.RUN_LABEL: "1"}
FOLDER = f"{paths.JOBS}/train.abc/1"
STARTED = "2026-01-01T00:00:00Z"


class Container:
    """A job's container, with the files that Docker keeps of it."""

    def __init__(self, machine, name="train.1"):
        self.machine, self.seconds = machine, 0
        self.bundle = machine.docker_bundle(name, "DOCKER_RESOURCE_GPU_T4=1", "NODE_RANK=0")
        self.id = self.bundle.name
        self.log = machine.path(f"{CONTAINERS}/{self.id}/{self.id}-json.log")
        self.log.touch()
        self.set_state(Running=True)
        self.outcome = machine.create_from(self.bundle)

    def set_state(self, **state):
        self.machine.record(self.id, "train.1", "t1", state={"StartedAt": STARTED, **state}, labels=LABELS)
        path = self.machine.path(f"{CONTAINERS}/{self.id}/config.v2.json")
        path.write_text(json.dumps({**json.loads(path.read_text()), "LogPath": str(self.log)}))
        self.machine.write(f"{CONTAINERS}/{self.id}/hostconfig.json", '{"Runtime": "swarmhook"}')

    def print(self, *lines, stream="stdout"):
        with self.log.open("a") as log:
            for line in lines:
                self.seconds += 1
                log.write(
                    json.dumps({"log": line, "stream": stream, "time": f"2026-01-01T00:00:00.{self.seconds:09}Z"})
                )
                log.write("\n")

    def rotate(self):
        self.log.replace(f"{self.log}.1")
        self.log.touch()

    def kill(self, signal):
        command = [self.machine.path(paths.RUNTIME_FRONT), "--root", "/run/x", "kill", "--all", self.id, signal]
        assert self.machine.run(command, self.bundle).went_to == "runc"

    def exit(self, status):
        self.set_state(Running=False, FinishedAt=STARTED, ExitCode=status)

    def remove(self):
        shutil.rmtree(self.log.parent)


@pytest.fixture
def container(node):
    return Container(node)


def ending(machine):
    """Each call is a new monitor."""
    machine.cli("monitor", "--once")
    report = reports.last_written(str(machine.root))
    assert bool(report.endings) != (report.unfinished_runs == ["abc.1"])
    return report.endings[0] if report.endings else None


def ask(machine, **question):
    text = output_requests._QUESTION.encode(Question([("train", "abc")], 1, **question)).decode()
    output_requests.answer(str(machine.root), [Request("job-1", text, "n")], KeptRuns(str(machine.root)))
    file = machine.path(f"{reports.FOLDER}/job-1")
    data, mode = file.read_bytes(), file.stat().st_mode
    file.unlink()
    assert not mode & 0o007
    return output_requests._read(SimpleNamespace(data=data))


@pytest.mark.parametrize(("signal", "was_stopped"), [(None, False), (15, True), (9, True), (10, False)])
def test_a_run_that_was_told_to_stop_is_known_as_such(node, container, signal, was_stopped):
    assert ending(node) is None
    if signal:
        container.kill(signal)
    container.exit(0)
    found = ending(node)
    assert (found.run, found.status, found.was_stopped) == ("abc.1", 0, was_stopped)
    container.remove()
    assert ending(node) == found


@pytest.mark.parametrize("status_of_a_second_try", [0, 128])
def test_a_run_whose_start_was_cut_off_is_lost_since_it_may_have_begun(node, status_of_a_second_try):
    with running_dockerd(node):
        container = Container(node)
        container.set_state(StartedAt="0001-01-01T00:00:00Z")
        assert ending(node) is None
    container.set_state(StartedAt="0001-01-01T00:00:00Z", ExitCode=status_of_a_second_try)
    assert (ending(node).status, ending(node).output_bytes) == (None, [0, 0])


def test_a_failure_on_a_failed_card_names_the_card(node, container):
    node.set_facts("0 needs_reset")
    container.exit(1)
    assert "needs a reset" in ending(node).fault


def test_the_streams_are_kept_apart_though_the_container_went_while_the_monitor_was_down(node, container):
    container.print("one\n", "tw", "o\n")
    container.print("\u00e9rror\n", stream="stderr")
    container.remove()
    assert (ending(node).status, ending(node).output_bytes) == (None, [8, 7])
    assert (node.read(f"{FOLDER}/stdout"), node.read(f"{FOLDER}/stderr")) == ("one\ntwo\n", "\u00e9rror\n")


def test_no_line_is_copied_twice_or_missed_over_restarts_and_rotations(node, container):
    for number in range(4):
        container.print(f"{number}a\n")
        ending(node)
        container.print(f"{number}b\n")
        container.rotate()
    container.exit(0)
    ending(node)
    assert node.read(f"{FOLDER}/stdout").split() == [f"{number}{part}" for number in range(4) for part in "ab"]
    assert ask(node).trouble == ""


def test_what_docker_deleted_before_it_was_copied_is_said_to_be_missing(node, container):
    for line in ("first\n", "lost\n", "kept\n"):
        container.print(line)
        container.rotate()
    container.exit(0)
    ending(node)
    answer = ask(node)
    assert answer.pieces[0].data == b"first\nkept\n" and "Docker deleted a part" in answer.trouble


def test_an_endless_output_keeps_its_start_and_its_end(node, container, monkeypatch):
    monkeypatch.setattr(kept_output, "HEAD", 100)
    monkeypatch.setattr(kept_output, "TAIL", 50)
    for start in range(0, 1000, 100):
        container.print(*(f"{number:04}\n" for number in range(start, start + 100)))
        ending(node)
    container.exit(0)
    ending(node)
    lines = node.read(f"{FOLDER}/stdout").split("\n")
    assert lines[:20] == [f"{number:04}" for number in range(20)] and lines[-2] == "0999" and len(lines) < 45
    assert "4,850 bytes are left out" in lines[21]

    fetched, position = b"", 0
    while position < 5000:
        piece = ask(node, positions={"n": [position, 0]}).pieces[0]
        fetched, position = fetched + piece.data, piece.after
    assert fetched.decode() == node.read(f"{FOLDER}/stdout")
    assert ask(node, last_lines=2).pieces[0].data == b"0998\n0999\n"


def test_a_full_disk_delays_the_copy_and_not_the_status(node, container, monkeypatch):
    container.print("kept\n")
    container.exit(0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _path: SimpleNamespace(free=0))
        assert (ending(node).status, ending(node).output_bytes) == (0, None)
    assert ending(node).output_bytes == [5, 0]


def test_a_run_starts_once_on_a_node(node, container):
    assert container.outcome.status == 0
    assert "run 1 of this job has already started here" in Container(node, "train.2").outcome.refusal
