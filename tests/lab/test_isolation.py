"""A node cannot act on the machine that runs it. These tests look at its powers, and never try to use them."""

import os
from pathlib import Path

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from . import cgroups

# The kernel's own numbers: a file by its handle, modules, raw I/O, reboot, the clock, and the kernel's log.
FORBIDDEN_CAPABILITIES = (2, 16, 17, 22, 25, 34)
NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "uts")
UNUSED_MAJOR = 602  # no driver can have it


@pytest.fixture(scope="module", params=["cgroup v2", "cgroup v1"])
def node(request, module_lab):
    (node,) = module_lab.bare(cgroup_v1=request.param == "cgroup v1", a=[gpus.t4(0)])
    node.start_docker()
    return node


def test_no_process_can_reboot_load_modules_or_set_the_clock(node):
    container = node.start("--privileged plain")
    bounds = node.run("grep --no-filename --no-messages CapBnd /proc/[0-9]*/status | cut -f2").split()
    bounds.append(node.run(f"docker exec {container} grep CapBnd /proc/self/status | cut -f2"))
    assert len(bounds) > 5
    for bound in bounds:
        assert [number for number in FORBIDDEN_CAPABILITIES if int(bound, 16) >> number & 1] == []


def test_it_shares_no_namespace_with_the_machine(node):
    ours = {os.readlink(f"/proc/self/ns/{name}") for name in NAMESPACES}
    theirs = set(node.run(f"readlink /proc/{{1,self}}/ns/{{{','.join(NAMESPACES)}}}").split())
    assert len(theirs) == len(NAMESPACES) and not theirs & ours
    assert node.run("ip route show default") == ""


def test_the_kernels_settings_and_the_machines_folders_are_read_only(node, tmp_path):
    (tmp_path / "note").write_text("seen")
    assert node.read(tmp_path / "note") == "seen"
    kernel = ["/sys/kernel", "/proc/sys/kernel", "/proc/sys/vm", "/proc/sys/fs", "/proc/sysrq-trigger", "/proc/irq"]
    for path in [*filter(os.path.exists, kernel), REPOSITORY, tmp_path, "/opt/lab/docker"]:
        assert node.run(f"findmnt --noheadings --output VFS-OPTIONS --target {path} | tail -n 1").startswith("ro,"), (
            path
        )


def test_all_that_it_can_write_is_its_own(node):
    writable = set()
    for line in node.read("/proc/1/mountinfo").splitlines():
        fields, source = (part.split() for part in line.split(" - "))
        if fields[5].startswith("rw") and source[0] not in ("cgroup", "cgroup2"):
            writable.add(fields[2])
    machines = {line.split()[2] for line in Path("/proc/self/mountinfo").read_text().splitlines() if "nsfs" not in line}
    assert writable and not writable & machines
    # The top of its cgroups is a branch of the machine's.
    assert f"/{node.folder.parent.name}-a/" in Path(f"/proc/{node.pid}/cgroup").read_text().splitlines()[-1]


def test_it_can_open_no_device_but_harmless_and_simulated_ones(node):
    assert node.run("find /dev -type b -o -name kmsg -o -name mem -o -name console -o -name 'rtc*'") == ""
    assert node.run("[ ! -e /proc/kmsg ] || [ /proc/kmsg -ef /dev/null ] && echo masked") == "masked"
    for kind in "bc":
        script = f"mknod /dev/unused-{kind} {kind} {UNUSED_MAJOR} 0 && cat /dev/unused-{kind}"
        assert "not permitted" in node.attempt(f"{script}; rm /dev/unused-{kind}").stderr
        assert "not permitted" in node.attempt(f"docker run --rm --privileged plain sh -c '{script}'").stderr


def test_its_memory_processes_and_disks_are_limited(node):
    assert (node.limit_on("memory"), node.limit_on("pids")) == (cgroups.MOST_MEMORY, cgroups.MOST_THREADS)
    pid = node.run(f"docker inspect --format '{{{{.State.Pid}}}}' {node.start('plain')}")
    assert ".." not in node.read(f"/proc/{pid}/cgroup")  # which would lead out of the node's own branch
    sizes = node.run("df --block-size 1 --output=size / /run /tmp /dev /dev/shm /var/lib/docker | tail -n +2").split()
    assert all(int(size) < cgroups.MOST_MEMORY for size in sizes)


def test_it_runs_none_of_the_machines_units(node):
    services = node.run("systemctl list-units --type service --plain --no-legend | cut -d' ' -f1").split()
    assert sorted(services) == ["containerd.service", "dbus.service", "docker.service", "systemd-journald.service"]
    assert node.run("systemctl list-units --type timer --no-legend") == ""
