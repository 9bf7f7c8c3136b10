"""The day that docs/jobs.md describes, typed into a real terminal, and terminals through a real sshd."""

import re
import shlex

import pytest

from ..support import gpus
from ..support.machine import REPOSITORY
from . import monitors
from .conftest import require
from .host import wait_for
from .swarm import Swarm, on_each
from .test_jobs import wait_until

PROMPT = "PROMPT> "
# What the image has in place of the real programs.
PROGRAMS = {
    "bash": "PS1='inside> ' exec sh",
    "jupyter": "exec httpd -f -p 8888",
    "python": 'until [ -e go ]; do sleep 0.1; done; echo working; echo "$3 $(cat /run/secrets/hf_token)" | tee -a all',
}


@pytest.fixture(scope="module")
def swarm(module_lab):
    """Docker has its usual bridge, for ports. Root on the first node can log in to the second."""
    require("sshd", "ssh", "ssh-keygen")
    here, there = nodes = module_lab.nodes(here=[gpus.t4(minor) for minor in range(3)], there=[gpus.l4(0, "there")])
    for node in nodes:
        node.run("sed -i 's/--bridge=none//' /etc/default/docker")
        node.write("/etc/systemd/system/containerd.service.d/lab.conf", "[Service]\nLimitMEMLOCK=64K:1M\n")
        node.run("systemctl daemon-reload")
    swarm = Swarm(nodes)
    on_each(nodes, monitors.turn_on)
    for node in nodes:
        for name, script in PROGRAMS.items():
            node.write(f"/run/programs/{name}", f"#!/bin/sh\n{script}\n")
        node.run("chmod +x /run/programs/*; docker create --name base cuda sh; docker cp /run/programs/. base:/bin")
        node.run("docker commit -c 'ENV PATH=/bin' base research; docker rm base")

    here.run("mkdir -p -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f /run/key")
    there.write("/run/keys", here.read("/run/key.pub"))
    options = "-f /dev/null -h /run/host -o AuthorizedKeysFile=/run/keys -o StrictModes=no -o UsePAM=yes"
    there.run("mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /run/host")
    there.run(f"systemd-run --unit test-sshd $(command -v sshd) -D -e {options}")
    here.write("/root/.ssh/known_hosts", f"10.77.0.2 {there.read('/run/host.pub')}")
    here.write("/root/.ssh/config", "BatchMode yes\nIdentitiesOnly yes\nIdentityFile /run/key\n")
    wait_for(lambda: here.attempt("ssh 10.77.0.2 true").returncode == 0, "sshd")
    wait_for(lambda: [each["condition"] for each in here.report("status --all")["nodes"]] == ["fresh"] * 2, "reports")
    return swarm


@pytest.fixture
def terminal(swarm):
    terminal = swarm.manager.terminal(f"mkdir -p /srv/project; cd /srv/project; PS1='{PROMPT}' PS2= exec bash --norc")
    terminal.expect(PROMPT)
    yield terminal
    terminal.close(force=True)
    swarm.remove_users_services()


def enter(terminal, text, prompt=PROMPT):
    """Returns what was printed up to the next prompt."""
    terminal.sendline(text)
    terminal.expect_exact(prompt)
    print(terminal.before)
    return terminal.before.replace("\r", "")


def inside(terminal, command):
    """A shell in a container prints its prompt again whenever its window changes, so the prompt is no mark."""
    terminal.sendline(f"{command}; echo END$?")
    terminal.expect(r"END\d")
    return terminal.before.replace("\r", "")


def commands_of_the_day():
    day = (REPOSITORY / "docs/jobs.md").read_text().split("\n## ")[1]
    lines = "".join(re.findall(r"```sh\n(.*?)```", day, re.S)).replace("IMAGE", "research")
    return re.split(r"\n(?! |done)", lines.strip())


def test_the_day_goes_as_the_manual_says(swarm, terminal):
    here = swarm.manager
    here.write("/root/.hf_token", "hunter2")
    shell, notebook, show, secret, sweep, ls, look, cancel, wait, results, rm = commands_of_the_day()

    enter(terminal, shell, "inside> ")
    assert "\n/dev/nvidia0\n" in inside(terminal, "ls /dev/nvidia? | cat; echo hello >index.html")
    enter(terminal, "exit")

    enter(terminal, notebook)
    wait_until(swarm, "notebook", "running")
    (address,) = re.findall(r"http://\S+", enter(terminal, show))
    assert swarm.nodes[1].run(f"busybox wget -qO- {address}") == "hello"

    enter(terminal, secret)
    enter(terminal, sweep)
    wait_until(swarm, "lr-1", "running")
    listing = enter(terminal, ls)
    assert max(map(len, listing.splitlines())) <= 80 and "in use by notebook" in " ".join(listing.split())
    enter(terminal, look, "inside> ")
    enter(terminal, "touch go; exit")
    enter(terminal, cancel)

    assert enter(terminal, wait).splitlines().count("0") == 20
    expected = sorted(f"{number}e-4 hunter2" for number in range(1, 21))
    assert sorted(line for line in enter(terminal, results).splitlines() if "e-4" in line) == expected
    assert sorted(here.read("/srv/project/all").splitlines()) == expected
    enter(terminal, rm)
    assert "lr-" not in here.run("swarmhook job ls --all")


def test_a_shell_on_another_node_has_docker_s_size_signals_and_status(swarm, terminal):
    enter(terminal, "swarmhook job run -it --name far --kind gpu_l4 research bash", "inside> ")
    terminal.setwinsize(31, 97)
    wait_for(lambda: "31 97" in inside(terminal, "stty size"), "the new size")
    enter(terminal, "echo $((1+1))sleeping; sleep 999", "2sleeping")
    terminal.sendintr()
    inside(terminal, "true")
    enter(terminal, "exit 7")

    assert "status 7" in enter(terminal, "echo status $?")
    assert "31 97" in swarm.manager.run("swarmhook job logs far")


def test_exec_passes_text_input_and_status_through_ssh_or_says_what_to_run(swarm, terminal):
    here, there = swarm.nodes
    here.run("swarmhook job run -d --name target --kind gpu_l4 --stop-timeout 0 research sleep 3600")
    wait_until(swarm, "target", "running")
    text = "a b; $(touch /run/ran) 'x' \"y\" {{z}}"

    done = here.attempt(f"swarmhook job exec -i target sh -c 'cat; echo \"$0\"; exit 9' {shlex.quote(text)}", "in\n")
    assert (done.returncode, done.stdout) == (9, f"in\n{text}\n")
    assert there.attempt("test -e /run/ran").returncode
    enter(terminal, "swarmhook job exec -it target bash", "inside> ")
    assert "/dev/nvidia0" in enter(terminal, "ls /dev/nvidia?; exit")

    there.run("mv /run/keys /run/keys.away")
    refused = here.attempt("swarmhook job exec target ls '/a b'")
    there.run("mv /run/keys.away /run/keys")
    assert refused.returncode == 1 and re.search(r"log in to there, and run: docker exec \w+ ls '/a b'", refused.stderr)
    here.run("swarmhook job cancel target")


def test_a_shell_whose_terminal_closes_is_cancelled(swarm, terminal):
    enter(terminal, "swarmhook job run -it --name dropped --kind gpu_l4 research bash", "inside> ")
    terminal.close(force=True)
    wait_until(swarm, "dropped", "cancelled")
    wait_for(lambda: not swarm.nodes[1].holders(), "the card to be free")


def test_a_full_path_that_one_node_lacks_sends_the_job_to_the_other(swarm):
    here, there = swarm.nodes
    there.write("/srv/only-there/file", "found")
    assert here.run("swarmhook job run --kind gpu_t4,gpu_l4 -v /srv/only-there:/data cuda cat /data/file") == "found"
    nowhere = here.attempt("swarmhook job run -v /srv/nowhere:/data cuda true")
    assert nowhere.returncode == 125 and "create the folder first" in nowhere.stderr


def test_a_job_may_lock_as_much_memory_as_its_node_can_allow(swarm):
    here = swarm.manager
    assert here.run("docker run --rm plain sh -c 'ulimit -l'") == "64"
    assert here.run("swarmhook job run cuda sh -c 'ulimit -l'") in ("1024", "unlimited")
    assert here.run("swarmhook job run --ulimit memlock=131072 cuda sh -c 'ulimit -l'") == "128"


@pytest.mark.parametrize(
    "arguments",
    [
        "-e A=1 -e B -e 'C= {{.Node.ID}} \"q\" ' -e UNSET cuda sh -c 'echo \"$A|$B|$C|${UNSET-no}\"'",
        "--env-file /run/env cuda sh -c 'echo \"$D|$E\"'",
        "cuda printf '%s|' '' ' ' '{{.Task.ID}}' '$HOME' --gpus",
        "--entrypoint '' wrapped echo plain",
        "--entrypoint echo wrapped",
        "wrapped",
        "wrapped other",
        "-u 12:34 --group-add 56 -w /new/folder --hostname box cuda sh -c 'id; pwd; hostname'",
        "-v /srv/in:/in:ro -v cache:/c --mount type=tmpfs,target=/t cuda sh -c 'cat /in/f; touch /c/x /t/x /in/x'",
        "--ulimit nofile=99:100 --cap-add NET_ADMIN cuda sh -c 'ulimit -n; grep CapEff /proc/self/status'",
        "cuda sh -c 'printf \"a\\r\\n\\nno newline\"; echo é >&2; exit 42'",
        "cuda sh -c 'exit 137'",
    ],
)
def test_a_job_does_what_docker_run_does(swarm, arguments):
    here = swarm.manager
    here.write("/run/env", '# a comment\nD="quoted" # and more \n  E=a=b\n')
    here.write("/srv/in/f", "input\n")
    here.run("""docker commit -c 'ENTRYPOINT ["echo", "wrapped"]' -c 'CMD ["own"]' $(docker create cuda sh) wrapped""")

    docker = here.attempt(f"B=shell docker run --rm {arguments}")
    job = here.attempt(f"B=shell swarmhook job run --kind gpu_t4 {arguments}")

    assert (job.returncode, job.stdout) == (docker.returncode, docker.stdout), job.stderr
    assert [line for line in job.stderr.splitlines() if not line.startswith("The job ")] == docker.stderr.splitlines()


@pytest.mark.parametrize("command", [r"printf '\377\n\376\n'", r"printf '%16383sé\n' ''"])
def test_output_that_dockers_log_has_changed_comes_with_one_warning(swarm, command):
    here = swarm.manager
    live = here.attempt(f"swarmhook job run --name altered --kind gpu_t4 cuda {command}")
    kept = here.attempt("swarmhook job logs altered")
    here.run("swarmhook job rm altered")

    for result in (live, kept):
        assert result.returncode == 0 and "\N{REPLACEMENT CHARACTER}" in result.stdout
        assert result.stderr.count("warning: this output may not be exactly") == 1
