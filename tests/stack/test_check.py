import re

import pytest

from swarmhook.node.cards import Card
from swarmhook.node.reports import Report

from ..support import api
from ..support.stacks import CONVERTIBLE, count_of, devices, reserving, service
from .commands import assert_begin_with, check

START_FIRST = "update_config: {order: start-first}\n"
JOB = "mode: replicated-job\nreplicas: 50\n"


def second(source):
    return source.replace("services:\n  app:", "  other:")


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
        (service("runtime: ${ENGINE:-nvidia}\n"), ["4 error a stack rejects runtime: nvidia"]),
        (service("runtime: ${ENGINE}\n"), ["4 error a stack rejects runtime, whatever ENGINE holds"]),
        (service("environment: [SWARMHOOK_UNRESERVED=allow, NVIDIA_VISIBLE_DEVICES=all]\n"), []),
        (count_of(1) + "    shm_size: 4gb\n", ["11 warning a stack ignores shm_size: '4gb', so the task gets 64 MB"]),
        (count_of(1) + "    ipc: host\n", ["11 warning a stack ignores ipc: host"]),
        (count_of(1) + "    tmpfs: ['/dev/shm:size=1g']\n", ["11 warning a stack ignores the key tmpfs"]),
        (count_of(1) + "    ipc: host\n    volumes: [{type: tmpfs, target: /dev/shm}]\n", []),
        (count_of(1) + "    shm_size: 1g\n    volumes: ['/dev/shm:/dev/shm/:rw']\n", []),
        (service("ipc: host\n"), []),
        (
            service("command: serve ${CONTEXT:-${DEFAULT:-4096}}\n"),
            ["4 error a stack cannot nest variables, and would pass on a part of '${CONTEXT:-${DEFAULT:-4096}}'"],
        ),
        (service("ports: ['${A:-${B}}:80']\n"), ["4 error a stack cannot nest variables"]),
        (service("command: sh -c 'echo $${A:-$${B:-1}} ${C:-1} ${D:-2}'\n"), []),
        (service('restart: "no"\n'), ["4 warning a stack ignores restart: no, and runs it again whenever it ends"]),
        (service("restart: on-failure:3\n"), ["4 warning a stack ignores restart: on-failure"]),
        (service('restart: "no"\ndeploy: {restart_policy: {condition: none}}\n'), []),
        (service("restart: unless-stopped\n"), []),
        (count_of(2).replace("gpu_t4", "gpu_a100_mig_1g_10gb"), ["8 warning it reserves several MIG slices"]),
        (
            service("container_name: llm\n") + "  chat: {image: chat, environment: {BACKEND: 'http://llm:9000'}}\n",
            ["4 warning a stack ignores container_name, so chat will not find the host 'llm'"],
        ),
        (service("container_name: llm\n"), []),
        ("services: {app: {image: 'detect:${RELEASE_FOR_TEST}'}}", ["1 warning its image depends on RELEASE_FOR_TEST"]),
        ("services: {app: {image: 'detect:${RELEASE_FOR_TEST:-1}'}}", []),
        (count_of(1) + "    command: sh -c 'CUDA_VISIBLE_DEVICES=3 train'\n", ["11 error CUDA_VISIBLE_DEVICES is '3'"]),
        (count_of(2) + "    command: CUDA_VISIBLE_DEVICES=0 a & CUDA_VISIBLE_DEVICES=1 b\n", []),
        ("services: {app: {build: .}}", ["1 warning it has no image"]),
        (service("privileged: true\npid: host\n"), ["4 warning a stack ignores privileged", "5 warning a stack"]),
        (service("network_mode: service:vpn\n"), ["4 warning a stack ignores network_mode; a stack can neither"]),
        (service("network_mode: none\n"), ["4 warning a stack ignores network_mode; a stack can neither"]),
        (service("network_mode: host\n"), ["4 warning a stack ignores network_mode; for the host's network"]),
        (
            service("volumes: [/dev/ttyUSB0:/dev/ttyUSB0]\n"),
            ["4 warning a task cannot open '/dev/ttyUSB0' by mounting"],
        ),
        (service("volumes: [/dev/shm:/dev/shm, '/dev/null:/etc/motd:ro', /dev/log:/dev/log]\n"), []),
        (
            service("command: sh -c 'run --on $(hostname) --as ${NAME:-a}'\n"),
            ["4 error a stack takes '$(' for a variable, and cannot read it; write $$( for a dollar sign"],
        ),
        (service("command: save $NAME-old\n"), ["4 error a stack takes all that follows $NAME for its default"]),
        (service("command: echo $$(date) $$1 $A ${B}-c ${P:-^a.*$}\nlabels: {a$: b}\n"), []),
        (service("privileged: false\nports: ['80:80', '0.0.0.0:81:81']\n"), []),
        (service("devices: [/dev/dri]\n"), ["4 warning a stack ignores the device '/dev/dri'; on each drained node"]),
        (service("ports: ['127.0.0.1:${PORT:-80}:80']\n"), ["4 warning a stack ignores the address in '127.0.0.1:80"]),
        (service("") + "networks: {back: {driver: bridge}}\n", ["4 warning the network back is a bridge"]),
    ],
)
def test_check_offline(machine, source, expected):
    for spelling in (source, "\ufeff" + source.replace("\n", "\r\n")):
        assert_begin_with(check(machine, spelling), expected)


@pytest.mark.parametrize(
    ("reserved", "value", "expected"),
    [
        (1, "0", ""),
        (2, "1, 0", ""),
        (1, "${GPU:-0}", ""),
        (1, "1", "error CUDA_VISIBLE_DEVICES is '1', so CUDA sees no GPU: the task's one GPU is number 0"),
        (2, "2,3", "error CUDA_VISIBLE_DEVICES is '2,3', so CUDA sees no GPU: the task's GPUs are numbered 0 to 1"),
        (1, "${GPU:-1}", "error CUDA_VISIBLE_DEVICES is '${GPU:-1}', so CUDA sees no GPU"),
        (1, "all", "error CUDA_VISIBLE_DEVICES is 'all', so CUDA sees no GPU"),
        (1, "", "error CUDA_VISIBLE_DEVICES is '', so CUDA sees no GPU"),
        (1, "GPU-3f6a", "error CUDA_VISIBLE_DEVICES is 'GPU-3f6a', but a service cannot choose its card"),
        (1, "${GPU}", "warning CUDA_VISIBLE_DEVICES is '${GPU}', and CUDA sees no GPU if"),
        (1, "0,1", "warning CUDA_VISIBLE_DEVICES is '0,1', which names more GPUs"),
        (2, "1", "warning CUDA_VISIBLE_DEVICES is '1', so CUDA sees 1 of the 2 GPUs"),
    ],
)
def test_cuda_counts_a_tasks_gpus_from_zero(machine, reserved, value, expected):
    for environment in (f"{{CUDA_VISIBLE_DEVICES: '{value}'}}", f"['CUDA_VISIBLE_DEVICES={value}']"):
        found = check(machine, f"{count_of(reserved)}    environment: {environment}\n")
        assert_begin_with(found, [f"11 {expected}"] if expected else [])


def test_each_stick_is_advised_as_a_kind_of_its_own_with_its_inner_name(machine):
    stick = "/dev/serial/by-id/usb-Silicon_Labs_CP2102N_USB_to_UART_Bridge_Controller_000{}-if00-port0"
    found = check(machine, service(f"devices: ['{stick.format(1)}:/dev/ttyACM0:rwm', {stick.format(2)}]\n"))
    offers = dict(re.search(r"--device (\w+)=(\S+)", line).groups() for line in found)
    assert sorted(offers.values()) == [f"{stick.format(1)}:/dev/ttyACM0", stick.format(2)]


def test_the_flat_form_of_a_nested_variable_says_what_it_drops(machine):
    (found,) = check(machine, service("command: run ${A:-${B:-x}}\n"))
    assert found.endswith("write ${A:-x}, in which B no longer counts")


def test_variables_that_only_compose_would_find_are_named(machine):
    (machine.folder / ".env").write_text("MODEL_TAG=7\nexport UNUSED_SETTING=1\nPATH=/bin\n")
    (machine.folder / "stack.yaml").write_text(service("command: run ${MODEL_TAG} $PATH $$UNUSED_SETTING\n"))
    printed = machine.cli("stack", "check", machine.folder / "stack.yaml").stdout
    assert ":4: warning: a stack does not read .env, from which Compose took MODEL_TAG; export" in printed


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (count_of(1, deploy=START_FIRST), ""),
        (count_of(1, kind="${KIND}"), ""),
        (count_of(1, kind="GPU_T4"), "9 error no node advertises 'GPU_T4'; the nearest is gpu_t4"),
        (count_of(3), "no node has more than 2"),
        (count_of(2, deploy="replicas: 2\n"), "has room for 1"),
        (count_of(1, deploy="replicas: 3\n" + START_FIRST), "no GPU to spare"),
        (count_of(2).replace("  app:", "  app: &app") + "  twin: *app\n", "app and twin together need 4"),
        (count_of(1, deploy="replicas: 7\n"), "'sudo swarmhook configure --share gpu_t4=3 --restart'"),
        (count_of(1, deploy="replicas: ${N:-4}\n"), "has room for 3"),
        (count_of(1, deploy=JOB + START_FIRST), ""),
        (count_of(2, deploy=JOB).replace("  app:", "  app: &app") + "  twin: *app\n", ""),
        (count_of(3, deploy=JOB), "no node has more than 2"),
        (count_of(1, deploy="replicas: 3\n") + second(count_of(1, deploy=JOB)), "app and other together need 4"),
    ],
)
def test_check_against_a_cluster(machine, source, expected):
    nodes = [api.node("a", {"gpu_t4": ["GPU-1", "GPU-2"]}), api.node("b", {"gpu_t4": "GPU-3"})]
    with api.serve(machine.folder / "docker.sock", nodes=nodes):
        found = check(machine, source)
    assert len(found) == bool(expected) and expected in "".join(found)


@pytest.mark.parametrize("is_reported", [True, False])
def test_sharing_is_not_advised_for_a_count_of_slots(machine, is_reported):
    replies = {"nodes": [api.node("a", {"gpu_l4": 4})]}
    if is_reported:
        replies = api.with_relay(replies, {"a": Report(cards=[Card("GPU-1", "ready", kinds=["gpu_l4"], slots=4)])})
    else:
        replies["nodes"][0]["Description"]["Engine"]["Labels"]["swarmhook.gpu.count"] = "1"
    with api.serve(machine.folder / "docker.sock", **replies):
        (found,) = check(machine, count_of(1, "gpu_l4", deploy="replicas: 5\n"))
    assert found.endswith("lower replicas, reserve less, or add GPUs")


def by_size(machine, source, reported=True):
    """A T4, and a cordoned L4, in slots of 1 GB on one node. Swarm knows only their total."""
    cards = [
        Card("GPU-1", "ready", kinds=["gpu_1gb"], slots=15, slot_mib=1024),
        Card("GPU-2", "cordoned", kinds=["gpu_1gb"], slots=22, slot_mib=1024),
    ]
    replies = {"nodes": [api.node("a", {"gpu_1gb": 37})]}
    if reported:
        replies = api.with_relay(replies, {"a": Report(cards=cards)})
    with api.serve(machine.folder / "docker.sock", **replies):
        return check(machine, source)


def test_a_share_of_memory_must_fit_one_card(machine):
    assert by_size(machine, count_of(22, "gpu_1gb")) == []
    assert by_size(machine, count_of(23, "gpu_1gb")) == [
        "8 error a task needs 23 slots (23 GB) of gpu_1gb on one card, and the cluster's cards have "
        "22 slots (22 GB) and 15 slots (15 GB); reserve at most 22, or use a kind of whole cards"
    ]
    assert by_size(machine, count_of(23, "gpu_1gb"), reported=False) == []


def test_room_for_shares_is_counted_card_by_card(machine):
    (found,) = by_size(machine, count_of(12, "gpu_1gb", deploy="replicas: 3\n"))
    assert found.endswith("the cluster has room for 2; lower replicas, reserve less, or add GPUs")


def test_many_slots_are_still_one_gpu_to_cuda(machine):
    source = count_of(6, "gpu_1gb") + "    environment: [CUDA_VISIBLE_DEVICES=1]\n"
    assert_begin_with(by_size(machine, source), ["11 error CUDA_VISIBLE_DEVICES is '1', so CUDA sees no GPU"])


@pytest.mark.parametrize("placement", ["{max_replicas_per_node: 1}", "{constraints: [node.role==manager]}"])
def test_placement_that_leaves_no_room_is_an_error(machine, placement):
    with api.serve(machine.folder / "docker.sock", nodes=[api.node("a", {"gpu_t4": 2}), api.node("b", {})]):
        (found,) = check(machine, count_of(1, deploy=f"replicas: 2\nplacement: {placement}\n"))
    assert "error its placement leaves room for" in found


@pytest.mark.parametrize(
    ("device", "offer"),
    [
        ("/dev/net/tun:/dev/net/tun", "tun=/dev/net/tun"),
        ("amd.com/gpu=all", "gpu_amd=amd.com/gpu"),
        ("/dev/dri", "dri=/dev/dri"),
    ],
)
def test_a_device_gets_its_command_and_its_reservation(machine, device, offer):
    (found,) = check(machine, service(f"devices: ['{device}']\n"))
    assert f"'sudo swarmhook configure --device {offer} --restart'" in found
    assert f"{{kind: {offer.partition('=')[0]}, value: 1}}" in found
