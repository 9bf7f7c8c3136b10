"""Kills, full disks, races and undo."""

import errno
import json
import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmhook.base import paths
from swarmhook.base.errors import SwarmhookError
from swarmhook.configure import backups, validate, writer
from swarmhook.configure.plan import Change

from ..support import api, gpus
from ..support.dockerd import running_dockerd
from ..support.machine import SCRIPTS, Machine

CARDS = [gpus.t4(0), gpus.t4(1), gpus.l4(2)]
A = CARDS[0].uuid


def hand_made(folder):
    machine = Machine(folder, CARDS)
    machine.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"NVIDIA-GPU={A[:12]}"]}))
    machine.write(paths.CONFIG, '# mine\nswarm-resource = "DOCKER_RESOURCE_GPU"\n')
    return machine


def fail_at(patch, step, failure):
    """Make the step-th sync or rename fail. The list that is returned fills if it came to that."""
    calls, reached = count(), []

    def guarded(real):
        def call(*arguments):
            if next(calls) == step:
                reached.append(step)
                failure()
            return real(*arguments)

        return call

    for name in ("fsync", "replace"):
        patch.setattr(os, name, guarded(getattr(os, name)))
    return reached


def assert_works(machine):
    """Whatever daemon.json points Docker at is there, and serves every kind that is advertised."""
    tomlkit.parse(machine.read(paths.CONFIG))
    if machine.daemon.get("default-runtime") == "swarmhook":
        assert machine.create().went_to == "runc"
        kind, _, value = machine.resources[0].partition("=")
        assert machine.create(f"DOCKER_RESOURCE_{kind.upper()}={value}").visible[0] == A


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("earlier", "arguments"), [(False, "--by-model"), (True, "--kind new"), (True, "--undo"), (True, "--remove")]
)
def test_a_kill_at_each_step_leaves_a_working_node(tmp_path, earlier, arguments):
    def prepared(name):
        machine = hand_made(tmp_path / name)
        if earlier:
            machine.configure()
        return machine

    def settings_of(machine):
        return machine.read(paths.CONFIG), machine.read(paths.DAEMON_JSON)

    uninterrupted = prepared("whole")
    uninterrupted.configure(*arguments.split())
    for step in count():
        machine = prepared(str(step))
        if not (pid := os.fork()):
            try:
                fail_at(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
                machine.configure(*arguments.split())
            finally:
                os._exit(0)
        if os.waitpid(pid, 0)[1] == 0:
            break
        assert_works(machine)
        machine.configure(*arguments.split())
        assert settings_of(machine) == settings_of(uninterrupted)
    assert step >= 7


def test_a_full_disk_at_each_step_changes_nothing(tmp_path):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for step in range(12):
        machine = hand_made(tmp_path / str(step))
        before = machine.files()
        with pytest.MonkeyPatch.context() as patch:
            reached = fail_at(patch, step, full)
            error = machine.configure(status=1).stderr
        assert reached and "No space left on device" in error
        assert machine.files() == before and backups.latest(str(machine.root)) is None


def test_mode_and_symlinks_stay(machine):
    machine.write("/etc/managed/docker.json", "{}")
    machine.path("/etc/managed/docker.json").chmod(0o640)
    machine.path("/etc/docker").mkdir()
    machine.path(paths.DAEMON_JSON).symlink_to("../managed/docker.json")
    machine.configure()
    assert machine.path(paths.DAEMON_JSON).is_symlink() and machine.resources
    assert machine.path(paths.DAEMON_JSON).stat().st_mode & 0o777 == 0o640
    assert machine.path(paths.BACKUPS).stat().st_mode & 0o777 == 0o700


def test_the_owner_stays(machine, monkeypatch):
    machine.write(paths.DAEMON_JSON, "{}")
    if os.geteuid() == 0:
        os.chown(machine.path(paths.DAEMON_JSON), 12, 34)
    before = machine.path(paths.DAEMON_JSON).stat()
    owners, fchown = [], os.fchown
    monkeypatch.setattr(os, "fchown", lambda file, *owner: (owners.append(owner), fchown(file, *owner)))
    machine.configure()
    after = machine.path(paths.DAEMON_JSON).stat()
    assert owners == [(before.st_uid, before.st_gid)] == [(after.st_uid, after.st_gid)]
    assert after.st_ino != before.st_ino


def test_a_link_out_of_the_root_is_not_followed(machine):
    (machine.folder / "outside.json").write_text("{}")
    machine.path("/etc/docker").mkdir(parents=True)
    machine.path(paths.DAEMON_JSON).symlink_to(machine.folder / "outside.json")
    assert "outside --root" in machine.configure(status=1).stderr
    assert machine.daemon == {}


def test_a_front_script_that_lost_its_mode_is_mended(machine):
    machine.configure()
    machine.path(paths.RUNTIME_FRONT).chmod(0o644)
    machine.configure()
    assert machine.create().went_to == "runc"


def test_an_edit_made_meanwhile_is_not_overwritten(machine):
    machine.write(paths.CONFIG, "theirs")
    with pytest.raises(SwarmhookError, match="was edited while"):
        writer.write(str(machine.root), [Change(paths.DAEMON_JSON, None, b"{}"), Change(paths.CONFIG, b"old", b"new")])
    assert machine.files() == {paths.CONFIG: b"theirs"}


def test_concurrent_runs_lose_no_choice(node):
    commands = [[SCRIPTS / "swarmhook", "configure", "--kind", f"{index}=k{index}"] for index in range(3)]
    with ThreadPoolExecutor() as pool:
        assert [outcome.status for outcome in pool.map(node.run, commands, [None] * 3)] == [0] * 3
    assert sorted(node.offered) == [f"k{index}={card.uuid}" for index, card in enumerate(node.cards)]


def test_remove_keeps_the_runtime_for_containers_but_not_for_tasks(machine):
    def container(name, labels):
        machine.write(f"/srv/docker/containers/{name}/hostconfig.json", '{"Runtime":"swarmhook"}')
        config = {"Name": f"/{name}", "Config": {"Labels": labels}}
        machine.write(f"/srv/docker/containers/{name}/config.v2.json", json.dumps(config))

    machine.write(paths.DAEMON_JSON, '{"data-root": "/srv/docker"}')
    machine.configure()
    container("task", {"com.docker.swarm.task.id": "1"})
    container("web", None)
    assert "created under it (web)" in machine.configure("--remove").stderr
    assert list(machine.daemon["runtimes"]) == ["swarmhook"] and "default-runtime" not in machine.daemon

    shutil.rmtree(machine.path("/srv/docker/containers/web"))
    machine.configure("--remove")
    assert "runtimes" not in machine.daemon and machine.path(paths.RUNTIME_FRONT).exists()


@pytest.mark.parametrize("verb", ["--remove", "--undo"])
@pytest.mark.parametrize("answers", [True, False])
def test_the_script_stays_under_a_running_daemon_whatever_its_pid_file(machine, verb, answers):
    machine.write(paths.DAEMON_JSON, '{"pidfile": "/run/engine.pid"}')
    machine.configure("--no-counts")
    info = api.info_after_reading(machine.daemon) if answers else b"not json"
    with running_dockerd(machine, pid_file="/run/engine.pid"), api.serve(machine.folder / "docker.sock", info=info):
        assert f"{paths.RUNTIME_FRONT} stays" in machine.configure(verb).stderr
    assert machine.create().went_to == "runc"
    machine.configure("--remove")
    assert not machine.path(paths.RUNTIME_FRONT).exists()


def test_code_that_another_user_can_write_is_noticed(tmp_path):
    assert validate.writable_by_others([Path("/bin/sh")]) is None
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib").chmod(0o777)
    assert validate.writable_by_others([Path("/bin/sh"), tmp_path / "lib/absent.py"]) == tmp_path / "lib"


_WORDS = st.text("abcxyz-", min_size=1, max_size=6).map("x-".__add__)
_SCALARS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(st.characters(codec="utf-8"), max_size=8)
_TABLES = st.recursive(
    st.just({}), lambda inner: st.dictionaries(_WORDS, _SCALARS | st.lists(_SCALARS) | inner, max_size=3)
)
_GPU_ENTRIES = st.lists(
    st.tuples(st.sampled_from(["gpu", "NVIDIA-GPU", "gpu_t4"]), st.sampled_from([A, A[:12], "1", "2", "GPU-dead"]))
)


@settings(max_examples=50)
@given(
    other_json=_TABLES,
    other_toml=_TABLES,
    entries=_GPU_ENTRIES,
    indent=st.sampled_from([None, 0, 2, "\t"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    flags=st.sampled_from(
        [
            "",
            "--by-model",
            "--hook",
            "--share 3 --exclude 2",
            "--kind all --kind 1=one",
            "--counts --by-model",
            "--exact",
        ]
    ),
)
def test_any_valid_files_are_kept_settled_and_restored(other_json, other_toml, entries, indent, newline, mark, flags):
    resources = ["ssd=2", *map("=".join, entries)]
    daemon = json.dumps({**other_json, "labels": ["a=b"], "node-generic-resources": resources}, indent=indent)
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, CARDS)
        machine.write(paths.DAEMON_JSON, mark + daemon.replace("\n", newline))
        machine.write(paths.CONFIG, mark + f"# first\n{tomlkit.dumps(other_toml)}# last".replace("\n", newline))
        before = machine.files()

        machine.configure(*flags.split())
        assert machine.daemon.items() >= other_json.items()
        assert "ssd=2" in machine.resources and "a=b" in machine.daemon["labels"]
        toml = machine.read(paths.CONFIG)
        assert tomlkit.parse(toml).unwrap().items() >= other_toml.items() and "# first" in toml and "# last" in toml
        machine.configure("--check")
        machine.configure("--undo")
        assert machine.files() == before


@pytest.mark.parametrize(
    "flags", ["--kind 0=a --kind 0=b", "--share 2 --share 4", "--share a=2 --share a=3", "--exclude 0 --include 0"]
)
def test_flags_that_contradict_each_other_change_nothing(machine, flags):
    machine.configure()
    before = machine.files()

    result = machine.cli("configure", *flags.split(), "--gpus-from", machine.folder / "gpus.csv")

    assert result.exit_code and machine.files() == before
    assert any(words in result.stderr for words in ("two different kinds", "twice", "both"))
