"""What a check says."""

from dataclasses import dataclass
from typing import Literal

from swarmhook.runtime.errors import Problem

Status = Literal["ok", "warn", "fail", "skip"]

CONFIGURE = "run 'sudo swarmhook configure'"
CONFIGURE_AND_RESTART = "run 'sudo swarmhook configure --restart', which stops this node's tasks"


@dataclass(frozen=True)
class Finding:
    status: Status
    problem: Problem  # for "ok", what was found to be right
    check: str = ""  # filled in by whoever runs the check


class Skipped(Exception):
    """The check cannot be made, for the reason given."""


def ok(message: str) -> Finding:
    return Finding("ok", Problem(message))


def warn(message: str, fix: str) -> Finding:
    return Finding("warn", Problem(message, fix))


def fail(message: str, fix: str) -> Finding:
    return Finding("fail", Problem(message, fix))


def skip(message: str, fix: str = "") -> Finding:
    return Finding("skip", Problem(message, fix))
