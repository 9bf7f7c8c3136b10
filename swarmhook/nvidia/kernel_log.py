"""The NVIDIA driver's fault reports in the kernel's log, read from /dev/kmsg or from a plain file of such lines."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace

from swarmhook.base import limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import brief

DEVICE = "/dev/kmsg"
FELL_OFF_THE_BUS = 79
RECOVERY_ACTION_CHANGED = 154
NOT_NUMBERED = 0
# One call reads no more than this, so that a flood cannot hold up its caller. Of a file it reads the newest part, since
# old lines without the later ones would fail a card that has long recovered.
MOST_BYTES = 32 * limits.MIB
_MOST_READS = 500_000
_LONGEST_RECORD = 8192
_TEXT_LIMIT = 200

_KMSG_HEADER = re.compile(r"(\d{1,10}),(\d{1,20}),\d{1,20},[^;]*;")
# What dmesg, syslog and journalctl put in front of the kernel's words.
# The date may be in any language. It has no colon, so no program's own text can pass for the start of a line.
_SYSLOG_TIME = r"[^:\[]{0,40}\d\d:\d\d:\d\d[\d:+.,Z-]{0,20}"
_STAMP = re.compile(rf"(?:<\d>)?(?:{_SYSLOG_TIME} [\w.-]+ kernel: )?(?:\[[\w:+,. -]{{1,40}}\] ?)?")
_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
# Each pattern is matched from the start of the text, because what follows can hold a process's name.
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}(?: GPU-I:\w+(?: GPU-CI:\w+)?)?\): (\d{{1,4}}),? ?(.*)")
_FALLEN = re.compile(rf"NVRM: GPU (?:at )?(?:PCI:)?{_ADDRESS}:? (?:GPU )?has fallen off the bus")
_FALLEN_OPENING = re.compile(rf"NVRM: The NVIDIA GPU {_ADDRESS}")
_FALLEN_LINES = 4
_NOT_STARTED = re.compile(rf"NVRM: GPU {_ADDRESS}: (RmInitAdapter failed.*)")
_UVM_FAILED = re.compile(r"NVRM: (?:\w+: )?(uvm encountered global fatal error.*)")
_IDENTITY = re.compile(rf"NVRM: GPU at (?:PCI:)?{_ADDRESS}: (GPU-[0-9a-f-]{{36}})")
# A name has at most 15 bytes, which the log may spell as \xNN. The longest match wins, so a name cannot end itself.
_CALLER = re.compile(r"pid=[^,]*, (?:name=(?:\\x[0-9a-f]{2}|.){0,15}, )?")
_NEW_ACTION = re.compile(
    r"GPU recovery action changed from 0x([0-9a-f]{1,8}) \([^)]*\) to 0x([0-9a-f]{1,8}) \([^)]*\)\s*"
)


@dataclass(frozen=True)
class Xid:
    """One fault report. A card that fell off the bus is reported as Xid 79, even by drivers that give no number."""

    address: str  # as `address_of` gives it
    number: int
    text: str  # can hold a process's name: show it, never interpret it
    uuid: str = ""  # where the log has said which card is at this address
    link_fatal: bool = False  # an NVLink error that the driver calls fatal
    recovery_action: int | None = None  # the driver's new verdict, in Xid 154
    previous_action: int | None = None


@dataclass(frozen=True)
class DriverLoaded:
    """The kernel module was loaded, which starts every card afresh."""


@dataclass(frozen=True)
class DriverFailed:
    """CUDA no longer starts on any card. The line names none, and from driver 565 each card then asks for a reboot."""

    text: str


Message = Xid | DriverLoaded | DriverFailed


@dataclass(frozen=True)
class Position:
    """How far the device and a file have been read. Reading one leaves the place in the other as it was."""

    boot_id: str = ""
    sequence: int = -1  # of the device's last record; the numbers start again with each boot
    inode: int = 0  # of a plain file,
    offset: int = 0  # and the bytes read from it


def address_of(pci: str) -> str:
    """The kernel's spelling of a PCI address: lower case, a four-digit domain and no function."""
    domain, _, rest = pci.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest.partition('.')[0]}"


class KernelLog:
    """Keeps the device open between calls, so that each record is read once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._device: int | None = None
        self._parser = Parser()
        self.not_understood = ""  # the latest line that tells of an Xid and was passed over

    def read(self, after: Position, boot: str) -> tuple[list[Message], Position]:
        """The messages that follow a position, and the position after them."""
        try:
            if self._device is None and stat.S_ISREG(os.stat(self._path).st_mode):
                lines, position = self._read_file(after)
            else:
                lines, position = self._read_device(after, boot)
        except OSError as error:
            self.close()
            fix = "run the monitor as root, or name a file of kernel messages with --kernel-log"
            raise SwarmhookError(f"cannot read the kernel's log {self._path} ({error.strerror})", fix) from error
        messages = []
        for line in lines:
            if message := self._parser.feed(line):
                messages.append(message)
            elif "NVRM: Xid (" in line and not _KMSG_HEADER.match(line):
                self.not_understood = line
        return messages, position

    def close(self) -> None:
        if self._device is not None:
            os.close(self._device)
            self._device = None

    def _read_device(self, after: Position, boot: str) -> tuple[list[str], Position]:
        if self._device is None:
            self._device = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        sequence = after.sequence if after.boot_id == boot else -1
        lines = []
        for line in _device_lines(self._device):
            header = _KMSG_HEADER.match(line)
            if header and int(header[2]) > sequence:
                sequence = int(header[2])
                lines.append(line)
            elif not header and "NVRM: Xid (" in line:
                self.not_understood = line
        return lines, replace(after, boot_id=boot, sequence=sequence)

    def _read_file(self, after: Position) -> tuple[list[str], Position]:
        """A file outlives a reboot, so its old lines stay read. A new or shortened file is read from its start."""
        lines = []
        with open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            same_file = status.st_ino == after.inode and status.st_size >= after.offset
            start = after.offset if same_file else 0
            offset = file.seek(max(start, status.st_size - MOST_BYTES))
            is_whole = offset == start
            while file.tell() < status.st_size and (piece := file.readline(_LONGEST_RECORD)):
                is_ended = piece.endswith(b"\n")
                if is_whole and is_ended and b"NVRM" in piece:
                    lines.append(piece.decode(errors="replace").removeprefix("\ufeff").rstrip("\r\n"))
                is_whole = is_ended
                if is_ended:  # otherwise its writer has not finished it
                    offset = file.tell()
        return lines, replace(after, inode=status.st_ino, offset=offset)


def _device_lines(descriptor: int) -> Iterator[str]:
    left = MOST_BYTES
    for _ in range(_MOST_READS):
        try:
            record = os.read(descriptor, _LONGEST_RECORD)
        except BlockingIOError:
            return
        except BrokenPipeError:
            continue  # records were overwritten before we read them; the next read gives the oldest that is left
        left -= len(record)
        if not record or left < 0:
            return
        if b"NVRM" in record:
            yield from record.decode(errors="replace").split("\n")


class Parser:
    """Turns lines into messages. It remembers the little that spans several lines."""

    def __init__(self) -> None:
        self._uuids: dict[str, str] = {}
        self._opened_address = ""
        self._lines_left = 0

    def feed(self, line: str) -> Message | None:
        text = _kernel_text(line)
        self._lines_left = max(self._lines_left - 1, 0)

        if text.startswith("NVRM: loading NVIDIA "):
            return DriverLoaded()
        if found := _UVM_FAILED.match(text):
            return DriverFailed(brief(found[1], _TEXT_LIMIT))
        if found := _XID.match(text):
            return self._xid(found[1], int(found[2]), found[3])
        if found := _FALLEN.match(text):
            return self._fallen(found[1])
        if found := _NOT_STARTED.match(text):
            return self._xid(found[1], NOT_NUMBERED, found[2])
        if found := _IDENTITY.match(text):
            self._uuids[address_of(found[1])] = found[2]
            return None
        if found := _FALLEN_OPENING.match(text):
            self._opened_address, self._lines_left = found[1], _FALLEN_LINES
        elif not text.lstrip().startswith("NVRM: "):
            return None
        if self._lines_left and "fallen off the bus" in text:
            self._lines_left = 0
            return self._fallen(self._opened_address)
        return None

    def _fallen(self, pci: str) -> Xid:
        return self._xid(pci, FELL_OFF_THE_BUS, "GPU has fallen off the bus.")

    def _xid(self, pci: str, number: int, text: str) -> Xid:
        address = address_of(pci)
        caller = _CALLER.match(text)
        drivers_words = text[caller.end() :] if caller else text
        action = _NEW_ACTION.fullmatch(drivers_words) if number == RECOVERY_ACTION_CHANGED else None
        return Xid(
            address,
            number,
            brief(text, _TEXT_LIMIT),
            uuid=self._uuids.get(address, ""),
            link_fatal="Fatal" in drivers_words.split()[:3],
            recovery_action=int(action[2], 16) if action else None,
            previous_action=int(action[1], 16) if action else None,
        )


def _kernel_text(line: str) -> str:
    """The words of a record, or nothing if a program wrote it: only facility 0 is the kernel's own."""
    if header := _KMSG_HEADER.match(line):
        facility = int(header[1]) >> 3
        return line[header.end() :] if facility == 0 else ""
    stamp = _STAMP.match(line)
    return line[stamp.end() :] if stamp else line
