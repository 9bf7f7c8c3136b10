"""Putting swarmhook in the path of containers, as the default runtime or as the hook of NVIDIA's, and out again."""

from collections.abc import Iterator
from dataclasses import replace

from swarmhook.base import paths, programs
from swarmhook.base.errors import SwarmhookError
from swarmhook.engine.daemon_json import DEFAULT_RUNTIME, RUNTIME_NAME, RUNTIMES, DaemonJson
from swarmhook.node.choices import Choices, Original
from swarmhook.node.settings import HOOK_TABLE, RUNTIME_TABLE, Settings
from swarmhook.runtime.injection import INSTALL_TOOLKIT

from .config_edit import ConfigEditor
from .setup import Setup

NVIDIA_NAME = "nvidia"
_MODE = (RUNTIME_TABLE, "mode")
_HOOK_PATH = (HOOK_TABLE, "path")


def we_set_the_default_runtime(daemon: DaemonJson, choices: Choices) -> bool:
    return daemon.default_runtime == RUNTIME_NAME or (choices.hook and daemon.default_runtime == NVIDIA_NAME)


def with_replaced_settings(original: Original, setup: Setup, old: Settings, *, hook: bool) -> Original:
    """Adds what this run is about to replace to the record that `--remove` works from."""
    daemon = setup.daemon()
    if not we_set_the_default_runtime(daemon, old.choices):
        original = replace(original, default_runtime=daemon.default_runtime)
    if not hook:
        return replace(original, mode=None, hook_path=None)
    if old.hook_path != paths.HOOK_FRONT:
        original = replace(original, hook_path=old.hook_path)
        if original.mode is None:
            original = replace(original, mode=old.data.get(RUNTIME_TABLE, {}).get("mode", ""))
    if NVIDIA_NAME not in {**setup.startup.runtimes, **daemon.runtimes}:
        original = replace(original, added_runtime=NVIDIA_NAME)
    return original


def set_hook(editor: ConfigEditor) -> None:
    editor.set(_MODE, "legacy")  # the only mode in which NVIDIA's runtime calls its hook
    editor.set(_HOOK_PATH, paths.HOOK_FRONT)


def unset_hook(editor: ConfigEditor, original: Original | None) -> None:
    if editor.get(*_HOOK_PATH) != paths.HOOK_FRONT:
        return
    original = original or Original()
    editor.set(_HOOK_PATH, original.hook_path or None)
    if editor.get(*_MODE) == "legacy":
        editor.set(_MODE, original.mode or None)
    for table in (HOOK_TABLE, RUNTIME_TABLE):
        if editor.get(table) == {}:
            editor.set((table,), None)


def daemon_settings(setup: Setup, choices: Choices) -> dict[str, object]:
    in_file, from_flags = setup.daemon().runtimes, setup.startup.runtimes
    if not choices.hook:
        ours = {**in_file.get(RUNTIME_NAME, {}), "path": paths.RUNTIME_FRONT}
        return {RUNTIMES: {**in_file, RUNTIME_NAME: ours}, DEFAULT_RUNTIME: RUNTIME_NAME}

    nvidia = from_flags.get(NVIDIA_NAME) or in_file.get(NVIDIA_NAME, {"path": programs.NVIDIA_RUNTIME})
    if not setup.root and not programs.find(str(nvidia.get("path"))):
        problem = f"--hook makes {nvidia.get('path')} the default runtime, and it is not installed"
        raise SwarmhookError(problem, f"{INSTALL_TOOLKIT}, or use --no-hook")
    if NVIDIA_NAME in from_flags:
        return {DEFAULT_RUNTIME: NVIDIA_NAME}
    return {RUNTIMES: {**in_file, NVIDIA_NAME: nvidia}, DEFAULT_RUNTIME: NVIDIA_NAME}


def low_level_runtime(config: Settings, root: str) -> str:
    try:
        return programs.low_level_runtime(config.runtime["runtimes"])
    except SwarmhookError:
        if root:
            return "/usr/bin/runc"  # files for another machine, whose script looks again at each call
        raise


def takeover_warnings(setup: Setup, runc: str) -> Iterator[str]:
    """How containers that reserve nothing will fare differently from under the present default runtime."""
    daemon = setup.daemon()
    name = daemon.default_runtime or "runc"
    path = str({**daemon.runtimes, **setup.startup.runtimes}.get(name, {}).get("path", name))
    still_used = ("runc", runc, programs.NVIDIA_RUNTIME, programs.find(programs.NVIDIA_RUNTIME))
    if path not in still_used and (programs.find(path) or path) not in still_used:
        yield (
            f"new containers will run under {runc}, and no longer under {name} ({path}); to keep a low-level runtime, "
            f"name it in runtimes under [{RUNTIME_TABLE}], and to keep NVIDIA's, link it into /usr/local/bin"
        )
