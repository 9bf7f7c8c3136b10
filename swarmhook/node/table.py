"""The device table: one row for each GPU or MIG slice, with its kinds and its state. Pure.

Everything that needs to know what a GPU is, or whether it may be given out, reads this table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from swarmhook.engine.resources import group
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import ids
from swarmhook.runtime.shapes import Device, Pool, State

from .advertised import Advertised, advertised_gpus, meant_by, units_of, whole_cards
from .choices import Share
from .settings import TABLE, Settings
from .withdrawals import Withdrawal

_NOT_LISTED = "the driver no longer lists it"


@dataclass(frozen=True)
class Table:
    devices: dict[str, Device]  # by UUID, or by index for a card that has never been read
    pools: dict[str, Pool]  # by variable
    advertised: dict[str, Advertised]  # by kind
    gpu_variables: list[str]  # those that a container may use
    other_resources: list[str]  # variables of advertised resources that are not GPUs

    def named(self, name: str) -> list[Device]:
        """The devices that an index, a UUID or the start of one could mean."""
        if not name:
            return []
        uuids = ids.matching(name, [device["uuid"] for device in self.devices.values()])
        return [device for device in self.devices.values() if device["index"] == name or device["uuid"] in uuids]

    def with_slices(self, uuid: str) -> list[Device]:
        return [device for device in self.devices.values() if uuid and uuid in (device["uuid"], device["parent"])]

    def units(self, kind: str) -> list[str]:
        """Every unit that is advertised under this kind, whatever its state."""
        entry = self.advertised.get(kind)
        return _offered(entry) if entry else []


def build(
    inventory: Inventory,
    settings: Settings,
    entries: list[str],
    cordons: Mapping[str, Withdrawal] | None = None,
    failures: Mapping[str, Withdrawal] | None = None,
) -> Table:
    """`entries` are Docker's generic resources, as KIND=VALUE."""
    advertised = advertised_gpus(entries, inventory, settings)
    other_resources = [ids.variable_of(kind) for kind in group(entries) if kind not in advertised]
    gpus = _with_missing_cards(inventory, advertised)
    verdicts = _Verdicts(Inventory(gpus), settings, cordons or {}, failures or {})
    devices = {gpu.uuid or gpu.index: _row(gpu, verdicts) for gpu in gpus}
    _drop_links_that_tell_nothing(devices)
    for kind, entry in advertised.items():
        _note_kind(devices, kind, _pool(kind, _offered(entry), settings))

    pools = _pools(advertised, inventory, settings)
    gpu_variables = list(settings.runtime["gpu_variables"])
    is_configured = bool(gpu_variables) or TABLE in settings.data
    if is_configured and ids.ANY_GPU not in (*pools, *other_resources):
        gpu_variables.append(ids.ANY_GPU)
        cards = [gpu.uuid for gpu in inventory.usable if not gpu.parent]
        pools[ids.ANY_GPU] = _pool("gpu", cards, settings)
    return Table(devices, pools, advertised, gpu_variables, other_resources)


def _offered(entry: Advertised) -> list[str]:
    """Swarm goes on handing out a card that has gone or been partitioned."""
    gone = [unit for unit in entry.unknown if ids.is_full_uuid(ids.gpu_of(unit))]
    return list(dict.fromkeys([*entry.units, *entry.partitioned, *gone]))


def _with_missing_cards(inventory: Inventory, advertised: dict[str, Advertised]) -> list[Gpu]:
    """The inventory's GPUs, and what little is known of those that are advertised or counted but not in it."""
    known = inventory.by_uuid
    offered = ids.gpus_of(unit for entry in advertised.values() for unit in _offered(entry))
    missing = [Gpu(uuid, "", "", unreadable=_NOT_LISTED) for uuid in offered if uuid not in known]
    indices = {gpu.index for gpu in inventory.gpus}
    nameless = [
        Gpu("", "", index, unreadable=reason) for index, reason in inventory.unreadable.items() if index not in indices
    ]
    if len(missing) == len(nameless) == 1:
        return [*inventory.gpus, replace(nameless[0], uuid=missing[0].uuid)]
    return [*inventory.gpus, *nameless, *missing]


@dataclass(frozen=True)
class _Verdict:
    state: State
    reason: str = ""
    since: int = 0


class _Verdicts:
    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        cordons: Mapping[str, Withdrawal],
        failures: Mapping[str, Withdrawal],
    ) -> None:
        self._excluded = {gpu for name in settings.choices.exclude if name for gpu in inventory.named(name)}
        self._excluded_uuids = {gpu.uuid for gpu in self._excluded if gpu.uuid}
        self._cordons = cordons
        self._failures = failures

    def on(self, gpu: Gpu) -> _Verdict:
        """A slice shares its card's fate. A failure is shown before a cordon, since it is the news."""
        if gpu in self._excluded or gpu.parent in self._excluded_uuids:
            return _Verdict("excluded", "'swarmhook configure --exclude' keeps it out")
        if failure := self._failures.get(gpu.uuid) or self._failures.get(gpu.parent):
            return _Verdict("failed", failure.reason, failure.since)
        if gpu.unreadable == _NOT_LISTED:
            return _Verdict("failed", _NOT_LISTED)
        if gpu.unreadable:
            return _Verdict("failed", f"the driver cannot open it ({gpu.unreadable})")
        if cordon := self._cordons.get(gpu.uuid) or self._cordons.get(gpu.parent):
            return _Verdict("cordoned", cordon.reason, cordon.since)
        if gpu.mig_mode:
            return _Verdict("partitioned", "it is in MIG mode, so only its slices can be used")
        return _Verdict("ready")


def _row(gpu: Gpu, verdicts: _Verdicts) -> Device:
    verdict = verdicts.on(gpu)
    return {
        "uuid": gpu.uuid,
        "index": gpu.index,
        "model": gpu.name,
        "parent": gpu.parent,
        "minor": gpu.minor,
        "pci": gpu.pci,
        "memory_mib": gpu.memory_mib,
        "brand": gpu.brand,
        "arch": gpu.arch,
        "kinds": [],
        "slots": 0,
        "slot_mib": 0,
        "links": dict(gpu.links),
        "state": verdict.state,
        "reason": verdict.reason,
        "since": verdict.since,
    }


def _drop_links_that_tell_nothing(devices: dict[str, Device]) -> None:
    """Where all pairs are alike, as behind an NVSwitch, the allocator need not compare them."""
    scores = {score for device in devices.values() for score in device["links"].values()}
    if len(scores) == 1:
        for device in devices.values():
            device["links"] = {}


def _note_kind(devices: dict[str, Device], kind: str, pool: Pool) -> None:
    for uuid, slots in pool["slots"].items():
        device = devices[uuid]
        device["kinds"].append(kind)
        device["slots"] = max(device["slots"], len(slots), 1)
        if slots and pool["slot_mib"]:
            device["slot_mib"] = pool["slot_mib"]


def _pool(kind: str, units: list[str], settings: Settings) -> Pool:
    slots: dict[str, list[int]] = {}
    for unit in units:
        uuid, slot = ids.parse_unit(unit)
        slots.setdefault(uuid, [])
        if slot is not None:
            slots[uuid].append(slot)
    share = settings.choices.share_of(kind) or Share()
    has_only_whole_cards = bool(slots) and not any(slots.values())
    return {"kind": kind, "slots": slots, "slot_mib": 0 if has_only_whole_cards else share.mib}


def _pools(advertised: dict[str, Advertised], inventory: Inventory, settings: Settings) -> dict[str, Pool]:
    """Each variable's devices. Those that are out of service are among them, so that a refusal can say why."""
    choices = settings.choices
    kinds: dict[str, str] = {}
    units: dict[str, list[str]] = {}
    for kind, entry in advertised.items():
        offered = _offered(entry)
        if entry.count is not None:
            offered = units_of(meant_by(kind, inventory, choices, is_advertised=True), choices.share_of(kind))
        # Two kinds that differ only in letter case reach a task as one variable.
        kinds.setdefault(ids.variable_of(kind), kind)
        units.setdefault(ids.variable_of(kind), []).extend(offered)

    for variable in settings.runtime["gpu_variables"]:
        if variable in units:
            continue
        kind = kinds[variable] = variable.removeprefix(ids.VARIABLE_PREFIX).lower()
        # Only a kind of this node is shared. Docker may still advertise it, though daemon.json cannot be read.
        own_kinds = [choices.kind, *choices.kinds.values(), *choices.shares]
        if choices.original and not advertised:
            own_kinds += choices.original.kinds
        if variable == ids.ANY_GPU and kind not in map(str.lower, own_kinds):
            units[variable] = [gpu.uuid for gpu in whole_cards(inventory)]
        else:
            units[variable] = units_of(meant_by(kind, inventory, choices, is_advertised=False), choices.share_of(kind))
    return {variable: _pool(kinds[variable], list(dict.fromkeys(units[variable])), settings) for variable in units}
