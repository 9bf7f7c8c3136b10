import json

import pytest

from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.slurm.gres import describe

from ..support import gpus
from ..support.machine import NVD, SCRIPTS

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
CUDA = "CUDA_VISIBLE_DEVICES"
JOB = {"SLURM_JOB_ID": "42"}
SHOW = ["printenv", CUDA, NVD, "COMPOSE_PROJECT_NAME"]


def run(machine, env, command=SHOW, managed="gpu:t4:2(S:0-1),mps:100,gpu:l4:1", flags=()):
    machine.install("scontrol", f"#!/bin/sh\necho 'NodeName=a\n   Gres={managed}\n   CfgTRES=gres/gpu=9'\n")
    return machine.run(
        [SCRIPTS / "swarmhook", "slurm", "run", *flags, "--", *command], None, env=env, cwd=machine.folder
    )


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({CUDA: "1,2", "SLURM_JOB_GPUS": "1,2"}, [f"{B},{L4}"] * 2 + ["slurm-42"]),
        ({CUDA: "0", "COMPOSE_PROJECT_NAME": "mine"}, [A, A, "mine"]),
        ({CUDA: "MIG-abc", NVD: "all"}, ["MIG-abc", "MIG-abc", "slurm-42"]),
    ],
)
def test_the_command_gets_the_jobs_uuids(driver, env, expected):
    assert run(driver, {**JOB, **env}).stdout.split() == expected


def test_a_constrained_job_counts_from_its_own_gpu(driver):
    driver.plug([gpus.l4(2)])
    assert run(driver, {**JOB, CUDA: "0", "SLURM_JOB_GPUS": "2"}).stdout.split()[0] == L4


def test_cards_that_slurm_does_not_manage_make_its_numbers_ambiguous(driver):
    assert "Slurm manages 1" in run(driver, {**JOB, CUDA: "0", "SLURM_JOB_GPUS": "0"}, managed="gpu:1").stderr


def test_the_commands_status_is_ours(driver):
    assert run(driver, {**JOB, CUDA: "0"}, ["sh", "-c", "exit 7"]).status == 7


@pytest.mark.parametrize(
    ("env", "command", "words"),
    [
        ({CUDA: "0"}, SHOW, "not a Slurm job"),
        (JOB, SHOW, "no GPU"),
        ({**JOB, CUDA: "NoDevFiles"}, SHOW, "no GPU"),
        ({**JOB, CUDA: "3"}, SHOW, "can open 3 GPUs"),
        ({**JOB, CUDA: "all"}, SHOW, "'all'"),
        ({**JOB, CUDA: "0,1", "SLURM_STEP_GPUS": "1"}, SHOW, "Slurm granted 1 GPU"),
        ({**JOB, CUDA: "0", "SLURM_JOB_GPUS": "2"}, SHOW, "was granted 2"),
        ({**JOB, CUDA: "0", "SLURM_JOB_NUM_NODES": "2"}, ["env", "A=1", "mpirun", "x"], "mpirun would carry"),
        ({**JOB, CUDA: "0"}, ["absent"], "no command 'absent'"),
        ({**JOB, CUDA: "0", "SLURM_JOB_NUM_NODES": "3"}, ["/usr/bin/srun", "x"], "'srun swarmhook slurm run --"),
        ({**JOB, CUDA: "0", "SLURM_JOB_NUM_NODES": "3"}, ["sh", "-c", "time srun x"], "spans 3 nodes"),
    ],
)
def test_it_never_falls_back_to_all_gpus(driver, env, command, words):
    outcome = run(driver, env, command)
    assert (outcome.status, outcome.stdout) == (1, "") and words in outcome.stderr


@pytest.mark.parametrize(
    ("cards", "words"), [([gpus.t4(1), gpus.t4(0)], "ConstrainDevices"), (gpus.partitioned_a100s(1), "AutoDetect")]
)
def test_ambiguous_numbers_are_refused(driver, cards, words):
    driver.plug(cards)
    assert words in run(driver, {**JOB, CUDA: "0"}).stderr


FROM_ZERO = ["--from-zero"]
LAST_TWO = {**JOB, CUDA: "1,2", "SLURM_JOB_GPUS": "1,2"}


@pytest.fixture
def with_docker(driver):
    driver.install("docker", f"#!/bin/sh\nprintenv {CUDA} {NVD}\n")
    return driver


def test_from_zero_gives_cuda_numbers_and_the_container_uuids(with_docker):
    (with_docker.folder / "compose.yaml").write_text(f"# not device_ids: [${CUDA}]\ndevice_ids: [${NVD}]\nenv: ${CUDA}")
    outcome = run(with_docker, LAST_TWO, ["docker", "compose", "up"], flags=FROM_ZERO)
    assert (outcome.stdout.split(), outcome.stderr) == (["0,1", f"{B},{L4}"], "")


@pytest.mark.parametrize(
    ("command", "file", "content"),
    [
        (["docker", "compose", "up"], "compose.yaml", f'device_ids: ["${{{CUDA}:?}}"]'),
        (["docker", "compose", "up"], "docker-compose.yml", f"device_ids:\n        - ${CUDA}"),
        (["docker", "compose", "--file=job.yaml", "up"], "job.yaml", f"{NVD}: ${CUDA}"),
        (["sh", "-c", f"docker run --gpus device=${CUDA} cuda"], "the command", ""),
    ],
)
def test_from_zero_refuses_to_let_docker_choose_by_those_numbers(with_docker, command, file, content):
    (with_docker.folder / file).write_text(content)
    outcome = run(with_docker, LAST_TWO, command, flags=FROM_ZERO)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert f"{file} chooses its GPUs by {CUDA}" in outcome.stderr


def test_from_zero_warns_where_the_command_itself_can_open_other_gpus(driver):
    assert "can open 1 GPU beside its own" in run(driver, LAST_TWO, flags=FROM_ZERO).stderr
    driver.plug([gpus.l4(2)])
    constrained = run(driver, {**JOB, CUDA: "0", "SLURM_JOB_GPUS": "2"}, flags=FROM_ZERO)
    assert (constrained.stdout.split()[:2], constrained.stderr) == (["0", L4], "")


A100, FIRST_SLICE, SECOND_SLICE = gpus.partitioned_a100s(1)
MIXED_NODE = [A100, gpus.t4(1), gpus.l4(2), FIRST_SLICE, SECOND_SLICE]
MIXED_GRES = "gpu:1g.5gb:2,gpu:t4:1,gpu:l4:1"


@pytest.mark.parametrize(
    ("in_sight", "number"),
    [([A100, gpus.l4(2), SECOND_SLICE], 1), (MIXED_NODE, 3)],
    ids=["constrained", "unconstrained"],
)
def test_a_job_may_have_a_slice_and_a_whole_card(driver, in_sight, number):
    driver.plug(in_sight)
    env = {**JOB, CUDA: f"{SECOND_SLICE.uuid},{number}", "SLURM_JOB_GPUS": "1,3"}
    assert run(driver, env, managed=MIXED_GRES).stdout.split()[:2] == [f"{SECOND_SLICE.uuid},{L4}"] * 2


@pytest.mark.parametrize(
    ("devices", "managed", "words"),
    [
        (f"{FIRST_SLICE.uuid},1", MIXED_GRES, "Slurm's order is not NVML's"),
        (f"{FIRST_SLICE.uuid},2", MIXED_GRES, "was granted 0,3"),
        (f"{FIRST_SLICE.uuid},3", "gpu:1g.5gb:2,gpu:l4:1", "Slurm manages 3 of the 4"),
        ("3", MIXED_GRES, "could mean a card or a MIG slice"),
    ],
)
def test_doubtful_numbers_beside_mig_are_refused(driver, devices, managed, words):
    driver.plug(MIXED_NODE)
    outcome = run(driver, {**JOB, CUDA: devices, "SLURM_JOB_GPUS": "0,3"}, managed=managed)
    assert (outcome.status, outcome.stdout) == (1, "") and words in outcome.stderr


def gres(driver, cards):
    driver.plug(cards)
    report = json.loads(driver.cli("slurm", "gres", "--json").stdout)
    return [line.removeprefix(f"NodeName={report['node']} ") for line in report["gres_conf"]], report["gres"]


def test_gres_follows_the_minor_numbers(driver):
    assert gres(driver, [gpus.t4(3), gpus.l4(2), gpus.t4(1), gpus.t4(0), gpus.t4(5)]) == (
        [
            "Name=gpu Type=t4 File=/dev/nvidia[0-1]",
            "Name=gpu Type=l4 File=/dev/nvidia2",
            "Name=gpu Type=t4 File=/dev/nvidia3",
            "Name=gpu Type=t4 File=/dev/nvidia5",
        ],
        "gpu:t4:4,gpu:l4:1",
    )


def test_gres_leaves_mig_to_autodetection(driver):
    card, *slices = gpus.partitioned_a100s(1)
    assert gres(driver, [card, gpus.t4(1), *slices]) == (["AutoDetect=nvml"], "gpu:1g.5gb:2,gpu:t4:1")


@pytest.mark.parametrize(
    ("shown", "expected"),
    [("slurm-wlm 22.05.8", "gpu:3g.39gb:1"), ("slurm 23.02.5", "gpu:3g.39gb:1"), ("slurm 23.02.6", "gpu:3g.40gb:1")],
)
def test_mig_types_are_those_that_the_installed_slurm_detects(driver, shown, expected):
    driver.install("slurmd", f"#!/bin/sh\necho {shown}\n")
    name = "NVIDIA A100-SXM4-80GB"
    cards = [gpus.card(name, 81920, 0), gpus.card(f"{name} MIG 3g.40gb", 40192, 0, parent=0)]
    assert gres(driver, cards) == (["AutoDetect=nvml"], expected)


def test_early_slurm_knows_neither_compute_instances_nor_media_engines():
    profiles = {"1g.10gb+me": 9728, "1g.10gb": 9728, "1c.3g.40gb": 40192}
    slices = [Gpu(name, f"A100 MIG {name}", "0:0", mib, parent="card") for name, mib in profiles.items()]
    early = describe(Inventory(slices), "n", lambda: (22, 5, 8))
    assert early.value == "gpu:1g.10gb:2,gpu:3g.39gb:1"
    assert "1g.10gb+me is 1g.10gb and 1c.3g.40gb is 3g.39gb" in early.warnings[0].message

    unknown = describe(Inventory(slices), "n", lambda: None)
    assert unknown.value == "gpu:1g.10gb+me:1,gpu:1g.10gb:1,gpu:1c.3g.40gb:1"
    assert "slurmd is not installed" in unknown.warnings[0].message
    assert describe(Inventory(slices), "n", lambda: (24, 5, 0)).warnings == []
