import importlib
import os
import pkgutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import swarmhook
from swarmhook.base.programs import STANDARD_FOLDERS

from .support import gpus, skips
from .support.machine import NVIDIA_HOOK, NVIDIA_RUNTIME, Machine

_SHARED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, derandomize=True, **_SHARED)
settings.register_profile("fuzz", max_examples=8000, derandomize=False, **_SHARED)
settings.load_profile("quick")
# Hypothesis also draws the constants of each loaded module, so a seed repeats its examples only if all are loaded.
for _module in pkgutil.walk_packages(swarmhook.__path__, "swarmhook."):
    if not _module.name.endswith("__main__"):
        importlib.import_module(_module.name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and skips.is_forbidden(reason := str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"{skips.VARIABLE} is set, and this test was skipped: {reason}"
    return report


@pytest.fixture(autouse=True)
def away_from_real_docker(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/docker.sock")
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(autouse=True)
def no_endless_file_is_left(tmp_path):
    """Links to /dev/zero and its like play device nodes. A program that copied the folder would never finish."""
    yield
    for folder, _, names in os.walk(tmp_path):
        for path in (Path(folder, name) for name in names):
            if os.path.islink(path) and os.path.realpath(path).startswith("/dev/"):
                path.unlink()


@pytest.fixture
def machine(tmp_path):
    """Two T4s and an L4, known from an inventory file: there is no driver."""
    return Machine(tmp_path, [gpus.t4(0), gpus.t4(1), gpus.l4(2)])


@pytest.fixture
def driver(machine):
    """The same machine, with the stand-in NVML."""
    if not gpus.nvml_folder():
        pytest.skip("the stand-in NVML needs a C compiler")
    machine.plug(machine.cards)
    return machine


@pytest.fixture
def node(driver):
    """The same machine, configured and with a CDI spec."""
    driver.add_cdi_spec()
    driver.configure()
    return driver


@pytest.fixture
def no_toolkit(machine):
    if any(os.path.exists(f"{folder}/{NVIDIA_RUNTIME}") for folder in STANDARD_FOLDERS):
        pytest.skip("NVIDIA's runtime is installed on this machine")
    for name in (NVIDIA_RUNTIME, NVIDIA_HOOK):
        (machine.bin / name).unlink()
