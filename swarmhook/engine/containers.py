"""This node's containers, from Docker's API or from its files.

The files need root, but can be read while Docker is stopped or hangs, and while a container's create waits.
"""

import glob
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field

from swarmhook.base import fastjson, files, ids, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.labels import ROLE_LABEL, TASK_LABEL
from swarmhook.base.shapes import Json
from swarmhook.formats import times
from swarmhook.runtime import docker_records
from swarmhook.runtime.spec import environment_of, view

from . import client, dockerd

_USUAL_DATA_ROOT = "/var/lib/docker"
# Longer than a create waits for a card, and than swarm's usual delay before it restarts a task.
_ABOUT_TO_START_SECONDS = 60
# What Docker records for a container that it finds dead after a crash, with the time at which it found it.
FOUND_DEAD = 255


@dataclass(frozen=True)
class Container:
    id: str
    name: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    is_running: bool = False
    # Only the files tell the rest.
    runtime: str = ""
    image: str = ""
    env: dict[str, str] = field(default_factory=dict)
    is_live: bool = True  # it runs, or is about to
    started: float | None = None  # of its latest run
    finished: float | None = None
    exit_code: int = 0
    was_signalled: bool = False  # through Docker's API, which leaves out a stop of Docker itself
    has_own_stop_signal: bool = False
    has_json_log: bool = False

    @property
    def variables(self) -> list[str]:
        """The names of those that swarm has set for its reservations."""
        return [name for name in self.env if name.startswith(ids.VARIABLE_PREFIX)]

    @property
    def task(self) -> str:
        """Swarm's id for it, or nothing for a container that swarm did not start."""
        return self.labels.get(TASK_LABEL, "")

    @property
    def service(self) -> str:
        return self.labels.get("com.docker.swarm.service.name") or self.labels.get("com.docker.compose.service", "")

    @property
    def stack(self) -> str:
        return self.labels.get("com.docker.stack.namespace") or self.labels.get("com.docker.compose.project", "")

    @property
    def role(self) -> str:
        """Empty unless it is one of swarmhook's own."""
        return self.labels.get(ROLE_LABEL, "")

    @property
    def short_name(self) -> str:
        return docker_records.short_name(self.name, self.task) or self.id[:12]


def live(root: str) -> dict[str, Container]:
    """By id. A container has its lease a moment before it runs, so those that have yet to start are among them."""
    with client.connect(root, local=True) as api:
        listing = api.containers(all=True, filters={"status": ["created", "restarting", "running", "paused"]})
    return {entry["Id"]: _from_listing(entry) for entry in listing}


def _from_listing(entry: Json) -> Container:
    name = min(entry.get("Names") or [""], key=lambda name: name.count("/"))  # a link adds a name with two slashes
    return Container(entry["Id"], name.lstrip("/"), entry.get("Labels") or {}, entry.get("State") != "created")


def data_root(root: str) -> str:
    """With the root in front. Under userns-remap Docker keeps all in a folder that is named after the ids."""
    startup, in_file = dockerd.readable_settings(root)
    folder = root + startup.value("data-root", str(in_file.get("data-root") or _USUAL_DATA_ROOT))
    if in_file.get("userns-remap") or startup.values("userns-remap"):
        return max(glob.glob(f"{glob.escape(folder)}/[0-9]*.[0-9]*"), key=os.path.getmtime, default=folder)
    return folder


def all_on_disk(data_folder: str) -> list[Container]:
    found = (on_disk(data_folder, name) for name in files.names_in(f"{data_folder}/containers"))
    return list(filter(None, found))


def on_disk(data_folder: str, container_id: str) -> Container | None:
    folder = f"{data_folder}/containers/{os.path.basename(container_id)}"
    record, host_config = (_json_object(f"{folder}/{name}.json") for name in ("config.v2", "hostconfig"))
    if not record and not host_config:
        return None
    state, config = view(record, "State"), view(record, "Config")
    started, finished = (_moment(state.get(key)) for key in ("StartedAt", "FinishedAt"))
    has_finished = started and finished and finished >= started and state.get("ExitCode") != FOUND_DEAD
    is_new = False
    with suppress(OSError):
        is_new = time.time() - os.stat(folder).st_mtime < _ABOUT_TO_START_SECONDS
    return Container(
        id=container_id,
        name=str(record.get("Name") or "").removeprefix("/"),
        labels=view(config, "Labels"),
        runtime=str(host_config.get("Runtime")),
        image=docker_records.image_in(record),
        env=environment_of(config.get("Env") or ()),
        is_live=bool(state.get("Running")) or (is_new and not started and not state.get("ExitCode")),
        started=started,
        finished=finished if has_finished else None,
        is_running=bool(state.get("Running")),
        exit_code=state.get("ExitCode") or 0,
        was_signalled=bool(record.get("HasBeenManuallyStopped")),
        has_own_stop_signal=bool(config.get("StopSignal")),
        has_json_log=bool(record.get("LogPath")),
    )


def _moment(text: object) -> float | None:
    """Docker writes the year 1 for what has not happened."""
    return None if str(text).startswith("0001") else times.parse_date(str(text))


def _json_object(path: str) -> Json:
    try:
        return fastjson.parse_object(files.read_if_present(path, limits.SPEC) or b"{}", path, "")
    except SwarmhookError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return {}  # Docker cannot load such a container either
