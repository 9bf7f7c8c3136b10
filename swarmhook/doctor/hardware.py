"""Checks of the driver, and of the GPUs against what Docker advertises."""

import os
import re
from collections.abc import Iterator

from swarmhook.base import files, ids, paths
from swarmhook.base.errors import Problem
from swarmhook.base.paths import DRIVER_VERSION, JETSON_RELEASE
from swarmhook.base.words import counted, listed, quoted
from swarmhook.node import cards, cdi_index
from swarmhook.node.advertised import Advertised
from swarmhook.node.cards import Card
from swarmhook.runtime import cdi, injection

from .facts import CONFIGURE, CONFIGURE_AND_RESTART, DRAIN_AND_CONFIGURE, Facts, Skipped, fail, ok, warn

# Ubuntu's unit already runs, with --no-persistence-mode.
_PERSISTENCE = (
    "turn on persistence mode: in 'sudo systemctl edit nvidia-persistenced', add the lines [Service] and "
    "ExecStartPost=/usr/bin/nvidia-smi -pm 1, and then run 'sudo systemctl restart nvidia-persistenced'"
)
_SWITCHES = "/proc/driver/nvidia-nvswitch/devices"
START_FABRIC_MANAGER = (
    "install nvidia-fabricmanager at the driver's own version, "
    "and run 'sudo systemctl enable --now nvidia-fabricmanager'"
)
_WHEN_DRAINED = "it works as it is; to spell it out, drain this node and run 'sudo swarmhook configure --restart'"
_AT_NEXT_START = f"{CONFIGURE}; Docker takes that up whenever it next starts"


def driver(facts: Facts) -> Iterator[Problem]:
    if not facts.node.has_gpus:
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
    # No figure, so that the finding is the same at each look and on each node.
    if any(gpu.persistence is False for gpu in inventory.gpus):
        yield warn("persistence mode is off, so each program that asks the driver starts every idle card", _PERSISTENCE)
    elif answer.state == "slow":
        yield warn("the driver takes seconds to answer", "look for the cause in 'sudo dmesg'")
    if files.names_in(facts.root + _SWITCHES) and not _runs_fabric_manager(facts):
        yield warn("this node has NVSwitches and no fabric manager runs, so CUDA may not start", START_FABRIC_MANAGER)
    yield ok(f"{inventory.driver}, CUDA {inventory.cuda}, {counted(len(inventory.usable), 'GPU')}")


def _runs_fabric_manager(facts: Facts) -> bool:
    """By its process, since a driver container can run it too. The kernel cuts the name short."""
    pids = filter(str.isdigit, files.names_in(facts.root + "/proc"))
    return any(facts.host_file(f"/proc/{pid}/comm").startswith("nv-fabricmanage") for pid in pids)


def uvm(facts: Facts) -> Iterator[Problem]:
    if cdi.UVM in cdi_index.control_nodes(facts.root, facts.config()):
        yield ok(f"{cdi.UVM}, which CUDA needs, is there")
    elif not injection.lacks_uvm(facts.snapshot):
        yield ok(f"this kind of machine does without {cdi.UVM}")
    elif facts.config().runtime["mode"] == "legacy":
        yield ok(f"NVIDIA's hook makes {cdi.UVM} for the first task")
    else:
        yield fail(f"this node has no {cdi.UVM}, so CUDA cannot start", f"{injection.LOAD_UVM}, now and at each boot")


def platform(facts: Facts) -> Iterator[Problem]:
    if "microsoft" in facts.host_file("/proc/sys/kernel/osrelease").lower():
        yield warn(
            "this is WSL2, where one card, /dev/dxg, carries every GPU: tasks are counted but not kept apart",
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
    if facts.node.docker_files.problem and not facts.node.docker_files.resources:
        raise Skipped("needs daemon.json")


def advertised(facts: Facts) -> Iterator[Problem]:
    _require_table(facts)
    kinds = facts.node.table.gpu_kinds
    for kind, entry in kinds.items():
        for value in entry.unknown:
            if not ids.is_full_uuid(ids.gpu_of(value)):  # a card that has gone is the health check's
                yield fail(f"{kind}={value} names no single GPU in this machine", CONFIGURE_AND_RESTART)
        for uuid in ids.gpus_of(entry.partitioned):
            problem = f"{kind} includes {uuid}, which is a card in MIG mode, so only its slices can be used"
            yield Problem(problem, DRAIN_AND_CONFIGURE, "fail" if entry.count is None else "warn")
        if shortfall := cards.shortfall(kind, entry.count, facts.node.table.gpus.values()):
            yield shortfall
        for short, uuid in entry.shortened.items():
            yield warn(f"{kind}={short} is short for {uuid}", _WHEN_DRAINED)
    yield ok("; ".join(f"{kind}: {_amount(entry)}" for kind, entry in kinds.items()) or "no GPU is advertised")


def _amount(entry: Advertised) -> str:
    gpus = counted(len(ids.gpus_of(entry.units)), "GPU")
    return f"{gpus}, {counted(len(entry.units), 'slot')}" if any(map(ids.is_slot, entry.units)) else gpus


def coverage(facts: Facts) -> Iterator[Problem]:
    _require_table(facts)
    choices = facts.config().choices
    table = facts.node.table
    for card in table.gpus.values():
        if finding := _uncovered(card, facts):
            yield finding
    for name in choices.exclude:
        if not table.named(name):
            problem = f"exclude holds {quoted(name)}, which names no GPU in this machine"
            yield warn(problem, f"correct it in {paths.CONFIG}: it takes UUIDs and indices")
    yield ok("each GPU is under one kind, or excluded")


def _uncovered(card: Card, facts: Facts) -> Problem | None:
    index, kinds = card.index, card.kinds
    which = f"GPU {index} ({card.model})"
    if card.state == "ready" and not kinds:
        if _is_too_small(card, facts):
            return None
        fix = f"{CONFIGURE_AND_RESTART}, or keep it out with 'sudo swarmhook configure --exclude {index}'"
        return warn(f"{which} is neither advertised nor excluded", fix)
    is_named = any(facts.node.table.gpu_kinds[kind].count is None for kind in kinds)
    if card.state == "excluded" and is_named:
        return warn(f"{which} is excluded but still advertised, so a task may be sent and refused", _AT_NEXT_START)
    if len(kinds) > 1:
        problem = f"{which} is under {listed(kinds)}, so swarm books it twice and the second task is refused"
        return warn(problem, f"keep one with 'sudo swarmhook configure --kind {index}={kinds[0]}'")
    return None


def _is_too_small(card: Card, facts: Facts) -> bool:
    """Sharing by size leaves out a card that cannot hold one slot."""
    choices = facts.config().choices
    shares = [share for share in (choices.share, *choices.shares.values()) if share and share.mib]
    gpu = facts.node.inventory.by_uuid.get(card.uuid)
    return gpu is not None and any(not share.slots_on(gpu) for share in shares)
