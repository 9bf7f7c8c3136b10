"""GPU variables that came with the image: `docker commit` of a task keeps swarm's, and they look like reservations."""

from __future__ import annotations

from . import docker_records, spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Snapshot

    from .container import Container


def among(variables: list[str], container: Container, snapshot: Snapshot) -> list[str]:
    image_id = str(container.docker_record(container.id).get("Image") or "")
    if not image_id:
        return []
    of_the_image = docker_records.image_environment(snapshot["docker_socket"], image_id)
    entries = spec.view(container.spec, "process").get("env") or []
    added_last = _taken_from_the_image(entries, of_the_image)
    return [variable for variable in variables if f"{variable}={container.env[variable]}" in added_last]


def _taken_from_the_image(entries: list[str], of_the_image: list[str]) -> list[str]:
    """Docker appends the image's variables, in their order, after those that swarm or the user set.

    So a variable that stands before one of theirs was set by them too, even if the image has the same value. PATH
    is passed over, because Docker moves it to the front.
    """
    remaining = list(of_the_image)
    taken = []
    for entry in reversed(entries):
        if entry.startswith("PATH="):
            continue
        if entry not in remaining:
            break
        del remaining[remaining.index(entry) :]
        taken.append(entry)
    return taken
