import json

import pytest

from ..support import gpus
from ..support.machine import NVD, SCRIPTS

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
CUDA = "CUDA_VISIBLE_DEVICES"
JOB = {"SLURM_JOB_ID": "42"}
SHOW = ["printenv", CUDA, NVD, "COMPOSE_PROJECT_NAME"]


def run(machine, env, command=SHOW, managed="gpu:t4:2(S:0-1),mps:100,gpu:l4:1"):
    machine.install("scontrol", f"#!/bin/sh\necho 'NodeName=a\n   Gres={managed}\n   CfgTRES=gres/gpu=9'\n")
    return machine.run([SCRIPTS / "swarmhook", "slurm", "run", "--", *command], None, env=env)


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
