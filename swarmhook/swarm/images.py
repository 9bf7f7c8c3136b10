"""The image of swarmhook's own services.

Swarm pulls a tag before each start, which takes half a minute where no registry answers. It skips that for a digest or
an id that the node has. So the services name the image as this manager has it, until a node turns out to lack that one.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmhook.base import ids

from .state import Service, Task

if TYPE_CHECKING:
    import docker

DEFAULT = "busybox"
_NAME_LABEL = "swarmhook.image"
_UNUSABLE_LABEL = "swarmhook.image.unusable"


@dataclass(frozen=True)
class Image:
    name: str  # as the operator gave it
    reference: str  # what the services are given
    unusable: tuple[str, ...] = ()  # references that some node could not get

    @property
    def labels(self) -> dict[str, str]:
        return {_NAME_LABEL: self.name, _UNUSABLE_LABEL: ",".join(self.unusable)}


def of(relay: Service | None) -> Image:
    """The image that the relay has now. Its specification is the only place where the choice is stored."""
    if relay is None:
        return Image(DEFAULT, DEFAULT)
    return Image(
        relay.label(_NAME_LABEL) or relay.image, relay.image, tuple(ids.split_list(relay.label(_UNUSABLE_LABEL)))
    )


def best(api: "docker.APIClient", present: Image, tasks: list[Task]) -> Image:
    """The reference to use from now on, judged by which ones the relay's `tasks` could get."""
    unusable = present.unusable
    if present.reference != present.name:
        if not any(task.lacks_its_image and task.image == present.reference for task in tasks):
            return present
        unusable += (present.reference,)
    usable = [reference for reference in _references_here(api, present.name) if reference not in unusable]
    return Image(present.name, usable[0] if usable else present.name, unusable)


def _references_here(api: "docker.APIClient", name: str) -> list[str]:
    """A digest comes first, since a node that lacks the image can still pull by that."""
    import docker

    try:
        image = api.inspect_image(name)  # type: ignore[no-untyped-call]
    except docker.errors.APIError:
        return []
    repository = docker.utils.parse_repository_tag(name)[0]
    digests = [digest for digest in image.get("RepoDigests") or () if repository.endswith(digest.partition("@")[0])]
    return [*digests[:1], image["Id"]]
