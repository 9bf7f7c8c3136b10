"""The ways in which a spec can ask NVIDIA's toolkit for a GPU: closing them, and using one for the reserved GPUs."""

from __future__ import annotations

import os

from swarmhook.base import files, ids, paths, programs
from swarmhook.base.errors import SwarmhookError

from . import cdi, device_nodes
from .image_needs import is_legacy_image
from .spec import section, set_environment, view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from swarmhook.base.shapes import CardRow, Json, RuntimeSettings, Snapshot

    from .container import Container, Decision


VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
OPT_OUT = "SWARMHOOK_UNRESERVED"
PLACEHOLDER = "SWARMHOOK_PLACEHOLDER"
# What the container was given, from which its lease can be recovered.
UNITS_ANNOTATION = "swarmhook.units"
OPEN_CARDS_ANNOTATION = "swarmhook.open-cards"
DEVICE_MOUNTS = "/var/run/nvidia-container-devices"

_EXPORTERS = ("dcgm-exporter", "nvidia_gpu_exporter", "nvidia_smi_exporter", "gpu-exporter", "nvtop")
_MIG_CONTROL = ("NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES")
_AUXILIARY = ("NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY", "NVIDIA_NVSWITCH", "NVIDIA_IMEX_CHANNELS")


def gpus_in(cards: dict[str, CardRow]) -> dict[str, CardRow]:
    """The cards that the toolkit knows of."""
    return {uuid: card for uuid, card in cards.items() if card["delivery"] == "nvidia"}


def opts_out(env: dict[str, str]) -> bool:
    return _own_policy(env) == "allow"


def takes_open_cards(env: dict[str, str], policy: str) -> bool:
    """Whether its variable counts as --gpus does, on a node that has this policy."""
    return "open" in (policy, _own_policy(env))


def _own_policy(env: dict[str, str]) -> str:
    return env.get(OPT_OUT, "").strip().lower()


def is_exporter(image: str) -> bool:
    """Whether this image is known to read the GPUs' figures and run nothing on them."""
    name = image.partition("@")[0].rpartition("/")[2].partition(":")[0]
    return name.endswith(_EXPORTERS)


def named_in_variable(env: dict[str, str]) -> list[str]:
    """The GPUs that the toolkit would read from a container's variables, which may be "all"."""
    names = ids.split_list(env.get(VISIBLE_DEVICES, "all" if is_legacy_image(env) else ""))
    return [] if "void" in names or "none" in names else [name.rpartition("=")[2] for name in names]


def only_watches(env: dict[str, str], image: str, requested: set[str] | None = None) -> bool:
    """Whether it is a monitor. `requested` has the capabilities of its --gpus, which beat those of its variable."""
    capabilities = requested or set(ids.split_list(env.get("NVIDIA_DRIVER_CAPABILITIES", "")))
    return capabilities == {"utility"} or opts_out(env) or is_exporter(image)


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
    return os.path.basename(str(hook.get("path"))) in programs.NVIDIA_HOOK_NAMES


_HOOK_MODES = ("auto", "legacy")
_ANNOTATION_MODES = ("auto", "cdi")
# For names of this kind the toolkit reads no spec on disk, and makes one afresh.
_FRESH_SPEC_KIND = "runtime.nvidia.com/gpu"


def _trusting_config(root: str) -> str:
    return f"{root}{paths.TRUSTING_CONFIG_HOME}/nvidia-container-runtime/config.toml"


def write_trusting_config(root: str, settings: RuntimeSettings) -> None:
    """A hardened toolkit ignores NVIDIA_VISIBLE_DEVICES. For a spec that we wrote, it reads this copy instead."""
    if settings["hardened"]:
        path = _trusting_config(root)
        files.make_folder(os.path.dirname(path))
        files.replace(path, settings["config_without_hardening"].encode(), 0o600)


def hook_arguments(root: str, settings: RuntimeSettings) -> list[str]:
    if settings["hardened"]:
        return ["-config", _trusting_config(root), "prestart"]
    return ["prestart"]


def hand_over(container: Container, gpus: list[str], snapshot: Snapshot, cdi_problem: str, decision: Decision) -> None:
    """Edit the spec so that NVIDIA's runtime gives it these GPUs.

    As a rule NVIDIA_VISIBLE_DEVICES is enough. It is not where the toolkit is hardened, where it would read the very
    CDI spec that we found wanting, where it would heed another vendor's annotation instead, and on any verb but
    `create`. Then the GPUs are named in an annotation, or the toolkit is given a hook or settings of our making.
    """
    settings = snapshot["settings"]
    mode = settings["mode"]
    if mode in _HOOK_MODES and (settings["hardened"] or container.verb != "create"):
        _add_hook(container, settings)
    if container.verb != "create" and not has_nvidia_hook(container.spec):
        decision.warn(f"NVIDIA's runtime injects nothing on '{container.verb}'; make a CDI spec with '{cdi.GENERATE}'")
    if mode in _HOOK_MODES:  # before toolkit 1.18, "auto" means the hook too
        device_nodes.declare_for_hook(container.spec, [snapshot["cards"][gpu] for gpu in gpus], snapshot["cdi"])

    reads_annotations = mode in _ANNOTATION_MODES and bool(settings["annotation_prefixes"])
    would_read_a_bad_spec = mode == "cdi" and bool(cdi_problem)
    if reads_annotations and other_vendors_devices(container.spec, settings):
        if cdi_problem:
            problem = f"it asks for another vendor's CDI device, beside which its GPUs need a spec, and {cdi_problem}"
            raise SwarmhookError(problem, f"make one with '{cdi.GENERATE}'")
        _annotate(container, settings["cdi_kind"], gpus, settings)
    elif reads_annotations and (settings["hardened"] or would_read_a_bad_spec):
        _annotate(container, _FRESH_SPEC_KIND, names_for_nvidia(gpus, snapshot), settings)
    elif would_read_a_bad_spec:
        raise SwarmhookError(cdi_problem, f"make a new one with '{cdi.GENERATE}'")
    elif settings["hardened"]:
        decision.extra_env = {"XDG_CONFIG_HOME": container.root + paths.TRUSTING_CONFIG_HOME}


def names_for_nvidia(gpus: list[str], snapshot: Snapshot) -> list[str]:
    """On a board with one GPU, the toolkit's csv mode takes no UUID."""
    mode = snapshot["settings"]["mode"]
    is_csv = mode == "csv" or (snapshot["is_jetson"] and mode in ("auto", "jit-cdi"))
    return ["0"] if is_csv and len(gpus_in(snapshot["cards"])) == 1 else gpus


def _add_hook(container: Container, settings: RuntimeSettings) -> None:
    hook = programs.nvidia_hook(settings["nvidia_hook"])
    if not hook:
        return
    remove_nvidia_hook(container.spec)
    hooks = section(container.spec, "hooks")
    entry = {"path": hook, "args": [os.path.basename(hook), *hook_arguments(container.root, settings)]}
    hooks["prestart"] = [*(hooks.get("prestart") or ()), entry]


def _annotate(container: Container, cdi_kind: str, gpus: list[str], settings: RuntimeSettings) -> None:
    key = settings["annotation_prefixes"][0] + "swarmhook"
    section(container.spec, "annotations")[key] = ",".join(f"{cdi_kind}={gpu}" for gpu in gpus)
