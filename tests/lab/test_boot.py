"""The package's units on real systemd: reloads, reboots, and NVIDIA's own unit beside them."""

import json

import pytest

from swarmhook.base import paths

from ..support import gpus
from . import driver
from .host import CDI_SPEC, wait_for
from .swarm import Swarm, on_each

RTX, T4, L4 = gpus.rtx3080(0), gpus.t4(1), gpus.l4(0)
REFRESH, WAIT, NVIDIAS = "swarmhook-refresh.service", "swarmhook-cdi-wait.service", "nvidia-cdi-refresh.service"
# It takes its time, so that anything which is not ordered after it comes first.
NVIDIAS_UNIT = """
[Unit]
After={after}

[Service]
Type=oneshot
ExecStart=sleep {seconds}
ExecStart=install -D -m 644 /etc/lab/nvidia.yaml {spec}

[Install]
WantedBy=multi-user.target
"""


def property_of(node, unit, name):
    return node.run(f"systemctl show --property {name} --value {unit}")


def add_nvidias_unit(node, after="", seconds=2):
    node.write(f"/etc/systemd/system/{NVIDIAS}", NVIDIAS_UNIT.format(after=after, seconds=seconds, spec=CDI_SPEC))
    node.run(f"systemctl enable {NVIDIAS}")


def shorten_the_limit(node, unit, shipped):
    assert property_of(node, unit, "TimeoutStartUSec") == shipped
    node.write(f"/etc/systemd/system/{unit}.d/sooner.conf", "[Service]\nTimeoutStartSec=5\n")


def wait_for_docker(node):
    """Without a call to Docker, whose socket would start it."""
    wait_for(lambda: property_of(node, "docker", "ActiveState") == "active", "Docker to start at boot")


@pytest.fixture
def node(lab, deb):
    (node,) = lab.bare(a=[T4])
    node.run(f"dpkg -i {deb} && swarmhook configure")
    node.start_docker()
    return node


def test_a_service_keeps_its_gpu_over_a_daemon_reload_and_returns_on_a_swapped_card(lab, deb):
    a, b = nodes = lab.bare(a=[RTX], b=[T4, L4])
    on_each(nodes, lambda node: node.run(f"dpkg -i {deb}"))
    swarm = Swarm(nodes)
    on_each(nodes, lambda node: node.run("swarmhook configure --restart"))
    assert b.run("docker info -f '{{.CgroupDriver}} {{.CgroupVersion}}'") == "systemd 2"
    swarm.service("t4", "gpu_t4=1")
    swarm.service("rtx", "gpu_rtx3080=1")
    task = b.wait_for_task("t4")
    assert a.gpus_of(a.wait_for_task("rtx")) == [RTX.node]
    assert b.gpus_of(task) == [T4.node]
    assert b.openable_in(task) == {T4.node, *driver.CONTROL_NODES}
    assert b.report("doctor")["healthy"]

    b.run("systemctl daemon-reload")
    assert b.gpus_of(task) == [T4.node]
    assert b.openable_in(task) == {T4.node, *driver.CONTROL_NODES}

    new_card = gpus.t4(2, "new")
    b.plug([new_card, L4])
    b.reboot()
    assert property_of(b, REFRESH, "Result") == "success"
    task = b.wait_for_task("t4")
    assert b.gpus_of(task) == [new_card.node]
    assert b.openable_in(task) == {new_card.node, *driver.CONTROL_NODES}


def test_a_boot_unit_that_fails_or_hangs_changes_nothing_and_docker_starts(node):
    before = json.loads(node.read(paths.DAEMON_JSON))

    def result_of_a_boot():
        node.reboot()
        wait_for_docker(node)
        assert node.run("docker run --rm plain echo fine") == "fine"
        assert json.loads(node.read(paths.DAEMON_JSON)) == before
        return property_of(node, REFRESH, "Result")

    node.plug([T4], fault=9)  # the driver is not loaded yet
    assert result_of_a_boot() == "exit-code"
    node.plug([])
    assert result_of_a_boot() == "exit-code"
    node.plug([L4])
    node.set_facts("* hang")
    shorten_the_limit(node, REFRESH, shipped="1min 30s")
    assert result_of_a_boot() == "timeout"


@pytest.mark.parametrize("after", ["", "multi-user.target"], ids=["toolkit 1.18 and 1.20", "toolkit 1.19.0"])
def test_docker_and_the_boot_unit_start_after_nvidias_spec_with_no_cycle(node, after):
    add_nvidias_unit(node, after)

    def check_a_boot(*later_units):
        node.reboot()
        wait_for_docker(node)
        # A cycle is reported before the journal runs. It shows as a unit that systemd never started.
        assert node.run("systemctl is-system-running") == "running"
        spec_written = int(property_of(node, NVIDIAS, "ExecMainExitTimestampMonotonic"))
        for unit in later_units:
            assert 0 < spec_written <= int(property_of(node, unit, "ExecMainStartTimestampMonotonic")), unit

    check_a_boot("docker.service", REFRESH)
    node.run("swarmhook configure --no-monitor")
    check_a_boot("docker.service")
    assert node.gpus_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda") == [T4.node]


def test_docker_starts_though_nvidias_unit_hangs(node):
    add_nvidias_unit(node, seconds="infinity")
    shorten_the_limit(node, WAIT, shipped="1min")
    node.power_off()
    node.power_on()
    wait_for_docker(node)
    assert property_of(node, WAIT, "Result") == "timeout"
    assert node.run("docker run --rm plain echo fine") == "fine"


def test_nvidias_unit_is_not_run_where_it_was_turned_off(node):
    add_nvidias_unit(node)
    node.run(f"systemctl disable {NVIDIAS}")
    node.reboot()
    wait_for_docker(node)
    assert node.attempt(f"test -e {CDI_SPEC}").returncode == 1
    assert node.run("systemctl is-system-running") == "running"


def test_a_mig_manager_that_waits_for_docker_does_not_stop_the_boot(node):
    unit = "[Service]\nType=oneshot\nExecStart=systemctl start docker\n[Install]\nWantedBy=multi-user.target\n"
    node.write("/etc/systemd/system/nvidia-mig-manager.service", unit)
    node.run("systemctl enable nvidia-mig-manager")
    shipped = node.read(f"/usr/lib/systemd/system/{WAIT}")
    node.write(f"/usr/lib/systemd/system/{WAIT}", shipped.replace("timeout 55", "timeout 3"))
    node.reboot()
    wait_for_docker(node)
    assert [property_of(node, each, "Result") for each in (REFRESH, "nvidia-mig-manager")] == ["success"] * 2
