"""Stands in for nvidia-container-runtime and its hook, by the name that it is installed under.

It records each call, follows the toolkit's modes and its order of precedence, and injects device nodes alone.
"""

import json
import os
import sys
from pathlib import Path

from . import device_filter, driver

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HOOK = "nvidia-container-runtime-hook"
VERSION_FILE = Path("/etc/lab-toolkit-version")


def load_config(explicit=None):
    default = f"{os.environ.get('XDG_CONFIG_HOME', '/etc')}/nvidia-container-runtime/config.toml"
    path = Path(explicit or default)
    return tomllib.loads(path.read_text()) if path.exists() else {}


def annotated(spec):
    return [value for key, value in spec.get("annotations", {}).items() if key.startswith("cdi.k8s.io/")]


def mode_of(spec, config):
    mode = config.get("nvidia-container-runtime", {}).get("mode", "auto")
    if mode != "auto":
        return mode
    if annotated(spec):
        return "cdi"
    return "csv" if os.path.exists("/etc/nv_tegra_release") else "jit-cdi"


def requested(spec, config, mode):
    """The ids that a container asks for. The first source that names any is the only one that counts."""
    env = dict(entry.split("=", 1) for entry in spec["process"]["env"])
    names = annotated(spec) if mode == "cdi" else []
    if not names and config.get("accept-nvidia-visible-devices-as-volume-mounts"):
        mounted = (mount["destination"] for mount in spec["mounts"] if mount["source"] == "/dev/null")
        names = [os.path.basename(path) for path in mounted if path.startswith("/var/run/nvidia-container-devices")]
    privileged = "CAP_SYS_ADMIN" in spec["process"]["capabilities"]["bounding"]
    if not names and (privileged or config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True)):
        is_legacy = env.get("CUDA_VERSION") and not env.get("NVIDIA_REQUIRE_CUDA")
        names = [env[name] for name in config.get("swarm-resource", "").split(",") if name in env]
        names = names or [env.get("NVIDIA_VISIBLE_DEVICES", "all" if is_legacy else "void")]
    ids = [item.rpartition("=")[2] for name in names for item in name.split(",") if item]
    return [] if "void" in ids else ids


def nodes_by_id():
    known = {"none": {}, "all": {}}
    for row, line in enumerate(Path("/etc/simulated-gpus").read_text().splitlines()[1:]):
        uuid, _, _, minor, parent, place, _ = line.split("|")
        if parent == "-1":
            known[uuid] = known[str(row)] = driver.nodes_of(int(minor))
        else:
            known[uuid] = known[f"{parent}:{place}"] = driver.nodes_of(int(minor), int(place))
        known["all"].update(known[uuid])
    return known


def nodes_for(ids, mode):
    """The named devices' nodes, and every control node that the host has now."""
    if not ids:
        return {}
    known = nodes_by_id()
    accepted = {"0", "all"} if mode == "csv" else set(known)
    # The toolkit's own README teaches short UUIDs.
    ids = [next((uuid for uuid in known if name[:4] == "GPU-" and uuid.startswith(name)), name) for name in ids]
    if unknown := set(ids) - accepted:
        sys.exit(f"unsupported device id in {mode} mode: {', '.join(sorted(unknown))}")
    nodes = {path: numbers for path, numbers in driver.CONTROL_NODES.items() if os.path.exists(path)}
    for name in ids:
        nodes.update(known[name])
    return nodes


def edit(spec, config):
    mode = mode_of(spec, config)
    hooks = spec.setdefault("hooks", {}).setdefault("prestart", [])
    others = [hook for hook in hooks if not hook["path"].endswith("/" + HOOK)]
    if mode == "legacy":
        if hooks == others:
            path = os.path.join("/usr/bin", config.get(HOOK, {}).get("path", HOOK))
            hooks.append({"path": path, "args": [os.path.basename(path), "prestart"]})
        return
    hooks[:] = others  # this takes away the hook of `docker run --gpus` too
    nodes = nodes_for(requested(spec, config, mode), mode)
    for path, (major, minor) in nodes.items():
        numbers = {"type": "c", "major": major, "minor": minor}
        spec["linux"].setdefault("devices", []).append({"path": path, "fileMode": 0o666, **numbers})
        spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})
    if nodes:
        spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=void")


def runtime(arguments):
    config = load_config()
    if "--version" in arguments:
        print("NVIDIA Container Runtime version", VERSION_FILE.read_text() if VERSION_FILE.exists() else "1.20.0")
        sys.stdout.flush()
    if "create" in arguments:
        path = Path(arguments[arguments.index("--bundle") + 1], "config.json")
        spec = json.loads(path.read_text())
        edit(spec, config)
        path.write_text(json.dumps(spec))
    os.execvp("runc", ["runc", *arguments])


def make_node(path, numbers):
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        os.mknod(path, 0o20666, os.makedev(*numbers))


def allow_behind_runcs_back(pid, spec, devices):
    cgroups = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    if os.path.exists("/sys/fs/cgroup/devices"):
        for major, minor in devices:
            Path(f"/sys/fs/cgroup/devices{cgroups['devices']}/devices.allow").write_text(f"c {major}:{minor} rwm")
        return
    rules = [rule for rule in spec["linux"]["resources"]["devices"] if rule["allow"] and "r" in rule["access"]]
    if any("major" not in rule for rule in rules):
        return  # a privileged container may open everything already
    granted = [(rule["major"], rule.get("minor", device_filter.ANY)) for rule in rules]
    device_filter.allow_only(f"/sys/fs/cgroup{cgroups['']}", [*device_filter.HARMLESS, *granted, *devices])


def hook(arguments):
    config = load_config(arguments[1] if arguments[0] == "-config" else None)
    state = json.load(sys.stdin)
    spec = json.loads(Path(state["bundle"], "config.json").read_text())
    ids = requested(spec, config, "legacy")
    if not ids:
        return
    os.umask(0)
    for path, numbers in driver.CONTROL_NODES.items():
        make_node(path, numbers)  # the real hook loads the kernel modules, and makes their nodes
    nodes = nodes_for(ids, "legacy")
    allow_behind_runcs_back(state["pid"], spec, nodes.values())
    for path, numbers in nodes.items():
        make_node(f"/proc/{state['pid']}/root{spec['root']['path']}{path}", numbers)


def main():
    with open("/run/toolkit.calls", "a") as record:
        record.write(" ".join(sys.argv) + "\n")
    if sys.argv[0].endswith(HOOK):
        hook(sys.argv[1:])
    else:
        runtime(sys.argv[1:])
