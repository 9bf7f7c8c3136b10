import shutil

import pytest


@pytest.fixture
def machine(machine):
    """With no docker command, so that only swarmhook's own findings show."""
    machine.env["PATH"] = str(machine.bin)
    return machine


@pytest.fixture
def with_docker(machine):
    """With the real docker command, which needs no daemon for `stack config`."""
    program = shutil.which("docker")
    if not program:
        pytest.skip("the docker command is not installed")
    (machine.bin / "docker").symlink_to(program)
    return machine
