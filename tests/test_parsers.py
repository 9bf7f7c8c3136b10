"""No input ends in a traceback, and none past the limits is read. `make fuzz` runs these for minutes."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmhook.base import limits, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.formats import yaml_tree
from swarmhook.node.choices import KIND_NAME
from swarmhook.nvidia.kinds import model_kind
from swarmhook.runtime import spec

from .support import gpus
from .support.inputs import READERS
from .support.machine import REPOSITORY, sample_spec
from .support.stacks import CONVERTIBLE, count_of
from .support.strategies import damaged

SEEDS = {
    "spec": [json.dumps(sample_spec("A=b"))],
    "hook state": ['{"id": "c", "pid": 7, "bundle": "/b"}'],
    "config.toml": [
        (REPOSITORY / "config/config.toml").read_text(),
        'swarmhook = {kinds = {a = "b"}, exclude = [0], before.kinds = []}\n[nvidia-container-runtime]\nmode = "cdi"\n'
        "runtimes = ['runc']\nmodes.cdi.spec-dirs = ['/x']\n"
        "[[list]]\nswarm-resource = A,B\n[x]\nswarm-resources = 'C'\n",
    ],
    "daemon.json": [
        '{\n  "labels": ["a=b"],\n  "runtimes": {"x": {"path": "y"}},\n  "node-generic-resources": ["gpu=1"]\n}'
    ],
    "CDI spec": [json.dumps(gpus.cdi_spec([gpus.t4(0)]), indent=1), READERS["CDI spec"][0](1)[:300]],
    "stack file": [*CONVERTIBLE.values(), count_of(1, head="version: '3'\n")],
    "inventory": [path.read_text() for path in sorted((REPOSITORY / "config/inventories").iterdir())],
}


@pytest.mark.parametrize("name", READERS)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_by_name(name, data):
    try:
        READERS[name][1](data.draw(damaged(SEEDS[name])))
    except SwarmhookError as error:
        assert error.problem.message.startswith(
            ("config.", "state", "daemon.json", "nvidia.yaml", "stack.yaml", "gpus.csv")
        )


PRINTABLE = st.text(st.characters(categories=("L", "N", "P", "S")) | st.just(" "), max_size=8)
# The tree reads neither fractions nor truth values: no caller needs them.
TREES = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | PRINTABLE,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PRINTABLE, inner, max_size=3),
)


@given(TREES, st.sampled_from([None, 1]))
def test_yaml_reads_json(value, indent):
    assert yaml_tree.parse(json.dumps(value, ensure_ascii=False, indent=indent), "f").data() == value


NAMES = ["NVIDIA A100-SXM4-40GB MIG 1g.5gb-me", "NVIDIA GeForce RTX 4090", "Graphics Device"]


@given(damaged(NAMES), st.none() | st.integers(1, 10**6))
def test_any_name_gives_a_kind(name, memory):
    kind = model_kind(name, memory)
    assert KIND_NAME.fullmatch(kind[:63]) and kind.startswith("gpu_") and kind == kind.lower()


def nested(depth, opening="[", closing="]"):
    return opening * depth + closing * depth


@pytest.mark.parametrize("depth", [limits.NESTING, 50_000])
@pytest.mark.parametrize(
    ("name", "template"),
    [
        *((name, '{{"a": {}}}') for name in ("spec", "hook state", "daemon.json", "CDI spec", "stack file")),
        ("config.toml", "a = {}"),
    ],
)
def test_deep_nesting_is_refused(name, template, depth):
    with pytest.raises(SwarmhookError, match="nested deeper than the limit of 64"):
        READERS[name][1](template.format(nested(depth)))


def test_nesting_up_to_the_limit_is_read():
    text = f'{{"a": {nested(limits.NESTING - 1)}}}'
    assert spec.parse(text.encode(), "f") == yaml_tree.parse(text, "f").data() == json.loads(text)


@pytest.mark.parametrize("line", ["a{n}: &a{n} [*a{m}, *a{m}, *a{m}]", "a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}"])
def test_runaway_aliases_are_refused(line):
    with pytest.raises(SwarmhookError, match="with aliases expanded"):
        yaml_tree.parse("a0: &a0 {x: 1}\n" + "\n".join(line.format(n=n, m=n - 1) for n in range(1, 40)), "f")


@pytest.mark.parametrize(
    ("path", "limit", "command"),
    [
        (paths.CONFIG, limits.CONFIG, "doctor"),
        (paths.DAEMON_JSON, limits.DAEMON_JSON, "configure"),
        ("/etc/cdi/nvidia.json", limits.CDI_SPEC, "doctor"),
        ("/input", limits.STACK_FILE, "stack check FILE"),
        ("/input", limits.INVENTORY, "configure --gpus-from FILE"),
    ],
)
def test_a_file_past_its_size_limit_is_refused(node, path, limit, command):
    node.write(path, "")
    os.truncate(node.path(path), limit + 1)
    printed = node.cli(*command.replace("FILE", str(node.path(path))).split()).output
    assert f"{path} is larger than the limit" in " ".join(printed.split())


def test_stdin_past_the_size_limit_is_refused(machine):
    result = machine.cli("stack", "check", "-", input=" " * (limits.STACK_FILE + 1))
    assert result.exit_code == 1 and "stdin is larger than the limit" in result.stderr
