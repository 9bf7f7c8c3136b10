"""The ways in which a spec can ask NVIDIA's toolkit for a GPU, and the edits that close them."""

from __future__ import annotations

import os

from . import ids
from .requirements import is_legacy_image
from .spec import set_environment, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Json, RuntimeSettings

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
OPT_OUT = "SWARMHOOK_UNRESERVED"
PLACEHOLDER = "SWARMHOOK_PLACEHOLDER"
# What the container was given, from which its lease can be recovered.
UNITS_ANNOTATION = "swarmhook.units"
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
    for names in _cdi_annotations(spec, settings).values():
        if any(_is_nvidias(name, settings) for name in names):
            return True
    if settings["accepts_mounts"] and _has_device_mount(spec):
        return True
    if VISIBLE_DEVICES not in env:
        return is_legacy_image(env)
    devices = ids.split_list(env[VISIBLE_DEVICES])
    return bool(devices) and "void" not in devices


def other_vendors_devices(spec: Json, settings: RuntimeSettings) -> list[str]:
    named = [name for names in _cdi_annotations(spec, settings).values() for name in names]
    return [name for name in named if not _is_nvidias(name, settings)]


def has_nvidia_hook(spec: Json) -> bool:
    return any(map(_is_nvidia_hook, view(spec, "hooks").get("prestart") or ()))


def remove_nvidia_hook(spec: Json) -> None:
    if has_nvidia_hook(spec):
        spec["hooks"]["prestart"] = [hook for hook in spec["hooks"]["prestart"] if not _is_nvidia_hook(hook)]


def allow_only(spec: Json, devices: str, settings: RuntimeSettings, keeps_auxiliary: bool = False) -> None:
    """Make NVIDIA_VISIBLE_DEVICES the toolkit's only source of NVIDIA devices."""
    dropped = _MIG_CONTROL if keeps_auxiliary else (*_MIG_CONTROL, *_AUXILIARY)
    set_environment(spec, {VISIBLE_DEVICES: devices}, drop=dropped)
    for key, names in _cdi_annotations(spec, settings).items():
        others = [name for name in names if not _is_nvidias(name, settings)]
        if others:
            spec["annotations"][key] = ",".join(others)
        else:
            del spec["annotations"][key]
    if _has_device_mount(spec):
        spec["mounts"] = [mount for mount in spec["mounts"] if not _is_device_mount(mount)]


def _cdi_annotations(spec: Json, settings: RuntimeSettings) -> dict[str, list[str]]:
    """The device names under each key."""
    prefixes = tuple(settings["annotation_prefixes"])
    annotations = view(spec, "annotations")
    return {key: ids.split_list(str(value)) for key, value in annotations.items() if key.startswith(prefixes)}


def _is_nvidias(cdi_name: str, settings: RuntimeSettings) -> bool:
    """A name is VENDOR/CLASS=DEVICE. The toolkit takes one without a vendor for a GPU."""
    vendor, has_vendor, _ = cdi_name.partition("/")
    return not has_vendor or vendor.endswith("nvidia.com") or settings["cdi_kind"].startswith(f"{vendor}/")


def _has_device_mount(spec: Json) -> bool:
    return any(map(_is_device_mount, spec.get("mounts") or ()))


def _is_device_mount(mount: Json) -> bool:
    return _clean(mount.get("source")) == "/dev/null" and _clean(mount.get("destination")).startswith(DEVICE_MOUNTS)


def _clean(path: object) -> str:
    return "/" + os.path.normpath(str(path)).lstrip("/")


def _is_nvidia_hook(hook: Json) -> bool:
    return os.path.basename(str(hook.get("path"))) in NVIDIA_HOOK_NAMES
