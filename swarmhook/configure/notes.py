"""What an installation repairs, and what about it the operator would not expect."""

from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.base import ids
from swarmhook.base.words import counted, gpu_name, listed
from swarmhook.node.advertised import Advertised
from swarmhook.node.cards import Card
from swarmhook.node.choices import MIB_PER_GB, Choices, Share
from swarmhook.node.offers import WHOLE, Offers
from swarmhook.nvidia.gpus import Gpu
from swarmhook.nvidia.kinds import size_sold_gb, size_warnings
from swarmhook.runtime.memory import SHARE_MIB

from . import layout
from .layout import Hardware, Members
from .options import is_display_card

_NEARLY_A_SLOT = 0.85


@dataclass(frozen=True)
class Transition:
    hardware: Hardware
    old: Choices
    choices: Choices
    members: Members
    offers: Offers
    newly_excluded: list[Card]

    def was_shared(self, kind: str) -> Share:
        return layout.share_of(kind, self.old, self.hardware.advertised)


def about(change: Transition, *, with_repairs: bool) -> Iterator[str]:
    for kind, entry in change.hardware.advertised.items() if with_repairs else ():
        yield from dict.fromkeys(_repairs(kind, entry, change))
    for topic in (_new_gpus, _mixed_kinds, _sharing, _sizes, _hook_limits, _unusable_gpus, _unknown_memory):
        yield from topic(change)


def name_of(gpu: Gpu) -> str:
    return gpu_name(gpu.index, gpu.uuid, gpu.name)


def _repairs(kind: str, entry: Advertised, change: Transition) -> Iterator[str]:
    after = change.offers.get(kind)
    if not after:
        yield f"{kind} is no longer advertised: services that reserve it will not be placed on this node"
    elif entry.count is not None and not change.choices.counts:
        yield f"{kind}={entry.count} was a count, and now names {counted(len(after.gpus), 'GPU')}"
    elif not change.choices.counts:
        yield from (f"{kind}={short} became {uuid}" for short, uuid in entry.shortened.items())
    kept = set(after.units) if after else set()
    for value in entry.unknown:
        if value in kept:
            continue
        if len(change.hardware.inventory.named(ids.gpu_of(value))) > 1:
            yield f"dropped {kind}={value}, which could be more than one GPU"
        elif entry.count is None or ids.gpu_of(value) not in ids.gpus_of(kept):
            yield f"dropped {kind}={ids.gpu_of(value) if entry.count else value}, which names no GPU in this machine"
    for uuid in ids.gpus_of(unit for unit in entry.partitioned if unit not in kept):
        yield f"dropped {kind}={uuid}: that card is in MIG mode, so only its slices can be used"
    promised_too_much = not change.old.counts and (entry.count or 0) > len(entry.units)
    if after and after.share == WHOLE and (entry.repeated or promised_too_much):
        yield f"{kind} offered a GPU more than once; to share GPUs, use --share {kind}=N"


def _new_gpus(change: Transition) -> Iterator[str]:
    hardware = change.hardware
    for name, kind in change.offers.items():
        for gpu in kind.gpus:
            if hardware.advertised and not hardware.kinds_of(gpu):
                yield f"added {name_of(gpu)} to {name}; --exclude {gpu.index} keeps it out"
    for name, problem in size_warnings(hardware.inventory.usable).items():
        if name in change.offers and name not in hardware.advertised:
            yield str(problem)
    for card in change.newly_excluded:
        if is_display_card(card.model):
            yield f"{card.name} drives the screen, so it is left out; --include {card.index} brings it in"


def _mixed_kinds(change: Transition) -> Iterator[str]:
    for name, kind in change.offers.items():
        models = list(dict.fromkeys(gpu.name for gpu in kind.gpus))
        is_news = not change.old.original or any(name not in change.hardware.kinds_of(gpu) for gpu in kind.gpus)
        if len(models) > 1 and is_news:
            yield (
                f"{name} pools {listed(models)}, and a task may get any of them: a label describes the node, so a "
                "constraint on a model's label does not choose the card; to choose, give that model a kind of its own"
            )


def _sharing(change: Transition) -> Iterator[str]:
    for name, kind in change.offers.items():
        was_just_chosen = change.choices.share_of(name) != change.old.share_of(name)
        if kind.share != WHOLE or was_just_chosen:
            continue
        earlier_kinds = {earlier for gpu in kind.gpus for earlier in change.hardware.kinds_of(gpu)}
        for earlier in sorted(earlier_kinds - {name}):
            share = change.was_shared(earlier)
            if share != WHOLE:
                yield f"GPUs that were shared under {earlier} are whole under {name}; use --share {name}={share}"

    shares = [kind.share for kind in change.offers.values() if kind.share != WHOLE]
    if change.choices.limit_memory and not any(share.mib for share in shares):
        yield "--limit-memory limits only slots of a size, and no kind has any; use --share with a size such as 6GB"
    if change.choices.wants_memory_limits:
        for name, kind in change.offers.items():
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
                fix = f"share it by number, as in --share {name}=4, or give --gpus-from a file that tells its memory"
                yield f"{name_of(gpu)} gets no slot of {share}, since its memory is unknown; {fix}"
            elif gpu.usable_mib < share.mib:
                yield f"{name_of(gpu)} gets no slot of {share}, since it has only {gpu.usable_mib} MiB to give"
            elif is_news and gpu.memory_mib not in hinted_sizes:
                hinted_sizes.add(gpu.memory_mib)
                yield from _leftover(gpu, gpu.usable_mib, share)


def _leftover(gpu: Gpu, memory_mib: int, share: Share) -> Iterator[str]:
    """A "24 GB" card reports a little less, and so has three slots of 6GB."""
    slots, unused = divmod(memory_mib, share.mib)
    tenths_of_gb = memory_mib * 10 // ((slots + 1) * MIB_PER_GB)
    if unused >= share.mib * _NEARLY_A_SLOT and tenths_of_gb >= 10:
        yield (
            f"{name_of(gpu)} has room for {counted(slots, 'slot')} of {share}, which leaves {unused} MiB unused; "
            f"slots of {tenths_of_gb / 10:g}GB would make it {slots + 1}"
        )


def _hook_limits(change: Transition) -> Iterator[str]:
    """A hook runs too late to set a container's variables, and Docker adds NVIDIA's own for --gpus."""
    if not change.choices.hook:
        return
    if any(kind.share.mib for kind in change.offers.values()):
        yield f"with --hook, a task is not told its share in {SHARE_MIB}; --no-hook tells it"
    if change.choices.unreserved == "deny-all":
        yield "with --hook, deny-all cannot refuse 'docker run --gpus', which bypasses the hook; use --no-hook"


def _unusable_gpus(change: Transition) -> Iterator[str]:
    inventory = change.hardware.inventory
    advertised = {uuid for kind in change.offers.values() for uuid in ids.gpus_of(kind.units)}
    for card in change.hardware.table.gpus.values():
        if card.state != "failed" or (card.parent and card.index):
            continue
        problem = f"{gpu_name(card.index, card.uuid)} has failed: {card.reason}"
        if any(part.uuid in advertised for part in change.hardware.table.with_slices(card.uuid)):
            yield f"{problem}; it stays advertised, and no container is given it until it works again"
        elif card.index:
            yield f"{problem}; it is left out"
    parents = {gpu.parent for gpu in inventory.gpus}
    for gpu in inventory.gpus:
        if gpu.mig_mode and gpu.uuid not in parents:
            yield f"GPU {gpu.index} is in MIG mode and has no slices; create them with 'nvidia-smi mig'"


def _unknown_memory(change: Transition) -> Iterator[str]:
    offered = [gpu for kind in change.offers.values() for gpu in kind.gpus]
    unknown = {name_of(gpu): None for gpu in offered if not gpu.memory_mib and not size_sold_gb(gpu.name, None)}
    if unknown:
        yield f"this node gets no memory labels, since the memory of {listed(list(unknown))} is not reported"
