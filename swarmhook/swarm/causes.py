"""The reasons that `explain` can give for a node."""

from dataclasses import dataclass
from typing import Literal, get_args

from swarmhook.runtime.errors import Problem

from .state import Service

# In the order in which their fixes are worth trying.
Reason = Literal[
    "gpu-failed",
    "no-single-card",
    "refused",
    "double-booked",
    "finished-job",
    "failed",
    "start-first",
    "withheld",
    "held",
    "no-room",
    "max-replicas",
    "port",
    "down",
    "drained",
    "constraint",
    "platform",
    "too-few",
    "not-advertised",
    "available",
    "running",
]
REASONS: tuple[Reason, ...] = get_args(Reason)
# These pass when another task ends.
LACK_OF_ROOM: tuple[Reason, ...] = ("start-first", "withheld", "held", "no-room", "max-replicas", "port")


@dataclass
class Cause:
    reason: Reason
    problem: Problem  # the message follows the node's name, and the fix is a sentence of its own


def cause(reason: Reason, message: str, fix: str = "") -> Cause:
    return Cause(reason, Problem(message, fix))


def update_command(service: Service, flags: str) -> str:
    return f"'docker service update {flags} {service.name}'"


def reserve_command(service: Service, old_kind: str, new_kind: str, number: int) -> str:
    addition = f"--generic-resource-add {new_kind}={number}"
    if old_kind == new_kind:
        return update_command(service, addition)
    return update_command(service, f"--generic-resource-rm {old_kind} {addition}")
