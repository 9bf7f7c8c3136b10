"""`doctor` against a stand-in API, which can play any engine version and cgroup driver."""

import json

import pytest

from swarmhook.base import paths
from swarmhook.engine import client
from swarmhook.node import inventory

from ..support import api, gpus
from ..support.dockerd import running_dockerd
from ..support.machine import NVIDIA_RUNTIME


def doctor(node, running=None, **info):
    """What each check says. `running` is the daemon.json that Docker started with, if not the present one."""
    daemon = node.daemon if node.path(paths.DAEMON_JSON).exists() else {}
    with api.serve(node.folder / "docker.sock", info=api.info_after_reading(running or daemon, **info)):
        result = node.cli("doctor", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["healthy"])
    found = {}
    for finding in report["checks"]:
        found[finding["check"]] = (
            found.get(finding["check"], "") + f"{finding['status']}: {finding['message']}; {finding['fix']}\n"
        )
    return found


def toolkit(node, version):
    node.install(NVIDIA_RUNTIME, f"#!/bin/sh\necho NVIDIA Container Runtime version {version}\necho runc version 1.1\n")


def test_everything_can_be_ok(node):
    node.configure("--unreserved", "deny")
    toolkit(node, "1.20.0")
    assert all(text.startswith("ok: ") for text in doctor(node).values())


@pytest.mark.parametrize(
    ("path", "content", "check", "expected"),
    [
        (
            "/proc/driver/nvidia/version",
            "NVRM version: Kernel Module  535.183.01  Sun",
            "driver",
            "fail: the driver's library is 550.54.15",
        ),
        ("/proc/sys/kernel/osrelease", "5.15.1-microsoft-standard-WSL2", "platform", "warn: this is WSL2"),
        ("/etc/nv_tegra_release", "# R36", "platform", "warn: this is a Jetson"),
        ("/etc/cdi/nvidia-old.yaml", "cdiVersion: [", "cdi", "warn: a spec is not used"),
        (paths.RUNTIME_FRONT, "#!/bin/sh\n", "front", "fail: "),
        (paths.CONFIG, 'swarm-resource = ["A"]', "settings", "fail: swarm-resource is an array"),
        (paths.CONFIG, '[swarmhook]\nunreserved = "deny"', "front", "warn: "),
        (paths.DAEMON_JSON, '{"node-generic-resource": []}', "daemon.json", "fail: dockerd ignores"),
        (paths.DAEMON_JSON, '{"node-generic-resources": ["gpu_fast=2"]}', "variables", "warn: gpu_fast=2 names no"),
        (paths.DAEMON_JSON, '{"node-generic-resources": ["gpu=4"]}', "advertised", "fail: Docker is set to advertise"),
    ],
)
def test_findings_from_files(node, path, content, check, expected):
    node.write(path, content)
    assert doctor(node)[check].startswith(expected)


def test_an_advertised_card_that_is_now_partitioned(node):
    node.plug(gpus.partitioned_a100s(1))
    node.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"gpu={node.cards[0].uuid}"]}))
    assert "is a card in MIG mode" in doctor(node)["advertised"]


@pytest.mark.parametrize(
    ("version", "words"),
    [("1.11.0", "only one name"), ("1.18.2", "ignores swarm"), ("1.19.1", "comments out"), ("1.20.0-rc.1", "ok: ")],
)
def test_toolkit_versions(node, version, words):
    toolkit(node, version)
    node.edit_config(top='swarm-resource = "DOCKER_RESOURCE_GPU"')
    assert words in doctor(node)["toolkit"]


def test_a_reload_takes_only_mig_slices_from_the_legacy_hook(node):
    toolkit(node, "1.17.8")
    node.path("/etc/cdi/nvidia.json").unlink()
    assert doctor(node, CgroupDriver="systemd")["cgroups"].startswith("ok")
    node.plug(gpus.partitioned_a100s(1))
    assert "takes MIG slices" in doctor(node, CgroupDriver="systemd")["cgroups"]
    assert doctor(node, CgroupDriver="cgroupfs")["cgroups"].startswith("ok")
    toolkit(node, "1.19.0")
    assert doctor(node, CgroupDriver="systemd")["cgroups"].startswith("ok")


def test_a_hook_install_that_has_come_apart(node):
    node.configure("--hook")
    toolkit(node, "1.13.1")
    node.write(paths.CONFIG, node.read(paths.CONFIG).replace("legacy", "auto"))
    found = doctor(node, CgroupDriver="systemd")
    assert found["cgroups"].startswith("warn: in a --hook install")
    assert found["runtime"].startswith("fail: the toolkit's mode is 'auto'") and found["toolkit"].startswith("fail")


def test_another_machines_daemon_is_not_compared_with_these_files(node):
    assert doctor(node, Name="elsewhere", DefaultRuntime="runc")["docker"].startswith("skip")


def test_a_silent_daemon_stops_no_other_check(node, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.2)
    with api.serve(node.folder / "docker.sock", info=None):
        result = node.cli("doctor")
    assert result.exit_code == 1 and "did not answer" in " ".join(result.stdout.split()) and "ok   cdi" in result.stdout


def test_a_reset_default_runtime_is_not_put_into_effect_by_the_advice(node):
    running = api.info_after_reading(node.daemon)
    node.write(paths.DAEMON_JSON, json.dumps({**node.daemon, "default-runtime": "nvidia"}))
    with api.serve(node.folder / "docker.sock", info=running):
        checks = json.loads(node.cli("doctor", "--json").stdout)["checks"]
    fixes = {finding["check"]: finding["fix"] for finding in checks if finding["status"] == "fail"}
    assert list(fixes) == ["runtime", "docker"] and all("swarmhook configure" in fix for fix in fixes.values())


@pytest.mark.parametrize("place", ["top", "bottom"])
def test_a_choice_outside_its_table_is_noticed(node, place):
    node.edit_config(**{place: 'unreserved = "deny"'})
    assert doctor(node)["settings"].startswith("fail: unreserved sits ")
    assert "move it directly under [swarmhook]" in node.configure().stderr


def test_exclusions_that_have_no_effect(node):
    node.configure("--no-counts")
    node.set_choice('exclude = [0, "T4"]')
    found = doctor(node)["coverage"]
    assert "GPU 0 (Tesla T4) is excluded but still advertised" in found and "'T4', which names no GPU" in found


def test_no_color_is_honoured(machine):
    assert "\x1b[" in machine.cli("doctor", color=True).stdout
    machine.env["NO_COLOR"] = "1"
    assert "\x1b[" not in machine.cli("doctor", color=True).stdout


def test_a_manager_with_no_gpu_is_healthy_until_a_card_is_on_its_bus(machine):
    found = doctor(machine)
    assert list(found) == ["driver", "docker", "engine"]
    assert all(text.startswith("ok: ") and "install" not in text for text in found.values())

    machine.write("/sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
    machine.write("/sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")
    assert doctor(machine)["driver"].startswith("fail: NVML does not load")


def test_a_node_with_no_uvm_is_told_how_to_make_it(node):
    node.path("/dev/nvidia-uvm").unlink()
    found = doctor(node)["uvm"]
    assert found.startswith("fail: ") and "nvidia-modprobe -u" in found


def test_a_slow_driver_is_told_of_persistence_mode(node, monkeypatch):
    monkeypatch.setattr(inventory, "SLOW_SECONDS", -1)
    node.set_facts("0 persistence 0")
    found = doctor(node)["driver"]
    assert found.startswith("warn: ") and "nvidia-persistenced" in found


def test_resources_that_are_given_as_flags(node):
    running = node.daemon
    flags = " ".join(f"--node-generic-resource {entry}" for entry in node.resources)
    node.write("/etc/systemd/system/docker.service", f"[Service]\nExecStart=/usr/bin/dockerd {flags}\n")
    in_file = {key: value for key, value in running.items() if key != "node-generic-resources"}
    node.write(paths.DAEMON_JSON, json.dumps(in_file))
    found = doctor(node, running)
    assert found["advertised"].startswith("ok: gpu_t4: 2 GPUs; gpu_l4: 1 GPU")
    assert found["coverage"].startswith("ok") and found["docker"].startswith("ok")


def test_remapped_users_break_the_cdi_hooks(node):
    toolkit(node, "1.20.0")
    assert doctor(node, SecurityOptions=["name=userns"])["userns"].startswith("fail: Docker runs with userns-remap")
    node.edit_config(bottom='[nvidia-container-runtime]\nmode = "legacy"')
    assert doctor(node, SecurityOptions=["name=userns"])["userns"].startswith("ok")


def test_a_bad_value_that_only_configure_acts_on(node):
    node.set_choice("share = 0")
    found = doctor(node)
    assert found["settings"].startswith("fail: ") and "share" in found["settings"]
    assert found["injection"].startswith("ok")


def test_a_memory_limit_that_cannot_be_enforced(node):
    node.configure("--share", "6GB")
    node.set_choice("limit-memory = true")
    found = doctor(node)["limits"]
    assert found.startswith("fail: tasks are not held to their share, because memory limits need driver 615")


@pytest.mark.parametrize("fault", ["unreadable", "gone", "withdrawn", "unnoticed"])
def test_one_bad_card_is_a_failure_that_needs_no_restart_of_docker(node, fault):
    if fault == "unreadable":
        node.set_facts("1 lost")
    elif fault == "gone":
        node.plug([node.cards[0], node.cards[2]])
    elif fault == "withdrawn":
        record = {node.cards[1].uuid: {"reason": "Xid 79", "since": 5}}
        node.write(paths.STATE + "/failures.json", json.dumps({"format": 1, "gpus": record}))
    else:
        node.set_facts("1 recovery 1")
    found = doctor(node)
    assert [check for check, text in found.items() if text.startswith("fail")] == ["health"]
    advice = {"unreadable": "--gpu-reset -i 1", "gone": "lspci", "withdrawn": "uncordon 1", "unnoticed": "cordon 1"}
    assert advice[fault] in found["health"]
    assert "restart" not in "".join(found.values())


def test_a_card_that_was_just_excluded_needs_no_restart_of_docker(node):
    running = node.daemon
    with running_dockerd(node):
        node.configure("--exclude", "0")
    assert doctor(node, running)["docker"].startswith("ok")
    assert doctor(node, running)["coverage"].startswith("ok")
    node.configure("--share", "2")
    assert doctor(node, running)["docker"].startswith("fail: a restart is pending")


def test_only_a_verdict_that_is_not_understood_leaves_health_unknown(node):
    node.set_facts("0 recovery 99", "1 unsupported recovery", "2 recovery 99")
    assert doctor(node)["health"].startswith("skip: health unknown for GPUs 0 and 2: ")


def test_new_labels_are_called_a_node_update(node):
    found = doctor(node, Labels=[])["docker"]
    assert found.startswith("fail: a reload is pending") and "node update" in found and "stops no task" not in found
