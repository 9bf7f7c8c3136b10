"""One node's turn in the Ansible role, with scripts in the place of docker, systemctl and swarmhook."""

import json
import shlex
import shutil
import subprocess

import pytest

from ..support.machine import REPOSITORY
from .helpers import report

ANSIBLE = shutil.which("ansible-playbook")
DOCKER = """\
case "$1 $2" in
    info*) echo '{"Swarm": {"LocalNodeState": "active", "NodeID": "n1", "ControlAvailable": false},
                  "GenericResources": null}' ;;
    "node ls") echo '{"ID": "n1", "Hostname": "a", "Availability": "Active", "ManagerStatus": ""}' ;;
    "node inspect") echo '{"Status": {"State": "ready"}, "Description": {"Resources": {}}}' ;;
    "node update") echo "$3" >>"$STEPS" ;;
esac
"""
SYSTEMCTL = """\
case $1 in
    show) printf 'LoadState=loaded\\nActiveState=active\\n' ;;
    reload) echo reload >>"$STEPS" ;;
esac
"""
SWARMHOOK = """\
case "$*" in
    "configure --exact") printf %s {error} >&2; exit {status} ;;
    "configure --exact --restart") echo "$*" >>"$STEPS" ;;
    doctor*) echo '{{"checks": []}}' ;;
esac
"""


def take_turn(machine, plan, write):
    """Whether the play succeeded, and its steps. `write` is what `configure` said without --restart."""
    swarmhook = SWARMHOOK.format(error=shlex.quote(write.stderr), status=write.exit_code)
    for name, script in {"docker": DOCKER, "systemctl": SYSTEMCTL, "swarmhook": swarmhook}.items():
        machine.install(name, f"#!/bin/sh\n{script}")
    # Without the diffs, whose braces Ansible would take for templates.
    plan = {key: plan[key] for key in ("changed", "docker_needs", "node_update")}
    play = {
        "hosts": "localhost",
        "gather_facts": False,
        "vars": {
            "swarmhook_manager": "127.0.0.1",
            "swarmhook_planned": {"stdout": json.dumps(plan) + "\n"},
            "swarmhook_docker_unit": {"stdout_lines": []},
        },
        "tasks": [{"include_role": {"name": "swarmhook", "tasks_from": "turn.yml"}}],
    }
    playbook, steps = machine.folder / "play.json", machine.folder / "steps"
    playbook.write_text(json.dumps([play]))
    steps.touch()
    env = {
        **machine.env,
        "HOME": str(machine.folder),
        "LC_ALL": "C.UTF-8",
        "STEPS": str(steps),
        "ANSIBLE_ROLES_PATH": str(REPOSITORY / "packaging/ansible/roles"),
        "ANSIBLE_REMOTE_TMP": str(machine.folder),
    }
    done = subprocess.run([ANSIBLE, playbook], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode == 0, steps.read_text().splitlines()


@pytest.mark.skipif(not ANSIBLE, reason="it needs ansible-core")
@pytest.mark.parametrize(
    ("hook", "flags", "succeeds", "steps"),
    [
        (True, [], True, ["--availability=drain", "configure --exact --restart", "--availability=active"]),
        (False, ["--hook"], True, ["reload"]),
        (True, ["--exclude", "9"], False, []),
    ],
    ids=["the hook goes", "the hook comes", "another error"],
)
def test_a_reload_drains_the_node_only_if_configure_insists_on_restart(docker, hook, flags, succeeds, steps):
    machine = docker.machine
    docker.configure(hook=hook)
    plan = report(machine, "--exact", "--dry-run", "--no-hook" if hook else "--hook")
    assert plan["docker_needs"] == "reload"
    write = machine.configure("--exact", *flags, status=int(hook))
    assert take_turn(machine, plan, write) == (succeeds, steps)
