"""NVML, saved nvidia-smi output, and the kinds that follow from them."""

import re
from dataclasses import replace

import pytest

from swarmhook.base.errors import SwarmhookError
from swarmhook.nvidia import smi
from swarmhook.nvidia.gpus import Gpu
from swarmhook.nvidia.kinds import model_kind, model_kinds, size_warnings

from ..support import gpus

A, B = gpus.t4(0).uuid, gpus.l4(1).uuid

KINDS = {
    "gpu_t4": [("Tesla T4", 15109), ("Tesla T4", 15360), ("NVIDIA T4", None), ("NVIDIA  TESLA t4", 16384)],
    "gpu_rtx3080": [("NVIDIA GeForce RTX 3080", 10240), ("GeForce RTX 3080", 10018), ("GeForce RTX 3080", None)],
    "gpu_rtx3080_12gb": [("NVIDIA GeForce RTX 3080", 12288)],
    "gpu_rtx3080_ti": [("NVIDIA GeForce RTX 3080 Ti", 12288)],
    "gpu_rtx4060_ti": [("NVIDIA GeForce RTX 4060 Ti", 8188)],
    "gpu_rtx4060_ti_16gb": [("NVIDIA GeForce RTX 4060 Ti", 16380)],
    "gpu_gtx1650_max_q": [("NVIDIA GeForce GTX 1650 with Max-Q Design", 4096)],
    "gpu_rtx_a6000": [("NVIDIA RTX A6000", 49140)],
    "gpu_rtx6000_ada": [("NVIDIA RTX 6000 Ada Generation", 49140)],
    "gpu_quadro_rtx6000": [("Quadro RTX 6000", 24576)],
    "gpu_l4": [("NVIDIA L4", 23034)],
    "gpu_l40s": [("NVIDIA L40S", 46068)],
    "gpu_a10": [("NVIDIA A10", 23028)],
    "gpu_a10g": [("NVIDIA A10G", 23028)],
    "gpu_a10_4q": [("NVIDIA A10-4Q", 4096), ("GRID A10-4Q", 4096)],
    "gpu_a100_40gb": [("A100-SXM4-40GB", 40537), ("NVIDIA A100-PCIE-40GB", 40960)],
    "gpu_a100_80gb": [("NVIDIA A100-SXM4-80GB", 81920), ("NVIDIA A100 80GB PCIe", 81920)],
    "gpu_h100_80gb": [("NVIDIA H100 80GB HBM3", 81559)],
    "gpu_h100_pcie": [("NVIDIA H100 PCIe", 81559)],
    "gpu_gh200_480gb": [("NVIDIA GH200 480GB", 97871)],
    "gpu_orin": [("Orin (nvgpu)", None)],
    "gpu_graphics_device_6gb": [("Graphics Device", 5912)],
    "gpu_a100_40gb_mig_1g_5gb": [("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864)],
    "gpu_h200_mig_1c_3g_71gb": [("NVIDIA H200 MIG 1c.3g.71gb", 71424)],
    "gpu_h100_80gb_mig_1g_10gb_me": [("NVIDIA H100 80GB HBM3 MIG 1g.10gb+me", 9984)],
    "gpu_rtx_pro_6000_mig_1g_24gb_me": [("NVIDIA RTX PRO 6000 MIG 1g.24gb+me", 24192)],
    "gpu_rtx_pro_6000_mig_1g_24gb_no_me": [("NVIDIA RTX PRO 6000 MIG 1g.24gb-me", 24192)],
    "gpu_rtx_pro_6000_mig_1g_24gb_me_all": [("NVIDIA RTX PRO 6000 MIG 1g.24gb+me.all", 24192)],
    "gpu_rtx4090": [("NVIDIA GeForce RTX 4090", 24564), ("NVIDIA GeForce RTX 4090", 23028)],
    "gpu_rtx4090_48gb": [("NVIDIA GeForce RTX 4090", 49140), ("NVIDIA GeForce RTX 4090", 46068)],
    "gpu_rtx2080_ti_22gb": [("NVIDIA GeForce RTX 2080 Ti", 22528)],
    "gpu_rtx7090_d": [("NVIDIA GeForce RTX 7090 D", 65536)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind):
    assert {model_kind(*reported) for reported in KINDS[kind]} == {kind}


def test_an_unforeseen_second_size_gets_its_own_kind():
    cards = [Gpu(str(mib), "NVIDIA X1", "0", mib) for mib in (12288, 11800, 24576)]
    assert list(model_kinds(cards).values()) == ["gpu_x1", "gpu_x1", "gpu_x1_24gb"]
    (warning,) = size_warnings(cards).values()
    assert "also has a smaller NVIDIA X1" in warning.message and "--kind gpu_x1_24gb" in warning.fix


USUAL_4090 = Gpu(A, "NVIDIA GeForce RTX 4090", "0", 24564)
LARGE_4090 = Gpu(B, "NVIDIA GeForce RTX 4090", "1", 49140)


def test_a_known_second_size_has_one_kind_whatever_its_neighbours():
    assert model_kinds([LARGE_4090])[B] == model_kinds([USUAL_4090, LARGE_4090])[B] == "gpu_rtx4090_48gb"
    assert size_warnings([USUAL_4090, LARGE_4090]) == {}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("NVIDIA GeForce RTX 4060 Ti", "gpu_rtx4060_ti assumes the 8 GB card"),
        ("NVIDIA GeForce RTX 4090", "gpu_rtx4090 assumes the 24 GB card"),
        ("Graphics Device", "could be any model"),
    ],
)
def test_a_listing_is_not_enough_where_the_size_decides_the_kind(name, words):
    listing = f"GPU 0: {name} (UUID: {A})\nGPU 1: NVIDIA L4 (UUID: {B})"
    (warning,) = size_warnings(smi.parse(listing, "f").gpus).values()
    assert words in warning.message and "memory.total" in warning.fix


def xml_report(mig="N/A"):
    cards = "".join(
        f"<gpu><product_name>{name}</product_name><uuid>{uuid}</uuid><minor_number>{minor}</minor_number>\n"
        f"<mig_mode><current_mig>{mig}</current_mig></mig_mode><bar1_memory_usage><total>256 MiB</total>"
        f"</bar1_memory_usage><fb_memory_usage><total>{memory}</total></fb_memory_usage></gpu>\n"
        for name, uuid, minor, memory in (("Tesla T4", A, 3, "15360 MiB"), ("NVIDIA L4", B, "N/A", "N/A"))
    )
    versions = "<driver_version>550.54.15</driver_version><cuda_version>12.4</cuda_version>"
    head = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
    return f"{head}<nvidia_smi_log>{versions}{cards}</nvidia_smi_log>\n"


def test_the_xml_report_also_gives_minors_and_the_cuda_version():
    inventory = smi.parse(f"$ nvidia-smi -q -x\n{xml_report()}$ ", "f")
    assert inventory.gpus == [Gpu(A, "Tesla T4", "0", 15360, minor=3), Gpu(B, "NVIDIA L4", "1")]
    assert (inventory.driver, inventory.cuda) == ("550.54.15", "12.4")


def test_the_suggested_query_shows_a_card_in_mig_mode():
    with pytest.raises(SwarmhookError) as refusal:
        smi.parse("", "f")
    fields = re.search(r"--query-gpu=(\S+)", refusal.value.problem.fix)[1].split(",")
    values = {"index": "0", "name": "NVIDIA A30", "uuid": A, "memory.total": "24576", "mig.mode.current": "Enabled"}
    row = ", ".join(values[field] for field in fields)
    for saved in (f"{', '.join(fields)}\n{row}", row):
        with pytest.raises(SwarmhookError, match="in MIG mode"):
            smi.parse(saved, "f")
        assert [gpu.name for gpu in smi.parse(saved.replace("Enabled", "Disabled"), "f").usable] == ["NVIDIA A30"]


@pytest.mark.parametrize(
    ("text", "memory"),
    [
        (f"GPU 0: Tesla T4 (UUID: {A})\nGPU 1: NVIDIA L4 (UUID: {B})\n", None),
        (f"$ nvidia-smi -L\r\n\r\n  gpu 0:  Tesla T4  (uuid: {A.upper()}) \r\nGPU 1: NVIDIA L4 (UUID: {B})", None),
        (f"index, name, uuid, memory.total [MiB]\n0, Tesla T4, {A}, 15360 MiB\n1, NVIDIA L4, {B}, [N/A]\n", 15360),
        (f'UUID;Memory.Total;Name\n{A};15360;"Tesla T4"\n;;\n{B};;NVIDIA L4\n', 15360),
        (f"GPU Name,GPU UUID,Memory Total (MiB)\nTesla T4,{A},15360\nNVIDIA L4,{B},23034\n", 15360),
        (f"0, {A}, Tesla T4, 15360\n1, {B}, NVIDIA L4, 23034\n", 15360),
        (f"Tesla T4\t{A}\nNVIDIA L4\t{B}\n", None),
        (f"Enabled, Tesla T4, {A}, [Unknown Error]\nDisabled, NVIDIA L4, {B}, [N/A]\n", None),
        (f"(base) ada@gpu1:~$ {smi.QUERY}\n0, Tesla T4, {A}\n1, NVIDIA L4, {B}\n(base) ada@gpu1:~$", None),
        (f"[root@gpu1 ~]# nvidia-smi -L\nGPU 0: Tesla T4 (UUID: {A})\nGPU 1: NVIDIA L4 (UUID: {B})\n", None),
        (f"```\n0, \x1b[32mTesla T4\x1b[0m, {A}\n1, NVIDIA L4, {B}\n```\n", None),
        pytest.param(
            f"{'clocks.applications.graphics [MHz], ' * 300}name, uuid\n"
            f"{'585 MHz, ' * 300}Tesla T4, {A}\n{'[N/A], ' * 300}NVIDIA L4, {B}\n",
            None,
            id="every field",
        ),
    ],
)
def test_inventories(text, memory):
    first, second = smi.parse(text, "f").gpus
    assert first == Gpu(A, "Tesla T4", "0", memory)
    assert (second.uuid, second.name, second.index) == (B, "NVIDIA L4", "1")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "f lists no GPU"),
        ("No devices were found", "f line 1"),
        (f"GPU 0: T4 (UUID: {A})\nUnable to determine the device handle", "f line 2"),
        (f"GPU 0: T4 (UUID: {A[:12]})", "not a full GPU UUID"),
        (f"T4, {A}\nT4, {A}", "twice"),
        (f"name, uuid, memory.total\nT4, {A}, lots", "'lots'"),
        (f"name, uuid, mig.mode.current\nA100, {A}, Enabled", "nvidia-smi -L"),
        (f"GPU 0: A100 (UUID: {A})\n  MIG Device 0: (UUID: MIG-{A}/1/0)", "line 2: the profile of MIG device 0 is"),
        ("+---+\n| NVIDIA-SMI 550.54.15   Driver Version: 550.54.15 |", "report for people"),
        pytest.param("x" * (smi.LONGEST_LINE + 1), "line 1 is longer than the limit", id="long line"),
        pytest.param(xml_report(mig="Enabled"), "GPU 0: this card is in MIG mode", id="XML with MIG"),
        pytest.param(xml_report()[:-30], "not complete XML", id="XML cut short"),
    ],
)
def test_bad_inventories(text, words):
    with pytest.raises(SwarmhookError, match=re.escape(words)):
        smi.parse(text, "f")


def test_awkward_gpus_do_not_stop_the_others(driver):
    no_memory, refused = gpus.card("NVIDIA Thor", 0, 0), replace(gpus.t4(1), refused=True)
    driver.plug([no_memory, refused, gpus.l4(2)])
    assert re.search(r"GPU 1 .*Insufficient Permissions.* left out", driver.configure().stderr)
    assert driver.offered == [f"gpu_thor={no_memory.uuid}", f"gpu_l4={gpus.l4(2).uuid}"]


def test_slices_are_found_across_gaps_and_without_a_name(driver):
    card, named, unnamed = gpus.partitioned_a100s(1, places=(2, 6))
    driver.plug([card, named, replace(unnamed, name="?")])
    driver.configure()
    assert driver.offered == [f"gpu_a100_40gb_mig_1g_5gb={piece.uuid}" for piece in (named, unnamed)]


@pytest.mark.parametrize(("fault", "words"), [(9, "modprobe"), (18, "reboot"), (0, "no usable GPU")])
def test_a_driver_that_is_not_ready_changes_nothing(node, fault, words):
    before = node.files()
    node.plug([], fault=fault)
    result = node.configure(status=1)
    assert words in result.stderr and result.stderr.count("\n") == 1
    assert node.files() == before


def test_a_card_with_no_driver_at_all(machine):
    machine.write("/sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
    machine.write("/sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")
    result = machine.cli("configure")
    assert result.exit_code == 1 and "install the NVIDIA driver" in result.stderr and "--gpus-from" in result.stderr
    assert machine.files() == {}
