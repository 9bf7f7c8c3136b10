"""The container that is being created, and what is decided for it."""

from __future__ import annotations

from . import spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import Event, Json, Route


class Container:
    def __init__(
        self,
        root: str,
        container_id: str,
        bundle: str,
        document: Json,
        verb: str = "create",
        hook_pid: int | None = None,
    ) -> None:
        """`verb` is runc's. A hook has none, and is told the container's pid, or 0."""
        self.root = root
        self.id = container_id
        self.bundle = bundle
        self.spec = document
        self.env = spec.environment(document)  # as it came, whatever is done to the spec
        self.verb = verb
        self.is_hook = hook_pid is not None
        self.pid = hook_pid or 0
        self._own_record: Json | None = None

    def docker_record(self, container_id: str) -> Json:
        """What Docker has on disk about this container or another, or nothing.

        Its API cannot be asked, since that would wait for this very start. The file is private to Docker, so it is
        used only for names and hints.
        """
        from . import docker_records

        if container_id != self.id:
            return docker_records.read(self.spec, container_id)
        if self._own_record is None:
            self._own_record = docker_records.read(self.spec, container_id)
        return self._own_record

    def name_of(self, container_id: str) -> str:
        """As an operator knows it: `train.1` for a task. Empty if Docker does not say."""
        from . import docker_records

        return docker_records.name_in(self.docker_record(container_id))

    def is_task(self, container_id: str) -> bool:
        """Whether swarm started it."""
        from . import docker_records

        return bool(docker_records.task_in(self.docker_record(container_id)))

    def describe(self, container_id: str) -> str:
        return self.name_of(container_id) or f"container {container_id[:12]}"


class Decision:
    def __init__(self, route: Route, reason: str, *, edited: bool = False) -> None:
        self.route = route
        self.reason = reason
        self.edited = edited  # the spec has to be written back
        self.units: list[str] = []
        self.choices: list[str] = []
        self.events: list[tuple[Event, str]] = []
        self.extra_env: dict[str, str] = {}  # for NVIDIA's runtime
        self.notice = ""  # a line for the container's own stderr

    def warn(self, message: str) -> None:
        self.events.append(("warning", message))
