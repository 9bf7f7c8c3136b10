"""Which devices a cgroup may open. On cgroup v2 that is a BPF program, so this writes one."""

import ctypes
import os
import struct

ANY = None
# null, zero, full, random, urandom, tty, ptmx and the terminals: character devices, by major and minor number.
HARMLESS = ((1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2), (136, ANY))

_SYSCALLS = {"x86_64": 321, "aarch64": 280}
_LOAD, _ATTACH, _DETACH, _OPEN_BY_ID, _QUERY = 5, 8, 9, 13, 16
_DEVICE_PROGRAM, _DEVICE_HOOK, _BESIDE_OTHERS = 15, 6, 2
_READ_WORD, _SET, _AND, _SHIFT_RIGHT, _SKIP_IF_EQUAL, _SKIP_UNLESS_EQUAL, _EXIT = (
    0x61,
    0xB7,
    0x57,
    0x77,
    0x15,
    0x55,
    0x95,
)
_VERDICT, _REQUEST, _ACCESS, _TYPE, _MAJOR, _MINOR = range(6)  # registers
_MKNOD, _CHARACTER_DEVICE = 1, 2
_MOST_PROGRAMS = 64


def _instruction(operation, register=0, source=0, offset=0, value=0):
    return struct.pack("<BBhi", operation, source << 4 | register, offset, value)


def _program(allowed):
    allow = [_instruction(_SET, _VERDICT, value=1), _instruction(_EXIT)]
    deny = [_instruction(_SET, _VERDICT, value=0), _instruction(_EXIT)]
    program = [
        # The request is three words: the access above the type, the major number and the minor.
        _instruction(_READ_WORD, _ACCESS, _REQUEST),
        _instruction(_SHIFT_RIGHT, _ACCESS, value=16),
        _instruction(_READ_WORD, _TYPE, _REQUEST),
        _instruction(_AND, _TYPE, value=0xFFFF),
        _instruction(_READ_WORD, _MAJOR, _REQUEST, offset=4),
        _instruction(_READ_WORD, _MINOR, _REQUEST, offset=8),
        _instruction(_SKIP_UNLESS_EQUAL, _ACCESS, offset=len(allow), value=_MKNOD),
        *allow,
        _instruction(_SKIP_IF_EQUAL, _TYPE, offset=len(deny), value=_CHARACTER_DEVICE),
        *deny,
    ]
    for major, minor in allowed:
        rest = allow
        if minor is not ANY:
            rest = [_instruction(_SKIP_UNLESS_EQUAL, _MINOR, offset=len(allow), value=minor), *allow]
        program += [_instruction(_SKIP_UNLESS_EQUAL, _MAJOR, offset=len(rest), value=major), *rest]
    return program + deny


def _bpf(command, layout, *fields):
    record = ctypes.create_string_buffer(struct.pack(layout, *fields), 128)
    result = ctypes.CDLL(None, use_errno=True).syscall(_SYSCALLS[os.uname().machine], command, record, len(record))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"bpf command {command}: {os.strerror(ctypes.get_errno())}")
    return result


def _attached_programs(cgroup):
    ids = (ctypes.c_uint32 * _MOST_PROGRAMS)()
    _bpf(_QUERY, "IIIIQI", cgroup, _DEVICE_HOOK, 0, 0, ctypes.addressof(ids), len(ids))
    return [_bpf(_OPEN_BY_ID, "I", number) for number in ids if number]


def allow_only(folder, allowed):
    """Replace the filters of this cgroup. Any node can be made, but only these character devices can be opened."""
    instructions = _program(allowed)
    code, licence = ctypes.create_string_buffer(b"".join(instructions)), ctypes.create_string_buffer(b"")
    cgroup = os.open(folder, os.O_RDONLY)
    earlier = _attached_programs(cgroup)
    program = _bpf(_LOAD, "IIQQ", _DEVICE_PROGRAM, len(instructions), *map(ctypes.addressof, (code, licence)))
    _bpf(_ATTACH, "IIII", cgroup, program, _DEVICE_HOOK, _BESIDE_OTHERS)
    for old in earlier:
        _bpf(_DETACH, "III", cgroup, old, _DEVICE_HOOK)
    for descriptor in (cgroup, program, *earlier):
        os.close(descriptor)
