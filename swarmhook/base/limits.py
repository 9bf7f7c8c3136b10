"""How much input is accepted. docs/guarantees.md lists the same numbers."""

from .errors import SwarmhookError

KIB = 1024
MIB = 1024 * KIB

SPEC = 16 * MIB
HOOK_STATE = 1 * MIB
CONFIG = 128 * KIB
DAEMON_JSON = 1 * MIB
CDI_SPEC = 2 * MIB
STACK_FILE = 1 * MIB
INVENTORY = 1 * MIB
SYSTEMD_FILE = 128 * KIB
STATE_FILE = 1 * MIB

NESTING = 64
YAML_VALUES = 500_000  # counted with every alias expanded
SLOTS = 256


def too_large(name: str, limit: int) -> SwarmhookError:
    size = f"{limit // MIB} MiB" if limit >= MIB else f"{limit // KIB} KiB"
    return SwarmhookError(f"{name} is larger than the limit of {size}", "check that it is the right file")


def too_deep(name: str) -> SwarmhookError:
    return SwarmhookError(f"{name} is nested deeper than the limit of {NESTING} levels", "flatten it")


def check_nesting(value: object, name: str) -> None:
    level = [value]
    for _ in range(NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, (dict, list))
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise too_deep(name)
