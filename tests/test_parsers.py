"""No input ends in a traceback, and none past the limits is read. `make fuzz` runs these for minutes."""

import json
import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmhook.engine import dockerd_flags
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.formats import yaml_tree
from swarmhook.node.settings import KIND_NAME
from swarmhook.nvidia.kinds import model_kind
from swarmhook.runtime import decide, fastjson, limits, paths, snapshot, spec
from swarmhook.runtime.assign import Holdings
from swarmhook.runtime.errors import SwarmhookError, printable
from swarmhook.runtime.resolver import read_requests
from swarmhook.runtime.runc_args import RuncCall
from swarmhook.swarm import constraints, state

from .support import api, gpus
from .support.inputs import READERS
from .support.machine import REPOSITORY, sample_spec
from .support.stacks import CONVERTIBLE, count_of

A = gpus.t4(0).uuid
TEXT = st.text(st.characters(codec="utf-8"), max_size=12)
TOKENS = [
    *"{}[]:,-\"'#=&*!|>%\\\n\r\t \0",
    "<<: ",
    "null",
    "::",
    "\u00b2",
    "0x",
    "1e999",
    "9" * 5000,
    "\\u0000",
    "? ",
    "\u2028",
]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)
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


@st.composite
def damaged(draw, seeds):
    text = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        borrowed = text[draw(st.integers(0, len(text))) :][:30]
        piece = draw(st.sampled_from([*TOKENS, "", borrowed]) | TEXT)
        text = text[:start] + piece + text[start + draw(st.sampled_from([0, 0, 1, 3, 20])) :]
    return text


@pytest.mark.parametrize("name", READERS)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_by_name(name, data):
    try:
        READERS[name][1](data.draw(damaged(SEEDS[name])))
    except SwarmhookError as error:
        assert error.problem.startswith(("config.", "state", "daemon.json", "nvidia.yaml", "stack.yaml", "gpus.csv"))


@given(JSON)
def test_the_fast_json_agrees_with_the_standard_one(value):
    assert fastjson.loads(json.dumps(value).encode()) == json.loads(fastjson.dumps(value)) == value


@given(st.dictionaries(TEXT, JSON, max_size=4), st.sampled_from([None, 0, 3]), st.lists(TEXT, max_size=2), st.data())
def test_editing_daemon_json_changes_that_key_alone(document, indent, value, data):
    key = data.draw(st.sampled_from(["labels", *(key for key in document if key.isalnum() and document[key])]))
    expected = {name: item for name, item in {**document, key: value}.items() if name != key or value}
    assert DaemonJson(json.dumps(document, indent=indent), "f").edited({key: value}).data == expected


@given(JSON.filter(lambda value: "e" not in repr(value).replace("None", "") and "." not in repr(value)))
def test_yaml_reads_json(value):
    with suppress(UnicodeEncodeError):
        text = json.dumps(value, ensure_ascii=False)
        if text.isprintable() and "<<" not in text:
            assert yaml_tree.parse(text, "f").data() == value


@given(
    env=st.dictionaries(
        st.sampled_from(["DOCKER_RESOURCE_GPU", "DOCKER_RESOURCE_X", "NVIDIA_REQUIRE_CUDA", "CUDA_VERSION"]),
        damaged([A, f"{A}::1,{A[:9]}", "1", "cuda>=13.0 brand=tesla,driver<551", "13.0"]) | st.just(A),
    ),
    field=st.sampled_from(["mounts", "hooks", "linux", "annotations"]),
    value=JSON | st.fixed_dictionaries({"devices": st.lists(st.dictionaries(st.just("path"), JSON))}),
)
def test_any_spec_gets_a_known_gpu_or_a_one_line_refusal(env, field, value):
    known = snapshot.empty()
    known.update(cuda="12.4", driver="550", gpus={A: {"brand": "tesla", "arch": "7.5", "partitioned": False}})
    known["settings"]["listed"], known["pools"] = ["DOCKER_RESOURCE_GPU"], {"DOCKER_RESOURCE_GPU": [A]}
    edits = {"deviceNodes": [{"path": "/dev/null"}], "mounts": [{"hostPath": "/", "containerPath": "/x"}]}
    known["cdi"].update(devices={A: {"file": "f", "edits": edits}}, common={"f": {}})
    try:
        document = spec.parse(json.dumps(sample_spec(*map("=".join, env.items()), **{field: value})).encode(), "f")
        if requests := read_requests(spec.environment(document), known):
            decide.with_reservation(document, requests, Holdings({}), known, "", "create")
            assert spec.environment(document)["NVIDIA_VISIBLE_DEVICES"] == A
    except SwarmhookError as error:
        assert str(error).isprintable() and len(str(error)) < 2000


@given(
    text=damaged(
        ["[Service]\nEnvironment='A=--label x'\nEnvironmentFile=-/e\nExecStart=dockerd \\\n $A -Hfd:// ${A}\n"]
    )
)
def test_any_unit_file_gives_flags(tmp_path_factory, text):
    root = tmp_path_factory.getbasetemp() / "unit"
    (root / "etc/systemd/system").mkdir(parents=True, exist_ok=True)
    (root / "etc/systemd/system/docker.service").write_text(text, encoding="utf-8")
    assert all(flag.name.startswith("-") for flag in dockerd_flags.load(str(root)).flags)


@given(st.lists(st.sampled_from(["create", "-b", "--bundle=", "--", "-", "--log", ""]) | TEXT))
def test_any_runc_command_line_is_read(arguments):
    call = RuncCall(arguments)
    assert call.bundle and (not call.creates or call.verb in arguments)


@given(damaged(["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "node.ip==192.0.2.0/24"]), st.none() | st.integers(1, 10**6))
def test_any_name_gives_a_kind_and_any_constraint_an_answer(text, memory):
    kind = model_kind(text, memory)
    assert KIND_NAME.fullmatch(kind[:63]) and kind == kind.lower()
    assert printable(constraints.violation(text, state.build([api.node("a", {})], [], []).nodes[0])).isprintable()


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
