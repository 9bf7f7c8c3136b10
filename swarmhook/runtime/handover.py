"""Making sure that NVIDIA's runtime or hook delivers the reserved GPUs, whatever its settings."""

from __future__ import annotations

import os

from . import cdi, files, paths, programs, routes
from .errors import SwarmhookError
from .spec import section

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import Json, RuntimeSettings

_HOOK_MODES = ("auto", "legacy")
_ANNOTATION_MODES = ("auto", "cdi", "jit-cdi")


def _trusting_config(root: str) -> str:
    return f"{root}{paths.TRUSTING_CONFIG_HOME}/nvidia-container-runtime/config.toml"


def write_trusting_config(root: str, settings: RuntimeSettings) -> None:
    """A hardened toolkit ignores NVIDIA_VISIBLE_DEVICES. For a spec that we wrote, it reads this copy instead."""
    if settings["config_without_hardening"]:
        path = _trusting_config(root)
        files.make_folder(os.path.dirname(path))
        files.replace(path, settings["config_without_hardening"].encode(), 0o600)


def hook_arguments(root: str, settings: RuntimeSettings) -> list[str]:
    return ["-config", _trusting_config(root), "prestart"] if settings["config_without_hardening"] else ["prestart"]


def prepare(
    spec: Json, gpus: list[str], root: str, settings: RuntimeSettings, verb: str, cdi_problem: str
) -> dict[str, str]:
    """Edit the spec for NVIDIA's runtime, and return what to add to its environment."""
    mode, prefixes, hardened = (
        settings["mode"],
        settings["annotation_prefixes"],
        bool(settings["config_without_hardening"]),
    )

    # Its hook reads no annotations, and the runtime itself acts on `create` alone.
    hook = (hardened or verb != "create") and mode in _HOOK_MODES and programs.nvidia_hook(settings["nvidia_hook"])
    if hook:
        routes.remove_nvidia_hook(spec)
        hooks = section(spec, "hooks")
        entry = {"path": hook, "args": [os.path.basename(hook), *hook_arguments(root, settings)]}
        hooks["prestart"] = [*(hooks.get("prestart") or ()), entry]

    # In cdi mode it would read the very spec that we found wanting; these names make it generate a new one.
    needs_fresh_spec = mode == "cdi" and bool(cdi_problem)
    if (hardened or needs_fresh_spec) and prefixes and mode in _ANNOTATION_MODES:
        names = ",".join(f"runtime.nvidia.com/gpu={gpu}" for gpu in gpus)
        section(spec, "annotations")[prefixes[0] + "swarmhook"] = names
    elif needs_fresh_spec:
        raise SwarmhookError(cdi_problem, f"make a new one with '{cdi.GENERATE}'")
    elif hardened:
        return {"XDG_CONFIG_HOME": root + paths.TRUSTING_CONFIG_HOME}
    return {}
