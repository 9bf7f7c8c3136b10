"""`configure` against a real dockerd."""

import json

from swarmhook.base import paths

from ..support import gpus
from .host import wait_for
from .swarm import Swarm

T4, L4 = gpus.t4(0), gpus.l4(1)


def docker_starts(node):
    return int(node.run("journalctl --sync; journalctl --output cat | grep -c '^Started docker.service'"))


def test_a_node_set_up_from_a_blog_post_is_adopted_and_then_moved_to_model_kinds(lab):
    (a,) = lab.nodes(None, a=[T4, L4])
    a.edit_daemon_json(
        default_runtime="nvidia",
        runtimes={"nvidia": {"path": "nvidia-container-runtime"}},
        node_generic_resources=[f"NVIDIA-GPU={T4.uuid[:12]}", "VRAM=16000"],
    )
    a.write(paths.CONFIG, 'swarm-resource = "DOCKER_RESOURCE_GPU"\n')
    swarm = Swarm([a])

    assert a.report("configure --no-counts")["restart_needed"]
    assert a.report("configure")["restart_needed"]  # though the files are right by now
    assert docker_starts(a) == 1
    assert a.report("configure --restart")["docker"] == "restart"
    assert a.report("configure --restart")["docker"] == "nothing"
    assert docker_starts(a) == 2
    swarm.wait_until_ready()

    assert "services that reserve it will not be placed" in a.attempt("swarmhook configure --by-model").stderr
    swarm.service("old", "NVIDIA-GPU=1", "VRAM=4000")
    assert a.gpus_of(a.wait_for_task("old")) == [T4.node]  # Docker has not restarted yet
    swarm.clear()
    a.run("swarmhook configure --restart")
    swarm.service("new", "gpu_l4=1")
    assert a.gpus_of(a.wait_for_task("new")) == [L4.node]
    assert "Reloading." not in a.run("journalctl --output cat")  # no daemon-reload


def test_a_change_of_labels_needs_no_restart(lab):
    swarm = lab.swarm(a=[T4])
    a = swarm.manager
    swarm.service("busy", "gpu_t4=1")
    container = a.wait_for_task("busy")
    a.plug([T4], cuda=13000)
    assert a.report("configure --restart")["docker"] == "reload"
    swarm.service("needs13", image="plain", options="--constraint engine.labels.swarmhook.cuda.at-least.13==true")
    a.wait_for_task("needs13")
    assert a.containers("busy") == [container]


def test_resources_that_stop_dockerd_are_repaired(lab):
    (a,) = lab.nodes(None, a=[T4, L4])
    a.edit_daemon_json(node_generic_resources=["NVIDIA-GPU=1", "NVIDIA-GPU=2"])
    assert a.attempt("systemctl start docker").returncode
    assert "NVIDIA-GPU=2, which names no GPU" in a.attempt("swarmhook configure --no-counts --restart").stderr
    offered = json.loads(a.run("docker info -f '{{json .GenericResources}}'"))
    assert {item["NamedResourceSpec"]["Value"] for item in offered} == {T4.uuid, L4.uuid}


def test_what_the_real_dockerd_rejects_is_not_written(lab):
    (a,) = lab.nodes(None, a=[T4])
    a.edit_daemon_json(log_drivers="json-file")
    done = a.attempt("swarmhook configure")
    assert done.returncode == 1 and "dockerd rejects" in done.stderr and "log-drivers" in done.stderr
    assert json.loads(a.read(paths.DAEMON_JSON)) == {"log-drivers": "json-file"}


def test_when_docker_does_not_come_up_the_change_is_rolled_back(lab):
    (a,) = lab.nodes(None, a=[T4])
    a.start_docker()
    a.run("swarmhook configure && swarmhook configure --share 2")
    # A clash that is in no file that we could have read.
    a.run("rm /usr/bin/dockerd")
    a.write(
        "/usr/bin/dockerd",
        '#!/bin/sh\n[ "$1" = -H ] && set -- "$@" --label site=lab\nexec /opt/lab/docker/dockerd "$@"\n',
    )
    a.run("chmod +x /usr/bin/dockerd")
    done = a.attempt("swarmhook configure --restart")
    assert done.returncode == 1 and "Docker is running again, after rolling back earlier changes" in done.stderr
    assert json.loads(a.read(paths.DAEMON_JSON)) == {} and "share = 2" in a.read(paths.CONFIG)
    assert a.run("docker run --rm plain echo fine") == "fine"


def test_a_full_disk_under_any_file_changes_nothing(lab):
    (a,) = lab.nodes(None, a=[T4])
    folders = ["/var/lib/swarmhook", "/usr/local/libexec/swarmhook", "/etc/nvidia-container-runtime", "/etc/docker"]
    for folder in folders:
        a.run(f"mkdir -p {folder} && mount -t tmpfs -o size=64k tmpfs {folder}")
    a.edit_daemon_json(debug=False)
    listing = f"find {' '.join(folders)} -type f -exec md5sum {{}} +"
    before = a.run(listing)
    for folder in folders:
        a.attempt(f"cat /dev/zero >{folder}/filler")
        done = a.attempt("swarmhook configure")
        a.run(f"rm {folder}/filler")
        assert done.returncode == 1 and f"cannot write {folder}" in done.stderr and "No space left" in done.stderr
        assert a.run(listing) == before


def test_owners_stay_and_only_root_can_write_our_state(lab):
    (a,) = lab.nodes(None, a=[T4])
    a.edit_daemon_json(debug=False)
    a.run(f"chown 12:34 {paths.DAEMON_JSON}; umask 0; swarmhook configure; systemctl start docker")
    a.load_images()
    a.start("-e DOCKER_RESOURCE_GPU_T4=1 cuda")
    a.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda")
    assert a.run(f"stat -c %u:%g {paths.DAEMON_JSON}") == "12:34"
    ours = "/run/swarmhook /var/lib/swarmhook /var/log/swarmhook /usr/local/libexec/swarmhook"
    assert a.run(f"find {ours} -perm /022 -o ! -user root") == ""
    assert a.run(f"find {ours} -name '*.lock' -perm /044") == ""


def test_remove_gives_the_node_back(lab):
    (a,) = lab.nodes(None, a=[T4, L4])
    a.edit_daemon_json(default_runtime="nvidia", runtimes={"nvidia": {"path": "nvidia-container-runtime"}})
    original = json.loads(a.read(paths.DAEMON_JSON))
    a.run("swarmhook configure")
    a.start_docker()
    gpu_job, web = a.start("-e DOCKER_RESOURCE_GPU_T4=1 cuda"), a.start("--restart always plain")

    assert "stays registered" in a.attempt("swarmhook configure --remove").stderr
    a.run(f"docker stop {gpu_job} && docker rm {gpu_job}")
    a.run("swarmhook configure --remove --restart")
    assert a.run("docker info -f '{{.DefaultRuntime}}'") == "nvidia"
    wait_for(lambda: a.run("docker ps -q --no-trunc") == web, "the old container to come back")

    a.run(f"docker stop {web} && docker rm {web}")
    a.run("swarmhook configure --remove --restart && swarmhook configure --remove")
    assert json.loads(a.read(paths.DAEMON_JSON)) == original
    assert a.run("ls /usr/local/libexec/swarmhook") == a.read(paths.CONFIG) == ""
    assert a.run("docker run --rm plain echo fine") == "fine"


def test_a_default_runtime_that_is_gone_is_not_given_back(lab):
    (a,) = lab.nodes(None, a=[T4])
    a.edit_daemon_json(default_runtime="nvidia", runtimes={"nvidia": {"path": "nvidia-container-runtime"}})
    a.run("swarmhook configure && rm /usr/bin/nvidia-container-runtime")
    a.start_docker()
    assert "no longer installed" in a.attempt("swarmhook configure --undo --restart").stderr
    assert "runc becomes the default" in a.attempt("swarmhook configure --remove --restart").stderr
    assert a.run("docker info -f '{{.DefaultRuntime}}'; docker run --rm plain echo fine") == "runc\nfine"


def test_a_count_under_a_hand_made_model_name_gets_that_model_alone(lab):
    a100 = gpus.card("NVIDIA A100-SXM4-80GB", 81920, 1)
    (a,) = lab.nodes(None, a=[T4, a100])
    a.edit_daemon_json(node_generic_resources=["gpu_a100=1"])
    a.run("swarmhook configure")
    Swarm([a]).service("s", "gpu_a100=1")
    assert a.gpus_of(a.wait_for_task("s")) == [a100.node]
