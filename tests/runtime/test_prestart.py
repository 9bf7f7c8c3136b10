import json

import pytest

from swarmhook.base import limits, paths

from ..support import gpus
from ..support.machine import NVD, NVIDIA_HOOK, SCRIPTS

A = gpus.t4(0).uuid
RESERVED = f"DOCKER_RESOURCE_GPU_T4={A}"
PRESTART = SCRIPTS / "swarmhook-prestart"


@pytest.fixture
def hooked(machine):
    machine.configure("--hook")
    return machine


def test_without_an_argument_it_only_rewrites(hooked):
    outcome = hooked.prestart(RESERVED, arguments=())
    assert (outcome.visible, outcome.call) == ([A], [])


@pytest.mark.parametrize("key", ["bundle", "bundlePath"])
def test_nvidias_hook_gets_the_same_state(hooked, key):
    report = hooked.spy_on(NVIDIA_HOOK, "cat")
    bundle = hooked.bundle(RESERVED)
    state = json.dumps({key: str(bundle), "annotations": {"large": "x" * (limits.HOOK_STATE - 1000)}}, indent=1)
    outcome = hooked.hook_front(bundle, state)
    assert (outcome.visible, outcome.call, report.read_text()) == ([A], [NVIDIA_HOOK, "prestart"], state)


def test_the_front_leaves_at_once_for_an_ordinary_container(hooked):
    outcome = hooked.hook_front(hooked.bundle(), "not even JSON")
    assert (outcome.status, outcome.call) == (0, [])


def test_a_hook_that_was_configured_before_is_the_one_called(machine):
    machine.install("custom-hook", (machine.bin / "runc").read_text())
    machine.write(paths.CONFIG, '[nvidia-container-runtime-hook]\npath = "custom-hook"\n')
    machine.configure("--hook")
    assert machine.prestart(RESERVED).went_to == "custom-hook"


def test_on_a_hardened_node_only_a_reservation_is_trusted(hooked):
    hooked.edit_config(top="accept-nvidia-visible-devices-envvar-when-unprivileged = false")
    _, flag, config, verb = hooked.prestart(RESERVED).call
    assert (flag, verb) == ("-config", "prestart")
    assert hooked.read(config.removeprefix(str(hooked.root))) == hooked.read(paths.CONFIG).replace("= false", "= true")
    assert hooked.prestart(f"{NVD}=all").call == [NVIDIA_HOOK, "prestart"]


def test_without_nvidias_hook_only_gpu_containers_fail(hooked, no_toolkit):
    assert "is not installed" in hooked.prestart(RESERVED).refusal
    assert hooked.prestart().status == 0
    assert list(hooked.path(paths.LEASES).iterdir()) == []


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("", "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"bundle": 7}', "names no bundle"),
        ('{"bundle": "/no/such/bundle"}', "/no/such/bundle/config.json does not exist"),
        (" " * limits.HOOK_STATE + "{}", "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_state_gets_one_line(hooked, state, words):
    assert words in hooked.run([PRESTART, "prestart"], None, input=state).refusal


def test_other_arguments(hooked):
    assert [hooked.run([PRESTART, word], None, input="").status for word in ("poststop", "--help")] == [0, 2]
