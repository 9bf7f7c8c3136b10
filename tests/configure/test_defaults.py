"""What one command with no flags sets up, on a new machine and on one of an earlier release."""

import json
import os
import subprocess
import sys

import pytest

from swarmhook.base import paths

from ..released.nodes import install_as_stored
from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_HOOK, NVIDIA_RUNTIME, REPOSITORY
from .helpers import config, report, settle

UNITS = "/etc/systemd/system"
MONITOR, BOOT, CDI_WAIT = (f"swarmhook-{name}.service" for name in ("monitor", "refresh", "cdi-wait"))
A = gpus.t4(0).uuid


def enabled(machine):
    return sorted(path.name for path in machine.path(UNITS).glob("*.wants/*"))


def test_a_bare_run_enables_the_units_and_says_what_the_node_does(machine):
    said = settle(machine)
    assert enabled(machine) == [CDI_WAIT, MONITOR, BOOT]
    assert os.readlink(machine.path(f"{UNITS}/multi-user.target.wants/{MONITOR}")) == f"{UNITS}/{MONITOR}"
    assert f'ExecStart="{sys.executable}" -I -m swarmhook monitor $OPTIONS' in machine.read(f"{UNITS}/{MONITOR}")
    for words in ("gpu_t4: 2 GPUs", "Swarm is told how many", "reserved nothing gets no GPU", "The monitor takes"):
        assert words in said
    assert machine.create(*CUDA_IMAGE).visible == ["void"]


def test_the_program_that_the_units_name_runs():
    assert subprocess.run([sys.executable, "-I", "-m", "swarmhook", "--version"], cwd="/").returncode == 0


@pytest.mark.parametrize(("way_back", "left"), [("--undo", []), ("--remove", []), ("--no-monitor", [CDI_WAIT])])
def test_the_units_are_taken_back(machine, way_back, left):
    machine.configure()
    machine.configure(way_back)
    assert enabled(machine) == left
    assert sorted(path.name for path in machine.path(UNITS).glob("*.service")) == left


def test_no_monitor_is_remembered_until_it_is_taken_back(machine):
    assert "It runs no monitor" in settle(machine, "--no-monitor")
    machine.configure("--monitor")
    assert MONITOR in enabled(machine)


def test_the_operators_own_unit_is_kept_and_a_masked_one_stays_off(machine):
    machine.write(f"{UNITS}/{BOOT}", "[Service]\nExecStart=/opt/bin/swarmhook configure\n")
    machine.path(f"{UNITS}/{MONITOR}").symlink_to("/dev/null")
    assert "It runs no monitor" in settle(machine)
    assert enabled(machine) == [CDI_WAIT, BOOT]
    machine.configure("--remove")
    assert "/opt/bin" in machine.read(f"{UNITS}/{BOOT}")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_no_service_is_touched_under_a_root(machine, flags):
    calls = machine.spy_on("systemctl", "echo called")
    machine.configure(*flags)
    assert not calls.exists()


@pytest.mark.parametrize("has_library", [False, True])
def test_a_machine_without_gpus_gets_the_monitor_and_nothing_else(machine, has_library):
    if has_library:
        machine.plug([], fault=9)
    result = machine.cli("configure", "--json")
    assert json.loads(result.stdout)["docker_needs"] == "nothing"
    assert (list(machine.files()), enabled(machine)) == ([f"{UNITS}/{MONITOR}"], [MONITOR])
    assert "It has no NVIDIA GPU" in machine.cli("configure", "--check").stderr

    machine.cli("configure", "--no-monitor")
    assert machine.cli("configure", "--check").exit_code == 0
    assert enabled(machine) == []
    machine.cli("configure", "--exact")
    machine.cli("configure", "--remove")
    assert enabled(machine) == []


def test_the_everyday_options_come_first_in_the_help(machine):
    shown = machine.cli("configure", "--help").stdout
    places = [shown.index(f"  {flag}") for flag in ("--restart ", "--share", "--unreserved", "--json")]
    assert places == sorted(places)


@pytest.fixture
def earlier(driver):
    """A node of the first release on which nothing was chosen."""
    install_as_stored(driver, REPOSITORY / "tests/released/format-1")
    driver.write(paths.CONFIG, driver.read(paths.CONFIG).replace('unreserved = "deny"\n', ""))
    return driver


def test_the_upgrade_and_the_boot_unit_change_no_policy(earlier):
    resources = earlier.resources
    assert earlier.create(*CUDA_IMAGE).went_to == NVIDIA_RUNTIME
    earlier.write("/proc/self/cgroup", "0::/system.slice/swarmhook-refresh.service\n")
    earlier.configure()
    assert earlier.create(*CUDA_IMAGE).went_to == NVIDIA_RUNTIME
    assert (earlier.resources, enabled(earlier)) == (resources, [])
    assert "defaults of an earlier release" in earlier.cli("doctor").stdout

    earlier.path("/proc/self/cgroup").unlink()
    earlier.configure()
    assert earlier.create(*CUDA_IMAGE).visible == ["void"]
    assert (earlier.resources, MONITOR in enabled(earlier)) == (["gpu_t4=2", "big=3"], True)


def test_what_the_owner_wrote_stays(earlier):
    earlier.set_choice('unreserved = "allow"\ncounts = false')
    resources = earlier.resources
    settle(earlier)
    assert earlier.resources == resources
    assert earlier.create(*CUDA_IMAGE).went_to == NVIDIA_RUNTIME


def run_with_nvidias_hook(machine, name, *env, **host_config):
    hook = {"prestart": [{"path": f"/usr/bin/{NVIDIA_HOOK}"}]}
    bundle = machine.docker_bundle(name, *env, hooks=hook, host_config=host_config)
    (bundle / "init.pid").write_text("1")


@pytest.mark.parametrize("answer", ["deny", "allow"])
def test_a_running_container_that_would_lose_its_gpu_is_named_first(earlier, answer):
    run_with_nvidias_hook(earlier, "notebook", f"{NVD}=all")
    run_with_nvidias_hook(earlier, "exporter", f"{NVD}=all", "NVIDIA_DRIVER_CAPABILITIES=utility")
    before = earlier.files()
    error = earlier.configure(status=1).stderr
    assert "because notebook reserved no GPU" in error
    assert "--unreserved allow" in error
    assert earlier.files() == before
    settle(earlier, "--unreserved", answer)
    assert config(earlier)["swarmhook"]["unreserved"] == answer


def test_a_running_gpus_container_is_asked_about_only_if_a_task_is_on_its_card(earlier):
    run_with_nvidias_hook(earlier, "bench", f"{NVD}=0", DeviceRequests=[{"Count": 1}])
    assert "while bench has it" in report(earlier, "--dry-run")["warnings"][-1]
    assert earlier.create(f"DOCKER_RESOURCE_GPU_T4={A}").visible == [A]
    assert "because bench reserved no GPU" in earlier.configure(status=1).stderr
