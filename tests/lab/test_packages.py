"""The three ways to install, upgrading, and taking the package away."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from swarmhook.runtime import paths

from ..support import gpus
from ..support.machine import REPOSITORY
from .conftest import require
from .host import wait_for
from .swarm import Swarm

RTX, T4, L4 = gpus.rtx3080(0), gpus.t4(1), gpus.l4(0)
UNIT = "/usr/lib/systemd/system/swarmhook-refresh.service"


def build(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project outside the checkout, as a git repository."""
    require("dpkg-deb", "git", "make", "man", "pipx", "systemd-analyze")
    folder = tmp_path_factory.mktemp("source")
    for name in ("swarmhook", "packaging", "config", "docs"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    build(
        "sh",
        "-c",
        "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def deb(source):
    build("make", "deb", f"PYTHON={sys.executable}", cwd=source)
    (package,) = (source / "dist").glob("swarmhook_*_all.deb")
    return package


@pytest.fixture(scope="module")
def wheels(source):
    """Lab nodes have no route out, so everything that pip will want is fetched here."""
    build("/usr/bin/python3", "-m", "venv", source / "fetcher", cwd=source)
    build(source / "fetcher/bin/pip", "wheel", "-q", "-w", "wheels", ".", "pip", "setuptools", "wheel", cwd=source)
    return source / "wheels"


def do_the_main_job(lab, install):
    nodes = lab.bare(a=[RTX], b=[T4, L4])
    for node in nodes:
        node.run(install)
    swarm = Swarm(nodes)
    a, b = nodes
    for node in nodes:
        node.run("swarmhook configure --restart")
        assert str(REPOSITORY) not in node.read(paths.RUNTIME_FRONT)
    swarm.service("t4", "gpu_t4=1")
    swarm.service("rtx", "gpu_rtx3080=1")
    assert b.gpus_of(b.wait_for_task("t4")) == [T4.node]
    assert a.gpus_of(a.wait_for_task("rtx")) == [RTX.node]
    assert b.report("doctor")["healthy"]


def test_the_deb_does_the_main_job(lab, deb):
    do_the_main_job(lab, f"dpkg -i {deb}")


def test_the_wheel_does_the_main_job(lab, wheels):
    venv = "'/opt/gpu tools'"
    install = f"{venv}/bin/pip install --no-index --find-links {wheels} {wheels}/swarmhook-*.whl"
    do_the_main_job(lab, f"python3 -m venv {venv} && {install} && ln -s {venv}/bin/swarmhook /usr/local/bin/")


def test_pipx_from_a_git_url_does_the_main_job(lab, source, wheels):
    offline = f"PIP_NO_INDEX=1 PIP_FIND_LINKS={wheels}"
    do_the_main_job(
        lab, f"{offline} PIPX_HOME=/opt/pipx PIPX_BIN_DIR=/usr/local/bin pipx install git+file://localhost{source}"
    )


def test_a_new_user_can_follow_the_readme(lab, deb):
    (a,) = lab.bare(a=[T4])
    Swarm([a])
    a.run("docker tag cuda ubuntu")
    block = re.search(r"## Install.*?```sh\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    # The package is already built, and an unattended client must neither ask nor look the image up.
    script = re.sub(r"make deb.*\n", "", block).replace("sudo ", "").replace("apt install", "apt-get -y install")
    a.run(f"set -e; cd {deb.parents[1]}\n" + script.replace("service create", "service create -d --no-resolve-image"))
    assert a.gpus_of(a.wait_for_task("gpu-test")) == [T4.node]


def test_installing_the_deb_changes_no_setting_and_enables_nothing(lab, deb):
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb}")
    assert a.run("ls -d /etc/docker /etc/nvidia-container-runtime /run/systemctl.calls 2>/dev/null || true") == ""
    assert a.run("find /etc/systemd -name 'swarmhook*'; find /usr/lib/swarmhook -name '*.so'") == ""
    assert a.run("ls /usr/lib/swarmhook/swarmhook/runtime/__pycache__/wrapper.*.pyc")
    assert a.run(f"systemd-analyze verify {UNIT} 2>&1 | grep -i swarmhook || true") == ""
    a.run(f"systemd-analyze verify {UNIT}")

    a.run(f"dpkg -x {deb} /run/unpacked")  # some systems leave documentation out
    assert "--by-model" in a.run("man -l /run/unpacked/usr/share/man/man1/swarmhook.1.gz")
    complete = "COMP_WORDS=(swarmhook conf) COMP_CWORD=1; _swarmhook_completion swarmhook; echo $COMPREPLY"
    assert a.run(f". /usr/share/bash-completion/completions/swarmhook; {complete}") == "configure"


def test_the_boot_unit_follows_a_swapped_card_and_survives_a_late_driver(lab, deb):
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb} && swarmhook configure")
    unit = dict(re.findall(r"^(\w+)=(.*)$", a.read(UNIT), re.M))
    assert unit["Before"] == "docker.service" and not {"RequiredBy", "Requires", "BindsTo"} & set(unit)

    before = a.read(paths.DAEMON_JSON)
    for cards, fault in (([T4], 9), ([], 0)):
        a.plug(cards, fault=fault)
        assert a.attempt(unit["ExecStart"]).returncode == 1
        assert a.read(paths.DAEMON_JSON) == before
    a.plug([L4])
    a.run(unit["ExecStart"])
    a.start_docker()
    assert json.loads(a.read(paths.DAEMON_JSON))["node-generic-resources"] == [f"gpu_l4={L4.uuid}"]
    assert a.gpus_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda") == [L4.node]


def test_doctor_without_root_says_what_it_skipped(lab, deb):
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb} && swarmhook configure && chmod 600 {paths.DAEMON_JSON}")
    a.start_docker()
    report = json.loads(a.run("HOME=/ setpriv --reuid 65534 --regid 65534 --clear-groups swarmhook doctor --json"))
    found = {finding["check"]: finding for finding in report["checks"]}
    assert (found["driver"]["status"], found["settings"]["status"]) == ("ok", "ok")
    assert (found["daemon.json"]["status"], found["docker"]["status"]) == ("skip", "skip")
    assert "sudo" in found["docker"]["fix"]


def test_an_upgrade_keeps_tasks_leases_and_health_checks(lab, deb):
    (a,) = lab.bare(a=[T4, L4])
    a.run(f"dpkg -i {deb} && swarmhook configure")
    swarm = Swarm([a])
    swarm.service("t4", "gpu_t4=1", options="--health-cmd true --health-interval 100ms --health-retries 1")
    task = a.wait_for_task("t4")

    bump = "sed -i -E 's/^(Version: |__version__ = \")[0-9]+/\\199/'"
    a.run(f"dpkg-deb -R {deb} /run/next; cd /run/next; {bump} DEBIAN/control usr/lib/swarmhook/swarmhook/__init__.py")
    a.run("dpkg-deb -Znone -b /run/next /run/next.deb && dpkg -i /run/next.deb")
    assert "version 99" in a.run("swarmhook --version")
    assert a.containers("t4") == [task]
    assert json.loads(a.run(f"docker inspect -f '{{{{json .State.Health}}}}' {task}"))["Status"] == "healthy"
    assert task[:12] in a.refusal_of_run("-e DOCKER_RESOURCE_GPU_T4=1 cuda")
    assert a.gpus_of_run("-e DOCKER_RESOURCE_GPU_L4=1 cuda") == [L4.node]


def test_containers_outlive_remove_and_the_package(lab, deb):
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb} && swarmhook configure")
    a.start_docker()
    container = a.start("-e DOCKER_RESOURCE_GPU_T4=1 cuda")
    a.run("swarmhook configure --remove && dpkg --purge swarmhook && test ! -e /usr/lib/swarmhook")
    a.run(f"docker exec {container} true && docker stop {container} && docker rm {container}")
    a.run("systemctl restart docker")
    assert a.run("docker info -f '{{.DefaultRuntime}}'; docker run --rm plain echo fine") == "runc\nfine"


@pytest.mark.parametrize("how", ["", "--hook"])
def test_removing_the_package_alone_leaves_a_working_node(lab, deb, how):
    (a,) = lab.bare(a=[T4])
    a.install_toolkit()
    a.run(f"dpkg -i {deb} && swarmhook configure {how}")
    a.start_docker()
    web = a.start("--restart always plain")
    assert "configure --remove" in a.attempt("dpkg --purge swarmhook").stderr
    a.run("systemctl restart docker")
    wait_for(lambda: a.run("docker ps -q --no-trunc") == web, "the container to come back")
    assert a.gpus_of_run("-e DOCKER_RESOURCE_VRAM=4000 plain") == []
    assert a.gpus_of_run("cuda") == [T4.node]
    assert "no longer installed" in a.refusal_of_run(f"-e DOCKER_RESOURCE_GPU_T4={T4.uuid} cuda")
