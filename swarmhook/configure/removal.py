"""The plan that takes swarmhook off a node."""

import os

from swarmhook.engine import resources
from swarmhook.engine.daemon_json import RESOURCES, RUNTIME_NAME, DaemonJson
from swarmhook.node import settings
from swarmhook.node.settings import OUR_KEY, TABLE, Original, Settings
from swarmhook.runtime import ids, paths

from . import validate
from .config_edit import ConfigEditor
from .install import default_is_our_doing, foreign_labels, restore_hook_settings
from .plan import Node, Plan

_BOOT_UNIT_LINK = "/etc/systemd/system/multi-user.target.wants/swarmhook-refresh.service"


def plan(node: Node) -> Plan:
    editor = ConfigEditor(node.text(paths.CONFIG), node.root + paths.CONFIG)
    config, daemon = settings.parse(editor.result(), node.root + paths.CONFIG), node.daemon()
    original = config.choices.original or Original()
    notes = []

    runtimes = dict(daemon.runtimes)
    for name in (name for name in (RUNTIME_NAME, original.added_runtime) if name in runtimes):
        # Swarm replaces its tasks' containers; others would never start again.
        if containers := node.containers_of(name, with_tasks=False):
            notes.append(
                f"the runtime {name} stays registered for the containers created under it "
                f"({', '.join(containers[:5])}); re-create them, then run --remove again"
            )
        else:
            del runtimes[name]
    default = daemon.default_runtime
    if default_is_our_doing(daemon, config.choices):
        default = original.default_runtime
    if default not in runtimes and default != "runc" and "." not in default:
        default = ""  # dockerd does not start with a default that is not defined
    if validate.is_uninstalled(node, runtimes.get(default, {})):
        notes.append(f"the earlier default runtime, {default}, is no longer installed, so runc becomes the default")
        default = ""

    edited = daemon.edited(
        {
            RESOURCES: _resources_to_keep(daemon, config),
            "labels": foreign_labels(daemon),
            "runtimes": runtimes,
            "default-runtime": default,
        }
    )
    # Docker's file goes first, so that a cut-short removal still has its record of what to give back.
    changes = node.text_change(node.daemon_path, edited.source)
    if TABLE in config.data:
        restore_hook_settings(editor, config.choices)
        if config.choices.original:
            editor.set((OUR_KEY,), original.variables or None)
        editor.set((TABLE,), None)
        changes += node.text_change(paths.CONFIG, editor.result())

    changes += node.script_change(paths.HOOK_FRONT, None)
    if RUNTIME_NAME not in runtimes and not node.needs_runtime_front():
        changes += node.script_change(paths.RUNTIME_FRONT, None)
    elif node.content(paths.RUNTIME_FRONT):
        notes.append(f"{paths.RUNTIME_FRONT} stays, because containers call it until they are removed")
    if os.path.islink(node.root + _BOOT_UNIT_LINK):
        notes.append("the next boot configures this node again, unless you 'systemctl disable swarmhook-refresh'")
    return Plan(changes, edited, notes=notes)


def _resources_to_keep(daemon: DaemonJson, config: Settings) -> list[str]:
    """Adopted kinds stay, repaired, but without the slots that only swarmhook can read."""
    if not config.choices.original:
        return daemon.resources
    kept = []
    for entry in daemon.resources:
        kind = resources.kind_of(entry)
        if kind in config.choices.original.kinds:
            if ids.gpu_of(entry) not in kept:
                kept.append(ids.gpu_of(entry))
        elif ids.variable_of(kind) not in config.runtime["gpu_variables"]:
            kept.append(entry)
    return kept
