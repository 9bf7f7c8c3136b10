"""The probe's verdict on what a container saw, and the CUDA trial against a stand-in libcuda."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from swarmhook.doctor import cuda_trial, probe
from swarmhook.doctor.probe import Probed
from swarmhook.node.cards import Card

from ..support import cuda, gpus

CARDS = [gpus.t4(0), gpus.t4(1)]
CONTROL = ["/dev/null", "/dev/nvidiactl", "/dev/nvidia-uvm"]


def device(card, **more):
    return Card(card.uuid, "ready", **{"model": card.name, "minor": card.minor, **more})


def verdicts(probed, candidates=None, **more):
    found = probe.judge("gpu_t4", candidates or [device(CARDS[0])], probed, **more)
    return [f"{finding.level}: {finding}" for finding in found]


@pytest.mark.parametrize(
    ("nodes", "denied", "words"),
    [
        (CONTROL, [], "got no GPU in place of /dev/nvidia0"),
        ([*CONTROL, "/dev/nvidia1"], [], "got /dev/nvidia1 in place of /dev/nvidia0"),
        ([*CONTROL, "/dev/nvidia0", "/dev/nvidia1"], [], "got /dev/nvidia0 /dev/nvidia1 in place"),
        (["/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia-uvm-tools"], [], "no /dev/nvidia-uvm, so CUDA cannot start"),
        (["/dev/nvidia-uvm", "/dev/nvidia0"], [], "no /dev/nvidiactl"),
        ([*CONTROL, "/dev/nvidia0"], ["/dev/nvidia0"], "has /dev/nvidia0, but may not open it"),
    ],
)
def test_a_container_with_less_or_more_than_it_reserved_fails(nodes, denied, words):
    (verdict,) = verdicts(Probed(nodes, denied, None))
    assert verdict.startswith("fail: gpu_t4: ") and words in verdict


def test_an_image_without_python_passes_and_says_that_cuda_was_not_checked():
    passed, unchecked = verdicts(Probed([*CONTROL, "/dev/nvidia0"], [], None))
    assert passed == "ok: gpu_t4: the container got /dev/nvidia0 (Tesla T4) alone"
    assert unchecked.startswith("skip: ") and "python:3-slim" in unchecked


def test_a_share_by_size_may_land_on_any_of_its_cards():
    assert verdicts(Probed([*CONTROL, "/dev/nvidia1"], [], None), list(map(device, CARDS)))[0].startswith("ok")


@pytest.mark.parametrize(("node", "is_jetson"), [("/dev/dxg", False), ("/dev/nvhost-gpu", True)])
def test_wsl_and_jetsons_need_no_control_nodes(node, is_jetson):
    assert verdicts(Probed([node], [], None), [device(CARDS[0], minor=None)], is_jetson=is_jetson)[0].startswith("ok")


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in libcuda needs a C compiler")
@pytest.mark.parametrize(
    ("cuda_sees", "fault", "expected"),
    [
        (["nvidia0"], "", "ok: Tesla T4: CUDA 12.4 started on the reserved GPU"),
        ([], "", "fail: Tesla T4: cuInit failed with CUDA_ERROR_NO_DEVICE"),
        (["nvidia1"], "", "fail: Tesla T4: CUDA sees another GPU"),
        (["nvidia0", "nvidia1"], "", "fail: Tesla T4: CUDA sees 2 GPUs"),
        (["nvidia0"], "cuMemAlloc_v2", "fail: Tesla T4: cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY"),
        (["nvidia0"], "corrupt", "fail: Tesla T4: cuMemcpyDtoH_v2 failed with other bytes"),
        (
            ["nvidia0"],
            "no fabric",
            "fail: Tesla T4: cuInit failed with CUDA_ERROR_SYSTEM_NOT_READY; install nvidia-fab",
        ),
        (["nvidia0"], "crash", "fail: Tesla T4: the CUDA trial crashed"),
        (["nvidia0"], "no library", "fail: Tesla T4: libcuda.so.1 does not load"),
    ],
)
def test_the_cuda_trial(tmp_path, cuda_sees, fault, expected):
    for name in ("nvidiactl", "nvidia-uvm", *cuda_sees):
        (tmp_path / name).touch()
    (tmp_path / "libcuda.so.1").touch()  # it does not load, and hides a real one
    env = {
        "LD_LIBRARY_PATH": str(tmp_path if fault == "no library" else cuda.library().parent),
        "SIMULATED_CUDA_UUIDS": cuda.uuids_of(CARDS),
        "SIMULATED_CUDA_DEV": str(tmp_path),
        "SIMULATED_CUDA_FAULT": fault,
    }
    command = [sys.executable, "-S", "-c", Path(cuda_trial.__file__).read_text()]
    printed = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    probed = probe.read_output(f"nodes {' '.join(CONTROL)} /dev/nvidia0\ncuda {printed}")
    assert verdicts(probed)[1].startswith(expected)
