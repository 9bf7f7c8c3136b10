"""Whether `systemctl daemon-reload` would take GPUs from running containers.

Under Docker's systemd cgroup driver, a reload sets each container's devices back to those that runc told systemd of.
"""

import re
from collections.abc import Iterator

from swarmhook.node import access, occupants
from swarmhook.node.access import Access
from swarmhook.runtime import cdi, files, ids, paths
from swarmhook.runtime.errors import listed

from . import delivery
from .facts import Facts
from .findings import Finding, ok, warn

_RELOAD = "'systemctl daemon-reload'"
_SCOPES = "/run/systemd/transient"


def daemon_reload(facts: Facts) -> Iterator[Finding]:
    driver = facts.local_info().get("CgroupDriver")
    if driver != "systemd":
        yield ok(f"with Docker's {driver} driver, {_RELOAD} leaves containers alone")
        return
    if finding := _exposed_setup(facts):
        yield finding
    yield from _exposed_containers(facts)
    yield ok(f"tasks keep their GPUs through {_RELOAD}")


def _exposed_setup(facts: Facts) -> Finding | None:
    """NVIDIA's hook allows devices behind runc's back. swarmhook's runtime tells runc of whole cards itself."""
    if not delivery.injects_by_hook(facts):
        return None
    make_spec = f"make a CDI spec with '{cdi.GENERATE}'"
    if facts.config().choices.hook:
        fix = f"run 'sudo swarmhook configure --no-hook --restart', and {make_spec}"
        return warn(f"in a --hook install, {_RELOAD} takes the GPUs from running tasks", fix)
    if any(device["parent"] for device in facts.ready):
        fix = f'{make_spec}, and have mode = "auto" in {paths.CONFIG}'
        return warn(f"NVIDIA's legacy hook injects the GPUs, so {_RELOAD} takes MIG slices from running tasks", fix)
    return None


def _exposed_containers(facts: Facts) -> Iterator[Finding]:
    leases = facts.node.leases()
    holders = {lease["container"] for lease in leases}
    names = {entry["Id"]: occupants.identify(entry).short_name for entry in facts.containers}
    by_flag, others = [], []
    for each in access.of_running_containers(facts.node, leases):
        name = names.get(each.container, each.container[:12])
        if each.by_hook and each.container not in holders:
            by_flag.append(name)
        elif each.by_hook or _is_unknown_to_systemd(facts, each):
            others.append(name)
    if by_flag:
        fix = f"start such a container with -e {ids.ANY_GPU}=1 in place of --gpus, or add its nodes with --device"
        yield warn(f"{_RELOAD} takes the GPUs from {listed(sorted(by_flag))}, which NVIDIA's hook served", fix)
    if others:
        fix = "start each again when you can, after any other fix of this check"
        yield warn(f"{_RELOAD} takes the GPUs from {listed(sorted(others))}, since systemd was not told of them", fix)


def _is_unknown_to_systemd(facts: Facts, each: Access) -> bool:
    """Some runc versions leave out a device that had no link in /dev/char at the start. A later link is no help."""
    scope = f"{_SCOPES}/docker-{each.container}.scope"
    drop_ins = [f"{scope}.d/{name}" for name in files.names_in(f"{facts.root}{scope}.d")]
    unit = "\n".join(facts.host_file(path) for path in (scope, *drop_ins))
    allowed = set(re.findall(r"^DeviceAllow=(\S+)", unit, re.M))
    if not allowed:
        return False
    for number in each.numbers:
        major = number.partition(":")[0]
        if not allowed & {f"/dev/char/{number}", f"char-{major}"}:
            return True
    return False
