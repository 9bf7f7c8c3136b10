"""Which GPU is advertised under which kind, and in how many slots. Pure."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.node.advertised import Advertised
from swarmhook.node.settings import Choices, Original, Share
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import USUAL_SIZES, hints_at, model_kinds, sounds_like_a_model
from swarmhook.runtime import ids
from swarmhook.runtime.errors import counted, quoted


@dataclass(frozen=True)
class Kind:
    gpus: list[Gpu]
    slots: int

    @property
    def units(self) -> list[str]:
        if self.slots == 1:
            return [gpu.uuid for gpu in self.gpus]
        # Swarm takes units in list order, so interleaving spreads tasks over the cards.
        return [f"{gpu.uuid}::{slot}" for slot in range(self.slots) for gpu in self.gpus]


Layout = dict[str, Kind]


def arrange(inventory: Inventory, advertised: dict[str, Advertised], old: Choices, choices: Choices) -> Layout:
    models = model_kinds(inventory.usable)
    excluded = inventory.with_slices(choices.exclude)
    # A name given to particular GPUs is not adopted by others, nor kept once it is taken back.
    private = {*old.kinds.values(), *choices.kinds.values()}
    present = {kind: set(ids.gpus_of(entry.units)) for kind, entry in advertised.items()}
    shared = [
        kind for kind in dict.fromkeys([*advertised, *(choices.original or Original()).kinds]) if kind not in private
    ]

    def adopted(gpu: Gpu) -> tuple[str, ...]:
        renamed = old.rename_of(gpu.uuid, models[gpu.uuid])
        return tuple(kind for kind, uuids in present.items() if gpu.uuid in uuids and kind != renamed)

    def kinds_of(gpu: Gpu) -> tuple[str, ...]:
        if chosen := choices.kind_for(gpu.uuid, models[gpu.uuid]):
            return (chosen,)
        if choices.by_model:
            return (models[gpu.uuid],)
        if adopted(gpu):
            return adopted(gpu)
        twins = {adopted(other) for other in inventory.usable if models[other.uuid] == models[gpu.uuid]} - {()}
        if len(twins) == 1:
            return twins.pop()
        # Services expect a new or returning card under its hand-made name, or under the node's one catch-all kind.
        named = [kind for kind in shared if not ids.is_model_kind(kind) and hints_at(kind, models[gpu.uuid])]
        catch_all = shared if len(shared) == 1 and not sounds_like_a_model(shared[0]) else []
        return (models[gpu.uuid] if gpu.parent else [*named, *catch_all, models[gpu.uuid]][0],)

    members: dict[str, list[Gpu]] = {kind: [] for kind in advertised}
    for gpu in inventory.usable:
        for kind in () if gpu in excluded else kinds_of(gpu):
            members.setdefault(kind, []).append(gpu)
    return {
        kind: Kind(gpus, (choices.share_of(kind) or Share()).slots or _present_slots(advertised.get(kind)))
        for kind, gpus in members.items()
        if gpus
    }


def _present_slots(entry: Advertised | None) -> int:
    return max(Counter(ids.gpu_of(unit) for unit in entry.units if "::" in unit).values(), default=1) if entry else 1


def remarks(layout: Layout, inventory: Inventory, advertised: dict[str, Advertised]) -> Iterator[str]:
    """What was repaired, and what the operator would not expect."""
    for kind, entry in advertised.items():
        if kind not in layout:
            yield f"{kind} is no longer advertised: services that reserve it will not be placed on this node"
        elif entry.count is not None:
            yield f"{kind}={entry.count} was a count, and now names {counted(len(layout[kind].gpus), 'GPU')}"
        for short, uuid in entry.shortened.items() if kind in layout else ():
            yield f"{kind}={short} became {uuid}"
        for value in entry.unknown:
            if len(inventory.named(ids.gpu_of(value))) > 1:
                yield f"dropped {kind}={value}, which could be more than one GPU"
            else:
                yield f"dropped {kind}={value}, which names no GPU in this machine"
        for uuid in entry.partitioned:
            yield f"dropped {kind}={uuid}: that card is in MIG mode, so only its slices can be used"
        if kind in layout and (entry.repeated or (entry.count or 0) > len(layout[kind].units)):
            yield f"{kind} offered a GPU more than once; to share GPUs, use --share {kind}=N"

    known = {uuid for entry in advertised.values() for uuid in ids.gpus_of(entry.units)}
    for kind, members in layout.items():
        for gpu in members.gpus:
            if advertised and gpu.uuid not in known:
                yield f"added GPU {gpu.index} ({gpu.name}) to {kind}; --exclude {gpu.index} keeps it out"
        if kind in USUAL_SIZES and kind not in advertised and not all(gpu.memory_mib for gpu in members.gpus):
            yield f"{kind} assumes the {USUAL_SIZES[kind]} GB card, since the inventory does not give its memory"
    if any(members.slots > 1 for members in layout.values()):
        yield "slots do not limit memory: tasks that share a GPU can exhaust it for each other"
    for index, reason in inventory.unreadable.items():
        yield f"GPU {index} is left out, because NVML answered {quoted(reason)}"
    for card in inventory.gpus:
        if card.mig_mode and not any(gpu.parent == card.uuid for gpu in inventory.gpus):
            yield f"GPU {card.index} is in MIG mode and has no slices; create them with 'nvidia-smi mig'"
