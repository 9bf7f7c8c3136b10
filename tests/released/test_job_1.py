"""Jobs of format 1, as swarm stores them. Never edit the files in job-1."""

import json
from pathlib import Path

from ..support import api

SERVICES = json.loads((Path(__file__).with_name("job-1") / "services.json").read_text())


def test_each_job_keeps_its_owner_its_place_and_its_need(machine):
    nodes = [api.node("a", {"gpu_t4": 2})]
    with api.serve(machine.folder / "docker.sock", nodes=nodes, services=SERVICES, tasks=[]):
        jobs = json.loads(machine.cli("job", "ls", "--json").stdout)["jobs"]

    assert [(job["owner"], job["priority"], job["state"], job["wants"], job["nodes"]) for job in jobs] == [
        ("ann", "normal", "starting", "2 GPUs", ["a"]),
        ("bo", "high", "waiting", "1 gpu_l4 or gpu_t4 of 24 GB", []),
    ]
