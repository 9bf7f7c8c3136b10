"""A node in a scratch folder: swarmhook is real, and runc and NVIDIA's programs only record their calls."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from click.testing import CliRunner

from swarmhook.base import paths
from swarmhook.cli.main import main
from swarmhook.node import offers
from swarmhook.runtime.recovery import DOCKER_BUNDLES

from . import gpus

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = Path(sys.executable).parent
NVD = "NVIDIA_VISIBLE_DEVICES"
CONTAINERS = "/var/lib/docker/containers"
CUDA_IMAGE = (f"{NVD}=all", "CUDA_VERSION=12.2.0", "NVIDIA_REQUIRE_CUDA=cuda>=12.2")
NVIDIA_RUNTIME, NVIDIA_HOOK = "nvidia-container-runtime", "nvidia-container-runtime-hook"
_HOST_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random")
_RECORDER = '#!/bin/sh\nprintf "%s\\0" "${0##*/}" "$@" >"${CALL_RECORD:-/dev/null}"\n'


def sample_spec(*env, **fields):
    spec = json.loads((REPOSITORY / "config/bundle/config.json").read_text())
    spec["process"]["env"] = ["PATH=/usr/bin:/bin", *env]
    return {**spec, **fields}


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    bundle: Path
    call: list

    @property
    def went_to(self):
        return self.call[0] if self.call else None

    @property
    def spec(self):
        return json.loads((self.bundle / "config.json").read_text())

    @property
    def env(self):
        return dict(entry.split("=", 1) for entry in self.spec["process"]["env"])

    @property
    def visible(self):
        assert self.status == 0, self.stderr
        (entry,) = (entry for entry in self.spec["process"]["env"] if entry.startswith(NVD + "="))
        return entry.partition("=")[2].split(",")

    @property
    def nodes(self):
        return [device["path"] for device in self.spec["linux"].get("devices", ())]

    @property
    def refusal(self):
        assert (self.status, self.call, self.stdout) == (1, [], "")
        assert self.stderr.startswith("swarmhook: ") and self.stderr.count("\n") == 1, self.stderr
        assert "unexpected" not in self.stderr
        return self.stderr


class Machine:
    def __init__(self, folder, cards=()):
        self.folder = Path(folder).resolve()
        self.root, self.bin = self.folder / "root", self.folder / "bin"
        self.root.mkdir(parents=True)
        self.bin.mkdir()
        self._numbers = count()
        # An empty library keeps a real driver on the test machine out of the picture.
        (self.folder / "libnvidia-ml.so.1").touch()
        self.env = {
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "SWARMHOOK_ROOT": str(self.root),
            "LD_LIBRARY_PATH": str(self.folder),
            "SIMULATED_GPUS": str(self.folder / "gpus"),
            "DOCKER_HOST": f"unix://{self.folder}/docker.sock",
        }
        for name in ("runc", NVIDIA_RUNTIME, NVIDIA_HOOK):
            self.install(name, _RECORDER)
        self.install("dockerd", "#!/bin/sh\n")
        self.cards = list(cards)

    def install(self, name, script):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def plug(self, cards, **driver):
        self.cards = list(cards)
        (self.folder / "gpus").write_text(gpus.nvml_table(cards, **driver))
        self.env["LD_LIBRARY_PATH"] = str(gpus.nvml_folder())
        self.path(paths.SNAPSHOT).unlink(missing_ok=True)

    def set_facts(self, *facts):
        """What the driver says from now on, as in set_facts("0 lost", "1 recovery 1"). See nvml.c."""
        (self.folder / "gpus.facts").write_text("".join(f"{fact}\n" for fact in facts))

    def add_cdi_spec(self, spec=None, path="/etc/cdi/nvidia.json"):
        """Unprivileged tests cannot make device nodes, so links to harmless ones play the part."""
        self.path("/dev").mkdir(exist_ok=True)
        links = {c.node: _HOST_DEVICES[c.minor % 4] for c in self.cards}
        links.update({"/dev/nvidiactl": "/dev/urandom", "/dev/nvidia-uvm": "/dev/urandom"})
        for name, target in links.items():
            if not self.path(name).is_symlink():
                self.path(name).symlink_to(target)
        self.write(path, json.dumps(spec or self.cdi_spec()))

    def cdi_spec(self):
        return gpus.cdi_spec(self.cards, str(self.root))

    def path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, content):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self, path):
        return self.path(path).read_bytes().decode()

    def edit_config(self, top="", bottom=""):
        self.write(paths.CONFIG, f"{top}\n{self.read(paths.CONFIG)}\n{bottom}\n")

    def set_choice(self, line):
        self.write(paths.CONFIG, self.read(paths.CONFIG).replace("[swarmhook]\n", f"[swarmhook]\n{line}\n"))

    def files(self):
        """Every file outside our own run-time state and backups."""
        found = (path for top in ("etc", "usr") for path in (self.root / top).rglob("*") if path.is_file())
        return {"/" + str(path.relative_to(self.root)): path.read_bytes() for path in found}

    @property
    def daemon(self):
        return json.loads(self.read(paths.DAEMON_JSON))

    @property
    def resources(self):
        return self.daemon.get("node-generic-resources", [])

    @property
    def offered(self):
        """The resources, with each count of ours spelt out as the units that it means."""
        stored = offers.load(str(self.root))
        entries = []
        for entry in self.resources:
            kind, _, value = entry.partition("=")
            is_our_count = value.isdigit() and kind in stored
            entries += [f"{kind}={unit}" for unit in stored[kind].units] if is_our_count else [entry]
        return entries

    def record(self, container, name, task="", env=(), state=None, labels=None, image="", **host_config):
        """Put a container into Docker's files."""
        labels = {**({"com.docker.swarm.task.id": task} if task else {}), **(labels or {})}
        config = {"Labels": labels, "Env": list(env), "Image": image}
        record = {
            "Name": f"/{name}.{task}" if task else f"/{name}",
            "Config": config,
            "State": state or {"Running": True},
        }
        self.write(f"{CONTAINERS}/{container}/config.v2.json", json.dumps(record))
        self.write(f"{CONTAINERS}/{container}/hostconfig.json", json.dumps(host_config))

    def docker_bundle(self, name, *env, task="", host_config=None, **fields):
        """A bundle as Docker makes it: beside the others, and with a mount that leads to the container's record."""
        container = hashlib.sha256(name.encode()).hexdigest()
        self.record(container, name, task, env, **(host_config or {}))
        hosts = {"destination": "/etc/hosts", "source": str(self.path(f"{CONTAINERS}/{container}/hosts"))}
        bundle = f"{DOCKER_BUNDLES[0]}/{container}"
        self.write(f"{bundle}/config.json", json.dumps(sample_spec(*env, mounts=[hosts], **fields)))
        return self.path(bundle)

    def cli(self, *arguments, **more):
        return CliRunner().invoke(main, list(map(str, arguments)), env=self.env, catch_exceptions=False, **more)

    def configure(self, *arguments, status=0):
        if self.env["LD_LIBRARY_PATH"] == str(self.folder):
            (self.folder / "gpus.csv").write_text(gpus.smi_csv(self.cards))
            arguments += ("--gpus-from", self.folder / "gpus.csv")
        result = self.cli("configure", *arguments)
        assert result.exit_code == status, result.output
        return result

    def bundle(self, *env, **fields):
        folder = self.folder / f"bundle{next(self._numbers)}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(sample_spec(*env, **fields)))
        return folder

    def create_command(self, bundle, verb="create"):
        log = ["--log", f"{bundle}/log.json", "--log-format", "json"]
        return [
            str(self.path(paths.RUNTIME_FRONT)),
            "--root",
            "/run/x",
            *log,
            verb,
            "--bundle",
            str(bundle),
            bundle.name,
        ]

    def run(self, command, bundle, **more):
        record = self.folder / f"call{next(self._numbers)}"
        env = {**self.env, "CALL_RECORD": str(record), **more.pop("env", {})}
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=120, **more)
        call = os.fsdecode(record.read_bytes()).split("\0")[:-1] if record.exists() else []
        return Outcome(done.returncode, done.stdout, done.stderr, bundle, call)

    def create(self, *env, **fields):
        return self.create_from(self.bundle(*env, **fields))

    def create_from(self, bundle, verb="create"):
        return self.run(self.create_command(bundle, verb), bundle)

    def prestart(self, *env, arguments=("prestart",), **fields):
        bundle = self.bundle(*env, **fields)
        state = json.dumps({"ociVersion": "1.0.2", "id": bundle.name, "status": "creating", "bundle": str(bundle)})
        return self.run([SCRIPTS / "swarmhook-prestart", *arguments], bundle, input=state)

    def hook_front(self, bundle, state):
        """As runc runs a hook: in the bundle, with the state on stdin."""
        return self.run([self.path(paths.HOOK_FRONT), "prestart"], bundle, input=state, cwd=bundle)

    def spy_on(self, name, commands):
        """Have a program also write the output of some shell commands to a file, which is returned."""
        report = self.folder / f"{name}.report"
        self.install(name, f"{_RECORDER}{{ {commands}\n}} >{shlex.quote(str(report))}\n")
        return report
