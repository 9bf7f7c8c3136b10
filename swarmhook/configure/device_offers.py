"""The offers that --device makes."""

from itertools import combinations

from swarmhook.base import ids, paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.words import quoted
from swarmhook.node.choices import Choices
from swarmhook.node.devices import FORMS, Devices, name_of
from swarmhook.node.offers import WHOLE, Offer, Offers
from swarmhook.node.settings import Settings
from swarmhook.nvidia.gpus import Gpu

from .setup import Setup


def offers_for(setup: Setup, old: Settings, choices: Choices, *, may_drop: bool) -> Offers:
    """A device that was offered before may be away, as at boot. Only a new one has to be there."""
    names = {kind: [_name(given) for given in of_kind] for kind, of_kind in choices.devices.items()}
    if names and choices.hook:
        raise SwarmhookError("a --hook install runs too late to give a task a device", "use --no-hook")
    devices = Devices(setup.root, old, [name for of_kind in names.values() for name in of_kind])
    offers = {}
    for kind, of_kind in names.items():
        before = [gpu.uuid for gpu in setup.offers[kind].gpus] if kind in setup.offers else []
        units = [unit for name in of_kind for unit in _units(name, devices, before, may_drop=may_drop)]
        for unit in units:
            if unit not in before and (fault := devices.fault(unit)):
                raise SwarmhookError(f"{unit} cannot be offered as {kind}, because {fault}", "nothing was changed")
        share = choices.shares.get(kind, WHOLE)
        if share.mib:
            raise SwarmhookError(
                f"{kind} is a device, whose memory is unknown", f"share it by number: --share {kind}=4"
            )
        if ids.is_generic_kind(kind):
            raise SwarmhookError(f"the kind {kind} means any NVIDIA GPU", "give the device a name such as gpu_mi300")
        gpus = [Gpu(unit, "", "") for unit in dict.fromkeys(units)]
        offers[kind] = Offer(gpus, share, count=len(gpus) * share.slots)
    _check_overlaps(offers, devices)
    return {kind: offer for kind, offer in offers.items() if offer.gpus}


def _name(given: str) -> str:
    if name := name_of(given):
        return name
    raise SwarmhookError(f"{quoted(given)} is not a device's name", f"give {FORMS}, in --device or in {paths.CONFIG}")


def _units(name: str, devices: Devices, before: list[str], *, may_drop: bool) -> list[str]:
    found = devices.units_of(name)
    earlier = [unit for unit in before if unit.startswith(f"{name}=")]
    if not found and not earlier:
        broken = "".join(f" ({problem})" for problem in devices.index["broken"][:1])
        raise SwarmhookError(f"no CDI spec has a device of the kind {name}{broken}", "have its vendor's tool write one")
    return found if found and may_drop else [*earlier, *found]


def _check_overlaps(offers: Offers, devices: Devices) -> None:
    """Units may share a control node, as AMD's share /dev/kfd. Each must have one that is its own."""
    units = [(kind, gpu.uuid, devices.numbers(gpu.uuid)) for kind, offer in offers.items() for gpu in offer.gpus]
    for (kind, name, numbers), (other_kind, other_name, others) in combinations(units, 2):
        if name == other_name or (numbers and others and (numbers <= others or others <= numbers)):
            raise SwarmhookError(
                f"{kind}={name} and {other_kind}={other_name} have the same device, which two tasks would then hold",
                f"offer it once, and to let tasks share it, add --share {kind}=N",
            )
