import json
import re

import pytest
from ruamel.yaml import YAML

from ..support import api
from ..support.stacks import CONVERTIBLE, count_of, devices, reserving, service

START_FIRST = "update_config: {order: start-first}\n"


def check(machine, source):
    result = machine.cli("stack", "check", "--json", "-", input=source)
    problems = json.loads(result.stdout)["problems"]
    assert result.exit_code == any(problem["level"] == "error" for problem in problems)
    return [f"{p['line']} {p['level']} {p['message']}; {p['fix']}" for p in problems]


def convert(machine, source, *kind):
    return machine.cli("stack", "convert", "-", *(kind or ("--kind", "gpu_t4")), input=source)


def loaded(text):
    return YAML(typ="safe", pure=True).load(text)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (count_of(1), []),
        (devices("- {driver: amd, count: 1, capabilities: [gpu]}\n"), []),
        (CONVERTIBLE["count"], ["8 error a stack rejects reservations.devices"]),
        (CONVERTIBLE["runtime"], ["5 error a stack rejects runtime: nvidia", "7 warning NVIDIA_VISIBLE_DEVICES"]),
        (service("gpus: all\n"), ["4 error a stack cannot ask for", "4 error a stack rejects gpus"]),
        (devices("- capabilities: [gpu]\n"), ["8 error a stack cannot ask for", "8 error a stack rejects"]),
        (count_of(0.5), ["10 error the value 0.5 is not a count: Docker makes it 0, and 0 takes every free GPU"]),
        (count_of(0), ["10 error the value 0 is"]),
        (count_of(-1), ["10 error the value -1 is"]),
        (count_of('"1"'), ["10 error the value '1' is text"]),
        (count_of("${N:-2}"), ["10 error the value '${N:-2}' is text"]),
        (reserving("- named_resource_spec: {kind: a, value: b}\n"), ["8 error a stack cannot ask for a particular"]),
        (
            reserving("- discrete_resource_spec:\n  kind: gpu\n  value: 1\n"),
            ["8 error discrete_resource_spec has no kind"],
        ),
        (reserving("- discrete_resource_spec: {kind: gpu, value: 1}\n" * 2), ["9 error 'gpu' is reserved twice"]),
        (count_of(1).replace("reservations", "limits"), ["7 error generic_resources does nothing under limits"]),
        (count_of(1, head="version: '3.4'\n"), ["1 error generic_resources needs file version 3.5"]),
        (count_of(1, head="version: '3.10'\n"), []),
        (count_of(1, deploy=START_FIRST), ["5 warning a start-first update waits for ever"]),
        (service("environment: [DOCKER_RESOURCE_GPU=1]\n"), ["4 warning DOCKER_RESOURCE_GPU is set by hand"]),
        (service("devices: [nvidia.com/gpu=0]\n"), ["4 error a stack ignores the device"]),
    ],
)
def test_check_offline(machine, source, expected):
    for spelling in (source, "\ufeff" + source.replace("\n", "\r\n")):
        found = check(machine, spelling)
        assert len(found) == len(expected) and all(map(str.startswith, found, expected)), found


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (count_of(1, deploy=START_FIRST), ""),
        (count_of(1, kind="${KIND}"), ""),
        (count_of(1, kind="GPU_T4"), "9 error no node advertises 'GPU_T4'; the nearest is gpu_t4"),
        (count_of(3), "no node has more than 2"),
        (count_of(2, deploy="replicas: 2\n"), "has room for 1"),
        (count_of(1, deploy="replicas: 3\n" + START_FIRST), "no GPU to spare"),
        (count_of(2).replace("  app:", "  app: &app") + "  twin: *app\n", "together need 4"),
    ],
)
def test_check_against_a_cluster(machine, source, expected):
    nodes = [api.node("a", {"gpu_t4": ["GPU-1", "GPU-2"]}), api.node("b", {"gpu_t4": "GPU-3"})]
    with api.serve(machine.folder / "docker.sock", nodes=nodes):
        found = check(machine, source)
    assert len(found) == bool(expected) and expected in "".join(found)


COUNTS = {"count": [2], "ids": [2], "runtime": [2], "shared by all": [1, 1], "shared by some": [1, None]}


@pytest.mark.parametrize("name", CONVERTIBLE)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_convert(machine, name, newline):
    source = CONVERTIBLE[name].replace("\n", newline)
    result = convert(machine, source)
    converted = result.stdout_bytes.decode()
    assert result.exit_code == 0, result.stderr
    counts = []
    for definition in loaded(converted)["services"].values():
        reserved = (
            definition.get("deploy", {}).get("resources", {}).get("reservations", {}).get("generic_resources", [])
        )
        counts.append({spec["kind"]: spec["value"] for item in reserved for spec in item.values()}.get("gpu_t4"))
    assert counts == COUNTS.get(name, [1])
    assert check(machine, converted) == []
    assert convert(machine, converted).stdout_bytes == result.stdout_bytes
    assert all(piece in converted for piece in re.findall(r"#[^\r\n]*|[&*]\w+|\"cuda:.*\"|'nginx'", source))
    assert "\n" not in converted.replace(newline, "") or "\n" not in source


def test_the_conversion_touches_nothing_else(machine):
    source = """\
version: '3.2'   # old
services:
    app:
        image:   "cuda"
        deploy:
            resources:
                reservations:
                    devices:
                    -   driver: amd
                        capabilities: [gpu]
                    -   driver: nvidia   # ours
                        device_ids: ["${GPU}"]
                        capabilities: [gpu, video]

    # the database
    db: {image: postgres, init: yes, user: 007, stop_signal: ~}
"""
    result = convert(machine, source)
    ours = source[source.index("-   driver: nvidia") : source.index("\n    # the database")]
    added = "# ours\n" + "".join(
        " " * 20 + line + "\n"
        for line in (
            "generic_resources:",
            "    - discrete_resource_spec:",
            "          kind: gpu_t4",
            "          value: 1",
        )
    )
    assert result.stdout == source.replace(ours, added).replace("'3.2'", "'3.8'")
    assert all(words in result.stderr for words in ("(${GPU})", "(video)", "not NVIDIA's", "raised the version"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (service("gpus: all\n"), "line 4: app asks for 'all' GPUs"),
        (service("runtime: nvidia\n"), "NVIDIA_VISIBLE_DEVICES=0"),
        (service("runtime: nvidia\nenvironment: [NVIDIA_VISIBLE_DEVICES]\n"), "NVIDIA_VISIBLE_DEVICES=0"),
        (service("runtime: nvidia\nenvironment:\n  NVIDIA_VISIBLE_DEVICES:\n"), "NVIDIA_VISIBLE_DEVICES=0"),
        (devices("- {driver: nvidia, count: '${N}'}\n"), "literal number"),
        (service("gpus: 1\ndeploy: &d {replicas: 1}\n") + "  web: {deploy: *d}\n", "through anchors"),
        ("services: [\n", "line 2 is not valid YAML"),
        ("- a\n", "has no services"),
        ("services: &s {a: *s}\n", "before that anchor is complete"),
        ("services: {}\n---\na: b\n", "second YAML document"),
    ],
)
def test_what_cannot_be_converted_prints_nothing(machine, source, words):
    result = convert(machine, source)
    assert (result.exit_code, result.stdout) == (1, "") and words in result.stderr


def test_the_kind_may_be_left_out_only_where_there_is_one(machine):
    def bare(*kinds):
        with api.serve(machine.folder / "docker.sock", nodes=[api.node("a", dict.fromkeys(kinds, "GPU-1"))]):
            return machine.cli("stack", "convert", "-", input=CONVERTIBLE["count"])

    assert "kind: NVIDIA-GPU" in bare("NVIDIA-GPU").stdout
    assert "gpu_l4, gpu_t4; name one with --kind" in bare("gpu_t4", "gpu_l4").stderr
    assert machine.cli("stack", "convert", "-", input=count_of(1)).stdout == count_of(1)


def test_a_device_that_is_left_alone_is_mentioned(machine):
    source = devices("- {driver: nvidai, count: 1, capabilities: [gpu]}\n")
    result = convert(machine, source)
    assert result.stdout == source and "-:8: app: left a device that is not NVIDIA's" in result.stderr


def test_lone_carriage_returns_end_lines(machine):
    source = CONVERTIBLE["shared by some"]
    assert convert(machine, source.replace("\n", "\r")).stdout == convert(machine, source).stdout != ""


def test_a_service_that_wants_no_gpu_goes_on_saying_so(machine):
    void = "environment: {NVIDIA_VISIBLE_DEVICES: void}\n"
    assert convert(machine, service("runtime: nvidia\n" + void)).stdout == service(void)
