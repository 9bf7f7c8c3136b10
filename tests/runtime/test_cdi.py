"""Applying CDI specs, and choosing between that and NVIDIA's runtime."""

import json
import os

import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_HOOK, NVIDIA_RUNTIME

A, B = gpus.t4(0).uuid, gpus.t4(1).uuid
RESERVED = f"DOCKER_RESOURCE_GPU_T4={B}"
ITS_NODES = ["/dev/nvidiactl", "/dev/nvidia1", "/dev/nvidia-uvm"]
HARDENED = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"


def changed(node, **common):
    spec = node.cdi_spec()
    spec["containerEdits"].update(common)
    return spec


def test_every_kind_of_edit(node):
    mount = {"hostPath": "/etc", "options": ["ro", "rbind"]}
    spec = changed(
        node,
        env=[f"{NVD}=void", "PATH=/from/cdi", "WHO=all"],
        mounts=[{**mount, "containerPath": path} for path in ("/a/b/c", "/dev/shm", "/a")],
        hooks=[{"hookName": "createContainer", "path": "/bin/sh", "args": ["sh"], "timeout": 3}],
        additionalGids=[0, 44],
    )
    own = spec["devices"][1]["containerEdits"]
    own.update(env=["WHO=this one"], additionalGids=[44, 45])
    own["deviceNodes"][0].update(permissions="rw", gid=44)
    own["deviceNodes"].append({"path": "/dev/look-only", "hostPath": "/dev/full", "permissions": "none"})
    node.add_cdi_spec(spec)

    process = {"env": [RESERVED, "PATH=/bin"], "user": {"uid": 1000, "gid": 100}}
    foreign_hook, flag_hook = {"path": "/proc/1/exe"}, {"path": f"/usr/bin/{NVIDIA_HOOK}"}
    outcome = node.create(process=process, hooks={"prestart": [flag_hook, foreign_hook]})
    result, zero = outcome.spec, os.stat("/dev/zero").st_rdev
    numbers = {"type": "c", "major": os.major(zero), "minor": os.minor(zero)}
    assert (outcome.went_to, outcome.visible) == ("runc", [B])
    assert sorted(result["process"]["env"]) == [RESERVED, f"{NVD}={B}", "PATH=/from/cdi", "WHO=this one"]
    assert result["process"]["user"]["additionalGids"] == [44, 45]
    assert outcome.nodes == ["/dev/nvidiactl", "/dev/nvidia1", "/dev/look-only", "/dev/nvidia-uvm"]
    assert result["linux"]["devices"][1] == {
        "path": "/dev/nvidia1",
        **numbers,
        "fileMode": 0o666,
        "uid": 1000,
        "gid": 44,
    }
    deny_all, _, its_rule, _ = result["linux"]["resources"]["devices"]
    assert (deny_all["allow"], its_rule) == (False, {"allow": True, **numbers, "access": "rw"})
    assert [m["destination"] for m in result["mounts"]] == ["/proc", "/dev", "/a", "/dev/shm", "/a/b/c"]
    assert result["mounts"][3] == {"destination": "/dev/shm", "source": "/etc", "options": ["ro", "rbind"]}
    assert result["hooks"] == {
        "prestart": [foreign_hook],
        "createContainer": [{"path": "/bin/sh", "args": ["sh"], "timeout": 3}],
    }


def test_spec_wide_edits_are_made_once(node):
    node.add_cdi_spec(changed(node, hooks=[{"hookName": "poststop", "path": "/bin/sh"}]))
    outcome = node.create("DOCKER_RESOURCE_GPU_T4=2")
    assert outcome.nodes == ["/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia-uvm"]
    assert outcome.spec["hooks"] == {"poststop": [{"path": "/bin/sh"}]}


@pytest.mark.parametrize("names", [("0", "1"), ("gpu0", "gpu1")])
def test_a_yaml_spec_without_uuids_is_matched_by_index(node, names):
    node.path("/etc/cdi/nvidia.json").unlink()
    nodes = "[{{path: /dev/nvidia{n}, hostPath: {root}/dev/nvidia{n}}}]"
    device = "- name: {}\r\n  containerEdits:\r\n    deviceNodes: " + nodes + "\r\n"
    devices = "".join(device.format(name, n=n, root=node.root) for n, name in enumerate(names))
    node.write(
        "/var/run/cdi/x.yaml", f"\ufeff---\r\ncdiVersion: 0.6.0\r\nkind: nvidia.com/gpu\r\ndevices:\r\n{devices}"
    )
    assert node.create(RESERVED).nodes == ["/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"]
    node.plug([], fault=9)  # with no driver to ask, an index could be any card
    node.path(paths.INVENTORY).unlink()
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={A}").went_to == NVIDIA_RUNTIME


def test_the_later_folder_wins_and_a_tie_is_withdrawn(node):
    node.add_cdi_spec(changed(node, env=["FROM=twin"]), "/etc/cdi/twin.json")
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={A}").went_to == NVIDIA_RUNTIME
    node.add_cdi_spec(changed(node, env=["FROM=run"]), "/var/run/cdi/nvidia.json")
    assert node.create(RESERVED).env["FROM"] == "run"


def test_the_configured_folders_are_used(node):
    node.add_cdi_spec(changed(node, env=["FROM=opt"]), "/opt/cdi/nvidia.json")
    node.edit_config(bottom='[nvidia-container-runtime.modes.cdi]\nspec-dirs = ["/opt/cdi"]')
    assert node.create(RESERVED).env["FROM"] == "opt"


def test_one_broken_file_does_not_disable_the_others(node):
    node.write("/var/run/cdi/nvidia.yaml", "kind: [nvidia.com/gpu")
    node.write("/etc/cdi/amd.json", json.dumps({**node.cdi_spec(), "kind": "amd.com/gpu"}))
    assert node.create(RESERVED).nodes == ITS_NODES


def swap_cards(spec):
    spec["devices"][0]["name"], spec["devices"][1]["name"] = B, A


SPOILERS = {
    "cdiVersion '9.0.0'": lambda spec: spec.update(cdiVersion="9.0.0"),
    "'intelRdt'": lambda spec: spec["containerEdits"].update(intelRdt={"closID": "x"}),
    "for hookName": lambda spec: spec["containerEdits"].update(hooks=[{"hookName": "later", "path": "/bin/sh"}]),
    "/gone.so is gone": lambda spec: spec["containerEdits"].update(
        mounts=[{"hostPath": "/gone.so", "containerPath": "/x"}]
    ),
    "/gone is gone": lambda spec: spec["containerEdits"].update(hooks=[{"hookName": "poststop", "path": "/gone"}]),
    "not 511": lambda spec: spec["containerEdits"]["deviceNodes"][0].update(major=511),
    "not a device node": lambda spec: spec["containerEdits"]["deviceNodes"][0].update(hostPath="/etc"),
    "but that GPU is /dev/nvidia0": swap_cards,
    f"no CDI spec covers {B}": lambda spec: spec["devices"].pop(1),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_spec_that_will_not_do_is_not_applied_even_in_part(node, reason):
    spec = node.cdi_spec()
    SPOILERS[reason](spec)
    node.add_cdi_spec(spec)
    outcome = node.create("DOCKER_RESOURCE_GPU_T4=2")
    assert (outcome.went_to, outcome.visible, outcome.nodes) == (NVIDIA_RUNTIME, [A, B], [])
    node.set_choice('inject = "CDI"')
    refusal = node.create_from(outcome.bundle).refusal
    assert reason in refusal and "nvidia-ctk cdi generate" in refusal


def test_a_slice_with_another_slices_capability_is_stale(node):
    node.plug(gpus.partitioned_a100s(1))
    node.configure()
    node.write(
        "/proc/driver/nvidia-caps/mig-minors", "gpu0/gi1/access 12\ngpu0/gi2/access 21\ngpu0/gi2/ci0/access 22\n"
    )
    node.path("/dev/nvidia-cap12").symlink_to("/dev/null")
    spec = node.cdi_spec()
    for device in spec["devices"][1:]:
        device["containerEdits"]["deviceNodes"].append(
            {"path": "/dev/cap", "hostPath": f"{node.root}/dev/nvidia-cap12"}
        )
    node.add_cdi_spec(spec)
    variable = "DOCKER_RESOURCE_GPU_A100_40GB_MIG_1G_5GB"
    assert [node.create(f"{variable}={card.uuid}").went_to for card in node.cards[1:]] == ["runc", NVIDIA_RUNTIME]


@pytest.mark.parametrize(
    ("inject", "mode", "went_to"),
    [
        ("auto", "cdi", "runc"),
        ("auto", "legacy", NVIDIA_RUNTIME),
        ("auto", "csv", NVIDIA_RUNTIME),
        ("cdi", "legacy", "runc"),
        ("nvidia", "auto", NVIDIA_RUNTIME),
    ],
)
def test_the_choice_of_injector(node, inject, mode, went_to):
    node.set_choice(f'inject = "{inject}"')
    node.edit_config(bottom=f'[nvidia-container-runtime]\nmode = "{mode}"')
    assert node.create(RESERVED).went_to == went_to


def test_without_nvidias_runtime(node, no_toolkit):
    assert node.create(RESERVED).nodes == ITS_NODES
    assert node.create(*CUDA_IMAGE).nodes == []
    assert len(node.create(*CUDA_IMAGE, "SWARMHOOK_UNRESERVED=allow").nodes) == 5
    node.path("/etc/cdi/nvidia.json").unlink()
    assert "; install the NVIDIA Container Toolkit" in node.create("DOCKER_RESOURCE_GPU_L4=1").refusal
    node.install("nvidia-ctk", "#!/bin/sh\n")
    assert "nvidia-ctk cdi generate" in node.create("DOCKER_RESOURCE_GPU_L4=1").refusal
    node.set_choice('inject = "nvidia"')
    assert "is not installed" in node.create("DOCKER_RESOURCE_GPU_L4=1").refusal


@pytest.mark.parametrize(
    ("top", "mode", "annotated", "hooked", "other_config"),
    [
        ("", "auto", False, False, False),
        ("", "cdi", True, False, False),
        (HARDENED, "auto", True, True, False),
        (HARDENED, "jit-cdi", False, False, True),
        (HARDENED, "legacy", False, True, True),
        (HARDENED, "csv", False, False, True),
    ],
)
def test_what_nvidias_runtime_is_told(node, top, mode, annotated, hooked, other_config):
    node.path("/etc/cdi/nvidia.json").unlink()
    node.edit_config(top, f'[nvidia-container-runtime]\nmode = "{mode}"')
    report = node.spy_on(NVIDIA_RUNTIME, 'cat "$XDG_CONFIG_HOME/nvidia-container-runtime/config.toml" 2>/dev/null')
    spec = node.create(RESERVED).spec
    assert spec["annotations"].get("cdi.k8s.io/swarmhook") == (f"runtime.nvidia.com/gpu={B}" if annotated else None)
    assert [hook["args"][1] for hook in spec.get("hooks", {}).get("prestart", ())] == ["-config"] * hooked
    assert ("unprivileged = true" in report.read_text()) == other_config


def test_restore_gets_the_hook_since_nvidias_runtime_ignores_that_verb(node):
    node.path("/etc/cdi/nvidia.json").unlink()
    outcome = node.create_from(node.bundle(RESERVED), "restore")
    assert outcome.spec["hooks"]["prestart"] == [
        {"path": str(node.bin / NVIDIA_HOOK), "args": [NVIDIA_HOOK, "prestart"]}
    ]


def test_a_tolerated_requirement_is_not_left_for_nvidias_hook_to_refuse(node):
    node.edit_config(bottom='[nvidia-container-runtime]\nmode = "legacy"')
    assert node.create(RESERVED, "NVIDIA_REQUIRE_CUDA=cuda>=12.6").env["NVIDIA_DISABLE_REQUIRE"] == "1"
    assert "cuda>=12.6 is not met" in node.read(paths.EVENTS)
