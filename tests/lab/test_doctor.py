"""doctor and status, with each fault caused on a real swarm."""

import json
import os
import re

import pytest

from swarmhook.base import paths

from ..support import gpus
from .host import CDI_SPEC

RTX, T4, L4 = gpus.rtx3080(0), gpus.t4(0), gpus.l4(1)
CONFIG, DAEMON, FRONT = paths.CONFIG, paths.DAEMON_JSON, paths.RUNTIME_FRONT
DROP_IN = "/run/systemd/system/docker.service.d"


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return module_lab.swarm("--no-counts --unreserved deny", a=[RTX], b=[T4, L4])


def findings(node, *statuses, options=""):
    return [finding for finding in node.report(f"doctor {options}")["checks"] if finding["status"] in statuses]


def test_a_healthy_node_passes_and_is_left_as_it_was(swarm):
    b = swarm.nodes[1]
    listing = "find /etc/docker /etc/nvidia-container-runtime /run/swarmhook /var/lib/swarmhook -printf '%p %T@\\n'"
    before = b.run(listing)
    text = b.run("swarmhook doctor")
    assert b.run(listing) == before
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert findings(b, "warn", "fail", "skip") == []


FAULTS = [
    ("sed -i '1s/ 0$/ 9/' /etc/simulated-gpus", "fail", "driver", "Driver Not Loaded"),
    ("sed -i '1s/ 0$/ 18/' /etc/simulated-gpus", "fail", "driver", "version mismatch"),
    (f"echo '[broken' >>{CONFIG}", "fail", "settings", "is not valid TOML"),
    (f"printf '[table]\\nswarm-resources = \"X\"\\n' >>{CONFIG}", "fail", "settings", "sits inside [table]"),
    (f"sed -i s/^unreserved/unreserverd/ {CONFIG}", "fail", "settings", "rename it to unreserved"),
    (f"sed -i s/,DOCKER_RESOURCE_GPU_L4// {CONFIG}", "fail", "variables", "DOCKER_RESOURCE_GPU_L4 is not in"),
    (f"sed -i /{L4.uuid}/d /etc/simulated-gpus", "fail", "health", "the driver no longer lists it"),
    (f"sed -i 's/gpu_l4={L4.uuid}/gpu_t4=1/' {DAEMON}", "fail", "daemon.json", "none may be a number"),
    (f"sed -i s/labels/lables/ {DAEMON}", "fail", "daemon.json", "lables"),
    (f'sed -i \'s/"swarmhook"$/"swarmhook",/\' {DAEMON}', "fail", "daemon.json", "remove the comma"),
    (f'sed -i \'s/runtime": "swarmhook/runtime": "nvidia/\' {DAEMON}', "fail", "runtime", "nvidia-ctk"),
    (
        f"mv {FRONT} {FRONT}.new; cp {FRONT}.new {FRONT}; sed -i 's|^python=.*|python=/gone|' {FRONT}",
        "fail",
        "front",
        "/gone",
    ),
    (f"rm {FRONT}", "fail", "front", "is missing"),
    ("swarmhook configure --share 2", "fail", "docker", "a restart is pending"),
    (f"sed -i s/nvidiactl/nvidia-gone/ {CDI_SPEC}", "fail", "cdi", "/dev/nvidia-gone is gone"),
    (f"sed -i s/nvidia1/nvidia0/ {CDI_SPEC}", "fail", "cdi", "but that GPU is /dev/nvidia1"),
    (f"rm {CDI_SPEC}; sed -i 's/^format = 3/inject = \"cdi\"/' {CONFIG}", "fail", "injection", "cdi generate"),
    ("echo 'GPU-0000|Tesla T4|15360|2|-1|0|0' >>/etc/simulated-gpus", "warn", "coverage", "neither advertised nor"),
    (f"sed -i 's/gpu_l4={L4.uuid}/gpu_l4={T4.uuid}/' {DAEMON}", "warn", "coverage", "under gpu_t4 and gpu_l4"),
    (f"sed -i s/{T4.uuid}/{T4.uuid[:12]}/ {DAEMON}", "warn", "advertised", f"is short for {T4.uuid}"),
    (f"echo 'inject = \"cdi\"' >>{CONFIG}", "fail", "settings", "move it directly under [swarmhook]"),
    (f"sed -i 's/^format = 3/exclude = [0]/' {CONFIG}", "warn", "coverage", "excluded but still advertised"),
    (f"sed -i 's/^format = 3/exclude = [7]/' {CONFIG}", "warn", "coverage", "names no GPU in this machine"),
    (f"sed -i 's/gpu_l4={L4.uuid}/gpu_fast=1/' {DAEMON}", "warn", "variables", "gpu_fast=1 names no model"),
    (f"sed -i 's/gpu_l4={L4.uuid}/gpu_l4=2/' {DAEMON}", "fail", "advertised", "lists only 1 GPU of that kind"),
    (f"sed -i s/generic-resources/generic-resource/ {DAEMON}", "fail", "daemon.json", "dockerd ignores"),
    (f"sed -i '1i swarm-resource = [\"A\"]' {CONFIG}", "fail", "settings", "swarm-resource is an array"),
    (f"chmod -x {FRONT}", "fail", "front", "is not executable"),
    (f"sed -i s/deny/allow/ {CONFIG}", "warn", "front", "is older than config.toml"),
    ("echo 'cdiVersion: [' >/run/cdi/nvidia-old.yaml", "warn", "cdi", "a spec is not used"),
    (f"swarmhook configure --hook; sed -i s/legacy/auto/ {CONFIG}", "fail", "runtime", "mode is 'auto'"),
    ("swarmhook configure --unreserved allow", "warn", "unreserved", "--unreserved deny"),
]


@pytest.mark.parametrize(("cause", "status", "check", "text"), FAULTS, ids=[f"{f[2]}: {f[3][:24]}" for f in FAULTS])
def test_doctor_names_each_fault_and_its_fix(swarm, cause, status, check, text):
    b = swarm.nodes[1]
    b.run(cause)
    done = b.attempt("swarmhook doctor --json")
    checks = json.loads(done.stdout)["checks"]
    (found,) = (f for f in checks if (f["status"], f["check"]) == (status, check) and text in f["message"] + f["fix"])
    assert found["fix"] and "cgroups" in [finding["check"] for finding in checks]
    assert done.returncode == any(finding["status"] == "fail" for finding in checks)


def test_doctor_sees_a_clashing_drop_in_and_a_faulty_toolkit(swarm):
    b = swarm.nodes[1]
    b.write(f"{DROP_IN}/gpu.conf", "[Service]\nExecStart=\nExecStart=/usr/bin/dockerd --default-runtime=nvidia\n")
    b.run("systemctl daemon-reload")
    b.write("/etc/lab-toolkit-version", "1.18.1")
    found = {finding["check"]: finding["message"] for finding in findings(b, "fail", "warn")}
    b.run(f"rm -r {DROP_IN} /etc/lab-toolkit-version; systemctl daemon-reload")
    assert f"{DROP_IN}/gpu.conf passes --default-runtime" in found["daemon.json"]
    assert "NVIDIA_VISIBLE_DEVICES=none" in found["toolkit"]


@pytest.mark.parametrize(
    ("folder", "file", "content", "status", "text"),
    [
        ("", "/proc/driver/nvidia/version", "NVRM version: Kernel Module  535.183.01  Sun", "fail", "is 535.183.01"),
        ("/proc/sys/kernel", "osrelease", "5.15.1-microsoft-standard-WSL2", "warn", "this is WSL2"),
        ("", "/etc/nv_tegra_release", "# R36", "warn", "this is a Jetson"),
    ],
)
def test_doctor_reads_what_the_kernel_and_the_board_say(lab, folder, file, content, status, text):
    (a,) = lab.nodes(a=[T4])
    a.start_docker()
    if folder:
        a.run(f"mount -t tmpfs tmpfs {folder}")
    a.write(os.path.join(folder, file), content)
    assert any(text in finding["message"] for finding in findings(a, status))


def test_doctor_sees_an_advertised_card_enter_mig_mode(lab):
    cards = gpus.partitioned_a100s(1)
    (a,) = lab.nodes(a=cards)
    a.edit_daemon_json(node_generic_resources=[f"gpu={cards[0].uuid}"])
    a.start_docker()
    assert any(
        f"gpu includes {cards[0].uuid}, which is a card in MIG mode" in finding["message"]
        for finding in findings(a, "fail")
    )


def test_probe_starts_a_container_for_each_free_kind(swarm):
    b = swarm.nodes[1]
    holder = b.start("-e DOCKER_RESOURCE_GPU_L4=1 cuda")

    def probe(image):
        found = findings(b, "ok", "skip", "fail", options=f"--probe {image}")
        return [(finding["status"], finding["message"]) for finding in found if finding["check"] == "probe"]

    assert probe("cuda") == [
        ("ok", "gpu_t4: the container got /dev/nvidia0 (Tesla T4) alone"),
        ("skip", "gpu_l4 has no free GPU"),
    ]
    assert "is not on this node" in probe("absent")[0][1]
    assert "needs CUDA 13.0" in probe("cuda13")[0][1]
    spec = b.cdi_spec()
    for device in spec["devices"]:
        if device["name"] in ("0", T4.uuid):
            device["containerEdits"]["deviceNodes"] = [{"path": "/dev/null"}]
    b.write_cdi_spec(spec)
    assert probe("cuda")[0] == ("fail", "gpu_t4: the container got no GPU in place of /dev/nvidia0")
    assert b.run("docker ps -aq --no-trunc") == holder


def test_status_shows_holders_and_the_cluster(swarm):
    a, b = swarm.nodes
    swarm.service("infer", "gpu_t4=1", options="--replicas 2")
    b.wait_for_task("infer")
    b.start("--name notebook -e DOCKER_RESOURCE_GPU_L4=1 cuda")
    b.refusal_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda")
    text = b.run("swarmhook status")
    assert re.search(
        r"0 +gpu_t4 +Tesla T4 +ready .* 1/1\s+infer\.[12] .*\n1 +gpu_l4 +L4 +ready .* 1/1\s+notebook ", text
    )
    assert "refused" in text and "Cluster" not in text
    cluster = a.report("status")["cluster"]
    assert {"kind": "gpu_t4", "total": 1, "used": 1, "free": 0} in cluster["kinds"]
    assert {"node": "a", "state": "ready", "kind": "gpu_rtx3080", "total": 1, "used": 0, "free": 1} in cluster["nodes"]
    assert [(task["service"], task["wants"]) for task in cluster["waiting"]] == [("infer", {"gpu_t4": 1})]
