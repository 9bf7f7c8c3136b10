"""The device nodes and libraries that NVIDIA's driver puts on a node, and a CDI spec shaped like a generated one."""

import os

# The last two are chosen at boot on real nodes. No driver can have these, so they are never a device of the machine.
MAJORS = NVIDIA_MAJOR, UVM_MAJOR, CAPS_MAJOR = 195, 600, 601
CONTROL_NODES = {
    "/dev/nvidia-modeset": (NVIDIA_MAJOR, 254),
    "/dev/nvidia-uvm": (UVM_MAJOR, 0),
    "/dev/nvidia-uvm-tools": (UVM_MAJOR, 1),
    "/dev/nvidiactl": (NVIDIA_MAJOR, 255),
}
LIBRARY_FOLDER = f"/usr/lib/{os.uname().machine}-linux-gnu"
LIBRARIES = ("libcuda", "libnvidia-ml")
CDI_HOOK = "/usr/bin/nvidia-cdi-hook"


def nodes_of(minor, place=None):
    """The nodes that give access to a card, or to the MIG slice at that place on it, with their numbers."""
    nodes = {f"/dev/nvidia{minor}": (NVIDIA_MAJOR, minor)}
    if place is not None:
        # The driver keeps 135 numbers for each card, and 9 of them for each GPU instance and its compute instances.
        gpu_instance = 3 + 135 * minor + 9 * (place + 1)
        for number in (gpu_instance, gpu_instance + 1):
            nodes[f"/dev/nvidia-caps/nvidia-cap{number}"] = (CAPS_MAJOR, number)
    return nodes


def _nodes_of_card(card):
    return nodes_of(card.minor, card.place if card.parent >= 0 else None)


def load_script(cards, version):
    """A script that leaves the node as loading the driver does."""
    nodes = dict(CONTROL_NODES)
    for card in cards:
        nodes.update(_nodes_of_card(card))
    lines = ["rm -rf /dev/nvidia*"]
    if any(card.parent >= 0 for card in cards):
        lines.append("mkdir -m 755 /dev/nvidia-caps")
    lines += [f"mknod -m 666 {path} c {major} {minor}" for path, (major, minor) in nodes.items()]
    lines.append(f"cd {LIBRARY_FOLDER}")
    for library in LIBRARIES:
        file = f"{library}.so.{version}"
        lines.append(f"[ -e {file} ] || {{ rm -f {library}.so.*; cp /opt/lab/nvml/libnvidia-ml.so.1 {file}; }}")
        lines.append(f"ln -sf {file} {library}.so.1")
    return "\n".join(lines) + "\n"


def _device_nodes(nodes):
    entries = []
    for path, (major, minor) in nodes.items():
        numbers = {"major": major, "minor": minor} if minor else {"major": major}  # the generator leaves a 0 out
        entries.append({"path": path, **numbers, "fileMode": 0o666, "permissions": "rwm"})
    return entries


def _hook(*arguments):
    return {
        "hookName": "createContainer",
        "path": CDI_HOOK,
        "args": [os.path.basename(CDI_HOOK), *arguments],
        "env": ["NVIDIA_CTK_DEBUG=false"],
    }


def cdi_spec(cards, version):
    """Each device is there by index and by UUID, and in `all`. A card in MIG mode is there only as its slices."""
    partitioned = {card.parent for card in cards}
    by_index, by_uuid, everything = {}, {}, {}
    for row, card in enumerate(cards):
        if row in partitioned:
            continue
        index = f"{card.parent}:{card.place}" if card.parent >= 0 else str(row)
        by_index[index] = by_uuid[card.uuid] = _nodes_of_card(card)
        everything.update(_nodes_of_card(card))
    devices = {**by_index, **by_uuid, "all": everything}
    libraries = [f"{LIBRARY_FOLDER}/{library}.so.{version}" for library in LIBRARIES]
    return {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": _device_nodes(nodes)}} for name, nodes in devices.items()
        ],
        "containerEdits": {
            "env": [f"NVIDIA_CTK_LIBCUDA_DIR={LIBRARY_FOLDER}", "NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": _device_nodes(CONTROL_NODES),
            "hooks": [
                _hook("create-symlinks", "--link", f"libcuda.so.1::{LIBRARY_FOLDER}/libcuda.so"),
                _hook("update-ldcache", "--folder", LIBRARY_FOLDER),
            ],
            "mounts": [
                {"hostPath": path, "containerPath": path, "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"]}
                for path in libraries
            ],
        },
    }
