"""The plan that advertises this node's GPUs and puts swarmhook in the path of its containers."""

from collections.abc import Iterator
from dataclasses import replace

from swarmhook.engine import resources
from swarmhook.engine.daemon_json import RESOURCES, RESOURCES_MISSPELT, RUNTIME_NAME, DaemonJson
from swarmhook.node import settings
from swarmhook.node.advertised import advertised_gpus, doubts
from swarmhook.node.settings import HOOK_TABLE, OUR_KEY, RUNTIME_TABLE, Choices, Original, Settings
from swarmhook.nvidia.gpus import Inventory
from swarmhook.runtime import decide, ids, paths, programs
from swarmhook.runtime.errors import SwarmhookError, quoted

from . import front, labels, layout, options
from .config_edit import ConfigEditor
from .layout import Layout
from .plan import Node, Plan

NVIDIA_NAME = "nvidia"
_MODE, _HOOK_PATH = (RUNTIME_TABLE, "mode"), (HOOK_TABLE, "path")


def plan(node: Node, inventory: Inventory, flags: options.Options) -> Plan:
    if not inventory.usable:
        reasons = "".join(f" (GPU {index}: {reason})" for index, reason in inventory.unreadable.items())
        raise SwarmhookError(
            f"the driver reports no usable GPU{reasons}, so nothing was changed",
            "check 'nvidia-smi -L'; a card in MIG mode needs slices",
        )
    config_name = node.root + paths.CONFIG
    editor = ConfigEditor(node.text(paths.CONFIG), config_name)
    old, daemon = settings.parse(editor.result(), config_name), node.daemon()
    if old.faults:
        raise old.faults[0].error()
    entries = [*daemon.resources, *(daemon.data.get(RESOURCES_MISSPELT) or ())]
    advertised = advertised_gpus(entries, inventory, old)
    foreign = [entry for entry in entries if resources.kind_of(entry) not in advertised]

    choices = options.apply(flags, old.choices, inventory, advertised)
    choices = replace(choices, original=_original(old, choices, daemon, list(advertised)))
    kinds = layout.arrange(inventory, advertised, old.choices, choices)
    _check_kinds(kinds, list(advertised), foreign, flags)

    # Names are never taken off the list: until Docker restarts, swarm goes on using the old kinds.
    editor.add_variables([ids.variable_of(kind) for kind in (*kinds, *advertised)])
    editor.remember(old.choices, choices)
    if choices.hook:
        editor.set(_MODE, "legacy")
        editor.set(_HOOK_PATH, paths.HOOK_FRONT)
    else:
        restore_hook_settings(editor, old.choices)
    config = editor.result()
    new = settings.parse(config, config_name)

    gpus = list(dict.fromkeys(gpu for kind in kinds.values() for gpu in kind.gpus))
    ours = [f"{name}={unit}" for name, kind in kinds.items() for unit in kind.units]
    edited = daemon.edited(
        {
            RESOURCES_MISSPELT: None,
            RESOURCES: _merged(daemon.resources, foreign, ours),
            "labels": _merged(daemon.labels, foreign_labels(daemon), labels.describe(gpus, inventory)),
            **_runtime_settings(daemon, choices, node.root),
        }
    )

    notes = [*editor.repairs, *layout.remarks(kinds, inventory, advertised)]
    notes += [f"{config_name} has the unknown key {quoted(key)} under [swarmhook]" for key in new.unknown_keys()]
    notes += [str(settings.describe_stray(path)) for path in new.stray_choices()]
    notes += ["; ".join(doubt) for doubt in doubts(entries, advertised)]
    script = paths.HOOK_FRONT if choices.hook else paths.RUNTIME_FRONT
    # Each file goes before the one that relies on it, and the hook stays until the wrapper can take over.
    leaves_hook_mode = old.choices.hook and not choices.hook
    edits = [*node.text_change(paths.CONFIG, config), *node.text_change(node.daemon_path, edited.source)]
    runc = _runc(new, node.root)
    if daemon.default_runtime not in (RUNTIME_NAME, edited.default_runtime) and not old.choices.hook:
        notes += _takeover_warnings(daemon, new, runc)
    changes = node.script_change(script, front.render(script, new.runtime, runc))
    return Plan(changes + (edits[::-1] if leaves_hook_mode else edits), edited, kinds, notes)


def foreign_labels(daemon: DaemonJson) -> list[str]:
    return [label for label in daemon.labels if not labels.is_ours(label)]


def default_is_our_doing(daemon: DaemonJson, choices: Choices) -> bool:
    return daemon.default_runtime == RUNTIME_NAME or (choices.hook and daemon.default_runtime == NVIDIA_NAME)


def _merged(present: list[str], foreign: list[str], ours: list[str]) -> list[str]:
    """A list that already has the right entries keeps its order, so that nobody restarts Docker for nothing."""
    return present if sorted(present) == sorted(foreign + ours) else foreign + ours


def _runc(config: Settings, root: str) -> str:
    try:
        return programs.low_level_runtime(config.runtime["runtimes"])
    except SwarmhookError:
        if root:
            return "/usr/bin/runc"  # files for another machine, whose script looks again at each call
        raise


def _takeover_warnings(daemon: DaemonJson, config: Settings, runc: str) -> Iterator[str]:
    """How containers that reserve nothing will fare differently from under the present default runtime."""
    name, nvidia = daemon.default_runtime or "runc", programs.find(programs.NVIDIA_RUNTIME)
    path = str(daemon.runtimes.get(name, {}).get("path", name))
    if path not in ("runc", programs.NVIDIA_RUNTIME) and (programs.find(path) or path) not in (runc, nvidia):
        yield (
            f"new containers will run under {runc}, and no longer under {name} ({path}); to keep a low-level runtime, "
            f"name it in runtimes under [{RUNTIME_TABLE}], and to keep NVIDIA's, link it into /usr/local/bin"
        )
    if config.exposes_gpus() and programs.NVIDIA_RUNTIME not in path:
        yield "a CUDA image that reserves nothing will now see every GPU; --unreserved deny prevents that"


def _original(old: Settings, choices: Choices, daemon: DaemonJson, advertised: list[str]) -> Original:
    variables = ",".join(settings.variables_in(old.data.get(OUR_KEY, "")))
    original = old.choices.original or Original(kinds=advertised, variables=variables)
    if not default_is_our_doing(daemon, old.choices):
        original = replace(original, default_runtime=daemon.default_runtime)
    if not choices.hook:
        return replace(original, mode=None, hook_path=None)
    if old.hook_path != paths.HOOK_FRONT:
        mode = old.data.get(RUNTIME_TABLE, {}).get("mode", "") if original.mode is None else original.mode
        original = replace(original, mode=mode, hook_path=old.hook_path)
    if NVIDIA_NAME not in daemon.runtimes:
        original = replace(original, added_runtime=NVIDIA_NAME)
    return original


def restore_hook_settings(editor: ConfigEditor, choices: Choices) -> None:
    if editor.get(*_HOOK_PATH) != paths.HOOK_FRONT:
        return
    editor.set(_HOOK_PATH, (choices.original or Original()).hook_path or None)
    if editor.get(*_MODE) == "legacy":
        editor.set(_MODE, (choices.original or Original()).mode or None)
    for table in (HOOK_TABLE, RUNTIME_TABLE):
        if editor.get(table) == {}:
            editor.set((table,), None)


def _runtime_settings(daemon: DaemonJson, choices: Choices, root: str) -> dict[str, object]:
    if not choices.hook:
        entry = {**daemon.runtimes.get(RUNTIME_NAME, {}), "path": paths.RUNTIME_FRONT}
        return {"runtimes": {**daemon.runtimes, RUNTIME_NAME: entry}, "default-runtime": RUNTIME_NAME}
    entry = daemon.runtimes.get(NVIDIA_NAME, {"path": programs.NVIDIA_RUNTIME})
    if not root and not programs.find(str(entry.get("path"))):
        problem = f"--hook makes {entry.get('path')} the default runtime, and it is not installed"
        raise SwarmhookError(problem, f"{decide.INSTALL_TOOLKIT}, or use --no-hook")
    return {"runtimes": {**daemon.runtimes, NVIDIA_NAME: entry}, "default-runtime": NVIDIA_NAME}


def _check_kinds(kinds: Layout, advertised: list[str], foreign: list[str], flags: options.Options) -> None:
    for name, _ in flags.shares:
        if name not in kinds:
            raise SwarmhookError(
                f"--share names the kind {quoted(name)}", f"use one of this node's: {', '.join(kinds)}"
            )
    for name in (name for name in kinds if name not in advertised):
        rivals = [*(other for other in kinds if other != name), *resources.group(foreign)]
        for other in (other for other in rivals if ids.variable_of(other) == ids.variable_of(name)):
            raise SwarmhookError(
                f"the kind {name} and the resource {other} would both reach tasks as {ids.variable_of(name)}",
                "choose another name with --kind",
            )
