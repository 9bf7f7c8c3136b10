"""Stands in for nvidia-container-runtime and its hook, by the name that it is installed under.

It records each call, follows the toolkit's order of precedence, and injects device nodes alone.
"""

import json
import os
import sys
from pathlib import Path

import tomllib

HOOK = "nvidia-container-runtime-hook"
VERSION_FILE = Path("/etc/lab-toolkit-version")


def load_config(explicit=None):
    default = f"{os.environ.get('XDG_CONFIG_HOME', '/etc')}/nvidia-container-runtime/config.toml"
    path = Path(explicit or default)
    return tomllib.loads(path.read_text()) if path.exists() else {}


def requested(spec, config, read_annotations):
    env = dict(entry.split("=", 1) for entry in spec["process"]["env"])
    annotations = spec.get("annotations", {}) if read_annotations else {}
    names = [value for key, value in annotations.items() if key.startswith("cdi.k8s.io/")]
    if not names and config.get("accept-nvidia-visible-devices-as-volume-mounts"):
        mounted = (mount["destination"] for mount in spec["mounts"] if mount["source"] == "/dev/null")
        names = [os.path.basename(path) for path in mounted if path.startswith("/var/run/nvidia-container-devices")]
    privileged = "CAP_SYS_ADMIN" in spec["process"]["capabilities"]["bounding"]
    if not names and (privileged or config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True)):
        is_legacy = env.get("CUDA_VERSION") and not env.get("NVIDIA_REQUIRE_CUDA")
        names = [env[name] for name in config.get("swarm-resource", "").split(",") if name in env]
        names = names or [env.get("NVIDIA_VISIBLE_DEVICES", "all" if is_legacy else "void")]

    rows = [line.split("|") for line in Path("/etc/simulated-gpus").read_text().splitlines()[1:]]
    minors = {name: int(row[3]) for index, row in enumerate(rows) for name in (row[0], str(index))}
    items = [item.rpartition("=")[2] for name in names for item in name.split(",") if item]
    if not items or "void" in items:
        return []
    if unknown := set(items) - {*minors, "all", "none"}:
        sys.exit(f"unknown device {unknown}")
    return [255, *sorted(set(minors.values()) if "all" in items else {minors[i] for i in items if i != "none"})]


def node_path(minor):
    return "/dev/nvidiactl" if minor == 255 else f"/dev/nvidia{minor}"


def runtime(arguments):
    config = load_config()
    if "--version" in arguments:
        print("NVIDIA Container Runtime version", VERSION_FILE.read_text() if VERSION_FILE.exists() else "1.20.0")
        sys.stdout.flush()
    if "create" in arguments:
        path = Path(arguments[arguments.index("--bundle") + 1], "config.json")
        spec = json.loads(path.read_text())
        hooks = spec.setdefault("hooks", {}).setdefault("prestart", [])
        others = [hook for hook in hooks if not hook["path"].endswith("/" + HOOK)]
        if config.get("nvidia-container-runtime", {}).get("mode") != "legacy":
            hooks[:] = others
            for minor in requested(spec, config, read_annotations=True):
                numbers = {"type": "c", "major": 195, "minor": minor}
                spec["linux"].setdefault("devices", []).append({"path": node_path(minor), "fileMode": 0o666, **numbers})
                spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})
        elif hooks == others:
            hook = os.path.join("/usr/bin", config.get(HOOK, {}).get("path", HOOK))
            hooks.append({"path": hook, "args": [os.path.basename(hook), "prestart"]})
        path.write_text(json.dumps(spec))
    os.execvp("runc", ["runc", *arguments])


def hook(arguments):
    config = load_config(arguments[1] if arguments[0] == "-config" else None)
    state = json.load(sys.stdin)
    spec = json.loads(Path(state["bundle"], "config.json").read_text())
    cgroups = dict(line.split(":")[1:] for line in Path(f"/proc/{state['pid']}/cgroup").read_text().splitlines())
    for minor in requested(spec, config, read_annotations=False):
        Path(f"/sys/fs/cgroup/devices{cgroups['devices']}/devices.allow").write_text(f"c 195:{minor} rwm")
        node = f"/proc/{state['pid']}/root{spec['root']['path']}{node_path(minor)}"
        os.mknod(node, 0o20666, os.makedev(195, minor))


if __name__ == "__main__":
    with open("/run/toolkit.calls", "a") as record:
        record.write(" ".join(sys.argv) + "\n")
    (hook if sys.argv[0].endswith(HOOK) else runtime)(sys.argv[1:])
