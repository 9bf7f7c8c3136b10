"""Running the shipped unit of the monitor on lab nodes."""

import json
import os
import shlex

from swarmhook.node import reports

from ..support.machine import REPOSITORY
from .host import wait_for
from .swarm import on_each

UNIT = "swarmhook-monitor"
KERNEL_LOG = "/var/log/lab-kernel.log"
# Set it to 15 and run pytest with -s to see how long things take at the real pace.
INTERVAL = int(os.environ.get("SWARMHOOK_LAB_MONITOR_INTERVAL", 3))
_EVIDENCE = f"docker ps -a; docker service ls; swarmhook status --all; journalctl -u {UNIT} -u docker -n 60"


def turn_on(node, options=""):
    shipped = REPOSITORY / f"swarmhook/configure/unit_files/{UNIT}.service"
    node.run(f"cp --remove-destination {shlex.quote(str(shipped))} /etc/systemd/system/")
    node.write(f"/etc/default/{UNIT}", f"OPTIONS=--kernel-log {KERNEL_LOG} --interval {INTERVAL} {options}\n")
    # The stand-in toolkit records its calls, even those that only ask its version.
    # PrivateTmp= would hide a checkout that is under /tmp.
    lab = f'[Service]\nReadWritePaths=-/run/toolkit.calls\nBindReadOnlyPaths="{REPOSITORY}"\n'
    node.write(f"/etc/systemd/system/{UNIT}.service.d/lab.conf", lab)
    node.run(f"touch {KERNEL_LOG} /run/toolkit.calls && systemctl daemon-reload && systemctl enable --now {UNIT}")
    wait_for(lambda: report_of(node), f"the first report of {node.name}")


def watched_swarm(lab, cards):
    """A manager with no GPU and a worker with these, each with its monitor."""
    swarm = lab.swarm(boss=[], worker=cards)
    on_each(swarm.nodes, turn_on)
    swarm.nodes[1].wait_for_task("swarmhook-relay")
    return swarm


def reset(swarm, cards):
    """Leaves every card of a `watched_swarm` free and in service for the next test."""
    boss, worker = swarm.nodes
    swarm.remove_users_services()
    worker.set_facts()
    worker.run("docker rm -f notebook; " + " && ".join(f"swarmhook uncordon {index}" for index in range(len(cards))))
    try:
        wait_for(lambda: not worker.holders(), "every lease to end")
        wait_for_passes(worker, 1)
        wait_for(lambda: not placeholders(boss), "every placeholder to go")
    except TimeoutError:
        for node in swarm.nodes:
            print(node.attempt(_EVIDENCE).stdout)
        raise


def report_of(node):
    text = node.attempt(f"cat {reports.FOLDER}/{reports.FILE_NAME}").stdout
    return reports.parse(text.encode()) if text else None


def wait_for_report(node, condition, what):
    return wait_for(lambda: (report := report_of(node)) and condition(report) and report, what)


def wait_for_state(node, index, state):
    def has_state(report):
        return any((card.index, card.state) == (str(index), state) for card in report.cards)

    wait_for_report(node, has_state, f"GPU {index} of {node.name} to be {state}")


def wait_for_passes(node, number):
    for _ in range(number):
        last = wait_for(lambda: report_of(node), "a report").uptime
        wait_for_report(node, lambda report, last=last: report.uptime >= last + INTERVAL, "another pass")


def log_xid(node, index, number, text="pid=7, name=train, some text"):
    node.run(f"cat >>{KERNEL_LOG}", f"NVRM: Xid (PCI:0000:{index + 1:02x}:00): {number}, {text}\n")


def task_states(manager, services):
    return manager.run(f"docker service ps --format '{{{{.CurrentState}}}}' {services} | cut -d' ' -f1").split()


def placeholders(manager):
    """The states of the placeholders' tasks."""
    listing = "docker service ls --filter label=swarmhook.role=placeholder --format '{{.Name}}'"
    done = manager.attempt(f"{listing} | xargs -r docker service ps --format '{{{{json .CurrentState}}}}'")
    if done.returncode:
        return ["Changing"]  # one was removed between the two commands
    return sorted(json.loads(line).split()[0] for line in done.stdout.splitlines())
