"""Who is on each card, from specs, leases and processes in a scratch folder."""

import json
from dataclasses import replace

import pytest

from swarmhook.base import paths
from swarmhook.node.look import look
from swarmhook.node.survey import survey
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.runtime import leases, recovery

from ..support import api
from ..support.machine import NVD, sample_spec

ONE, TWO = "1" * 64, "2" * 64
CARDS = [Gpu(f"GPU-{letter * 8}", "Tesla T4", str(minor), minor=minor) for minor, letter in enumerate("ab")]
A, B = (card.uuid for card in CARDS)
HOOK = {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}]}


def rules(*entries):
    return {"resources": {"devices": [{"allow": False, "access": "rwm"}, *entries]}}


def allow(**numbers):
    return {"allow": True, "access": "rwm", **numbers}


def run(machine, container, *env, flags=None, folder=recovery.DOCKER_BUNDLES[0], **fields):
    home = f"/var/lib/docker/containers/{container}"
    mounts = [{"source": f"{machine.root}{home}/hosts", "destination": "/etc/hosts"}]
    machine.write(f"{home}/hostconfig.json", json.dumps(flags or {}))
    machine.write(f"{folder}/{container}/config.json", json.dumps(sample_spec(*env, mounts=mounts, **fields)))
    machine.write(f"{folder}/{container}/{leases.PID_FILE}", "1")
    return str(machine.path(f"{folder}/{container}"))


def process(machine, pid, cgroup="0::/user.slice"):
    machine.write(f"/proc/{pid}/status", "Name:\tpython\nUid:\t0\t0\t0\t0\n")
    machine.write(f"/proc/{pid}/cgroup", cgroup)


def find(machine, held=(), listed=(), on_a=None, cards=CARDS):
    cards = [replace(cards[0], processes=on_a), *cards[1:]]
    node = survey(str(machine.root), inventory=Inventory(cards, "550.54.15"))
    with api.serve(machine.folder / "docker.sock", **{"containers/json": list(listed)}):
        for number, lease in enumerate(held):
            machine.write(f"{paths.LEASES}/{number}.json", json.dumps(lease))
        return {card.uuid: card for card in look(node).cards}


def routes(found):
    return {gpu: [user.route for user in present.users] for gpu, present in found.items() if present.users}


@pytest.mark.parametrize(
    ("env", "fields", "expected"),
    [
        ([f"{NVD}=all"], {}, {}),
        ([f"{NVD}=void"], {"hooks": HOOK}, {}),
        ([], {"linux": rules(allow(major=195, minor=255), allow(type="c", access="m"))}, {}),
        ([f"{NVD}=1"], {"hooks": HOOK, "flags": {"DeviceRequests": [{"Driver": ""}]}}, {B: ["gpus"]}),
        ([f"{NVD}=all"], {"hooks": HOOK}, {A: ["image"], B: ["image"]}),
        ([f"{NVD}=void"], {"linux": rules(allow(major=195, minor=0))}, {A: ["image"]}),
        ([], {"linux": rules(allow(major=195, minor=1))}, {B: ["device"]}),
        ([], {"linux": rules(allow(major=195))}, {A: ["device"], B: ["device"]}),
        ([], {"linux": rules(allow())}, {A: ["privileged"], B: ["privileged"]}),
        ([f"{NVD}={A}", "SWARMHOOK_UNRESERVED=allow"], {"hooks": HOOK}, {A: ["monitoring"]}),
        ([f"{NVD}=0"], {"hooks": HOOK, "folder": recovery.DOCKER_BUNDLES[0] + "-9.9"}, {A: ["image"]}),
    ],
)
def test_each_way_to_a_card_with_no_reservation(machine, env, fields, expected):
    run(machine, ONE, *env, **fields)
    assert routes(find(machine)) == expected


def test_a_hardened_toolkit_gives_an_image_nothing(machine):
    machine.write(paths.CONFIG, "accept-nvidia-visible-devices-envvar-when-unprivileged = false")
    run(machine, ONE, f"{NVD}=all", hooks=HOOK)
    assert routes(find(machine)) == {}


def test_a_privileged_holder_is_a_user_of_the_other_cards(machine):
    lease = leases.new_lease(run(machine, ONE, linux=rules(allow())), ONE, [A], 0)
    labels = {
        "com.docker.swarm.service.name": "s_web",
        "com.docker.stack.namespace": "s",
        "com.docker.swarm.task.id": "t",
    }
    found = find(machine, [lease], [{"Id": ONE, "Names": ["/s_web.1.t"], "Labels": labels}])
    assert routes(found) == {B: ["privileged"]}
    holder = found[A].holders[0]
    assert (holder.short_name, holder.service, holder.stack) == ("s_web.1", "s_web", "s")


def test_the_holder_of_a_slice_is_no_stranger_on_its_card(machine):
    cards = [Gpu(A, "A100", "0", minor=0, mig_mode=True), Gpu("MIG-c", "A100 MIG 1g.5gb", "0:0", minor=0, parent=A)]
    lease = leases.new_lease(run(machine, ONE, linux=rules(allow(major=195, minor=0))), ONE, ["MIG-c"], 0)
    assert routes(find(machine, [lease], cards=cards)) == {}


@pytest.mark.parametrize("cgroup", ["0::/system.slice/docker-{}.scope", "4:devices:/batch/{}\n3:cpu:/"])
def test_processes_are_put_with_their_container_or_their_user(machine, cgroup):
    lease = leases.new_lease(run(machine, ONE), ONE, [A], 0)
    for pid, container in ((10, ONE), (11, ONE), (12, TWO)):
        process(machine, pid, cgroup.format(container))
    process(machine, 13)
    on_a = [(10, 100), (11, 20), (12, 3), (13, None)]
    present = find(machine, [lease], on_a=on_a)[A]
    assert present.holders[0].memory_used_mib == 120
    inside, outside = present.users
    assert (inside.container, inside.memory_used_mib) == (TWO, 3)
    assert (outside.container, outside.memory_used_mib) == ("", None)
    assert (outside.user, outside.command) == ("root", "python")


@pytest.mark.parametrize(("on_a", "used"), [([], 0), (None, None), ([(99, 500)], None)])
def test_memory_is_zero_only_where_every_process_is_known_to_be_anothers(machine, on_a, used):
    lease = leases.new_lease(run(machine, ONE), ONE, [A], 0)
    assert find(machine, [lease], on_a=on_a)[A].holders[0].memory_used_mib == used
