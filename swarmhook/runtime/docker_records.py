"""What Docker knows of a container and its image, by the two ways that do not wait for the container's own start."""

from __future__ import annotations

import os

from swarmhook.base import fastjson, files, limits
from swarmhook.base.errors import SwarmhookError
from swarmhook.base.labels import TASK_LABEL

from .spec import view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Json

_IMAGE_SECONDS = 2
_MOUNTED_FILES = ("hosts", "hostname", "resolv.conf")


def data_root_of(spec: Json) -> str:
    """Docker's data root.

    It is found from the mounts of /etc/hosts and its like, which lie in the container's own folder there.
    """
    for mount in spec.get("mounts") or ():
        folder, name = os.path.split(str(mount.get("source")))
        if name in _MOUNTED_FILES and os.path.dirname(folder).endswith("/containers"):
            return os.path.dirname(os.path.dirname(folder))
    return ""


def read(spec: Json, container_id: str, file_name: str = "config.v2.json") -> Json:
    data_root = data_root_of(spec)
    if not data_root or not container_id.isalnum():
        return {}
    path = f"{data_root}/containers/{container_id}/{file_name}"
    try:
        return fastjson.parse_object(files.read(path, limits.SPEC), path, "")
    except SwarmhookError:
        return {}


def image_in(record: Json) -> str:
    return str(view(record, "Config").get("Image") or "")


def task_in(record: Json) -> str:
    return str(view(record, "Config", "Labels").get(TASK_LABEL, ""))


def name_in(record: Json) -> str:
    return short_name(str(record.get("Name") or "").removeprefix("/"), task_in(record))


def short_name(name: str, task_id: str) -> str:
    """As an operator knows it: `train.1` for a task."""
    return name.removesuffix(f".{task_id}") if task_id else name


def image_environment(socket_path: str, image_id: str) -> list[str]:
    """The image's own variables, or none if Docker does not answer."""
    import socket

    if not image_id.removeprefix("sha256:").isalnum():
        return []
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_IMAGE_SECONDS)
            connection.connect(socket_path)
            # HTTP/1.0 makes the reply a plain stream that ends when the connection does.
            connection.sendall(f"GET /images/{image_id}/json HTTP/1.0\r\n\r\n".encode())
            with connection.makefile("rb") as stream:
                reply = files.read_stream(stream, "Docker's reply", limits.SPEC)
        image = fastjson.parse_object(reply.partition(b"\r\n\r\n")[2], "Docker's reply", "")
    except (OSError, SwarmhookError):
        return []
    return [str(entry) for entry in view(image, "Config").get("Env") or ()]
