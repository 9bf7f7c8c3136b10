"""What people paste from `docker run`: flags, folders, ports, secrets and env files."""

import os
import shlex

import pytest

from swarmhook.node.cards import Card

from ..support import api
from .cluster import Cluster, cards

LIMITS = "--ulimit memlock=-1 --ulimit stack=67108864"
ROCM = "--device=/dev/kfd --device=/dev/dri"
# The flags that each project's documents give, and what the job then has or why it is refused.
RUNS = {
    "vLLM": ("--runtime nvidia --gpus all -v /hf:/root/.cache --env HF_TOKEN=x -p 8000:8000 --ipc=host", "gpu_t4=2"),
    "NGC": (f"--gpus all -it --rm --ipc=host {LIMITS}", "gpu_t4=2"),
    "Ollama": ("-d --gpus=all -v ollama:/root/.ollama -p 11434:11434", "gpu_t4=2"),
    "Ollama for AMD": ("-d --device /dev/kfd --device /dev/dri -v ollama:/root/.ollama -p 11434:11434", "amd=1"),
    "Axolotl": ("""--gpus '"all"' --rm -it""", "gpu_t4=2"),
    "TGI": ("--gpus all --shm-size 1g -p 8080:80 -v /data:/data", "gpu_t4=2"),
    "Triton": ("--gpus=1 --rm --net=host -v /models:/models", "gpu_t4=1"),
    "TensorFlow": ("-it --rm --runtime=nvidia -v /notebooks:/tf/notebooks -p 8888:8888", "gpu_t4=1"),
    "RAPIDS": (f"--gpus all --pull always --rm -it --shm-size=1g {LIMITS} -p 8888:8888 -p 8787:8787", "gpu_t4=2"),
    "ROCm": (f"-it --cap-add=SYS_PTRACE --security-opt seccomp=unconfined {ROCM} --group-add video", "amd=1"),
}
REFUSALS = {
    "Axolotl, at length": ("""--privileged --gpus '"all"' --shm-size 10g""", "with --cap-add and --device"),
    "Open WebUI": ("-d -p 3000:8080 --gpus all --restart always", "write 'docker service create"),
    "Ultralytics": ("""-it --ipc=host --gpus '"device=2,3"'""" + " --rm", "write --gpus 2"),
    "a port for one address": ("-p 127.0.0.1:8888:8888", "write -p 8888:8888"),
    "a card by its path": ("--device /dev/nvidia0", "write --gpus 1"),
    "a device that is not offered": ("--device /dev/video0", "configure --device KIND=/dev/video0"),
    "an unknown flag": ("--cgroup-parent x", "a job cannot have '--cgroup-parent'"),
    "an unknown key of a mount": ("--mount type=bind,src=/a,dst=/b,bind-propagation=shared", "bind-propagation"),
    "input without a terminal": ("-i", "write -it"),
}


@pytest.fixture
def cluster():
    amd = Card("/dev/kfd", "ready", "", "", "", None, ["amd"], 1, free_slots=1)
    amd.paths = ["/dev/dri/renderD128", "/dev/kfd"]
    return Cluster(a=cards("t4", 2), b=cards("t4", 2), c=[amd])


def container_of(cluster, name="j"):
    return cluster.services[name]["Spec"]["TaskTemplate"]["ContainerSpec"]


@pytest.mark.parametrize(("flags", "gets"), RUNS.values(), ids=RUNS)
def test_a_line_from_a_readme_runs(run, cluster, flags, gets):
    result = run("job", "run", "-d", "--name", "j", "--time", "8h", *shlex.split(flags), "cuda")
    assert result.exit_code == 0 and "warning" not in result.stderr
    assert cluster.start()["j"].split()[1] == gets


@pytest.mark.parametrize(("flags", "words"), REFUSALS.values(), ids=REFUSALS)
def test_what_a_job_cannot_honour_is_refused_with_what_to_write(run, cluster, flags, words):
    result = run("job", "run", *shlex.split(flags), "cuda")
    assert result.exit_code and words in result.stderr and not cluster.services


def test_a_device_is_found_in_its_folder_and_another_path_is_warned_of(run, cluster):
    for node, paths in (("a", ["/dev/infiniband", "/dev/video0"]), ("b", ["/dev/infiniband", "/dev/video2"])):
        for kind, path in zip(("rdma", "cam"), paths, strict=True):
            cluster.cards[node].append(Card(path, "ready", kinds=[kind], slots=1, free_slots=1, paths=[path]))
    assert run("job", "run", "-d", "--device", "/dev/infiniband/uverbs0", "cuda").stderr == ""
    assert "any one cam, which may have another path" in run("job", "run", "-d", "--device=/dev/video2", "cuda").stderr


def test_an_image_that_was_not_pushed_is_warned_of(run):
    def said(name, digests):
        return run("job", "run", "-d", "cuda", **{"images/cuda/json": {"Id": name, "RepoDigests": digests}}).stderr

    assert "differs from this machine's" in said("built", [])
    assert said("pulled", ["cuda@sha256:abc"]) == ""


def test_the_short_form_of_hostname_is_no_call_for_help(run, cluster):
    run("job", "run", "-d", "--name", "j", "-h", "box", "cuda")
    assert container_of(cluster)["Hostname"] == "box"


def test_a_whole_node_waits_until_all_its_cards_are_free(run, cluster):
    for node in "ab":
        cluster.add_service(f"on-{node}", {"gpu_t4": 1}, on=node)
    run("job", "run", "-d", "--name", "j", "--gpus", "all", "cuda")
    assert cluster.start() == {}
    cluster.end("on-b")
    assert cluster.start() == {"j": "b gpu_t4=2"}


def test_jobs_that_want_one_port_go_elsewhere_or_take_turns(run, cluster):
    for name in ("first", "second", "third"):
        run("job", "run", "-d", "--name", name, "-p", "8888:80", "cuda")
    run("job", "run", "-d", "--name", "any", "-p", "80", "cuda")
    started = cluster.start()
    assert {started["first"], started["second"]} == {"a gpu_t4=1", "b gpu_t4=1"} and "third" not in started
    assert "any" in started
    cluster.end("first")
    assert cluster.start() == {"third": started["first"]}
    port = {"PublishedPort": 8888, "TargetPort": 80, "Protocol": "tcp", "PublishMode": "host"}
    assert cluster.services["third"]["Spec"]["EndpointSpec"]["Ports"] == [port]


def test_a_secret_is_a_file_and_a_misspelt_one_is_named(run, cluster):
    secrets = [{"ID": "s1", "Spec": {"Name": "hf_token"}}]
    assert "did you mean hf_token?" in run("job", "run", "-d", "--secret", "hf-token", "cuda", secrets=secrets).stderr
    run("job", "run", "-d", "--name", "j", "--secret", "hf_token", "cuda", secrets=secrets)
    assert [(each["SecretID"], each["File"]["Name"]) for each in container_of(cluster)["Secrets"]] == [
        ("s1", "hf_token")
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-e CUDA_VISIBLE_DEVICES=1", "CUDA_VISIBLE_DEVICES"),
        ("--kind gpu_t44,gpu_t4", "no node has the kind 'gpu_t44'; did you mean gpu_t4?"),
        ("-it", "a shell keeps its cards until it is cancelled; add --time"),
    ],
)
def test_a_likely_mistake_is_a_warning(run, flags, words):
    result = run("job", "run", "-d", *flags.split(), "cuda")
    assert result.exit_code == 0 and result.stderr.startswith("warning: ") and words in result.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("A=1\nexport B=2\n", "line 2: 'export B' is not the name of a variable"),
        ('A="one\ntwo"\n', "line 1: the value of 'A' opens a quote"),
        ("A =1\n", "line 1: 'A ' is not the name"),
    ],
)
def test_an_env_file_that_was_written_for_a_shell_is_refused(run, machine, content, words):
    (machine.folder / "env").write_text(content)
    result = run("job", "run", "-d", "--env-file", machine.folder / "env", "cuda")
    assert result.exit_code == 1 and f"{machine.folder / 'env'} {words}" in result.stderr


@pytest.fixture
def here(machine, cluster, monkeypatch):
    """We stand in a folder on the last node, which gets jobs only after the others."""
    folder = machine.folder / "my {{work}}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    cluster.cards = {"0": cards("t4", 2), "1": cards("t4", 2), os.uname().nodename: cards("t4", 4)}
    return folder


def as_a_node():
    info = api.info()
    info["Swarm"]["NodeID"] = f"id-{os.uname().nodename}"
    return {"info": info}


def mount_from_a_server(machine, folder, *local_below):
    point = str(folder).replace(" ", r"\040")
    machine.path("/proc/self").mkdir(parents=True, exist_ok=True)
    lines = ["1 0 8:1 / / rw - ext4 /dev/sda1 rw", f"2 1 0:50 / {point} rw shared:1 - nfs4 nas:/home rw"]
    lines += [f"3 2 8:2 / {point}/{name} rw - ext4 /dev/sdb1 rw" for name in local_below]
    machine.path("/proc/self/mountinfo").write_text("\n".join(lines))
    return f"nas:/home on {folder}"


def test_a_folder_on_this_machine_s_disk_keeps_the_job_here(run, cluster, here):
    flags = ["-v", "./out:/out:ro", "--mount", "type=bind,src=.,dst=/work"]
    result = run("job", "run", "-d", "--name", "j", *flags, "cuda", **as_a_node())

    assert f"the job runs only on {os.uname().nodename}" in result.stderr
    assert cluster.start() == {"j": f"{os.uname().nodename} gpu_t4=1"}
    out, work, _ = container_of(cluster)["Mounts"]
    assert work["Source"] == str(here).replace("{{", '{{"{{"}}')
    assert out["ReadOnly"] and (here / "out").is_dir()


def test_a_folder_on_a_server_goes_to_any_node_with_the_same_mount(run, cluster, machine, here):
    mount = mount_from_a_server(machine, here)
    cluster.network_mounts = {"0": [mount.replace("nas", "other")], "1": [mount]}
    result = run("job", "run", "-d", "--name", "j", "-v", ".:/work", "cuda")
    assert result.stderr == "" and cluster.start() == {"j": "1 gpu_t4=1"}


def test_a_local_disk_below_a_server_s_folder_keeps_the_job_here(run, cluster, machine, here):
    cluster.network_mounts = {"0": [mount_from_a_server(machine, here, "data")]}
    run("job", "run", "-d", "--name", "j", "-v", ".:/work", "cuda", **as_a_node())
    assert cluster.start() == {"j": f"{os.uname().nodename} gpu_t4=1"}


def test_a_folder_outside_the_swarm_is_refused(run, cluster, here):
    result = run("job", "run", "-d", "-v", "./data:/data", "cuda")
    assert "is only on this machine, which is not in the swarm; submit the job on a node" in result.stderr
    assert not cluster.services and not (here / "data").exists()


def test_this_folder_by_its_full_path_is_the_node_s_and_that_is_said(run, here):
    result = run("job", "run", "-d", "-v", f"{here}:/work", "cuda", **as_a_node())
    assert "means that path on whichever node runs the job; for the folder on this machine, write ." in result.stderr
