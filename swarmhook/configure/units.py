"""Installing, enabling and starting swarmhook's systemd units.

The links are made here and not by `systemctl enable`, which reloads systemd. That can take the GPUs from containers.
"""

import os
import re
import sys
from pathlib import Path

from swarmhook import __version__
from swarmhook.base import paths
from swarmhook.base.words import brief
from swarmhook.engine import systemd

from .plan import Change
from .setup import BOOT_UNIT, Setup

MONITOR = "swarmhook-monitor.service"
_CDI_WAIT = "swarmhook-cdi-wait.service"
_FOLDER = "/etc/systemd/system"
_PACKAGES_FOLDER = "/usr/lib/systemd/system"
_LINKS = {
    MONITOR: f"{_FOLDER}/multi-user.target.wants/{MONITOR}",
    BOOT_UNIT: f"{_FOLDER}/multi-user.target.wants/{BOOT_UNIT}",
    _CDI_WAIT: f"{_FOLDER}/docker.service.wants/{_CDI_WAIT}",
}
_MARK = b"# Written by `swarmhook configure`"
_SYSTEMCTL_SECONDS = 60


def changes(setup: Setup, *, monitor: bool, has_gpus: bool) -> list[Change]:
    """The Debian package brings the units, and enables the last itself."""
    if setup.is_at_boot:
        return []
    is_packaged = paths.PACKAGE.startswith("/usr/lib/swarmhook/")
    wanted = {MONITOR: monitor, BOOT_UNIT: monitor and has_gpus, _CDI_WAIT: has_gpus and not is_packaged}
    return [change for unit in wanted for change in _changes_to(setup, unit, wanted[unit], is_packaged)]


def _changes_to(setup: Setup, unit: str, is_wanted: bool, is_packaged: bool) -> list[Change]:
    path, link = f"{_FOLDER}/{unit}", _LINKS[unit]
    present = setup.content(path)
    if present is not None and not present.startswith(_MARK):
        # The operator's own copy stays, and an empty one masks the unit.
        return setup.change(link, os.fsencode(path) if is_wanted and present else None)
    if not is_wanted:
        return [*setup.change(link, None), *setup.change(path, None)]
    if not is_packaged:
        return [*setup.change(path, _render(unit)), *setup.change(link, os.fsencode(path))]
    if setup.content(link) not in (None, os.fsencode(path)):
        return setup.change(path, None)  # `systemctl enable` may have spelt the target with /lib
    return [*setup.change(link, os.fsencode(f"{_PACKAGES_FOLDER}/{unit}")), *setup.change(path, None)]


def _render(unit: str) -> bytes:
    python = re.sub(r'["\\]', r"\\\g<0>", sys.executable).replace("%", "%%")
    text = (Path(__file__).with_name("unit_files") / unit).read_text()
    text = text.replace("ExecStart=/usr/bin/swarmhook ", f'ExecStart="{python}" -I -m swarmhook ')
    return _MARK + os.fsencode(f" {__version__}. Edits are overwritten, so use a drop-in.\n{text}")


def is_monitor_enabled(root: str, planned: list[Change]) -> bool:
    """Once these changes are made."""
    change = next((change for change in planned if change.path == _LINKS[MONITOR]), None)
    return change.after is not None if change else os.path.islink(root + _LINKS[MONITOR])


def start_or_stop_monitor(setup: Setup, written: list[Change]) -> list[str]:
    """Returns warnings."""
    if setup.root or setup.is_at_boot:
        return []
    changed = {change.path for change in written}
    if is_monitor_enabled(setup.root, written):
        verb = "restart" if f"{_FOLDER}/{MONITOR}" in changed else "start"
    elif _LINKS[MONITOR] in changed:
        verb = "stop"
    else:
        return []
    if not systemd.is_running():
        return ["systemd does not run here, so start 'swarmhook monitor' your own way"] if verb != "stop" else []
    done = systemd.systemctl(verb, MONITOR, seconds=_SYSTEMCTL_SECONDS)
    if done.returncode and (verb != "stop" or "not loaded" not in done.stderr):
        return [f"the monitor did not {verb} ({brief(done.stderr.strip(), 300)}); see 'systemctl status {MONITOR}'"]
    return []
