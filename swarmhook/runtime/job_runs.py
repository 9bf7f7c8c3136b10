"""Beginning the folder in which a node keeps one run of a job: its output, its signals and its end.

This is done at the create, so that nothing is lost while the monitor is down. The front script notes each signal in the
folder, and the monitor does the rest.
"""

from __future__ import annotations

import os

from swarmhook.base import fastjson, files, labels, limits, paths
from swarmhook.base.errors import SwarmhookError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

FORMAT = 1
START_FILE = "start.json"
SIGNALS_FILE = "signals"
SECOND_START = "has already started here"
# It lies in Docker's data root, since a hard link cannot cross file systems.
_LINKED_LOGS = "swarmhook-job-logs"


def job_folder(name: str, job_id: str) -> str:
    """The name of a job's folder, or nothing if these cannot be a job's."""
    is_valid = job_id.isalnum() and name.replace("-", "").replace("_", "").isalnum()
    return f"{name}.{job_id}" if is_valid else ""


def docker_log(data_root: str, container: str) -> str:
    return f"{data_root}/containers/{container}/{container}-json.log"


def linked_log(data_root: str, container: str) -> str:
    return f"{data_root}/{_LINKED_LOGS}/{container}"


def begin(
    root: str, data_root: str, container: str, its_labels: Mapping[str, str], units: list[str], docker_pid: int = 0
) -> bool:
    """Returns False for a container that is no job's. A second container for the same run is refused."""
    job_id, run = its_labels.get(labels.SERVICE_ID_LABEL, ""), its_labels.get(labels.RUN_LABEL, "")
    job = job_folder(its_labels.get(labels.JOB_LABEL, ""), job_id)
    if not job or not run.isdecimal():
        return False
    folder = f"{root}{paths.JOBS}/{job}/{run}"
    if os.path.exists(f"{folder}/{START_FILE}"):
        raise SwarmhookError(f"run {run} of this job {SECOND_START}", "'swarmhook job ls' shows its state")
    start = {
        "format": FORMAT,
        "job": job_id,
        "run": int(run),
        "container": container,
        "task": its_labels.get(labels.TASK_LABEL, ""),
        "units": units,
        "boot": boot_id(),
        "docker_pid": docker_pid,
    }
    try:
        files.make_folder(root + paths.JOBS, 0o700)  # output can hold secrets
        files.make_folder(root + paths.UNFINISHED_RUNS)
        files.make_folder(folder)
        files.replace(f"{folder}/{START_FILE}", fastjson.dumps(start), durable=True)
        link = f"{root}{paths.UNFINISHED_RUNS}/{container}"
        os.symlink(f"../{job}/{run}", link)
        files.sync_folder_of(link)
    except OSError as error:
        raise files.write_error(folder, error) from error
    _link_log(root, data_root, container)
    return True


def allow_locked_memory() -> None:
    """InfiniBand cannot register memory under containerd's usual limit.

    A limit in the service would fail the job on a node that may not raise it, as in an LXC container. So we raise what
    the container inherits from this process, as far as we can. Its own --ulimit still decides.
    """
    import resource

    for limit in (resource.RLIM_INFINITY, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]):
        try:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
            return
        except (OSError, ValueError):
            continue


def boot_id() -> str:
    return files.read(paths.BOOT_ID, limits.KIB).decode().strip()


def _link_log(root: str, data_root: str, container: str) -> None:
    """Docker deletes a log with its container. The monitor may not write there, so old links are removed here."""
    link = linked_log(data_root, container)
    folder = os.path.dirname(link)
    for name in files.names_in(folder):
        if not os.path.exists(f"{root}{paths.UNFINISHED_RUNS}/{name}"):
            files.remove(f"{folder}/{name}")
    try:
        files.make_folder(folder, 0o700)
        os.link(docker_log(data_root, container), link)
    except OSError:
        pass  # the monitor then reads the log for as long as Docker keeps it
