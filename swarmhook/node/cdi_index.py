"""Which CDI device stands for which GPU, over all the spec folders."""

import os
import re
from collections.abc import Iterator

from swarmhook.formats import cdi_format, text
from swarmhook.formats.cdi_format import CdiSpec
from swarmhook.nvidia.gpus import Gpu
from swarmhook.runtime import files, ids, limits
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import CdiIndex, Json

from .settings import Settings

_NVIDIA_KIND = "nvidia.com/gpu"
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"


def spec_files(root: str, folder: str) -> list[str]:
    found = (f"{root}{folder}/{name}" for name in files.names_in(root + folder))
    return [path for path in found if path.endswith((".json", ".yaml")) and os.path.isfile(path)]


class Registry:
    def __init__(self, root: str, settings: Settings) -> None:
        self._root = root
        self._kinds = list(dict.fromkeys([settings.runtime["cdi_kind"], _NVIDIA_KIND]))
        self._broken: list[str] = []
        # Highest priority first: the last folder wins.
        self._levels = [list(self._read(folder)) for folder in reversed(list(dict.fromkeys(settings.spec_dirs)))]

    def _read(self, folder: str) -> Iterator[CdiSpec]:
        for path in spec_files(self._root, folder):
            try:
                source = text.read(path, limits.CDI_SPEC)
                # Other vendors' files are none of our business, and YAML is slow to parse.
                if any(kind.partition("/")[0] in source for kind in self._kinds) or "nvidia" in os.path.basename(path):
                    yield cdi_format.parse(source, path)
            except SwarmhookError as error:
                self._broken.append(error.problem.message)

    def uuids(self) -> list[str]:
        specs = (spec for level in self._levels for spec in level if spec.kind in self._kinds)
        return [name for spec in specs for name in spec.devices if ids.is_full_uuid(name)]

    def index(self, gpus: list[Gpu]) -> CdiIndex:
        index: CdiIndex = {"devices": {}, "common": {}, "problems": {}, "broken": self._broken}
        by_number = {spec.file for level in self._levels for spec in level if not any(map(_is_uuid, spec.devices))}
        for gpu in gpus:
            found = self._find(gpu, by_number)
            if len(found) > 1:
                index["problems"][gpu.uuid] = f"{found[0][0].file} and {found[1][0].file} both define {gpu.uuid}"
            elif found:
                spec, edits = found[0]
                if wrong := self._wrong_node(gpu, edits, spec.common):
                    index["problems"][gpu.uuid] = f"the CDI spec {spec.file} is stale: {wrong}"
                else:
                    index["devices"][gpu.uuid] = {"file": spec.file, "edits": edits}
                    index["common"][spec.file] = spec.common
        return index

    def _find(self, gpu: Gpu, by_number: set[str]) -> list[tuple[CdiSpec, Json]]:
        """Every definition at the highest priority that has one. An index counts only where it can be checked."""
        numbers = (gpu.index, ("mig" if gpu.parent else "gpu") + gpu.index) if gpu.minor is not None else ()
        for kind in self._kinds:
            for level in self._levels:
                specs = [spec for spec in level if spec.kind == kind]
                found = [(spec, spec.devices[gpu.uuid]) for spec in specs if gpu.uuid in spec.devices] or [
                    (spec, spec.devices[name])
                    for spec in specs
                    if spec.file in by_number
                    for name in [name for name in numbers if name in spec.devices][:1]
                ]
                if found:
                    return found
        return []

    def _wrong_node(self, gpu: Gpu, edits: Json, common: Json) -> str:
        nodes = [*edits.get("deviceNodes", ()), *common.get("deviceNodes", ())]
        capabilities = self._capability_minors(gpu)
        for path in (node.get("hostPath", node["path"]) for node in nodes):
            card = re.fullmatch(r".*/nvidia([0-9]{1,3})", path)
            if card and gpu.minor is not None and int(card[1]) != gpu.minor:
                return f"it gives {gpu.uuid} {path}, but that GPU is /dev/nvidia{gpu.minor}"
            capability = re.fullmatch(r".*/nvidia-cap([0-9]+)", path)
            if capability and capabilities and capability[1] not in capabilities:
                return f"it gives {gpu.uuid} {path}, which belongs to another MIG slice"
        return ""

    def _capability_minors(self, gpu: Gpu) -> list[str]:
        table = files.read_if_present(self._root + _MIG_MINORS, limits.MIB) if gpu.instance else None
        gpu_instance, _, compute_instance = gpu.instance.partition("/")
        pattern = rf"^gpu{gpu.minor}/{gpu_instance}(?:/{compute_instance})?/access (\d+)$"
        return re.findall(pattern, (table or b"").decode(errors="replace"), re.M)


def _is_uuid(name: str) -> bool:
    return name.startswith(("GPU-", "MIG-")) or ids.is_full_uuid("GPU-" + name)
