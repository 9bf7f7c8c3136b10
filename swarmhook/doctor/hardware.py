"""Checks of the driver, and of the GPUs against what daemon.json advertises."""

import re
from collections.abc import Iterator
from pathlib import Path

from swarmhook.runtime import ids, paths
from swarmhook.runtime.errors import counted, quoted
from swarmhook.runtime.snapshot import DRIVER_VERSION

from .facts import CONFIGURE_AND_RESTART, Facts, Finding


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def driver(facts: Facts) -> Iterator[Finding]:
    inventory = facts.inventory.examine()
    module = re.search(r" (\d{3}\.[\d.]+) ", _text(facts.root + DRIVER_VERSION))
    if module and inventory.driver and module[1] != inventory.driver:
        yield Finding("fail", f"NVML is {inventory.driver} but the kernel module is {module[1]}", "reboot")
    elif not inventory.usable:
        yield Finding("fail", "the driver reports no usable GPU", "check 'nvidia-smi -L'; MIG mode needs slices")
    else:
        yield Finding("ok", f"{inventory.driver}, CUDA {inventory.cuda}, {counted(len(inventory.usable), 'GPU')}")
    for index, reason in inventory.unreadable.items():
        yield Finding("warn", f"GPU {index} cannot be read ({reason})", "look for Xid errors in 'sudo dmesg'")


def platform(facts: Facts) -> Iterator[Finding]:
    if "microsoft" in _text(f"{facts.root}/proc/sys/kernel/osrelease").lower():
        yield Finding(
            "warn",
            "this is WSL2, where one device, /dev/dxg, carries every GPU: tasks are counted but not kept apart",
            "advertise one GPU, with 'sudo swarmhook configure --exclude GPU' for the others",
        )
    elif Path(f"{facts.root}/etc/nv_tegra_release").exists():
        yield Finding(
            "warn",
            "this is a Jetson: its GPU shares the system's memory, and csv mode may accept only 'all' or 0 as its id",
            "confirm that tasks get it with 'sudo swarmhook doctor --probe IMAGE'",
        )
    else:
        yield Finding("ok", "neither WSL2 nor Jetson")


def advertised(facts: Facts) -> Iterator[Finding]:
    for kind, entry in facts.advertised.items():
        for value in entry.unknown:
            yield Finding("fail", f"{kind}={value} names no single GPU in this machine", CONFIGURE_AND_RESTART)
        for uuid in entry.partitioned:
            yield Finding("fail", f"{kind}={uuid} is a card in MIG mode", CONFIGURE_AND_RESTART)
        if entry.count is not None and entry.count > len(entry.units):
            problem = f"{kind}={entry.count} promises more than the {counted(len(entry.units), 'GPU')} it can mean"
            yield Finding("fail", problem, CONFIGURE_AND_RESTART)
        for short, uuid in entry.shortened.items():
            yield Finding("warn", f"{kind}={short} is short for {uuid}", CONFIGURE_AND_RESTART)
    summary = ", ".join(f"{kind} x{len(entry.units)}" for kind, entry in facts.advertised.items())
    yield Finding("ok", summary or "no GPU kind is in daemon.json")


def coverage(facts: Facts) -> Iterator[Finding]:
    inventory = facts.inventory()
    excluded = inventory.with_slices(facts.config().choices.exclude)
    for gpu in inventory.usable:
        kinds = [kind for kind, entry in facts.advertised.items() if gpu.uuid in ids.gpus_of(entry.units)]
        which = f"GPU {gpu.index} ({gpu.name})"
        if not kinds and gpu not in excluded:
            fix = f"{CONFIGURE_AND_RESTART}; add --exclude {gpu.index} to keep it out"
            yield Finding("warn", f"{which} is neither advertised nor excluded", fix)
        elif kinds and gpu in excluded:
            yield Finding("warn", f"{which} is excluded but still advertised", CONFIGURE_AND_RESTART)
        elif len(kinds) > 1:
            problem = f"{which} is under {' and '.join(kinds)}, so swarm books it twice and the second task is refused"
            yield Finding("warn", problem, f"keep one with 'sudo swarmhook configure --kind {gpu.index}={kinds[0]}'")
    for name in (name for name in facts.config().choices.exclude if not inventory.named(name)):
        problem = f"exclude holds {quoted(name)}, which names no GPU in this machine"
        yield Finding("warn", problem, f"correct it in {paths.CONFIG}: it takes UUIDs and indices")
    yield Finding("ok", "each GPU is under one kind, or excluded")
