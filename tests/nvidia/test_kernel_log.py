import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmhook.base.errors import SwarmhookError
from swarmhook.nvidia import kernel_log
from swarmhook.nvidia.kernel_log import DriverLoaded, KernelLog, Parser, Position

UUID = "GPU-11111111-2222-3333-4444-555555555555"
LOST = "NVRM: Xid (PCI:0000:02:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."


def parse(*lines):
    parser = Parser()
    return [message for line in lines if (message := parser.feed(line))]


def found(*lines):
    return [(xid.address, xid.number) for xid in parse(*lines)]


@pytest.mark.parametrize(
    ("line", "address", "number"),
    [
        ("NVRM: Xid (0000:04:00): 14, Channel 00000002", "0000:04:00", 14),
        (LOST, "0000:02:00", 79),
        ("NVRM: GPU 0000:1A:00.0: GPU has fallen off the bus.", "0000:1a:00", 79),
        ("NVRM: Xid (PCI:0000:c1:00): 119, pid=41, name=nvidia-smi, Timeout after 6s", "0000:c1:00", 119),
        ("NVRM: Xid (PCI:0009:01:00 GPU-I:03): 94, pid=7, Contained: SM (0x1). RST: No", "0009:01:00", 94),
        ("NVRM: Xid (PCI:0000:01:00 GPU-I:03 GPU-CI:00): 31, pid=7, name=a, MMU Fault", "0000:01:00", 31),
        (
            "NVRM: The NVIDIA GPU 0000:07:00.0\\x0aNVRM: (PCI ID: 10de:1eb8) has\\x0aNVRM: fallen off the bus",
            "0000:07:00",
            79,
        ),
    ],
)
@pytest.mark.parametrize(
    "stamp",
    [
        "",
        "4,812,99123456,-;",
        "3,9,1,c,caller=T12;",
        "[  812.000001] ",
        "<4>[  812.000001] ",
        "[Tue Mar  3 10:00:01 2026] ",
        "Mar  3 10:00:01 gpu-1.example kernel: [  812.000001] ",
        "2026-03-03T10:00:01.000001+00:00 gpu1 kernel: ",
    ],
)
def test_each_form_is_read_behind_each_stamp(stamp, line, address, number):
    assert found(stamp + line) == [(address, number)]


def test_a_fall_can_be_told_over_several_lines():
    lines = ["NVRM: The NVIDIA GPU 0000:07:00.0", "   NVRM: (PCI ID: 10de:1eb8) has", "   NVRM: fallen off the bus and"]
    assert found(*lines) == [("0000:07:00", 79)]
    assert found(lines[0], *["usb 1-1: new device"] * 4, lines[2]) == []
    assert found(lines[0], "NVRM: (PCI ID: 10de:1eb8) is not supported by this driver") == []


def test_the_log_can_say_which_card_is_at_an_address():
    (xid,) = parse(f"NVRM: GPU at PCI:0000:02:00: {UUID}", LOST)
    assert xid.uuid == UUID


@pytest.mark.parametrize("caller", ["", "pid='<unknown>', name=<unknown>, "])
def test_the_new_recovery_action_is_read(caller):
    text = "GPU recovery action changed from 0x4 (Drain and Reset) to 0x1 (GPU Reset Required)"
    assert parse(f"NVRM: Xid (PCI:0008:01:00): 154, {caller}{text}")[0].recovery_action == 1


@pytest.mark.parametrize(("word", "fatal"), [("Fatal", True), ("Nonfatal", False)])
def test_a_link_error_says_whether_it_is_fatal(word, fatal):
    assert parse(f"NVRM: Xid (PCI:0018:01:00): 149, NETIR_LINK_EVT {word} XC0 i0 Link 02")[0].link_fatal is fatal


def test_loading_the_module_is_noticed():
    assert parse("4,1,1,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15") == [DriverLoaded()]


@pytest.mark.parametrize(
    "line",
    [
        f"12,5,1,-;{LOST}",  # written to /dev/kmsg by a program
        f"Mar  3 10:00:01 gpu1 someone: kernel: {LOST}",
        f"6,5,1,-;audit: comm={LOST}",
        " SUBSYSTEM=pci",
    ],
)
def test_only_the_drivers_own_lines_count(line):
    assert parse(line) == []


@given(st.sampled_from(["x, Fatal y", "Fatal", "): 79, ", ", Fatal, ", "\x1b[2J"]) | st.text(max_size=15))
def test_the_name_of_a_process_is_only_text(name):
    name = name.replace("\n", "\\x0a")
    (xid,) = parse(f"4,1,1,-;NVRM: Xid (PCI:0000:01:00): 149, pid=9, name={name}, NETIR_LINK_EVT Nonfatal XC0")
    assert (xid.address, xid.number, xid.link_fatal, xid.recovery_action) == ("0000:01:00", 149, False, None)
    assert "\x1b" not in xid.text


@pytest.mark.parametrize("pci", ["00000000:9B:00.0", "0000:9b:00.0", "0000:9b:00"])
def test_addresses_have_one_spelling(pci):
    assert kernel_log.address_of(pci) == "0000:9b:00"


def test_a_file_is_read_once_even_across_a_reboot(tmp_path):
    path = tmp_path / "kern.log"
    path.write_bytes(b"\xef\xbb\xbf" + LOST.encode() + b"\r\n\xff\xfe\n" + b"x" * 8192 + LOST.encode() + b"\n")
    messages, position = KernelLog(str(path)).read(Position(), "boot-1")
    assert len(messages) == 1
    assert KernelLog(str(path)).read(position, "boot-2")[0] == []


def test_half_a_line_waits_for_the_rest(tmp_path):
    path = tmp_path / "kern.log"
    log = KernelLog(str(path))
    path.write_text("NVRM: Xid (PCI:0000:02:00): 79")
    messages, position = log.read(Position(), "boot")
    assert messages == []
    with path.open("a") as file:
        file.write("1, something else\n")
    assert [xid.number for xid in log.read(position, "boot")[0]] == [791]


def test_a_rotated_file_is_read_from_its_start(tmp_path):
    path = tmp_path / "kern.log"
    log = KernelLog(str(path))
    path.write_text("quiet\n")
    _, position = log.read(Position(), "boot")
    path.rename(tmp_path / "kern.log.1")
    path.write_text(LOST + "\n")
    assert len(log.read(position, "boot")[0]) == 1


@pytest.fixture
def device(tmp_path):
    """Like /dev/kmsg, a pipe is no regular file and has nothing to give until something is logged."""
    path = tmp_path / "kmsg"
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    log = KernelLog(str(path))
    yield log, lambda *numbers: os.write(writer, "".join(f"4,{n},1,-;{LOST}\n DEVICE=x\n" for n in numbers).encode())
    log.close()
    os.close(writer)


def test_a_device_is_read_from_the_stored_sequence_of_this_boot(device):
    log, write = device
    write(6, 7, 8)
    messages, position = log.read(Position("boot-1", 7), "boot-1")
    assert (len(messages), position) == (1, Position("boot-1", 8))
    assert log.read(position, "boot-1") == ([], position)
    write(0, 1)
    assert len(log.read(position, "boot-2")[0]) == 2


def test_reading_goes_on_after_overwritten_records(device, monkeypatch):
    log, write = device
    write(5)
    real_read = os.read

    def overrun_once(descriptor, size):
        monkeypatch.setattr(os, "read", real_read)
        raise BrokenPipeError

    monkeypatch.setattr(os, "read", overrun_once)
    assert len(log.read(Position(), "boot")[0]) == 1


def test_a_log_that_cannot_be_read_says_what_to_do(tmp_path):
    with pytest.raises(SwarmhookError, match=r"absent \(No such file or directory\).*--kernel-log"):
        KernelLog(str(tmp_path / "absent")).read(Position(), "boot")


def test_reading_the_device_keeps_the_place_in_a_file(device):
    log, write = device
    write(3)
    assert log.read(Position(inode=5, offset=90), "boot")[1] == Position("boot", 3, 5, 90)
