"""Devices that are no NVIDIA GPU. Links to harmless nodes play the part."""

import json
import os

import pytest

from swarmhook.base import paths

from ..doctor.test_checks import doctor
from ..support import api, devices
from ..support.dockerd import running_dockerd
from ..support.machine import CUDA_IMAGE, Machine

SERIAL = "/dev/serial/by-id/usb-Meter_1-if00"
NODES = {
    "/dev/fuse": "/dev/tty",
    SERIAL: "/dev/ptmx",
    "/dev/infiniband/uverbs0": "/dev/full",
    "/dev/infiniband/rdma_cm": "/dev/random",
    "/dev/dri/renderD128": "/dev/null",
    "/dev/dri/renderD129": "/dev/zero",
    "/dev/kfd": "/dev/urandom",
}


def plug(machine, path, target):
    machine.path(path).parent.mkdir(parents=True, exist_ok=True)
    machine.path(path).unlink(missing_ok=True)
    machine.path(path).symlink_to(target)


def with_devices(machine):
    for path, target in NODES.items():
        plug(machine, path, target)

    def node(path):
        return {"path": path, "hostPath": str(machine.path(path))}

    cards = [[node("/dev/dri/renderD128")], [node("/dev/dri/renderD129")]]
    machine.write("/var/run/cdi/amd.json", json.dumps(devices.amd_spec(cards, node("/dev/kfd"))))
    return machine


@pytest.fixture
def bare(tmp_path):
    """With no NVIDIA card or driver."""
    return with_devices(Machine(tmp_path))


def configure(machine, flags, status=0):
    result = machine.cli("configure", *flags.split())
    assert result.exit_code == status, result.output
    return result.stderr


def states(machine):
    return {each["uuid"]: each["state"] for each in json.loads(machine.cli("status", "--json").stdout)["node"]["gpus"]}


def test_each_task_gets_one_device_of_a_cdi_kind_and_no_other(bare):
    assert "gpu_mi300: amd.com/gpu=0 and amd.com/gpu=1" in configure(bare, "--device gpu_mi300=amd.com/gpu")

    first, second, third = (bare.create("DOCKER_RESOURCE_GPU_MI300=1") for _ in range(3))

    assert bare.resources == ["gpu_mi300=2"]
    assert [first.nodes, second.nodes] == [["/dev/dri/renderD128", "/dev/kfd"], ["/dev/dri/renderD129", "/dev/kfd"]]
    assert {node["fileMode"] for node in first.spec["linux"]["devices"]} == {0o666}
    assert "asks for 1 device but this node has 2 of that kind and 0 free" in third.refusal
    assert "Nothing to change" in configure(bare, "")


def test_a_device_works_beside_a_gpu_and_alone_brings_none(node):
    configure(with_devices(node), "--device rdma=/dev/infiniband --share rdma=8 --share gpu_l4=6GB")

    both = node.create("DOCKER_RESOURCE_RDMA=1", "DOCKER_RESOURCE_GPU_L4=1")
    alone = node.create("DOCKER_RESOURCE_RDMA=1", *CUDA_IMAGE)

    folder = ["/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs0"]
    assert (both.visible, both.nodes[-2:]) == ([node.cards[2].uuid], folder)
    assert (alone.visible, alone.nodes, alone.went_to) == (["void"], folder, "runc")
    assert all(text.startswith(("ok", "skip", "warn: tasks are not held")) for text in doctor(node).values())


def test_doctor_does_not_look_for_another_vendors_kind_among_nvidias_cards(node):
    configure(with_devices(node), "--device gpu_mi300=amd.com/gpu")

    assert doctor(node)["variables"].startswith("ok")


def test_a_link_is_followed_anew_and_an_unplugged_device_returns_by_itself(bare):
    configure(bare, f"--device meter={SERIAL} --share meter=2")
    bare.path(SERIAL).unlink()

    assert states(bare) == {SERIAL: "failed"}
    assert f"{SERIAL} is not there" in bare.create("DOCKER_RESOURCE_METER=1").refusal
    assert "Nothing to change" in configure(bare, "")

    plug(bare, SERIAL, "/dev/zero")
    (given,) = bare.create("DOCKER_RESOURCE_METER=1").spec["linux"]["devices"]
    assert (given["path"], given["minor"]) == (SERIAL, os.minor(os.stat("/dev/zero").st_rdev))


def test_a_cdi_kind_keeps_its_count_while_its_spec_is_away(bare):
    configure(bare, "--device gpu_mi300=amd.com/gpu")
    bare.path("/var/run/cdi/amd.json").unlink()
    with running_dockerd(bare):
        configure(bare, "")
    assert bare.resources == ["gpu_mi300=2"] and set(states(bare).values()) == {"failed"}


@pytest.mark.parametrize("variable", ["FUSE=/dev/kfd", "FUSE=/dev/fuse", "GPU_T4=/dev/fuse", "GPU=amd.com/gpu=0"])
def test_no_variable_names_a_device(node, variable):
    configure(with_devices(node), "--device fuse=/dev/fuse --device gpu_mi300=amd.com/gpu")
    assert "holds" in node.create(f"DOCKER_RESOURCE_{variable}").refusal


def test_a_lost_offer_never_turns_a_device_into_a_gpu(driver):
    driver.plug(driver.cards[:1])
    driver.add_cdi_spec()
    configure(with_devices(driver), "--no-counts --device fuse=/dev/fuse")
    driver.path(paths.OFFER).unlink()
    assert "has 0 of that kind" in driver.create("DOCKER_RESOURCE_FUSE=1").refusal


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--device x=/etc/cdi/nvidia.json", "/etc/cdi/nvidia.json is not a device"),
        ("--device x=/etc", "has no device in it"),
        ("--device x=/dev/absent", "/dev/absent is not there"),
        ("--device x=/dev/../etc/shadow", "is not a device's name"),
        ("--device x=/dev/nvidia0", "belongs to an NVIDIA GPU"),
        ("--device x=/dev", "belongs to an NVIDIA GPU"),
        ("--device x=nvidia.com/gpu", "belongs to an NVIDIA GPU"),
        ("--device x=intel.com/gpu", "no CDI spec has a device of the kind intel.com/gpu"),
        ("--device x=amd.com/gpu=7", "no CDI spec covers amd.com/gpu=7"),
        ("--device x=/dev/fuse --device y=/dev/fuse", "have the same device"),
        ("--device x=amd.com/gpu --device y=/dev/dri/renderD129", "have the same device"),
        ("--device gpu_t4=/dev/fuse", "gpu_t4 is the kind of NVIDIA GPUs here"),
        ("--device gpu=/dev/fuse", "means any NVIDIA GPU"),
        ("--device x=/dev/fuse --share x=6GB", "share it by number"),
        ("--device x=/dev/fuse --hook", "use --no-hook"),
    ],
)
def test_what_cannot_be_offered_is_refused_with_the_reason(node, flags, words):
    before = with_devices(node).files()
    assert words in configure(node, flags, status=1)
    assert node.files() == before


def test_a_device_is_cordoned_by_its_name_and_a_kind_is_taken_back(bare):
    unit = "/dev/kfd,/dev/dri/renderD128"
    configure(bare, f"--device card={unit} --device card=/dev/kfd,/dev/dri/renderD129 --device fuse=/dev/fuse")

    assert bare.cli("cordon", unit).exit_code == 0
    assert bare.create("DOCKER_RESOURCE_CARD=1").nodes == ["/dev/kfd", "/dev/dri/renderD129"]
    assert "It is in service" in bare.cli("uncordon", unit).stdout

    configure(bare, "--device card=")
    assert bare.resources == ["fuse=1"] and "CARD" not in bare.read(paths.CONFIG)


def test_a_node_without_nvidias_software_is_not_told_to_get_it(bare):
    configure(bare, "--device fuse=/dev/fuse")
    assert all(text.startswith("ok") for text in doctor(bare).values())
    assert "swarmhook_driver_up" not in bare.cli("metrics").stdout


def test_only_a_kind_that_begins_with_gpu_has_gpu_hours(bare):
    configure(bare, "--device gpu_mi300=amd.com/gpu --device fuse=/dev/fuse")
    bare.create("DOCKER_RESOURCE_GPU_MI300=1", "DOCKER_RESOURCE_FUSE=1")
    with api.serve(bare.folder / "docker.sock", info=api.info(manager=False)):
        bare.cli("monitor", "--once", "--kernel-log", "/dev/null")
    assert [row["name"] for row in json.loads(bare.cli("usage", "--by", "kind", "--json").stdout)["rows"]] == [
        "gpu_mi300"
    ]


def test_a_folder_has_the_devices_below_it_too(bare):
    plug(bare, "/dev/bus/usb/002/003", "/dev/zero")
    configure(bare, "--device coral=/dev/bus/usb")
    assert bare.create("DOCKER_RESOURCE_CORAL=1").nodes == ["/dev/bus/usb/002/003"]


@pytest.mark.parametrize("permissions", ["", ":rwm"])
def test_a_device_can_have_another_name_inside(bare, permissions):
    configure(bare, f"--device zigbee={SERIAL}:/dev/ttyACM0{permissions} --device zigbee=/dev/fuse:/dev/ttyACM0")
    assert "would both be /dev/ttyACM0" in bare.create("DOCKER_RESOURCE_ZIGBEE=2").refusal
    (given,) = bare.create("DOCKER_RESOURCE_ZIGBEE=1").spec["linux"]["devices"]
    assert (given["path"], given["minor"]) == ("/dev/ttyACM0", os.minor(os.stat("/dev/ptmx").st_rdev))


@pytest.mark.parametrize(
    ("device", "old", "new"),
    [(f"{SERIAL}:/dev/ttyACM0", SERIAL, SERIAL), ("/dev/infiniband", "/dev/infiniband/uverbs0", "/dev/infiniband/1")],
)
def test_a_holder_of_a_device_that_was_plugged_in_again_is_named(bare, device, old, new):
    configure(bare, f"--device stick={device}")
    bare.create("DOCKER_RESOURCE_STICK=1")
    plug(bare, "/dev/infiniband/unrelated", "/dev/null")
    assert "plugged in again" not in bare.cli("status").stdout

    bare.path(old).unlink()
    plug(bare, new, "/dev/zero")

    for command in ("status", "doctor"):
        said = " ".join(bare.cli(command).stdout.split())
        assert "which has been plugged in again" in said and "restart it with 'docker restart " in said


def test_a_table_of_devices_under_the_wrong_name_is_pointed_out(node):
    node.write(paths.CONFIG, node.read(paths.CONFIG) + '\n[devices]\nfuse = ["/dev/fuse"]\n')
    assert "has the table [devices], which nothing reads; call it [swarmhook.devices]" in configure(node, "")


def test_dockers_spellings_of_a_device_are_understood_or_refused(bare):
    configure(bare, "--device rdma=/dev/infiniband/:/dev/ib/")
    assert bare.create("DOCKER_RESOURCE_RDMA=1").nodes == ["/dev/ib/rdma_cm", "/dev/ib/uverbs0"]
    for device in ("/dev/fuse:/dev/x:r", "/dev/fuse:/dev/x,/dev/kfd:/dev/x"):
        assert "is not a device's name" in configure(bare, f"--device other={device}", status=1)
