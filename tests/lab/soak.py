"""`make soak`: a day in production, in which no exclusive GPU may ever be in two containers."""

import argparse
import random
import re
import sys
import time
from collections import Counter
from itertools import chain

from swarmhook.base import paths

from ..support import gpus
from . import history, monitors, supplies
from .host import wait_for
from .swarm import Swarm, hosts, on_each

CARDS = {"a": [gpus.rtx3080(0)], "b": [gpus.t4(0), gpus.t4(1), gpus.l4(2)], "c": [gpus.t4(0, "c"), gpus.l4(1, "c")]}
SLOTS = 3  # of each L4
# Each service's kind, and the most replicas that fit beside the others.
SERVICES = {
    "train": ("gpu_t4", 2),
    "flaky": ("gpu_t4", 1),
    "render": ("gpu_rtx3080", 1),
    "infer": ("gpu_l4", 2 * SLOTS),
}

# Each task holds a kernel lock on one of its GPU's places for as long as it lives, so that
# an overlap is caught however short it is, and whatever Docker believes.
WITNESS = r"""
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char path[64];
    glob_t gpus;
    if (glob("/dev/nvidia[0-9]*", 0, NULL, &gpus) || gpus.gl_pathc != 1) return creat("/witness/wrong-gpus", 0644), 2;
    for (int place = 0; place < atoi(argv[1]); place++) {
        snprintf(path, sizeof path, "/witness/lock-%s-%d", gpus.gl_pathv[0] + 5, place);
        if (flock(creat(path, 0644), LOCK_EX | LOCK_NB) != 0) continue;
        sleep(access("/witness/calm", F_OK) == 0 ? 86400 : atoi(argv[2]));
        return 1;
    }
    return creat("/witness/overlap", 0644), 2;
}
"""
FAULTS = ("lost", "recovery 1", "remap_failed")
REJECTED = "no longer meets constraints"
MOUNT = "--mount type=bind,src=/var/witness,dst=/witness"
BACKLOG = 5  # of jobs that swarm never restarts


class Day:
    """Every node is a manager, so that the swarm outlives any one of them."""

    def __init__(self, nodes, seed, counts):
        self.random = random.Random(seed)
        self.nodes = nodes
        self.counts = counts
        on_each(nodes, self._prepare)
        self.configs = {node: node.read(paths.CONFIG) + "\n" for node in nodes}
        self.swarm = Swarm(nodes, managers=len(nodes))
        self.swarm.manager.run("docker swarm update --task-history-limit 20")
        on_each(nodes, monitors.turn_on)
        self.replicas = {name: most for name, (_, most) in SERVICES.items()}
        for name, (kind, most) in SERVICES.items():
            command = f"/witness/witness {SLOTS if kind == 'gpu_l4' else 1} {3 if name == 'flaky' else 86400}"
            options = f"--replicas {most} {MOUNT} --update-failure-action continue"
            self.swarm.service(name, f"{kind}=1", options=options, command=command)
        self.jobs, self.refused_jobs = [], set()
        self.queued = {}  # whether each may be run again
        self.recounts = 0

    def _prepare(self, node):
        node.install_swarmhook()
        node.install_toolkit()
        sharing = f"--share gpu_l4={SLOTS}" if node.name != "a" else ""
        node.run(f"swarmhook configure {sharing} {'' if self.counts else '--no-counts'}")
        node.run("mkdir /var/witness && cc -static -x c -o /var/witness/witness -", WITNESS)

    def _any_card(self):
        node = self.random.choice(self.nodes)
        return node, self.random.randrange(len(node.cards))

    def _leader(self):
        ask = "docker node inspect self --format '{{.ManagerStatus.Leader}}'"
        return next((node for node in self.nodes if node.attempt(ask).stdout.strip() == "true"), None)

    def scale(self):
        name = self.random.choice(list(SERVICES))
        self.replicas[name] = self.random.randint(0, SERVICES[name][1])
        command = f"docker service scale -d {name}={self.replicas[name]}"
        wait_for(lambda: self.swarm.manager.attempt(command).returncode == 0, "a leader to take the change")

    def _job_tasks(self):
        listing = "docker service ps --no-trunc --format '{{.Name}} {{.CurrentState}} {{.Error}}'"
        return self.swarm.manager.attempt(f"{listing} {' '.join(self.jobs)}").stdout.splitlines()

    def submit_jobs(self):
        """They compete with the services for the T4s, so most of them wait."""
        wait_for(self._leader, "a leader")
        for _ in range(BACKLOG - sum(" Pending " in task for task in self._job_tasks())):
            self.jobs.append(f"job{len(self.jobs)}")
            options = f"--restart-condition none {MOUNT}"
            self.swarm.service(self.jobs[-1], "gpu_t4=1", options=options, command="/witness/witness 1 5")

    def queue_jobs(self):
        for terms in ("--priority low", "--no-requeue", ""):
            name = f"queued{len(self.queued)}"
            flags = f"--name {name} --kind gpu_t4 {terms} --stop-timeout 0 -v /var/witness:/witness"
            script = history.script(name, "/witness/witness 1 2")
            if self.swarm.manager.attempt(f"swarmhook job run -d {flags} cuda sh -c '{script}'").returncode == 0:
                self.queued[name] = terms != "--no-requeue"

    def _finish_the_queue(self):
        manager = self.swarm.manager
        manager.run("docker service scale -d train=0 flaky=0")

        def jobs():
            on_each(self.nodes, self._end_what_docker_lost)
            return manager.report("job ls")["jobs"]

        wait_for(lambda: all(job["exit_status"] is not None for job in jobs()), "the queue to empty", seconds=300)
        history.check(self.swarm, jobs(), self.queued)

    def update(self):
        name = self.random.choice(list(SERVICES))
        self.swarm.manager.attempt(f"docker service update -d --force --no-resolve-image {name}")

    def update_a_node(self):
        node = self.random.choice(self.nodes)
        self.swarm.manager.attempt(f"docker node update --label-add touched={self.random.random()} {node.name}")

    def kill_a_task(self):
        self.random.choice(self.nodes).attempt("docker ps -q | head -n 1 | xargs -r docker kill")

    def kill_a_daemon(self):
        node = self.random.choice(self.nodes)
        node.run("kill -9 $(cat /run/docker.pid)")
        self.swarm.restart(node)

    def change_the_leader(self):
        self.swarm.restart(wait_for(self._leader, "a leader"))

    def kill_a_monitor(self):
        self.random.choice(self.nodes).attempt(f"systemctl kill --signal KILL {monitors.UNIT}")

    def fail_a_card(self):
        node, index = self._any_card()
        node.set_facts(f"{index} {self.random.choice(FAULTS)}")

    def cordon_a_card(self):
        node, index = self._any_card()
        eviction = self.random.choice(["", "--evict --timeout 1"])
        node.attempt(f"swarmhook cordon {index} {eviction}")  # the settings may be broken

    def mend_the_cards(self):
        def mend(node):
            if node.cards != CARDS[node.name]:
                node.plug(CARDS[node.name])
            node.set_facts()
            for index in range(len(node.cards)):
                node.attempt(f"swarmhook uncordon {index}")

        on_each(self.nodes, mend)

    def reboot_with_a_card_gone(self):
        node = self.random.choice(self.nodes[1:])
        node.plug(CARDS[node.name][1:])
        node.reboot()
        self.swarm.wait_until_ready()

    def change_a_kind(self):
        """First as an operator in a hurry would, and then as configure advises."""
        self.mend_the_settings()
        self.mend_the_cards()
        node = self.nodes[1]
        node.attempt("swarmhook configure --kind 0=gpu_prod --restart")
        self.swarm.wait_until_ready()
        for kind in ("gpu_prod", "gpu_t4"):
            with self.swarm.drained(node):
                node.run("systemctl reset-failed docker.service")  # the unit allows three starts a minute
                wait_for(lambda kind=kind: self._is_configured(node, kind), "the last task to leave")

    def _is_configured(self, node, kind):
        """A container that swarm had prepared counts as a task for a minute, in case it is about to start."""
        done = node.attempt(f"swarmhook configure --kind 0={kind} --restart")
        assert done.returncode == 0 or "once the tasks have left" in done.stderr, done.stderr
        return done.returncode == 0

    def break_the_settings(self):
        self.random.choice(self.nodes).write(paths.CONFIG, "swarm-resources = [unfinished\n")

    def mend_the_settings(self):
        for node, config in self.configs.items():
            node.write(paths.CONFIG, config)

    def check(self):
        for node in self.nodes:
            mistakes = node.attempt("ls /var/witness | grep -E 'overlap|wrong'").stdout
            assert not mistakes, f"GPUs went wrong on {node.name}"
            tracebacks = node.attempt(f"cat {paths.TRACEBACKS}").stdout
            assert not tracebacks, f"swarmhook failed on {node.name}:\n{tracebacks}"
        # With UUIDs, swarm's own double bookings get tasks rejected, and only counts end that.
        if self.counts:
            listing = "docker service ps --no-trunc --format '{{.Name}} {{.Node}} {{.Error}}'"
            tasks = self.swarm.manager.attempt(f"{listing} {' '.join(SERVICES)}").stdout
            assert REJECTED not in tasks, tasks
            self.swarm.wait_until_ready()  # which compares swarm's totals with each node's
            refused = {task.split()[0] for task in self._job_tasks() if "swarmhook: " in task or REJECTED in task}
            assert len(refused - self.refused_jobs) <= 1, self._job_tasks()
            self.refused_jobs |= refused

    def live(self, seconds):
        """Every kind of event happens at least once, however short the day."""
        deck = [self.scale, self.update] * 3 + [self.kill_a_task, self.kill_a_daemon, self.change_the_leader]
        deck += [self.break_the_settings, self.mend_the_settings, self.queue_jobs, self.queue_jobs]
        deck += [self.kill_a_monitor, self.fail_a_card, self.cordon_a_card, self.mend_the_cards]
        if self.counts:
            deck += [self.update_a_node, self.submit_jobs] * 3 + [self.change_a_kind, self.reboot_with_a_card_gone]
            self.submit_jobs()
        happened, deadline = Counter(), time.monotonic() + seconds
        while not happened or time.monotonic() < deadline:
            for event in self.random.sample(deck, len(deck)):
                event()
                happened[event.__name__] += 1
                time.sleep(self.random.uniform(0.2, 2))
                self.check()
        return happened

    def _tasks_on(self, node):
        return {name: node.containers(name) for name in SERVICES}

    def _have_swarm_count_again(self, service):
        """With UUIDs, a new leader can lose count of a free GPU for good. This is the cure that explain gives."""
        advice = " ".join(self.swarm.manager.report(f"explain {service}")["advice"])
        if command := re.search(r"count again: '([^']+)'", advice):
            self.swarm.manager.run(command[1])
            self.recounts += 1

    def _end_what_docker_lost(self, node):
        """A daemon that is killed can lose a container that has just started. This is the cure that status gives."""
        for pid in re.findall(r"'sudo\s+kill\s+-9\s+(\d+)'", node.attempt("swarmhook status").stdout):
            node.attempt(f"kill -9 {pid}")

    def _has_converged(self):
        on_each(self.nodes, self._end_what_docker_lost)
        tasks = on_each(self.nodes, self._tasks_on)
        running = {name: sum(len(of_node[name]) for of_node in tasks) for name in SERVICES}
        for name in SERVICES:
            if running[name] < self.replicas[name] and not self.counts:
                self._have_swarm_count_again(name)
        if running != self.replicas or monitors.placeholders(self.swarm.manager):
            return False
        leased = [sorted(holder["container"] for holder in node.holders()) for node in self.nodes]
        return leased == [sorted(chain(*of_node.values())) for of_node in tasks]

    def settle(self):
        if self.jobs:
            self.swarm.manager.run(f"docker service rm {' '.join(self.jobs)}")
            self.jobs = []
        self.mend_the_settings()
        # A monitor that read a fault just before it was mended can record it just after.
        self.mend_the_cards()
        on_each(self.nodes, lambda node: monitors.wait_for_passes(node, 1))
        self.mend_the_cards()
        self._finish_the_queue()
        for node in self.nodes:
            node.run("touch /var/witness/calm")
        self.swarm.manager.run(f"docker service scale -d train={self.replicas['train']} flaky={self.replicas['flaky']}")
        try:
            wait_for(self._has_converged, "every service to converge, with one lease to a task", seconds=300)
        except TimeoutError as error:
            seen = f"docker service ls; docker service ps --no-trunc {' '.join(SERVICES)}; swarmhook status --all"
            raise AssertionError(f"wanted {self.replicas}\n{self.swarm.manager.attempt(seen).stdout}") from error
        self.check()
        self.swarm.manager.run(f"docker service rm {' '.join(SERVICES)}")
        wait_for(lambda: not any(node.holders() for node in self.nodes), "the last lease to end")


def soak(seconds, seed, counts):
    with hosts(**CARDS) as nodes:
        day = Day(nodes, seed, counts)
        happened = day.live(seconds)
        day.settle()
        happened["swarm was made to count again"] = day.recounts
        return happened + Counter(f"logged as {event['event']}" for node in nodes for event in node.events())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--no-counts", dest="counts", action="store_false")
    if reason := supplies.missing():
        sys.exit(reason)
    for what, times in sorted(soak(**vars(parser.parse_args())).items()):
        print(f"{times:6}  {what.replace('_', ' ')}")
    print("No exclusive GPU was shared, every service converged, and no lease is left.")
