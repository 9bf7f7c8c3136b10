"""The devices that are no NVIDIA GPU: what a --device names, and whether it is there now."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from swarmhook.base.shapes import CdiIndex, Json
from swarmhook.nvidia import procfs
from swarmhook.runtime import cdi
from swarmhook.runtime.device_nodes import NVIDIA_MAJOR
from swarmhook.runtime.other_devices import is_node, nodes_behind, paths_in

from . import cdi_index
from .settings import Settings

FORMS = "a path such as /dev/fuse or PATH:/INNER, several joined by commas, or a CDI name such as amd.com/gpu=0"
_MOST_PATHS = 16
_CDI_NAME = re.compile(r"[\w.-]+/[\w.-]+(=[A-Za-z0-9][\w.:/-]*)?", re.ASCII)
_PATH = re.compile(r"(/(?!\.\.?(/|$))[\w#+.:=@-]+)+")


def name_of(given: str) -> str | None:
    """As units are named, with no comma, since lists of them have. None if it is none of the forms."""
    # Docker's form may end in the permissions, and may give a device its own name again.
    parts = [re.sub(r"/*(:rwm?)?$|/+(?=:/)", "", part.strip()) for part in given.split(",")]
    parts = list(dict.fromkeys(re.sub(r"^(.+):\1$", r"\1", part) for part in parts))
    name = " ".join(parts)
    if any(re.search(r":[rwm]+$", part) for part in parts) or len(paths_in(name)) < len(parts):
        return None  # a task gets every permission, and two devices cannot have one name in it
    is_valid = all(map(_PATH.fullmatch, parts)) or (len(parts) == 1 and _CDI_NAME.fullmatch(parts[0]))
    return name if is_valid and "::" not in given else None


def _identity(node: Json) -> tuple[str, int]:
    return node["path"], os.makedev(node.get("major", 0), node.get("minor", 0))


class Devices:
    def __init__(self, root: str, settings: Settings, names: Iterable[str]) -> None:
        self._root = root
        kinds = [name.partition("=")[0] for name in names if not name.startswith("/")]
        self.index: CdiIndex = cdi_index.Registry(root, settings, kinds).by_name()

    def sources(self, name: str) -> list[str]:
        """The paths whose change could change whether it is there."""
        paths = [self._root + path for path in paths_in(name).values() if path.startswith("/")]
        return [*paths, *(folder for path in paths for folder, _, _ in os.walk(path)), *self.nodes(name)]

    def nodes(self, name: str) -> list[str]:
        """On the host, without those that every device of a CDI spec shares."""
        if name.startswith("/"):
            return [self._root + path for path in nodes_behind(self._root, name).values()]
        edits = self.index["devices"][name]["edits"] if name in self.index["devices"] else {}
        return [node.get("hostPath") or node["path"] for node in edits.get("deviceNodes", ())]

    def paths(self, name: str) -> list[str]:
        """Its paths, as `docker run --device` spells it, so that a job can find its kind."""
        paths = paths_in(name) if name.startswith("/") else {path: path for path, _ in sorted(self._present(name))}
        return [path if path == inner else f"{path}:{inner}" for inner, path in paths.items()][:_MOST_PATHS]

    def _present(self, name: str) -> set[tuple[str, int]]:
        """The nodes that a container would get now, each by its path there and its number."""
        found = set()
        with suppress(OSError, cdi.NotCovered):
            if not name.startswith("/"):
                return set(map(_identity, cdi.Edits([name], self.index).nodes))
            for inner, path in nodes_behind(self._root, name).items():
                found.add((inner, os.stat(self._root + path).st_rdev))
        return found

    def has_changed_under(self, name: str, nodes_of_a_container: list[Json]) -> bool:
        """Whether the container has a node that is gone and lacks one that has come, as after a replug."""
        present = self._present(name)
        given = tuple(f"{path}/" for path in (*paths_in(name), *(path for path, _ in present)))
        theirs = {_identity(node) for node in nodes_of_a_container if f"{node['path']}/".startswith(given)}
        return bool(theirs - present and present - theirs)

    def numbers(self, name: str) -> set[tuple[int, int]]:
        """What tells its nodes from others, whichever links lead to them."""
        statuses = [os.stat(path) for path in self.nodes(name) if is_node(path)]
        return {(status.st_mode >> 12, status.st_rdev) for status in statuses}

    def units_of(self, name: str) -> list[str]:
        """A whole CDI kind has each device once, though a spec may name it twice, and again as part of "all"."""
        if name.startswith("/") or "=" in name:
            return [name]
        units: dict[str, set[str]] = {}
        of_kind = [each for each in self.index["devices"] if each.startswith(f"{name}=") and each != f"{name}=all"]
        for each in sorted(of_kind, key=lambda each: len(self.nodes(each))):
            nodes = set(self.nodes(each))
            if not any(others and others <= nodes for others in units.values()):
                units[each] = nodes
        return [each for each in of_kind if each in units]

    def fault(self, name: str) -> str:
        """Why it cannot be given out now, or nothing."""
        if name.startswith("/"):
            for path in paths_in(name).values():
                if not os.path.exists(self._root + path):
                    return f"{path} is not there"
                if not nodes_behind(self._root, path):
                    return f"the folder {path} has no device in it"
        else:
            try:
                cdi.Edits([name], self.index)
            except cdi.NotCovered as error:
                return str(error)
        for path in self.nodes(name):
            if not is_node(path):
                return f"{path.removeprefix(self._root)} is not a device"
            if self._is_nvidias(path):
                return f"{path.removeprefix(self._root)} belongs to an NVIDIA GPU, which is reserved by its own kind"
        return ""

    def _is_nvidias(self, path: str) -> bool:
        major, minor = os.major(number := os.stat(path).st_rdev), os.minor(number)
        if major == NVIDIA_MAJOR or any("/dev/nvidia" in each for each in (path, os.path.realpath(path))):
            return True
        with suppress(OSError):  # as for a card's own nodes in /dev/dri
            return (
                Path(f"{self._root}/sys/dev/char/{major}:{minor}/device/vendor").read_text().startswith(procfs.VENDOR)
            )
        return False
