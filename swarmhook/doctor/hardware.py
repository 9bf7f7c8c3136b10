"""Checks of the driver, and of the GPUs against what Docker advertises."""

import os
import re
from collections.abc import Iterator

from swarmhook.node import cdi_index
from swarmhook.node.advertised import Advertised
from swarmhook.node.snapshot import JETSON_RELEASE
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import cdi, ids, injection, paths
from swarmhook.runtime.errors import counted, listed, quoted
from swarmhook.runtime.shapes import Device
from swarmhook.runtime.snapshot import DRIVER_VERSION

from .facts import Facts
from .findings import CONFIGURE, CONFIGURE_AND_RESTART, Finding, Skipped, fail, ok, warn

_PERSISTENCE = (
    "turn on persistence mode with 'sudo systemctl enable --now nvidia-persistenced' or 'sudo nvidia-smi -pm 1'"
)
_AT_NEXT_START = f"{CONFIGURE}; Docker takes that up whenever it next starts"


def driver(facts: Facts) -> Iterator[Finding]:
    if not facts.has_gpus:
        yield ok("this node has no NVIDIA GPU, so it needs no driver")
        return
    answer = facts.node.driver
    if answer.problem and answer.state == "silent":
        yield fail(answer.problem.message, f"{answer.problem.fix}; if it is only slow, {_PERSISTENCE}")
        return

    inventory = facts.inventory.examine()
    module = re.search(r" (\d{3}\.[\d.]+) ", facts.host_file(DRIVER_VERSION))
    if module and inventory.driver and module[1] != inventory.driver:
        yield fail(f"the driver's library is {inventory.driver}, but the loaded kernel module is {module[1]}", "reboot")
    elif not inventory.usable and not inventory.unreadable:
        yield fail("the driver reports no usable GPU", "check 'nvidia-smi -L'; a card in MIG mode needs slices")
    if answer.state == "slow":
        yield _slow(inventory)
    yield ok(f"{inventory.driver}, CUDA {inventory.cuda}, {counted(len(inventory.usable), 'GPU')}")


def _slow(inventory: Inventory) -> Finding:
    # No figure, so that the finding is the same at each look and on each node.
    slow = "the driver takes seconds to answer"
    cards = [gpu for gpu in inventory.gpus if not gpu.parent]
    if all(gpu.persistence for gpu in cards):
        return warn(f"{slow}, though persistence mode is on", "look for the cause in 'sudo dmesg'")
    return warn(f"{slow}: without persistence mode it wakes the cards for each program", _PERSISTENCE)


def uvm(facts: Facts) -> Iterator[Finding]:
    if cdi.UVM in cdi_index.control_nodes(facts.root, facts.config()):
        yield ok(f"{cdi.UVM}, which CUDA needs, is there")
    elif not injection.lacks_uvm(facts.snapshot):
        yield ok(f"this kind of machine does without {cdi.UVM}")
    elif facts.config().runtime["mode"] == "legacy":
        yield ok(f"NVIDIA's hook makes {cdi.UVM} for the first task")
    else:
        yield fail(f"this node has no {cdi.UVM}, so CUDA cannot start", f"{injection.LOAD_UVM}, now and at each boot")


def platform(facts: Facts) -> Iterator[Finding]:
    if "microsoft" in facts.host_file("/proc/sys/kernel/osrelease").lower():
        yield warn(
            "this is WSL2, where one device, /dev/dxg, carries every GPU: tasks are counted but not kept apart",
            "advertise one GPU, with 'sudo swarmhook configure --exclude GPU' for the others",
        )
    elif os.path.exists(facts.root + JETSON_RELEASE):
        yield warn(
            "this is a Jetson, whose GPU shares the system's memory",
            "confirm that tasks get it with 'sudo swarmhook doctor --probe IMAGE'",
        )
    else:
        yield ok("neither WSL2 nor Jetson")


def _require_table(facts: Facts) -> None:
    """Without the driver or Docker's files, the table is only a guess."""
    facts.inventory()
    if facts.node.docker_files_problem and not facts.node.resources:
        raise Skipped("needs daemon.json")


def advertised(facts: Facts) -> Iterator[Finding]:
    _require_table(facts)
    kinds = facts.node.table.advertised
    for kind, entry in kinds.items():
        for value in entry.unknown:
            if not ids.is_full_uuid(ids.gpu_of(value)):  # a card that has gone is the health check's
                yield fail(f"{kind}={value} names no single GPU in this machine", CONFIGURE_AND_RESTART)
        for uuid in dict.fromkeys(entry.partitioned):
            yield fail(f"{kind}={uuid} is a card in MIG mode, so only its slices can be used", CONFIGURE_AND_RESTART)
        if entry.count is not None and entry.count > len(entry.units):
            yield fail(
                f"Docker is set to advertise {kind}={entry.count}, but that kind has only {_amount(entry)} here",
                f"if a card is missing, look for Xid errors in 'sudo dmesg'. Otherwise {_AT_NEXT_START}",
            )
        for short, uuid in entry.shortened.items():
            yield warn(f"{kind}={short} is short for {uuid}", _AT_NEXT_START)
    yield ok("; ".join(f"{kind}: {_amount(entry)}" for kind, entry in kinds.items()) or "no GPU is advertised")


def _amount(entry: Advertised) -> str:
    gpus = counted(len(ids.gpus_of(entry.units)), "GPU")
    return f"{gpus}, {counted(len(entry.units), 'slot')}" if any(map(ids.is_slot, entry.units)) else gpus


def coverage(facts: Facts) -> Iterator[Finding]:
    _require_table(facts)
    choices = facts.config().choices
    table = facts.node.table
    for device in table.devices.values():
        if finding := _uncovered(device, facts):
            yield finding
    for name in choices.exclude:
        if not table.named(name):
            problem = f"exclude holds {quoted(name)}, which names no GPU in this machine"
            yield warn(problem, f"correct it in {paths.CONFIG}: it takes UUIDs and indices")
    yield ok("each GPU is under one kind, or excluded")


def _uncovered(device: Device, facts: Facts) -> Finding | None:
    index, kinds = device["index"], device["kinds"]
    which = f"GPU {index} ({device['model']})"
    if device["state"] == "ready" and not kinds:
        if _is_too_small(device, facts):
            return None
        fix = f"{CONFIGURE_AND_RESTART}, or keep it out with 'sudo swarmhook configure --exclude {index}'"
        return warn(f"{which} is neither advertised nor excluded", fix)
    if device["state"] == "excluded" and kinds:
        return warn(f"{which} is excluded but still advertised, so swarm counts it and no task gets it", _AT_NEXT_START)
    if len(kinds) > 1:
        problem = f"{which} is under {listed(kinds)}, so swarm books it twice and the second task is refused"
        return warn(problem, f"keep one with 'sudo swarmhook configure --kind {index}={kinds[0]}'")
    return None


def _is_too_small(device: Device, facts: Facts) -> bool:
    """Sharing by size leaves out a card that cannot hold one slot."""
    choices = facts.config().choices
    shares = [share for share in (choices.share, *choices.shares.values()) if share and share.mib]
    return any(not share.slots_on(device["memory_mib"]) for share in shares)
