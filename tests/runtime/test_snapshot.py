import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from swarmhook.base import files, paths
from swarmhook.nvidia import procfs
from swarmhook.runtime import snapshot

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVIDIA_RUNTIME

A = gpus.t4(0).uuid
ONE = "DOCKER_RESOURCE_GPU_T4=1"


def age(node, seconds):
    body = json.loads(node.read(paths.SNAPSHOT).partition("\n")[2])
    data = json.dumps({**body, "built": time.time() - seconds}).encode()
    node.write(paths.SNAPSHOT, snapshot._header(data) + b"\n" + data)


def test_it_is_reused_until_a_source_changes(node):
    def rebuilt():
        before = node.read(paths.SNAPSHOT)
        node.create(*CUDA_IMAGE)
        return node.read(paths.SNAPSHOT) != before

    node.create(*CUDA_IMAGE)
    assert not rebuilt()
    for source in (paths.CONFIG, paths.DAEMON_JSON, "/etc/cdi/nvidia.json"):
        node.write(source, node.read(source))
        assert rebuilt(), source
    for source in ("/var/run/cdi/new.json", "/etc/systemd/system/docker.service.d/new.conf"):
        node.write(source, "")
        assert rebuilt(), source


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(A, gpus.t4(5).uuid),
        lambda text: text.replace(f"snapshot {snapshot.FORMAT} ", "snapshot 0 "),
    ],
)
def test_a_damaged_one_is_rebuilt(node, spoil):
    node.create(*CUDA_IMAGE)
    node.write(paths.SNAPSHOT, spoil(node.read(paths.SNAPSHOT)))
    assert node.create(ONE).visible == [A]


def test_fifty_creates_that_race_to_rebuild_it_all_succeed(node):
    node.configure("--share", "25")
    with ThreadPoolExecutor(50) as pool:
        outcomes = list(pool.map(node.create_from, [node.bundle(ONE) for _ in range(50)]))
    assert [(outcome.status, outcome.went_to) for outcome in outcomes] == [(0, "runc")] * 50


def test_without_nvml_a_start_goes_by_the_files(node):
    node.plug(node.cards, fault=9)
    node.path(paths.INVENTORY).unlink(missing_ok=True)
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={A[:12]}").nodes == [
        "/dev/nvidiactl",
        "/dev/nvidia0",
        "/dev/nvidia-uvm",
    ]
    assert node.create(ONE, "NVIDIA_REQUIRE_CUDA=cuda>=13").visible == [node.cards[1].uuid]

    (node.folder / "gpus").write_text(gpus.nvml_table(node.cards))
    age(node, 61)
    assert "needs CUDA 13" in node.create("DOCKER_RESOURCE_GPU_L4=1", "NVIDIA_REQUIRE_CUDA=cuda>=13").refusal


def test_a_gpu_that_no_file_announced_is_looked_for_before_refusing(node):
    node.create(*CUDA_IMAGE)
    age(node, 10)
    (node.folder / "gpus").write_text(gpus.nvml_table([gpus.t4(3)]))
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={gpus.t4(3).uuid}").visible == [gpus.t4(3).uuid]


def test_unwritable_state_stops_reservations_alone(node):
    node.path(paths.RUN).rename(node.path("/run/aside"))
    node.write(paths.RUN, "a file in the way")
    node.write("/var/log/swarmhook", "a file in the way")
    assert node.create(*CUDA_IMAGE).went_to == "runc"
    assert "/run/swarmhook/" in node.create(ONE).refusal


def test_without_nvml_a_spec_is_checked_against_the_kernel_module(node):
    node.plug(node.cards, fault=9)
    for card, minor in zip(node.cards, (1, 0, 2), strict=True):
        text = f"Model: \t\t {card.name}\nGPU UUID: \t {card.uuid}\nDevice Minor: \t {minor}\n"
        node.write(f"{procfs.CARDS}/0000:0{minor}:00.0/information", text)
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={A}").went_to == NVIDIA_RUNTIME
    assert node.create("DOCKER_RESOURCE_GPU_L4=1").nodes == ["/dev/nvidiactl", "/dev/nvidia2", "/dev/nvidia-uvm"]
    assert "the driver did not answer" in node.read(paths.EVENTS)


def test_a_start_that_gives_up_on_a_slow_builder_starts_no_second_one(node, monkeypatch):
    monkeypatch.setattr(snapshot, "_BUILD_SECONDS", -1)
    monkeypatch.setattr(snapshot, "_rebuild", lambda _root: pytest.fail("a second builder"))
    with files.Lock(f"{node.root}{paths.SNAPSHOT}.lock", 0):
        assert "another swarmhook process" in snapshot.load(str(node.root))["settings_error"][0]
