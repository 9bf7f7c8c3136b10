"""The switch that turns skips into failures, on a pytest of its own."""

import os
import subprocess
import sys

import pytest

from .support import skips
from .support.machine import REPOSITORY


@pytest.mark.parametrize(
    ("variable", "reason", "summary"),
    [
        (skips.VARIABLE, "the lab needs root", "1 failed"),
        (skips.VARIABLE, f"{skips.CANNOT_BE_HAD}: it needs cgroup v1", "1 skipped"),
        ("CI", "the lab needs root", "1 skipped"),
    ],
)
def test_only_our_own_switch_fails_a_skip_that_could_be_mended(tmp_path, variable, reason, summary):
    (tmp_path / "test_sample.py").write_text(f"import pytest\ndef test_sample(): pytest.skip({reason!r})\n")
    env = {**os.environ, skips.VARIABLE: "", variable: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-p", "no:cacheprovider", tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert summary in done.stdout.splitlines()[-1], done.stdout + done.stderr
