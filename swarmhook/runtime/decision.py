"""What was decided for a container."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Event, Route


class Decision:
    def __init__(self, route: Route, reason: str, *, edited: bool = False) -> None:
        self.route = route
        self.reason = reason
        self.edited = edited  # the spec has to be written back
        self.units: list[str] = []
        self.choices: list[str] = []
        self.events: list[tuple[Event, str]] = []
        self.extra_env: dict[str, str] = {}  # for NVIDIA's runtime

    def warn(self, message: str) -> None:
        self.events.append(("warning", message))
