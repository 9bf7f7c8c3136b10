"""`doctor` against a stand-in API, which can play any engine version and cgroup driver."""

import json

import pytest

from swarmhook.engine import client
from swarmhook.runtime import paths

from ..support import api, gpus
from ..support.machine import NVIDIA_RUNTIME


def doctor(node, **info):
    with api.serve(node.folder / "docker.sock", info=api.info_after_reading(node.daemon, **info)):
        result = node.cli("doctor", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["healthy"])
    found = {}
    for finding in report["checks"]:
        found[finding["check"]] = found.get(finding["check"], "") + f"{finding['status']}: {finding['message']}\n"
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
            "fail: NVML is 550.54.15",
        ),
        ("/proc/sys/kernel/osrelease", "5.15.1-microsoft-standard-WSL2", "platform", "warn: this is WSL2"),
        ("/etc/nv_tegra_release", "# R36", "platform", "warn: this is a Jetson"),
        ("/etc/cdi/nvidia-old.yaml", "cdiVersion: [", "cdi", "warn: a spec is not used"),
        (paths.RUNTIME_FRONT, "#!/bin/sh\n", "front", "fail: "),
        (paths.CONFIG, 'swarm-resource = ["A"]', "settings", "fail: swarm-resource is an array"),
        (paths.CONFIG, '[swarmhook]\nunreserved = "deny"', "front", "warn: "),
        (paths.DAEMON_JSON, '{"node-generic-resource": []}', "daemon.json", "fail: dockerd ignores"),
        (paths.DAEMON_JSON, '{"node-generic-resources": ["gpu_fast=2"]}', "variables", "warn: gpu_fast=2 names no"),
        (paths.DAEMON_JSON, '{"node-generic-resources": ["gpu=4"]}', "advertised", "fail: gpu=4 promises more"),
    ],
)
def test_findings_from_files(node, path, content, check, expected):
    node.write(path, content)
    assert doctor(node)[check].startswith(expected)


def test_an_advertised_card_that_is_now_partitioned(node):
    node.plug(gpus.partitioned_a100s(1))
    node.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"gpu={node.cards[0].uuid}"]}))
    assert "is a card in MIG mode" in doctor(node)["advertised"]


@pytest.mark.parametrize(("version", "faults"), [("20.10.24+dfsg1", 3), ("23.0.2", 2), ("25.0.3", 1), ("29.6.0", 0)])
def test_engine_versions(node, version, faults):
    assert doctor(node, ServerVersion=version)["engine"].count("warn: ") == faults


@pytest.mark.parametrize(
    ("version", "words"),
    [("1.11.0", "only one name"), ("1.18.2", "ignores swarm"), ("1.19.1", "comments out"), ("1.20.0-rc.1", "ok: ")],
)
def test_toolkit_versions(node, version, words):
    toolkit(node, version)
    node.edit_config(top='swarm-resource = "DOCKER_RESOURCE_GPU"')
    assert words in doctor(node)["toolkit"]


def test_legacy_mode_with_the_systemd_cgroup_driver(node):
    toolkit(node, "1.17.8")
    assert doctor(node, CgroupDriver="systemd")["cgroups"].startswith("ok")
    node.path("/etc/cdi/nvidia.json").unlink()
    assert "daemon-reload" in doctor(node, CgroupDriver="systemd")["cgroups"]


def test_a_hook_install_that_has_come_apart(node):
    node.configure("--hook")
    toolkit(node, "1.13.1")
    node.write(paths.CONFIG, node.read(paths.CONFIG).replace("legacy", "auto"))
    found = doctor(node)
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
    node.set_choice('exclude = [0, "T4"]')
    found = doctor(node)["coverage"]
    assert "GPU 0 (Tesla T4) is excluded but still advertised" in found and "'T4', which names no GPU" in found
