"""A job's image: this user's login to its registry, and what that registry says of it."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from swarmhook.base.errors import SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import quoted
from swarmhook.engine import client
from swarmhook.formats.store import Stored

if TYPE_CHECKING:
    import docker

# Docker Hub counts each question as a pull, so the jobs of a sweep share an answer. An image that is built anew in
# this time is asked about again.
_SHARED_SECONDS = 10


@dataclass(frozen=True)
class Image:
    reference: str  # with its digest, if its registry told that, so that a later push changes no job that is waiting
    architectures: tuple[str, ...] = ()
    differs_here: bool = False  # this machine has another image of that name


@dataclass(frozen=True)
class _LastAnswer:
    name: str
    local_id: str
    time: float
    image: Image


_LAST_ANSWER = Stored(_LastAnswer, "/swarmhook/image.json", is_private=True)


def login_for(api: "docker.APIClient", name: str) -> bytes | None:
    """This user's login to the image's registry.

    Swarm keeps it while the job lives, and hands it to the job's nodes.
    """
    import docker.auth

    try:
        login: bytes | None = docker.auth.get_config_header(api, docker.auth.resolve_repository_name(name)[0])
    except docker.errors.DockerException as error:
        raise SwarmhookError(f"cannot get a login for {quoted(name)}: {error}", "check 'docker login'") from error
    return login


def resolve(api: "docker.APIClient", name: str, login: bytes | None) -> Image:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    local, last = _local_image(api, name), _LAST_ANSWER.load_if_sound(cache)
    local_id = local.get("Id", "")
    if last and (last.name, last.local_id) == (name, local_id) and 0 <= time.time() - last.time < _SHARED_SECONDS:
        return last.image
    image = _ask_registry(api, name, login)
    if image is None:
        return Image(name)
    digests = [each.partition("@")[2] for each in local.get("RepoDigests") or ()]
    image = replace(image, differs_here=bool(local) and image.reference.partition("@")[2] not in digests)
    with suppress(SwarmhookError):
        _LAST_ANSWER.save(cache, _LastAnswer(name, local_id, time.time(), image))
    return image


def _local_image(api: "docker.APIClient", name: str) -> Json:
    import docker

    with suppress(docker.errors.APIError):
        return dict(api.inspect_image(name))  # type: ignore[no-untyped-call]
    return {}


def _ask_registry(api: "docker.APIClient", name: str, login: bytes | None) -> Image | None:
    import requests

    with suppress(requests.RequestException):
        url = client.url_of(api, f"/distribution/{name}/json")
        response = api.get(url, headers={"X-Registry-Auth": login}, timeout=client.TIMEOUT_SECONDS)
        if response.ok:
            answer = response.json()
            # A registry lists an image's attestations under the architecture "unknown".
            architectures = {each.get("architecture", "") for each in answer.get("Platforms") or ()} - {"", "unknown"}
            reference = name if "@" in name else f"{name}@{answer['Descriptor']['digest']}"
            return Image(reference, tuple(sorted(architectures)))
    return None
