"""One lab node: real systemd and real Docker, with simulated GPUs."""

import io
import json
import shlex
import sys

from ruamel.yaml import YAML

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVIDIA_HOOK, NVIDIA_RUNTIME, REPOSITORY, SCRIPTS
from . import driver, images, supplies
from .sandbox import Sandbox, wait_for

CDI_SPEC = "/run/cdi/nvidia.yaml"
GPU_TABLE = "/etc/simulated-gpus"
_TOOLKIT = f"""#!{sys.executable} -I
import sys

sys.path.insert(0, {str(REPOSITORY)!r})
from tests.lab.toolkit import main

main()
"""
_CDI_HOOK = '#!/bin/sh\necho "$*" >>/run/cdi-hook.calls\n'
# No driver answers, so a node that the cgroup allows fails with another error than a denied one.
_LOOK = """
for minor in 0 1 2 3 4 5 6 7; do
    [ ! -c /dev/nvidia$minor ] || echo has /dev/nvidia$minor
    mknod /dev/probe$$.$minor c 195 $minor 2>/dev/null || continue
    case $( (: </dev/probe$$.$minor) 2>&1) in *"not permitted"*) ;; *) echo opens /dev/nvidia$minor ;; esac
done
"""
_OPEN_EACH = """
for node in /dev/nvidia* /dev/nvidia-caps/*; do
    [ -c $node ] || continue
    case $( (: <$node) 2>&1) in *"not permitted"*) ;; *) echo $node ;; esac
done
"""


def _gpus_in(report):
    lines = [line.split() for line in report.splitlines()]
    present, openable = ([node for word, node in lines if word == wanted] for wanted in ("has", "opens"))
    assert present == openable, f"the container has {present} but may open {openable}"
    return present


def _as_yaml(value):
    text, yaml = io.StringIO(), YAML()
    yaml.indent(mapping=4, sequence=6, offset=4)
    yaml.dump(value, text)
    return "---\n" + text.getvalue()


def _write_command(path, content):
    return f"printf %s {shlex.quote(content)} >{path}"


class Host(Sandbox):
    def __init__(self, name, folder, cgroup_version=2, engine=supplies.CURRENT):
        super().__init__(name, folder, cgroup_version, engine)
        self.cards = []

    def boot(self):
        self.power_on()

        def has_booted():
            return self.attempt("systemctl is-system-running --wait").stdout.strip() in ("running", "degraded")

        wait_for(has_booted, f"the units of {self.name} to start")

    def reboot(self):
        """As after a power cut: /run, /dev and the boot id are new, and the disk is as it was."""
        self.power_off()
        self.boot()

    def prepend_config(self, line):
        self.write(paths.CONFIG, f"{line}\n{self.read(paths.CONFIG)}\n")

    def edit_daemon_json(self, **changes):
        present = json.loads(self.attempt(f"cat {paths.DAEMON_JSON}").stdout or "{}")
        changes = {key.replace("_", "-"): value for key, value in changes.items()}
        self.write(paths.DAEMON_JSON, json.dumps({**present, **changes}))

    def plug(self, cards, **about_driver):
        """Make these the node's GPUs, now and after a reboot: in NVML, in /dev and in a CDI spec."""
        self.cards = cards
        version = about_driver.get("driver", gpus.DRIVER)
        script = [
            _write_command(GPU_TABLE, gpus.nvml_table(cards, **about_driver)),
            _write_command("/etc/lab/load-driver", driver.load_script(cards, version)),
            "sh -e /etc/lab/load-driver",
        ]
        if cards:
            script += [
                _write_command(driver.CDI_HOOK, _CDI_HOOK),
                f"chmod +x {driver.CDI_HOOK}",
                _write_command("/etc/lab/nvidia.yaml", _as_yaml(driver.cdi_spec(cards, version))),
                f"install -D -m 644 /etc/lab/nvidia.yaml {CDI_SPEC}",
            ]
        else:
            script.append(f"rm -f /etc/lab/nvidia.yaml {CDI_SPEC}")
        self.run("bash -e", "\n".join(script))

    def remove_driver(self):
        """Make it a machine that never had a GPU, even if the one that runs the lab has a card."""
        self.plug([])
        self.run("[ ! -d /sys/bus/pci/devices ] || mount -t tmpfs tmpfs /sys/bus/pci/devices")
        libraries = " ".join(f"{driver.LIBRARY_FOLDER}/{name}.so*" for name in driver.LIBRARIES)
        self.run(f"rm -rf /dev/nvidia* /etc/lab/load-driver {GPU_TABLE} {libraries}")

    def set_facts(self, *facts):
        """What the driver says from now on, as in set_facts("0 lost", "1 recovery 1"). See nvml.c."""
        path = f"{GPU_TABLE}.facts"
        self.run(f"cat >{path}.new && mv {path}.new {path}", "".join(f"{fact}\n" for fact in facts))

    def cdi_spec(self):
        return YAML(typ="safe").load(self.read(CDI_SPEC))

    def write_cdi_spec(self, spec):
        self.write(CDI_SPEC, _as_yaml(spec))

    def install_swarmhook(self):
        """With the monitor masked, since dozens of them would starve the tests. `monitors.turn_on` undoes that."""
        self.run(f"ln -sf {shlex.quote(str(SCRIPTS))}/swarmhook* /usr/bin/")
        self.run("ln -sf /dev/null /etc/systemd/system/swarmhook-monitor.service")

    def install_toolkit(self):
        runtime, hook = f"/usr/bin/{NVIDIA_RUNTIME}", f"/usr/bin/{NVIDIA_HOOK}"
        self.run(f"tee {runtime} >{hook} && chmod +x {runtime} {hook}", _TOOLKIT)

    def start_docker(self):
        """Now, and at each boot."""
        self.run("ln -sf /lib/systemd/system/docker.service /etc/systemd/system/multi-user.target.wants/")
        self._have_docker("start")
        self.load_images()

    def restart_docker(self):
        self._have_docker("restart")

    def stop_docker(self):
        """Its socket too, which would start it again for the next client."""
        self.run("systemctl stop docker.socket docker.service")

    def _have_docker(self, verb):
        # The unit allows three starts a minute.
        self.attempt("systemctl reset-failed docker.service docker.socket")
        self.run(f"systemctl {verb} docker || {{ journalctl --unit docker --lines 15 --output cat; exit 1; }}")

    def load_images(self):
        self.run(f"docker load --input {images.folder()}/images.tar")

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

    def openable_in(self, container):
        """Each NVIDIA node that a container has and may open: cards, control nodes and MIG capabilities."""
        return set(self.run(f"docker exec -i {container} sh", _OPEN_EACH).split())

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
