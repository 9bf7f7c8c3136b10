"""What a real driver does, and Debian's real libnvidia-ml on a machine that has no driver."""

import inspect
import json
import os
import re
import resource
import subprocess

import pynvml
import pytest

from swarmhook.base import paths
from swarmhook.nvidia import reader

from ..doctor.test_checks import doctor
from ..support import debian, gpus, skips
from ..support.dockerd import running_dockerd


@pytest.fixture(scope="module")
def real_library():
    if os.uname().machine != "x86_64" or os.path.exists(paths.DRIVER_VERSION):
        pytest.skip(f"{skips.CANNOT_BE_HAD}: this needs an x86-64 machine with no NVIDIA driver")
    try:
        folder = debian.unpacked("bookworm non-free", "libnvidia-ml1")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Debian's libnvidia-ml1 could not be fetched")
    return next(folder.rglob("libnvidia-ml.so.1"))


def test_the_real_library_has_every_function_that_is_called(real_library):
    def symbols_behind(name):
        source = inspect.getsource(getattr(pynvml, name))
        own = re.findall(r'_nvmlGetFunctionPointer\("(\w+)"\)', source)
        others = set(re.findall(r"\b(nvml[A-Z]\w+)\(", source)) - {name}
        return own or [symbol for other in others for symbol in symbols_behind(other)]

    called = set(re.findall(r"\.(nvml(?:Device|System|Init)\w*)", inspect.getsource(reader)))
    exported = subprocess.check_output(["nm", "-D", "--defined-only", real_library], text=True).split()

    assert len(called) > 20
    assert [name for name in called if not symbols_behind(name) or set(symbols_behind(name)) - set(exported)] == []


def test_the_real_library_without_a_driver_gets_the_advice_to_load_it(real_library, machine):
    machine.configure()
    machine.env["LD_LIBRARY_PATH"] = str(real_library.parent)

    assert "(Driver Not Loaded); load the driver with 'sudo modprobe nvidia'" in doctor(machine)["driver"]


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] <= 8192, reason=f"{skips.CANNOT_BE_HAD}: a high limit on open files"
)
def test_a_start_asks_the_driver_with_a_low_limit_on_open_files(node):
    node.set_facts("* persistenced")
    node.path(paths.SNAPSHOT).unlink(missing_ok=True)

    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == [node.cards[2].uuid]
    assert json.loads(node.read(paths.SNAPSHOT).partition("\n")[2])["driver_state"] == "answers"


@pytest.mark.parametrize(("size", "slots"), [("5GB", 2), ("1GB", 14), ("7GB", 2)])
def test_slots_leave_the_drivers_reserve_alone(driver, size, slots):
    driver.plug([gpus.t4(0)])
    driver.configure("--share", size)
    assert driver.resources == [f"gpu_t4={slots}"]


def test_the_figures_of_a_real_h200(driver):
    driver.plug([gpus.card("NVIDIA H200", 143771, 0)], driver="580.178.04", cuda=13000)
    driver.set_facts("0 reserved 616")
    driver.write(paths.DRIVER_VERSION, "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.178.04  Release")

    assert "slots of 9.9GB would make it 14" in driver.configure("--share", "10GB").stderr
    assert driver.resources == ["gpu_h200=13"]
    assert "swarmhook.gpu.memory.at-least.141gb=true" in driver.daemon["labels"]
    assert doctor(driver)["driver"].startswith("ok: 580.178.04, CUDA 13.0, 1 GPU")


def test_a_saved_inventory_can_tell_the_reserve(machine):
    table = f"name, uuid, memory.total [MiB], memory.reserved [MiB]\nTesla T4, {gpus.t4(0).uuid}, 15360 MiB, 393 MiB\n"
    machine.cli("configure", "--share", "5GB", "--gpus-from", "-", input=table)
    assert machine.resources == ["gpu_t4=2"]


def test_a_larger_reserve_lowers_no_count_under_docker_and_its_slot_is_not_given_out(driver):
    driver.plug([gpus.t4(0)])
    driver.add_cdi_spec()
    driver.set_facts("0 reserved 0")
    driver.configure("--share", "5GB")
    driver.set_facts()

    with running_dockerd(driver):
        driver.configure()

    assert driver.resources == ["gpu_t4=3"]
    assert [driver.create("DOCKER_RESOURCE_GPU_T4=1").status for _ in range(3)] == [0, 0, 1]
    assert "warn: Docker is set to advertise gpu_t4=3, but only 2 fit" in doctor(driver)["advertised"]


def test_a_card_without_persistence_mode_gets_a_warning_and_is_not_taken_for_busy(node):
    node.set_facts("0 persistence 0")

    assert "warn: persistence mode is off" in doctor(node)["driver"]
    assert json.loads(node.cli("status", "--json").stdout)["node"]["gpus"][0]["utilisation"] == 0


def test_nvswitches_need_the_fabric_manager(node):
    node.write("/proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information", "")
    assert "nvidia-fabricmanager at the driver's own version" in doctor(node)["driver"]

    node.write("/proc/77/comm", "nv-fabricmanage\n")
    assert doctor(node)["driver"].startswith("ok")


def test_a_display_server_is_shown_and_is_no_intruder(node):
    node.create("DOCKER_RESOURCE_GPU_T4=2")
    node.write("/proc/900/status", "Name:\tXorg\nUid:\t0\n")
    node.set_facts("0 graphics 900 4")

    assert doctor(node)["users"].startswith("ok")
    assert "Xorg (display" in node.cli("status").stdout
    assert not re.search(r"^swarmhook_gpu_unreserved_users.* 1", node.cli("metrics").stdout, re.M)


def test_a_count_with_a_card_that_nobody_can_name_is_explained(driver):
    driver.write(paths.DAEMON_JSON, '{"node-generic-resources": ["gpu_t4=3"]}')
    said = " ".join(driver.cli("status").stdout.split())
    assert "Docker is set to advertise gpu_t4=3, but the driver lists only 2 GPUs of that kind" in said
