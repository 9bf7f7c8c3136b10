"""What an installation repairs, and what about it the operator would not expect."""

from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.node.advertised import Advertised
from swarmhook.node.choices import MIB_PER_GB, Choices, Share
from swarmhook.nvidia.gpus import Gpu
from swarmhook.nvidia.kinds import size_warnings
from swarmhook.runtime import ids
from swarmhook.runtime.errors import counted, listed
from swarmhook.runtime.memory import SHARE_MIB

from . import layout
from .hardware import Hardware
from .layout import WHOLE, Layout, Members
from .options import is_display_card

_NEARLY_A_SLOT = 0.85


@dataclass(frozen=True)
class Transition:
    hardware: Hardware
    old: Choices
    choices: Choices
    members: Members
    layout: Layout
    newly_excluded: list[Gpu]

    def was_shared(self, kind: str) -> Share:
        return layout.share_of(kind, self.old, self.hardware.advertised)


def about(change: Transition) -> Iterator[str]:
    for kind, entry in change.hardware.advertised.items():
        yield from _repairs(kind, entry, change)
    for topic in (_new_gpus, _mixed_kinds, _sharing, _sizes, _counts, _hook_limits, _unusable_gpus, _unknown_memory):
        yield from topic(change)


def name_of(gpu: Gpu) -> str:
    if not gpu.index:
        return gpu.uuid
    return f"GPU {gpu.index} ({gpu.name})" if gpu.name else f"GPU {gpu.index}"


def _repairs(kind: str, entry: Advertised, change: Transition) -> Iterator[str]:
    after = change.layout.get(kind)
    if not after:
        yield f"{kind} is no longer advertised: services that reserve it will not be placed on this node"
    elif entry.count is not None and not change.choices.counts:
        yield f"{kind}={entry.count} was a count, and now names {counted(len(after.gpus), 'GPU')}"
    elif not change.choices.counts:
        yield from (f"{kind}={short} became {uuid}" for short, uuid in entry.shortened.items())
    for value in entry.unknown:
        if after and value in after.unreadable_units:
            continue
        if len(change.hardware.inventory.named(ids.gpu_of(value))) > 1:
            yield f"dropped {kind}={value}, which could be more than one GPU"
        else:
            yield f"dropped {kind}={value}, which names no GPU in this machine"
    for uuid in entry.partitioned:
        yield f"dropped {kind}={uuid}: that card is in MIG mode, so only its slices can be used"
    promised_too_much = not change.old.counts and (entry.count or 0) > len(entry.units)
    if after and after.share == WHOLE and (entry.repeated or promised_too_much):
        yield f"{kind} offered a GPU more than once; to share GPUs, use --share {kind}=N"


def _new_gpus(change: Transition) -> Iterator[str]:
    hardware = change.hardware
    for name, kind in change.layout.items():
        for gpu in kind.gpus:
            if hardware.advertised and not hardware.kinds_of(gpu):
                yield f"added {name_of(gpu)} to {name}; --exclude {gpu.index} keeps it out"
    for name, problem in size_warnings(hardware.inventory.usable).items():
        if name in change.layout and name not in hardware.advertised:
            yield str(problem)
    for gpu in filter(is_display_card, change.newly_excluded):
        yield f"{name_of(gpu)} drives the screen, so it is left out; --include {gpu.index} brings it in"


def _mixed_kinds(change: Transition) -> Iterator[str]:
    for name, kind in change.layout.items():
        models = list(dict.fromkeys(gpu.name for gpu in kind.gpus))
        is_news = not change.old.original or any(name not in change.hardware.kinds_of(gpu) for gpu in kind.gpus)
        if len(models) > 1 and is_news:
            yield (
                f"{name} pools {listed(models)}, and a task may get any of them: a label describes the node, so a "
                "constraint on a model's label does not choose the card; to choose, give that model a kind of its own"
            )


def _sharing(change: Transition) -> Iterator[str]:
    for name, kind in change.layout.items():
        was_just_chosen = change.choices.share_of(name) != change.old.share_of(name)
        if kind.share != WHOLE or was_just_chosen:
            continue
        earlier_kinds = {earlier for gpu in kind.gpus for earlier in change.hardware.kinds_of(gpu)}
        for earlier in sorted(earlier_kinds - {name}):
            share = change.was_shared(earlier)
            if share != WHOLE:
                yield f"GPUs that were shared under {earlier} are whole under {name}; use --share {name}={share}"

    shares = [kind.share for kind in change.layout.values() if kind.share != WHOLE]
    if change.choices.limit_memory and not any(share.mib for share in shares):
        yield "--limit-memory limits only slots of a size, and no kind has any; use --share with a size such as 6GB"
    if any(not (share.mib and change.choices.limit_memory) for share in shares):
        yield "slots do not limit memory: tasks that share a GPU can exhaust it for each other"
    if change.choices.limit_memory:
        for name, kind in change.layout.items():
            if kind.share.mib and any(gpu.parent for gpu in kind.gpus):
                yield f"the driver cannot limit memory within a MIG slice, and {name} has some"


def _sizes(change: Transition) -> Iterator[str]:
    for name, gpus in change.members.items():
        share = change.choices.share_of(name)
        if not share or not share.mib:
            continue
        is_news = name not in change.hardware.advertised or share != change.was_shared(name)
        hinted_sizes = set()
        for gpu in gpus:
            if not gpu.memory_mib:
                yield f"{name_of(gpu)} gets no slot of {share}, since its memory is unknown"
            elif gpu.memory_mib < share.mib:
                yield f"{name_of(gpu)} gets no slot of {share}, since it has only {gpu.memory_mib} MiB"
            elif is_news and gpu.memory_mib not in hinted_sizes:
                hinted_sizes.add(gpu.memory_mib)
                yield from _leftover(gpu, gpu.memory_mib, share)


def _leftover(gpu: Gpu, memory_mib: int, share: Share) -> Iterator[str]:
    """A "24 GB" card reports a little less, and so has three slots of 6GB."""
    slots, unused = divmod(memory_mib, share.mib)
    tenths_of_gb = memory_mib * 10 // ((slots + 1) * MIB_PER_GB)
    if unused >= share.mib * _NEARLY_A_SLOT and tenths_of_gb >= 10:
        yield (
            f"{name_of(gpu)} has room for {counted(slots, 'slot')} of {share}, which leaves {unused} MiB unused; "
            f"slots of {tenths_of_gb / 10:g}GB would make it {slots + 1}"
        )


def _counts(change: Transition) -> Iterator[str]:
    if not change.choices.counts:
        return
    if not change.old.counts:
        yield "counts need Docker 25.0.3 or later on every manager; 'swarmhook doctor' on a manager checks that"
    present = change.hardware.inventory.by_uuid
    for key, name in change.choices.kinds.items():
        if not ids.is_full_uuid(key) or key in present or name not in change.hardware.advertised:
            continue
        units = change.layout[name].units if name in change.layout else []
        if len(units) < (change.hardware.advertised[name].count or 0):
            yield f"{name} was given to {key}, which is gone; --kind INDEX={name} gives it to its replacement"


def _hook_limits(change: Transition) -> Iterator[str]:
    """A hook runs too late to set a container's variables, and Docker adds NVIDIA's own for --gpus."""
    if not change.choices.hook:
        return
    if any(kind.share.mib for kind in change.layout.values()):
        yield f"with --hook, a task is not told its share in {SHARE_MIB}; --no-hook tells it"
    if change.choices.unreserved == "deny-all":
        yield "with --hook, deny-all cannot refuse 'docker run --gpus', which bypasses the hook; use --no-hook"


def _unusable_gpus(change: Transition) -> Iterator[str]:
    inventory = change.hardware.inventory
    advertised = {uuid for kind in change.layout.values() for uuid in ids.gpus_of(kind.units)}
    for device in change.hardware.table.devices.values():
        if device["state"] != "failed" or not device["index"] or device["parent"]:
            continue
        problem = f"GPU {device['index']} has failed: {device['reason']}"
        if any(part["uuid"] in advertised for part in change.hardware.table.with_slices(device["uuid"])):
            yield f"{problem}; it stays advertised, and no container is given it until it works again"
        else:
            yield f"{problem}; it is left out"
    parents = {gpu.parent for gpu in inventory.gpus}
    for card in inventory.gpus:
        if card.mig_mode and card.uuid not in parents:
            yield f"GPU {card.index} is in MIG mode and has no slices; create them with 'nvidia-smi mig'"


def _unknown_memory(change: Transition) -> Iterator[str]:
    unknown = {name_of(gpu): None for kind in change.layout.values() for gpu in kind.gpus if not gpu.memory_mib}
    if unknown:
        yield f"this node gets no memory labels, since the memory of {listed(list(unknown))} is not reported"
