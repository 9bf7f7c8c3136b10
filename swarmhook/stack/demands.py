"""The ways in which a Compose file asks for GPUs, none of which works in a stack."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from swarmhook.base import ids
from swarmhook.formats.yaml_tree import Element, Entry
from swarmhook.runtime.toolkit import VISIBLE_DEVICES

from . import interpolation
from .model import RESERVATIONS, Service, texts

Syntax = Literal["reservations.devices", "gpus", "runtime: nvidia", "devices"]

ALL = "all"
PATHS: dict[Syntax, tuple[str, ...]] = {
    "reservations.devices": (*RESERVATIONS, "devices"),
    "gpus": ("gpus",),
    "runtime: nvidia": ("runtime",),
    "devices": ("devices",),
}
_CDI_PREFIX = "nvidia.com/gpu="
_NVIDIA_RUNTIME = re.compile(r"nvidia(-cdi|-legacy|-experimental)?", re.I)


@dataclass(frozen=True)
class Demand:
    syntax: Syntax
    entry: Entry
    item: Element | None  # its place in the entry's list
    amount: str  # a number, "all", or whatever else was written
    device_ids: tuple[str, ...] = ()
    written: str = ""  # the text that gave the amount, with its variables

    @property
    def line(self) -> int:
        return (self.item or self.entry.key).line

    @property
    def count(self) -> int | None:
        return ids.whole_number(self.amount)

    @property
    def is_request(self) -> bool:
        """Whether it is one of the two forms that Docker treats as `--gpus`."""
        return self.syntax in ("reservations.devices", "gpus")

    @property
    def capabilities(self) -> list[str]:
        return [name.lower() for name in texts(self.item.resolved.get("capabilities"))] if self.item else []


def demands_of(service: Service) -> list[Demand]:
    return [
        *_requests(service, "reservations.devices"),
        *_requests(service, "gpus"),
        *_runtime(service),
        *_device_files(service),
    ]


def deciding(demands: list[Demand]) -> list[Demand]:
    """Those that say how many GPUs the service has. Files often ask in several ways for the same GPUs."""
    requests = [demand for demand in demands if demand.is_request]
    if requests:
        return requests
    runtime = [demand for demand in demands if demand.syntax == "runtime: nvidia"]
    cards = [demand for demand in demands if demand.syntax == "devices" and demand.count != 0]
    if runtime and runtime[0].device_ids and len(runtime[0].device_ids) > len(cards):
        return runtime
    return cards or runtime


def device_name(item: Element, *, with_inner_name: bool = False) -> str:
    """The host's side of an item under `devices` or `volumes`, in its short or its long form."""
    written = item.resolved.text or f"{item.resolved.get('source').text}:{item.resolved.get('target').text}"
    name = interpolation.with_defaults(written)
    if not name.startswith("/"):
        return name if item.resolved.text else name.rpartition(":")[0]
    path, _, inner = re.sub(r":([rwmoz,]*)$", "", name).partition(":/")
    return f"{path}:/{inner}" if with_inner_name and inner and f"/{inner}" != path else path


def _requests(service: Service, syntax: Syntax) -> list[Demand]:
    entry = service.definition.find(*PATHS[syntax])
    if not entry:
        return []
    if syntax == "gpus" and entry.value.form == "scalar":
        return [_counted(Demand(syntax, entry, None, "", written=entry.value.text))]

    found = []
    for item in entry.value.items:
        device = item.resolved
        if not _is_nvidia(device, syntax):
            continue
        demand = Demand(syntax, entry, item, "")
        if listed := texts(device.get("device_ids")):
            written = ",".join(part.resolved.text for part in device.get("device_ids").items)
            names = ",".join(listed)
            demand = replace(demand, written=written)
            # A variable could hold a list of any length.
            found.append(replace(demand, amount=names) if interpolation.names_in(names) else _named(demand, names))
        else:
            found.append(_counted(replace(demand, written=device.get("count").text)))
    return found


def _is_nvidia(device: Element, syntax: Syntax) -> bool:
    driver = interpolation.with_defaults(device.get("driver").text).lower()
    if driver == "cdi":
        return any(name.startswith(_CDI_PREFIX) for name in texts(device.get("device_ids")))
    if driver:
        return driver == "nvidia"
    capabilities = {name.lower() for name in texts(device.get("capabilities"))}
    return syntax == "gpus" or bool(capabilities & {"gpu", "nvidia", "compute", "utility"})


def _runtime(service: Service) -> list[Demand]:
    entry = service.definition.find("runtime")
    if not entry or not _NVIDIA_RUNTIME.fullmatch(service.setting("runtime")):
        return []
    variable = service.variables.get(VISIBLE_DEVICES)
    written = (variable.value or "") if variable else ""
    demand = Demand("runtime: nvidia", entry, None, ALL, written=written)
    value = service.value_of(VISIBLE_DEVICES)
    if interpolation.names_in(value):
        return [replace(demand, amount=value)]  # it could be a list of any length
    if not value:
        return [demand]  # left to the image, and CUDA's images say "all"
    return [_named(demand, value)]


def _device_files(service: Service) -> list[Demand]:
    entry = service.definition.find("devices")
    if not entry:
        return []
    found = []
    for item in entry.value.items:
        name = device_name(item)
        demand = Demand("devices", entry, item, "0", written=item.resolved.text)
        if name.startswith(_CDI_PREFIX):
            found.append(_named(demand, name))
        elif card := re.fullmatch(r"/dev/nvidia([0-9]+|\$.+)", name):
            found.append(_named(demand, card[1]))
        elif name.startswith("/dev/nvidia"):
            found.append(demand)  # a control device, which comes with any GPU
    return found


def _counted(demand: Demand) -> Demand:
    count = interpolation.with_defaults(demand.written).strip()
    return replace(demand, amount=ALL if count.lower() in ("", ALL, "-1") else count)


def _named(demand: Demand, listed: str) -> Demand:
    names = tuple(dict.fromkeys(name.removeprefix(_CDI_PREFIX) for name in ids.split_list(listed)))
    keywords = {name.lower() for name in names}
    if ALL in keywords:
        return replace(demand, amount=ALL)
    if not names or keywords & {"none", "void"}:
        return replace(demand, amount="0")
    return replace(demand, amount=str(len(names)), device_ids=names)
