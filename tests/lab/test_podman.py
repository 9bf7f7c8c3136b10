"""podman as a second opinion on CDI, and as an engine with a hooks.d folder."""

import json

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from . import images
from .conftest import require
from .driver import CONTROL_NODES
from .host import CDI_SPEC, wait_for

FIRST, SECOND = gpus.t4(0), gpus.t4(1)
PODMAN = "podman --cgroup-manager systemd --events-backend none --runtime runc"
OPTIONS = "--network none --pids-limit 0 --ulimit nofile=1024 --ulimit nproc=1024 --stop-timeout 0"
# It names every control node, since swarmhook adds those that a spec lacks and podman does not.
SPEC = f"""
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
  - name: {FIRST.uuid}
    containerEdits:
      env: [CARD=first]
      deviceNodes:
        - path: /dev/nvidia0
        - {{path: /dev/dri/card7, hostPath: /dev/full, permissions: rw, fileMode: 432, gid: 44}}
      hooks:
        - {{hookName: createRuntime, path: /bin/true, args: ["true", first], timeout: 5}}
  - name: {SECOND.uuid}
    containerEdits:
      env: [CARD=second]
      deviceNodes:
        - {{path: /dev/nvidia1, type: c, major: 195, minor: 1, fileMode: 438}}
      mounts:
        - {{hostPath: /etc/hostname, containerPath: /opt/a/b/name, options: [ro, bind]}}
containerEdits:
  env: [DRIVER=550]
  deviceNodes:
    - {{path: /dev/nvidiactl, major: 195, minor: 255}}
    - {{path: /dev/nvidia-uvm}}
    - {{path: /dev/nvidia-uvm-tools}}
    - {{path: /dev/nvidia-modeset}}
  mounts:
    - {{hostPath: /run/deep, containerPath: /opt/a/b, options: [rbind]}}
    - {{hostPath: /run/shallow, containerPath: /opt/a, type: bind, options: [rbind, nosuid]}}
  hooks:
    - {{hookName: createContainer, path: /bin/true, args: ["true", common], env: [A=b]}}
    - {{hookName: poststop, path: /bin/true}}
"""


@pytest.fixture
def node(lab):
    require("podman")
    (node,) = lab.nodes(a=[FIRST, SECOND])
    node.run(f"{PODMAN} import {images.folder()}/files.tar plain")
    return node


def podman_spec(node, options):
    container = node.run(f"{PODMAN} create {OPTIONS} {options} localhost/plain true")
    node.run(f"{PODMAN} init {container}")
    return json.loads(node.read(node.run(f"{PODMAN} inspect -f '{{{{.OCIConfigPath}}}}' {container}")))


def cdi_edits(spec):
    # podman's older CDI library does not yet take an absent mode from the host.
    devices = [{**device, "fileMode": device.get("fileMode", 0o666)} for device in spec["linux"]["devices"]]
    return {
        "env": {
            name: value
            for name, value in (e.split("=", 1) for e in spec["process"]["env"])
            if name in ("CARD", "DRIVER")
        },
        "devices": devices,
        "rules": [rule for rule in spec["linux"]["resources"]["devices"] if rule.get("major") in (195, 1)],
        "mounts": [mount for mount in spec["mounts"] if mount["destination"].startswith("/opt")],
        "hooks": spec["hooks"],
    }


@pytest.mark.parametrize(("cards", "user"), [([FIRST], "0"), ([FIRST, SECOND], "1000:1000")])
def test_our_cdi_edits_are_podmans(node, cards, user):
    node.run(f"rm {CDI_SPEC}; mkdir /run/deep /run/shallow /run/bundle")
    node.write("/etc/cdi/nvidia.yaml", SPEC)
    theirs = podman_spec(node, f"--user {user} " + " ".join(f"--device nvidia.com/gpu={c.uuid}" for c in cards))

    untouched = podman_spec(node, f"--user {user} -e DOCKER_RESOURCE_GPU_T4={','.join(c.uuid for c in cards)}")
    node.write("/run/bundle/config.json", json.dumps(untouched))
    node.run("ln -s /bin/true /run/bundle/runc; PATH=/run/bundle:$PATH swarmhook-runtime create -b /run/bundle x")
    ours = json.loads(node.read("/run/bundle/config.json"))
    assert cdi_edits(ours) == cdi_edits(theirs)
    assert len(cdi_edits(ours)["devices"]) == len(cards) + len(CONTROL_NODES) + 1


def test_the_hooks_d_file_steers_the_hook_after_it(node):
    node.run(f"mkdir /run/hooks.d; cp {REPOSITORY}/config/hooks.d/* /run/hooks.d")
    following = {
        "path": "/bin/sh",
        "args": ["sh", "-c", "grep -o 'NVIDIA_VISIBLE_DEVICES=[A-Za-z][^\"]*' config.json >/run/seen"],
    }
    entry = {"version": "1.0.0", "hook": following, "when": {"always": True}, "stages": ["prestart"]}
    node.write("/run/hooks.d/oci-nvidia-hook.json", json.dumps(entry))

    run = f"{PODMAN} --hooks-dir /run/hooks.d run -d {OPTIONS} -e DOCKER_RESOURCE_GPU_T4=1 localhost/plain sleep 600"
    first = node.run(run)
    assert node.read("/run/seen") == f"NVIDIA_VISIBLE_DEVICES={FIRST.uuid}"
    node.run(run)
    assert node.read("/run/seen") == f"NVIDIA_VISIBLE_DEVICES={SECOND.uuid}"
    node.run(f"{PODMAN} stop {first}")  # podman keeps the bundle of a stopped container
    wait_for(lambda: len(node.holders()) == 1, "the lease to end")
