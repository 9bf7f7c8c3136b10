"""This machine's network interfaces."""

import fcntl
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def interface_with(address: str) -> str:
    """The name of the interface that has this address, or nothing."""
    with suppress(ValueError, OSError):
        wanted = ipaddress.ip_address(address)
        addresses = _ipv4_addresses() if wanted.version == 4 else _ipv6_addresses()
        return next((name for name, packed in addresses if packed == wanted.packed), "")
    return ""


def _ipv4_addresses() -> Iterator[tuple[str, bytes]]:
    """The monitor's unit allows no netlink socket, which the C library would use to list the names."""
    names = [line.partition(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    with socket.socket() as probe:
        for name in names:
            with suppress(OSError):  # it has no address
                yield name, fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))[20:24]


def _ipv6_addresses() -> Iterator[tuple[str, bytes]]:
    for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
        yield name, bytes.fromhex(digits)
