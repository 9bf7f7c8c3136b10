"""Nodes as they really are: control nodes that come late, odd boards, other vendors, and awkward drivers."""

import json
import os
import shutil
import time

import pytest

from swarmhook.base import events, paths
from swarmhook.runtime import snapshot

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD, NVIDIA_HOOK, NVIDIA_RUNTIME

A, B, L4 = gpus.t4(0).uuid, gpus.t4(1).uuid, gpus.l4(2).uuid
RESERVED = f"DOCKER_RESOURCE_GPU_T4={B}"
MODESET, UVM, UVM_TOOLS = "/dev/nvidia-modeset", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"


def logged(node):
    return [event["message"] for event in events.recent(str(node.root), 20)]


def with_common_node(node, path, **numbers):
    spec = node.cdi_spec()
    spec["containerEdits"]["deviceNodes"].append({"path": path, "hostPath": str(node.path(path)), **numbers})
    node.write("/etc/cdi/nvidia.json", json.dumps(spec))


def test_a_task_gets_the_control_nodes_that_appeared_after_the_spec_was_made(node):
    node.create("DOCKER_RESOURCE_GPU_L4=1")
    for path in (MODESET, UVM_TOOLS):
        node.path(path).symlink_to("/dev/urandom")
    assert set(node.create(RESERVED).nodes) == {"/dev/nvidiactl", "/dev/nvidia1", UVM, UVM_TOOLS, MODESET}


def test_a_missing_uvm_node_is_logged_and_its_old_numbers_are_not_trusted(node):
    node.path(UVM).unlink()
    with_common_node(node, UVM, type="c", major=509, minor=0)
    assert node.create(RESERVED).nodes == ["/dev/nvidiactl", "/dev/nvidia1"]
    (message,) = logged(node)
    assert "CUDA cannot start" in message and "nvidia-modprobe -u" in message


@pytest.mark.parametrize(
    ("path", "numbers", "is_given"),
    [
        (MODESET, {}, False),
        (MODESET, {"major": 195, "minor": 254}, True),
        ("/dev/other", {"type": "c", "major": 10, "minor": 3}, True),
    ],
)
def test_a_node_that_nothing_has_made_yet_does_not_make_a_spec_stale(node, path, numbers, is_given):
    with_common_node(node, path, **numbers)
    outcome = node.create(RESERVED)
    assert (outcome.went_to, path in outcome.nodes) == ("runc", is_given)


def test_each_node_gets_a_link_that_systemd_can_follow(node):
    node.create(RESERVED)
    zero = os.stat("/dev/zero").st_rdev
    assert os.readlink(node.path(f"/dev/char/{os.major(zero)}:{os.minor(zero)}")) == "../nvidia1"


def test_in_legacy_mode_runc_is_told_of_the_reserved_card(node):
    node.edit_config(bottom='[nvidia-container-runtime]\nmode = "legacy"')
    rules = node.create(RESERVED).spec["linux"]["resources"]["devices"]
    assert [rule["minor"] for rule in rules if rule.get("major") == 195] == [1]


def device_flag(path, major, minor):
    numbers = {"type": "c", "major": major, "minor": minor}
    rules = [{"allow": False, "access": "rwm"}, {"allow": True, "access": "rwm", **numbers}]
    return {"linux": {"devices": [{"path": path, **numbers}], "resources": {"devices": rules}}}


@pytest.mark.parametrize(
    ("path", "major", "minor", "stays"),
    [
        ("/dev/nvidia0", 195, 0, False),
        ("/dev/gpu", 195, 7, False),
        ("/dev/in-another-cards-spec", 1, 7, False),
        ("/dev/control", 195, 255, True),
        ("/dev/nvidia9", 10, 229, True),
    ],
)
def test_other_cards_nodes_are_taken_away_by_number(node, path, major, minor, stays):
    outcome = node.create(RESERVED, **device_flag(path, major, minor))
    allowed = [(rule.get("major"), rule.get("minor")) for rule in outcome.spec["linux"]["resources"]["devices"]]
    assert (path in outcome.nodes, (major, minor) in allowed) == (stays, stays)


AMD = {"cdi.k8s.io/a": "amd.com/gpu=0", "cdi.k8s.io/b": "nvidia.com/gpu=0,example.com/nic=1"}


def test_other_vendors_annotations_are_kept_and_do_not_displace_the_gpu(node):
    kept = {"cdi.k8s.io/a": "amd.com/gpu=0", "cdi.k8s.io/b": "example.com/nic=1"}
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={A}", annotations=AMD).spec["annotations"].items() >= kept.items()
    node.set_choice('inject = "nvidia"')
    annotations = node.create(RESERVED, annotations=AMD).spec["annotations"]
    assert annotations.items() >= {**kept, "cdi.k8s.io/swarmhook": f"nvidia.com/gpu={B}"}.items()
    node.path("/etc/cdi/nvidia.json").unlink()
    assert "another vendor's CDI device" in node.create("DOCKER_RESOURCE_GPU_L4=1", annotations=AMD).refusal


@pytest.mark.parametrize(
    "table",
    [
        '[nvidia-container-runtime.modes.jit-cdi]\nnvcdi-disable-hooks = ["update-ldcache"]',
        "[features]\nno-additional-gids-for-device-nodes = true",
    ],
)
def test_keys_that_shape_nvidias_injection_leave_it_to_nvidias_runtime(node, table):
    node.edit_config(bottom=table)
    assert node.create(RESERVED).went_to == NVIDIA_RUNTIME


@pytest.mark.parametrize("mode", ["auto", "csv"])
def test_a_jetson_is_asked_for_gpu_0(driver, mode):
    driver.plug([gpus.Card("Orin (nvgpu)", 0, 0, A.removeprefix("GPU-"))])
    driver.write("/etc/nv_tegra_release", "# R36")
    driver.write(paths.CONFIG, f'[nvidia-container-runtime]\nmode = "{mode}"\n')
    driver.configure()
    outcome = driver.create(f"DOCKER_RESOURCE_GPU_ORIN={driver.cards[0].uuid}")
    assert (outcome.visible, outcome.env["DOCKER_RESOURCE_GPU_ORIN"]) == (["0"], driver.cards[0].uuid)


def test_a_thors_one_gpu_has_two_nodes(node):
    node.plug([gpus.card("NVIDIA Thor", 0, 0)])
    spec = node.cdi_spec()
    second = {"path": "/dev/nvidia1", "hostPath": str(node.path("/dev/nvidia1"))}
    spec["devices"][0]["containerEdits"]["deviceNodes"].append(second)
    node.add_cdi_spec(spec)
    node.configure()
    assert {"/dev/nvidia0", "/dev/nvidia1"} <= set(node.create("DOCKER_RESOURCE_GPU_THOR=1").nodes)


def test_nvml_is_found_in_a_driver_container(node):
    libraries = node.path("/run/nvidia/driver/usr/lib/x86_64-linux-gnu")
    libraries.mkdir(parents=True)
    shutil.copy(gpus.nvml_folder() / "libnvidia-ml.so.1", libraries)
    node.env["LD_LIBRARY_PATH"] = str(node.folder)
    node.path(paths.INVENTORY).unlink(missing_ok=True)
    node.edit_config(bottom='[nvidia-container-cli]\nroot = "/run/nvidia/driver/"')
    assert "supports CUDA 12.4" in node.create(RESERVED, "NVIDIA_REQUIRE_CUDA=cuda>=13").refusal


@pytest.mark.parametrize("fact", ["* noisy", "* hang_on_exit"])
def test_an_ill_mannered_library_has_no_effect(node, fact):
    node.path(paths.INVENTORY).unlink(missing_ok=True)
    node.set_facts(fact)
    assert node.create(RESERVED).visible == [B]
    assert (stored_snapshot(node)["driver_state"], logged(node)) == ("answers", [])


def stored_snapshot(node):
    return json.loads(node.read(paths.SNAPSHOT).partition("\n")[2])


def wait_for_driver_state(node, state):
    deadline = time.monotonic() + 90
    while stored_snapshot(node)["driver_state"] != state:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_driver_too_slow_for_a_start_is_heard_in_the_background_and_remembered(node):
    node.path(paths.INVENTORY).unlink(missing_ok=True)
    node.set_facts("0 slow 3500")
    assert node.create(RESERVED).visible == [B]
    wait_for_driver_state(node, "slow")

    node.set_facts("* hang")  # asking again would now end in "silent"
    node.edit_config(bottom="# makes the next start rebuild the snapshot")
    assert "supports CUDA 12.4" in node.create("DOCKER_RESOURCE_GPU=1", "NVIDIA_REQUIRE_CUDA=cuda>=13").refusal
    assert stored_snapshot(node)["driver_state"] == "slow"


def test_a_driver_that_is_known_to_hang_is_not_left_for_nvidias_runtime_to_wait_for(node):
    node.create("DOCKER_RESOURCE_GPU_L4=1")
    node.set_facts("* hang")
    node.write(paths.SNAPSHOT + ".asked", "")  # no helper in the background, which would outlive the test
    node.path("/etc/cdi/nvidia.json").rename(node.path("/etc/spec"))
    assert "the NVIDIA driver does not answer" in node.create(RESERVED).refusal
    assert stored_snapshot(node)["driver_state"] == "hung"
    node.set_facts()
    node.path("/etc/spec").rename(node.path("/etc/cdi/nvidia.json"))
    assert node.create(RESERVED).visible == [B]


def test_a_driver_that_has_become_slow_is_waited_for_where_nvidias_runtime_needs_it(node):
    node.set_facts("0 slow 3500")
    node.write(paths.SNAPSHOT + ".asked", "")
    node.path("/etc/cdi/nvidia.json").unlink()
    assert node.create(RESERVED).visible == [B]
    assert stored_snapshot(node)["driver_state"] == "slow"


@pytest.mark.parametrize("has_spec", [True, False])
def test_after_a_reboot_a_count_finds_its_cards_though_the_driver_is_slow(node, has_spec):
    node.configure("--counts")
    node.write(paths.DRIVER_VERSION, "as after a reboot, the remembered inventory no longer holds")
    node.write(paths.SNAPSHOT + ".asked", "")
    node.set_facts("0 slow 3500")
    if not has_spec:
        node.path("/etc/cdi/nvidia.json").unlink()
    assert node.create("DOCKER_RESOURCE_GPU_L4=1").visible == [L4]


def test_an_old_snapshot_is_refreshed_so_that_a_lost_card_is_noticed(node):
    node.create(*CUDA_IMAGE)
    node.set_facts("0 lost")
    snapshot.store(str(node.root), {**stored_snapshot(node), "built": time.time() - 61})
    node.create("DOCKER_RESOURCE_GPU_L4=1")
    deadline = time.monotonic() + 90
    while stored_snapshot(node)["cards"][A]["state"] == "ready":
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert node.create(f"DOCKER_RESOURCE_GPU_T4={A}").visible == [B]


def test_the_last_good_inventory_is_dropped_when_the_drivers_files_change(node):
    node.create("DOCKER_RESOURCE_GPU_L4=1")
    node.plug(node.cards, fault=18)
    assert "supports CUDA" in node.create(RESERVED, "NVIDIA_REQUIRE_CUDA=cuda>=13").refusal
    node.write(paths.DRIVER_VERSION, "NVRM version: another")
    assert node.create(RESERVED, "NVIDIA_REQUIRE_CUDA=cuda>=13").visible == [B]


GPUS_FLAG = {"hooks": {"prestart": [{"path": f"/usr/bin/{NVIDIA_HOOK}"}]}}


@pytest.mark.parametrize("unreserved", ["allow", "deny"])
@pytest.mark.parametrize(("earlier", "went_to"), [("", "runc"), ("crun", "runc"), ("gpu", NVIDIA_RUNTIME)])
def test_the_gpus_flag_goes_where_it_went_before_configure(driver, unreserved, earlier, went_to):
    machine = driver
    runtimes = {"gpu": {"path": NVIDIA_RUNTIME}, "crun": {"path": "crun"}}
    machine.write(paths.DAEMON_JSON, json.dumps({"default-runtime": earlier, "runtimes": runtimes}))
    machine.configure("--unreserved", unreserved)
    outcome = machine.create(f"{NVD}=1", **GPUS_FLAG)
    assert (outcome.went_to, outcome.visible, outcome.spec["hooks"]) == (went_to, ["1"], GPUS_FLAG["hooks"])


def test_deny_all_refuses_both_forms_of_the_gpus_flag(node):
    node.configure("--unreserved", "deny-all")
    for env, fields in ((f"{NVD}=0", GPUS_FLAG), (f"{NVD}=void", device_flag("/dev/nvidia0", 195, 0))):
        assert "-e DOCKER_RESOURCE_GPU=1" in node.create(env, **fields).refusal
        assert node.create(env, "SWARMHOOK_UNRESERVED=allow", **fields).status == 0
    assert "deny-all" in node.create(**device_flag("/dev/nvidia0", 195, 0)).refusal
    privileged = device_flag("/dev/nvidia0", 195, 0)
    privileged["linux"]["resources"]["devices"] = [{"allow": True, "access": "rwm"}]
    assert node.create(**privileged).went_to == "runc"
    assert node.create(*CUDA_IMAGE).visible == ["void"]


def test_a_container_that_deny_left_without_a_gpu_leaves_one_event(node):
    node.configure("--unreserved", "deny")
    node.create(f"{NVD}=void")
    denied = node.create(*CUDA_IMAGE)
    (event,) = events.recent(str(node.root), 5)
    assert (event["event"], event["container"]) == ("denied", denied.bundle.name)
    assert "DOCKER_RESOURCE_GPU=1" in event["message"]


@pytest.mark.parametrize("broken", ['[swarmhook]\nunreserved = "deny"\n[oops', "[oops"])
def test_under_deny_broken_settings_do_not_stop_an_unreserved_cuda_image(node, broken):
    node.configure("--unreserved", "deny")
    node.write(paths.CONFIG, broken)
    outcome = node.create(*CUDA_IMAGE)
    assert (outcome.went_to, outcome.visible) == ("runc", ["void"])


@pytest.mark.parametrize("line", ["share = 0", 'kind = "a b"', "hook = 1", 'by-model = "yes"', "shares = 3"])
def test_a_bad_value_that_only_configure_acts_on_stops_only_configure(node, line):
    node.set_choice(line)
    assert node.create(RESERVED).visible == [B]
    assert line.split()[0] in node.configure(status=1).stderr


@pytest.mark.parametrize("line", ["exclude = true", 'inject = "x"', "share = 0"])
def test_a_bad_value_on_which_tasks_depend_refuses_them(node, line):
    node.path(paths.OFFER).unlink()
    node.set_choice(line)
    assert "make it " in node.create(RESERVED).refusal


@pytest.mark.parametrize(
    ("value", "cards"), [("1", [1]), (L4[:12], [2]), (f"0, {B}", [0, 1]), ("nvidia.com/gpu=2", [2]), ("none", [])]
)
def test_on_a_cdi_only_node_a_container_that_opts_out_gets_what_it_named(node, no_toolkit, value, cards):
    outcome = node.create(f"{NVD}={value}", "SWARMHOOK_UNRESERVED=allow")
    assert outcome.nodes == ["/dev/nvidiactl", *(f"/dev/nvidia{minor}" for minor in cards), UVM]


def copy_of_the_package(node):
    package = shutil.copytree(paths.PACKAGE, node.folder / "copy/swarmhook")
    for path in (paths.RUNTIME_FRONT, paths.HOOK_FRONT):
        if node.path(path).exists():
            node.write(path, node.read(path).replace(paths.PACKAGE, str(package)))
    return package


WANT_NO_GPU = [f"{NVD}=void", "DOCKER_RESOURCE_SSD=1", "BUILT_WITH_CUDA_VERSION=12"]


@pytest.mark.parametrize("module", ["runtime/launch.py", "base/processes.py", "runtime/unreserved.py", "node/table.py"])
def test_a_damaged_module_stops_no_container_that_wants_no_gpu(node, module):
    node.configure("--hook")
    (copy_of_the_package(node) / module).write_text("def (")
    for env in WANT_NO_GPU:
        assert node.create(env).status == 0
        bundle = node.bundle(env)
        assert node.hook_front(bundle, json.dumps({"bundle": str(bundle)})).status == 0
    reserving = node.create(RESERVED)
    if module == "runtime/unreserved.py":
        assert reserving.visible == [B]
    else:
        assert (reserving.status, reserving.call) == (1, [])


@pytest.mark.parametrize("damage", ["builder", "settings"])
def test_without_its_settings_a_node_still_knows_its_own_kinds_and_its_deny(node, damage):
    node.configure("--counts", "--kind", "small", "--unreserved", "deny")
    if damage == "builder":
        (copy_of_the_package(node) / "node/table.py").write_text("def (")
    else:
        node.write(paths.CONFIG, "[oops")
    assert node.create("DOCKER_RESOURCE_SMALL=1").refusal
    assert node.create(*CUDA_IMAGE).visible == ["void"]


def test_a_python_that_cannot_start_stops_no_container_that_wants_no_gpu(node):
    node.install("python", "#!/bin/sh\nexit 127\n")
    script = node.read(paths.RUNTIME_FRONT).replace("\npython=", f"\npython={node.bin}/python\nunused=")
    node.write(paths.RUNTIME_FRONT, script)
    assert [node.create(env).status for env in WANT_NO_GPU] == [0, 0, 0]
    assert "cannot run" in node.create("DOCKER_RESOURCE_GPU=1").refusal


@pytest.mark.parametrize(
    ("module", "old"), [("runtime/decide.py", "    variables = "), ("node/table.py", "    gpus = ")]
)
def test_an_unexpected_failure_leaves_its_traceback_for_root(node, module, old):
    path = copy_of_the_package(node) / module
    path.write_text(path.read_text().replace(old, "    1 / 0\n" + old, 1))
    outcome = node.create(RESERVED)
    assert outcome.stderr.count("\n") == 1 and "ZeroDivisionError" in outcome.stderr
    assert f"the traceback is in {node.path(paths.TRACEBACKS)}" in outcome.stderr
    assert module in node.read(paths.TRACEBACKS)
    assert node.path(paths.TRACEBACKS).stat().st_mode & 0o777 == 0o600
