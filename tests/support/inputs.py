"""Each kind of input that swarmhook reads: how to make one of a given multiple of the usual size, and its reader."""

import json

from swarmhook.base import fastjson
from swarmhook.configure.config_edit import ConfigEditor
from swarmhook.engine.daemon_json import DaemonJson
from swarmhook.formats import cdi_format
from swarmhook.node import settings
from swarmhook.nvidia import smi
from swarmhook.runtime import spec
from swarmhook.stack.check import check
from swarmhook.stack.convert import convert
from swarmhook.stack.model import StackFile

from . import gpus
from .machine import REPOSITORY, sample_spec


def _cards(number):
    return [gpus.t4(minor) for minor in range(number)]


def _spec(scale):
    return json.dumps(sample_spec(*(f"VARIABLE_{n:05}={'x' * 80}" for n in range(100 * scale))))


def _state(scale):
    return json.dumps({"bundle": "/run/b", "annotations": {f"key{n:05}": "value" for n in range(20 * scale)}})


def _config(scale):
    tables = (f'# about table {n:05}\n[table{n:05}]\npath = "/usr/bin"\nlist = ["a", "b"]\n' for n in range(15 * scale))
    return 'swarm-resources = "DOCKER_RESOURCE_GPU"\n' + "".join(tables) + '[swarmhook]\nunreserved = "deny"\n'


def _daemon_json(scale):
    resources = [f"gpu_t4={card.uuid}" for card in _cards(8 * scale)]
    return json.dumps({"node-generic-resources": resources, **{f"key{n:05}": n for n in range(10 * scale)}}, indent=2)


def _cdi(scale):
    device = "  - name: {0.uuid}\n    containerEdits:\n      deviceNodes:\n        - path: {0.node}\n"
    return "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n" + "".join(map(device.format, _cards(16 * scale)))


def _stack(scale):
    head, _, services = (REPOSITORY / "config/stacks/from-compose.yaml").read_text().partition("services:\n")
    copies = (services.replace("train:", f"train{n}:").replace("serve:", f"serve{n}:") for n in range(4 * scale))
    return head + "services:\n" + "".join(copies)


def _read_config(text):
    editor = ConfigEditor(text, "config.toml")
    editor.add_variables(["DOCKER_RESOURCE_GPU_T4"])
    return settings.parse(editor.result(), "config.toml")


def _read_stack(text):
    stack = StackFile(text, "stack.yaml")
    return check(stack, None), convert(stack, lambda: "gpu_t4")


READERS = {
    "spec": (_spec, lambda text: fastjson.dumps(spec.parse(text.encode(), "config.json"))),
    "hook state": (_state, lambda text: fastjson.parse_object(text.encode(), "state", "")),
    "config.toml": (_config, _read_config),
    "daemon.json": (_daemon_json, lambda text: DaemonJson(text, "daemon.json").edited({"labels": ["a=b"]})),
    "CDI spec": (_cdi, lambda text: cdi_format.parse(text, "nvidia.yaml")),
    "stack file": (_stack, _read_stack),
    "inventory": (lambda scale: gpus.smi_csv(_cards(8 * scale)), lambda text: smi.parse(text, "gpus.csv")),
}
