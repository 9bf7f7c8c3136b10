"""What `configure` makes of the files that people bring, and of its flags."""

import json

import pytest

from swarmhook.base import paths

from ..support import gpus
from .helpers import config, settle, under

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
BY_MODEL = [f"gpu_t4={A}", f"gpu_t4={B}", f"gpu_l4={L4}"]
LISTED = "DOCKER_RESOURCE_GPU_T4,DOCKER_RESOURCE_GPU_L4"
AMD = "GPU-1f3a5c7e9b2d4f60"
GONE = gpus.t4(9).uuid


@pytest.mark.parametrize("content", [None, "", " \r\n", "\ufeff"])
def test_missing_or_empty_files_are_created(machine, content):
    for path in (paths.CONFIG, paths.DAEMON_JSON) if content is not None else ():
        machine.write(path, content)
    said = settle(machine)
    assert machine.resources == ["gpu_t4=2", "gpu_l4=1"]
    assert machine.offered == BY_MODEL
    assert machine.daemon["runtimes"] == {machine.daemon["default-runtime"]: {"path": paths.RUNTIME_FRONT}}
    assert config(machine)["swarm-resources"] == LISTED
    assert "must be restarted" in said and "--generic-resource gpu_t4=1" in said.splitlines()[-1]


@pytest.mark.parametrize(("indent", "newline"), [("  ", "\n"), ("\t", "\r\n")])
def test_everything_foreign_is_kept_as_it_is_written(machine, indent, newline):
    members = ['"dns": ["192.0.2.1",  "192.0.2.2"]', '"mtu" : 1.50e3', '"note": "caf\\u00e9 \u00e9"']
    ours = [
        '"labels": ["zone=a", "swarmhook.owner=ops", "swarmhook.cuda=9.0"]',
        '"node-generic-resources": ["VRAM=16000"]',
    ]
    lines = [
        "{",
        *(f"{indent}{member}," for member in members + ours),
        f'{indent}"runtimes": {{"kata": {{"path": "k"}}}}',
        "}",
    ]
    toml_lines = ["# top", "debug = true  # why", "", "[table]", "  # inside", "  key = 'value'"]
    machine.write(paths.DAEMON_JSON, newline.join(lines))
    machine.write(paths.CONFIG, newline.join(toml_lines))
    settle(machine)

    daemon, toml = machine.read(paths.DAEMON_JSON), machine.read(paths.CONFIG)
    assert daemon.split(newline)[:4] == lines[:4] and f'{newline}{indent * 2}"VRAM=16000",' in daemon
    assert [line for line in toml.split(newline) if line and line in toml_lines] == list(filter(None, toml_lines))
    assert "\n" not in (daemon + toml).replace(newline, "")
    assert machine.daemon["labels"][:2] == ["zone=a", "swarmhook.owner=ops"] and "swarmhook.cuda=9.0" not in daemon
    assert list(machine.daemon["runtimes"]) == ["kata", "swarmhook"]


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (under("NVIDIA-GPU", A[:12], B[:12].upper(), L4), under("NVIDIA-GPU", A, B, L4), f"{A[:12]} became {A}"),
        (["GPU=2"], under("GPU", A, B, L4), "GPU=2 was a count"),
        (["gpu=0"], under("gpu", A, B, L4), "was a count"),
        (["gpu=8"], under("gpu", A, B, L4), "--share gpu=N"),
        (["gpu_t4=2"], BY_MODEL, "added GPU 2"),
        (under("NVIDIA-GPU", 1, 3), under("NVIDIA-GPU", A, B, L4), "NVIDIA-GPU=3, which names no GPU"),
        ([*BY_MODEL, f"gpu_t4={GONE}"], BY_MODEL, f"dropped gpu_t4={GONE}"),
        ([f"gpu_p4={GONE}"], BY_MODEL, "gpu_p4 is no longer advertised"),
        ([f"gpu={GONE}"], under("gpu", A, B, L4), "dropped"),
        ([f" small = {A},{B}", f"big={L4}", f"big={L4}"], [*under("small", A, B), f"big={L4}"], "more than once"),
        ([f"small={A}", f"big={L4}"], [*under("small", A, B), f"big={L4}"], "--exclude 1 keeps it out"),
        ([*BY_MODEL, f"any={L4}"], [*BY_MODEL, f"any={L4}"], None),
        ([f"gpu_l4={L4}::0", f"gpu_l4={L4}::1"], [f"gpu_l4={L4}::0", f"gpu_l4={L4}::1", *BY_MODEL[:2]], "added GPU 0"),
        ([f"gpu={AMD}"], [f"gpu={AMD}", *BY_MODEL], None),
        (under("gpu", AMD, A), under("gpu", AMD, A, B, L4), "added GPU 1"),
        (["t4=yes", "m4=1"], ["t4=yes", "m4=1", *BY_MODEL], None),
        (["gpu_memory=16000", "ssd=fast"], ["gpu_memory=16000", "ssd=fast", *BY_MODEL], None),
    ],
)
@pytest.mark.parametrize("key", ["node-generic-resources", "node-generic-resource"])
def test_what_is_advertised_is_adopted_and_repaired(machine, key, before, after, said):
    machine.write(paths.DAEMON_JSON, json.dumps({key: before}))
    machine.write(paths.CONFIG, 'swarm-resource = "DOCKER_RESOURCE_GPU"\n')
    warnings = [line for line in settle(machine, "--no-counts").splitlines() if line.startswith("warning")]
    if said:
        assert any(said in warning for warning in warnings), warnings
    else:
        assert warnings == []
    assert machine.resources == after and "node-generic-resource" not in machine.daemon
    gpu_kinds = {entry.partition("=")[0] for entry in after if "=GPU-" in entry and AMD not in entry}
    assert {f"DOCKER_RESOURCE_{kind.upper()}" for kind in gpu_kinds} <= set(
        config(machine)["swarm-resources"].split(",")
    )


@pytest.mark.parametrize(
    ("before", "key", "after"),
    [
        ('[a]\nx = 1\n[a.b]\nswarm-resources = "OLD"\n', "swarm-resources", f"OLD,{LISTED}"),
        ('swarm-resource = "ONE"\n[nvidia-ctk]\nswarm-resource = "TWO"', "swarm-resource", "ONE,TWO"),
        ("swarm-resources = ONE, TWO # note\n", "swarm-resources", f"ONE,TWO,{LISTED}"),
        ("[a]\nswarm-resource=\u201cONE\u201d\r\n", "swarm-resource", "ONE"),
        ('swarm-resource = ["ONE", "TWO"]\n', "swarm-resource", "ONE,TWO"),
        ('swarm-resources = [\n  "ONE",\n]\n', "swarm-resources", ["ONE", *LISTED.split(",")]),
    ],
)
def test_the_swarm_key_is_mended(machine, before, key, after):
    machine.write(paths.CONFIG, before)
    settle(machine)
    assert config(machine)[key] == after
    mended = machine.read(paths.CONFIG)
    assert mended.count(f"{key} =") == 1
    assert mended.count("# note") == before.count("# note")


UNIT = "/lib/systemd/system/docker.service"
DROP_IN = "/etc/systemd/system/docker.service.d/gpu.conf"
STOCK_UNIT = "[Service]\nEnvironmentFile=-/etc/default/docker\nExecStart=/usr/bin/dockerd -H fd:// $DOCKER_OPTS\n"


@pytest.mark.parametrize(
    ("path", "content", "words"),
    [
        (paths.DAEMON_JSON, '{\n  "debug": true,\n}', ["line 2, column 16", "remove the comma"]),
        (paths.DAEMON_JSON, '{"dns": ["a",\r\n]}', ["line 1, column 13"]),
        (paths.DAEMON_JSON, "{\n  \u201cdebug\u201d: true\n}", ["line 2, column 3", "straight"]),
        (paths.DAEMON_JSON, '{"debug": true}\n{"mtu": 1}', ["line 2, column 1", "merge"]),
        (paths.DAEMON_JSON, '{\n// why\n"debug": true}', ["line 2, column 1", "comment"]),
        (paths.DAEMON_JSON, '{"runtimes": {},\n"runtimes": {}}', ["line 2, column 1", "twice"]),
        (paths.DAEMON_JSON, '{"labels": "a=b"}', ["labels", "a list"]),
        (paths.DAEMON_JSON, '{"node-generic-resources": ["ssd=1", "ssd=2"]}', ["'ssd'", "would not start"]),
        (paths.DAEMON_JSON, '{"node-generic-resources": ["ssd"]}', ["exactly one '='"]),
        (paths.DAEMON_JSON, '{"hosts": ["tcp://192.0.2.1"]}', [UNIT, "-H"]),
        (paths.DAEMON_JSON, b'{"a": "\xe9"}', ["line 1", "UTF-8"]),
        (paths.CONFIG, "[swarmhook]\nshare = 0", ["share = '0'"]),
        (paths.CONFIG, "a = 1\nb = [1, 2", ["line 2"]),
        (paths.CONFIG, '[swarmhook]\nunreserved = "never"', ["'never'", '"allow" or "open" or "deny"']),
        (paths.CONFIG, "[swarmhook]\nformat = 4", ["upgrade swarmhook"]),
        (
            DROP_IN,
            "[Service]\nExecStart=\nExecStart=/usr/bin/dockerd \\\n --default-runtime=nvidia",
            ["--default-runtime"],
        ),
        (DROP_IN, '[Service]\nEnvironment="DOCKER_OPTS=--node-generic-resource gpu=1"', ["--node-generic-resource"]),
        (DROP_IN, "[Service]\nExecStart=\nExecStart=/bin/sh -c 'exec dockerd --label a=b'", ["--label"]),
        ("/etc/default/docker", 'DOCKER_OPTS="--debug\r\n  --label a=b"\r\n', ["--label"]),
        ("/etc/systemd/system/service.d/all.conf", "[Service]\nEnvironment=DOCKER_OPTS=--label=a=b", ["--label"]),
    ],
)
def test_is_refused_and_nothing_is_written(machine, path, content, words):
    machine.write(UNIT, STOCK_UNIT)
    machine.write(path, content)
    before = machine.files()
    error = machine.configure(status=1).stderr
    assert all(word in error for word in (path, *words)) and error.count("\n") == 1, error
    assert machine.files() == before and not machine.path(paths.BACKUPS).exists()


def test_flags_that_no_longer_apply_do_not_clash(machine):
    machine.write(UNIT, "[Service]\nExecStart=/usr/bin/dockerd --default-runtime nvidia\n")
    machine.write(DROP_IN, "[Service]\n#ExecStart=dockerd --label a=b\nExecStart=\nExecStart=/usr/bin/dockerd\n")
    machine.write(DROP_IN.replace("/etc", "/lib"), "[Service]\nExecStart=dockerd --label hidden=yes\n")
    machine.configure()
    assert machine.offered == BY_MODEL


def test_config_file_is_followed_by_configure_and_by_the_runtime(machine):
    machine.write(UNIT, "[Service]\nExecStart=/usr/bin/dockerd --config-file '/etc/my docker.json'\n")
    machine.configure()
    assert json.loads(machine.read("/etc/my docker.json"))["node-generic-resources"] == ["gpu_t4=2", "gpu_l4=1"]
    assert not machine.path(paths.DAEMON_JSON).exists()
    assert machine.create("DOCKER_RESOURCE_GPU_L4=1").visible == [L4]


@pytest.mark.parametrize(("path", "word"), [("/var/snap/docker/x", "snap"), ("/run/user/1000/docker.sock", "rootless")])
def test_snap_and_rootless_are_refused(machine, path, word):
    machine.write(path, "")
    assert word in machine.configure(status=1).stderr


def test_a_card_that_enters_mig_mode_gives_way_to_its_slices(node):
    card, *slices = gpus.partitioned_a100s(1)
    node.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"gpu={card.uuid}"]}))
    node.plug([card, *slices])
    assert "MIG mode" in settle(node)
    assert node.offered == under("gpu_a100_40gb_mig_1g_5gb", *(piece.uuid for piece in slices))


@pytest.mark.parametrize(
    ("choice", "resources", "taken_back_by"),
    [
        ("--kind gpu", under("gpu", A, B, L4), "--by-model"),
        ("--kind 1=spare", [f"gpu_t4={A}", f"gpu_l4={L4}", f"spare={B}"], "--kind 1="),
        (f"--kind {L4[:12]}=big", [*under("gpu_t4", A, B), f"big={L4}"], "--kind big="),
        ("--kind gpu_t4=small", [f"gpu_l4={L4}", *under("small", A, B)], "--kind gpu_t4="),
        ("--exclude 0", BY_MODEL[1:], f"--include {A}"),
        ("--exclude gpu_t4", BY_MODEL[2:], "--include gpu_t4"),
        ("--share gpu_t4=2", [*under("gpu_t4", f"{A}::0", f"{B}::0", f"{A}::1", f"{B}::1"), BY_MODEL[2]], "--share 1"),
        ("--share 2 --share gpu_t4=1", [*BY_MODEL[:2], *under("gpu_l4", f"{L4}::0", f"{L4}::1")], "--share gpu_l4=1"),
    ],
)
def test_each_choice_is_remembered_and_can_be_taken_back(machine, choice, resources, taken_back_by):
    machine.configure()
    settle(machine, *choice.split())
    assert machine.offered == resources
    machine.path(paths.DAEMON_JSON).unlink()
    machine.configure()
    assert sorted(machine.offered) == sorted(resources)
    machine.configure(*taken_back_by.split())
    settle(machine)
    assert sorted(machine.offered) == sorted(BY_MODEL)


def test_by_model_replaces_an_adopted_kind_but_its_tasks_still_start(machine):
    machine.write(paths.DAEMON_JSON, '{"node-generic-resources": ["GPU=3"]}')
    assert "GPU is no longer advertised: services that reserve it will not be placed" in settle(machine, "--by-model")
    assert machine.offered == BY_MODEL
    assert machine.create("DOCKER_RESOURCE_GPU=2").visible == [A, B]
    machine.configure("--no-by-model")
    assert "by-model" not in config(machine)["swarmhook"]


def test_a_replacement_card_inherits_the_name_given_to_its_model(machine):
    machine.configure("--kind", "gpu_l4=big", "--exclude", "0")
    machine.cards = [gpus.t4(1), gpus.l4(2, "new")]
    machine.configure("--include", A[:12])
    assert machine.offered == [f"gpu_t4={B}", f"big={machine.cards[1].uuid}"]


def test_hook_mode_and_the_way_back(machine):
    original = '[nvidia-container-runtime]\nmode = "auto"  # stock\n'
    machine.write(paths.CONFIG, original)
    settle(machine, "--hook")
    assert machine.daemon["default-runtime"] == "nvidia"
    assert config(machine)["nvidia-container-runtime"]["mode"] == "legacy"
    assert config(machine)["nvidia-container-runtime-hook"]["path"] == paths.HOOK_FRONT
    settle(machine, "--no-hook")
    assert machine.daemon["default-runtime"] == "swarmhook"
    assert original in machine.read(paths.CONFIG) and "nvidia-container-runtime-hook" not in config(machine)
    machine.configure("--remove")
    assert machine.daemon == {} and machine.read(paths.CONFIG).strip() == original.strip()


def test_remove_keeps_adopted_kinds_in_a_form_that_works_without_us(machine):
    before = {"default-runtime": "kata", "runtimes": {"kata": {"path": "k"}}, "labels": ["zone=a"]}
    machine.write(paths.DAEMON_JSON, json.dumps({**before, "node-generic-resources": [f"gpu={A[:12]}", "ssd=1"]}))
    machine.configure("--share", "2", "--kind", "2=big")
    machine.configure("--remove")
    assert machine.daemon == {**before, "node-generic-resources": ["ssd=1", *under("gpu", A, B)]}
    assert config(machine) == {} and not machine.path(paths.RUNTIME_FRONT).exists()
    machine.configure("--remove", "--check")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--kind a=b=c", 2, "is not a kind"),
        ("--kind x --by-model", 2, "not more"),
        ("--share 0", 2, "from 1 to 256"),
        ("--share 6MB", 2, "such as 6GB"),
        ("--remove --exact", 2, "take no choices"),
        ("--undo --share 2", 2, "take no choices"),
        ("--restart", 2, "--root"),
        ("--exclude 7", 1, "names no GPU"),
        ("--share gpu_h100=2", 1, "gpu_t4, gpu_l4"),
        ("--kind 0=GPU_L4", 1, "both reach tasks as DOCKER_RESOURCE_GPU_L4"),
    ],
)
def test_bad_flags(machine, arguments, status, words):
    assert words in machine.configure(*arguments.split(), status=status).stderr
    assert machine.files() == {}


@pytest.mark.parametrize(
    ("name", "mib", "largest"),
    [
        ("Tesla T4", 15109, 16),
        ("NVIDIA L4", 22912, 24),
        ("NVIDIA L40S", 46068, 48),
        ("NVIDIA GeForce RTX 2080 Ti", 11264, 10),
        ("NVIDIA H100 80GB HBM3", 81559, 80),
        ("NVIDIA H100 NVL", 95830, 80),
        ("NVIDIA H100 NVL MIG 3g.47gb", 47488, 40),
        ("NVIDIA H20", 97871, 96),
        ("NVIDIA H200", 143771, 141),
        ("NVIDIA B200", 183359, 180),
    ],
)
def test_memory_labels_allow_for_what_drivers_hold_back_and_no_more(machine, name, mib, largest):
    machine.cards = [gpus.card(name, mib, 0), gpus.card("NVIDIA Y", 275040, 1)]
    machine.configure()
    assert [label for label in machine.daemon["labels"] if "memory" in label][-1].endswith(f"at-least.{largest}gb=true")


def test_labels(node):
    labels = dict(label.removeprefix("swarmhook.").split("=") for label in node.daemon["labels"])
    expected = {"gpu.count": "3", "gpu.models": "l4,t4", "gpu.model.t4": "true", "driver": gpus.DRIVER, "cuda": "12.4"}
    assert labels.items() >= {**expected, "cuda.at-least.11": "true", "cuda.at-least.12": "true"}.items()
    assert "cuda.at-least.13" not in labels


def test_a_dry_run_shows_the_two_files_and_one_line_for_the_script(machine):
    shown = machine.configure("--dry-run", "--counts")
    assert "would have to be restarted" in shown.stderr and "sudo" not in shown.stderr
    lines = shown.stdout.splitlines()
    assert [line for line in lines if line.startswith("+++")] == [f"+++ {paths.CONFIG}", f"+++ {paths.DAEMON_JSON}"]
    assert f"{paths.RUNTIME_FRONT}: a new script, through which containers start" in lines
    assert "+#!/bin/sh" not in lines


def test_dry_run_check_and_json_write_nothing(machine):
    assert '+        "gpu_l4=1"' in machine.configure("--dry-run").stdout
    report = json.loads(machine.configure("--check", "--json", status=1).stdout)
    assert (report["changed"], report["written"], report["restart_needed"]) == (True, False, True)
    files = [file["path"] for file in report["files"] if "systemd" not in file["path"]]
    assert files == [paths.RUNTIME_FRONT, paths.OFFER, paths.CONFIG, paths.DAEMON_JSON]
    assert report["kinds"] == {"gpu_t4": [A, B], "gpu_l4": [L4]}
    assert list(machine.root.iterdir()) == []
    machine.configure()
    assert not json.loads(machine.configure("--unreserved", "deny", "--json").stdout)["restart_needed"]


@pytest.mark.parametrize("kind", ["gpu_a100", "A100", "nvidia-a100-80gb"])
def test_a_count_under_a_hand_made_model_name_is_adopted_for_that_model(driver, kind):
    driver.plug([gpus.t4(0), gpus.card("NVIDIA A100-SXM4-80GB", 81920, 1)])
    driver.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"{kind}=1"]}))
    settle(driver)
    assert driver.offered == [f"{kind}={driver.cards[1].uuid}", f"gpu_t4={A}"]
    assert driver.create(f"DOCKER_RESOURCE_{kind.upper()}=1").visible == [driver.cards[1].uuid]


def test_a_count_that_names_no_model_here_is_left_with_a_warning(machine):
    machine.write(paths.DAEMON_JSON, '{"node-generic-resources": ["gpu_fast=2"]}')
    assert "add DOCKER_RESOURCE_GPU_FAST to swarm-resources" in settle(machine)
    assert machine.offered == ["gpu_fast=2", *BY_MODEL]


@pytest.mark.parametrize(("first", "second", "after"), [("t4", "l4", "l4"), ("small", "big", "gpu_l4")])
def test_a_returning_card_does_not_join_another_models_kind(machine, first, second, after):
    machine.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [*under(first, A, B), f"{second}={L4}"]}))
    machine.configure("--exclude", "2")
    settle(machine, "--include", "2")
    assert machine.offered == [*under(first, A, B), f"{after}={L4}"]


@pytest.mark.parametrize(("kind", "after"), [("t4", "gpu_l4"), ("card", "card")])
def test_a_swapped_card_keeps_a_kind_only_if_it_names_no_model(machine, kind, after):
    machine.cards = [gpus.l4(2)]
    machine.write(paths.DAEMON_JSON, json.dumps({"node-generic-resources": [f"{kind}={A}"]}))
    settle(machine)
    assert machine.offered == [f"{after}={L4}"]


@pytest.mark.parametrize(
    ("path", "flags", "expected"),
    [
        (None, "", []),
        (None, "--unreserved allow", []),
        ("nvidia-container-runtime", "", []),
        ("/opt/toolkit/nvidia-container-runtime", "", ["no longer under old (/opt/toolkit/"]),
        ("/usr/local/bin/runsc", "", ["no longer under old (/usr/local/bin/runsc)"]),
    ],
)
def test_what_the_new_default_runtime_changes_is_said_once(machine, path, flags, expected):
    if path:
        machine.write(paths.DAEMON_JSON, json.dumps({"default-runtime": "old", "runtimes": {"old": {"path": path}}}))
    first, second = (json.loads(machine.configure("--json", *flags.split()).stdout)["warnings"] for _ in range(2))
    assert len(first) == len(expected) and all(map(str.__contains__, first, expected)) and second == []
    assert json.loads(machine.configure("--json", "--hook").stdout)["warnings"] == []
