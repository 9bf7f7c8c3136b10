"""What Docker knows of a container and its image, by the two ways that do not wait for the container's own start."""

from __future__ import annotations

import os

from . import fastjson, files, limits
from .errors import SwarmhookError
from .spec import view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Json

_IMAGE_SECONDS = 2


def read(spec: Json, own_id: str, container_id: str, file_name: str = "config.v2.json") -> Json:
    """Docker mounts /etc/hosts and its like from the container's own folder, which shows where all of them are."""
    if not container_id.isalnum():
        return {}
    for mount in spec.get("mounts") or ():
        folder = os.path.dirname(str(mount.get("source")))
        if folder.endswith(f"/containers/{own_id}"):
            path = f"{os.path.dirname(folder)}/{container_id}/{file_name}"
            try:
                return fastjson.parse_object(files.read(path, limits.SPEC), path, "")
            except SwarmhookError:
                return {}
    return {}


def name_in(record: Json) -> str:
    name = str(record.get("Name") or "").removeprefix("/")
    task_id = view(record, "Config", "Labels").get("com.docker.swarm.task.id")
    return name.removesuffix(f".{task_id}")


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
