"""Making sure that NVIDIA's runtime or hook delivers the reserved GPUs, whatever its settings."""

from __future__ import annotations

import os

from . import cdi, device_nodes, files, paths, programs, routes
from .errors import SwarmhookError
from .spec import section

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .container import Container
    from .decision import Decision
    from .shapes import RuntimeSettings, Snapshot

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


def prepare(container: Container, gpus: list[str], snapshot: Snapshot, cdi_problem: str, decision: Decision) -> None:
    """Edit the spec so that NVIDIA's runtime gives it these GPUs.

    As a rule NVIDIA_VISIBLE_DEVICES is enough. It is not where the toolkit is hardened, where it would read the very
    CDI spec that we found wanting, where it would heed another vendor's annotation instead, and on any verb but
    `create`. Then the GPUs are named in an annotation, or the toolkit is given a hook or settings of our making.
    """
    settings = snapshot["settings"]
    mode = settings["mode"]
    if mode in _HOOK_MODES and (settings["hardened"] or container.verb != "create"):
        _add_hook(container, settings)
    if container.verb != "create" and not routes.has_nvidia_hook(container.spec):
        decision.warn(f"NVIDIA's runtime injects nothing on '{container.verb}'; make a CDI spec with '{cdi.GENERATE}'")
    if mode in _HOOK_MODES:  # before toolkit 1.18, "auto" means the hook too
        device_nodes.declare_for_hook(container.spec, [snapshot["devices"][gpu] for gpu in gpus], snapshot["cdi"])

    reads_annotations = mode in _ANNOTATION_MODES and bool(settings["annotation_prefixes"])
    would_read_a_bad_spec = mode == "cdi" and bool(cdi_problem)
    if reads_annotations and routes.other_vendors_devices(container.spec, settings):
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
    return ["0"] if is_csv and len(snapshot["devices"]) == 1 else gpus


def _add_hook(container: Container, settings: RuntimeSettings) -> None:
    hook = programs.nvidia_hook(settings["nvidia_hook"])
    if not hook:
        return
    routes.remove_nvidia_hook(container.spec)
    hooks = section(container.spec, "hooks")
    entry = {"path": hook, "args": [os.path.basename(hook), *hook_arguments(container.root, settings)]}
    hooks["prestart"] = [*(hooks.get("prestart") or ()), entry]


def _annotate(container: Container, cdi_kind: str, gpus: list[str], settings: RuntimeSettings) -> None:
    key = settings["annotation_prefixes"][0] + "swarmhook"
    section(container.spec, "annotations")[key] = ",".join(f"{cdi_kind}={gpu}" for gpu in gpus)
