"""The ways in which a spec can get a GPU from NVIDIA's toolkit, and how to close them. Pure."""

from __future__ import annotations

import os

from . import ids
from .requirements import is_legacy_image
from .spec import set_environment, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import CdiIndex, Json, RuntimeSettings

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
OPT_OUT = "SWARMHOOK_UNRESERVED"
PLACEHOLDER = "SWARMHOOK_PLACEHOLDER"
NVIDIA_HOOK_NAMES = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")
DEVICE_MOUNTS = "/var/run/nvidia-container-devices"

_MIG_CONTROL = ("NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES")
_AUXILIARY = ("NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY", "NVIDIA_NVSWITCH", "NVIDIA_IMEX_CHANNELS")


def opts_out(env: dict[str, str]) -> bool:
    return env.get(OPT_OUT, "").strip().lower() == "allow"


def auxiliary_requests(env: dict[str, str]) -> list[str]:
    """Variables that ask for devices beside the GPUs, such as InfiniBand."""
    return [name for name in _AUXILIARY if env.get(name, "") not in ("", "disabled")]


def asks_toolkit_for_gpus(spec: Json, env: dict[str, str], settings: RuntimeSettings) -> bool:
    if _cdi_annotations(spec, settings):
        return True
    if settings["accepts_mounts"] and any(map(_is_device_mount, spec.get("mounts") or ())):
        return True
    if VISIBLE_DEVICES not in env:
        return is_legacy_image(env)
    devices = ids.split_list(env[VISIBLE_DEVICES])
    return bool(devices) and "void" not in devices


def has_nvidia_hook(spec: Json) -> bool:
    """Before any runtime has seen the spec, only `docker run --gpus` can have put it there."""
    return any(map(_is_nvidia_hook, view(spec, "hooks").get("prestart") or ()))


def remove_nvidia_hook(spec: Json) -> None:
    if has_nvidia_hook(spec):
        spec["hooks"]["prestart"] = [hook for hook in spec["hooks"]["prestart"] if not _is_nvidia_hook(hook)]


def allow_only(spec: Json, devices: str, settings: RuntimeSettings, keep_auxiliary: bool = False) -> None:
    """Make NVIDIA_VISIBLE_DEVICES the toolkit's only source of devices."""
    set_environment(spec, {VISIBLE_DEVICES: devices}, drop=_MIG_CONTROL + (() if keep_auxiliary else _AUXILIARY))
    for key in _cdi_annotations(spec, settings):
        del spec["annotations"][key]
    if any(map(_is_device_mount, spec.get("mounts") or ())):
        spec["mounts"] = [mount for mount in spec["mounts"] if not _is_device_mount(mount)]


def remove_gpu_nodes(spec: Json, cdi: CdiIndex) -> None:
    """Take back the per-GPU nodes that dockerd added for `--gpus` or `--device`."""
    linux = view(spec, "linux")
    if not linux.get("devices"):
        return
    per_gpu = {node["path"] for device in cdi["devices"].values() for node in device["edits"].get("deviceNodes", ())}
    kept, numbers = [], []
    for device in linux["devices"]:
        path = str(device.get("path"))
        if path in per_gpu or path.removeprefix("/dev/nvidia").isdigit():
            numbers.append(_numbers(device))
        else:
            kept.append(device)
    linux["devices"] = kept
    if rules := view(linux, "resources").get("devices"):
        rules[:] = [rule for rule in rules if not (rule.get("allow") and _numbers(rule) in numbers)]


def _numbers(device: Json) -> tuple[object, ...]:
    return device.get("type"), device.get("major"), device.get("minor")


def _cdi_annotations(spec: Json, settings: RuntimeSettings) -> list[str]:
    prefixes = tuple(settings["annotation_prefixes"])
    return [key for key in view(spec, "annotations") if key.startswith(prefixes)]


def _is_device_mount(mount: Json) -> bool:
    source, destination = ("/" + os.path.normpath(str(mount.get(key))).lstrip("/") for key in ("source", "destination"))
    return source == "/dev/null" and destination.startswith(DEVICE_MOUNTS)


def _is_nvidia_hook(hook: Json) -> bool:
    return os.path.basename(str(hook.get("path"))) in NVIDIA_HOOK_NAMES
