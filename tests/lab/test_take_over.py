"""Taking over a swarm that was set up by hand, with the package and one command, while its services run."""

import docker
import pytest

from swarmhook.base import paths

from ..support import gpus
from ..support.machine import NVIDIA_RUNTIME
from . import manager
from .host import wait_for
from .swarm import Swarm, on_each

OF_BOSS, OF_WORKER = [gpus.t4(0, "boss")], [gpus.t4(0), gpus.t4(1), gpus.t4(2)]
KIND = "NVIDIA-GPU"
ON_WORKER = "--constraint node.hostname==worker"
EXPORTER = "nvidia/dcgm-exporter"


def set_up_by_hand(node):
    """As most guides teach it, with the first twelve characters of each UUID."""
    node.install_toolkit()
    node.edit_daemon_json(
        runtimes={"nvidia": {"path": NVIDIA_RUNTIME}},
        default_runtime="nvidia",
        node_generic_resources=[f"{KIND}={card.uuid[:12]}" for card in node.cards],
    )
    node.write(paths.CONFIG, f'swarm-resource = "DOCKER_RESOURCE_{KIND}"\n')


def create_with_the_sdk(swarm, name, **reserved):
    client = docker.DockerClient(f"unix:///proc/{swarm.manager.pid}/root/run/docker.sock")
    resources = docker.types.Resources(generic_resources=reserved)
    constraints = ["node.hostname==worker"]
    client.services.create("cuda", ["sleep", "3600"], name=name, resources=resources, constraints=constraints)
    client.close()


@pytest.fixture(scope="module")
def swarm(module_lab):
    nodes = module_lab.bare(boss=OF_BOSS, worker=OF_WORKER)
    on_each(nodes, set_up_by_hand)
    return Swarm(nodes)


def test_no_task_is_stopped_and_whoever_would_lose_a_gpu_is_named_first(swarm, deb):
    boss, worker = swarm.nodes
    create_with_the_sdk(swarm, "train", **{KIND: 1})
    swarm.service("web", options=ON_WORKER)
    swarm.service("nightly", options="--restart-condition none", command="true")
    worker.run(f"docker tag cuda {EXPORTER}")
    exporter = worker.start(f"--gpus all --cap-add SYS_ADMIN {EXPORTER}")
    train, web = worker.wait_for_task("train"), worker.wait_for_task("web")
    wait_for(lambda: "Complete" in boss.run("docker service ps nightly"), "the nightly run")
    held = worker.gpus_of(train)
    before = on_each(swarm.nodes, lambda node: (node.read("/run/docker.pid"), node.read(paths.DAEMON_JSON)))

    on_each(swarm.nodes, lambda node: node.run(f"dpkg -i {deb}"))
    of_boss, of_worker = on_each(swarm.nodes, lambda node: node.attempt("swarmhook configure --restart").stderr)
    assert "nothing was changed, because nightly reserved no GPU" in of_boss
    assert "web.1 reserved no GPU" in of_worker and "--unreserved open" in of_worker
    assert [node.read(paths.DAEMON_JSON) for node in swarm.nodes] == [daemon_json for _, daemon_json in before]

    assert "web.1 reserved no GPU" in worker.attempt("swarmhook configure --restart --unreserved deny").stderr
    boss.run("swarmhook configure --restart --unreserved deny")
    assert "already runs" in worker.attempt("swarmhook configure --restart").stderr
    swarm.wait_until_ready()
    assert worker.read("/run/docker.pid") == before[1][0]
    assert (worker.containers("train"), worker.containers("web")) == ([train], [web])
    assert worker.gpus_of(train) == held and len(worker.gpus_of(web)) == len(worker.gpus_of(exporter)) == 3

    swarm.service("new", f"{KIND}=1", options=ON_WORKER)
    (card,) = worker.gpus_of(worker.wait_for_task("new"))
    assert [card] != held
    assert len(worker.gpus_of_run(f"--gpus all --cap-add SYS_ADMIN {EXPORTER}")) == 3


def test_a_denied_service_is_told_and_named_on_the_manager_until_it_is_mended(swarm):
    boss, worker = swarm.nodes
    boss.run("docker service rm nightly; docker service update --force --detach web")
    wait_for(lambda: "has no GPU" in boss.attempt("docker service logs web 2>&1").stdout, "the line in its log")

    def denied():
        return [each["service"] for each in boss.report("status")["cluster"]["denied"]]

    wait_for(lambda: denied() == ["web"], "the manager to name it")
    for command in ("doctor", "doctor --all", "explain web", "status --all"):
        assert "service web got no GPU on worker" in " ".join(boss.attempt(f"swarmhook {command}").stdout.split())

    boss.run("docker service update --env-add SWARMHOOK_UNRESERVED=open web")
    taken = [card for name in ("train", "new") for card in worker.gpus_of(worker.wait_for_task(name))]
    assert worker.gpus_of(worker.wait_for_task("web")) == [card.node for card in OF_WORKER if card.node not in taken]
    assert denied() == []


def test_a_reservation_of_0_keeps_its_cards_when_the_node_moves_to_counts(swarm):
    boss, worker = swarm.nodes
    boss.run("docker service rm web new train")
    wait_for(lambda: not worker.holders(), "the cards to be free")
    swarm.service("zero", f"{KIND}=0", options=ON_WORKER)
    assert len(worker.gpus_of(worker.wait_for_task("zero"))) == 3

    with swarm.drained(worker):
        said = worker.attempt("swarmhook configure --restart").stderr
    assert f"zero reserves 0 of {KIND}, and so gets every open card" in said and "was restarted" in said
    assert len(worker.gpus_of(worker.wait_for_task("zero"))) == 3
    manager.wait_for_running(swarm, "zero")
    assert "takes every card of that kind that is open" in boss.report("explain zero")["advice"][0]


def test_no_restart_stops_a_job_and_a_paused_node_is_shown_as_paused(swarm):
    boss, worker = swarm.nodes
    boss.run(
        "docker service rm zero; swarmhook job run -d --name long --constraint node.hostname==worker cuda sleep 999"
    )
    container = worker.wait_for_task("long")

    refused = worker.attempt("swarmhook configure --share 2 --restart")
    assert refused.returncode == 1 and "would stop the running jobs: long" in refused.stderr
    assert "--availability pause worker" in refused.stderr and worker.containers("long") == [container]

    boss.run("docker node update --availability pause worker")
    rows = [line.split() for line in boss.run("swarmhook status --all").splitlines() if line.startswith("worker")]
    assert [row[3] for row in rows[:3]] == ["paused"] * 3
