"""The recipes in config/recipes, deployed as they are. Scripts stand in for the programs that need CUDA."""

import re
import runpy
import sys
from types import SimpleNamespace

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from . import driver, manager
from .host import wait_for
from .swarm import Swarm, on_each

pytestmark = pytest.mark.overlay

RECIPES = REPOSITORY / "config/recipes"
L4_OF_A, T4, L4_OF_B, RTX = gpus.l4(0, "a"), gpus.t4(1), gpus.l4(2, "b"), gpus.rtx3080(3)
# A test decides when a program goes on, by making a file in its container.
_RECORD = 'for word; do printf "%s\\0" "$word"; done >/arguments.new; mv /arguments.new /arguments\n'
_STAY = "trap exit TERM; sleep 3600 & wait\n"
PROGRAMS = {
    "serve": _STAY,
    "python": _RECORD + _STAY,
    "nvidia-smi": "",
    "vllm": _RECORD + '[ "$2" != broken ] || exit 1\n' + _STAY,
    "curl": "test -e /go\n",
}


def build_image(node):
    script = "".join(f"cat >/bin/{name} <<'END'\n#!/bin/sh\n{body}END\n" for name, body in PROGRAMS.items())
    script += f"cd /bin; chmod +x {' '.join(PROGRAMS)}\n"
    node.run("docker run -i --name base --runtime runc --network none cuda sh -e", script)
    node.run("""docker commit --change 'CMD ["serve"]' base recipes && docker rm base""")


def with_image(swarm):
    on_each(swarm.nodes, build_image)
    return swarm


def deploy(swarm, recipe, stack, variables=""):
    assert_check_is_silent(swarm, recipe)
    swarm.manager.run(
        f"IMAGE=recipes {variables} docker stack deploy --resolve-image never -c {RECIPES / recipe} {stack}"
    )


def assert_check_is_silent(swarm, recipe):
    report = swarm.manager.report(f"stack check {RECIPES / recipe}")
    assert (report["problems"], report["cluster_checked"], report["docker_checked"]) == ([], True, True)


def commands_for_nodes(recipe):
    """Those that the recipe's own comment tells its reader to run."""
    return re.findall(r"^# +sudo (swarmhook configure .*?) +#", (RECIPES / recipe).read_text(), re.M)


def file_in(node, container, path):
    return wait_for(lambda: node.attempt(f"docker exec {container} cat {path}").stdout, f"{path} in {container}")


def arguments_of(node, container):
    return file_in(node, container, "/arguments").split("\0")[:-1]


def let_go(node, container):
    # The container may end before `docker exec` does.
    node.run(f"touch /proc/$(docker inspect --format '{{{{.State.Pid}}}}' {container})/root/go")


@pytest.fixture(scope="module")
def module_swarm(module_lab):
    return with_image(module_lab.swarm(a=[L4_OF_A, T4], b=[L4_OF_B, RTX]))


def test_inference_keeps_a_replica_through_an_update_and_rolls_a_bad_one_back(swarm):
    def servers():
        return {container: node for node in swarm.nodes for container in node.containers("llm_server")}

    def next_server(known):
        container, node = wait_for(lambda: [each for each in servers().items() if each[0] not in known], "a server")[0]
        return node, container

    swarm.manager.run("docker network create --driver overlay --ingress ingress")
    deploy(swarm, "inference.yaml", "llm", "MODEL=first")
    old = {node.wait_for_task("llm_server"): node for node in swarm.nodes}
    for container, node in old.items():
        let_go(node, container)
    manager.wait_for_running(swarm, "llm_server", 2)

    deploy(swarm, "inference.yaml", "llm", "MODEL=second")
    node, one = next_server(old)
    assert arguments_of(node, one) == ["serve", "second"]
    health = f"docker inspect --format '{{{{len .State.Health.Log}}}}' {one}"
    wait_for(lambda: int(node.run(health)) >= 2, "the new server to fail its check twice")
    assert len(servers().keys() & old.keys()) == 1
    let_go(node, one)
    node, other = next_server({*old, one})
    let_go(node, other)
    manager.wait_for_running(swarm, "llm_server", 2)
    assert [node.gpus_of(node.wait_for_task("llm_server")) for node in swarm.nodes] == [[L4_OF_A.node], [L4_OF_B.node]]

    deploy(swarm, "inference.yaml", "llm", "MODEL=broken")
    update = "docker service inspect --format '{{json .UpdateStatus}}' llm_server"
    wait_for(lambda: "rollback" in swarm.manager.run(update), "the rollback")

    def models():
        commands = (node.run("docker ps --no-trunc --format '{{.Command}}'") for node in swarm.nodes)
        return [command.strip('"').rpartition(" ")[2] for command in commands]

    wait_for(lambda: models() == ["second", "second"], "the working model to return")
    assert len(servers().keys() & {one, other}) == 1


def test_video_and_graphics_tasks_keep_their_capabilities(swarm):
    deploy(swarm, "video.yaml", "media")
    for service, capability, cards in (("transcoder", "video", [T4]), ("renderer", "graphics", [L4_OF_A, L4_OF_B])):
        manager.wait_for_running(swarm, f"media_{service}")
        ((node, container),) = [(node, each) for node in swarm.nodes for each in node.containers(f"media_{service}")]
        assert node.env_of(container)["NVIDIA_DRIVER_CAPABILITIES"] == f"compute,utility,{capability}"
        assert node.gpus_of(container) in [[card.node] for card in cards]
        assert "/dev/nvidia-modeset" in node.openable_in(container)


def test_a_pool_gives_a_t4_or_an_l4_and_no_other_card(lab):
    swarm = with_image(lab.swarm(a=[RTX, T4], b=[L4_OF_B]))
    for node, command in zip(swarm.nodes, commands_for_nodes("t4-or-l4.yaml"), strict=True):
        node.run(command)
    swarm.wait_until_ready()
    deploy(swarm, "t4-or-l4.yaml", "pool")
    assert [node.gpus_of(node.wait_for_task("pool_worker")) for node in swarm.nodes] == [[T4.node], [L4_OF_B.node]]
    swarm.manager.run("docker service scale --detach pool_worker=3")
    manager.wait_for_waiting(swarm, "pool_worker")


def fraction_that_pytorch_is_given(program, environment, total_mib, monkeypatch):
    given = []
    properties = SimpleNamespace(total_memory=total_mib * 2**20)
    cuda = SimpleNamespace(get_device_properties=lambda _: properties, set_per_process_memory_fraction=given.append)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
        patch.setattr(runpy, "run_path", lambda *_, **__: None)
        patch.setenv("SWARMHOOK_GPU_MEMORY_MIB", environment["SWARMHOOK_GPU_MEMORY_MIB"])
        exec(program, {})
    return given[0]


@pytest.mark.parametrize("is_limited", [False, True])
def test_each_program_is_told_to_leave_a_gigabyte_of_its_share_to_cuda(lab, monkeypatch, is_limited):
    (a,) = lab.nodes(None, a=[L4_OF_A])
    a.plug([L4_OF_A], driver="615.10")
    a.write(driver.CDI_HOOK, "#!/bin/sh\necho apply-cuda-memory-limits\n")
    swarm = with_image(Swarm([a]))
    (command,) = commands_for_nodes("memory.yaml")
    a.run(command if is_limited else f"{command} --no-limit-memory")
    swarm.wait_until_ready()
    deploy(swarm, "memory.yaml", "shared")

    for name, gigabytes in (("vllm", 8), ("pytorch", 6), ("jax", 6)):
        container = a.wait_for_task(f"shared_{name}")
        arguments, environment = arguments_of(a, container), a.env_of(container)
        total_mib = gigabytes * 1024 if is_limited else L4_OF_A.mib  # as CUDA would report it
        if name == "vllm":
            fraction = arguments[arguments.index("--gpu-memory-utilization") + 1]
        elif name == "jax":
            fraction = environment["XLA_CLIENT_MEM_FRACTION"]
        else:
            fraction = fraction_that_pytorch_is_given(arguments[1], environment, total_mib, monkeypatch)
        assert float(fraction) * total_mib == pytest.approx((gigabytes - 1) * 1024, rel=0.001), name
        assert a.gpus_of(container) == [L4_OF_A.node]
