"""The sh scripts that Docker and NVIDIA's runtime call in place of Python."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from swarmhook.runtime import ids, paths, programs, routes, runc_args
from swarmhook.runtime.shapes import RuntimeSettings

_TEMPLATES = {paths.RUNTIME_FRONT: "runtime_front.sh", paths.HOOK_FRONT: "hook_front.sh"}
# A spec with none of these can neither reserve a GPU nor get one from NVIDIA's runtime.
_MENTIONS = (ids.VARIABLE_PREFIX, routes.VISIBLE_DEVICES, "CUDA_VERSION", os.path.basename(routes.DEVICE_MOUNTS))
_UUID_VALUES = ("=GPU-", "=MIG-")
_ANY_UUID = f'{ids.VARIABLE_PREFIX}[^="]*=(GPU|MIG)-'


def render(path: str, settings: RuntimeSettings, runc: str, python: str = "", launcher: str = "") -> bytes:
    """The script for `path`, calling this installation unless another is named."""
    other_names = [f"{name}=" for name in settings["gpu_variables"] if not name.startswith(ids.VARIABLE_PREFIX)]
    mentions = [*_MENTIONS, *_UUID_VALUES, *settings["annotation_prefixes"], *other_names]
    listed = (re.sub(r"[^\w-]", ".", name) + "=" for name in settings["gpu_variables"])
    values = {
        "PYTHON": shlex.quote(python or sys.executable),
        "LAUNCHER": shlex.quote(launcher or paths.LAUNCHER),
        "RUNC": shlex.quote(runc),
        "GREP": shlex.quote(programs.find("/usr/bin/grep", "/bin/grep", "grep") or "grep"),
        "UNRESERVED": settings["unreserved"],
        "MENTIONS": " ".join(f"-e {shlex.quote(mention)}" for mention in mentions),
        "RESERVATION": shlex.quote(f'"({"|".join([_ANY_UUID, *listed])})'),
        "STANDARD_PATH": ":".join(programs.STANDARD_FOLDERS),
        "CREATING_VERBS": "|".join(runc_args.CREATING_VERBS),
        "BUNDLE_FLAGS": _patterns(runc_args.BUNDLE_FLAGS),
        "BUNDLE_ASSIGNMENTS": _patterns(f"{flag}=*" for flag in runc_args.BUNDLE_FLAGS),
        "VALUE_FLAGS": _patterns(flag for flag in runc_args.VALUE_FLAGS if flag != "log"),
        "INFO_FLAGS": _patterns(runc_args.INFO_FLAGS),
    }
    template = Path(__file__).with_name(_TEMPLATES[path]).read_text()
    return os.fsencode(re.sub(r"@([A-Z_]+)@", lambda found: values[found[1]], template))


def _patterns(flags: Iterable[str]) -> str:
    return "|".join(f"-{flag}|--{flag}" for flag in flags)


def programs_in(script: bytes) -> dict[str, str]:
    """The python, launcher and runc that an installed script names."""
    assignments = re.findall(r"""^(python|launcher|runc)=((?:'[^']*'|"'"|[^\s'"\\])+)$""", os.fsdecode(script), re.M)
    return {name: shlex.split(value)[0] for name, value in reversed(assignments)}
