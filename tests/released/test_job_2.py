"""Jobs' labels of format 2, and their configs and runs of format 1. Never edit the files in job-2 and run-1."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

from swarmhook.base import paths
from swarmhook.jobs import output_requests
from swarmhook.jobs.kept_runs import KeptRuns
from swarmhook.node import reports
from swarmhook.swarm.courier import Request

from ..support import api

JOBS, RUN = Path(__file__).with_name("job-2"), Path(__file__).with_name("run-1")


def test_each_job_keeps_its_state_and_its_runs(machine):
    stored = {name: json.loads((JOBS / f"{name}.json").read_text()) for name in ("services", "tasks", "configs")}
    stored["services/again"] = stored["services"][0]
    with api.serve(machine.folder / "docker.sock", nodes=[api.node("a", {"gpu_t4": 2})], **stored):
        jobs = json.loads(machine.cli("job", "ls", "--json").stdout)["jobs"]
        again = json.loads(machine.cli("job", "show", "--json", "again").stdout)

    assert [(job["name"], job["state"], job["wants"], job["exit_status"]) for job in jobs] == [
        ("again", "running", "2 GPUs", None),
        ("next", "waiting", "1 GPU", None),
        ("failed", "failed", "1 GPU", 3),
    ]
    assert (again["priority"], again["time_limit_seconds"], again["requeued"]) == ("high", 7200, 1)
    assert [run["note"] for run in again["runs"]] == ["Docker stopped it on a", ""]


def test_a_run_keeps_its_end_and_its_output(node):
    shutil.copytree(RUN / "1", node.path(f"{paths.JOBS}/train.abc/1"), copy_function=shutil.copy)
    node.cli("monitor", "--once")
    (ending,) = reports.last_written(str(node.root)).endings
    assert (ending.run, ending.status, ending.was_stopped) == ("abc.1", 143, True)

    request = Request("job-1", (RUN / "question.json").read_text(), "n")
    output_requests.answer(str(node.root), [request], KeptRuns(str(node.root)))
    for file in (node.path(f"{reports.FOLDER}/job-1"), RUN / "answer"):
        answer = output_requests._read(SimpleNamespace(data=file.read_bytes()))
        assert [piece.data for piece in answer.pieces] == [b"epoch 2\n", b"saving\n"]
