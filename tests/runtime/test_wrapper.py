"""The front script and `swarmhook-runtime`, as containerd sees them."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from swarmhook.base import limits, paths
from swarmhook.configure import front
from swarmhook.node import settings
from swarmhook.runtime.wrapper import RuncCall

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_RUNTIME, SCRIPTS, sample_spec

A = gpus.t4(0).uuid
RESERVED = f"DOCKER_RESOURCE_GPU_T4={A}"


@pytest.fixture
def configured(machine):
    machine.configure()
    return machine


@pytest.fixture(params=["front", "swarmhook-runtime"])
def entry(request, configured):
    return configured.path(paths.RUNTIME_FRONT) if request.param == "front" else SCRIPTS / request.param


@pytest.mark.parametrize(
    ("line", "creates"),
    [
        ("create --bundle B id", True),
        ("--root create --log-format=json --systemd-cgroup create -b B create", True),
        ("-root=/r --debug run --detach -bundle=B id", True),
        ("restore --image-path create --b B id", True),
        ("create --bundle /nowhere --pid-file -b id --bundle B", True),
        ("create id", True),
        ("create -b B -- -b", True),
        ("start create", False),
        ("--root create delete --force create", False),
        ("--log run exec --process p create run", False),
        ("create --help", False),
        ("--version", False),
        ("features", False),
        ("", False),
    ],
)
def test_the_command_line_is_read_as_runc_reads_it(configured, entry, line, creates):
    bundle = configured.bundle(RESERVED)
    arguments = line.replace("B", str(bundle)).split()
    outcome = configured.run([entry, *arguments], bundle, cwd=configured.root if "B" in line else bundle)
    assert outcome.call == [NVIDIA_RUNTIME if creates else "runc", *arguments]
    assert (NVD in outcome.env) == creates == RuncCall(arguments).creates


@pytest.mark.parametrize(
    ("env", "fields", "went_to"),
    [
        ([], {}, "runc"),
        (CUDA_IMAGE, {}, NVIDIA_RUNTIME),
        (["CUDA_VERSION=9.0"], {}, NVIDIA_RUNTIME),
        (["CUDA_VERSION=12.2", "NVIDIA_REQUIRE_CUDA=cuda>=12.2"], {}, "runc"),
        ([f"{NVD}=none"], {}, NVIDIA_RUNTIME),
        ([f"{NVD}=", "CUDA_VERSION=9.0"], {}, "runc"),
        ([f"{NVD}=all", f"{NVD}=0,void"], {}, "runc"),
        ([], {"annotations": {"cdi.k8s.io/x": "nvidia.com/gpu=0"}}, NVIDIA_RUNTIME),
    ],
)
def test_unreserved_containers_go_where_they_would_have_gone(configured, env, fields, went_to):
    configured.configure("--unreserved", "allow")
    assert configured.create(*env, **fields).went_to == went_to


def test_the_rest_of_the_spec_survives(configured):
    spec = sample_spec(
        RESERVED, "GREETING=h\u00e9 \U0001f600 \u2028 \ud800", future={"max": 2**64 - 1, "x": [None, 1.5]}
    )
    bundle = configured.bundle()
    (bundle / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(spec, indent=3).replace("\n", "\r\n").encode())
    (bundle / "config.json").chmod(0o640)
    before = (bundle / "config.json").stat()
    outcome = configured.create_from(bundle)

    spec["process"]["env"] = [*(e for e in spec["process"]["env"] if e != RESERVED), RESERVED, f"{NVD}={A}"]
    spec["annotations"] = {"swarmhook.units": A}
    assert outcome.spec == spec and list(outcome.spec) == list(spec)
    after = (bundle / "config.json").stat()
    assert after.st_mode == before.st_mode and after.st_ino != before.st_ino  # renamed into place
    assert os.listdir(bundle) == ["config.json"]


@pytest.mark.parametrize("ignored", [(), (signal.SIGPIPE, signal.SIGHUP)])
def test_the_next_program_inherits_everything(configured, ignored):
    def look(program, command):
        report = configured.spy_on(program, "grep SigIgn /proc/$$/status; ls /proc/$$/fd; echo $PPID; cat; env | sort")
        with open(os.devnull) as extra:
            descriptor = extra.fileno()
            prepare = lambda: [signal.signal(number, signal.SIG_IGN) for number in ignored]  # noqa: E731
            configured.run(command, None, input="typed\n", pass_fds=[descriptor], preexec_fn=prepare)
        return [line for line in report.read_text().splitlines() if not line.startswith(("CALL_", "SWARMHOOK_HAND"))]

    direct = look("runc", [configured.bin / "runc"])
    assert look(NVIDIA_RUNTIME, configured.create_command(configured.bundle(RESERVED))) == direct
    assert "typed" in direct and str(os.getpid()) in direct


def test_a_refusal_is_the_last_error_in_the_log(configured):
    bundle = configured.bundle('DOCKER_RESOURCE_GPU_T4="\n')
    (bundle / "log.json").write_text('{"level":"info","msg":"earlier"}\n')
    outcome = configured.create_from(bundle)
    _, record = map(json.loads, (bundle / "log.json").read_text().splitlines())
    assert (record["level"], record["msg"] + "\n") == ("error", outcome.refusal)
    assert record["time"].endswith("Z")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f'{{"process": {{"env": ["{RESERVED}"', "is not valid JSON"),
        (f'["{RESERVED}"]', "not a JSON object"),
        (f'{{"process": {{"env": "{RESERVED}"}}}}', "process.env"),
        (f'{{"mounts": [1], "x": "{RESERVED}"}}', "mounts"),
        (f'{{"x": 1e999, "process": {{"env": ["{RESERVED}"]}}}}', "too large"),
        (f'{{"{NVD}": ' + "[" * 100_000, "nested deeper"),
        (f'{{"{NVD}": "' + "x" * limits.SPEC, "larger than the limit of 16 MiB"),
        (None, "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_spec_gets_one_line_and_stays_as_it_is(configured, content, words):
    path = configured.bundle() / "config.json"
    path.unlink() if content is None else path.write_text(content)
    refusal = configured.create_from(path.parent).refusal
    assert words in refusal and str(path) in refusal
    assert (path.read_text() if path.exists() else None) == content
    assert configured.create(RESERVED).visible == [A]  # no lease was left


def test_config_toml_names_the_low_level_runtime(machine):
    machine.install("crun", (machine.bin / "runc").read_text())
    machine.write(paths.CONFIG, '[nvidia-container-runtime]\nruntimes = ["absent", "crun", "runc"]\n')
    machine.configure()
    assert machine.create().went_to == "crun"
    assert machine.run([SCRIPTS / "swarmhook-runtime", "kill", "id"], None).went_to == "crun"


def test_it_cannot_loop_into_itself(machine):
    ours = machine.path(paths.RUNTIME_FRONT)
    (machine.bin / "alias").symlink_to(ours)
    listed = json.dumps([str(ours), "alias", str(SCRIPTS / "swarmhook-runtime"), NVIDIA_RUNTIME])
    machine.write(paths.CONFIG, f"[nvidia-container-runtime]\nruntimes = {listed}\n")
    machine.configure()
    for callback in (ours, SCRIPTS / "swarmhook-runtime"):
        machine.install(NVIDIA_RUNTIME, f'#!/bin/sh\nexec {callback} "$@"\n')
        assert machine.create(*CUDA_IMAGE).went_to == "runc"
    (machine.bin / "runc").unlink()
    (machine.bin / "runc").symlink_to(ours)
    assert "runc is a link to swarmhook" in machine.create().refusal


def install_front(machine, **programs):
    runtime = settings.load(str(machine.root)).runtime
    script = front.render(paths.RUNTIME_FRONT, runtime, str(machine.bin / "runc"), **programs)
    machine.write(paths.RUNTIME_FRONT, script)
    return script


def test_only_a_gpu_create_starts_python(configured):
    configured.install("python", "#!/bin/sh\nexit 77\n")
    install_front(configured, python=str(configured.bin / "python"))
    shutil.rmtree(configured.path("/etc"))
    assert configured.create(RESERVED).status == 77
    assert configured.create("PLAIN=1").went_to == "runc"
    for verb in ("start", "exec", "kill", "delete"):
        assert configured.create_from(configured.bundle(RESERVED), verb).went_to == "runc"


def test_paths_with_spaces_and_quotes_survive(configured):
    folder = configured.folder / 'it\'s "odd" $(here) `and` @RUNC@ \\ \n\u00e9'
    shutil.copytree(paths.PACKAGE, folder / "swarmhook")
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    programs = {"python": str(folder / "python"), "launcher": str(folder / "swarmhook/runtime/launch.py")}
    assert front.programs_in(install_front(configured, **programs)).items() >= programs.items()
    assert configured.create_from(configured.bundle(RESERVED).rename(folder / "a bundle")).visible == [A]


def test_the_create_path_imports_only_these_modules(node):
    def imports(*arguments):
        done = subprocess.run(
            [sys.executable, "-I", "-S", "-X", "importtime", *arguments], env=node.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    node.create("DOCKER_RESOURCE_GPU_L4=1")  # builds the snapshot
    bundle = node.bundle(RESERVED, *CUDA_IMAGE)
    used = imports(paths.LAUNCHER, "1", "runtime", str(node.bin / "runc"), "", "create", "-b", str(bundle), "id")
    others = {
        name
        for name in used - imports("-c", "import os")
        if not name.startswith(("swarmhook.runtime", "swarmhook.base"))
    }
    assert others <= {"swarmhook", "__future__", "_json", "_signal", "fcntl", "gc", "time"}
    assert "swarmhook.runtime.cdi" in used


def test_without_the_package_the_front_refuses_reservations_alone(machine):
    machine.configure("--kind", "train.v2")
    script = machine.read(paths.RUNTIME_FRONT).replace(paths.LAUNCHER, "/gone")
    machine.write(paths.RUNTIME_FRONT, script)
    for reservation in ("DOCKER_RESOURCE_TRAIN.V2=1", RESERVED):
        assert "no longer installed" in machine.create(reservation, *CUDA_IMAGE).refusal
    assert machine.create("DOCKER_RESOURCE_GPU_MEM=4000").status == 0
