"""The relay, the courier and the placeholders on a real swarm. The tests write the nodes' reports themselves."""

import json
import random
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from swarmhook.node import reports
from swarmhook.node.cards import Card
from swarmhook.node.reports import Claim, Event, Report, Supply
from swarmhook.swarm import courier, placeholders, relay

from ..support import gpus
from . import manager
from .host import wait_for
from .swarm import Swarm, on_each

KINDS = {"first": "gpu_t4", "second": "gpu_l4", "slotted": "gpu_rtx3080"}


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    t4s, l4s = [gpus.t4(minor) for minor in range(3)], [gpus.l4(minor) for minor in range(3)]
    nodes = module_lab.nodes(None, boss=[], first=t4s, second=l4s, slotted=[gpus.rtx3080(0), gpus.rtx3080(1)])
    choices = {"first": "", "second": "", "slotted": "--share 141"}
    on_each(nodes[1:], lambda node: node.run(f"swarmhook configure {choices[node.name]}"))
    nodes[1].edit_daemon_json(log_driver="none")
    on_each(nodes, lambda node: node.run(f"mkdir -p {reports.FOLDER}"))
    swarm = Swarm(nodes)
    swarm.manager.run("swarmhook sync")
    return swarm


@pytest.fixture
def swarm(module_swarm):
    """The relay stays from one test to the next."""
    yield module_swarm
    module_swarm.remove_services(f"docker service ls --format '{{{{.Name}}}}' | grep -vx {relay.NAME}")
    on_each(module_swarm.nodes, lambda node: node.run(f"rm -f {reports.FOLDER}/*"))

    def is_idle():
        now = manager.view(module_swarm)
        return not any(task.is_holding and task.assigned for task in (*now.tasks, *now.own_tasks))

    wait_for(is_idle, "every unit to be free")


def node_of(swarm, name):
    return next(node for node in swarm.nodes if node.name == name)


def tell_and_sync(swarm, node, in_service, *claims):
    manager.publish(swarm, node, Report(supplies=[Supply(KINDS[node.name], in_service, list(claims))]))
    return swarm.manager.run("swarmhook sync")


def sizes(swarm):
    return sorted(placeholder.size for placeholder in placeholders.existing(manager.view(swarm)))


def withheld(swarm, node):
    (seen,) = (each for each in manager.view(swarm).nodes if each.name == node.name)
    return seen.withheld(KINDS[node.name])


def assert_none_failed(swarm):
    assert [(task.name, task.error) for task in manager.view(swarm).tasks if task.has_failed] == []


def test_each_node_is_read_as_what_it_is(swarm):
    boss, first, second, slotted = swarm.nodes
    noise = [Event("now", "warning", message=secrets.token_hex(500)) for _ in range(200)]
    manager.put_report(second, Report(), age=reports.STALE_SECONDS + 1)
    manager.put_file(slotted, manager.REPORT, " " * 10 * reports.SIZE_LIMIT)
    assert "old" in manager.wait_for_reading(swarm, second, "stale").problem.message
    assert "larger than" in manager.wait_for_reading(swarm, slotted, "broken").problem.message
    manager.wait_for_reading(swarm, boss, "no-monitor")
    manager.put_report(first, Report(events=noise), clock_error=-86400)
    assert manager.wait_for_reading(swarm, first, "fresh").report.events == noise


def test_the_relay_has_no_privileges_and_a_bounded_log(swarm):
    first = node_of(swarm, "first")
    manager.publish(swarm, first, Report())
    container = first.wait_for_task(relay.NAME)
    (details,) = json.loads(first.run(f"docker inspect {container}"))
    assert details["HostConfig"]["LogConfig"] == {"Type": "json-file", "Config": {"max-file": "2", "max-size": "1m"}}
    assert [(mount["Source"], mount["RW"]) for mount in details["Mounts"]] == [(reports.FOLDER, False)]
    status = first.run(f"docker exec {container} cat /proc/1/status").split()
    assert (status[status.index("Uid:") + 1], int(status[status.index("CapBnd:") + 1], 16)) == ("65534", 0)
    assert first.openable_in(container) == set()


def test_the_relay_follows_a_folder_that_is_made_anew(swarm):
    first = node_of(swarm, "first")
    manager.publish(swarm, first, Report())
    first.run(f"rm -r {reports.FOLDER}")
    wait_for(lambda: any(reports.FOLDER in task.error for task in manager.view(swarm).own_tasks), "the relay to fail")
    manager.wait_for_reading(swarm, first, "no-monitor")
    manager.publish(swarm, first, Report())


def test_a_relay_whose_log_has_stopped_is_not_taken_for_fresh(swarm):
    first = node_of(swarm, "first")
    manager.publish(swarm, first, Report())
    manager.put_report(first, Report(driver="earlier"), clock_error=-3600)
    wait_for(lambda: getattr(manager.readings(swarm)["first"].report, "driver", "") == "earlier", "the report")
    container = first.wait_for_task(relay.NAME)
    # Not 'docker pause', after which swarm follows no log at all.
    pid = first.run(f"docker inspect --format '{{{{.State.Pid}}}}' {container}")
    first.run(f"kill -STOP {pid}")
    try:
        assert "has stopped" in manager.wait_for_reading(swarm, first, "silent").problem.message
    finally:
        first.run(f"kill -CONT {pid}")


def test_a_courier_fetches_an_answer_and_leaves_nothing(swarm):
    _, first, second, _ = swarm.nodes
    answer = random.Random(1).randbytes(reports.ATTACHMENT_LIMIT // 2).hex()
    manager.publish(swarm, first, Report())
    manager.put_file(second, f"{reports.FOLDER}/hours", "with no report beside it")

    def request():
        with manager.api_of(first) as api:
            return next(filter(None, (courier.request_in(each["Labels"]) for each in api.containers())), None)

    with manager.api_of(swarm.manager) as api, ThreadPoolExecutor() as pool:
        fetching = pool.submit(courier.fetch, api, "hours", "since $(monday)", 80)
        asked = wait_for(request, "the courier")
        assert (asked.name, asked.question) == ("hours", "since $(monday)")
        manager.put_file(first, f"{reports.FOLDER}/hours", answer)
        deliveries = {delivery.node.name: delivery for delivery in fetching.result()}
    assert deliveries.pop("first").data == answer.encode()
    assert [delivery.problem for delivery in deliveries.values()] == [relay.NO_MONITOR] * 3
    assert swarm.manager.run("docker service ls --format '{{.Name}}'") == relay.NAME


def test_tasks_wait_while_a_card_is_out_and_start_when_it_is_back(swarm):
    name = "second"
    node, kind = node_of(swarm, name), KINDS[name]
    versions = manager.node_versions(swarm)
    assert f"Created a placeholder for {kind}=1 on {name}." in tell_and_sync(swarm, node, 2)
    swarm.service("work", f"{kind}=1", options="--replicas 3")
    manager.wait_for_running(swarm, "work", 2)
    manager.wait_for_waiting(swarm, "work")
    (placeholder,) = placeholders.existing(manager.view(swarm))
    assert node.openable_in(node.wait_for_task(placeholder.name)) == set()
    assert [holder["service"] for holder in node.holders()] == ["work", "work"]
    assert [task["service"] for task in swarm.manager.report("status")["cluster"]["waiting"]] == ["work"]

    cards = [Card("GPU-0", "cordoned", index="2", kinds=[kind], reason="fan")]
    manager.publish(swarm, node, Report(cards, [Supply(kind, 2)]))
    assert "Nothing needed changing" in swarm.manager.run("swarmhook sync")
    explanation = swarm.manager.report("explain work")
    (verdict,) = (verdict for verdict in explanation["nodes"] if verdict["node"] == name)
    assert verdict["reason"] == "withheld" and "GPU 2 is cordoned (fan)" in verdict["message"]

    assert "Removed a placeholder" in tell_and_sync(swarm, node, 3)
    manager.wait_for_running(swarm, "work", 3)
    assert_none_failed(swarm)
    assert manager.node_versions(swarm) == versions


def test_a_task_on_a_withdrawn_card_wastes_no_good_one_and_its_replacement_waits(swarm):
    name = "second"
    node, kind = node_of(swarm, name), KINDS[name]
    swarm.service("long", f"{kind}=1")
    (long,) = manager.wait_for_running(swarm, "long")
    on_the_bad_card = Claim(long.id, out_of_service=1)
    tell_and_sync(swarm, node, 2, on_the_bad_card)
    swarm.service("work", f"{kind}=1", options="--replicas 3")
    manager.wait_for_waiting(swarm, "work", 2)

    tell_and_sync(swarm, node, 2, on_the_bad_card)
    manager.wait_for_running(swarm, "work", 2)
    assert (sizes(swarm), withheld(swarm, node)) == ([1], 0)

    swarm.manager.run("docker service update --detach --no-resolve-image --force long")
    wait_for(lambda: withheld(swarm, node) == 1, "the placeholder to take the freed unit")
    manager.wait_for_waiting(swarm, "long")
    # The report still names the task that has ended.
    assert "Nothing needed changing" in tell_and_sync(swarm, node, 2, on_the_bad_card)
    manager.wait_for_waiting(swarm, "work")
    assert_none_failed(swarm)


def test_many_slots_are_withheld_as_they_are_freed_and_resized_without_a_gap(swarm):
    node, kind = node_of(swarm, "slotted"), KINDS["slotted"]
    swarm.service("big", f"{kind}=47", options="--replicas 6")
    manager.wait_for_running(swarm, "big", 6)
    swarm.service("small", f"{kind}=1")
    tell_and_sync(swarm, node, 141)
    assert sizes(swarm) == [47, 47, 47]
    swarm.manager.run("docker service scale --detach big=3")
    wait_for(lambda: withheld(swarm, node) == 141, "the placeholders to take every freed slot")

    assert "Nothing needed changing" in tell_and_sync(swarm, node, 141)
    assert all(task.is_waiting for task in manager.tasks_of(swarm, "small"))
    swarm.manager.run("docker service scale --detach small=3")
    tell_and_sync(swarm, node, 143)
    manager.wait_for_running(swarm, "small", 2)
    manager.wait_for_waiting(swarm, "small")
    assert sizes(swarm) == [45, 47, 47]


def test_syncs_at_once_agree_and_a_frozen_node_keeps_its_placeholders(swarm):
    _, first, second, _ = swarm.nodes
    manager.publish(swarm, first, Report(supplies=[Supply("gpu_t4", 3, [Claim("", in_service=1)])]))
    manager.publish(swarm, second, Report(supplies=[Supply("gpu_l4", 1)]))
    on_each([swarm.manager] * 3, lambda node: node.run("swarmhook sync"))
    assert sizes(swarm) == [1, 2]

    manager.put_report(first, Report(supplies=[Supply("gpu_t4", 3)]))
    first.run("systemctl kill --kill-whom=main --signal=STOP docker")
    try:
        manager.publish(swarm, second, Report(supplies=[Supply("gpu_l4", 3)]))
        done = swarm.manager.attempt("swarmhook sync")
    finally:
        first.run("systemctl kill --kill-whom=main --signal=CONT docker")
        swarm.wait_until_ready()
    assert done.returncode == 0 and "nothing was changed for first" in done.stderr
    assert sizes(swarm) == [1]


def test_the_image_is_remembered_and_everything_can_be_removed(swarm):
    boss, _, second, _ = swarm.nodes
    assert "lacks the image of the relay, absent" in boss.attempt("swarmhook sync --image absent").stderr
    assert "with the image cuda" in boss.run("swarmhook sync --image cuda")
    tell_and_sync(swarm, second, 2)
    image = boss.run("docker image inspect --format '{{.Id}}' cuda")
    assert [service.image.removeprefix("cuda@") for service in manager.view(swarm).own_services] == [image, image]
    assert second.openable_in(second.wait_for_task(relay.NAME)) == set()

    swarm.service("mine", image="plain")
    assert relay.NAME in boss.run("swarmhook sync --remove")
    boss.attempt("swarmhook explain mine")
    assert boss.run("docker service ls --format '{{.Name}}'") == "mine"
    assert "no relay or placeholder to remove" in boss.run("swarmhook sync --remove")
    assert "run this on a manager" in second.attempt("swarmhook sync").stderr
    assert "Created the service" in boss.run("swarmhook sync")


def test_a_worker_is_asked_only_once_it_has_gpus_and_no_other_relay_restarts(lab):
    boss, late = lab.nodes(None, boss=[], late=[gpus.t4(0)])
    swarm = Swarm([boss, late])
    manager.put_report(boss, Report())
    manager.put_report(late, Report())
    boss.run("swarmhook sync")
    container = boss.wait_for_task(relay.NAME)
    assert "advertises no GPU" in manager.readings(swarm)["late"].problem.message
    assert [task.node_id for task in manager.view(swarm).own_tasks] == [manager.view(swarm).nodes[0].id]

    late.run("swarmhook configure")
    swarm.restart(late)
    with manager.api_of(boss) as api:
        assert not relay.gather(api).relay_created
    manager.publish(swarm, late, Report())
    assert boss.containers(relay.NAME) == [container]
