"""The releases of Docker that put each fault of swarm's bookkeeping right."""

import re

UUIDS_WORK_FROM = "23.0.2"
COUNTS_WORK_FROM = "25.0.3"
FORGETS_FINISHED_JOBS_FROM = "29.6"


def is_before(version: str, release: str) -> bool:
    """A version that cannot be read is taken to be recent."""
    return bool(_numbers(version)) and _numbers(version) < _numbers(release)


def _numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?", version)
    return tuple(map(int, match.groups("0"))) if match else ()
