"""Where things are on a node. Callers put the root, which is "" on a real node, in front."""

import os

CONFIG = "/etc/nvidia-container-runtime/config.toml"
DAEMON_JSON = "/etc/docker/daemon.json"

# Outside the package, because containers keep calling this path after the package is gone.
RUNTIME_FRONT = "/usr/local/libexec/swarmhook/runtime"
HOOK_FRONT = "/usr/local/libexec/swarmhook/prestart"

RUN = "/run/swarmhook"
SNAPSHOT = RUN + "/snapshot"
LEASES = RUN + "/leases"
TRUSTING_CONFIG_HOME = RUN + "/toolkit"
STATE = "/var/lib/swarmhook"
BACKUPS = STATE + "/backups"
INVENTORY = STATE + "/inventory.json"
CORDONS = STATE + "/cordons.json"
FAILURES = STATE + "/failures.json"
EVENTS = "/var/log/swarmhook/events.log"
TRACEBACKS = "/var/log/swarmhook/tracebacks.log"

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
LAUNCHER = PACKAGE + "/runtime/launch.py"

ROOT_VARIABLE = "SWARMHOOK_ROOT"


def root_from_environment() -> str:
    return os.environ.get(ROOT_VARIABLE, "").rstrip("/")
