"""One lab node: a real dockerd in its own network, mount, PID, UTS and cgroup namespaces."""

import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

from swarmhook.runtime import paths

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_HOOK, NVIDIA_RUNTIME, SCRIPTS
from .cgroups import Cgroups
from .supplies import ENGINE, IMAGE, PATH

HERE = Path(__file__).parent
CDI_SPEC = "/run/cdi/nvidia.json"
IMAGES = {
    "plain": (),
    "cuda": CUDA_IMAGE,
    "cuda13": (f"{NVD}=all", "CUDA_VERSION=13.0.0", "NVIDIA_REQUIRE_CUDA=cuda>=13.0"),
    "legacy": ("CUDA_VERSION=9.0.176",),
}
# No driver answers major 195, so a node that the cgroup allows fails with another error than a denied one.
_LOOK = """
for minor in 0 1 2 3 4 5 6 7; do
    [ ! -c /dev/nvidia$minor ] || echo has /dev/nvidia$minor
    mknod /dev/probe$$.$minor c 195 $minor 2>/dev/null || continue
    cat /dev/probe$$.$minor 2>&1 | grep -q 'not permitted' || echo opens /dev/nvidia$minor
done
"""


def wait_for(probe, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.15)
    return found


def _gpus_in(report):
    lines = [line.split() for line in report.splitlines()]
    present, openable = ([node for word, node in lines if word == wanted] for wanted in ("has", "opens"))
    assert present == openable, f"the container has {present} but may open {openable}"
    return present


class Host:
    def __init__(self, name, folder):
        self.name, self.folder, self.cards = name, folder, []
        self._cgroups = Cgroups(f"{folder.parent.name}-{name}")
        folder.mkdir()
        settings = {"NAME": name, "FOLDER": folder, "LAB": HERE, "ENGINE": ENGINE, "NVML": gpus.nvml_folder()}
        with (folder / "boot.log").open("w") as log:
            self._holder = subprocess.Popen(
                self._cgroups.command("unshare", "-nmpuCf", "--kill-child", "--mount-proc", "bash", HERE / "boot.sh"),
                env={"PATH": PATH, **settings},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: (folder / "booted").exists() or self._holder.poll() is not None, f"{name} to boot")
        assert (folder / "booted").exists(), (folder / "boot.log").read_text()
        self.pid = int(subprocess.check_output(["pgrep", "-P", str(self._holder.pid)]))

    def halt(self):
        os.kill(self.pid, signal.SIGKILL)
        self._holder.wait()
        self._cgroups.remove()

    def attempt(self, script, stdin="", seconds=300):
        enter = ["nsenter", "-t", str(self.pid), "--net", "--mount", "--pid", "--uts", "--cgroup"]
        env = {"PATH": PATH, "LANG": "C.UTF-8", "HOME": str(self.folder)}
        command = self._cgroups.command(*enter, "bash", "-c", script)
        return subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=seconds)

    def run(self, script, stdin=""):
        done = self.attempt(script, stdin)
        assert done.returncode == 0, f"{self.name}: {script}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        return done.stdout.strip()

    def write(self, path, content):
        self.run(f"mkdir -p {os.path.dirname(path)} && cat >{path}", content)

    def read(self, path):
        return self.run(f"cat {path}")

    def prepend_config(self, line):
        self.write(paths.CONFIG, f"{line}\n{self.read(paths.CONFIG)}\n")

    def edit_daemon_json(self, **changes):
        present = json.loads(self.attempt(f"cat {paths.DAEMON_JSON}").stdout or "{}")
        changes = {key.replace("_", "-"): value for key, value in changes.items()}
        self.write(paths.DAEMON_JSON, json.dumps({**present, **changes}))

    def plug(self, cards, **driver):
        """Make these the node's GPUs: in NVML, in /dev and in a CDI spec."""
        self.cards = cards
        self.write("/etc/simulated-gpus", gpus.nvml_table(cards, **driver))
        nodes = "".join(f"; mknod -m 666 /dev/nvidia{minor} c 195 {minor}" for minor in {c.minor for c in cards})
        self.run("rm -f /dev/nvidia[0-9]*" + nodes)
        self.write(CDI_SPEC, json.dumps(gpus.cdi_spec(cards)))

    def install_swarmhook(self):
        self.run(f"ln -sf {SCRIPTS}/swarmhook* /usr/bin/")

    def install_toolkit(self):
        for name in (NVIDIA_RUNTIME, NVIDIA_HOOK):
            self.write(f"/usr/bin/{name}", "#!/usr/bin/python3 -IS\n" + (HERE / "toolkit.py").read_text())
            self.run(f"chmod +x /usr/bin/{name}")

    def start_docker(self):
        self.run("systemctl start docker || { tail /var/log/dockerd.log; exit 1; }")
        self.load_images()

    def load_images(self):
        for image, variables in IMAGES.items():
            changes = [word for variable in variables for word in ("-c", f"ENV {variable}")]
            self.run(f"docker import {shlex.join(changes)} {IMAGE} {image}")

    def start(self, arguments):
        return self.run(f"docker run -d --stop-timeout 0 {arguments} sleep 3600")

    def gpus_of_run(self, arguments):
        return _gpus_in(self.run(f"docker run --rm -i {arguments} sh", _LOOK))

    def refusal_of_run(self, arguments):
        done = self.attempt(f"docker run --rm {arguments} true")
        assert done.returncode and "swarmhook: " in done.stderr, done.stderr
        return done.stderr

    def gpus_of(self, container):
        """The GPU nodes in a container, having checked that it may open those and no others."""
        return _gpus_in(self.run(f"docker exec -i {container} sh", _LOOK))

    def env_of(self, container):
        entries = self.run(f"docker exec {container} cat /proc/1/environ").split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def containers(self, service):
        return self.run(f"docker ps -q --no-trunc -f label=com.docker.swarm.service.name={service}").split()

    def wait_for_task(self, service):
        return self.wait_for_tasks(service, 1)[0]

    def wait_for_tasks(self, service, number):
        wait_for(lambda: len(self.containers(service)) == number, f"{number} of {service} on {self.name}")
        return self.containers(service)

    def report(self, command):
        done = self.attempt(f"swarmhook {command} --json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def holders(self):
        return [holder for gpu in self.report("status")["node"]["gpus"] for holder in gpu["holders"]]

    def events(self):
        lines = self.attempt(f"cat {paths.EVENTS}").stdout.splitlines()
        return [json.loads(line) for line in lines]
