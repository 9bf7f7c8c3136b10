"""Simulated GPUs: what the stand-in NVML, nvidia-smi and a CDI spec would say about them."""

import hashlib
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

from .cache import cached

DRIVER = "550.54.15"


@dataclass(frozen=True)
class Card:
    name: str
    mib: int
    minor: int
    uuid: str
    parent: int = -1
    place: int = 0
    refused: bool = False

    @property
    def node(self):
        return f"/dev/nvidia{self.minor}"


def card(name, mib, minor, seed="", **more):
    prefix = "MIG" if "parent" in more else "GPU"
    return Card(name, mib, minor, f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{name}{minor}{seed}{more}')}", **more)


def t4(minor, seed=""):
    return card("Tesla T4", 15360, minor, seed)


def l4(minor, seed=""):
    return card("NVIDIA L4", 23034, minor, seed)


def rtx3080(minor, seed=""):
    return card("NVIDIA GeForce RTX 3080", 10240, minor, seed)


def partitioned_a100s(count, places=(0, 1)):
    name = "NVIDIA A100-SXM4-40GB"
    cards = [card(name, 40960, minor) for minor in range(count)]
    return cards + [card(f"{name} MIG 1g.5gb", 4864, n, parent=n, place=p) for n in range(count) for p in places]


def nvml_table(cards, fault=0, cuda=12040, driver=DRIVER):
    rows = (f"{c.uuid}|{c.name}|{c.mib}|{c.minor}|{c.parent}|{c.place}|{c.refused:d}\n" for c in cards)
    return f"{driver} {cuda} {fault}\n" + "".join(rows)


def smi_csv(cards):
    rows = (f"{index}, {c.name}, {c.uuid}, {c.mib} MiB\n" for index, c in enumerate(cards))
    return "index, name, uuid, memory.total [MiB]\n" + "".join(rows)


def cdi_spec(cards, host_root=""):
    def nodes(path):
        return [{"path": path, "hostPath": host_root + path} if host_root else {"path": path}]

    return {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [{"name": c.uuid, "containerEdits": {"deviceNodes": nodes(c.node)}} for c in cards],
        "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"], "deviceNodes": nodes("/dev/nvidiactl")},
    }


def nvml_folder():
    """A folder with the stand-in library, or None without a C compiler."""
    if not shutil.which("cc"):
        return None
    source = Path(__file__).with_name("nvml.c")

    def build(folder):
        library = folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)

    return cached(f"nvml-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}", build)
