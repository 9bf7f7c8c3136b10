"""The allocator, `status`, the metrics and the report give one answer to how many slots are free."""

import json
import random

import pytest

from .test_metrics import Scrape

WAYS = ["DOCKER_RESOURCE_GPU=1", "DOCKER_RESOURCE_GPU_T4=1", "DOCKER_RESOURCE_GPU_T4=2", "DOCKER_RESOURCE_GPU_L4=1"]


@pytest.mark.parametrize("seed", range(6))
def test_every_view_agrees_with_what_can_really_be_given(watched, seed):
    chance, machine = random.Random(seed), watched.machine
    machine.configure("--share", ["4", "5GB", "1"][seed % 3])
    for _ in range(chance.randint(1, 3)):
        machine.create(chance.choice(WAYS))
    if seed % 3 == 1:
        machine.configure("--share", "4GB")  # the holders keep their larger slots
    if chance.random() < 0.4:
        watched.run("cordon", chance.randrange(3))

    watched.once()
    gpus = json.loads(machine.cli("status", "--json").stdout)["node"]["gpus"]
    scrape = Scrape(machine.cli("metrics").stdout)

    for supply in watched.report.supplies:
        given = 0
        while machine.create(f"DOCKER_RESOURCE_{supply.kind.upper()}=1").status == 0:
            given += 1
        assert supply.in_service - sum(claim.in_service for claim in supply.claims) == given
        assert sum(gpu["free_slots"] for gpu in gpus if supply.kind in gpu["kinds"]) == given
        assert scrape.values("kind_slots_free", kind=supply.kind) == [given]
