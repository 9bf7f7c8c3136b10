"""Any device in a service. /dev/fuse and /dev/net/tun are the kernel's own."""

import json
import os

import pytest

from ..support import devices, gpus, skips
from . import driver, monitors
from .host import wait_for
from .swarm import Swarm, on_each

REAL = {"/dev/fuse": (10, 229), "/dev/net/tun": (10, 200)}
SERIAL = "/dev/serial/by-id/usb-Meter_1-if00"
METER = f"{SERIAL}:/dev/ttyACM0"
# It mounts a file system and answers the kernel's first request, or makes an interface and takes a packet from it.
USER = r"""
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

static char buffer[1 << 18];

static int use_fuse(void) {
    int device = open("/dev/fuse", O_RDWR);
    snprintf(buffer, sizeof buffer, "fd=%d,rootmode=40000,user_id=0,group_id=0", device);
    if (device < 0 || mount("test", "/bin", "fuse", 0, buffer)) return perror("fuse"), 1;
    int is_init = read(device, buffer, sizeof buffer) > 0 && ((struct fuse_in_header *)buffer)->opcode == FUSE_INIT;
    close(device);
    umount2("/bin", MNT_DETACH);
    return !is_init;
}

static int use_tun(void) {
    struct ifreq request = {.ifr_name = "tun0", .ifr_flags = IFF_TUN | IFF_NO_PI};
    struct sockaddr_in peer = {AF_INET, htons(9), {inet_addr("192.0.2.2")}};
    int device = open("/dev/net/tun", O_RDWR);
    if (device < 0 || ioctl(device, TUNSETIFF, &request)) return perror("tun"), 1;
    if (system("ip address add 192.0.2.1/24 dev tun0 && ip link set tun0 up")) return 1;
    sendto(socket(AF_INET, SOCK_DGRAM, 0), "hello", 5, 0, (struct sockaddr *)&peer, sizeof peer);
    alarm(10);
    for (int size; (size = read(device, buffer, sizeof buffer)) >= 5;)
        if (!memcmp(buffer + size - 5, "hello", 5)) return 0;
    return 1;
}

int main(int count, char **words) { return strcmp(words[1], "fuse") ? use_tun() : use_fuse(); }
"""


def simulated(node, path, minor):
    node.run(f"mkdir -p {os.path.dirname(path)} && mknod -m 660 {path} c {driver.CAPS_MAJOR} {minor}")
    return {"path": path}


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    if not all(map(os.path.exists, REAL)):
        pytest.skip(f"{skips.CANNOT_BE_HAD}: this machine lacks {' or '.join(REAL)}")
    mixed, plain = nodes = module_lab.bare(mixed=[gpus.t4(0)], plain=[])
    for node in nodes:
        node.real_devices = list(REAL.values())
        node.reboot()
        node.install_swarmhook()
        for path, (major, minor) in REAL.items():
            node.run(f"mkdir -p {os.path.dirname(path)} && mknod -m 600 {path} c {major} {minor}")
        node.run("mkdir /opt/bin && cc -static -x c -o /opt/bin/use -", USER)
    mixed.install_toolkit()
    intel = {"card0": [simulated(mixed, "/dev/dri/card0", 900), simulated(mixed, "/dev/dri/renderD128", 901)]}
    mixed.write("/run/cdi/intel.com-gpu.json", json.dumps(devices.intel_spec(intel)))
    mixed.run("swarmhook configure --device tun=/dev/net/tun --share tun=8 --device gpu_arc=intel.com/gpu=card0")

    plain.remove_driver()
    cards = [[simulated(plain, f"/dev/dri/renderD{minor}", minor)] for minor in (128, 129)]
    plain.write("/run/cdi/amd.json", json.dumps(devices.amd_spec(cards, simulated(plain, "/dev/kfd", 1))))
    simulated(plain, "/dev/ttyUSB0", 2)
    plain.run(f"mkdir -p {os.path.dirname(SERIAL)} && ln -s ../../ttyUSB0 {SERIAL}")
    plain.run(f"swarmhook configure --device gpu_mi300=amd.com/gpu --device fuse=/dev/fuse --device meter={METER}")
    swarm = Swarm(nodes)
    on_each(nodes, monitors.turn_on)
    return swarm


@pytest.fixture
def swarm(module_swarm):
    yield module_swarm
    module_swarm.remove_users_services()
    wait_for(lambda: not any(node.holders() for node in module_swarm.nodes), "the devices to be free")


def test_a_task_really_uses_fuse_on_a_node_without_nvidias_software_and_keeps_it(swarm):
    _, plain = swarm.nodes
    swarm.service("mounter", "fuse=1", options="--cap-add SYS_ADMIN --mount type=bind,src=/opt/bin,dst=/opt/bin")
    container = plain.wait_for_task("mounter")

    plain.run("systemctl daemon-reload")

    plain.run(f"docker exec {container} /opt/bin/use fuse")
    plain.run(f"docker exec --user 1234 {container} sh -c ': <>/dev/fuse'")
    assert plain.attempt("docker run --rm plain sh -c 'mknod /dev/fuse c 10 229 && : <>/dev/fuse'").returncode
    assert {check["status"] for check in plain.report("doctor")["checks"]} == {"ok"}


def test_a_job_really_uses_tun_beside_its_gpu(swarm):
    mixed, _ = swarm.nodes
    flags = "--reserve tun=1 --cap-add NET_ADMIN -v /opt/bin:/opt/bin"
    assert mixed.run(f"swarmhook job run {flags} cuda sh -c '/opt/bin/use tun && ls /dev/nvidia?'") == "/dev/nvidia0"


def test_other_vendors_cards_go_one_to_a_task_and_bring_no_nvidia_gpu(swarm):
    mixed, plain = swarm.nodes
    swarm.service("amd", "gpu_mi300=1", options="--replicas 2")
    given = [plain.run(f"docker exec {each} ls /dev/kfd /dev/dri").split() for each in plain.wait_for_tasks("amd", 2)]
    assert sorted(given) == [["/dev/kfd", "/dev/dri:", f"renderD{minor}"] for minor in (128, 129)]

    said = mixed.run("swarmhook job run --kind gpu_arc cuda sh -c 'ls /dev/dri; ls /dev | grep -c nvidia; true'")
    assert said.split() == ["card0", "renderD128", "0"]


def test_tasks_wait_for_an_unplugged_device(swarm):
    mixed, plain = swarm.nodes
    plain.run("rm /dev/ttyUSB0")
    wait_for(lambda: monitors.placeholders(mixed) == ["Running"], "a placeholder")
    swarm.service("reader", "meter=1", options="--restart-condition none")
    wait_for(lambda: f"{METER} has failed" in json.dumps(mixed.report("explain reader")), "the reason")

    simulated(plain, "/dev/ttyUSB1", 3)
    plain.run(f"ln -sf ../../ttyUSB1 {SERIAL}")

    assert plain.run(f"docker exec {plain.wait_for_task('reader')} stat -c %T /dev/ttyACM0") == "3"

    simulated(plain, "/dev/ttyUSB2", 4)
    plain.run(f"ln -sf ../../ttyUSB2 {SERIAL}; rm /dev/ttyUSB1")
    advice = "restart it with 'docker service update --force reader'"
    wait_for(lambda: advice in mixed.run("swarmhook status --all"), "the advice")
