"""Which CDI device stands for which GPU, over all the spec folders."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from swarmhook.base import files, ids, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import CdiIndex, Json
from swarmhook.formats import cdi_format, text
from swarmhook.formats.cdi_format import CdiSpec
from swarmhook.nvidia.gpus import Gpu
from swarmhook.runtime import cdi

from .settings import Settings

_NVIDIA_KIND = "nvidia.com/gpu"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"


def spec_files(root: str, folder: str) -> list[str]:
    found = (f"{root}{folder}/{name}" for name in files.names_in(root + folder))
    return [path for path in found if path.endswith((".json", ".yaml")) and os.path.isfile(path)]


def spec_sources(root: str, settings: Settings) -> list[str]:
    return [path for folder in settings.spec_dirs for path in (root + folder, *spec_files(root, folder))]


def _device_roots(root: str, settings: Settings) -> list[str]:
    """A driver container may keep its device nodes under its own root."""
    return [root + settings.driver_root, root] if settings.driver_root else [root]


def device_folders(root: str, settings: Settings) -> list[str]:
    return [top + folder for top in _device_roots(root, settings) for folder in ("/dev", "/dev/nvidia-caps")]


def control_nodes(root: str, settings: Settings) -> dict[str, str]:
    """The host path of each control node that exists, by its path in a container."""
    found: dict[str, str] = {}
    for top in _device_roots(root, settings):
        for path in cdi.CONTROL_NODES:
            if os.path.exists(top + path):
                found.setdefault(path, top + path)
    return found


@dataclass(frozen=True)
class _Definition:
    spec: CdiSpec
    edits: Json

    @property
    def host_paths(self) -> list[str]:
        nodes = [*self.edits.get("deviceNodes", ()), *self.spec.common.get("deviceNodes", ())]
        return [node.get("hostPath") or node["path"] for node in nodes]


class Registry:
    def __init__(self, root: str, settings: Settings, cdi_kinds: list[str] | None = None) -> None:
        """Without `cdi_kinds`, it is about NVIDIA's GPUs."""
        self._root = root
        self._settings = settings
        self._cdi_kinds = list(
            dict.fromkeys([settings.runtime["cdi_kind"], _NVIDIA_KIND] if cdi_kinds is None else cdi_kinds)
        )
        self._broken: list[str] = []
        # Highest priority first: the last folder wins.
        folders = reversed(list(dict.fromkeys(settings.spec_dirs)))
        self._specs_by_priority = [list(self._read(folder)) for folder in folders]

    def _read(self, folder: str) -> Iterator[CdiSpec]:
        vendors = [cdi_kind.partition("/")[0] for cdi_kind in self._cdi_kinds]
        for path in spec_files(self._root, folder):
            try:
                source = text.read(path, limits.CDI_SPEC)
                # Other vendors' files are none of our business, and YAML is slow to parse.
                if any(vendor in source or vendor.partition(".")[0] in os.path.basename(path) for vendor in vendors):
                    yield cdi_format.parse(source, path)
            except SwarmhookError as error:
                self._broken.append(error.problem.message)

    def uuids(self) -> list[str]:
        specs = [spec for specs in self._specs_by_priority for spec in specs if spec.kind in self._cdi_kinds]
        return [name for spec in specs for name in spec.devices if ids.is_full_uuid(name)]

    def by_name(self) -> CdiIndex:
        """Every device, under its full name. The last folder wins."""
        index: CdiIndex = {"devices": {}, "common": {}, "problems": {}, "broken": self._broken, "control_nodes": {}}
        for spec in (spec for specs in self._specs_by_priority for spec in specs if spec.kind in self._cdi_kinds):
            index["common"][spec.file] = spec.common
            for name, edits in spec.devices.items():
                index["devices"].setdefault(f"{spec.kind}={name}", {"file": spec.file, "edits": edits})
        return index

    def index(self, gpus: list[Gpu]) -> CdiIndex:
        index: CdiIndex = {
            "devices": {},
            "common": {},
            "problems": {},
            "broken": self._broken,
            "control_nodes": control_nodes(self._root, self._settings),
        }
        minors = {gpu.minor for gpu in gpus}
        for gpu in gpus:
            found = self._definitions_of(gpu)
            if not found:
                continue
            spec = found[0].spec
            if len(found) > 1:
                index["problems"][gpu.uuid] = f"{spec.file} and {found[1].spec.file} both define {gpu.uuid}"
            elif wrong := _wrong_card(gpu, found[0], minors) or self._wrong_slice(gpu, found[0]):
                index["problems"][gpu.uuid] = f"the CDI spec {spec.file} is stale: {wrong}"
            else:
                index["devices"][gpu.uuid] = {"file": spec.file, "edits": found[0].edits}
                index["common"][spec.file] = spec.common
        return index

    def _definitions_of(self, gpu: Gpu) -> list[_Definition]:
        """Every definition at the highest priority that has one."""
        for cdi_kind in self._cdi_kinds:
            for specs_of_a_folder in self._specs_by_priority:
                specs = [spec for spec in specs_of_a_folder if spec.kind == cdi_kind]
                by_uuid = [_Definition(spec, spec.devices[gpu.uuid]) for spec in specs if gpu.uuid in spec.devices]
                if found := by_uuid or _definitions_by_index(gpu, specs):
                    return found
        return []

    def _wrong_slice(self, gpu: Gpu, definition: _Definition) -> str:
        own = self._capability_minors(gpu)
        for path in definition.host_paths:
            capability = re.fullmatch(r".*/nvidia-cap([0-9]+)", path)
            if capability and own and capability[1] not in own:
                return f"it gives {gpu.uuid} {path}, which belongs to another MIG slice"
        return ""

    def _capability_minors(self, gpu: Gpu) -> list[str]:
        if not gpu.instance:
            return []
        table = files.read_if_present(self._root + _MIG_MINORS, limits.MIB) or b""
        gpu_instance, _, compute_instance = gpu.instance.partition("/")
        pattern = rf"^gpu{gpu.minor}/{gpu_instance}(?:/{compute_instance})?/access (\d+)$"
        return re.findall(pattern, table.decode(errors="replace"), re.MULTILINE)


def _definitions_by_index(gpu: Gpu, specs: list[CdiSpec]) -> list[_Definition]:
    """An index counts only in a spec without UUIDs, and where the driver's minor number can confirm it."""
    if gpu.minor is None or not gpu.index:
        return []
    prefixed = f"mig{gpu.index}" if gpu.parent else f"gpu{gpu.index}"
    found = []
    for spec in specs:
        edits = spec.devices.get(gpu.index) or spec.devices.get(prefixed)
        if edits and not any(map(_is_uuid, spec.devices)):
            found.append(_Definition(spec, edits))
    return found


def _wrong_card(gpu: Gpu, definition: _Definition, minors: set[int | None]) -> str:
    """A Thor's one GPU has two nodes, so a second one is wrong only if it is another GPU's."""
    if gpu.minor is None:
        return ""
    given = {}
    for path in definition.host_paths:
        if card := re.fullmatch(r".*/nvidia([0-9]{1,3})", path):
            given[int(card[1])] = path
    for minor, path in given.items():
        if minor != gpu.minor and (minor in minors or gpu.minor not in given):
            return f"it gives {gpu.uuid} {path}, but that GPU is /dev/nvidia{gpu.minor}"
    return ""


def _is_uuid(name: str) -> bool:
    return name.startswith(("GPU-", "MIG-")) or ids.is_full_uuid("GPU-" + name)
