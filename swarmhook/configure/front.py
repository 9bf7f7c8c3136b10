"""The sh scripts that Docker and NVIDIA's runtime call in place of Python."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from swarmhook.base import ids, paths, programs
from swarmhook.base.shapes import RuntimeSettings
from swarmhook.runtime import device_nodes, job_runs, toolkit, wrapper

_TEMPLATES = {paths.RUNTIME_FRONT: "runtime_front.sh", paths.HOOK_FRONT: "hook_front.sh"}
_UUID_VALUES = ("=GPU-", "=MIG-")
# An NVIDIA UUID under any kind, and a count of any GPU. ROCm's ids have more than 8 digits in a row.
_UNLISTED_RESERVATIONS = (f'{ids.VARIABLE_PREFIX}[^="]*=(GPU|MIG)-[0-9a-fA-F]{{8}}[-,:"]', f"{ids.ANY_GPU}=[0-9]")


def _reserving_mentions(settings: RuntimeSettings) -> list[str]:
    """How a listed variable begins in a spec."""
    return [f'"{variable}=' for variable in settings["gpu_variables"] or [ids.ANY_GPU]]


def _mentions(settings: RuntimeSettings) -> list[str]:
    """A spec with none of these can neither reserve a GPU nor get one from NVIDIA's runtime."""
    mentions = [
        *_reserving_mentions(settings),
        ids.VARIABLE_PREFIX,
        *_UUID_VALUES,
        toolkit.VISIBLE_DEVICES,
        '"CUDA_VERSION=',
        os.path.basename(toolkit.DEVICE_MOUNTS),
        *settings["annotation_prefixes"],
    ]
    if settings["unreserved"] == "deny-all" or settings["has_open_cards"]:
        mentions += ['"/dev/nvidia', f'"major":{device_nodes.NVIDIA_MAJOR}']
    return mentions


def _reservation_pattern(settings: RuntimeSettings) -> str:
    """For grep -E, when there is no Python to ask."""
    listed = [re.sub(r"[^\w-]", ".", variable) + "=" for variable in settings["gpu_variables"]]
    return f'"({"|".join([*_UNLISTED_RESERVATIONS, *listed])})'


def render(path: str, settings: RuntimeSettings, runc: str, python: str = "", launcher: str = "") -> bytes:
    """The script for `path`, calling this installation unless another is named."""
    values = {
        "PYTHON": shlex.quote(python or sys.executable),
        "LAUNCHER": shlex.quote(launcher or paths.LAUNCHER),
        "RUNC": shlex.quote(runc),
        "GREP": shlex.quote(programs.find("/usr/bin/grep", "/bin/grep", "grep") or "grep"),
        "UNRESERVED": settings["unreserved"],
        "MENTIONS": " ".join(f"-e {shlex.quote(mention)}" for mention in _mentions(settings)),
        "RESERVING_MENTIONS": "|".join(f"*{shlex.quote(mention)}*" for mention in _reserving_mentions(settings)),
        "RESERVATION": shlex.quote(_reservation_pattern(settings)),
        "TRUSTING_CONFIG_HOME": paths.TRUSTING_CONFIG_HOME,
        "UNFINISHED_RUNS": paths.UNFINISHED_RUNS,
        "SIGNALS_FILE": job_runs.SIGNALS_FILE,
        "STANDARD_PATH": ":".join(programs.STANDARD_FOLDERS),
        "CREATING_VERBS": "|".join(wrapper.CREATING_VERBS),
        "BUNDLE_FLAGS": _patterns(wrapper.BUNDLE_FLAGS),
        "BUNDLE_ASSIGNMENTS": _patterns(f"{flag}=*" for flag in wrapper.BUNDLE_FLAGS),
        "VALUE_FLAGS": _patterns(flag for flag in wrapper.VALUE_FLAGS if flag != "log"),
        "INFO_FLAGS": _patterns(wrapper.INFO_FLAGS),
    }
    template = Path(__file__).with_name(_TEMPLATES[path]).read_text()
    return os.fsencode(re.sub(r"@([A-Z_]+)@", lambda found: values[found[1]], template))


def _patterns(flags: Iterable[str]) -> str:
    return "|".join(f"-{flag}|--{flag}" for flag in flags)


def programs_in(script: bytes) -> dict[str, str]:
    """The python, launcher and runc that an installed script names."""
    assignments = re.findall(r"""^(python|launcher|runc)=((?:'[^']*'|"'"|[^\s'"\\])+)$""", os.fsdecode(script), re.M)
    return {name: shlex.split(value)[0] for name, value in reversed(assignments)}
