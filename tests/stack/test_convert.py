import re

import pytest

from ..support import api
from ..support.stacks import CONVERTIBLE, count_of, devices, service
from .commands import check, convert, services_in, t4s_in

COUNTS = {
    **{name: [2] for name in ("count", "ids", "runtime", "variables", "driver variable", "cdi devices")},
    "shared by all": [1, 1],
    "shared by some": [1, None],
    "shared volumes and environment": [1, 2],
}


def several(**bodies):
    return "services:\n" + "".join(f"  {name}: {{image: cuda, {body}}}\n" for name, body in bodies.items())


@pytest.mark.parametrize("name", CONVERTIBLE)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_convert(machine, name, newline):
    source = CONVERTIBLE[name].replace("\n", newline)
    result = convert(machine, source)
    converted = result.stdout_bytes.decode()
    assert t4s_in(result) == COUNTS.get(name, [1])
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
                        device_ids: ["${GPU:-0}"]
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
    added += '        environment:\n            NVIDIA_DRIVER_CAPABILITIES: "compute,utility,video"\n'
    assert result.stdout == source.replace(ours, added).replace("'3.2'", "'3.8'")
    assert all(words in result.stderr for words in ("(${GPU:-0})", "not NVIDIA's", "raised the version"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (service("runtime: nvidia\nenvironment: ['NVIDIA_VISIBLE_DEVICES=${CARDS}']\n"), "as in ${CARDS:-0} for one"),
        (service("gpus: 1\ngpus: 2\n"), "line 5: 'gpus' was already given in line 4"),
        (service("gpus: many\n"), "line 4: app asks for 'many' GPUs"),
        (devices("- {driver: nvidia, count: '${N}'}\n"), "from the variable N"),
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


@pytest.mark.parametrize(
    "source",
    [
        service("gpus: all\n"),
        service("gpus: [{count: -1}]\n"),
        devices("- {driver: nvidia, count: all}\n"),
        devices("- capabilities: [compute, utility]\n"),
        service("runtime: nvidia\n"),
        service("runtime: nvidia\nenvironment: [NVIDIA_VISIBLE_DEVICES]\n"),
        service("runtime: nvidia\nenvironment:\n  NVIDIA_VISIBLE_DEVICES:\n"),
        service("runtime: nvidia\nenvironment: ['NVIDIA_VISIBLE_DEVICES=${CARDS:-all}']\n"),
        service("devices: [nvidia.com/gpu=all]\n"),
        service("runtime: nvidia\ngpus: all\ndevices: [nvidia.com/gpu=all]\n"),
    ],
)
def test_all_needs_a_number(machine, source):
    refused = convert(machine, source)
    assert (refused.exit_code, refused.stdout) == (1, "") and "asks for 'all' GPUs" in refused.stderr
    converted = convert(machine, source, "--all", 3)
    assert t4s_in(converted) == [3]
    assert check(machine, converted.stdout) == []


def test_one_refusal_lists_all_that_stands_in_the_way(machine):
    source = several(a="gpus: all", b="runtime: nvidia, privileged: true", c="gpus: '${N}'", d="gpus: 2")
    result = machine.cli("stack", "convert", "-", input=source)
    privileged, variable, every, kind = result.stderr.splitlines()
    assert privileged.startswith("note: -:3: b: a stack ignores privileged")
    assert variable.startswith("error: - line 4: c takes its GPUs from the variable N")
    assert every.startswith("error: -: a (line 2) and b (line 3) ask for 'all' GPUs") and every.endswith("--all 1")
    assert kind.endswith("name one with --kind")
    assert t4s_in(convert(machine, source.replace("${N}", "${N:-4}"), "--all", 1)) == [1, 1, 4, 2]


@pytest.mark.parametrize(
    ("written", "size"),
    [("4gb", 4 * 2**30), ("'512M'", 2**29), ("1.5g", 3 * 2**29), ("'${SHM:-2GiB}'", 2**31), (1000000, 10**6)],
)
def test_shm_size_becomes_a_tmpfs(machine, written, size):
    converted = services_in(convert(machine, several(app=f"gpus: 1, shm_size: {written}", db=f"shm_size: {written}")))
    for definition in converted.values():
        assert definition["volumes"] == [{"type": "tmpfs", "target": "/dev/shm", "tmpfs": {"size": size}}]
        assert "shm_size" not in definition


@pytest.mark.parametrize("setting", ["ipc: host", "shm_size: '${SHM}'"])
def test_shared_memory_of_no_known_size_is_told_whatever_the_kind_is_called(machine, setting):
    result = convert(machine, several(app=f"gpus: 1, {setting}"), "--kind", "big")
    assert "volumes" not in services_in(result)["app"]
    assert "line 2 of the result: app: a stack ignores" in result.stderr and "with the size in bytes" in result.stderr


def test_an_addition_in_brackets_goes_last(machine):
    converted = convert(machine, CONVERTIBLE["shm in brackets"]).stdout
    assert "volumes: [/data:/data, {type: tmpfs, target: /dev/shm, tmpfs: {size: 1073741824}}, ]" in converted


def test_additions_reach_only_the_services_that_need_them(machine):
    encode, train = services_in(convert(machine, CONVERTIBLE["shared volumes and environment"])).values()
    assert encode["environment"] == {"MODEL": "small", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video"}
    assert encode["volumes"] == ["/data:/data", {"type": "tmpfs", "target": "/dev/shm", "tmpfs": {"size": 2**30}}]
    assert (train["environment"], train["volumes"]) == ({"MODEL": "small"}, ["/data:/data"])


def test_anchors_that_prevent_an_addition_do_not_prevent_the_conversion(machine):
    first = "gpus: [{count: 1, capabilities: [video]}], shm_size: 1g, volumes: &v [/a:/a], environment: &e [A=b]"
    result = convert(machine, several(app=first, web="volumes: *v, environment: *e"))
    assert t4s_in(result) == [1, None]
    assert "add NVIDIA_DRIVER_CAPABILITIES=compute,utility,video to its environment" in result.stderr
    assert "a stack ignores shm_size" in result.stderr


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("[NVIDIA_DRIVER_CAPABILITIES=all]", ["NVIDIA_DRIVER_CAPABILITIES=all"]),
        ("[NVIDIA_VISIBLE_DEVICES=all]", ["NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics,video"]),
        ("{A: b}", {"A": "b", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,graphics,video"}),
    ],
)
def test_capabilities_are_carried_over_without_a_note(machine, environment, expected):
    source = service(f"gpus: [{{count: 1, capabilities: [gpu, video, graphics]}}]\nenvironment: {environment}\n")
    result = convert(machine, source)
    assert services_in(result)["app"]["environment"] == expected
    assert "capabilities" not in result.stderr.lower()


ON_CARD_0 = "gpus: [{device_ids: ['0']}]"


@pytest.mark.parametrize(
    ("source", "who", "slots"),
    [
        (several(a=ON_CARD_0, b=ON_CARD_0, c=ON_CARD_0), "a, b and c shared GPU 0", 3),
        (several(a="gpus: 1", b="gpus: all", c="gpus: [{device_ids: ['1']}]"), "a and b shared GPU 0", 2),
        (several(a="gpus: 1, deploy: {replicas: 4}"), "4 replicas of a shared GPU 0", 4),
    ],
)
def test_services_that_shared_a_card_are_told_how_to_go_on(machine, source, who, slots):
    notes = convert(machine, source, "--all", 1).stderr
    assert f"under Compose, {who}" in notes and f"'sudo swarmhook configure --share gpu_t4={slots} --restart'" in notes


@pytest.mark.parametrize(
    "source",
    [
        several(a=ON_CARD_0, b="gpus: [{device_ids: ['1']}]"),
        several(a=f"{ON_CARD_0}, profiles: [small]", b=f"{ON_CARD_0}, profiles: [large]"),
    ],
)
def test_services_that_shared_nothing_are_not(machine, source):
    result = convert(machine, source)
    assert t4s_in(result) == [1, 1] and "shared" not in result.stderr


def test_the_hosts_cuda_numbers_get_a_note(machine):
    result = convert(machine, several(app="gpus: [{device_ids: ['1']}], environment: {CUDA_VISIBLE_DEVICES: '1'}"))
    assert t4s_in(result) == [1]
    assert "CUDA_VISIBLE_DEVICES is '1', so CUDA sees no GPU" in result.stderr and "finds 1 error" in result.stderr


def test_an_exporter_that_asks_for_all_reserves_nothing(machine):
    source = "services: {watch: {image: nvidia/dcgm-exporter, gpus: all, environment: [A=b]}}"
    assert "give it 'gpus: all'" in convert(machine, source.replace("all", "1")).stderr
    result = convert(machine, source)
    assert t4s_in(result) == [None]
    assert set(services_in(result)["watch"]["environment"]) == {"A=b", "NVIDIA_VISIBLE_DEVICES=all"}
    assert check(machine, result.stdout) == []


def test_other_devices_stay_and_relative_folders_are_mentioned(machine):
    result = convert(machine, service("devices: [/dev/dri, /dev/nvidia0]\nvolumes: [./models:/models, cache:/cache]\n"))
    assert services_in(result)["app"]["devices"] == ["/dev/dri"]
    assert "--device dri=/dev/dri" in result.stderr and "mounted from here (./models)" in result.stderr


def test_a_list_of_devices_in_a_variable_is_not_guessed_at(machine):
    result = convert(machine, devices('- {driver: nvidia, device_ids: ["${CARDS}"], capabilities: [gpu]}\n'))
    assert result.exit_code == 1 and "takes its GPUs from the variable CARDS" in result.stderr


def test_a_service_that_compose_ran_once_is_listed(machine):
    source = service("gpus: 1\n") + "  web: {image: nginx, restart: always}\n"
    assert "Compose ran app once, and a stack runs a service again whenever it ends" in convert(machine, source).stderr
