import pytest

from swarmhook.base.errors import SwarmhookError
from swarmhook.runtime import image_needs, snapshot

from ..support.tables import device

FACTS = {"cuda": "12.4", "driver": "550.54.15", "brand": "tesla", "arch": "7.5"}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("", True),
        ("cuda>=12.4.0", True),
        ("cuda>=12.10", False),
        ("cuda=12.4,cuda!=12,cuda<13,cuda<=12.4,cuda>9", True),
        ("cuda>=13 brand=TESLA,driver>=550,driver<551", True),
        ("cuda>=13 brand=geforce,driver>=550 brand=tesla,driver<536", False),
        ("brand!=tesla", False),
        ("arch>=8.0", False),
        ("cuda==12.4", False),
        ("colour=green", False),
    ],
)
def test_expressions(expression, expected):
    assert image_needs.holds(expression, FACTS) == expected


def check(env, **settings):
    known = snapshot.empty()
    known.update(cuda="12.4", driver="550.54.15", cards={"a": device("a")})
    known["settings"].update(settings)
    return image_needs.check(env, ["a"], known)


@pytest.mark.parametrize(
    "env",
    [
        {"NVIDIA_REQUIRE_CUDA": "cuda>=13.0 brand=geforce,driver>=550"},
        {"NVIDIA_REQUIRE_CUDA": "cuda>=13", "NVIDIA_DISABLE_REQUIRE": "false"},
        {"CUDA_VERSION": "13.0.1"},
        {"CUDA_VERSION": "13.0.1", "NVIDIA_REQUIRE_CUDA": "driver>=580"},
    ],
)
def test_a_newer_major_version_is_refused(env):
    with pytest.raises(
        SwarmhookError, match=r"needs CUDA 13\.0 .* CUDA 12\.4.*cuda\.at-least\.13==true.*NVIDIA_DISABLE_REQUIRE=1"
    ):
        check(env)
    assert check(env, disable_require=True) == check({**env, "NVIDIA_DISABLE_REQUIRE": "true"}) == []


@pytest.mark.parametrize(
    ("env", "misses"),
    [
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13.0 brand=tesla,driver>=550,driver<551"}, 0),
        ({"NVIDIA_REQUIRE_JETPACK_HOST_MOUNTS": "base-only"}, 0),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.6", "NVIDIA_REQUIRE_ARCH": "arch>=9.0"}, 2),
        ({"NVIDIA_REQUIRE_CUDA": "nonsense"}, 1),
        *(({"CUDA_VERSION": wheel}, 1) for wheel in ("92", "118", "121", "1210", "cu121")),
    ],
)
def test_other_misses_are_only_reported(env, misses):
    assert len(check(env)) == misses


@pytest.mark.parametrize(
    ("value", "is_a_mistake"),
    [("", False), ("0,1", False), ("-1", False), ("GPU-b", False), ("2", True), ("0, 3", True), ("GPU-c", True)],
)
def test_cuda_visible_devices_counts_from_the_containers_own_gpus(value, is_a_mistake):
    assert bool(image_needs.cuda_selection_mistake({"CUDA_VISIBLE_DEVICES": value}, ["GPU-a", "GPU-b"])) == is_a_mistake
