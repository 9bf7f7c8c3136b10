"""What the running daemon has not taken up from daemon.json, and what it would take."""

from dataclasses import dataclass
from typing import Any, Literal

from swarmhook.base.words import listed

from . import resources
from .daemon_json import DEFAULT_RUNTIME, LABELS, RESOURCES, RUNTIME_NAME, RUNTIMES, DaemonJson
from .dockerd import Startup

LABEL_PREFIX = "swarmhook."
_SHOWN = 2

Action = Literal["nothing", "reload", "restart"]


@dataclass(frozen=True)
class Pending:
    differences: dict[str, str]  # a whole sentence for each key of daemon.json
    action: Action

    @property
    def updates_node(self) -> bool:
        """Whether a reload would change the engine's labels, upon which swarm checks the node's tasks again."""
        return self.action == "reload" and LABELS in self.differences


def compare(daemon: DaemonJson, info: dict[str, Any], startup: Startup) -> Pending:
    """Only what is swarmhook's business. `info` is the running daemon's."""
    sentences = {
        RESOURCES: _lists_differ(
            "advertises",
            _entries(resources.group([*startup.values(RESOURCES), *daemon.resources])),
            _entries(resources.from_api(info.get("GenericResources"))),
        ),
        DEFAULT_RUNTIME: _defaults_differ(
            daemon.default_runtime or startup.value(DEFAULT_RUNTIME, "runc"), str(info.get("DefaultRuntime"))
        ),
        RUNTIMES: _runtimes_differ(
            _our_path({**daemon.runtimes, **startup.runtimes}), _our_path(info.get("Runtimes") or {})
        ),
        LABELS: _lists_differ(
            "sets", _our_labels([*startup.values(LABELS), *daemon.labels]), _our_labels(info.get("Labels") or [])
        ),
    }
    differences = {key: sentence for key, sentence in sentences.items() if sentence}
    if not differences:
        return Pending({}, "nothing")
    return Pending(differences, "reload" if _reload_is_enough(daemon, differences, startup) else "restart")


def _reload_is_enough(daemon: DaemonJson, differences: dict[str, str], startup: Startup) -> bool:
    """SIGHUP takes up labels and runtimes, but no resources, and it cannot unset a key."""
    if RESOURCES in differences or any(key not in daemon.data for key in differences):
        return False
    if RUNTIMES in differences and RUNTIME_NAME not in daemon.runtimes:
        return False
    # It puts the file's runtimes in the place of all others, so those of --add-runtime would be lost.
    from_flags = {*startup.runtimes, *startup.as_running().runtimes}
    return RUNTIMES not in daemon.data or from_flags <= set(daemon.runtimes)


def _entries(grouped: resources.Resources) -> set[str]:
    entries = set()
    for kind, values in grouped.items():
        count = resources.count_in(values)
        entries |= {f"{kind}={value}" for value in values} if count is None else {f"{kind}={count}"}
    return entries


def _our_labels(labels: list[str]) -> set[str]:
    return {label for label in labels if label.startswith(LABEL_PREFIX)}


def _our_path(runtimes: dict[str, Any]) -> str:
    return str(runtimes[RUNTIME_NAME].get("path")) if RUNTIME_NAME in runtimes else ""


def _lists_differ(verb: str, wanted: set[str], running: set[str]) -> str:
    missing, left_over = listed(sorted(wanted - running), _SHOWN), listed(sorted(running - wanted), _SHOWN)
    if missing and left_over:
        return f"daemon.json {verb} {missing}, but the running Docker still has {left_over}"
    if missing:
        return f"daemon.json {verb} {missing}, but the running Docker does not yet"
    if left_over:
        return f"daemon.json no longer {verb} {left_over}, but the running Docker still does"
    return ""


def _defaults_differ(wanted: str, running: str) -> str:
    if wanted == running:
        return ""
    return f'daemon.json makes "{wanted}" the default runtime, but the running Docker uses "{running}"'


def _runtimes_differ(wanted: str, running: str) -> str:
    if wanted == running:
        return ""
    if not wanted:
        return f"daemon.json no longer registers the runtime {RUNTIME_NAME}, but the running Docker still has it"
    if not running:
        return f"daemon.json registers the runtime {RUNTIME_NAME}, but the running Docker does not have it yet"
    return f"daemon.json gives the runtime {RUNTIME_NAME} the path {wanted}, but the running Docker calls {running}"
