"""The three ways to install, what the package holds, and taking the package away."""

import json
import re
import subprocess
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from swarmhook.base import paths
from swarmhook.node import reports

from ..support import gpus
from ..support.machine import REPOSITORY
from . import packages
from .conftest import require
from .host import wait_for
from .packages import build
from .swarm import Swarm

T4, L4 = gpus.t4(1), gpus.l4(0)
UNITS = "/usr/lib/systemd/system/swarmhook-*.service"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project outside the checkout, as a git repository."""
    require("git", "pipx")
    folder = tmp_path_factory.mktemp("source")
    packages.copy_source(folder)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    build("sh", "-c", commit, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheels(source):
    """Lab nodes have no route out, so everything that pip will want is fetched here."""
    build("/usr/bin/python3", "-m", "venv", source / "fetcher", cwd=source)
    build(source / "fetcher/bin/pip", "wheel", "-q", "-w", "wheels", ".", "pip", "setuptools", "wheel", cwd=source)
    return source / "wheels"


def do_the_main_job(lab, install):
    """test_boot.py has the Debian package do it, on two nodes."""
    (a,) = lab.bare(a=[T4, L4])
    a.run(install)
    swarm = Swarm([a])
    a.run("swarmhook configure --restart")
    assert str(REPOSITORY) not in a.read(paths.RUNTIME_FRONT)
    swarm.wait_until_ready()
    swarm.service("t4", "gpu_t4=1")
    assert a.gpus_of(a.wait_for_task("t4")) == [T4.node]
    assert a.report("doctor")["healthy"]
    a.wait_for_task("swarmhook-relay")

    a.reboot()
    assert a.run("systemctl is-active swarmhook-monitor") == "active"
    assert a.run("systemctl show --property ExecMainStatus --value swarmhook-refresh") == "0"
    a.wait_for_task("t4")  # `drained` does not wait for a container that is only being made
    a.run("docker service rm t4")
    with swarm.drained(a):
        a.run("swarmhook configure --remove --restart")
    assert a.run("find /etc/systemd -name 'swarmhook*'") == ""
    assert a.attempt("pgrep -f 'swarmhook [m]onitor'").stdout == ""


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
    (a,) = lab.bare(a=[L4, T4])
    Swarm([a])
    a.run("docker tag cuda ubuntu")
    readme = (REPOSITORY / "README.md").read_text()
    install = re.findall(r"```sh\n(.*?)```", readme, re.S)[0]
    service, job, status = re.findall(r"^\$ (.*)", readme, re.M)
    assert len(install.splitlines()) == 2

    # An unattended client must neither ask nor look the image up.
    a.run(f"set -e; cd {deb.parents[1]}\n" + install.replace("sudo ", "").replace("apt install", "apt-get -y install"))
    a.run(service.replace("service create", "service create --no-resolve-image"))
    a.run("cd /run; " + job.replace("IMAGE python train.py", "ubuntu sleep 600"))

    assert [a.gpus_of(a.wait_for_task(name)) for name in ("gpu-test", "train")] == [[T4.node], [L4.node]]
    wait_for(lambda: re.search(r"gpu_l4 .* train\.1 .*\n.*gpu_t4 .* gpu-test\.1 ", a.run(status)), "both holders")


def test_installing_the_deb_changes_no_setting_and_enables_nothing(lab, deb):
    require("man")
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb}")
    assert a.run("ls -d /etc/docker /etc/nvidia-container-runtime 2>/dev/null || true") == ""
    assert a.run("find /etc/systemd -name 'swarmhook*'; find /usr/lib/swarmhook -name '*.so'") == ""
    assert a.run("systemctl list-units --no-legend 'swarmhook*'") == ""
    assert a.run(f"stat -c '%a %U' {paths.RUN} {reports.FOLDER}") == "755 root\n755 root"
    assert a.run("ls /usr/lib/swarmhook/swarmhook/runtime/__pycache__/wrapper.*.pyc")
    assert a.run(f"systemd-analyze verify {UNITS} 2>&1 | grep -i swarmhook || true") == ""
    a.run(f"systemd-analyze verify {UNITS}")

    a.run(f"dpkg -x {deb} /run/unpacked")  # some systems leave documentation out
    assert "--by-model" in a.run("man -l /run/unpacked/usr/share/man/man1/swarmhook.1.gz")
    complete = "COMP_WORDS=(swarmhook conf) COMP_CWORD=1; _swarmhook_completion swarmhook; echo $COMPREPLY"
    assert a.run(f". /usr/share/bash-completion/completions/swarmhook; {complete}") == "configure"


def test_doctor_without_root_says_what_it_skipped(lab, deb):
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb} && swarmhook configure && chmod 600 {paths.DAEMON_JSON}")
    a.start_docker()
    report = json.loads(a.run("HOME=/ setpriv --reuid 65534 --regid 65534 --clear-groups swarmhook doctor --json"))
    found = {finding["check"]: finding for finding in report["checks"]}
    assert (found["driver"]["status"], found["settings"]["status"]) == ("ok", "ok")
    assert (found["daemon.json"]["status"], found["docker"]["status"]) == ("skip", "skip")
    assert "sudo" in found["docker"]["fix"]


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
    assert a.gpus_of_run("cuda") == []
    assert "no longer installed" in a.refusal_of_run(f"-e DOCKER_RESOURCE_GPU_T4={T4.uuid} cuda")


@pytest.mark.parametrize("how", ["--remove", "--purge"])
def test_removal_stops_the_monitor_and_leaves_no_unit(lab, deb, how):
    (a,) = lab.bare(a=[T4])
    a.run(f"dpkg -i {deb} && swarmhook configure")
    a.start_docker()
    wait_for(lambda: a.attempt("pgrep -f 'swarmhook [m]onitor'").stdout, "the monitor to run")
    a.run(f"dpkg {how} swarmhook")
    assert a.attempt("pgrep -f 'swarmhook [m]onitor'").stdout == ""
    assert a.run("find /etc/systemd /usr/lib/systemd -name 'swarmhook*'") == ""
    assert a.run("systemctl list-units --no-legend 'swarmhook*'") == ""
    a.restart_docker()
    a.reboot()
    assert a.run("systemctl is-system-running; systemctl list-units --all --no-legend 'swarmhook*'") == "running"


@pytest.fixture(scope="module")
def unpacked(deb, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    build("dpkg", "--extract", deb, folder, cwd=folder)
    return folder


def bundled(unpacked):
    libraries = distributions(path=[str(unpacked / "usr/lib/swarmhook")])
    return {canonicalize_name(library.name): library for library in libraries}


def test_the_package_bundles_the_locked_versions_and_all_that_they_need(unpacked):
    libraries = bundled(unpacked)
    lock = (REPOSITORY / "packaging/requirements.txt").read_text()
    locked = dict(re.findall(r"^([\w.-]+)==(\S+) \\\n +--hash=sha256:", lock, re.M))
    assert {name: library.version for name, library in libraries.items() if name != "swarmhook"} == locked

    oldest_python = {"python_version": "3.10", "python_full_version": "3.10.0", "extra": ""}
    for library in libraries.values():
        for needed in map(Requirement, library.requires or ()):
            if not needed.marker or needed.marker.evaluate(oldest_python):
                found = libraries.get(canonicalize_name(needed.name))
                assert found and found.version in needed.specifier, f"{library.name} needs {needed}: run 'make lock'"


def test_the_copyright_file_has_each_librarys_licence(unpacked):
    text = (unpacked / "usr/share/doc/swarmhook/copyright").read_text()
    _, *headings_and_texts = re.split(r"^(\S+ \S+)\n=+$", text, flags=re.M)
    licences = dict(zip(headings_and_texts[::2], headings_and_texts[1::2], strict=True))
    libraries = [library for name, library in bundled(unpacked).items() if name != "swarmhook"]
    assert set(licences) == {f"{library.name} {library.version}" for library in libraries}
    for heading, licence in licences.items():
        assert re.search("Permission is hereby|Redistribution and use|Apache-2.0|Mozilla|PSF", licence), heading


def test_lintian_finds_no_error_that_we_can_mend(deb):
    require("lintian")
    done = subprocess.run(["lintian", "--fail-on", "none", deb], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = set(re.findall(r"^E: swarmhook: (\S+)", done.stdout, re.M))
    # The project has no mail address to give as the maintainer's.
    assert errors <= {"bogus-mail-host", "bogus-mail-host-in-debian-changelog"}, done.stdout
