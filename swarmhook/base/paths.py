"""Where things are on a node. Callers put the root, which is "" on a real node, in front."""

import os

CONFIG = "/etc/nvidia-container-runtime/config.toml"
DAEMON_JSON = "/etc/docker/daemon.json"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
DRIVER_VERSION = "/proc/driver/nvidia/version"
JETSON_RELEASE = "/etc/nv_tegra_release"

# Outside the package, because containers keep calling this path after the package is gone.
RUNTIME_FRONT = "/usr/local/libexec/swarmhook/runtime"
HOOK_FRONT = "/usr/local/libexec/swarmhook/prestart"

RUN = "/run/swarmhook"
SNAPSHOT = RUN + "/snapshot"
LEASES = RUN + "/leases"
REPORT_FOLDER = RUN + "/report"
# While this file exists, a create waits for the monitor to ask the driver and judge the cards.
HEALTH_REQUEST = RUN + "/look"
MONITOR_LOCK = RUN + "/monitor.lock"
TRUSTING_CONFIG_HOME = RUN + "/toolkit"
STATE = "/var/lib/swarmhook"
BACKUPS = STATE + "/backups"
INVENTORY = STATE + "/inventory.json"
OFFER = STATE + "/offer.json"
CORDONS = STATE + "/cordons.json"
HEALTH = STATE + "/health.json"
USAGE = STATE + "/usage"
JOBS = STATE + "/jobs"
# A link for each container of a job, from its id to its run's folder, until the monitor has finished with that run.
UNFINISHED_RUNS = JOBS + "/.unfinished"
EVENTS = "/var/log/swarmhook/events.log"
TRACEBACKS = "/var/log/swarmhook/tracebacks.log"

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
LAUNCHER = PACKAGE + "/runtime/launch.py"

ROOT_VARIABLE = "SWARMHOOK_ROOT"


def root_from_environment() -> str:
    return os.environ.get(ROOT_VARIABLE, "").rstrip("/")
